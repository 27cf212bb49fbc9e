"""Pass an HTTP/1.1 response through its exchange's filters, and frame it anew for the client. There is no I/O here."""

import http

from immure.network.exchange import Headers, HttpExchange, without
from immure.network.http import messages
from immure.network.http.messages import BodyWriter, Delimiter, Framing, Malformed, Request, Response


class ResponseRelay:
    """Turns the bytes of a server's response to one request into the bytes for the client."""

    def __init__(self, request: Request, exchange: HttpExchange, *, is_opened: bool, stays_open: bool) -> None:
        self._request, self._exchange, self._is_opened = request, exchange, is_opened
        self.reader = messages.Reader()
        #: Whether the connections can carry another request.
        self.stays_open = stays_open
        #: Whether the server has sent anything; and whether the client has been given a final response's head.
        self.has_begun = self.is_answering = False
        self.is_complete = self.has_switched = False
        #: Whether the client gets a body that ends when the connection closes, as the server sent it. Where immure may
        #: cut a response short, it uses chunks instead: lenient clients detect truncation only by a missing last chunk.
        self.ends_by_closing = False
        #: The final response, once its head has come.
        self._response: Response | None = None
        self._is_head_held = False
        self._writer = BodyWriter(0)

    def relay(self, data: bytes, *, has_ended: bool) -> bytes:
        """Take what the server has sent, and return what the client is to get now."""
        self.reader.feed(data)
        self.has_begun |= bool(data)
        outgoing = b""
        while not (self._response or self.has_switched) and (response := self.reader.response()):
            outgoing += self._begin(response) if response.status >= 200 else self._interim(response)
        if not self._response:
            return outgoing
        if piece := self.reader.body(has_ended=has_ended):
            outgoing += self._writer.piece(self._exchange.download(piece))
        return outgoing if self.reader.is_in_body else outgoing + self._end(self._response)

    def _interim(self, response: Response) -> bytes:
        if response.status == http.HTTPStatus.SWITCHING_PROTOCOLS:
            if not self._exchange.head.upgrades:
                raise Malformed("it switches protocols unasked")
            self.has_switched = self.is_answering = True
        elif self._request.version != "1.1":
            return b""
        return self._write_head(response, self._exchange.respond(response.status, response.headers))

    def _begin(self, response: Response) -> bytes:
        self._response = response
        framing = self._framing(response, response.fields)
        self.reader.begin_body(framing)
        self.ends_by_closing = framing is Delimiter.CLOSE and not self._is_opened
        self.stays_open &= messages.keeps_alive(response) and framing is not Delimiter.CLOSE
        headers = self._exchange.respond(response.status, response.headers)
        self._is_head_held = self._exchange.holds_response
        return b"" if self._is_head_held else self._final_head(response, headers)

    def _framing(self, response: Response, fields: dict[bytes, bytes]) -> Framing:
        if self._request.method == b"HEAD" or response.status in (204, 304):
            return 0
        return messages.framing_of(fields, Delimiter.CLOSE)

    def _final_head(self, response: Response, headers: Headers) -> bytes:
        """Write the head with a framing that the client can read, and say if the connection will close."""
        framing = self._framing(response, messages.fields_of(headers))
        if isinstance(framing, Delimiter):
            headers = without(headers, b"content-length", b"transfer-encoding")
            if self._request.version == "1.1" and not self.ends_by_closing:
                framing = Delimiter.LAST_CHUNK
                headers.append((b"Transfer-Encoding", b"chunked"))
            else:
                framing = Delimiter.CLOSE
        if not self.stays_open:
            headers = [*without(headers, b"connection"), (b"Connection", b"close")]
        self._writer = BodyWriter(framing)
        head = self._write_head(response, headers)
        self.is_answering = True
        return head

    def _write_head(self, response: Response, headers: Headers) -> bytes:
        status_line = b"HTTP/1.1 %d %s" % (response.status, self._exchange.text(response.reason))
        return messages.write_head(status_line, headers)

    def _end(self, response: Response) -> bytes:
        rest = self._exchange.finish()
        head = self._final_head(response, self._exchange.final_headers()) if self._is_head_held else b""
        self.is_complete = True
        return head + self._writer.piece(rest) + self._writer.end(self._exchange.fields(self.reader.trailers))
