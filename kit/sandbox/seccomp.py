"""The system calls that a box may make. Any other fails: sockets, processes, threads, signals to others, and so on."""

import errno
import struct

# name:x86-64:arm64
ALLOWED = """
read:0:63 write:1:64 readv:19:65 writev:20:66 pread64:17:67 pwrite64:18:68 open:2:- openat:257:56 close:3:57
lseek:8:62 stat:4:- lstat:6:- fstat:5:80 newfstatat:262:79 statx:332:291 access:21:- faccessat:269:48
getdents64:217:61 readlink:89:- readlinkat:267:78 getcwd:79:17 chdir:80:49 fchdir:81:50 mkdir:83:- mkdirat:258:34
rmdir:84:- unlink:87:- unlinkat:263:35 rename:82:- renameat:264:38 ftruncate:77:46 fsync:74:82 fdatasync:75:83
umask:95:166 dup:32:23 dup2:33:- dup3:292:24 pipe:22:- pipe2:293:59 poll:7:- ppoll:271:73 select:23:- pselect6:270:72
mmap:9:222 munmap:11:215 mremap:25:216 mprotect:10:226 madvise:28:233 brk:12:214 futex:202:98 rt_sigaction:13:134
rt_sigprocmask:14:135 rt_sigreturn:15:139 sigaltstack:131:132 restart_syscall:219:128 alarm:37:- pause:34:-
setitimer:38:103 getitimer:36:102 nanosleep:35:101 clock_nanosleep:230:115 clock_gettime:228:113 clock_getres:229:114
gettimeofday:96:169 times:100:153 getrusage:98:165 getrlimit:97:163 getpid:39:172 getppid:110:173 gettid:186:178
getuid:102:174 geteuid:107:175 getgid:104:176 getegid:108:177 uname:63:160 sysinfo:99:179 getrandom:318:278
sched_yield:24:124 sched_getaffinity:204:123 exit:60:93 exit_group:231:94 fcntl:72:25 ioctl:16:29 kill:62:129
tgkill:234:131 prlimit64:302:261
"""
# For each machine: its column above, and the kernel's name for it.
MACHINES = {"x86_64": (1, 0xC000003E), "aarch64": (2, 0xC00000B7)}
# The C library falls back to an older call when it hears that a newer one does not exist.
FIRST_NEW_CALL = 424

LOAD, IF_EQUAL, IF_AT_LEAST, RETURN = 0x20, 0x15, 0x35, 0x06
ALLOW, FAIL = 0x7FFF0000, 0x50000


def program(machine: str, pid: int) -> bytes:
    """The filter, in classic BPF."""
    column, architecture = MACHINES[machine]
    # These can reach other processes, so one argument, given by its place, is held to a few values.
    narrowed = {
        "kill": (0, [pid]),
        "tgkill": (0, [pid]),
        "prlimit64": (0, [0]),
        "fcntl": (1, [0, 1, 2, 3, 4, 1030]),  # Duplicate a descriptor, get and set its flags.
        "ioctl": (1, [0x5401, 0x5421, 0x5450, 0x5451]),  # TCGETS, FIONBIO, FIONCLEX, FIOCLEX.
    }
    allow, refuse = (RETURN, 0, 0, ALLOW), (RETURN, 0, 0, FAIL | errno.EPERM)
    code = [(LOAD, 0, 0, 4), (IF_EQUAL, 1, 0, architecture), refuse, (LOAD, 0, 0, 0)]
    for call in (entry.split(":") for entry in ALLOWED.split()):
        body = [allow]
        if call[0] in narrowed:
            place, values = narrowed[call[0]]
            tests = [(IF_EQUAL, len(values) - index, 0, value) for index, value in enumerate(values)]
            body = [(LOAD, 0, 0, 16 + 8 * place), *tests, refuse, allow]
        if call[column] != "-":
            code += [(IF_EQUAL, 0, len(body), int(call[column])), *body]
    code += [(IF_AT_LEAST, 1, 0, FIRST_NEW_CALL), refuse, (RETURN, 0, 0, FAIL | errno.ENOSYS)]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in code)
