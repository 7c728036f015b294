"""A box as the trainer sees it: send code, watch the limits, and turn whatever happens into text."""

import contextlib
import functools
import json
import math
import selectors
import signal
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

from kit.core.errors import KitError, say
from kit.sandbox.link import Link, worker_for
from kit.sandbox.meter import WATCH_SECONDS, Meter
from kit.sandbox.paths import FOLDER_BYTES

MB = 2**20
# Waiting for a busy processor is not charged to the code, up to this many times its limit.
MOST_DELAY = 10

ADVISORY = "only Python's own functions refuse (this stops accidents, not intent)"


@dataclass(frozen=True)
class Result:
    """What a call printed, then its traceback or the limit that it met. `ok` says that it ran to its end."""

    output: str
    ok: bool


class Sandbox(contextlib.AbstractContextManager):
    """A Python process of its own, in a folder of its own. Variables and files last from one `run` to the next.

    files: text by relative path, written to the folder, from which they can be imported.
    seconds: for each call. Time spent waiting for a busy processor does not count.
    memory_mb: beyond what the idle process holds.
    output_chars: how much of the printed text is kept, and how much of a traceback.
    preload: slow modules, such as sympy, to import once for all boxes.
    """

    def __init__(
        self,
        files: Mapping[str, str] | None = None,
        *,
        seconds: float = 20,
        memory_mb: int = 512,
        output_chars: int = 500,
        preload: Iterable[str] = (),
    ) -> None:
        for name, limit in {"seconds": seconds, "memory_mb": memory_mb, "output_chars": output_chars}.items():
            if not isinstance(limit, int | float) or not 0 < limit < math.inf:
                raise KitError(f"A sandbox's {name} must be a number above 0, not {limit!r}.")
        self._files = _checked(files or {})
        self._seconds, self._memory_mb, self._output_chars = seconds, memory_mb, math.ceil(output_chars)
        self._preload = (preload,) if isinstance(preload, str) else tuple(preload)
        self._link: Link | None = None
        self._lock = threading.RLock()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def run(self, code: str) -> Result:
        """Run code as a notebook runs a cell. Raises `EnvUnavailable` only where the code is not to blame."""
        if not isinstance(code, str):
            raise KitError(f"A sandbox runs source code as a string, not a {type(code).__name__}.")
        with self._lock:
            if self._link is None:
                settings = {"files": self._files, "memory": int(self._memory_mb * MB), "chars": self._output_chars}
                worker = worker_for(self._preload)
                _warn_once(worker.guards)
                self._link, self._watch_disk = worker.fork(settings), "namespaces" not in worker.guards
            try:
                return self._call(self._link, code)
            except BaseException:  # Also an interrupt: a late answer would be taken for the next call's.
                self.close()
                raise

    def close(self) -> None:
        """End the process and remove the folder. Another `run` would start afresh."""
        with self._lock:
            link, self._link = self._link, None
            if link:
                link.close()

    @staticmethod
    def protections() -> dict[str, str]:
        """What is in force on this machine, found by trying each guard."""
        return _protections(worker_for(()).guards)

    def _call(self, link: Link, code: str) -> Result:
        printed, answer = bytearray(), bytearray()
        most = MB + 12 * self._output_chars  # JSON spends up to 12 bytes on a character.
        meter = Meter(link.pid, link.folder if self._watch_disk else None)
        with contextlib.suppress(OSError):  # A box that is dead, or does not listen, is found out below.
            link.channel.sendall(json.dumps(code).encode() + b"\n")
        with selectors.DefaultSelector() as selector:
            selector.register(link.output, selectors.EVENT_READ, printed)
            selector.register(link.channel, selectors.EVENT_READ, answer)
            while not answer.endswith(b"\n") and link.channel in selector.get_map():
                for key, _ in selector.select(WATCH_SECONDS):
                    if not link.receive(key.fd, key.data, most):
                        selector.unregister(key.fileobj)
                if len(printed) + len(answer) > most:
                    return self._stopped(link, printed, "it printed too much")
                meter.read()
                if meter.seconds > self._seconds or meter.wall > MOST_DELAY * self._seconds + 1:
                    return self._stopped(link, printed, f"it passed the time limit of {self._seconds:g} s")
                if meter.resident > self._memory_mb * MB + link.idle_bytes:
                    return self._stopped(link, printed, f"it passed the memory limit of {self._memory_mb:g} MB")
                if meter.disk > FOLDER_BYTES:
                    break
        link.receive(link.output.fileno(), printed, most)
        if max(meter.disk, meter.disk_now()) > FOLDER_BYTES:
            return self._stopped(link, printed, f"its files passed the disk limit of {FOLDER_BYTES // MB} MB")
        # The code shares its process with what answers, so the answer may be anything.
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(error := json.loads(answer), str):
                return Result(self._text(link, printed, error[-self._output_chars :]), not error)
        return self._stopped(link, printed, None)

    def _stopped(self, link: Link, printed: bytearray, reason: str | None) -> Result:
        status = link.end()
        self.close()
        if reason is None:
            how = f"exit status {status}" if status >= 0 else signal.strsignal(-status)
            reason = f"its process ended ({how})"
        return Result(self._text(link, printed, f"The code was stopped: {reason}. Its variables are lost."), False)

    def _text(self, link: Link, printed: bytearray, ending: str) -> str:
        # The folder's name differs from box to box, and equal code should give equal text.
        text = printed.decode(errors="replace").replace(link.folder + "/", "")
        ending = ending.replace(link.folder + "/", "").encode(errors="replace").decode()
        if len(text) > self._output_chars:
            text = f"{text[: self._output_chars]}\n[Output cut at {self._output_chars} characters.]\n"
        return text + "\n" * bool(text and ending and not text.endswith("\n")) + ending


def _protections(guards: tuple[str, ...]) -> dict[str, str]:
    def held(text: str, *able: str) -> str:
        by = [guard for guard in able if guard in guards]
        return f"{text} ({', '.join(by)})" if by else ADVISORY

    return {
        "time": "limited; the process is killed",
        "output": "limited",
        "environment": "none of the trainer's variables",
        "memory": "limited (rlimit)" if "memory rlimit" in guards else "watched, 20 times a second",
        "processes": held("none can be started", "seccomp", "process rlimit"),
        "network": held("none", "namespaces", "seccomp"),
        "files": held("its own folder, and Python's libraries to read", "namespaces", "Landlock", "path filter"),
        "disk": f"{FOLDER_BYTES // MB} MB"
        + (" (namespaces)" if "namespaces" in guards else ", watched 20 times a second"),
        "user": "nobody" if "nobody" in guards else "yours" + ", without capabilities" * ("capabilities" in guards),
    }


@functools.cache
def _warn_once(guards: tuple[str, ...]) -> None:
    if weak := [name for name, how in _protections(guards).items() if how == ADVISORY]:
        say(f"This system cannot wall in the sandbox's {' or '.join(weak)}: {ADVISORY}. See kit.Sandbox.protections().")


def _checked(files: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(files, Mapping) or not all(isinstance(part, str) for pair in files.items() for part in pair):
        raise KitError('A sandbox\'s files are text by name, such as {"main.py": "print(1)"}.')
    paths = {PurePosixPath(name) for name in files}
    for path in paths:
        if path.is_absolute() or ".." in path.parts or not path.name or "\0" in str(path):
            raise KitError(f'A sandbox cannot hold "{path}". Name a file inside its folder, such as "pkg/main.py".')
        if paths.intersection(path.parents):
            raise KitError(f'A sandbox cannot hold "{path}", as one of its folders is also a file. Rename one.')
    return dict(files)
