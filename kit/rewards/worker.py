"""Run the algebra in a process of its own, so that no answer can hang or exhaust the trainer, in any thread."""

import contextlib
import functools
import json
import os
import sys
import threading
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

from kit.core.errors import KitError

START_SECONDS = 120.0
# The worker ends by itself after a second of CPU time on one answer. This is for when it does not.
KILL_SECONDS = 15.0


class Worker:
    """`algebra.py`, started on first use and again after a kill. It ends when its input closes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: Popen[bytes] | None = None

    def ask(self, guess: str, gold: str) -> bool:
        with self._lock:
            # A forked child cannot wait for its parent's worker, so it finds that ended, and starts its own.
            if self._process is None or self._process.poll() is not None:
                # Not multiprocessing: forking a trainer is unsafe, and spawning would run the user's script again.
                command = [sys.executable, "-P", str(Path(__file__).with_name("algebra.py"))]
                env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
                self._process = Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, bufsize=0, env=env)
                if not _exchange(self._process, ["x + x", "2x"], START_SECONDS):
                    raise KitError("The maths checker did not start. To see why, run: python -c 'import math_verify'")
            return _exchange(self._process, [guess, gold], KILL_SECONDS)


def _exchange(process: Popen[bytes], pair: list[str], seconds: float) -> bool:
    assert process.stdin and process.stdout
    watchdog, reply = threading.Timer(seconds, process.kill), b""
    watchdog.start()
    try:
        with contextlib.suppress(OSError):
            process.stdin.write(json.dumps(pair).encode() + b"\n")
            reply = process.stdout.readline()
    finally:
        watchdog.cancel()
        if not reply:  # Also after an interrupt: a late reply would be taken for the next question's.
            process.kill()
            process.communicate()
    return reply.strip() == b"True"


_worker = Worker()


@functools.lru_cache(maxsize=4096)
def equivalent(guess: str, gold: str) -> bool:
    """Whether two LaTeX expressions are shown to be equal in the time allowed."""
    return _worker.ask(guess, gold)
