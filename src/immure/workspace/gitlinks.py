"""Find the nested repositories that the host's git would enter.

`git status` runs git in each folder that the index lists as a submodule, and that obeys the configuration there. So a
workload can plant a command with `git init` and `git add`. The index names them all, and no tree is walked.
"""

import contextlib
import os
import stat
import struct
import time
from collections.abc import Callable, Iterator

from immure.walls import paths
from immure.workspace import gitconfig, repository

LARGEST_INDEX = 256 << 20

_GITLINK = 0o160000
_MODE_AT, _HASH_AT = 24, 40
_EXTENDED, _NAME_LENGTH = 0x4000, 0x0FFF
_MOST = 1000
#: CLOCK_REALTIME_COARSE, which never runs ahead of the times that files are given.
_FILE_CLOCK = 5


class Watch:
    def __init__(self, root: str, found: repository.Repository) -> None:
        self._root, self._repository = root, found
        self._index = f"{found.git_folder}/index"
        self._stamp = paths.stamp(self._index)
        self._began = time.clock_gettime_ns(_FILE_CLOCK)

    def findings(self, writes: Callable[[str], bool], is_guarded: Callable[[str], bool]) -> dict[str, str]:
        """Each nested repository whose commands the run could have set, and why. Call it once nothing is running."""
        try:
            folders = nested(self._root, self._repository, read_index=paths.stamp(self._index) != self._stamp)
        except ValueError as error:
            return {self._index: f"was changed, and cannot be checked for nested repositories: {error}"}
        why = (
            "is a nested repository that was made or changed during the run, and `git status` obeys it: check it first"
        )
        markers = (f"{folder}/.git" for folder in folders if writes(folder))
        return {marker: why for marker in markers if not is_guarded(marker) and self._has_changed(marker)}

    def _has_changed(self, marker: str) -> bool:
        """By change times, which no workload can set."""
        folder = repository.pointed_to(os.path.dirname(marker)) or marker
        trusted = (
            marker,
            *(f"{folder}/{name}" for name in ("config", "config.worktree", "commondir", "hooks", "index")),
        )
        return any(changed >= self._began for _, changed in filter(None, map(paths.stamp, trusted)))


def nested(root: str, found: repository.Repository, *, read_index: bool) -> list[str]:
    """The real folders, beneath `root`, that are listed as submodules and hold a `.git`.

    An index that has not changed is not read, since `.gitmodules` names what git itself put in it. Raises ValueError
    for one that cannot be checked.
    """
    modules = gitconfig.parse_leniently(paths.read_small(f"{root}/.gitmodules"))
    names = {setting.value for setting in modules if setting.key == "path"}
    if read_index:
        is_sha256 = gitconfig.last(repository.settings(found.common), "extensions.objectformat") == "sha256"
        content = _read(f"{found.git_folder}/index")
        names.update(map(os.fsdecode, listed(content, 32 if is_sha256 else 20)))
    if len(names) > _MOST:
        raise ValueError(f"it lists more than {_MOST} submodules")
    return sorted({os.path.realpath(f"{root}/{name}") for name in names if paths.exists(f"{root}/{name}/.git")})


def _read(path: str) -> bytes:
    if not paths.exists(path):
        return b""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb") as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode) or status.st_size > LARGEST_INDEX:
                raise ValueError(f"it is not a regular file of at most {LARGEST_INDEX >> 20} MiB")
            return file.read(LARGEST_INDEX)
    except OSError as error:
        raise ValueError(error.strerror) from None


def listed(index: bytes, hash_length: int) -> Iterator[bytes]:
    """The names of the submodule entries."""
    for mode, name, _ in _entries(index, hash_length):
        if stat.S_IFMT(mode & 0xFFFF) == _GITLINK:
            yield name.partition(b"\0")[0]


def staged(file: int) -> str | None:
    """A digest of what an open index has staged, which `git status` does not change. None if it is unreadable."""
    import hashlib

    index = os.pread(file, min(os.fstat(file).st_size, LARGEST_INDEX), 0)
    for hash_length in (20, 32):
        with contextlib.suppress(ValueError):
            total = hashlib.sha256()
            for mode, name, rest in _entries(index, hash_length):
                total.update(b"%d %s\0%s" % (mode, name, rest))
            return total.hexdigest()
    return None


def _entries(index: bytes, hash_length: int) -> Iterator[tuple[int, bytes, bytes]]:
    """In an index of version 2, 3 or 4: each mode and name, and its hash and flags."""
    if not index:
        return
    try:
        signature, version, count = struct.unpack_from("!4sII", index)
        if signature != b"DIRC" or version not in (2, 3, 4):
            raise ValueError("it has an unknown format")
        fields = struct.Struct(f"!{_MODE_AT}xI{_HASH_AT - _MODE_AT - 4 + hash_length}xH")
        place, name = 12, b""
        for _ in range(count):
            mode, flags = fields.unpack_from(index, place)
            start, kept = place + fields.size + (2 if flags & _EXTENDED else 0), b""
            rest = index[place + _HASH_AT : start]
            if version == 4:
                dropped, start = _varint(index, start)
                kept = name[: max(len(name) - dropped, 0)]
            length = flags & _NAME_LENGTH
            end = index.index(0, start) if length == _NAME_LENGTH else start + max(length - len(kept), 0)
            name = kept + index[start:end]
            if len(name) > 1 << 16:
                raise ValueError("it has an overlong name")
            place = end + 1 if version == 4 else place + (end - place + 8 & ~7)
            yield mode, name, rest
        _refuse_split(index, place, hash_length)
    except (struct.error, IndexError):
        raise ValueError("it is cut short") from None


def _varint(index: bytes, place: int) -> tuple[int, int]:
    value = -1
    for end in range(place, place + 8):
        value = value + 1 << 7 | index[end] & 0x7F
        if index[end] < 0x80:
            return value, end + 1
    raise ValueError("it has an overlong number")


def _refuse_split(index: bytes, place: int, hash_length: int) -> None:
    while place + 8 <= len(index) - hash_length:
        signature, size = struct.unpack_from("!4sI", index, place)
        if signature == b"link":
            raise ValueError("it is split over two files")
        place += 8 + size
