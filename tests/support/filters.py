"""Run a program under a seccomp filter that fails one system call, as a host that lacks or forbids it would.

It shares no code with immure's own filter, and runs as a script so that the test's process stays unfiltered.
"""

import ctypes
import errno
import os
import struct
import sys

_LOAD, _AND, _IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
_ALLOW, _ERRNO = 0x7FFF0000, 0x00050000


def failing(call, *, argument=0, equals=None, has=None, code=errno.EPERM):
    """The prefix for a command in which `call` fails: always, or if an argument `equals` or `has` some bits."""
    mask, value = (0xFFFFFFFF, equals) if equals is not None else (has or 0, has or 0)
    return [sys.executable, "-I", "-S", __file__, call, str(argument), str(mask), str(value), str(code)]


#: The prefix for a command on a host that forbids user namespaces.
NO_USER_NAMESPACES = failing("clone,unshare", has=0x10000000)
#: The prefix for one on a host that makes them and denies their capabilities: loopback stays down, and nothing mounts.
NO_CAPABILITIES_IN_NAMESPACES = failing("ioctl", argument=1, equals=0x8914) + failing("mount,open_tree,sethostname")


def number_of(call):
    return ctypes.CDLL("libseccomp.so.2").seccomp_syscall_resolve_name(call.encode())


def _install(call, argument, mask, value, error):
    program = [
        (_LOAD, 0, 0, 0),
        (_IF_EQUAL, 0, 4, number_of(call)),
        (_LOAD, 0, 0, 16 + 8 * argument),
        (_AND, 0, 0, mask),
        (_IF_EQUAL, 0, 1, value),
        (_RETURN, 0, 0, _ERRNO | error),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    header = ctypes.create_string_buffer(struct.pack("HP", len(program), ctypes.addressof(code)))
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
    no_new_privs, set_seccomp = 38, 22
    if prctl(no_new_privs, 1, 0, 0, 0) or prctl(set_seccomp, 2, ctypes.addressof(header), 0, 0):
        raise OSError(ctypes.get_errno(), "cannot install the filter")


if __name__ == "__main__":
    for name in sys.argv[1].split(","):
        _install(name, *map(int, sys.argv[2:6]))
    os.execv(sys.argv[6], sys.argv[6:])
