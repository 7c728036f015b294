"""Calling code that may never return: users' rewards, environments and tools."""

import asyncio
import functools
import inspect
import math
import os
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from typing import Any

TICK = 0.1
# Code that swallows an interruption gets another after this many seconds.
REPEAT = 1.0


class OutOfTime(BaseException):
    """A `time_limit` has passed. Like Ctrl-C, it gets through `except Exception`."""

    end = math.inf
    raised = False


_limits: list[OutOfTime] = []


@contextmanager
def time_limit(seconds: float | None) -> Iterator[OutOfTime]:
    """Raise OutOfTime in the main thread after so long. Limits nest. In another thread it does nothing."""
    limit = OutOfTime()
    if seconds is None or threading.current_thread() is not threading.main_thread():
        yield limit
        return
    _start_watching(os.getpid())
    limit.end = time.monotonic() + seconds
    _limits.append(limit)
    try:
        yield limit
    finally:
        _limits.remove(limit)
    if limit.raised:
        raise limit


def call_all(calls: Sequence[Callable[[], Any]], seconds: float | None, threads: int | None = None) -> list[Any]:
    """Each call's result, or its exception, or a TimeoutError once it has taken `seconds`.

    With `threads`, so many run at once. Without, they run in this thread, and only async ones overlap.
    A thread that hangs is left behind, and holds up neither the caller nor the process's exit.
    """
    outcomes: list[Any] = [TimeoutError(f"no answer in {seconds} s") for _ in calls]
    running: dict[Future[Any], tuple[int, float]] = {}

    def collect(most_left: float) -> None:
        while len(running) > most_left:
            wait(running, TICK, FIRST_COMPLETED)
            for future, (index, began) in list(running.items()):
                if future.done():
                    outcomes[index] = _outcome(future)
                elif seconds is None or time.monotonic() - began < seconds:
                    continue
                future.cancel()
                del running[future]

    try:
        for index, call in enumerate(calls):
            collect((threads or math.inf) - 1)
            if future := _in_thread(call) if threads else _here(call, seconds):
                running[future] = index, time.monotonic()
        collect(0)
    finally:
        for future in running:
            future.cancel()
    return outcomes


def resolved(result: Any) -> Any:
    """The value of a call that may have been async."""
    return _on_loop(result).result() if inspect.isawaitable(result) else result


def _outcome(future: Future[Any]) -> Any:
    error = future.exception()
    if error is None:
        return future.result()
    # Such as the SystemExit of a program that the model wrote.
    return error if isinstance(error, Exception) else RuntimeError(repr(error))


def _here(call: Callable[[], Any], seconds: float | None) -> Future[Any] | None:
    """None if it ran out of time."""
    future: Future[Any] = Future()
    try:
        with time_limit(seconds) as limit:
            result = call()
    except OutOfTime as passed:
        if passed is not limit:
            raise
        return None
    except Exception as error:
        future.set_exception(error)
        return future
    if inspect.isawaitable(result):
        return _on_loop(result)
    future.set_result(result)
    return future


def _in_thread(call: Callable[[], Any]) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(resolved(call()))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _on_loop(awaitable: Awaitable[Any]) -> Future[Any]:
    async def awaited() -> Any:
        return await awaitable

    return asyncio.run_coroutine_threadsafe(awaited(), _loop(os.getpid()))


@functools.cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """One lasting loop in its own thread: Jupyter's is busy, and async clients stay bound to the first they meet."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="kit-async", daemon=True).start()
    return loop


@functools.cache
def _start_watching(process: int) -> None:
    """Only a signal ends a blocking call. SIGALRM is left to users' own time-outs, and SIGURG is harmless."""
    main = threading.get_ident()

    def interrupt(*_: object) -> None:
        for limit in _limits:
            if time.monotonic() >= limit.end:
                limit.end, limit.raised = time.monotonic() + REPEAT, True
                raise limit

    def watch() -> None:
        while True:
            time.sleep(TICK)
            if any(time.monotonic() >= limit.end for limit in list(_limits)):
                signal.pthread_kill(main, signal.SIGURG)

    signal.signal(signal.SIGURG, interrupt)
    threading.Thread(target=watch, name="kit-time-limits", daemon=True).start()
