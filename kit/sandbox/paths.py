"""Keeping a box to its folder where the kernel cannot: by checking each path that it names."""

import ctypes
import errno
import os
import signal
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import seccomp

FOLDER_BYTES = 64 * 2**20
DEVICES = ("/dev/null", "/dev/urandom")
# The kit's own files stay hidden, even among the libraries: they hold its tasks' answers.
KIT = Path(__file__).resolve().parents[1]
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

REFUSED_EVENTS = dict.fromkeys(("socket.__new__", "socket.getaddrinfo", "socket.gethostbyname"), "has no network")
REFUSED_EVENTS |= dict.fromkeys(("os.kill", "os.killpg"), "sends no signals")
REFUSED_EVENTS |= dict.fromkeys(
    ("os.exec", "os.fork", "os.forkpty", "os.posix_spawn", "os.system", "subprocess.Popen"), "starts no processes"
)
REFUSED_EVENTS |= dict.fromkeys(("_thread.start_new_thread", "_thread.start_joinable_thread"), "starts no threads")
# How many of each event's first arguments are paths that it changes.
CHANGING_EVENTS = dict.fromkeys(("os.chmod", "os.chown", "os.mkdir", "os.remove", "os.rmdir", "os.truncate"), 1)
CHANGING_EVENTS |= {"os.utime": 1, "shutil.rmtree": 1, "sqlite3.connect": 1, "os.link": 2, "os.rename": 2}
CHANGING_EVENTS |= {"os.symlink": 2}

# The allowed system calls that open or change a file, and which of their arguments are paths.
# In one that ends in "at", a folder's descriptor comes before each path. In an open, the flags follow it.
PATH_ARGUMENTS = {"open": [0], "mkdir": [0], "rmdir": [0], "unlink": [0], "rename": [0, 1]}
PATH_ARGUMENTS |= {"openat": [1], "mkdirat": [1], "unlinkat": [1], "renameat": [1, 3]}
# Which words of a signal's `ucontext_t` hold a call's first four arguments, and which takes its result.
REGISTERS = {"x86_64": ((13, 14, 17, 7), 18), "aarch64": ((23, 24, 25, 26), 23)}
AT_FDCWD, SA_SIGINFO, SA_NODEFER, SI_SYSCALL = -100, 4, 0x40000000, 6

_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(ctypes.c_int), ctypes.POINTER(ctypes.c_long))
_handlers: list[Any] = []  # Keeps the callback alive.


class Bounds:
    """What a box may write: its working folder. And what it may read: the libraries too."""

    def __init__(self, libraries: list[Path]) -> None:
        self.writable = (os.getcwd() + "/", *(device + "/" for device in DEVICES))
        self.readable = (*self.writable, *(os.path.realpath(library) + "/" for library in libraries))

    def check(self, path: Any, write: bool) -> None:
        if not isinstance(path, int):
            real = os.path.realpath(os.fsdecode(path or ".")) + "/"
            if not real.startswith(self.writable if write else self.readable) or real.startswith(f"{KIT}/"):
                raise PermissionError(f"The sandbox keeps to its own folder, and {path!r} is outside it.")


def add_audit_hook(bounds: Bounds) -> None:
    """Works on any system, and says why it refuses. It sees only Python's own functions."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in REFUSED_EVENTS:
            raise PermissionError(f"The sandbox {REFUSED_EVENTS[event]}.")
        if event == "open":
            bounds.check(arguments[0], write=bool(arguments[2] & WRITING))
        elif event in ("os.listdir", "os.scandir"):
            bounds.check(arguments[0], write=False)
        for path in arguments[: CHANGING_EVENTS.get(event, 0)]:
            bounds.check(path, write=True)

    sys.addaudithook(hook)


def handle_trapped_calls(bounds: Bounds, call_libc: Callable[..., int]) -> None:
    """Seccomp cannot read a path, so it turns each call with one into a signal. This handler checks and repeats it.

    That binds compiled libraries too, such as pyarrow and SQLite, which no audit hook sees.
    """
    machine = os.uname().machine
    names = {seccomp.CALLS[name].get(machine): name for name in PATH_ARGUMENTS}
    places, result = REGISTERS[machine]

    def handler(signal_number: int, info: Any, context: Any) -> None:
        number, arguments = info[SI_SYSCALL], [context[place] for place in places]
        name, context[result] = names[number], -errno.EACCES
        try:
            for place in PATH_ARGUMENTS[name]:
                folder = ctypes.c_int(arguments[place - 1]).value if name.endswith("at") else AT_FDCWD
                start = b"." if folder == AT_FDCWD else b"/proc/self/fd/%d" % folder
                write = not name.startswith("open") or bool(arguments[place + 1] & WRITING)
                bounds.check(os.path.join(start, ctypes.c_char_p(arguments[place]).value or b""), write)
            context[result] = call_libc("syscall", number, *arguments, 0, seccomp.CHECKED)
        except OSError as error:
            context[result] = -(error.errno or errno.EACCES)

    _handlers.append(_Handler(handler))
    address = ctypes.cast(_handlers[-1], ctypes.c_void_p).value
    call_libc("sigaction", signal.SIGSYS, struct.pack("P128xiP", address, SA_SIGINFO | SA_NODEFER, 0), None)
