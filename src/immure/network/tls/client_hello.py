"""Recognise what a client says first: a TLS ClientHello (RFC 8446), an HTTP request, or something else."""

import re
from typing import Literal, NamedTuple

from immure.network import limits

HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"

_HANDSHAKE, _CLIENT_HELLO = 22, 1
_SERVER_NAME, _ALPN = 0, 16
_REQUEST_LINE = re.compile(rb"\s*+[!-~]++[ \t]++[^\n]*[ \t]HTTP/\d")
_SSH_GREETING = re.compile(rb"SSH-2\.0-[ -~]{1,245}\r?\n")
_PARTIAL_REQUEST_LINE = re.compile(rb"\s*+(?:[A-Z-]{0,20}|[A-Z-]{3,20}[ \t]++(?:[/*hH][^\n]*)?)")


class Opening(NamedTuple):
    """The protocol that a client's first bytes show, with the server name and ALPN list of a ClientHello."""

    protocol: Literal["tls", "http", "h2", "other"]
    server_name: str | None = None
    alpn: tuple[str, ...] = ()


def recognise(data: bytes) -> Opening | None:
    """Identify a client's first bytes, or return None until enough arrive. Raises ValueError for bad TLS."""
    if data[:1] == bytes([_HANDSHAKE]) and data[1:2] in (b"", b"\x03"):
        hello = _first_message(data)
        opening = None if hello is None else _client_hello(_Reader(hello))
    elif HTTP2_PREFACE.startswith(data[: len(HTTP2_PREFACE)]):
        opening = Opening("h2") if len(data) >= len(HTTP2_PREFACE) else None
    elif _REQUEST_LINE.match(data):
        opening = Opening("http")
    else:
        opening = None if _PARTIAL_REQUEST_LINE.fullmatch(data) else Opening("other")
    if opening is None and len(data) > limits.HEAD_BYTES:
        raise ValueError(f"its first message is longer than {limits.HEAD_BYTES >> 10}K")
    return opening


def is_ssh(data: bytes) -> bool:
    """Return whether `data` starts with a whole SSH greeting (RFC 4253), which no server could take for HTTP."""
    return _SSH_GREETING.match(data) is not None and not _REQUEST_LINE.match(data)


def _first_message(data: bytes) -> bytes | None:
    """Return the ClientHello's body, which may be split over any number of records, or None until it is whole."""
    message = bytearray()
    offset = 0
    while len(message) < 4 or len(message) < 4 + int.from_bytes(message[1:4]):
        length = int.from_bytes(data[offset + 3 : offset + 5])
        if len(data) < offset + 5 + length:
            return None
        if data[offset] != _HANDSHAKE or not length:
            raise ValueError("its ClientHello is interrupted")
        message += data[offset + 5 : offset + 5 + length]
        offset += 5 + length
    if message[0] != _CLIENT_HELLO:
        raise ValueError("its TLS does not start with a ClientHello")
    return bytes(message[4 : 4 + int.from_bytes(message[1:4])])


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data, self._offset = data, 0

    def __bool__(self) -> bool:
        return self._offset < len(self._data)

    def take(self, count: int) -> bytes:
        self._offset += count
        if self._offset > len(self._data):
            raise ValueError("its ClientHello is malformed")
        return self._data[self._offset - count : self._offset]

    def vector(self, length_bytes: int) -> bytes:
        return self.take(int.from_bytes(self.take(length_bytes)))


def _client_hello(hello: _Reader) -> Opening:
    hello.take(2 + 32)  # The version and the random.
    for length_bytes in (1, 2, 1):  # The session, the ciphers and the compression methods.
        hello.vector(length_bytes)
    extensions = _Reader(hello.vector(2) if hello else b"")
    names, protocols = [], []
    while extensions:
        kind = int.from_bytes(extensions.take(2))
        body = _Reader(extensions.vector(2))
        items = _Reader(body.vector(2) if kind in (_SERVER_NAME, _ALPN) else b"")
        while items:
            if kind == _SERVER_NAME:
                items.take(1)
                names.append(items.vector(2).decode(errors="backslashreplace"))
            else:
                protocols.append(items.vector(1).decode(errors="backslashreplace"))
    if len(names) > 1:
        raise ValueError("its ClientHello names more than one server")
    return Opening("tls", names[0] if names else None, tuple(protocols))
