"""E2B's routes for snapshots and forks."""

import asyncio
from typing import Annotated

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from immure.services import web
from immure.services.e2b import entry, sandboxes, templates
from immure.services.hosting import library, service
from immure.services.hosting.accounts import Account
from immure.services.hosting.hosted import HostedSandbox
from immure.services.hosting.opening import StartRequest
from immure.services.hosting.snapshots import Snapshot
from immure.services.hosting.templates import DEFAULT_NAMES
from immure.services.web import Refusal

MAX_FORKS = 100
_MAX_BODY_BYTES = 4 << 10


class _NewSnapshot(msgspec.Struct, forbid_unknown_fields=True):
    name: str | None = None
    memory: bool = False


class _Fork(msgspec.Struct, forbid_unknown_fields=True):
    timeout: Annotated[int, msgspec.Meta(ge=0)] | None = None
    count: Annotated[int, msgspec.Meta(ge=1, le=MAX_FORKS)] = 1


class _Listing(msgspec.Struct, rename="camel"):
    sandbox: str | None = msgspec.field(default=None, name="sandboxID")
    name: str | None = None
    limit: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 100
    next_token: str = ""


async def create(request: Request) -> Response:
    shared, hosted = service.of(request), entry.owned(request)
    asked = await web.body(request, _NewSnapshot, _MAX_BODY_BYTES)
    if asked.memory:
        raise web.unsupported("snapshots of memory: a snapshot has a sandbox's files, and none of its processes")
    name, tag = _name_and_tag(shared, hosted.account, asked.name) if asked.name else (None, library.DEFAULT_TAG)
    return web.answer(_described(await shared.snapshots.make(hosted, name, tag)), 201)


def _name_and_tag(shared: service.Service, account: Account, reference: str) -> tuple[str, str]:
    name, colon, tag = reference.partition(":")
    if name in (*DEFAULT_NAMES, *shared.templates.names()) or shared.libraries.of(account.key).named(name):
        raise Refusal(409, f"`{name}` is a template's name, so a snapshot cannot have it")
    return library.checked(name, "name"), library.checked(tag, "tag") if colon else library.DEFAULT_TAG


async def listing(request: Request) -> Response:
    """List a key's snapshots, the latest first."""
    kept, account = service.of(request).snapshots, entry.account(request)
    asked = web.query(request, _Listing)
    found = kept.named(account, asked.name) if asked.name else kept.of(account)
    found = [each for each in found if asked.sandbox in (None, each.sandbox)]
    found = [each for each in found if not asked.next_token or _position(each) < asked.next_token]
    page = sorted(found, key=_position, reverse=True)[: asked.limit]
    more = {"X-Next-Token": _position(page[-1])} if len(found) > len(page) else None
    return web.answer([_described(each) for each in page], headers=more)


def _position(snapshot: Snapshot) -> str:
    return f"{snapshot.created:020.6f}-{snapshot.state}"


def _described(snapshot: Snapshot) -> dict[str, object]:
    return {"snapshotID": snapshot.id, "names": [snapshot.id] if snapshot.is_named else []}


async def delete(request: Request) -> Response:
    """Delete a snapshot, or else a template: E2B has one route for both."""
    kept = service.of(request).snapshots
    if not (found := kept.named(entry.account(request), request.path_params["template"])):
        return await templates.delete(request)
    await kept.remove(found)
    return Response(status_code=204)


async def fork(request: Request) -> Response:
    """Start some copies of a sandbox. Each succeeds or fails by itself."""
    hosted = entry.owned(request)
    asked = await web.body(request, _Fork, _MAX_BODY_BYTES)
    timeout = sandboxes.timeout_of(hosted.account, asked.timeout)
    async with service.of(request).snapshots.forking(hosted) as wanted:
        wanted.options.timeout = timeout
        results = await asyncio.gather(*(_start_fork(request, hosted, wanted, each) for each in range(asked.count)))
    return web.answer(results, 201)


async def _start_fork(request: Request, source: HostedSandbox, wanted: StartRequest, index: int) -> dict[str, object]:
    retry_key = request.headers.get("idempotency-key")
    own = wanted._replace(options=msgspec.structs.replace(wanted.options))
    try:
        copy = await service.of(request).fleet.start(source.account, own, retry_key and f"{retry_key} {index}")
    except web.EXPECTED as error:
        refusal = web.as_refusal(error)
        return {"error": {"code": refusal.status, "message": refusal.message}}
    if source.loaded and source.is_alive:
        source.task.note("sandbox.forked", copy.id)
    return {"sandbox": sandboxes.described(request, copy)}


ROUTES = [
    Route("/sandboxes/{sandbox}/snapshots", create, methods=["POST"]),
    Route("/sandboxes/{sandbox}/fork", fork, methods=["POST"]),
    Route("/snapshots", listing, methods=["GET"]),
    Route("/templates/{template:path}", delete, methods=["DELETE"]),
]
