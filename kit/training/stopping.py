"""Stopping on request, at a moment when the weights, the optimiser and the logs agree."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopSignals:
    """Inside this context the stop button, Ctrl-C and SIGTERM raise at once, except where they are `held`."""

    def __init__(self) -> None:
        self._held = False
        self._pending: BaseException | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._receive) for number in SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @contextmanager
    def held(self) -> Iterator[None]:
        self._held = True
        try:
            yield
        finally:
            self._held = False
        self._raise()

    def _raise(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            raise pending

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self._pending = KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
        if not self._held:
            self._raise()
