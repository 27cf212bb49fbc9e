"""The web application of the key broker and the device gateway: each route takes JSON by POST and returns JSON."""

import asyncio
import concurrent.futures
import functools
import socket
import ssl
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from immure.errors import Denied, ImmureError
from immure.services import http_server, web
from immure.services.web import Refusal
from immure.text import clipped

MAX_BODY_BYTES = 256 << 10
LIMITS = http_server.Limits(
    connections=512,
    connections_per_address=128,
    request_timeout=10,
    idle_timeout=10,
    is_single_request=True,
    backlog=128,
)


class Caller(NamedTuple):
    address: str
    bearer: str
    has_hung_up: Callable[[], bool]


class Route(NamedTuple):
    """The handlers of one URL path. They may block, since each request has its own thread."""

    request_type: type
    handle: Callable[[Caller, Any], object]
    #: Called with the reason when a request cannot be read.
    on_malformed: Callable[[Caller, str], None] | None = None


def serve(
    routes: Mapping[str, Route],
    listener: socket.socket,
    tls: ssl.SSLContext | None,
    ready: Callable[[], None],
    is_running: Callable[[], bool],
) -> None:
    """Serve until a signal ends the process or `is_running` is false. Call this in the main thread."""

    async def run() -> None:
        async with http_server.serving(application(routes), listener, tls, LIMITS) as server:
            await http_server.until_signalled(ready, lambda: is_running() and not server.done())

    asyncio.run(run())


def application(routes: Mapping[str, Route]) -> Starlette:
    endpoints = [
        routing.Route(path, functools.partial(_respond, route), methods=["POST"]) for path, route in routes.items()
    ]
    app = Starlette(routes=endpoints, exception_handlers=dict.fromkeys((Refusal, ImmureError, HTTPException), _refuse))
    app.router.redirect_slashes = False
    return app


async def _respond(route: Route, request: Request) -> Response:
    connection: http_server.Connection = request.state.connection
    bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
    caller = Caller(connection.address, bearer, connection.has_hung_up)
    with connection.kept_counted():
        try:
            message = await _read_message(route, caller, request)
            return web.answer(await _in_thread(route.handle, caller, message))
        except asyncio.CancelledError:
            # The server is stopping and the handler may yet act, so this must not look like a refusal.
            return Response(status_code=500)


async def _read_message(route: Route, caller: Caller, request: Request) -> object:
    try:
        return await web.body(request, route.request_type, MAX_BODY_BYTES)
    except (Refusal, ClientDisconnect) as error:
        refusal = web.as_refusal(error)
    if route.on_malformed:
        await _in_thread(route.on_malformed, caller, clipped(refusal.message, 200))
    raise refusal


async def _in_thread(handler: Callable[..., object], *arguments: object) -> object:
    """Run a handler in a daemon thread. An executor's threads would keep a stopping service waiting for a device."""
    future: concurrent.futures.Future[object] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(handler(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="immure-request", daemon=True).start()
    return await asyncio.wrap_future(future)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, Denied):
        return web.answer({"message": error.reason, "rule": error.rule}, 403)
    if isinstance(error, ImmureError):
        return web.answer({"message": error.message}, 503)
    if isinstance(error, HTTPException):
        return Refusal(error.status_code, "there is no such route", error.headers).response()
    return web.as_refusal(error).response()
