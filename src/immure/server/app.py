"""Every route, and what every answer has."""

import contextlib
import functools
import os

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from immure.server import metrics, service, web
from immure.server.e2b import code, entry, filesystem, processes, sandboxes, transfers, watchers
from immure.server.operator import guard, openapi, routes
from immure.server.service import Service
from immure.server.web import Refusal
from immure.text import clipped

_CONSOLE = {
    "/": ("index.html", "text/html"),
    "/console.css": ("console.css", "text/css"),
    **{f"/{name}.js": (f"{name}.js", "text/javascript") for name in ("console", "page", "tasks", "questions")},
}
_PAGE_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_ALWAYS = [
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-store"),
    (b"referrer-policy", b"same-origin"),
]
#: How the paths begin of what E2B has and immure lacks.
_UNSUPPORTED = {
    "sandboxes",
    "templates",
    "default-templates",
    "snapshots",
    "volumes",
    "secrets",
    "v2",
    "v3",
    "unstable",
}


async def _console(request: Request) -> Response:
    if "e2b-sandbox-id" in request.headers:
        raise HTTPException(404)
    guard.require_our_page(request)
    name, kind = _CONSOLE[request.scope["path"]]
    return Response(_asset(name), headers={"Content-Security-Policy": _PAGE_POLICY}, media_type=kind)


@functools.cache
def _asset(name: str) -> bytes:
    with open(os.path.join(os.path.dirname(guard.__file__), "console", name), "rb") as file:
        return file.read()


async def _health(request: Request) -> Response:
    if "e2b-sandbox-id" in request.headers:
        await entry.addressed(request, wakes=False)
        return Response(status_code=204)
    if service.of(request).fleet.is_closing:
        raise Refusal(503, "the server is shutting down")
    return web.answer({"status": "ok"})


async def _metrics(request: Request) -> Response:
    guard.key_of(request, "viewer", "operator")
    return Response(metrics.exposition(service.of(request)), media_type=metrics.MEDIA_TYPE)


async def _description(request: Request) -> Response:
    return web.answer(openapi.document())


async def _refuse(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return web.as_refusal(error).response()
    path = request.scope["path"]
    if path.lstrip("/").partition("/")[0] in _UNSUPPORTED or "e2b-sandbox-id" in request.headers:
        return web.unsupported(f"{request.method} {clipped(path, 200)}").response()
    return Refusal(error.status_code, error.detail, error.headers).response()


_ROUTES = [
    *(route for part in (sandboxes, processes, transfers, filesystem, code, watchers, routes) for route in part.ROUTES),
    *(Route(path, _console) for path in _CONSOLE),
    Route("/health", _health),
    Route("/metrics", _metrics),
    Route("/openapi.json", _description),
]


class App:
    def __init__(self, shared: Service) -> None:
        self._service = shared
        self._routed = Starlette(
            routes=_ROUTES, exception_handlers=dict.fromkeys((*web.EXPECTED, HTTPException), _refuse)
        )
        self._routed.router.redirect_slashes = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._service.answers[message["status"]] += 1
                message["headers"] = [*message["headers"], *_ALWAYS]
            await send(message)

        async with contextlib.AsyncExitStack() as at_end:
            await self._routed({**scope, "service": self._service, "at_end": at_end}, receive, counting)
