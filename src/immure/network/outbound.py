"""Serve one outbound connection: decide it, and then relay it or read its requests."""

import os
import re
import socket
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from immure.errors import Denied
from immure.gate import Scope
from immure.network import limits, passthrough
from immure.network.decisions import Destination, NetworkGate
from immure.network.dial import Route
from immure.network.tls import client_hello, trust
from immure.network.transport.connections import Connection
from immure.network.transport.parent_proxy import ParentProxy
from immure.policy import hosts
from immure.steps import Wait, ready_now

if TYPE_CHECKING:
    from immure.network.tls.authority import Authority

#: Lists the certificate authority's keys in the inventory, and returns a function to call each time they are used.
ListKeys = Callable[[], Callable[[], None]]

# Seconds to wait for a refused client's first bytes. If they are HTTP, the refusal is explained in a response.
_REFUSAL_SECONDS = 0.2
# A web server never speaks first in text. So a server that does cannot be a shared front end for other web sites.
_SERVER_GREETING = re.compile(rb"(?!HTTP)[ -~]{4}")


class Outbound:
    """What a task's sandboxes share for outbound connections: the parent proxy and certificate authorities."""

    def __init__(self, scope: Scope) -> None:
        grants = [grant for layer in scope.layers for grant in layer.policy.network]
        self._proxy = ParentProxy.of(os.environ)
        self._caller_cas = trust.read_all(trust.callers_files(os.environ))
        self._grant_cas = {grant.ca: trust.read_authority(grant.ca) for grant in grants if grant.ca}
        passing = [grant for grant in grants if not all(map(grant.opens_tls, grant.ports))]
        self._passthrough_ca_paths = dict.fromkeys(grant.ca for grant in passing if grant.ca)
        #: CAs from the project's files. A workload may have written those, so they are never trusted for a server that
        #: gets a secret or has request rules.
        self._project_cas = trust.read_all(trust.projects_files(scope.policies[-1]))
        self._authority: Authority | None = None

    def make_authority(self, task: str, list_keys: ListKeys) -> None:
        """Make the task's certificate authority, unless it has one. Only with one can `serve` open TLS."""
        if self._authority is None:
            from immure.network.tls import authority

            self._note_key_use = list_keys()
            self._authority = authority.Authority(task)

    @property
    def authority_pem(self) -> str | None:
        """The certificate of the task's authority, if it has one."""
        return self._authority.pem if self._authority else None

    def trust_configuration(self) -> tuple[dict[str, str], dict[str, str]]:
        """Return the CA files and variables for a sandbox. They include a grant's `ca` if its TLS is passed through."""
        own = trust.certificates(self._authority.pem) if self._authority else []
        passthrough_cas = [each for path in self._passthrough_ca_paths for each in self._grant_cas[path]]
        extra = [*own, *passthrough_cas, *self._caller_cas, *self._project_cas]
        return trust.files_and_variables(extra) if extra else ({}, {})

    def serve(self, gate: NetworkGate, host: str, port: int, connection: Connection, client: socket.socket) -> None:
        try:
            destination = gate.connection(host, port, connection, lambda: connection.is_abandoned(client))
            would_leak = destination.terms.is_opened and any(destination.terms.leaks(gate.labels))
            route = Route(destination, self._proxy, lazily=would_leak)
            server = None if destination.terms.is_opened else route.dial(connection)
        except (Denied, OSError) as problem:
            _refuse(client, problem)
            return
        deadline = time.monotonic() + limits.HANDSHAKE_SECONDS
        if server and (not destination.terms.opens_tls or _greets_first(server, client, deadline)):
            passthrough.serve(destination, connection, client, server)
        elif not ready_now(Wait((client.fileno(),), until=deadline)):
            reason = f"its grant is opened, so the program must begin HTTP or TLS within {limits.HANDSHAKE_SECONDS:g} s"
            raise destination.over_limit(reason)
        elif server and client_hello.is_ssh(client.recv(limits.HEAD_BYTES, socket.MSG_PEEK)):
            passthrough.serve(destination, connection, client, server)
        elif self._authority and (data := client.recv(limits.HEAD_BYTES)):
            from immure.network.http.opened import OpenedConnection
            from immure.network.http.upstream import Upstream

            opening, data = passthrough.read_opening(destination, client, data)
            if opening.protocol == "tls":
                self._note_key_use()
            if opening.server_name and hosts.is_beneath_localhost(name := _name_of(opening.server_name)):
                destination = destination._replace(host=name)  # Already checked. Certificates must be for this name.
            destination = destination._replace(is_private=opening.protocol == "tls" or route.is_loopback)
            upstream = Upstream(destination, connection, route, self._trusted_for(destination), server)
            OpenedConnection(destination, connection, upstream).serve(client, opening, data, self._authority)

    def serve_own(
        self, gate: NetworkGate, host: str, port: int, connection: Connection, client: socket.socket, *, is_tls: bool
    ) -> None:
        """Serve plain HTTP/1.1 from the supervisor itself. With `is_tls`, it goes on to the server over TLS."""
        from immure.network.http.http1 import Http1, final_response
        from immure.network.http.upstream import HTTP1, Upstream
        from immure.network.tls.streams import Stream

        stream = Stream(client)
        try:
            destination = gate.connection(host, port, connection, lambda: connection.is_abandoned(client))
            route = Route(destination, self._proxy)
        except Denied as denied:
            stream.write(final_response(denied))
            stream.linger()
            return
        destination = destination._replace(is_private=is_tls or route.is_loopback)
        upstream = Upstream(destination, connection, route, self._trusted_for(destination), None)
        upstream.offer = (HTTP1,) if is_tls else None
        Http1(destination, stream, upstream.reach).serve()

    def _trusted_for(self, destination: Destination) -> tuple[bytes, ...]:
        """Return the authorities, beside the system's, that may vouch for a destination."""
        granted = self._grant_cas[destination.grant.ca] if destination.grant.ca else []
        return (*granted, *self._caller_cas, *([] if destination.terms.is_opened else self._project_cas))


def _name_of(claimed: str) -> str:
    return hosts.normalise(hosts.split_port(claimed)[0])


def _greets_first(server: socket.socket, client: socket.socket, deadline: float) -> bool:
    """Wait for either side to speak. Returns whether the server sent a text greeting, as SSH and mail servers do."""
    ready = ready_now(Wait((client.fileno(), server.fileno()), until=deadline))
    return server.fileno() in ready and _SERVER_GREETING.match(server.recv(4, socket.MSG_PEEK)) is not None


def _refuse(client: socket.socket, problem: Denied | OSError) -> None:
    """Explain a refusal in HTTP if the client speaks it. Any other client gets a reset."""
    is_ready = ready_now(Wait((client.fileno(),), until=time.monotonic() + _REFUSAL_SECONDS))
    data = client.recv(limits.HEAD_BYTES) if is_ready else b""
    try:
        speaks_http = client_hello.recognise(data) == client_hello.Opening("http")
    except ValueError:
        speaks_http = False
    if not speaks_http:
        raise ConnectionAbortedError("refused")
    from immure.network.http.cleartext import refuse

    refuse(client, problem)
