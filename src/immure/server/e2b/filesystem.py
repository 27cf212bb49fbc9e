"""Listing, describing, making, moving and removing."""

import asyncio
import contextlib
import errno
import posixpath
import stat
from datetime import UTC, datetime
from typing import Annotated

import msgspec

from immure.api import running
from immure.api.result import FileInfo
from immure.server.e2b import rpc
from immure.server.e2b.processes import launch_of
from immure.server.hosted import Hosted
from immure.server.web import Refusal

MOST_LISTED, LONGEST_LISTING = 50_000, 24 << 20

_TYPES = {"file": "FILE_TYPE_FILE", "folder": "FILE_TYPE_DIRECTORY"}
_FORMATS = {"file": stat.S_IFREG, "folder": stat.S_IFDIR, "link": stat.S_IFLNK}
_LATEST = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


class _Path(msgspec.Struct):
    path: str = ""


class _Listing(_Path):
    depth: Annotated[int, msgspec.Meta(ge=0)] = 1


class _Move(msgspec.Struct):
    source: str
    destination: str


def as_text(name: str) -> str:
    """The protocol's text is Unicode, and a name need not be."""
    return name.encode(errors="replace").decode()


async def _entry(hosted: Hosted, path: str, info: FileInfo) -> dict[str, object]:
    """A link has the type of what it leads to."""
    link: dict[str, object] = {}
    kind = _TYPES.get(info.kind, "FILE_TYPE_UNSPECIFIED")
    if info.kind == "link":
        with contextlib.suppress(OSError):
            target = await hosted.errand(hosted.files.follow(path))
            kind = _TYPES.get(target.kind, "FILE_TYPE_SYMLINK")
            leads_to = posixpath.normpath(posixpath.join(posixpath.dirname(path), target.name))
            link = {"isSymlink": True, "symlinkTarget": as_text(leads_to)}
    return {
        "name": as_text(posixpath.basename(path)),
        "path": as_text(path),
        "type": kind,
        "size": str(info.size),
        "mode": info.mode,
        "permissions": stat.filemode(_FORMATS.get(info.kind, 0) | info.mode),
        "owner": "user",
        "group": "user",
        "modifiedTime": datetime.fromtimestamp(info.modified if 0 <= info.modified <= _LATEST else 0, UTC),
        **link,
    }


async def _described(hosted: Hosted, path: str) -> object:
    return {"entry": await _entry(hosted, path, await hosted.errand(hosted.files.stat(path)))}


async def _stat(hosted: Hosted, asked: _Path) -> object:
    return await _described(hosted, hosted.path(asked.path))


async def _list(hosted: Hosted, asked: _Listing) -> object:
    entries: list[dict[str, object]] = []
    async with hosted.account.transfers:
        pending, room = await _children(hosted, hosted.path(asked.path), 1), LONGEST_LISTING
        while pending:
            folder, info, depth = pending.pop()
            entries.append(await _entry(hosted, path := posixpath.join(folder, info.name), info))
            room -= len(ascii(entries[-1]))
            if room < 0 or len(entries) + len(pending) > MOST_LISTED:
                raise Refusal(413, f"a listing has at most {MOST_LISTED} entries, in {LONGEST_LISTING >> 20}M")
            if info.is_dir and depth < asked.depth:
                with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                    pending += await _children(hosted, path, depth + 1)
            elif len(entries) % 500 == 0:
                await asyncio.sleep(0)
    return {"entries": entries}


async def _children(hosted: Hosted, folder: str, depth: int) -> list[tuple[str, FileInfo, int]]:
    """The last first."""
    try:
        found = await hosted.errand(hosted.files.list_folder(folder, MOST_LISTED))
    except NotADirectoryError:
        if depth > 1:
            raise
        raise Refusal(400, f"{folder} is not a folder") from None
    return [(folder, each, depth) for each in reversed(found)]


async def _make_folder(hosted: Hosted, asked: _Path) -> object:
    path = hosted.path(asked.path)
    try:
        await hosted.errand(hosted.files.make_folder(path))
    except FileExistsError:
        if (await hosted.errand(hosted.files.stat(path))).kind == "file":
            raise Refusal(400, f"{path} exists, and is not a folder") from None
        raise
    return await _described(hosted, path)


async def _move(hosted: Hosted, asked: _Move) -> object:
    source, target = hosted.path(asked.source), hosted.path(asked.destination)
    try:
        await hosted.errand(hosted.files.move(source, target))
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        await _move_between_mounts(hosted, source, target)
    return await _described(hosted, target)


async def _move_between_mounts(hosted: Hosted, source: str, target: str) -> None:
    """In E2B, /tmp and the home are one file system, and here they are two."""
    launch = launch_of(["mv", "-fT", "--", source, target], {}, "/", 600)
    if (moved := await hosted.errand(running.run(hosted.session, launch, memoryview(b"")))).exit_code:
        raise Refusal(400, moved.stderr.decode(errors="replace").strip())


async def _remove(hosted: Hosted, asked: _Path) -> None:
    if not asked.path:
        raise Refusal(400, "the path is empty")
    with contextlib.suppress(FileNotFoundError):
        await hosted.errand(hosted.files.remove(hosted.path(asked.path), recursive=True))


ROUTES = [
    rpc.unary("/filesystem.Filesystem/Stat", _Path, _stat),
    rpc.unary("/filesystem.Filesystem/ListDir", _Listing, _list),
    rpc.unary("/filesystem.Filesystem/MakeDir", _Path, _make_folder),
    rpc.unary("/filesystem.Filesystem/Move", _Move, _move),
    rpc.unary("/filesystem.Filesystem/Remove", _Path, _remove),
]
