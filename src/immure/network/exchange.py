"""The hooks through which one HTTP request and its response pass, in both HTTP/1.1 and HTTP/2.

The base class charges budgets and changes almost nothing. Subclasses insert secrets or wait for a person's approval.
"""

from typing import NamedTuple

from immure.network.decisions import Destination

Headers = list[tuple[bytes, bytes]]


def without(headers: Headers, *names: bytes) -> Headers:
    """Return the headers that have none of these names, which are in lower case."""
    return [header for header in headers if header[0].lower() not in names]


class Head(NamedTuple):
    """A request's line and headers."""

    method: bytes
    authority: bytes
    target: bytes
    #: Without Host and HTTP/2's pseudo-headers. Names are as the client wrote them.
    headers: Headers
    #: Whether the request asks to upgrade to WebSocket or, if its grant has no request rules, to another protocol.
    upgrades: bool = False

    @property
    def size(self) -> int:
        """The bytes to charge to an upload budget. Data can leave in a query or a header just as it can in a body."""
        return len(self.method) + len(self.target) + sum(len(name) + len(value) for name, value in self.headers)

    def values(self, *names: bytes) -> list[bytes]:
        # CGI, and interfaces modelled on it, treat `_` and `-` in a header's name alike.
        return [value for name, value in self.headers if name.lower().replace(b"_", b"-") in names]


class OwnAnswer(OSError):
    """Raised in place of sending a request that immure answers itself, with this JSON and status 200."""

    def __init__(self, body: bytes) -> None:
        super().__init__("immure answered the request itself")
        self.body = body


class HttpExchange:
    """An allowed request on its way out, and its response on the way back. Its owner must `close` it."""

    #: Whether `release` may wait for a person.
    may_wait = False

    def __init__(self, destination: Destination, head: Head) -> None:
        self._destination = destination
        #: The head to send to the server.
        self.head = head
        #: If set, give the whole body to `hold` and call `release`, before sending anything.
        self.holds_body = False
        #: If `hold` sets this, call `release` without waiting for the rest of the body, which then goes to `upload`.
        self.has_enough = False

    def upload(self, data: bytes) -> None:
        """Charge a piece of the request's body to the budgets, before it is sent. Raises `Denied`."""
        self._destination.upload(len(data))

    def trailers(self, fields: Headers) -> Headers:
        """Return the request trailers to send. If the gate decides each request, drop them: it has not seen them."""
        kept = [] if self._destination.terms.is_opened else without(fields, b"host")
        self._destination.upload(sum(len(name) + len(value) for name, value in kept))
        return kept

    def hold(self, data: bytes) -> None:
        raise RuntimeError("this request's body is not held")

    def release(self) -> bytes:
        """Return the body that was held. After this, `head` is ready to send."""
        raise RuntimeError("this request's body is not held")

    def respond(self, status: int, headers: Headers) -> Headers:
        """Return a response's headers as the workload gets them. Raises ConnectionError to refuse it."""
        return self.fields(headers)

    @property
    def holds_response(self) -> bool:
        """Whether the response's head must wait for `finish`, and then be taken from `final_headers`."""
        return False

    def final_headers(self) -> Headers:
        raise RuntimeError("this response's head is not held")

    def fields(self, headers: Headers) -> Headers:
        """Filter response headers or trailers. Alt-Svc would send the client to QUIC or to another port."""
        return without(headers, b"alt-svc")

    def text(self, data: bytes) -> bytes:
        return data

    def download(self, data: bytes) -> bytes:
        """Filter a piece of the response's body or WebSocket frames. Raises ConnectionError to refuse it."""
        return data

    def finish(self) -> bytes:
        """Return what is left to pass on at the end of the response."""
        return b""

    def close(self) -> None:
        pass
