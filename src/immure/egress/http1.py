"""HTTP/1.1 on an opened connection. Every message is parsed and written anew, so both ends see the same framing."""

import contextlib
import http
import math
import time
from collections.abc import Callable

import h11

from immure.egress import limits, lines, shortcuts
from immure.egress.judge import Destination, Judge
from immure.egress.lines import Line
from immure.egress.passage import Head, Headers, Passage
from immure.egress.requests import admit, own_response
from immure.errors import Denied

_FOR_THIS_HOP = {b"host", b"connection", b"upgrade", b"http2-settings", b"keep-alive", b"proxy-connection", b"trailer"}
# A server that expects no body with these may read one as the next request, which nobody has judged.
_USUALLY_BODILESS = (b"GET", b"HEAD", b"OPTIONS", b"DELETE", b"TRACE")


class Ambiguous(ValueError):
    """Two servers could disagree about the request."""


def parser() -> h11.Connection:
    return h11.Connection(h11.SERVER, max_incomplete_event_size=limits.HEAD_BYTES)


def head_of(request: h11.Request) -> Head:
    """Raises `Ambiguous`. Its authority may be empty."""
    present = dict(request.headers)
    if b"transfer-encoding" in present and (b"content-length" in present or request.http_version != b"1.1"):
        raise Ambiguous("it has Transfer-Encoding beside Content-Length, or in HTTP/1.0")
    if len(request.target) + sum(len(name) + len(value) for name, value in request.headers) > limits.HEAD_BYTES:
        raise Ambiguous(f"its head is longer than {limits.HEAD_BYTES >> 10}K")
    authority, target = present.get(b"host", b""), request.target
    if target.lower().startswith((b"http://", b"https://")):
        named, _, path = target.partition(b"//")[2].partition(b"/")
        if authority and authority.lower() != named.lower():
            raise Ambiguous("its target and its Host name different hosts")
        authority, target = named, b"/" + path
    headers = [(name, value) for name, value in request.headers.raw_items() if name.lower() not in _FOR_THIS_HOP]
    return Head(request.method, authority, target, headers)


def why_malformed(error: Exception) -> str:
    """Never h11's own words, which quote the request."""
    if isinstance(error, h11.RemoteProtocolError) and error.error_status_hint == 431:
        return f"its head is longer than {limits.HEAD_BYTES >> 10}K"
    return str(error) if isinstance(error, Ambiguous) else "it is not valid HTTP/1.1, or its framing is ambiguous"


def final_response(problem: Denied | OSError, *, closing: bool = True, with_body: bool = True) -> bytes:
    status, headers, body = own_response(problem)
    headers += [(b"connection", b"close")] * closing
    head = b"".join(b"%s: %s\r\n" % header for header in headers)
    return b"HTTP/1.1 %d %s\r\n%s\r\n%s" % (status, http.HTTPStatus(status).phrase.encode(), head, body * with_body)


def _tell(parser: h11.Connection, line: Line, data: bytes) -> None:
    """Give a parser what has just been read from a line."""
    if data:
        parser.receive_data(data)
    if line.has_ended:
        parser.receive_data(b"")


class Http1:
    def __init__(self, judge: Judge, to: Destination, client: Line, reach: Callable[[], Line]) -> None:
        """`reach` gives a line to the server: the same one for as long as that is open."""
        self._judge, self._to, self._client, self._reach = judge, to, client, reach
        self._requests = parser()
        #: Whether a failure now must end the connection, rather than be explained in a response.
        self._is_answering = False
        self._last_server: Line | None = None
        self._is_reused = False
        #: Bytes that the parser has been given since it last finished a request or a piece of a body.
        self._unparsed = 0
        #: What the parser has been given of this request, if that came in one piece.
        self._piece = b""
        self._habit: shortcuts.Habit | None = None

    def serve(self) -> None:
        try:
            deadline = time.monotonic() + limits.HANDSHAKE_SECONDS
            while (request := self._next_request(deadline)) and self._handle(request) and self._take_shortcuts():
                deadline = math.inf
        except (Denied, OSError) as problem:
            if self._is_answering:
                raise ConnectionAbortedError from None
            self._client.write(final_response(problem))
        self._client.linger()

    def _hear_client(self) -> None:
        self._parse(self._client.read())

    def _parse(self, data: bytes) -> None:
        if data:
            self._piece = data if self._requests.their_state is h11.IDLE and not self._unparsed else b""
            self._unparsed += len(data)
        _tell(self._requests, self._client, data)

    def _client_event(self) -> object:
        try:
            with self._judge.turns.to_parse(self._unparsed):
                return self._requests.next_event()
        except (h11.RemoteProtocolError, ValueError) as error:
            if self._client.has_ended:
                raise ConnectionAbortedError("the client left") from None
            raise self._judge.malformed(self._to, why_malformed(error)) from None

    def _next_request(self, deadline: float) -> h11.Request | None:
        if self._client.has_more or self._client.has_ended:
            self._hear_client()
        while (event := self._client_event()) is h11.NEED_DATA:
            is_begun = bool(self._requests.trailing_data[0])
            if is_begun:
                deadline = min(deadline, time.monotonic() + limits.HANDSHAKE_SECONDS)
            try:
                if lines.wait([self._client], [self._client], deadline):
                    self._hear_client()
            except TimeoutError:
                if not is_begun:
                    return None
                reason = f"a request's head must arrive within {limits.HANDSHAKE_SECONDS:g} s"
                raise self._judge.over_limit("network.connect", str(self._to), reason) from None
        return event if isinstance(event, h11.Request) else None

    def _handle(self, request: h11.Request) -> bool:
        """Returns whether another request may follow."""
        try:
            head = head_of(request)
        except Ambiguous as error:
            raise self._judge.malformed(self._to, why_malformed(error)) from None
        present = dict(request.headers)
        has_body = b"transfer-encoding" in present or int(present.get(b"content-length", 0)) > 0
        stays_open = request.http_version == b"1.1" and b"close" not in present.get(b"connection", b"").lower()
        upgrades = present.get(b"upgrade", b"").lower() == b"websocket" and request.method == b"GET" and not has_body
        head = head._replace(authority=head.authority or str(self._to).encode(), upgrades=upgrades)
        self._habit = shortcuts.habit_of(self._piece, request, head)
        try:
            passage = admit(self._judge, self._to, head)
        except Denied as denied:
            stays_open &= not has_body
            self._client.write(final_response(denied, closing=not stays_open, with_body=request.method != b"HEAD"))
            return stays_open and self._start_afresh(read_the_end=True)
        hop: Headers = []
        if upgrades:
            hop = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
        elif not stays_open or (has_body and request.method in _USUALLY_BODILESS):
            hop = [(b"Connection", b"close")]
        with contextlib.closing(passage):
            may_go_on = self._exchange(passage, hop)
        return may_go_on and self._start_afresh(read_the_end=False)

    def _take_shortcuts(self) -> bool:
        """Serve the requests that repeat the last one's headers. Returns whether another request may follow."""
        client = self._client
        while self._habit and not (self._unparsed or client.unsent or client.has_more or client.has_ended):
            data = lines.first_from(client)
            if (head := self._habit.repeated_in(data)) is None:
                self._parse(data)
                break
            try:
                passage = admit(self._judge, self._to, head)
            except Denied as denied:
                client.write(final_response(denied, closing=False))
                continue
            with contextlib.closing(passage):
                if passage.holds_body:  # It has none, but is not ready until that is said.
                    passage.release()
                if not self._short_exchange(passage, data):
                    return False
        return True

    def _short_exchange(self, passage: Passage, request: bytes) -> bool:
        server = self._server()
        try:
            server.write(shortcuts.written(passage.head))
            answer = b"" if server.unsent else lines.first_from(server, unless=self._client)
        except OSError:
            self._is_answering = self._is_reused
            raise
        if passage.leaves_answers_alone and shortcuts.is_whole_response(answer):
            self._client.write(answer)
            return True
        # Bring both parsers up to this point, and let them go on from there.
        self._parse(request)
        self._client_event()
        self._client_event()
        responses, _ = self._begin(passage.head, [])
        responses.send(h11.EndOfMessage())
        _tell(responses, server, answer)
        return self._converse(passage, server, responses, b"") and self._start_afresh(read_the_end=False)

    def _start_afresh(self, *, read_the_end: bool) -> bool:
        if read_the_end:
            self._client_event()
        rest = self._requests.trailing_data[0]
        self._requests, self._unparsed = parser(), len(rest)
        self._piece, self._is_answering = b"", False
        if rest:
            self._requests.receive_data(rest)
        while self._client.is_full:  # It sends requests and reads no answers.
            lines.wait([], [self._client])
        return True

    def _exchange(self, passage: Passage, hop: Headers) -> bool:
        held = self._whole_body(passage) if passage.holds_body else None
        server = self._server()
        responses, outgoing = self._begin(passage.head, hop)
        if held is not None:
            outgoing += responses.send(h11.Data(data=held)) + responses.send(h11.EndOfMessage())
        return self._converse(passage, server, responses, outgoing)

    def _server(self) -> Line:
        server = self._reach()
        self._is_reused, self._last_server, server.may_stop_reading = server is self._last_server, server, True
        return server

    @staticmethod
    def _begin(head: Head, hop: Headers) -> tuple[h11.Connection, bytes]:
        """The parser for a request's response, and the request's head as it is sent."""
        responses = h11.Connection(h11.CLIENT, max_incomplete_event_size=limits.HEAD_BYTES)
        headers = [(b"Host", head.authority), *head.headers, *hop]
        return responses, responses.send(h11.Request(method=head.method, target=head.target, headers=headers))

    def _converse(self, passage: Passage, server: Line, responses: h11.Connection, outgoing: bytes) -> bool:
        client = self._client
        try:
            while True:
                server.write(outgoing + self._body(passage, responses))
                outgoing = b""
                client.write(self._response(passage, responses))
                if responses.their_state is h11.SWITCHED_PROTOCOL:
                    self._switch(passage, server, responses.trailing_data[0])
                    return False
                if responses.their_state in (h11.DONE, h11.MUST_CLOSE, h11.CLOSED):
                    states = (responses.our_state, responses.their_state, self._requests.our_state)
                    return all(state is h11.DONE for state in states)
                self._turn(server, responses)
        except (h11.ProtocolError, ValueError, OSError) as error:
            # A server may close a kept connection just as a request sets out. Clients retry that, but not a 502.
            self._is_answering |= (
                self._is_reused and not responses.trailing_data[0] and not responses.their_http_version
            )
            if isinstance(error, OSError):
                raise
            raise ConnectionError("its answer was cut short, or is not valid HTTP/1.1") from None

    def _whole_body(self, passage: Passage) -> bytes:
        if self._requests.they_are_waiting_for_100_continue:
            self._client.write(self._requests.send(h11.InformationalResponse(status_code=100, headers=[])))
        while True:
            if data := self._arrived():
                passage.hold(data)
            if self._requests.their_state is not h11.SEND_BODY:
                return passage.release()
            if lines.wait([self._client], [self._client]):
                self._hear_client()

    def _arrived(self) -> bytes:
        """What has come of the body since the last call, in one piece however it was chunked."""
        pieces = []
        with self._judge.turns.to_parse(self._unparsed):
            while isinstance(event := self._client_event(), h11.Data):
                pieces.append(event.data)
        self._unparsed = 0
        return b"".join(pieces)

    def _body(self, passage: Passage, responses: h11.Connection) -> bytes:
        if self._requests.their_state is not h11.SEND_BODY:
            return b""
        outgoing = b""
        if data := self._arrived():
            passage.upload(data)
            outgoing = responses.send(h11.Data(data=data))
        if self._requests.their_state is not h11.SEND_BODY:
            outgoing += responses.send(h11.EndOfMessage())  # Without trailers, which nobody has judged.
        return outgoing

    def _response(self, passage: Passage, responses: h11.Connection) -> bytes:
        pieces = []
        while responses.their_state in (h11.SEND_RESPONSE, h11.SEND_BODY):
            event = responses.next_event()
            if isinstance(event, h11.InformationalResponse | h11.Response):
                if event.status_code < 200 and self._requests.their_http_version != b"1.1":
                    continue
                pieces.append(self._response_head(passage, event))
            elif isinstance(event, h11.Data):
                pieces.append(self._response_data(passage.download(event.data)))
            elif isinstance(event, h11.EndOfMessage):
                trailers = event.headers.raw_items() if self._requests.their_http_version == b"1.1" else []
                pieces.append(self._response_data(passage.finish()))
                pieces.append(self._requests.send(h11.EndOfMessage(headers=passage.fields(trailers))))
            else:
                break
        return b"".join(pieces)

    def _response_head(self, passage: Passage, event: h11.InformationalResponse | h11.Response) -> bytes:
        status = event.status_code
        headers = passage.respond(status, event.headers.raw_items())
        self._is_answering |= status >= 200 or status == 101
        # Its version is always written as 1.1, so a 1.0 server's closing must be spelt out.
        headers += [(b"Connection", b"close")] * (event.http_version != b"1.1" and status >= 200)
        return self._requests.send(type(event)(status_code=status, reason=passage.text(event.reason), headers=headers))

    def _response_data(self, data: bytes) -> bytes:
        return self._requests.send(h11.Data(data=data)) if data else b""  # An empty chunk would end the body.

    def _turn(self, server: Line, responses: h11.Connection) -> None:
        client = self._client
        is_uploading = self._requests.their_state is h11.SEND_BODY
        has_room = not server.is_full if is_uploading else len(self._requests.trailing_data[0]) < limits.HEAD_BYTES
        readers = [client] * (has_room and not client.has_ended) + [server] * (not client.is_full)
        if client.has_ended and not is_uploading and not self._requests.trailing_data[0]:
            server.end()  # It is for the server to say whether a client that has finished still wants its answer.
        ready = lines.wait(readers, [client, server])
        if client in ready:
            self._hear_client()
        if server in ready:
            _tell(responses, server, server.read())

    def _switch(self, passage: Passage, server: Line, early: bytes) -> None:
        def outward(data: bytes) -> bytes:
            passage.upload(data)
            return data

        server.may_stop_reading = False
        server.write(outward(self._requests.trailing_data[0]))
        self._client.write(passage.download(early))
        lines.pump(self._client, server, outward, passage.download)
