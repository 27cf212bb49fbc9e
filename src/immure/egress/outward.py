"""What a task's sandboxes share for reaching out, and the course of one outward connection."""

import os
import socket
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from immure.egress import hello, limits, trust, unopened
from immure.egress.circuits import Circuit
from immure.egress.dial import Route
from immure.egress.judge import Judge
from immure.egress.proxy import ParentProxy
from immure.egress.terms import opens_tls
from immure.errors import Denied
from immure.gate import Scope
from immure.steps import Wait, ready_now

if TYPE_CHECKING:
    from immure.egress.authority import Authority

#: Adds the keys that open TLS to the inventory, and gives what to call when they are used.
ListKeys = Callable[[], Callable[[], None]]

# How long a refused connection is given to show that it speaks HTTP, in which the refusal can be explained.
_TIME_TO_SPEAK = 0.2


class Outward:
    def __init__(self, scope: Scope, task: str, list_keys: ListKeys) -> None:
        grants = [grant for layer in scope.layers for grant in layer.policy.network]
        self._proxy = ParentProxy.of(os.environ)
        self._callers = trust.read_all(trust.callers_files(os.environ))
        self._extra = {grant.ca: trust.read_authority(grant.ca) for grant in grants if grant.ca}
        self._for_programs = dict.fromkeys(grant.ca for grant in grants if grant.ca and not grant.is_opened)
        self._authority: Authority | None = None
        if opens_tls(scope.layers):
            from immure.egress import authority

            self._authority = authority.Authority(task)
            self._keys_used = list_keys()

    def furnishings(self) -> tuple[dict[str, str], dict[str, str]]:
        """Files and variables for a sandbox. Where TLS passes through, it is the program that must trust a `ca`."""
        own = trust.certificates(self._authority.pem) if self._authority else []
        unopened_ones = [each for path in self._for_programs for each in self._extra[path]]
        extra = [*own, *unopened_ones, *self._callers]
        return trust.furnishings(extra) if extra else ({}, {})

    def serve(self, judge: Judge, host: str, port: int, circuit: Circuit, client: socket.socket) -> None:
        try:
            to = judge.connection(host, port, circuit, lambda: circuit.is_abandoned(client))
            route = Route(judge, to, self._proxy, lazily=to.terms.is_opened and any(to.terms.leaks(judge.labels)))
            server = None if to.terms.is_opened else route.dial(circuit)
        except (Denied, OSError) as problem:
            _refuse(client, problem)
            return
        if server:
            unopened.serve(judge, to, circuit, client, server)
        elif not ready_now(Wait((client.fileno(),), until=time.monotonic() + limits.HANDSHAKE_SECONDS)):
            reason = f"its grant is opened, so the program must begin HTTP or TLS within {limits.HANDSHAKE_SECONDS:g} s"
            raise judge.over_limit("network.connect", str(to), reason)
        elif self._authority and (data := client.recv(limits.HEAD_BYTES)):
            from immure.egress.opened import Opened

            opening, data = unopened.first_words(judge, to, client, data)
            if opening.protocol == "tls":
                self._keys_used()
            to = to._replace(is_private=opening.protocol == "tls" or route.is_loopback)
            trusted = (*(self._extra[to.grant.ca] if to.grant.ca else ()), *self._callers)
            Opened(judge, to, circuit, route, trusted).serve(client, opening, data, self._authority)


def _first_bytes(client: socket.socket, patience: float) -> bytes:
    is_ready = ready_now(Wait((client.fileno(),), until=time.monotonic() + patience))
    return client.recv(limits.HEAD_BYTES) if is_ready else b""


def _refuse(client: socket.socket, problem: Denied | OSError) -> None:
    """Explain in HTTP if the client speaks it. Any other gets a reset."""
    try:
        speaks_http = hello.recognise(_first_bytes(client, _TIME_TO_SPEAK)) == hello.Opening("http")
    except ValueError:
        speaks_http = False
    if not speaks_http:
        raise ConnectionAbortedError("refused")
    from immure.egress.plain import refuse

    refuse(client, problem)
