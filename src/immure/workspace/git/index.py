"""Read git's index, which lists the tracked files. A workload may have written any of its bytes."""

import contextlib
import os
import stat
import struct
from collections.abc import Iterator, Sequence

MAX_INDEX_BYTES = 256 << 20

_MODE_AT, _HASH_AT = 24, 40
_EXTENDED, _NAME_LENGTH = 0x4000, 0x0FFF
#: An index does not say whether its hashes are SHA-1 or SHA-256, so each length is tried.
_HASH_LENGTHS = (20, 32)
#: Versions 2 and 3 spell out every name. Version 4 leaves out what a name shares with the one before.
_HEADERS_WITH_WHOLE_NAMES = (b"DIRC\0\0\0\2", b"DIRC\0\0\0\3")


def read(git_folder: str, name: str = "index") -> bytes:
    """Return a git folder's index, or nothing if it is missing, not a regular file or too large."""
    path = f"{git_folder}/{name}"
    try:
        if not stat.S_ISREG(os.lstat(path).st_mode):
            return b""
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY), "rb") as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_INDEX_BYTES:
                return b""
            return file.read(status.st_size)
    except (OSError, ValueError):
        return b""


def contains(index: bytes, name: bytes, content: bytes) -> bool:
    """Return whether an index has this content staged at this path, which is relative to the work tree.

    Only the path's first entry counts, so a workload cannot test many guesses at a secret by staging them all.
    """
    import hashlib

    blob = b"blob %d\0%s" % (len(content), content)
    for wanted in (hashlib.sha1(blob).digest(), hashlib.sha256(blob).digest()):
        if wanted in index:
            with contextlib.suppress(ValueError):
                entries = (rest for _, each, rest in _entries(index, len(wanted)) if each == name)
                return next(entries, b"").startswith(wanted)
    return False


def tracked_beneath(index: bytes, prefixes: Sequence[bytes]) -> list[tuple[bytes, int]]:
    """Return the name and mode of each entry at or beneath these paths, which are relative to the work tree.

    An index that cannot be read has no entries.
    """
    if index.startswith(_HEADERS_WITH_WHOLE_NAMES):
        prefixes = [prefix for prefix in prefixes if prefix.rstrip(b"/") in index]
    if not prefixes:
        return []
    folders = tuple(prefix.rstrip(b"/") + b"/" if prefix else b"" for prefix in prefixes)
    for hash_length in _HASH_LENGTHS:
        with contextlib.suppress(ValueError):
            return [(name, mode) for mode, name, _ in _entries(index, hash_length) if (name + b"/").startswith(folders)]
    return []


def staged(file: int) -> str | None:
    """Return a digest of what an open index has staged, which `git status` does not change, or None if unreadable."""
    import hashlib

    index = os.pread(file, min(os.fstat(file).st_size, MAX_INDEX_BYTES), 0)
    for hash_length in _HASH_LENGTHS:
        with contextlib.suppress(ValueError):
            total = hashlib.sha256()
            for mode, name, rest in _entries(index, hash_length):
                total.update(b"%d %s\0%s" % (mode, name, rest))
            return total.hexdigest()
    return None


def _entries(index: bytes, hash_length: int) -> Iterator[tuple[int, bytes, bytes]]:
    """Yield each entry's mode, its name, and its hash and flags, from an index of version 2, 3 or 4."""
    if not index:
        return
    try:
        signature, version, count = struct.unpack_from("!4sII", index)
        if signature != b"DIRC" or version not in (2, 3, 4):
            raise ValueError("it has an unknown format")
        fields = struct.Struct(f"!{_MODE_AT}xI{_HASH_AT - _MODE_AT - 4 + hash_length}xH")
        offset, name, total_length = 12, b"", 0
        for _ in range(count):
            mode, flags = fields.unpack_from(index, offset)
            start = offset + fields.size + (2 if flags & _EXTENDED else 0)
            kept = b""
            rest = index[offset + _HASH_AT : start]
            if version == 4:
                dropped, start = _varint(index, start)
                kept = name[: max(len(name) - dropped, 0)]
            length = flags & _NAME_LENGTH
            end = index.index(0, start) if length == _NAME_LENGTH else start + max(length - len(kept), 0)
            name = kept + index[start:end]
            total_length += len(name)
            if len(name) > 1 << 16 or total_length > MAX_INDEX_BYTES:
                raise ValueError("its names are too long")
            if index[end] != 0 or 0 in name:
                raise ValueError("a name does not have the length that it claims")
            offset = end + 1 if version == 4 else offset + (end - offset + 8 & ~7)
            yield mode, name, rest
        _refuse_split(index, offset, hash_length)
    except (struct.error, IndexError):
        raise ValueError("it is cut short") from None


def _varint(index: bytes, offset: int) -> tuple[int, int]:
    value = -1
    for end in range(offset, offset + 8):
        value = value + 1 << 7 | index[end] & 0x7F
        if index[end] < 0x80:
            return value, end + 1
    raise ValueError("it has an overlong number")


def _refuse_split(index: bytes, offset: int, hash_length: int) -> None:
    while offset + 8 <= len(index) - hash_length:
        signature, size = struct.unpack_from("!4sI", index, offset)
        if signature == b"link":
            raise ValueError("it is split over two files")
        offset += 8 + size
