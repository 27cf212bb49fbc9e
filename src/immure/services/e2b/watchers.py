"""E2B's calls for watching a folder, as a stream or by polling."""

import contextlib
import os
from collections.abc import AsyncGenerator, AsyncIterator

import msgspec

from immure.runtime.file_watch import Watch
from immure.services import web
from immure.services.e2b import rpc
from immure.services.e2b.filesystem import as_text
from immure.services.hosting.hosted import Changes, HostedSandbox, Watcher
from immure.services.web import Refusal
from immure.steps import await_on

#: The most changes that are queued for a client. Beyond that, the sandbox's kernel queues some more.
MAX_KEPT = 4096


class _WatchRequest(msgspec.Struct):
    path: str = ""
    recursive: bool = False


class _WatcherId(msgspec.Struct, rename="camel"):
    watcher_id: str


@contextlib.asynccontextmanager
async def _changes(hosted: HostedSandbox, asked: _WatchRequest) -> AsyncIterator[Changes]:
    path = hosted.path(asked.path)
    with hosted.watches.using():
        try:
            watch = await hosted.perform(hosted.files.watch(path, recursive=asked.recursive))
        except NotADirectoryError:
            raise Refusal(400, f"{path} is not a folder") from None
        with contextlib.closing(watch):
            async with web.running(_collect(watch, changes := Changes(MAX_KEPT))):
                yield changes


async def _collect(watch: Watch, changes: Changes) -> None:
    try:
        while True:
            change = await await_on(watch.next_change())
            await changes.put({"name": as_text(change.name[:4096]), "type": f"EVENT_TYPE_{change.how.upper()}"})
    except web.EXPECTED as error:
        await changes.put(error)


async def _stream(hosted: HostedSandbox, asked: _WatchRequest, seconds: float) -> AsyncGenerator[object, None]:
    async with _changes(hosted, asked) as changes:
        yield {"start": {}}
        while not isinstance(change := await rpc.next_or_keepalive(changes), Exception):
            yield {"filesystem": change} if change else {"keepalive": {}}
        raise change


async def _create(hosted: HostedSandbox, asked: _WatchRequest) -> object:
    async with contextlib.AsyncExitStack() as stack:
        changes = await stack.enter_async_context(_changes(hosted, asked))
        name = os.urandom(8).hex()
        if not hosted.is_alive:
            raise hosted.sandbox.init.gone()
        hosted.watchers[name] = Watcher(changes, stack.pop_all())
    return {"watcherId": name}


def _find(hosted: HostedSandbox, asked: _WatcherId) -> Watcher:
    if asked.watcher_id not in hosted.watchers:
        raise Refusal(404, "there is no such watcher")
    return hosted.watchers[asked.watcher_id]


async def _poll(hosted: HostedSandbox, asked: _WatcherId) -> object:
    """Return the changes since the last poll. A failure is raised once the changes before it have been returned."""
    watcher = _find(hosted, asked)
    events = []
    while not watcher.changes.empty():
        if isinstance(change := watcher.changes.get_nowait(), Exception):
            watcher.failure = change
        else:
            events.append(change)
    if watcher.failure and not events:
        raise watcher.failure
    return {"events": events}


async def _remove(hosted: HostedSandbox, asked: _WatcherId) -> None:
    _find(hosted, asked)
    await hosted.watchers.pop(asked.watcher_id).stack.aclose()


ROUTES = [
    rpc.server_streaming("/filesystem.Filesystem/WatchDir", _WatchRequest, _stream),
    rpc.unary("/filesystem.Filesystem/CreateWatcher", _WatchRequest, _create),
    rpc.unary("/filesystem.Filesystem/GetWatcherEvents", _WatcherId, _poll),
    rpc.unary("/filesystem.Filesystem/RemoveWatcher", _WatcherId, _remove),
]
