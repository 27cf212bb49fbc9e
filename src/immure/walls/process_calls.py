"""The filter that each command adds behind the process wall: which calls init decides, and which are refused."""

import errno
import functools
import signal

from immure.inside.process.path_calls import PATH_CALLS
from immure.walls import seccomp, syscalls
from immure.walls.syscalls import Above, Bits, HandOver, Refusal

_INT, _NEGATIVE = 0xFFFFFFFF, 0x80000000
_AT_EMPTY_PATH, _F_SETOWN, _F_SETLEASE, _TIOCGPTPEER = 0x1000, 8, 1024, 0x5441
#: Shells and profilers handle these signals, and do not rely on them to interrupt a system call.
_RESTARTING = (signal.SIGCHLD, signal.SIGPROF, signal.SIGVTALRM)
#: The C library also implements `fstat` with these calls, using AT_EMPTY_PATH. The value is the flags argument's index.
_ALSO_FSTAT = {"newfstatat": 3, "statx": 2}

HANDED_OVER = (
    HandOver(" ".join(sorted(PATH_CALLS.keys() - _ALSO_FSTAT)), "the path may be in /tmp, which init replaces"),
    *(
        HandOver(call, "so may this one, unless it is about an open file", (when,))
        for call, flags in _ALSO_FSTAT.items()
        for when in (Bits(flags, _AT_EMPTY_PATH, 0), Bits(0, _NEGATIVE, _NEGATIVE))
    ),
    HandOver("getcwd getsockname getpeername", "the answer may be in /tmp"),
    HandOver("fchmod fchown", "Landlock does not guard modes and owners"),
    HandOver("socket bind listen connect", "the network is the host's"),
    *(HandOver("socketpair", "a datagram could be sent to any name", (Bits(1, 0xF, kind),)) for kind in (2, 3)),
    HandOver("sendto recvfrom", "what stands for a UDP socket has no addresses", (Above(4, 0),)),
    HandOver("recvmsg", "this is how musl reads from one", (Bits(2, _INT, 0),)),
    HandOver(
        "kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo pidfd_open setpriority ioprio_set", "it names a process"
    ),
    HandOver(
        "prlimit64 sched_setaffinity sched_setattr sched_setparam sched_setscheduler", "so do these", (Above(0, 0),)
    ),
    HandOver("fcntl", "F_SETOWN does too", (Bits(1, _INT, _F_SETOWN),)),
    *(
        HandOver("rt_sigaction", "its handler must restart all these calls", (Bits(0, _INT, number), Above(1, 0)))
        for number in _RESTARTING
    ),
)

REFUSED = (
    syscalls.OWN_LISTENER,
    Refusal("openat2", errno.ENOSYS, "its flags are in memory, where a filter cannot look"),
    Refusal(
        "ioctl", errno.ENOSYS, "without TIOCGPTPEER, programs open a slave by name", (Bits(1, _INT, _TIOCGPTPEER),)
    ),
    Refusal("fcntl", errno.EINVAL, "init would wait for a lease to be given up", (Bits(1, _INT, _F_SETLEASE),)),
    # An error number of 0 makes a call succeed without running.
    Refusal("prctl", 0, "init cannot read an undumpable process's arguments", (Bits(0, _INT, 4), Bits(1, _INT, 0))),
)


@functools.cache
def program(*, is_brokered: bool) -> tuple[bytes, dict[str, str]]:
    """Return the filter, and the name of each call that it hands over, by number."""
    return seccomp.handing_over([*HANDED_OVER, *(syscalls.BROKERED_WRITES if is_brokered else ())], list(REFUSED))
