"""Held changes, written as git would write them."""

import difflib
import os
import re
import stat
from collections.abc import Iterator

from immure.text import harmless
from immure.workspace import trees
from immure.workspace.changes import Difference, Entry

#: Bytes. A larger file is shown as binary.
LARGEST = 8 << 20

_CONTEXT = 3
# Matching lines takes quadratic time, and a workload chooses them.
_MOST_PAIRS = 9_000_000
_ESCAPES = {9: "\\t", 10: "\\n", 13: "\\r", 34: '\\"', 92: "\\\\"}


def lines(change: Difference, name: str, real: str, upper: str, *, raw: bool) -> Iterator[str]:
    """Without `raw`, nothing in them can steer a terminal. Git has no way to show a folder."""
    before, after = (each if each and each.kind in ("file", "link") else None for each in (change.before, change.after))
    old, new = _content(real, change.path, before), _content(upper, change.path, after)
    if before and after and before.kind != after.kind:
        found = [*_file(name, before, None, old, b""), *_file(name, None, after, b"", new)]
    else:
        found = list(_file(name, before, after, old, new)) if before or after else []
    return iter(found if raw else ("\t".join(map(harmless, line.split("\t"))) for line in found))


def _content(top: str, path: str, entry: Entry | None) -> bytes | None:
    """None for one that is too large."""
    if entry is None or entry.target is not None:
        return os.fsencode(entry.target or "") if entry else b""
    if entry.size > LARGEST:
        return None
    with trees.file_beneath(top, path) as file:
        return os.pread(file, LARGEST, 0)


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


def _file(name: str, before: Entry | None, after: Entry | None, old: bytes | None, new: bytes | None) -> Iterator[str]:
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
    if old is None or new is None or b"\0" in old[:8000] or b"\0" in new[:8000]:
        yield f"Binary files {left} and {right} differ"
        return
    yield from (f"{mark} {side}" + "\t" * (" " in side) for mark, side in (("---", left), ("+++", right)))
    yield from _hunks(_split(old), _split(new))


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
