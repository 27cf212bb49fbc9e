"""E2B's Filesystem service: list, describe, make, move and remove files."""

import asyncio
import contextlib
import errno
import posixpath
import stat
from datetime import UTC, datetime
from typing import Annotated

import msgspec

from immure.runtime import running
from immure.services.e2b import rpc
from immure.services.e2b.processes import launch_of
from immure.services.e2b.users import Caller, Owners
from immure.services.web import Refusal
from immure.walls.replies import FileDetails

MAX_LISTED, MAX_LISTING_LENGTH = 50_000, 24 << 20
#: The extended attributes that hold a file's metadata.
METADATA = "user.e2b."

_TYPES = {stat.S_IFREG: "FILE_TYPE_FILE", stat.S_IFDIR: "FILE_TYPE_DIRECTORY"}
_LATEST = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


class _Path(msgspec.Struct):
    path: str = ""


class _Listing(_Path):
    depth: Annotated[int, msgspec.Meta(ge=0)] = 1


class _Move(msgspec.Struct):
    source: str
    destination: str


def as_text(name: str) -> str:
    """Replace the bytes of a file name that are not UTF-8, since the protocol's text is Unicode."""
    return name.encode(errors="replace").decode()


async def entry_of(path: str, file: FileDetails, owners: Owners) -> dict[str, object]:
    """Describe a file in E2B's form. A link has the type of its target."""
    entry: dict[str, object] = {
        "name": as_text(posixpath.basename(path)),
        "path": as_text(path),
        "type": _TYPES.get(stat.S_IFMT(file.mode), "FILE_TYPE_UNSPECIFIED"),
        "size": str(file.size),
        "mode": stat.S_IMODE(file.mode),
        "permissions": stat.filemode(file.mode),
        **await owners.of(file.uid, file.gid),
        "modifiedTime": datetime.fromtimestamp(file.modified if 0 <= file.modified <= _LATEST else 0, UTC),
    }
    if file.target is not None:
        entry["type"] = _TYPES.get(stat.S_IFMT(file.target_mode), "FILE_TYPE_SYMLINK")
        entry["isSymlink"] = True
        entry["symlinkTarget"] = as_text(posixpath.normpath(posixpath.join(posixpath.dirname(path), file.target)))
    if file.attributes:
        entry["metadata"] = {as_text(key): as_text(value) for key, value in file.attributes.items()}
    return entry


async def _described(caller: Caller, path: str) -> object:
    file = await caller.hosted.perform(caller.files.examine(path, METADATA))
    return {"entry": await entry_of(path, file, Owners(caller.hosted))}


async def _stat(caller: Caller, asked: _Path) -> object:
    return await _described(caller, caller.path(asked.path))


async def _list(caller: Caller, asked: _Listing) -> object:
    entries: list[dict[str, object]] = []
    owners = Owners(caller.hosted)
    async with caller.hosted.account.transfers:
        pending = await _children(caller, caller.path(asked.path), 1)
        room = MAX_LISTING_LENGTH - sum(file.length for _, file, _ in pending)
        while pending:
            folder, file, depth = pending.pop()
            entries.append(await entry_of(path := posixpath.join(folder, file.name), file, owners))
            room += file.length - len(ascii(entries[-1]))
            if stat.S_ISDIR(file.mode) and depth < asked.depth:
                with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                    pending += (children := await _children(caller, path, depth + 1))
                    room -= sum(child.length for _, child, _ in children)
            elif len(entries) % 500 == 0:
                await asyncio.sleep(0)
            if room < 0 or len(entries) + len(pending) > MAX_LISTED:
                raise Refusal(413, f"a listing has at most {MAX_LISTED} entries, in {MAX_LISTING_LENGTH >> 20}M")
    return {"entries": entries}


async def _children(caller: Caller, folder: str, depth: int) -> list[tuple[str, FileDetails, int]]:
    """List a folder in reverse, so that popping gives the entries in order."""
    try:
        found = await caller.hosted.perform(
            caller.files.examine_folder(folder, METADATA, MAX_LISTED, MAX_LISTING_LENGTH)
        )
    except NotADirectoryError:
        if depth > 1:
            raise
        raise Refusal(400, f"{folder} is not a folder") from None
    return [(folder, each, depth) for each in reversed(found)]


async def _make_folder(caller: Caller, asked: _Path) -> object:
    path = caller.path(asked.path)
    try:
        await caller.hosted.perform(caller.files.make_folder(path))
    except FileExistsError:
        if (await caller.hosted.perform(caller.files.stat(path))).kind == "file":
            raise Refusal(400, f"{path} exists, and is not a folder") from None
        raise
    return await _described(caller, path)


async def _move(caller: Caller, asked: _Move) -> object:
    source, target = caller.path(asked.source), caller.path(asked.destination)
    try:
        await caller.hosted.perform(caller.files.move(source, target))
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        await _move_between_mounts(caller, source, target)
    return await _described(caller, target)


async def _move_between_mounts(caller: Caller, source: str, target: str) -> None:
    """Move with `mv`. In E2B, /tmp and the home are one file system, and here they are two."""
    hosted = caller.hosted
    launch = msgspec.structs.replace(launch_of(["mv", "-fT", "--", source, target], {}, "/", 600), user=caller.user)
    if (moved := await hosted.perform(running.run(hosted.sandbox, launch, memoryview(b"")))).exit_code:
        raise Refusal(400, moved.stderr.decode(errors="replace").strip())


async def _remove(caller: Caller, asked: _Path) -> None:
    if not asked.path:
        raise Refusal(400, "the path is empty")
    with contextlib.suppress(FileNotFoundError):
        await caller.hosted.perform(caller.files.remove(caller.path(asked.path), recursive=True))


ROUTES = [
    rpc.unary("/filesystem.Filesystem/Stat", _Path, _stat),
    rpc.unary("/filesystem.Filesystem/ListDir", _Listing, _list),
    rpc.unary("/filesystem.Filesystem/MakeDir", _Path, _make_folder),
    rpc.unary("/filesystem.Filesystem/Move", _Move, _move),
    rpc.unary("/filesystem.Filesystem/Remove", _Path, _remove),
]
