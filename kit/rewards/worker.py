"""Run the algebra in a process of its own, so that no answer can hang or exhaust the trainer, in any thread."""

import atexit
import contextlib
import functools
import json
import os
import queue
import subprocess
import sys
import threading
from pathlib import Path

from kit.core.errors import KitError

START_SECONDS = 120.0
# The worker gives up by itself after a second of CPU time. This is for when it cannot.
KILL_SECONDS = 15.0


class Worker:
    """`algebra.py`, started on first use and again after a kill, answering one question at a time."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, guess: str, gold: str) -> bool:
        with self._lock:
            reply = b""
            try:
                if self._process is None or self._process.poll() is not None:
                    self._start()
                assert self._process and self._process.stdin
                with contextlib.suppress(OSError, ValueError, queue.Empty):  # A dead pipe, a closed one, silence.
                    self._process.stdin.write(json.dumps([guess, gold]).encode() + b"\n")
                    reply = self._lines.get(timeout=KILL_SECONDS)
            finally:
                if not reply:  # Also after an interrupt: a late reply would be taken for the next question's.
                    self.stop()
            return reply.strip() == b"True"

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None

    def _start(self) -> None:
        # Not multiprocessing: forking a trainer is unsafe, and spawning would run the user's script again.
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("algebra.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=_relay, args=(self._process, self._lines), daemon=True).start()
        with contextlib.suppress(queue.Empty):
            if self._lines.get(timeout=START_SECONDS).strip() == b"ready":
                return
        raise KitError(f"The maths checker did not start. To see why, run: {sys.executable} -c 'import math_verify'")


def _relay(process: subprocess.Popen[bytes], lines: queue.SimpleQueue[bytes]) -> None:
    """Pipes have no portable time-out, and queues do."""
    assert process.stdout and process.stdin
    with process.stdout, process.stdin:
        for line in process.stdout:
            lines.put(line)
    lines.put(b"")


_worker = Worker()
atexit.register(_worker.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_worker.forget)


@functools.lru_cache(maxsize=4096)
def equivalent(guess: str, gold: str) -> bool:
    """Whether two LaTeX expressions are shown to be equal in the time allowed."""
    return _worker.ask(guess, gold)
