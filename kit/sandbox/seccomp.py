"""The system calls that a box may make. Any other fails: sockets, processes, threads, signals to others, and so on."""

import errno
import struct
import tomllib
from collections.abc import Iterable
from pathlib import Path

CALLS = tomllib.loads(Path(__file__).with_name("syscalls.toml").read_text())
# The kernel's name for each machine.
ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
# The C library falls back to an older call when it hears that a newer one does not exist.
FIRST_NEW_CALL = 424

LOAD, IF_EQUAL, IF_AT_LEAST, RETURN = 0x20, 0x15, 0x35, 0x06
ALLOW, TRAP, FAIL = 0x7FFF0000, 0x30000, 0x50000
# Where the filter finds a call's number, its machine and its first argument.
NUMBER, ARCHITECTURE, ARGUMENTS = 0, 4, 16
# As a sixth argument, which no call with a path has, this says that the path has been checked.
CHECKED = 0x6B697421

# Of classic BPF: an operation, how far to jump if it holds and if not, and a value.
Instruction = tuple[int, int, int, int]
_ALLOW, _REFUSE = (RETURN, 0, 0, ALLOW), (RETURN, 0, 0, FAIL | errno.EPERM)


def allowing(machine: str, pid: int) -> bytes:
    """The filter that allows the listed calls alone."""
    # These can reach other processes, so one argument, given by its place, is held to a few values.
    narrowed = {
        "kill": _allow_if(0, [pid]),
        "tgkill": _allow_if(0, [pid]),
        "prlimit64": _allow_if(0, [0]),
        "fcntl": _allow_if(1, [0, 1, 2, 3, 4, 5, 6, 1030]),  # Duplicate a descriptor; its flags; locks, for SQLite.
        "ioctl": _allow_if(1, [0x5401, 0x5421, 0x5450, 0x5451]),  # TCGETS, FIONBIO, FIONCLEX, FIOCLEX.
    }
    others = [(IF_AT_LEAST, 1, 0, FIRST_NEW_CALL), _REFUSE, (RETURN, 0, 0, FAIL | errno.ENOSYS)]
    return _program(machine, {name: narrowed.get(name, [_ALLOW]) for name in CALLS}, others)


def trapping(machine: str, names: Iterable[str]) -> bytes:
    """The filter that raises SIGSYS in place of these calls, until they come back as CHECKED."""
    return _program(machine, dict.fromkeys(names, _allow_if(5, [CHECKED], (RETURN, 0, 0, TRAP))), [_ALLOW])


def _allow_if(place: int, values: list[int], otherwise: Instruction = _REFUSE) -> list[Instruction]:
    tests = [(IF_EQUAL, len(values) - index, 0, value) for index, value in enumerate(values)]
    return [(LOAD, 0, 0, ARGUMENTS + 8 * place), *tests, otherwise, _ALLOW]


def _program(machine: str, rules: dict[str, list[Instruction]], others: list[Instruction]) -> bytes:
    code = [(LOAD, 0, 0, ARCHITECTURE), (IF_EQUAL, 1, 0, ARCHITECTURES[machine]), _REFUSE, (LOAD, 0, 0, NUMBER)]
    for name, rule in rules.items():
        if machine in CALLS[name]:
            code += [(IF_EQUAL, 0, len(rule), CALLS[name][machine]), *rule]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in code + others)
