"""Let the supervisor see which ports of the sandbox's loopback refuse connections, and which accept them.

Filtered raw sockets receive a copy of each reply to a SYN (a SYN-ACK or a reset). The workload is not affected.
"""

from __future__ import annotations

import array
import contextlib
import socket
import struct

#: Each socket's name among init's handles, and its family.
HANDLES = {"handshakes-4": socket.AF_INET, "handshakes-6": socket.AF_INET6}
#: Where a TCP header has its flags, the flags that matter, and their values in each answer.
FLAGS_AT, FLAGS, ACCEPTED, REFUSED = 13, 0x17, 0x12, 0x14

_ATTACH_FILTER = 26
#: A classic BPF filter for those replies. The index register holds the offset of the TCP header.
_ANSWERS = (
    (0x50, 0, 0, FLAGS_AT),
    (0x54, 0, 0, FLAGS),
    (0x15, 3, 0, ACCEPTED),
    (0x15, 0, 3, REFUSED),
    (0x40, 0, 0, 4),  # The sequence number, which is 0 unless the reset ends an open connection.
    (0x15, 0, 1, 0),
    (0x06, 0, 0, 128),  # Keep the headers.
    (0x06, 0, 0, 0),  # Drop it.
)
_PROGRAMS = {
    # Accept only packets from 127.0.0.0/8, and set the index register to the length of the IP header.
    socket.AF_INET: ((0x30, 0, 0, 12), (0x15, 0, len(_ANSWERS), 127), (0xB1, 0, 0, 0), *_ANSWERS),
    socket.AF_INET6: ((0x01, 0, 0, 0), *_ANSWERS),
}


def open_sockets() -> dict[str, int]:
    """Open the raw sockets that this host allows. They are only used for hints, so a failure is ignored."""
    handles = {}
    for name, family in HANDLES.items():
        code = array.array("B", b"".join(struct.pack("HBBI", *each) for each in _PROGRAMS[family]))
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_RAW, socket.IPPROTO_TCP) as raw:
            program = struct.pack("HP", len(_PROGRAMS[family]), code.buffer_info()[0])
            raw.setsockopt(socket.SOL_SOCKET, _ATTACH_FILTER, program)
            handles[name] = raw.detach()
    return handles
