"""Held changes, written as git would write them."""

import base64
import difflib
import hashlib
import os
import re
import stat
import string
import zlib
from collections.abc import Iterator

from immure.text import harmless
from immure.workspace import trees
from immure.workspace.changes import Difference, Entry

#: Bytes. A larger file is only named.
LARGEST = 8 << 20
#: Bytes that one diff reads from holes, or by a file's further names. The disk limit counts neither.
MOST_UNCOUNTED = 64 << 20

_CONTEXT = 3
# Matching lines takes quadratic time, and a workload chooses them.
_MOST_PAIRS = 9_000_000
_ESCAPES = {9: "\\t", 10: "\\n", 13: "\\r", 34: '\\"', 92: "\\\\"}


class Writer:
    """Of one diff. With `raw` it is for `git apply`, and otherwise nothing in it can steer a terminal."""

    def __init__(self, *, raw: bool) -> None:
        self._raw, self._room = raw, MOST_UNCOUNTED
        self._read: set[tuple[int, int]] = set()

    def lines(self, change: Difference, name: str, real: str, upper: str) -> Iterator[str]:
        found = self._lines(change, name, real, upper)
        return found if self._raw else ("\t".join(map(harmless, line.split("\t"))) for line in found)

    def _lines(self, change: Difference, name: str, real: str, upper: str) -> Iterator[str]:
        """Git has no way to show a folder."""
        before, after = (one if one and one.kind in ("file", "link") else None for one in (change.before, change.after))
        if not (before or after):
            return
        old, new = self._content(real, change.path, before), self._content(upper, change.path, after)
        if before and after and before.kind != after.kind:
            yield from _file(name, before, None, old, b"", raw=self._raw)
            yield from _file(name, None, after, b"", new, raw=self._raw)
        else:
            yield from _file(name, before, after, old, new, raw=self._raw)

    def _content(self, top: str, path: str, entry: Entry | None) -> bytes | None:
        """None for one that is too large."""
        if entry is None or entry.target is not None:
            return os.fsencode(entry.target or "") if entry else b""
        if entry.size > LARGEST:
            return None
        with trees.file_beneath(top, path) as file:
            status = os.fstat(file)
            is_new = (status.st_dev, status.st_ino) not in self._read
            # A small file may be stored in its inode, with no block.
            cost = max(entry.size - (status.st_blocks * 512 + 1024 if is_new else 0), 0)
            if cost > self._room:
                return None
            self._room -= cost
            self._read.add((status.st_dev, status.st_ino))
            return os.pread(file, entry.size, 0)


def quoted(name: str) -> str:
    data = os.fsencode(name)
    if not re.search(rb'[^ -~]|["\\]', data):
        return name
    spelt = (_ESCAPES.get(byte) or (chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}") for byte in data)
    return f'"{"".join(spelt)}"'


def _mode(entry: Entry, *, exact: bool) -> str:
    if entry.kind == "link":
        return "120000"
    return f"{stat.S_IFREG | (entry.mode if exact else 0o755 if entry.mode & 0o100 else 0o644):o}"


def _file(
    name: str, before: Entry | None, after: Entry | None, old: bytes | None, new: bytes | None, *, raw: bool
) -> Iterator[str]:
    left, right = quoted(f"a/{name}"), quoted(f"b/{name}")
    yield f"diff --git {left} {right}"
    if before and after and before.mode != after.mode:
        # Git knows only whether a file is executable. A change to anything else is shown exactly.
        exact = _mode(before, exact=False) == _mode(after, exact=False) or bool(after.mode & 0o002)
        yield from (f"old mode {_mode(before, exact=exact)}", f"new mode {_mode(after, exact=exact)}")
    elif after and not before:
        yield f"new file mode {_mode(after, exact=bool(after.mode & 0o002))}"
    elif before and not after:
        yield f"deleted file mode {_mode(before, exact=False)}"
    left, right = left if before else "/dev/null", right if after else "/dev/null"
    if old is not None and old == new:
        return
    if old is None or new is None:
        # `git apply` stops at the first wording, and would pass over the second.
        yield f"Binary files {left} and {right} differ" if raw else f"Files {left} and {right} are too large to show"
        return
    if b"\0" in old[:8000] or b"\0" in new[:8000]:
        names = f"index {_blob(old if before else None)}..{_blob(new if after else None)}"
        yield from (names, *_binary(new)) if raw else [f"Binary files {left} and {right} differ"]
        return
    yield from (f"{mark} {side}" + "\t" * (" " in side) for mark, side in (("---", left), ("+++", right)))
    yield from _hunks(_split(old), _split(new))


def _blob(data: bytes | None) -> str:
    if data is None:
        return "0" * 40
    return hashlib.sha1(b"blob %d\0%s" % (len(data), data), usedforsecurity=False).hexdigest()


def _binary(data: bytes) -> Iterator[str]:
    yield from ("GIT binary patch", f"literal {len(data)}")
    packed, lengths = zlib.compress(data), string.ascii_uppercase + string.ascii_lowercase
    for start in range(0, len(packed), len(lengths)):
        piece = packed[start : start + len(lengths)]
        yield lengths[len(piece) - 1] + base64.b85encode(piece, pad=True).decode()
    yield ""


def _split(data: bytes) -> list[str]:
    return re.findall(r"[^\n]*\n|[^\n]+", data.decode(errors="surrogateescape"))


class _Matcher(difflib.SequenceMatcher):  # type: ignore[type-arg]
    """It looks only between what the two share at each end, and not at all if that is too much."""

    def __init__(self, old: list[str], new: list[str]) -> None:
        super().__init__()
        self._old, self._new = old, new

    def get_matching_blocks(self) -> list[difflib.Match]:
        old, new = self._old, self._new
        head = _shared(old, new)
        tail = _shared(old[head:][::-1], new[head:][::-1])
        left, right = old[head : len(old) - tail], new[head : len(new) - tail]
        is_small = len(left) * len(right) <= _MOST_PAIRS
        middle = difflib.SequenceMatcher(None, left, right).get_matching_blocks() if is_small else []
        blocks = [
            (0, 0, head),
            *((a + head, b + head, size) for a, b, size in middle),
            (len(old) - tail, len(new) - tail, tail),
        ]
        return [*(difflib.Match(*each) for each in blocks if each[2]), difflib.Match(len(old), len(new), 0)]


def _shared(old: list[str], new: list[str]) -> int:
    pairs = enumerate(zip(old, new, strict=False))
    return next((count for count, (left, right) in pairs if left != right), min(len(old), len(new)))


def _hunks(old: list[str], new: list[str]) -> Iterator[str]:
    for group in _Matcher(old, new).get_grouped_opcodes(_CONTEXT):
        yield f"@@ -{_span(group[0][1], group[-1][2])} +{_span(group[0][3], group[-1][4])} @@"
        for tag, start, end, new_start, new_end in group:
            marked = [(" " if tag == "equal" else "-", line) for line in old[start:end]]
            marked += [("+", line) for line in new[new_start:new_end] if tag != "equal"]
            for mark, line in marked:
                yield mark + line.removesuffix("\n")
                yield from ["\\ No newline at end of file"] * (not line.endswith("\n"))


def _span(start: int, end: int) -> str:
    return str(end) if end - start == 1 else f"{start + (end > start)},{end - start}"
