"""Run a web application under uvicorn, with limits on connections and on slow clients."""

import asyncio
import collections
import contextlib
import resource
import select
import signal
import socket
import ssl
from asyncio.sslproto import SSLProtocol
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, NamedTuple, cast

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from immure.services import web

_MAX_HEAD_BYTES = 64 << 10
#: Seconds that requests in progress get to finish when the server stops.
_SHUTDOWN_TIMEOUT = 2


class Limits(NamedTuple):
    """What a server allows its clients. A connection counts from when it is accepted, before any TLS handshake."""

    connections: int
    connections_per_address: int
    #: Seconds for the TLS handshake and the head of the first request.
    request_timeout: float
    #: Seconds after a response in which the client must read it, and send the head of any further request.
    idle_timeout: float
    #: Whether a connection carries one short request. Its body must then also arrive within `request_timeout`, and
    #: a client that has closed its sending side still gets the response.
    is_single_request: bool = False
    backlog: int = 2048


class Connection(H11Protocol):
    """uvicorn's HTTP/1.1 protocol with `Limits`. An application finds it in `request.state.connection`."""

    def __init__(self, limits: Limits, open_by_address: collections.Counter[str], **options: Any) -> None:
        super().__init__(**options)
        self.app_state = {"connection": self}
        self._limits, self._open_by_address = limits, open_by_address
        self._is_ending = self._has_seen_eof = False
        #: The connection is counted while its socket is open, and during each `kept_counted` block.
        self._holds = 0

    def tcp_opened(self, tcp: asyncio.Transport) -> None:
        """Count the connection and start its timer, or drop it if there are too many."""
        self._tcp = tcp
        self._descriptor = tcp.get_extra_info("socket").fileno()
        self.address: str = (tcp.get_extra_info("peername") or ("",))[0]
        self._hold()
        self._timer = self.loop.call_later(self._limits.request_timeout, self._drop_if_stalled)
        most = min(self._limits.connections, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
        is_address_full = self._open_by_address[self.address] > self._limits.connections_per_address
        if is_address_full or self._open_by_address.total() > most:
            tcp.abort()

    def tcp_closed(self) -> None:
        self._is_ending = True
        self._timer.cancel()
        self._release()

    def _hold(self) -> None:
        if not self._holds:
            self._open_by_address[self.address] += 1
        self._holds += 1

    def _release(self) -> None:
        self._holds -= 1
        if not self._holds:
            self._open_by_address[self.address] -= 1
        if not self._open_by_address[self.address]:
            del self._open_by_address[self.address]

    @contextlib.contextmanager
    def kept_counted(self) -> Iterator[None]:
        """Count the connection until the block ends, so that a client cannot pile up work by dropping connections."""
        self._hold()
        try:
            yield
        finally:
            self._release()

    def has_hung_up(self) -> bool:
        """Whether the client has stopped sending, or the server is stopping. Any thread may call this."""
        poll = select.poll()
        poll.register(self._descriptor, select.POLLRDHUP)
        # The flag is read last, since the descriptor's number may belong to another connection once it is set.
        return bool(poll.poll(0)) or self._is_ending

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        if self.scheme == "http":
            self.tcp_opened(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        if self.scheme == "http":
            self.tcp_closed()
        super().connection_lost(exc)

    def eof_received(self) -> bool:  # type: ignore[override]
        """Return whether the connection stays open for a response."""
        self._has_seen_eof = True
        return self._limits.is_single_request and self._is_responding()

    def on_response_complete(self) -> None:
        self._timer.cancel()
        self._timer = self.loop.call_later(self._limits.idle_timeout, self._drop_if_stalled)
        super().on_response_complete()
        if self._has_seen_eof:  # TLS would wait for a closing alert that the client can no longer send.
            self._tcp.close()

    def shutdown(self) -> None:
        self._is_ending = True
        super().shutdown()

    def _is_responding(self) -> bool:
        """Whether the application is at work on a request, so that it is the client who waits."""
        if self.cycle is None or self.cycle.response_complete or self.transport.is_closing():
            return False
        return not (self._limits.is_single_request and self.cycle.more_body)

    def _drop_if_stalled(self) -> None:
        if self._is_responding():
            self._timer = self.loop.call_later(self._limits.request_timeout, self._drop_if_stalled)
        else:
            self._tcp.abort()


class _TlsLayer(SSLProtocol):
    """asyncio's TLS, changed to report a connection before its handshake, and to keep it open after a half-close."""

    def __init__(self, connection: Connection, context: ssl.SSLContext) -> None:
        super().__init__(connection.loop, connection, context, cast(Any, None), server_side=True)
        self._connection = connection

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._connection.tcp_opened(transport)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._connection.tcp_closed()
        super().connection_lost(exc)

    def eof_received(self) -> bool:  # type: ignore[override]
        if self._connection.eof_received():
            return True
        super().eof_received()
        return False


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to `until_signalled`, so that a service can end its work before its connections end."""
        yield


@contextlib.asynccontextmanager
async def serving(
    app: ASGIApp, listener: socket.socket, tls: ssl.SSLContext | None, limits: Limits
) -> AsyncIterator[asyncio.Task[None]]:
    """Serve `app` during the block. The task that it gives is done early only if the server has failed."""
    open_by_address = collections.Counter[str]()

    def new_protocol(**options: Any) -> asyncio.BaseProtocol:
        connection = Connection(limits, open_by_address, **options)
        return _TlsLayer(connection, tls) if tls else connection

    config = uvicorn.Config(
        app,
        http=cast(Any, new_protocol),
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        log_level="error",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        headers=[("connection", "close")] if limits.is_single_request else None,
        backlog=limits.backlog,
        timeout_keep_alive=int(limits.idle_timeout),
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT,
        h11_max_incomplete_event_size=_MAX_HEAD_BYTES,
    )
    server = _Server(config)
    async with web.running(server.serve([listener])) as task:
        yield task
        server.should_exit = True
        await task


async def until_signalled(ready: Callable[[], None], is_running: Callable[[], bool]) -> None:
    """Call `ready`, then wait for SIGTERM, SIGINT or SIGHUP, or until `is_running` is false.

    The handlers stay in place afterwards, so that a second signal cannot cut the service's clean-up short.
    """
    received: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda which, _: received.append(which))
    ready()
    while not received and is_running():
        await asyncio.sleep(0.05)
