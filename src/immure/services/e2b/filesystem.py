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
from immure.runtime.results import FileInfo
from immure.services.e2b import rpc
from immure.services.e2b.processes import launch_of
from immure.services.hosting.hosted import HostedSandbox
from immure.services.web import Refusal

MAX_LISTED, MAX_LISTING_LENGTH = 50_000, 24 << 20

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
    """Replace the bytes of a file name that are not UTF-8, since the protocol's text is Unicode."""
    return name.encode(errors="replace").decode()


async def _entry(hosted: HostedSandbox, path: str, info: FileInfo) -> dict[str, object]:
    """Describe a file in E2B's form. A link has the type of its target."""
    link: dict[str, object] = {}
    kind = _TYPES.get(info.kind, "FILE_TYPE_UNSPECIFIED")
    if info.kind == "link":
        with contextlib.suppress(OSError):
            target = await hosted.perform(hosted.files.follow(path))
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


async def _described(hosted: HostedSandbox, path: str) -> object:
    return {"entry": await _entry(hosted, path, await hosted.perform(hosted.files.stat(path)))}


async def _stat(hosted: HostedSandbox, asked: _Path) -> object:
    return await _described(hosted, hosted.path(asked.path))


async def _list(hosted: HostedSandbox, asked: _Listing) -> object:
    entries: list[dict[str, object]] = []
    async with hosted.account.transfers:
        pending = await _children(hosted, hosted.path(asked.path), 1)
        room = MAX_LISTING_LENGTH
        while pending:
            folder, info, depth = pending.pop()
            entries.append(await _entry(hosted, path := posixpath.join(folder, info.name), info))
            room -= len(ascii(entries[-1]))
            if room < 0 or len(entries) + len(pending) > MAX_LISTED:
                raise Refusal(413, f"a listing has at most {MAX_LISTED} entries, in {MAX_LISTING_LENGTH >> 20}M")
            if info.is_dir and depth < asked.depth:
                with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                    pending += await _children(hosted, path, depth + 1)
            elif len(entries) % 500 == 0:
                await asyncio.sleep(0)
    return {"entries": entries}


async def _children(hosted: HostedSandbox, folder: str, depth: int) -> list[tuple[str, FileInfo, int]]:
    """List a folder in reverse, so that popping gives the entries in order."""
    try:
        found = await hosted.perform(hosted.files.list_folder(folder, MAX_LISTED))
    except NotADirectoryError:
        if depth > 1:
            raise
        raise Refusal(400, f"{folder} is not a folder") from None
    return [(folder, each, depth) for each in reversed(found)]


async def _make_folder(hosted: HostedSandbox, asked: _Path) -> object:
    path = hosted.path(asked.path)
    try:
        await hosted.perform(hosted.files.make_folder(path))
    except FileExistsError:
        if (await hosted.perform(hosted.files.stat(path))).kind == "file":
            raise Refusal(400, f"{path} exists, and is not a folder") from None
        raise
    return await _described(hosted, path)


async def _move(hosted: HostedSandbox, asked: _Move) -> object:
    source, target = hosted.path(asked.source), hosted.path(asked.destination)
    try:
        await hosted.perform(hosted.files.move(source, target))
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        await _move_between_mounts(hosted, source, target)
    return await _described(hosted, target)


async def _move_between_mounts(hosted: HostedSandbox, source: str, target: str) -> None:
    """Move with `mv`. In E2B, /tmp and the home are one file system, and here they are two."""
    launch = launch_of(["mv", "-fT", "--", source, target], {}, "/", 600)
    if (moved := await hosted.perform(running.run(hosted.sandbox, launch, memoryview(b"")))).exit_code:
        raise Refusal(400, moved.stderr.decode(errors="replace").strip())


async def _remove(hosted: HostedSandbox, asked: _Path) -> None:
    if not asked.path:
        raise Refusal(400, "the path is empty")
    with contextlib.suppress(FileNotFoundError):
        await hosted.perform(hosted.files.remove(hosted.path(asked.path), recursive=True))


ROUTES = [
    rpc.unary("/filesystem.Filesystem/Stat", _Path, _stat),
    rpc.unary("/filesystem.Filesystem/ListDir", _Listing, _list),
    rpc.unary("/filesystem.Filesystem/MakeDir", _Path, _make_folder),
    rpc.unary("/filesystem.Filesystem/Move", _Move, _move),
    rpc.unary("/filesystem.Filesystem/Remove", _Path, _remove),
]
