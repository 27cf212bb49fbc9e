"""Cleartext HTTP/2 on a connection without request rules. Each request's host is checked; the bytes pass unchanged."""

import socket

import hpack

from immure.network import limits
from immure.network.decisions import Destination
from immure.network.tls import client_hello

_FRAME_HEADER = 9
_HEADERS, _CONTINUATION = 1, 9
_END_HEADERS, _PADDED, _PRIORITY = 0x04, 0x08, 0x20


class _Frames:
    """Reads a client's frames, and holds back each block of headers until it is whole and has been checked."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._decoder = hpack.Decoder(limits.HEAD_BYTES)
        self._decoder.max_allowed_table_size = limits.HEAD_BYTES
        self._held, self._block = bytearray(), bytearray()
        #: `_offset` is how much of `_held` has been parsed. `_unread` is how many further bytes pass without parsing.
        self._offset, self._unread = 0, len(client_hello.HTTP2_PREFACE)
        self._is_in_block = False

    def feed(self, data: bytes) -> bytes:
        """Take bytes from the client, and return those that can be sent on. Raises `Denied`."""
        self._held += data
        checked = 0
        while self._step():
            if not self._is_in_block:
                checked = self._offset
            elif self._offset - checked > 2 * limits.HEAD_BYTES:
                raise self._destination.malformed(f"its head is longer than {limits.HEAD_BYTES >> 10}K")
        ready = bytes(self._held[:checked])
        del self._held[:checked]
        self._offset -= checked
        return ready

    def _step(self) -> bool:
        """Read one frame, or a part of one that has no headers. False if more must arrive first."""
        if self._unread:
            count = min(self._unread, len(self._held) - self._offset)
            self._offset, self._unread = self._offset + count, self._unread - count
            return count > 0
        header = self._held[self._offset : self._offset + _FRAME_HEADER]
        if len(header) < _FRAME_HEADER:
            return False
        length = int.from_bytes(header[:3])
        kind = header[3]
        flags = header[4]
        if (kind == _CONTINUATION) != self._is_in_block or (
            kind in (_HEADERS, _CONTINUATION) and length > limits.HEAD_BYTES
        ):
            raise self._destination.malformed("it is not valid HTTP/2, or it passed the limit on heads")
        if kind not in (_HEADERS, _CONTINUATION):
            self._unread = _FRAME_HEADER + length
            return True
        start = self._offset + _FRAME_HEADER
        if len(payload := self._held[start : start + length]) < length:
            return False
        self._offset = start + length
        self._block += _fragment(payload, flags) if kind == _HEADERS else payload
        self._is_in_block = not flags & _END_HEADERS
        if not self._is_in_block:
            self._check_block()
        return True

    def _check_block(self) -> None:
        block = bytes(self._block)
        self._block = bytearray()
        try:
            fields = [(bytes(name).lower(), bytes(value)) for name, value in self._decoder.decode(block, raw=True)]
        except hpack.HPACKError:
            raise self._destination.malformed("it is not valid HTTP/2, or it passed the limit on heads") from None
        named = [value for name, value in fields if name in (b":authority", b"host")]
        if not named and any(name == b":method" for name, _ in fields):
            named = [b""]
        for host in named:
            self._destination.require_name(host.decode("latin-1"), "Host")


def _fragment(payload: bytearray, flags: int) -> bytearray:
    """Return the part of a HEADERS frame's payload that holds headers."""
    if flags & _PADDED and payload:
        payload = payload[1 : max(len(payload) - payload[0], 0)]
    return payload[5:] if flags & _PRIORITY else payload


def check_hosts(destination: Destination, client: socket.socket, server: socket.socket, data: bytes) -> None:
    """Pass frames on until the client ends. `data` starts with the preface."""
    frames = _Frames(destination)
    while data:
        with destination.gate.parse_lock.to_parse(len(data)):
            ready = frames.feed(data)
        destination.upload(len(ready))
        server.sendall(ready)
        data = client.recv(limits.WINDOW)
