"""Let the supervisor itself use a task's network grants, through the same proxy as a sandbox does.

So its requests pass the gate and the address checks, bear a placeholder and not the secret, and have echoes redacted.
"""

import concurrent.futures
import contextlib
import socket
from collections.abc import Iterator

from immure.network.decisions import NetworkGate
from immure.network.outbound import Outbound
from immure.network.transport.connections import Connection, Connections


class OwnConnections:
    """The supervisor's connections to one granted destination."""

    def __init__(self, gate: NetworkGate, host: str, port: int, *, is_tls: bool) -> None:
        self._gate, self._host, self._port, self._is_tls = gate, host, port, is_tls
        self._outbound = Outbound(gate.scope)
        self._connections = Connections()

    @contextlib.contextmanager
    def open(self) -> Iterator[socket.socket]:
        """Yield a socket on which to speak plain HTTP/1.1. The caller closes it, and leaving cuts the connection."""
        ours, theirs = socket.socketpair()
        started = concurrent.futures.Future[Connection]()

        def serve(connection: Connection, client: socket.socket) -> None:
            started.set_result(connection)
            self._outbound.serve_own(self._gate, self._host, self._port, connection, client, is_tls=self._is_tls)

        if not self._connections.start(theirs, serve):
            ours.close()
            theirs.close()
            raise ConnectionError("too many connections are open")
        try:
            yield ours
        finally:
            started.add_done_callback(lambda done: done.result().cut())

    def close(self) -> None:
        self._connections.close(0)
        self._gate.parse_lock.end()
