"""The trainer's side of the warm worker, and of each process that it forks."""

import atexit
import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from kit.core.errors import EnvUnavailable, KitError

# Tried in this order: each may need a right that the next gives up.
GUARDS: tuple[str, ...] = (
    "memory rlimit",
    "namespaces",
    "nobody",
    "capabilities",
    "process rlimit",
    "Landlock",
    "path filter",
    "seccomp",
    "audit hook",
)
PATIENCE_SECONDS = 120.0
# Loads this folder as a package of its own, so that the worker imports nothing else of the kit.
BOOT = (
    "import sys; sys.modules['_sandbox'] = package = type(sys)('_sandbox'); package.__path__ = [sys.argv[1]]\n"
    "from _sandbox.worker import main; main()"
)


@dataclass
class Link:
    """One box: a channel for code, its printed output, and a leash. The worker ends a box whose leash is let go."""

    channel: socket.socket
    output: socket.socket
    leash: socket.socket
    pid: int = 0
    folder: str = ""
    idle_bytes: int = 0

    @staticmethod
    def receive(descriptor: int, into: bytearray, most: int) -> bool:
        """Read what is waiting. False once the other end is closed."""
        try:
            while len(into) <= most:
                if not (chunk := os.read(descriptor, 2**16)):
                    return False
                into += chunk
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return True

    def end(self) -> int:
        """Have the worker kill the box, and return its exit status."""
        with contextlib.suppress(OSError):
            self.leash.shutdown(socket.SHUT_WR)
        return int(_hear(self.leash)["status"])

    def close(self) -> None:
        with self.channel, self.output, self.leash, contextlib.suppress(EnvUnavailable):
            self.end()


class Worker:
    """A clean Python that forks boxes. Forking the trainer would copy its secrets, its threads and its GPU state."""

    def __init__(self, preload: tuple[str, ...], guards: tuple[str, ...]) -> None:
        if os.name != "posix":
            raise KitError("The sandbox needs Linux or macOS. On Windows, run the kit in WSL.")
        self.control, theirs = socket.socketpair()
        settings = {
            "control": theirs.fileno(),
            "packages": [path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")],
            "temporary": os.path.realpath(tempfile.gettempdir()),
            "preload": preload,
            "guards": guards,
        }
        # Some builds of Python cannot start without the loader's path. The worker drops it at once.
        environment = {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-SPB", "-Xutf8", "-c", BOOT, str(Path(__file__).parent), json.dumps(settings)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                cwd="/",
                env=environment | {"PYTHONHASHSEED": "0"},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        try:
            hello = _hear(self.control)
            if "missing" in hello:
                raise KitError(f"The sandbox cannot preload a module: {hello['missing']}. Install it, or leave it out.")
        except BaseException:
            self.stop()
            raise
        self.guards: tuple[str, ...] = tuple(hello["guards"])

    def fork(self, settings: dict[str, Any]) -> Link:
        try:
            with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
                pairs = [socket.socketpair() for _ in range(3)]
                link = Link(*(ours.enter_context(pair[0]) for pair in pairs))  # type: ignore[arg-type]
                socket.send_fds(self.control, [b"+"], [theirs.enter_context(pair[1]).fileno() for pair in pairs])
                link.pid = _hear(link.leash)["pid"]
                theirs.close()  # Not sooner: macOS may discard a socket that is closed on its way.
                link.channel.sendall(json.dumps(settings).encode() + b"\n")
                link.folder = _hear(link.channel)["folder"]
                link.idle_bytes = psutil.Process(self.process.pid).memory_info().rss
                link.output.setblocking(False)
                ours.pop_all()
                return link
        except (OSError, psutil.Error) as error:
            raise EnvUnavailable(f"the sandbox did not start: {error}") from error

    def stop(self) -> None:
        self.control.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        self.process.kill()
        self.process.wait()


def _hear(source: socket.socket) -> dict[str, Any]:
    """One message from the worker, or from a box that has run none of the model's code yet."""
    line = b""
    with contextlib.suppress(OSError), source.makefile("rb") as lines:
        source.settimeout(PATIENCE_SECONDS)
        line = lines.readline()
    message = json.loads(line) if line.endswith(b"\n") else {"error": "its worker did not answer"}
    if "error" in message:
        raise EnvUnavailable(f"the sandbox is broken: {message['error']}")
    return message


_workers: dict[tuple[tuple[str, ...], ...], Worker] = {}
_lock = threading.Lock()


def worker_for(preload: tuple[str, ...]) -> Worker:
    """The worker that holds these modules, started on first use and again if it has died."""
    key = preload, GUARDS
    with _lock:
        if key in _workers and _workers[key].process.poll() is not None:
            _workers.pop(key).stop()
        if key not in _workers:
            try:
                _workers[key] = Worker(*key)
            except OSError as error:
                raise EnvUnavailable(f"the sandbox did not start: {error}") from error
        return _workers[key]


@atexit.register
def _stop_workers() -> None:
    while _workers:
        _workers.popitem()[1].stop()


def _forget_workers() -> None:
    global _lock
    _lock = threading.Lock()
    _stop_workers()  # In a forked child this closes its copy of each socket, and leaves the parent's workers be.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)
