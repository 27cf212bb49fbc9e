"""Messages between the supervisor, the launcher and init: one JSON object and its descriptors in each packet.

`immure exec` uses them too, so the modules that are slow to load, `socket` and `linux`, are imported only where needed.
"""

from __future__ import annotations

import _socket
import errno
import json
import os
import struct
from collections.abc import Callable, Iterator, Sequence

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket
    from typing import Any

Message = dict[str, "Any"]
#: Work for init's loop. It yields each descriptor and poll event that it waits for.
Waits = Iterator[tuple[int, int]]
#: Serves one request to init, given the request, the channel for its replies, and its other descriptors.
RequestHandler = Callable[[Message, "socket.socket", list[int]], Waits]

MAX_PACKET = 60_000
MAX_DESCRIPTORS = 250
#: A flag (ECHONL) set on the host's terminal to signal that the matching terminal in a micro-VM is reading lines.
#: ECHONL has no effect by itself.
READS_LINES = 0o100

_IN_MEMORY_FILE = b"+"
_ANCILLARY_SIZE = _socket.CMSG_SPACE(4 * MAX_DESCRIPTORS)
_CLOEXEC = int(getattr(_socket, "MSG_CMSG_CLOEXEC", 0))
_NOSIGNAL = int(getattr(_socket, "MSG_NOSIGNAL", 0))
_TRUNCATED = int(_socket.MSG_TRUNC | _socket.MSG_CTRUNC)
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def pair() -> tuple[socket.socket, socket.socket]:
    import socket

    return socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)


def adopt(descriptor: int) -> socket.socket:
    import socket

    return socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET, 0, descriptor)


def send(channel: _socket.socket, message: Message, descriptors: Sequence[int] = (), most: int = MAX_PACKET) -> None:
    """Send a message. One of more than `most` bytes travels in a memory file, which only `read_trusted` accepts."""
    send_body(channel, _encode(message).encode(), descriptors, most)


def send_body(channel: _socket.socket, body: bytes, descriptors: Sequence[int] = (), most: int = MAX_PACKET) -> None:
    if len(body) <= most:
        _send_packet(channel, body, descriptors)
        return
    from immure.inside.core import linux

    with open(linux.memfd_create("immure-order"), "wb") as file:
        file.write(body)
        file.flush()
        _send_packet(channel, _IN_MEMORY_FILE, [*descriptors, file.fileno()])


def _send_packet(channel: _socket.socket, body: bytes, descriptors: Sequence[int]) -> None:
    rights = struct.pack(f"{len(descriptors)}i", *descriptors)
    channel.sendmsg([body], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)] if rights else [], _NOSIGNAL)


def receive(channel: _socket.socket) -> tuple[bytes, list[int]]:
    """Return one packet, unparsed, and its descriptors. The packet is empty once the other end has closed."""
    try:
        body, controls, flags, _ = channel.recvmsg(MAX_PACKET, _ANCILLARY_SIZE, _CLOEXEC)
    except ConnectionResetError:
        # The other end closed with our messages unread. What it sent before that is still queued.
        body, controls, flags, _ = channel.recvmsg(MAX_PACKET, _ANCILLARY_SIZE, _CLOEXEC)
    descriptors = [
        each for _, kind, data in controls if kind == _socket.SCM_RIGHTS for each in memoryview(data).cast("i")
    ]
    if flags & _TRUNCATED:
        close_all(descriptors)
        if flags & _socket.MSG_CTRUNC and len(descriptors) < MAX_DESCRIPTORS:  # The buffer had room for more.
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        raise OSError("a message was too long")
    return body, descriptors


def read_trusted(channel: _socket.socket) -> tuple[Message | None, list[int]]:
    """Return the next message from a trusted sender, or None once that has closed."""
    body, descriptors = read_body(channel)
    return (json.loads(body) if body else None), descriptors


def read_config(channel: _socket.socket) -> tuple[Message | None, dict[str, int]]:
    """Return a helper process's first message, and its descriptors by the names that it lists under `handles`."""
    config, descriptors = read_trusted(channel)
    return config, dict(zip(config["handles"], descriptors, strict=True)) if config else {}


def read_body(channel: _socket.socket) -> tuple[bytes, list[int]]:
    body, descriptors = receive(channel)
    if body == _IN_MEMORY_FILE:
        with open(descriptors.pop(), "rb") as file:
            file.seek(0)
            body = file.read()
    return body, descriptors


def close_all(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
