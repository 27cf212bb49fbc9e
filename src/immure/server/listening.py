"""The socket, its connections, and a clean end."""

import asyncio
import contextlib
import resource
import signal
import socket
import ssl
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from immure.server import web
from immure.server.app import App
from immure.server.service import Service
from immure.walls import launcher

MOST_CONNECTIONS = 16_384
LONGEST_HEAD = 64 << 10
#: Seconds that a connection has for the head of its first request, and for each later one.
#: The SDKs keep an idle one for 300, and one that the server closed first could fail under them.
FIRST_PATIENCE, IDLE_PATIENCE = 30.0, 330.0

# Starts can wait for a person or a registry, and must not keep other keys' waiting.
_THREADS = 512


class _Connection(H11Protocol):
    """uvicorn alone would wait for ever for a head that comes slowly."""

    _timer: asyncio.TimerHandle

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._timer = self.loop.call_later(FIRST_PATIENCE, self._close_if_idle)
        if len(self.connections) > min(MOST_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2):
            transport.abort()

    def on_response_complete(self) -> None:
        self._timer.cancel()
        self._timer = self.loop.call_later(IDLE_PATIENCE, self._close_if_idle)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete or self.transport.is_closing():
            self.transport.abort()
        else:
            self._timer = self.loop.call_later(FIRST_PATIENCE, self._close_if_idle)


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """`serve` takes them, so that the sandboxes end before the connections that wait on them."""
        yield


def serve(service: Service, listener: socket.socket, tls: ssl.SSLContext | None, ready: Callable[[], None]) -> None:
    """Until SIGTERM, SIGINT or SIGHUP. By then every sandbox has ended, and its record is sealed."""
    launcher.current()  # First, so that sandboxes keep the usual limit on descriptors.
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    config = uvicorn.Config(
        App(service),
        http=_Connection,
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        log_level="error",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=int(IDLE_PATIENCE),
        timeout_graceful_shutdown=2,
        h11_max_incomplete_event_size=LONGEST_HEAD,
    )
    config.load()
    config.ssl = tls
    asyncio.run(_serve(service, _Server(config), listener, ready))


async def _serve(service: Service, server: _Server, listener: socket.socket, ready: Callable[[], None]) -> None:
    loop, asked_to_end = asyncio.get_running_loop(), asyncio.Event()
    loop.set_default_executor(ThreadPoolExecutor(_THREADS, "immure-server"))
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            loop.add_signal_handler(number, asked_to_end.set)
    async with web.running(server.serve([listener])) as serving, web.running(service.fleet.keep()) as keeping:
        for task in (serving, keeping):
            task.add_done_callback(lambda _: asked_to_end.set())
        ready()
        await asked_to_end.wait()
        await service.fleet.close()
        server.should_exit = True
        await serving
        if keeping.done():
            keeping.result()
