"""Replace a secret that a destination sends back, in a header or anywhere in a stream of bytes."""

import base64
import re
import string
import zlib
from collections.abc import Iterable, Iterator
from typing import Protocol
from urllib.parse import quote_from_bytes, quote_plus

_PIECE = 256 << 10
_WORD = (string.ascii_letters + string.digits + "-_.~+/=%\\").encode()
_PRINTABLE = bytes(range(0x20, 0x100))
#: A shorter piece of an encoded secret would match by chance.
_SHORTEST_FRAGMENT = 12
#: What the JSON writers of Go, Gson and .NET escape by default, and how.
_JSON_ESCAPES = ((b"<>&", rb"\u%04x"), (b"<>&='", rb"\u%04x"), (b"<>&'+`", rb"\u%04X"))


class Sieve(Protocol):
    def feed(self, data: bytes) -> bytes:
        """What can be passed on now. Raises ConnectionError for what cannot be searched."""

    def flush(self) -> bytes:
        """The rest, at the end."""


def spellings(value: bytes, stand_in: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The usual encodings of a value, each with what replaces it."""
    yield value, stand_in
    in_json = value.replace(b"\\", b"\\\\").replace(b'"', b'\\"')
    in_markup = value.replace(b"&", b"&amp;").replace(b"<", b"&lt;").replace(b">", b"&gt;").replace(b'"', b"&quot;")
    in_urls = (quote_from_bytes(value, ""), quote_from_bytes(value), quote_plus(value))
    for spelling in (in_json, in_json.replace(b"/", b"\\/"), in_markup, *map(str.encode, in_urls)):
        yield spelling, stand_in
    for escaped, form in _JSON_ESCAPES:
        yield b"".join(form % byte if byte in escaped else bytes([byte]) for byte in in_json), stand_in
    # Within a longer text, base64 gives one of three spellings. The characters at its edges depend on the neighbours.
    for shift in range(3):
        cores = [base64.b64encode(each[shift:][: (len(value) - shift) // 3 * 3]) for each in (value, stand_in)]
        if len(cores[0]) >= _SHORTEST_FRAGMENT:
            yield cores[0], cores[1]
            yield cores[0].translate(_URL_SAFE), cores[1].translate(_URL_SAFE)


_URL_SAFE = bytes.maketrans(b"+/", b"-_")


def fitted(pair: tuple[bytes, bytes]) -> tuple[bytes, bytes]:
    """The same replacement, cut or padded to the length of what it replaces."""
    old, new = pair
    return old, new[: len(old)].ljust(len(old), b"_")


class Echoes:
    """A set of replacements."""

    def __init__(self, pairs: Iterable[tuple[bytes, bytes]]) -> None:
        self._pairs = dict(sorted(dict(pairs).items(), key=lambda pair: -len(pair[0])))
        self._longest = max(map(len, self._pairs), default=1)
        self._letters = _PRINTABLE if b"".join(self._pairs).translate(None, _WORD) else _WORD
        self.keeps_length = all(len(old) == len(new) for old, new in self._pairs.items())

    def same_length(self) -> "Echoes":
        """For formats with lengths inside them."""
        return Echoes(map(fitted, self._pairs.items()))

    def replace(self, data: bytes) -> bytes:
        found = [old for old in self._pairs if old in data]
        # In one pass, so that a stand-in is never itself searched.
        return re.sub(b"|".join(map(re.escape, found)), lambda match: self._pairs[match[0]], data) if found else data

    def split(self, data: bytes) -> tuple[bytes, bytes]:
        """What is safe to pass on, with its replacements made; and the tail, which could be the start of a secret.

        The tail is the last unfinished word, whatever it is. If only a true start were held back, the workload could
        have its guesses echoed and learn the secret one character at a time.
        """
        tail = data[max(len(data) - self._longest + 1, 0) :]
        cut = len(data) - len(tail) + len(tail.rstrip(self._letters))
        found = [old for old in self._pairs if cut < len(data) and old in data]
        for match in re.finditer(b"|".join(map(re.escape, found)), data) if found else ():
            if match.start() < cut < match.end():  # The tail begins within a whole one, which must not be cut in two.
                cut = match.start()
        return self.replace(data[:cut]), data[cut:]


class Plain:
    def __init__(self, echoes: Echoes) -> None:
        self._echoes, self._held = echoes, b""

    def feed(self, data: bytes) -> bytes:
        safe, self._held = self._echoes.split(self._held + data)
        return safe

    def flush(self) -> bytes:
        held, self._held = self._held, b""
        return self._echoes.replace(held)


class Compressed:
    """gzip or deflate. It is compressed again piece by piece, so a body that expands hugely takes no more memory."""

    def __init__(self, inner: Sieve, *, is_gzip: bool) -> None:
        self._inner, self._is_gzip = inner, is_gzip
        self._unpacker: zlib._Decompress | None = None
        self._packer = zlib.compressobj(1, wbits=31 if is_gzip else 15)
        self._is_begun = False

    def feed(self, data: bytes) -> bytes:
        pieces = [self._packer.compress(self._inner.feed(piece)) for piece in self._unpacked(data)]
        return b"".join(pieces) + self._packer.flush(zlib.Z_SYNC_FLUSH) if pieces else b""

    def _unpacked(self, data: bytes) -> Iterator[bytes]:
        while data:
            self._is_begun = True
            # Servers send "deflate" both with zlib's header and without it.
            unpacker = self._unpacker or zlib.decompressobj(31 if self._is_gzip else 15 if data[0] & 15 == 8 else -15)
            try:
                while piece := unpacker.decompress(data, _PIECE):
                    yield piece
                    data = unpacker.unconsumed_tail
                    if unpacker.eof:
                        break
            except zlib.error:
                raise ConnectionError("its body is not compressed as it says") from None
            self._unpacker, data = (None, unpacker.unused_data) if unpacker.eof else (unpacker, b"")

    def flush(self) -> bytes:
        if self._unpacker:
            raise ConnectionError("its compressed body is cut short")
        return self._packer.compress(self._inner.flush()) + self._packer.flush() if self._is_begun else b""


class GrpcMessages:
    """Nothing is held back past a message's end, since the next one may wait for the client's answer to it."""

    def __init__(self, echoes: Echoes) -> None:
        self._inner = Plain(echoes.same_length())
        self._prefix, self._left = b"", 0

    def feed(self, data: bytes) -> bytes:
        pieces, view = [], memoryview(data)
        while view:
            if not self._left:
                taken = 5 - len(self._prefix)
                self._prefix, view = self._prefix + view[:taken], view[taken:]
                if len(self._prefix) < 5:
                    break
                if self._prefix[0] & 0x7F:
                    raise ConnectionError("it compresses its gRPC messages, so they cannot be searched")
                pieces.append(self._prefix)
                self._left, self._prefix = int.from_bytes(self._prefix[1:]), b""
            piece, view = view[: self._left], view[self._left :]
            self._left -= len(piece)
            pieces += [self._inner.feed(bytes(piece)), b"" if self._left else self._inner.flush()]
        return b"".join(pieces)

    def flush(self) -> bytes:
        return b""  # Whatever is left is part of a message that was cut short.


class WebSocketFrames:
    """A server's frames (RFC 6455), written anew, so that a secret is found across the fragments of a message."""

    def __init__(self, echoes: Echoes) -> None:
        self._echoes, self._inner = echoes, Plain(echoes)
        self._held = bytearray()
        #: The first byte of the frame in hand, and how much of its payload is still to come.
        self._frame: tuple[int, int] | None = None

    def feed(self, data: bytes) -> bytes:
        self._held += data
        pieces = []
        while frame := self._frame or self._read_header():
            first, left = self._frame = frame
            if len(self._held) < min(left, _PIECE):
                break
            payload = bytes(self._held[:left])
            del self._held[:left]
            left -= len(payload)
            self._frame = (first & 0x80, left) if left else None
            if first & 0x08:  # A control frame, which may come between fragments.
                pieces.append(_frame(first, self._echoes.same_length().replace(payload)))
            elif left or not first & 0x80:
                pieces.append(_frame(first & 0x0F, self._inner.feed(payload)))
            else:
                pieces.append(_frame(first, self._inner.feed(payload) + self._inner.flush()))
        return b"".join(pieces)

    def _read_header(self) -> tuple[int, int] | None:
        held = self._held
        if len(held) < 2 or len(held) < (end := {126: 4, 127: 10}.get(held[1], 2)):
            return None
        if held[0] & 0x70 or held[1] & 0x80 or (held[0] & 0x08 and end > 2):
            raise ConnectionError("its WebSocket frames are masked, compressed or malformed")
        frame = held[0], held[1] if end == 2 else int.from_bytes(held[2:end])
        del held[:end]
        return frame

    def flush(self) -> bytes:
        return b""


def _frame(first: int, payload: bytes) -> bytes:
    count = len(payload)
    length = (
        bytes([count])
        if count < 126
        else b"\x7e" + count.to_bytes(2)
        if count < 1 << 16
        else b"\x7f" + count.to_bytes(8)
    )
    return bytes([first]) + length + payload
