"""Serve an *opened* connection, one whose requests immure reads: terminate its TLS, then proxy HTTP/1.1 or HTTP/2."""

import contextlib
import socket
import ssl
import time

from immure.errors import Denied
from immure.network.decisions import Destination
from immure.network.http import http1
from immure.network.http.upstream import HTTP1, HTTP2, Upstream
from immure.network.tls import client_hello
from immure.network.tls.authority import Authority
from immure.network.tls.streams import Stream
from immure.network.transport.connections import Connection

#: A client that rejects the certificate after the handshake disconnects within this time. One that merely opened a
#: connection in advance, as browsers do, keeps it for longer.
_SECONDS_TO_REFUSE = 5.0


class OpenedConnection:
    def __init__(self, destination: Destination, connection: Connection, upstream: Upstream) -> None:
        self._destination, self._connection, self._upstream = destination, connection, upstream
        self._began = time.monotonic()

    def serve(self, sock: socket.socket, opening: client_hello.Opening, data: bytes, authority: Authority) -> None:
        client = Stream(sock, data)
        destination = self._destination
        gate = self._destination.gate
        with contextlib.ExitStack() as cleanup, contextlib.ExitStack() as slot:
            offered = self._offered(opening)
            has_slot = HTTP2 in offered and gate.http2_slots.acquire(blocking=False)
            if has_slot:
                slot.callback(gate.http2_slots.release)
            elif HTTP1 in offered:
                offered = (HTTP1,)
            protocol = offered[0]
            if opening.protocol == "tls":
                protocol = self._choose_protocol(offered)
                watching = gate.handshakes.watching(lambda: not client.has_spoken and destination.is_abandoned())
                cleanup.enter_context(watching)
                context = authority.context(destination.host, protocol, self._upstream.wants_certificate)
                self._answer_tls(client, context)
                cleanup.callback(self._explain_silence, client, time.monotonic() + _SECONDS_TO_REFUSE)
            if protocol == HTTP2:
                from immure.network.http.http2 import Http2

                Http2(destination, client, self._upstream.reach, has_large_windows=has_slot).serve()
            else:
                slot.close()
                http1.Http1(destination, client, self._upstream.reach).serve()

    def _offered(self, opening: client_hello.Opening) -> tuple[str, ...]:
        """Return the versions of HTTP that the client may speak, the better one first."""
        if opening.protocol == "h2":
            return (HTTP2,)
        offered = tuple(each for each in (HTTP2, HTTP1) if each in opening.alpn)
        if opening.alpn and not offered and "http/1.0" not in opening.alpn:
            raise self._destination.not_http("its TLS is for a protocol other than HTTP")
        return offered or (HTTP1,)

    def _choose_protocol(self, offered: tuple[str, ...]) -> str:
        """Choose one version of HTTP for both sides. Where the client could use either, the server chooses."""
        terms = self._destination.terms
        # Under rules, the server is contacted as late as possible, and never before a person has said yes.
        if terms.is_opened and (len(offered) == 1 or any(terms.leaks(self._destination.gate.labels))):
            self._upstream.offer = offered[-1:]
            return offered[-1]
        return self._upstream.negotiate(offered)

    def _answer_tls(self, client: Stream, context: ssl.SSLContext) -> None:
        try:
            client.start_tls(context, None)
        except ssl.SSLCertVerificationError:
            raise self._refusal("the program shows a certificate of its own, which opened TLS cannot carry") from None
        except ssl.SSLError as error:
            raise self._refusal(f"the program did not accept the task's certificate ({error.reason})") from None
        except ConnectionError:
            self._explain_silence(client, float("inf"))
            raise

    def _explain_silence(self, client: Stream, deadline: float) -> None:
        """Record a certificate denial if the client left without a request, unless it just had a spare connection."""
        has_another = self._destination.gate.handshakes.has_requested(str(self._destination), since=self._began)
        if not (client.has_spoken or has_another or time.monotonic() > deadline or self._connection.is_cut):
            self._refusal("the program left on seeing the task's certificate, as one does that pins the server's")

    def _refusal(self, reason: str) -> Denied:
        return self._destination.refusal("network.tls", reason, self._destination.how_to_pass_tls)
