"""Watching a folder, as a stream or by asking now and then."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator, AsyncIterator

import msgspec

from immure.api.watching import Watch
from immure.server import web
from immure.server.e2b import rpc
from immure.server.e2b.filesystem import as_text
from immure.server.hosted import Hosted
from immure.server.web import Refusal
from immure.steps import await_on

#: Changes that are kept for a client. Beyond them, the sandbox's kernel keeps some more.
MOST_KEPT = 4096

_Changes = asyncio.Queue[dict[str, str] | Exception]


class _Wanted(msgspec.Struct):
    path: str = ""
    recursive: bool = False


class _Named(msgspec.Struct, rename="camel"):
    watcher_id: str


@contextlib.asynccontextmanager
async def _changes(hosted: Hosted, asked: _Wanted) -> AsyncIterator[_Changes]:
    path = hosted.path(asked.path)
    with hosted.watching():
        try:
            watch = await hosted.errand(hosted.files.watch(path, recursive=asked.recursive))
        except NotADirectoryError:
            raise Refusal(400, f"{path} is not a folder") from None
        with contextlib.closing(watch):
            async with web.running(_collect(watch, changes := _Changes(MOST_KEPT))):
                yield changes


async def _collect(watch: Watch, changes: _Changes) -> None:
    try:
        while True:
            change = await await_on(watch.next_change())
            await changes.put({"name": as_text(change.name[:4096]), "type": f"EVENT_TYPE_{change.how.upper()}"})
    except web.EXPECTED as error:
        await changes.put(error)


async def _stream(hosted: Hosted, asked: _Wanted, seconds: float) -> AsyncGenerator[object, None]:
    async with _changes(hosted, asked) as changes:
        yield {"start": {}}
        while not isinstance(change := await rpc.soon(changes), Exception):
            yield {"filesystem": change} if change else {"keepalive": {}}
        raise change


class Watcher:
    def __init__(self, changes: _Changes, stack: contextlib.AsyncExitStack) -> None:
        self._changes, self._stack = changes, stack
        self._failure: Exception | None = None

    async def close(self) -> None:
        await self._stack.aclose()

    def news(self) -> list[dict[str, str]]:
        """A failure is raised once the changes before it have been given."""
        found = []
        while not self._changes.empty():
            if isinstance(change := self._changes.get_nowait(), Exception):
                self._failure = change
            else:
                found.append(change)
        if self._failure and not found:
            raise self._failure
        return found


async def _create(hosted: Hosted, asked: _Wanted) -> object:
    async with contextlib.AsyncExitStack() as stack:
        changes, name = await stack.enter_async_context(_changes(hosted, asked)), os.urandom(8).hex()
        if not hosted.is_alive:
            raise hosted.session.cell.gone()
        hosted.watchers[name] = Watcher(changes, stack.pop_all())
    return {"watcherId": name}


def _find(hosted: Hosted, asked: _Named) -> Watcher:
    if not isinstance(watcher := hosted.watchers.get(asked.watcher_id), Watcher):
        raise Refusal(404, "there is no such watcher")
    return watcher


async def _news(hosted: Hosted, asked: _Named) -> object:
    return {"events": _find(hosted, asked).news()}


async def _remove(hosted: Hosted, asked: _Named) -> None:
    _find(hosted, asked)
    await hosted.watchers.pop(asked.watcher_id).close()


ROUTES = [
    rpc.streaming("/filesystem.Filesystem/WatchDir", _Wanted, _stream),
    rpc.unary("/filesystem.Filesystem/CreateWatcher", _Wanted, _create),
    rpc.unary("/filesystem.Filesystem/GetWatcherEvents", _Named, _news),
    rpc.unary("/filesystem.Filesystem/RemoveWatcher", _Named, _remove),
]
