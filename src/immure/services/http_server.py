"""Run a web application under uvicorn, with limits on connections and on slow clients."""

import asyncio
import collections
import contextlib
import re
import resource
import select
import signal
import socket
import ssl
from asyncio.sslproto import SSLProtocol
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, NamedTuple, cast

import h11
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from immure.network.transport.connections import reset_on_close
from immure.services import web

_MAX_HEAD_BYTES = 64 << 10
#: Seconds that requests in progress get to finish when the server stops.
_SHUTDOWN_TIMEOUT = 2
_TLS_HANDSHAKE = b"\x16"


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
        #: What the client has sent since `switch_protocols`.
        self._switched: asyncio.StreamReader | None = None

    def tcp_opened(self, tcp: asyncio.Transport) -> None:
        """Count the connection and start its timer, or drop it if there are too many."""
        if self._holds:
            return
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
        if self._switched:
            self._switched.feed_eof()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._switched:
            self._switched.feed_data(data)
        else:
            super().data_received(data)

    def switch_protocols(self, headers: list[tuple[bytes, bytes]]) -> asyncio.StreamReader:
        """Agree to the request's Upgrade. From then on, read from the stream that is returned, and use `write`."""
        agreement = h11.InformationalResponse(status_code=101, headers=headers, reason="Switching Protocols")
        if self.transport.is_closing() or self.cycle.more_body:
            raise ConnectionAbortedError("the client is not waiting for an upgrade")
        self.transport.write(self.conn.send(agreement))
        self.cycle.response_started = self.cycle.disconnected = True
        self.flow.resume_reading()
        self._switched = asyncio.StreamReader()
        self._switched.set_transport(self.transport)
        self._switched.feed_data(self.conn.trailing_data[0])
        return self._switched

    async def write(self, data: bytes) -> None:
        """Send bytes after `switch_protocols`, and wait while the client is behind."""
        if self.transport.is_closing():
            raise ConnectionAbortedError("the client has left")
        self.transport.write(data)
        await self.flow.drain()

    def has_begun_response(self) -> bool:
        return self.cycle.response_started

    def abort(self) -> None:
        """Reset the connection in the middle of a response."""
        self.cycle.disconnected = True
        if not self._tcp.is_closing():
            reset_on_close(self._tcp.get_extra_info("socket"))
        self._tcp.abort()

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


class _EitherScheme(asyncio.Protocol):
    """Serve HTTP or HTTPS, as a client's first bytes say.

    A client whose resolver lacks the names beneath `localhost` can use the server as its proxy for them. Its CONNECT
    only ever leads to the server itself.
    """

    def __init__(self, connection: Connection, context: ssl.SSLContext) -> None:
        self._connection, self._context = connection, context
        self._received = b""

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._connection.tcp_opened(transport)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._connection.tcp_closed()

    def data_received(self, data: bytes) -> None:
        self._received += data
        if b"CONNECT ".startswith(self._received[:8]):
            head, end, rest = self._received.partition(b"\r\n\r\n")
            if not end and len(head) < _MAX_HEAD_BYTES:
                return
            if end and re.match(rb"CONNECT [\w.-]+\.localhost:\d+ ", head):
                self._transport.write(b"HTTP/1.1 200 OK\r\n\r\n")
                self._received = rest
        if self._received:
            self._hand_over(self._received)

    def _hand_over(self, data: bytes) -> None:
        is_tls = data.startswith(_TLS_HANDSHAKE)
        protocol = _TlsLayer(self._connection, self._context) if is_tls else self._connection
        self._transport.set_protocol(protocol)
        protocol.connection_made(self._transport)
        if isinstance(protocol, _TlsLayer):
            protocol.get_buffer(len(data))[: len(data)] = data
            protocol.buffer_updated(len(data))
        else:
            protocol.data_received(data)


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to `until_signalled`, so that a service can end its work before its connections end."""
        yield


@contextlib.asynccontextmanager
async def serving(
    app: ASGIApp, listener: socket.socket, tls: ssl.SSLContext | None, limits: Limits, *, needs_tls: bool = True
) -> AsyncIterator[asyncio.Task[None]]:
    """Serve `app` during the block. The task that it gives is done early only if the server has failed."""
    open_by_address = collections.Counter[str]()

    def new_protocol(**options: Any) -> asyncio.BaseProtocol:
        connection = Connection(limits, open_by_address, **options)
        if tls is None:
            return connection
        return _TlsLayer(connection, tls) if needs_tls else _EitherScheme(connection, tls)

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
