"""The guards that a box puts on itself before it runs any code. Each raises where the system does not allow it."""

import contextlib
import ctypes
import os
import resource
import signal
import struct
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from . import seccomp
from .paths import DEVICES, FOLDER_BYTES, KIT, PATH_ARGUMENTS, Bounds, add_audit_hook, handle_trapped_calls

NOBODY = 65534
SYSTEM = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/usr/share/zoneinfo", "/etc/ld.so.cache")

CLONE_NEWNS, CLONE_NEWIPC, CLONE_NEWUSER, CLONE_NEWNET = 0x20000, 0x8000000, 0x10000000, 0x40000000
MS_RDONLY, MS_REMOUNT, MS_BIND, MS_REC, MS_PRIVATE = 1, 32, 4096, 16384, 1 << 18
MS_NOSUID_NODEV_NOEXEC = 2 | 4 | 8
PR_SET_PDEATHSIG, PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS = 1, 22, 38
LANDLOCK_CREATE, LANDLOCK_ADD, LANDLOCK_RESTRICT = 444, 445, 446
WRITE_FILE, READ_FILE, READ_DIR = 2, 4, 8

_libc = ctypes.CDLL(None, use_errno=True)


def confine(guards: list[str], memory: int) -> None:
    """Put these guards on this process. Its working folder is the one that it may write in."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (FOLDER_BYTES, FOLDER_BYTES))
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    with contextlib.suppress(OSError):  # Landlock and seccomp need this.
        _linux("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    libraries = _libraries()
    apply: dict[str, Callable[[], None]] = {
        "memory rlimit": lambda: _limit_memory(memory),
        "namespaces": lambda: _enter_namespaces(libraries),
        "nobody": _become_nobody,
        "capabilities": _drop_capabilities,
        "process rlimit": lambda: resource.setrlimit(resource.RLIMIT_NPROC, (0, 0)),
        "Landlock": lambda: _landlock(libraries),
        "path filter": lambda: _filter_paths(libraries),
        "seccomp": lambda: _seccomp(seccomp.allowing(os.uname().machine, os.getpid())),
        "audit hook": lambda: add_audit_hook(Bounds(libraries)),
    }
    for guard in guards:
        apply[guard]()
        # A change of user clears this, so it is asked for after each guard. Seccomp then refuses, and it stays.
        with contextlib.suppress(OSError):
            _linux("prctl", PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def usable(guards: list[str]) -> None:
    """Raise unless Python still works under these guards, and the last, if an rlimit, really binds."""
    if guards[-1] == "path filter" and {"namespaces", "Landlock"} & set(guards):
        raise OSError("the kernel already keeps a box to its folder")
    memory = 64 * 2**20
    folders = list(filter(os.path.isdir, sys.path))
    confine(guards, memory)
    Path("trial").write_text("")
    for folder in folders:
        os.listdir(folder)
    Path(os.__file__).read_bytes()
    __import__("unicodedata")
    # The limit on processes does not bind root, and macOS ignores the one on memory.
    if guards[-1] == "process rlimit":
        with contextlib.suppress(OSError):
            os._exit(1 if os.fork() else 0)
    if guards[-1] == "memory rlimit":
        with contextlib.suppress(MemoryError):
            bytes(2 * memory)
            os._exit(1)


def _linux(function: str, *arguments: Any) -> int:
    if sys.platform != "linux":
        raise OSError(f"{function} needs Linux")
    result = getattr(_libc, function)(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")
    return int(result)


def _libraries() -> list[Path]:
    """What a box may read, less whatever lies within another of them."""
    paths = {Path(path) for path in (*SYSTEM, *DEVICES, f"{sys.base_prefix}/lib", *sys.path) if os.path.exists(path)}
    return sorted(path for path in paths if not paths.intersection(path.parents))


def _kit_within(library: Path) -> Path | None:
    real = os.path.realpath(library)
    return library / KIT.relative_to(real) if str(KIT).startswith(real + "/") else None


def _limit_memory(memory: int) -> None:
    held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (held + memory, held + memory))


def _enter_namespaces(libraries: list[Path]) -> None:
    """No network, and a new root in memory that holds the libraries, read-only, and the box's folder."""
    user, group, root = os.geteuid(), os.getegid(), os.getcwd()
    kinds = CLONE_NEWNS | CLONE_NEWNET | CLONE_NEWIPC
    try:
        _linux("unshare", kinds)
    except PermissionError:
        _linux("unshare", kinds | CLONE_NEWUSER)
        for name, text in {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}.items():
            Path("/proc/self", name).write_text(text)
    _linux("mount", None, b"/", None, MS_REC | MS_PRIVATE, None)  # Or the mounts below would reach the host.
    _linux("mount", b"tmpfs", os.fsencode(root), b"tmpfs", 0, b"size=%d,nr_inodes=10000,mode=755" % FOLDER_BYTES)
    os.umask(0o022)
    for library in libraries:
        target = Path(f"{root}{library}")
        target.parent.mkdir(parents=True, exist_ok=True)
        (target.mkdir if library.is_dir() else target.touch)()
        _linux("mount", bytes(library), bytes(target), None, MS_BIND | MS_REC, None)
        kept = os.statvfs(target).f_flag & MS_NOSUID_NODEV_NOEXEC
        _linux("mount", None, bytes(target), None, MS_REMOUNT | MS_BIND | MS_RDONLY | kept, None)
        if hidden := _kit_within(library):
            _linux("mount", b"tmpfs", os.fsencode(f"{root}{hidden}"), b"tmpfs", MS_RDONLY, None)
    os.chroot(root)
    os.mkdir("/kit-box")
    os.chdir("/kit-box")


def _become_nobody() -> None:
    os.chown(".", NOBODY, NOBODY)
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)


def _drop_capabilities() -> None:
    _linux("capset", ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0)), bytes(24))


def _landlock(libraries: list[Path]) -> None:
    version = _linux("syscall", LANDLOCK_CREATE, None, 0, 1)
    everything = (1 << {1: 13, 2: 14}.get(version, 15)) - 1
    rules = _linux("syscall", LANDLOCK_CREATE, struct.pack("Q", everything), 8, 0)
    for path, rights in [(Path("."), everything), *(rule for library in libraries for rule in _readable(library))]:
        with contextlib.suppress(FileNotFoundError):  # A dangling link.
            descriptor = os.open(path, os.O_PATH)
            _linux("syscall", LANDLOCK_ADD, rules, 1, struct.pack("=Qi", rights, descriptor), 0)
            os.close(descriptor)
    _linux("syscall", LANDLOCK_RESTRICT, rules, 0)
    os.close(rules)


def _readable(library: Path) -> Iterator[tuple[Path, int]]:
    """Landlock can only allow, so a folder that holds the kit is allowed entry by entry."""
    if not (hidden := _kit_within(library)):
        yield library, READ_FILE | READ_DIR * library.is_dir() | WRITE_FILE * (str(library) in DEVICES)
        return
    yield library, READ_DIR
    for step in (hidden, *hidden.parents):
        if step == library:
            return
        yield from ((entry, READ_FILE) for entry in step.parent.iterdir() if entry != step)


def _seccomp(instructions: bytes) -> None:
    program = ctypes.create_string_buffer(instructions)
    _linux("prctl", PR_SET_SECCOMP, 2, struct.pack("HP", len(instructions) // 8, ctypes.addressof(program)), 0, 0)


def _filter_paths(libraries: list[Path]) -> None:
    handle_trapped_calls(Bounds(libraries), _linux)
    _seccomp(seccomp.trapping(os.uname().machine, PATH_ARGUMENTS))
