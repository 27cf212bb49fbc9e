"""Find the commits in a git pack that a workload made, to tell whether a push keeps a branch's history.

Each commit's id is computed from its content, so a pack cannot misstate a commit's parents. git itself cannot do this,
since it refuses a pack whose files are deltas of objects that only the server has.
"""

import contextlib
import hashlib
import re
import zlib
from collections.abc import Callable

#: The most objects that are read, and the most bytes that they may unpack to. git puts a pack's commits first.
_MAX_OBJECTS, _MAX_BYTES = 10_000, 16 << 20
#: The most steps in reading deltas and following parents, for all of a push's refs together.
_MAX_STEPS = 500_000
_COMMIT, _TAG, _OFFSET_DELTA, _ID_DELTA = 1, 4, 6, 7
_PARENTS = re.compile(rb"tree [0-9a-f]+\n((?:parent [0-9a-f]+\n)*)")


class History:
    """The parents of the commits at the start of a pack. Whatever cannot be read is left unknown."""

    def __init__(self, pack: "Reader", id_length: int) -> None:
        self._reader = pack
        self._algorithm, self._id_bytes = "sha1" if id_length == 40 else "sha256", id_length // 2
        self._room, self._steps = _MAX_BYTES, _MAX_STEPS
        #: Each commit's content, by its offset in the pack and by its id.
        self._commits: dict[int | str, bytes] = {}
        self._parents: dict[str, list[str]] = {}
        with contextlib.suppress(ValueError, zlib.error):
            count = int.from_bytes(self._reader.take(12)[8:])
            for _ in range(min(count, _MAX_OBJECTS)):
                self._read_object()

    def leads_back(self, new: str, old: str) -> bool:
        """Return whether the pack proves that `old` is `new`, or one of its ancestors."""
        seen, pending = {new}, [new]
        while pending and old not in seen and self._steps > 0:
            parents = self._parents.get(pending.pop(), [])
            self._steps -= len(parents)
            pending += set(parents) - seen
            seen.update(parents)
        return old in seen

    def _read_object(self) -> None:
        reader, offset = self._reader, self._reader.place
        first = reader.byte()
        kind, size = first >> 4 & 7, first & 15 | (reader.number() << 4 if first & 128 else 0)
        base: int | str | None = None
        if kind == _OFFSET_DELTA:
            base = offset - reader.distance()
        elif kind == _ID_DELTA:
            base = reader.take(self._id_bytes).hex()
        elif kind not in (_COMMIT, _TAG):
            raise ValueError("the commits are over")
        self._spend(size)
        content = reader.inflate(size)
        if base in self._commits:
            content = self._patched(self._commits[base], Reader(content))
        elif kind != _COMMIT:
            return
        name = hashlib.new(self._algorithm, b"commit %d\0%s" % (len(content), content)).hexdigest()
        self._commits[offset] = self._commits[name] = content
        if match := _PARENTS.match(content):
            self._parents[name] = match[1].decode().split()[1::2]

    def _patched(self, base: bytes, delta: "Reader") -> bytes:
        delta.number()  # The sizes of the base and of the result.
        delta.number()
        result = bytearray()
        while not delta.is_done:
            code = delta.byte()
            if code & 128:  # A copy from the base. The low bits say which bytes of its start and length follow.
                fields = bytes(delta.byte() if code >> bit & 1 else 0 for bit in range(7))
                start, length = int.from_bytes(fields[:4], "little"), int.from_bytes(fields[4:], "little") or 1 << 16
                piece = base[start : start + length]
            else:
                piece = delta.take(code)
            self._spend(len(piece))
            result += piece
        return bytes(result)

    def _spend(self, size: int) -> None:
        self._room -= size
        self._steps -= 1
        if self._room < 0 or self._steps < 0:
            raise ValueError("the pack's commits are too large")


class Reader:
    """Reads the encodings of git's pack format. Its methods raise ValueError at the end of the data."""

    def __init__(self, data: bytes = b"", more: Callable[[], bytes] = lambda: b"") -> None:
        """`more` is called only when a byte beyond `data` is needed. It returns nothing at the end."""
        #: All that has been received, and how much of it has been read.
        self.data, self.place = bytearray(data), 0
        self._more = more

    @property
    def is_done(self) -> bool:
        return self.place >= len(self.data)

    def take(self, count: int) -> bytes:
        while self.place + count > len(self.data):
            if not (more := self._more()):
                raise ValueError("it is cut short")
            self.data += more
        self.place += count
        return bytes(self.data[self.place - count : self.place])

    def byte(self) -> int:
        return self.take(1)[0]

    def _digits(self) -> list[int]:
        """Read groups of seven bits, each in a byte whose top bit says that another follows."""
        digits = [self.byte()]
        while digits[-1] & 128:
            if len(digits) == 9:
                raise ValueError("a number is too long")
            digits.append(self.byte())
        return [digit & 127 for digit in digits]

    def number(self) -> int:
        return sum(digit << 7 * place for place, digit in enumerate(self._digits()))

    def distance(self) -> int:
        total = -1
        for digit in self._digits():
            total = (total + 1) << 7 | digit
        return total

    def inflate(self, size: int) -> bytes:
        stream, content = zlib.decompressobj(), bytearray()
        while not stream.eof:
            if len(content) > size:
                raise ValueError("an object is not of the size that it states")
            piece = self.take(min(4096, len(self.data) - self.place) or 1)
            content += stream.decompress(piece, size + 1 - len(content))
        self.place -= len(stream.unused_data)
        return bytes(content)
