"""A small service: JSON in and out, by POST, with a thread for each request."""

import contextlib
import http.server
import json
import re
import select
import signal
import socket
import socketserver
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from immure.errors import Denied, ImmureError
from immure.text import clipped
from immure.web.calling import Said

LONGEST_BODY = 256 << 10
MOST_CONNECTIONS, MOST_FROM_ONE = 512, 128
#: Seconds in which a whole request must arrive.
PATIENCE = 10.0


class Caller(NamedTuple):
    address: str
    bearer: str
    #: Says whether it has hung up.
    is_gone: Callable[[], bool]


class Refusal(ImmureError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Route(NamedTuple):
    takes: type
    handle: Callable[[Caller, Any], object]
    #: Told of a request that could not be read.
    on_garbled: Callable[[Caller, str], None] | None = None


class _Handler(http.server.BaseHTTPRequestHandler):
    server: "_Server"
    timeout = PATIENCE

    def handle(self) -> None:
        self._deadline = threading.Timer(PATIENCE, self._hang_up)
        self._deadline.daemon = True
        self._deadline.start()
        try:
            with contextlib.suppress(OSError):
                self.handle_one_request()
        finally:
            self._deadline.cancel()

    def _hang_up(self) -> None:
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self.connection, socket.SHUT_RDWR)

    def _is_gone(self) -> bool:
        poll = select.poll()
        poll.register(self.connection, select.POLLRDHUP)
        return bool(poll.poll(0))

    def do_POST(self) -> None:
        try:
            status, answer = 200, self._answer()
        except Refusal as refusal:
            status, answer = refusal.status, Said(refusal.message)
        except Denied as denial:
            status, answer = 403, Said(denial.reason, denial.rule)
        except ImmureError as error:
            status, answer = 503, Said(error.message)
        body = json.dumps(msgspec.to_builtins(answer)).encode()
        self.send_response_only(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def _answer(self) -> object:
        if (route := self.server.routes.get(self.path)) is None:
            raise Refusal(404, "there is no such route")
        caller = Caller(
            self.client_address[0], self.headers.get("Authorization", "").removeprefix("Bearer "), self._is_gone
        )
        try:
            message = self._message(route.takes)
        except Refusal as refusal:
            if route.on_garbled:
                route.on_garbled(caller, refusal.message)
            raise
        self._deadline.cancel()
        return route.handle(caller, message)

    def _message(self, model: type) -> object:
        length = self.headers.get("Content-Length", "")
        if not re.fullmatch(r"[0-9]{1,9}", length) or int(length) > LONGEST_BODY:
            raise Refusal(413, f"a request has a Content-Length of at most {LONGEST_BODY}")
        try:
            return msgspec.json.decode(self.rfile.read(int(length)), type=model)
        except (ValueError, RecursionError) as error:
            raise Refusal(400, f"the request cannot be read: {clipped(str(error), 200)}") from None

    def log_message(self, *_: Any) -> None:
        """What matters is in the record."""


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, listener: socket.socket, tls: ssl.SSLContext | None, routes: Mapping[str, Route]) -> None:
        socketserver.BaseServer.__init__(self, listener.getsockname(), _Handler)
        self.socket, self._tls, self.routes = listener, tls, routes
        self._open: dict[object, str] = {}

    def get_request(self) -> tuple[socket.socket, Any]:
        line, address = self.socket.accept()
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # The handshake is left to the request's own thread.
        return self._tls.wrap_socket(
            line, server_side=True, do_handshake_on_connect=False
        ) if self._tls else line, address

    def verify_request(self, request: Any, client_address: Any) -> bool:
        self._open[request] = client_address[0]
        return (
            len(self._open) <= MOST_CONNECTIONS and list(self._open.values()).count(client_address[0]) <= MOST_FROM_ONE
        )

    def close_request(self, request: Any) -> None:
        self._open.pop(request, None)
        request.close()


@contextlib.contextmanager
def serving(listener: socket.socket, tls: ssl.SSLContext | None, routes: Mapping[str, Route]) -> Iterator[None]:
    server = _Server(listener, tls, routes)
    thread = threading.Thread(target=server.serve_forever, args=(0.05,), name="immure-service")
    thread.start()
    try:
        yield
    finally:
        server.shutdown()
        thread.join()


def until_asked_to_end(ready: Callable[[], None], is_running: Callable[[], bool]) -> None:
    """In the main thread."""
    asked: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda which, _: asked.append(which))
    ready()
    while not asked and is_running():
        time.sleep(0.05)
