"""A connection whose requests must be read: answer its TLS as the destination, and open our own to the real one."""

import contextlib
import functools
import select
import socket
import ssl

from immure.egress import hello, http1, limits
from immure.egress.authority import Authority
from immure.egress.circuits import Circuit
from immure.egress.dial import Route
from immure.egress.judge import Destination, Judge
from immure.egress.lines import Line
from immure.errors import Denied
from immure.steps import Wait, ready_now

_H1, _H2 = "http/1.1", "h2"


@functools.lru_cache(maxsize=32)
def upstream_context(extra: tuple[bytes, ...], protocols: tuple[str, ...]) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_default_certs()
    if extra:
        context.load_verify_locations(cadata=b"".join(extra))
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.set_alpn_protocols(protocols)
    return context


class Opened:
    def __init__(
        self, judge: Judge, to: Destination, circuit: Circuit, route: Route, trusted: tuple[bytes, ...]
    ) -> None:
        self._judge, self._to, self._circuit, self._route, self._trusted = judge, to, circuit, route, trusted
        #: What to offer the server over TLS; None for no TLS.
        self._offer: tuple[str, ...] | None = None
        self._server: Line | None = None
        self._failure: Denied | OSError | None = None

    def serve(self, sock: socket.socket, opening: hello.Opening, data: bytes, authority: Authority) -> None:
        client, offered = Line(sock, data), (_H2,) if opening.protocol == "h2" else opening.alpn
        with contextlib.ExitStack() as place:
            if _H2 in offered and self._judge.http2_places.acquire(blocking=False):
                place.callback(self._judge.http2_places.release)
            elif _H2 in offered and _H1 not in offered:
                reason = f"a sandbox has at most {limits.HTTP2_CONNECTIONS} opened HTTP/2 connections"
                raise self._judge.over_limit("network.connect", str(self._to), reason)
            else:
                offered = (_H1,)
            protocol = self._agree(offered) if opening.protocol == "tls" else offered[0]
            if opening.protocol == "tls":
                self._answer_tls(client, authority.context(self._to.host, protocol))
            if protocol == _H2:
                from immure.egress.http2 import Http2

                Http2(self._judge, self._to, client, self._reach).serve()
                return
        http1.Http1(self._judge, self._to, client, self._reach).serve()

    def _agree(self, offered: tuple[str, ...]) -> str:
        """Both sides speak the same version, so where the client could use either, the server chooses."""
        self._offer = tuple(each for each in (_H2, _H1) if each in offered)
        if len(self._offer) == 2 and any(self._to.terms.leaks(self._judge.labels)):
            self._offer = (_H1,)  # The server must hear nothing before a person has said yes.
        elif len(self._offer) == 2:
            try:
                tls = self._reach().tls
                self._offer = (_H2 if tls and tls.selected_alpn_protocol() == _H2 else _H1,)
            except (Denied, OSError) as problem:  # The first request is told.
                self._offer, self._failure = (_H1,), problem
        return self._offer[0]

    def _answer_tls(self, client: Line, context: ssl.SSLContext) -> None:
        try:
            client.start_tls(context, None)
        except ssl.SSLError as error:
            reason = f"the program did not accept the task's certificate ({error.reason})"
            self._judge.refusal("network.connect", str(self._to), "network.tls", reason, "have it trust $SSL_CERT_FILE")
            raise

    def _reach(self) -> Line:
        if self._failure:
            raise self._failure
        # An HTTP/2 server speaks first, and may have given up on us while a person was being asked.
        if self._server and (_has_hung_up(self._server) if self._offer == (_H2,) else not _is_idle(self._server)):
            self._circuit.drop(self._server.socket)
            self._server = None
        self._server = self._server or self._dial()
        return self._server

    def _dial(self) -> Line:
        server = Line(self._route.dial(self._circuit))
        if self._offer is None:
            return server
        try:
            server.start_tls(upstream_context(self._trusted, self._offer), self._to.host)
        except OSError as error:
            self._circuit.drop(server.socket)
            if not isinstance(error, ssl.SSLCertVerificationError):
                raise
            reason = f"its certificate could not be verified: {error.verify_message}"
            fix = f"if it has an authority of its own, set `ca` in {self._to.entry}"
            self._judge.refusal("network.connect", str(self._to), "network.certificate", reason, fix)
            raise ConnectionError(reason) from None
        return server


def _has_hung_up(server: Line) -> bool:
    poll = select.poll()
    poll.register(server.socket, select.POLLRDHUP)
    return server.has_ended or bool(poll.poll(0))


def _is_idle(server: Line) -> bool:
    """Between requests, a server that has closed or has said anything cannot be used again."""
    try:
        has_news = server.has_more or ready_now(Wait((server.socket.fileno(),), until=0))
        return not (has_news and server.read()) and not server.has_ended
    except OSError:
        return False
