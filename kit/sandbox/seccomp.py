"""The system calls that a box may make. Any other fails: sockets, processes, threads, signals to others, and so on."""

import errno
import struct
import tomllib
from pathlib import Path

CALLS = tomllib.loads(Path(__file__).with_name("syscalls.toml").read_text())
# The kernel's name for each machine.
ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
# The C library falls back to an older call when it hears that a newer one does not exist.
FIRST_NEW_CALL = 424

LOAD, IF_EQUAL, IF_AT_LEAST, RETURN = 0x20, 0x15, 0x35, 0x06
ALLOW, FAIL = 0x7FFF0000, 0x50000


def program(machine: str, pid: int) -> bytes:
    """The filter, in classic BPF."""
    # These can reach other processes, so one argument, given by its place, is held to a few values.
    narrowed = {
        "kill": (0, [pid]),
        "tgkill": (0, [pid]),
        "prlimit64": (0, [0]),
        "fcntl": (1, [0, 1, 2, 3, 4, 1030]),  # Duplicate a descriptor, get and set its flags.
        "ioctl": (1, [0x5401, 0x5421, 0x5450, 0x5451]),  # TCGETS, FIONBIO, FIONCLEX, FIOCLEX.
    }
    allow, refuse = (RETURN, 0, 0, ALLOW), (RETURN, 0, 0, FAIL | errno.EPERM)
    code = [(LOAD, 0, 0, 4), (IF_EQUAL, 1, 0, ARCHITECTURES[machine]), refuse, (LOAD, 0, 0, 0)]
    for name, numbers in CALLS.items():
        body = [allow]
        if name in narrowed:
            place, values = narrowed[name]
            tests = [(IF_EQUAL, len(values) - index, 0, value) for index, value in enumerate(values)]
            body = [(LOAD, 0, 0, 16 + 8 * place), *tests, refuse, allow]
        if machine in numbers:
            code += [(IF_EQUAL, 0, len(body), numbers[machine]), *body]
    code += [(IF_AT_LEAST, 1, 0, FIRST_NEW_CALL), refuse, (RETURN, 0, 0, FAIL | errno.ENOSYS)]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in code)
