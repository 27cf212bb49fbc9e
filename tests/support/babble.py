"""Make the calls that the process wall mediates, with senseless arguments: `babble.py ROUNDS FILE SOCKET PORT`.

Every path, descriptor and address in its pools is its own or its test's. It prints a count of each call's outcomes.
"""

import collections
import ctypes
import errno
import json
import mmap
import os
import random
import socket
import struct
import sys

rounds, outside, outside_socket, port = int(sys.argv[1]), *map(os.fsencode, sys.argv[2:4]), int(sys.argv[4])
libc, chance, kept = ctypes.CDLL(None, use_errno=True), random.Random(0), []


def pointers(*contents):
    """To each, at the start of a page and just before an unreadable one; and some that lead nowhere."""
    found = [0, 1, 2**63, 2**64 - 1]
    for content in contents:
        kept.append(pages := mmap.mmap(-1, 5 * mmap.PAGESIZE))
        start, size = ctypes.addressof(ctypes.c_char.from_buffer(pages)), 4 * mmap.PAGESIZE
        pages[: len(content)] = pages[size - len(content) : size] = content
        libc.munmap(ctypes.c_void_p(start + size), mmap.PAGESIZE)
        found += [start, start + size - len(content)] * 2
    return found


os.close(os.open("own", os.O_CREAT))
os.symlink(outside, "out")
os.symlink("loop", "loop")
handles = [os.open(path, os.O_PATH) for path in ("own", ".", outside, os.path.dirname(outside))]
names = [b"own", b"out", b"loop", b"own/", b"", b"\xff", b"a" * 5000, outside, os.path.basename(outside)]
names += [b"%s/%d" % (folder, each) for folder in (b"/dev/fd", b"/proc/self/fd") for each in (*handles, 999)]
private = [b"/tmp/a", b"/tmp/a/", b"/tmp/a/b", b"/tmp/a/..", b"/tmp/\xff", b"/dev/shm/a", b"/tmp/" + b"a/" * 2040]
names += [*private, b"/proc/self/cwd/own", b"/proc/\xc2\xb2/", b"/proc/thread-self/.."]
local = [b"/tmp/a\0", b"sock", b"out", b"\xff" * 108, b"\0" + os.urandom(8), outside_socket + b"\0"]
loopback = struct.pack("!H", port), socket.inet_aton("127.0.0.1")
sockets = collections.deque([-1], maxlen=4)

POOLS = {
    "p": pointers(*(name + b"\0" for name in names), b"unended"),
    "w": pointers(*(name + b"\0" for name in private)),
    "o": pointers(bytes(256)),
    "x": [socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL],
    "d": [*handles, -100, -100, -1, 999, 2**32 + handles[2]],
    "n": [0, 1, 2, 3, 0o700, 0x100, 0x1000, -1, 2**31, 2**32, 2**63 - 1, 2**63],
    "u": [-1, os.getuid(), 2**32 - 1, 2**31],
    "t": pointers(bytes(32), b"\xff" * 32, struct.pack("4q", *[2**63 - 1] * 4), bytes(9)),
    "a": pointers(
        *(struct.pack("H", socket.AF_UNIX) + each for each in local),
        struct.pack("H2s4s8x", socket.AF_INET, *loopback),
        struct.pack("H2s14x2s4s4x", socket.AF_INET6, loopback[0], b"\xff\xff", loopback[1]),
    ),
    "l": [0, 1, 2, 3, 7, 16, 28, 110, 110, 128, 129, -1, 2**32 + 16],
    "f": [socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, -1, 2**32 + socket.AF_INET],
    "k": [
        socket.SOCK_STREAM,
        socket.SOCK_STREAM | socket.SOCK_NONBLOCK,
        socket.SOCK_SEQPACKET,
        socket.SOCK_DGRAM,
        0,
        -1,
    ],
    "z": [0, 0, 0, socket.IPPROTO_TCP, -1],
    "s": sockets,
}
#: The pool of each argument. The C library passes these on unread.
CALLS = {
    "chmod": "pn",
    "fchmod": "dn",
    "fchmodat": "dpn",
    "chown": "puu",
    "fchownat": "dpuun",
    "utimensat": "dptn",
    "truncate": "pn",
    "socket": "fkz",
    "bind": "sal",
    "listen": "sn",
    "connect": "sal",
    "sendto": "splxal",
    "getsockname": "sot",
    "stat": "po",
    "statx": "dpnno",
    "faccessat": "dpn",
    "readlinkat": "dpol",
    "getcwd": "ol",
    "statfs": "po",
    "mkdirat": "dwn",
    "symlinkat": "pdw",
    "renameat2": "dwdwn",
    "unlinkat": "dwn",
}

outcomes = collections.defaultdict(collections.Counter)
for _ in range(rounds):
    name = chance.choice(list(CALLS))
    arguments = [chance.choice(POOLS[pool]) for pool in CALLS[name]] + [0] * 2
    result = getattr(libc, name)(*map(ctypes.c_ulong, arguments))
    outcomes[name]["ok" if result >= 0 else errno.errorcode[ctypes.get_errno()]] += 1
    if name == "socket" and result >= 0:
        if len(sockets) == sockets.maxlen:
            libc.close(sockets[0])
        sockets.append(result)
print(json.dumps(outcomes))
