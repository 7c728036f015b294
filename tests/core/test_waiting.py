import asyncio
import threading
import time
from contextlib import suppress

import pytest

from kit.core.waiting import OutOfTime, call_all, time_limit


def hangs():
    threading.Event().wait(60)


def swallows():
    with suppress(BaseException):
        hangs()
    return "a value from a call that was interrupted"


@pytest.mark.parametrize(
    ("call", "threads"), [(hangs, None), (swallows, None), (hangs, 2), (lambda: asyncio.sleep(60), None)]
)
def test_a_call_that_hangs_times_out_and_the_others_do_not(call, threads):
    before, hung, failed = call_all([lambda: 1, call, lambda: 1 / 0], 0.2, threads)
    assert (before, type(hung), type(failed)) == (1, TimeoutError, ZeroDivisionError)


@pytest.mark.parametrize("threads", [None, 2])
def test_an_outer_limit_gets_through_the_calls(threads):
    began = time.monotonic()
    with pytest.raises(OutOfTime), time_limit(0.1):
        call_all([hangs] * 4, 60, threads)
    assert time.monotonic() - began < 10


def test_a_limit_that_was_kept_never_fires():
    with time_limit(0.15) as limit:
        pass
    time.sleep(0.35)
    assert not limit.raised
