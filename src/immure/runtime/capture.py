"""Keep a bounded amount of a command's output: its start and its end, with a mark that counts what lay between."""

import collections
import re

from immure.runtime.pipes import Listener, Source
from immure.steps import BLOCK

_MARK = "\n[immure: {} bytes left out]\n"
_MARKS = re.compile(r"\n\[immure: ([0-9]{1,20}) bytes left out\]\n")
_LONGEST_MARK = len(_MARK.format(10**20))
#: The most bytes that one character has in UTF-8.
_CHARACTER = 4


def abridged(text: str, most: int) -> str:
    """Cut the middle out of a text of more than `most` characters. The new mark includes the count of one it hides."""
    if len(text) <= most:
        return text
    half = max(most - _LONGEST_MARK, 0) // 2
    start, end = half, len(text) - half
    earlier = 0
    for mark in _MARKS.finditer(text):
        if mark.start() < end and mark.end() > start:
            start, end = min(start, mark.start()), max(end, mark.end())
            earlier += int(mark[1]) - len(mark[0])
    return text[:start] + _MARK.format(earlier + len(text[start:end].encode(errors="replace"))) + text[end:]


def _continues_a_character(byte: int) -> bool:
    return byte & 0xC0 == 0x80


class _Stream:
    """One stream's output in a buffer of `limit` bytes. Once that is full, its second half is used as a ring."""

    def __init__(self, limit: int) -> None:
        self._limit, self._half = limit, limit // 2
        self._kept = bytearray()
        self._position = 0
        #: How many bytes the command has written.
        self.total = 0
        #: How many of the first bytes are in `content`, whatever follows them.
        self.certain = max(self._half - _CHARACTER, 0)

    def add(self, data: bytes) -> None:
        self.total += len(data)
        if len(data) > 2 * self._limit:
            data = data[: self._limit] + data[len(data) - self._limit :]
        while data:
            if self._position == self._limit:
                self._position = self._half
            piece = data[: self._limit - self._position]
            self._kept[self._position : self._position + len(piece)] = piece
            self._position += len(piece)
            data = data[len(piece) :]

    def content(self) -> bytes:
        """Return at most `limit` bytes. No cut splits a character, unless the limit is too small even for a mark."""
        if self.total <= self._limit:
            return bytes(self._kept)
        kept = memoryview(self._kept)
        end = b"".join((kept[self._position :], kept[self._half : self._position]))
        first = len(_MARK.format(self.total - self._limit + _LONGEST_MARK))  # The mark takes the place of these bytes.
        if len(end) <= first + _CHARACTER:
            return bytes(kept[: self._half]) + end
        last = next(
            (at for at in range(self._half - 1, self.certain, -1) if not _continues_a_character(kept[at])), None
        )
        start = kept[: self.certain if last is None else last]
        first -= self._half - len(start)
        first = next((at for at in range(first, first + _CHARACTER) if not _continues_a_character(end[at])), first)
        mark = _MARK.format(self.total - len(start) - (len(end) - first))
        return b"".join((start, mark.encode(), memoryview(end)[first:]))


class Capture:
    """Collects a command's stdout and stderr, each within the output limit."""

    def __init__(self, limit: float, listener: Listener | None = None) -> None:
        """`listener` is given all that is kept: the start of each stream as it comes, and the rest in `finish`."""
        self._limit = int(limit)
        self._listener = listener
        self._streams: dict[Source, _Stream] = {"stdout": _Stream(self._limit), "stderr": _Stream(self._limit)}

    @property
    def truncated(self) -> bool:
        return any(stream.total > self._limit for stream in self._streams.values())

    def add(self, source: Source, data: bytes) -> None:
        stream = self._streams[source]
        if self._listener and data and stream.total < stream.certain:
            self._listener(source, data[: stream.certain - stream.total])
        stream.add(data)

    def finish(self) -> tuple[bytes, bytes]:
        """Return stdout and stderr, once there is no more of either."""
        contents = {source: stream.content() for source, stream in self._streams.items()}
        for source, content in contents.items():
            if self._listener and (rest := content[self._streams[source].certain :]):
                self._listener(source, rest)
        return contents["stdout"], contents["stderr"]


class Backlog:
    """The output that has not been streamed yet, in the order in which it came."""

    def __init__(self, most: int) -> None:
        """`most` is the number of bytes that `trim` leaves."""
        self._most = max(most, 4 * BLOCK)
        self.size = 0
        #: A reader gets `_oldest`, then a mark for each count in `_left_out`, and then `_newest`.
        self._oldest: collections.deque[tuple[Source, bytes]] = collections.deque()
        self._left_out: collections.Counter[Source] = collections.Counter()
        self._newest: collections.deque[tuple[Source, bytes]] = collections.deque()
        self._oldest_size = 0

    def add(self, source: Source, data: bytes) -> None:
        self.size += len(data)
        if self._newest and self._newest[-1][0] == source and len(self._newest[-1][1]) < 4096:
            data = self._newest.pop()[1] + data
        self._newest.append((source, data))

    def trim(self) -> None:
        """Drop pieces from the middle until the rest fits. The latest piece always stays."""
        while self.size > self._most and len(self._newest) > 1:
            source, data = self._newest.popleft()
            if self._left_out or self._oldest_size >= self._most // 2:
                self._left_out[source] += len(data)
                self.size -= len(data)
            else:
                self._oldest.append((source, data))
                self._oldest_size += len(data)

    def take(self) -> tuple[Source, bytes]:
        """Remove and return the next piece. `size` must be above zero."""
        if self._oldest:
            source, data = self._oldest.popleft()
            self._oldest_size -= len(data)
        elif self._left_out:
            source, count = self._left_out.popitem()
            return source, _MARK.format(count).encode()
        else:
            source, data = self._newest.popleft()
        self.size -= len(data)
        return source, data
