"""The FUSE protocol, version 7.31, on a byte stream: the layout of its messages, and the loops at either end."""

from __future__ import annotations

import errno
import os
import struct
from collections.abc import Callable, Iterator, Mapping

Operation = Callable[["FuseRequest"], bytes | None]

MAX_DATA = 128 << 10
_MAX_MESSAGE_BYTES = MAX_DATA + 8192

_REQUEST = struct.Struct("IIQQII8x")
_REPLY = struct.Struct("IiQ")
_ATTRIBUTES = struct.Struct("QQQqqqIIIIIIIII4x")
_ENTRY = struct.Struct("Q8xQQII")
_VALIDITY = struct.Struct("QI4x")
_NAME = struct.Struct("QQII")
_SECOND = 10**9

_ASYNC_READ, _ATOMIC_O_TRUNC, _BIG_WRITES, _AUTO_INVAL_DATA = 1, 1 << 3, 1 << 5, 1 << 12
_PARALLEL_DIROPS, _CACHE_SYMLINKS = 1 << 18, 1 << 23
_WANTED = _ASYNC_READ | _ATOMIC_O_TRUNC | _BIG_WRITES | _AUTO_INVAL_DATA | _PARALLEL_DIROPS | _CACHE_SYMLINKS

KEEP_CACHE, NO_FLUSH = 1 << 1, 1 << 5
SET_MODE, SET_UID, SET_GID, SET_SIZE, SET_ATIME, SET_MTIME, SET_HANDLE, ATIME_NOW, MTIME_NOW = (
    1 << bit for bit in range(9)
)


class FuseRequest:
    """One call from the guest's kernel, which may be hostile."""

    def __init__(self, node: int, user: int, group: int, body: memoryview) -> None:
        self.node, self.user, self.group, self.rest = node, user, group, body

    def unpack(self, layout: str) -> tuple[int, ...]:
        fields = struct.unpack_from(layout, self.rest)
        self.rest = self.rest[struct.calcsize(layout) :]
        return fields

    def text(self) -> bytes:
        text = bytes(self.rest).partition(b"\0")[0]
        self.rest = self.rest[len(text) + 1 :]
        return text

    def name(self) -> bytes:
        name = self.text()
        if name in (b"", b".", b"..") or b"/" in name:
            raise OSError(errno.EINVAL, "not a file name")
        return name


def init_reply(request: FuseRequest) -> bytes:
    _, _, read_ahead, offered = request.unpack("IIII")
    return struct.pack("IIIIHHII36x", 7, 31, read_ahead, offered & _WANTED, 16, 12, MAX_DATA, 1)


def attributes(status: os.stat_result, inode: int, mode: int, user: int, group: int) -> bytes:
    times = (status.st_atime_ns, status.st_mtime_ns, status.st_ctime_ns)
    seconds, parts = zip(*(divmod(each, _SECOND) for each in times), strict=True)
    rest = (mode, status.st_nlink, user, group, status.st_rdev & 0xFFFFFFFF, status.st_blksize)
    return _ATTRIBUTES.pack(inode, status.st_size, status.st_blocks, *seconds, *parts, *rest)


def entry(node: int, name_ttl: float, attributes_ttl: float, described: bytes = bytes(_ATTRIBUTES.size)) -> bytes:
    """Pack the reply to a lookup. Node 0 says that there is no such name."""
    (name, name_part), (rest, rest_part) = _split(name_ttl), _split(attributes_ttl)
    return _ENTRY.pack(node, name, rest, name_part, rest_part) + described


def attributes_reply(seconds: float, described: bytes) -> bytes:
    return _VALIDITY.pack(*_split(seconds)) + described


def opened(handle: int, flags: int = 0) -> bytes:
    return struct.pack("QI4x", handle, flags)


def directory_entry(name: bytes, inode: int, kind: int, next_offset: int) -> bytes:
    return _NAME.pack(inode, next_offset, len(name), kind >> 12) + name + bytes(-len(name) % 8)


def _split(seconds: float) -> tuple[int, int]:
    return divmod(int(seconds * _SECOND), _SECOND)


def serve(stream: int, operations: Mapping[int, Operation]) -> None:
    """Answer the guest's requests, on the host. An operation that returns None has no reply."""
    for message in _messages(stream, _REQUEST.size):
        _, code, unique, node, user, group = _REQUEST.unpack_from(message)
        request = FuseRequest(node, user, group, memoryview(message)[_REQUEST.size :])
        try:
            body, failure = (operations[code](request), 0) if code in operations else (b"", errno.ENOSYS)
        except OSError as error:
            body, failure = b"", error.errno or errno.EIO
        except (LookupError, ValueError, OverflowError, struct.error):
            body, failure = b"", errno.EINVAL
        if body is not None:
            _write_all(stream, _REPLY.pack(_REPLY.size + len(body), -failure, unique) + body)


def carry_requests(device: int, stream: int) -> None:
    """Copy requests from the guest's FUSE device to the host."""
    buffer = memoryview(bytearray(_MAX_MESSAGE_BYTES))
    while True:
        try:
            _write_all(stream, buffer[: os.readv(device, [buffer])])
        except FileNotFoundError:  # Its caller has gone.
            continue


def carry_replies(device: int, stream: int) -> None:
    """Copy replies from the host to the guest's FUSE device, which takes one whole message in each write."""
    for message in _messages(stream, _REPLY.size):
        try:
            os.write(device, message)
        except FileNotFoundError:
            continue


def _messages(stream: int, shortest: int) -> Iterator[bytearray]:
    """Split a stream into messages, each of which starts with its length."""
    pending = bytearray()
    buffer = memoryview(bytearray(_MAX_MESSAGE_BYTES))
    while count := os.readv(stream, [buffer]):
        pending += buffer[:count]
        while len(pending) >= shortest:
            length = int.from_bytes(pending[:4], "little")
            if not shortest <= length <= _MAX_MESSAGE_BYTES:
                raise OSError(errno.EPROTO, "a file request has an impossible length")
            if len(pending) < length:
                break
            yield pending[:length]
            del pending[:length]


def _write_all(stream: int, data: bytes | memoryview) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(stream, rest) :]
