"""Messages between the supervisor, the launcher and init: one JSON object and its descriptors in each packet."""

from __future__ import annotations

import errno
import json
import os
import socket
import struct

from immure.inside import linux

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    Message = dict[str, Any]

MAX_PACKET = 60_000
MAX_DESCRIPTORS = 250
#: The local modes of a terminal that stands for a guest's, while that one reads lines. ECHONL alone has no effect.
READS_LINES = 0o100

_SPILLED = b"+"
_ROOM = socket.CMSG_SPACE(4 * MAX_DESCRIPTORS)
_CLOEXEC = int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))
_NOSIGNAL = int(getattr(socket, "MSG_NOSIGNAL", 0))
_CUT = int(socket.MSG_TRUNC | socket.MSG_CTRUNC)
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def adopt(descriptor: int) -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, descriptor)


def send(channel: socket.socket, message: Message, descriptors: Sequence[int] = (), most: int = MAX_PACKET) -> None:
    """Send a message. One of more than `most` bytes travels in a memory file, which only `read_order` accepts."""
    send_body(channel, _encode(message).encode(), descriptors, most)


def send_body(channel: socket.socket, body: bytes, descriptors: Sequence[int] = (), most: int = MAX_PACKET) -> None:
    if len(body) <= most:
        _send_packet(channel, body, descriptors)
        return
    with open(linux.memfd_create("immure-order"), "wb") as spill:
        spill.write(body)
        spill.flush()
        _send_packet(channel, _SPILLED, [*descriptors, spill.fileno()])


def _send_packet(channel: socket.socket, body: bytes, descriptors: Sequence[int]) -> None:
    rights = struct.pack(f"{len(descriptors)}i", *descriptors)
    channel.sendmsg([body], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)] if rights else [], _NOSIGNAL)


def receive(channel: socket.socket) -> tuple[bytes, list[int]]:
    """One packet, unparsed; empty once the other end has closed."""
    try:
        body, controls, flags, _ = channel.recvmsg(MAX_PACKET, _ROOM, _CLOEXEC)
    except ConnectionResetError:
        # The other end closed with our messages unread. What it sent before that is still queued.
        body, controls, flags, _ = channel.recvmsg(MAX_PACKET, _ROOM, _CLOEXEC)
    descriptors = [
        each for _, kind, data in controls if kind == socket.SCM_RIGHTS for each in memoryview(data).cast("i")
    ]
    if flags & _CUT:
        close_all(descriptors)
        if flags & socket.MSG_CTRUNC and len(descriptors) < MAX_DESCRIPTORS:  # The buffer had room for more.
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        raise OSError("a message was too long")
    return body, descriptors


def read_order(channel: socket.socket) -> tuple[Message | None, list[int]]:
    """The next message from the supervisor, which is trusted; None once it has closed."""
    body, descriptors = read_body(channel)
    return (json.loads(body) if body else None), descriptors


def read_body(channel: socket.socket) -> tuple[bytes, list[int]]:
    body, descriptors = receive(channel)
    if body == _SPILLED:
        with open(descriptors.pop(), "rb") as spill:
            spill.seek(0)
            body = spill.read()
    return body, descriptors


def close_all(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
