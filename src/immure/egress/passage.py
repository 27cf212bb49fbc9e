"""One opened request and its response, whichever version of HTTP carries them."""

from typing import NamedTuple

from immure.egress.judge import Destination, Judge

Headers = list[tuple[bytes, bytes]]


class Head(NamedTuple):
    method: bytes
    authority: bytes
    target: bytes
    #: Without Host and HTTP/2's pseudo-headers. Names are as the client wrote them.
    headers: Headers
    #: Whether it asks to become a WebSocket.
    upgrades: bool = False

    def values(self, *names: bytes) -> list[bytes]:
        # CGI and its heirs read `_` as `-`.
        return [value for name, value in self.headers if name.lower().replace(b"_", b"-") in names]


class Passage:
    """An allowed request on its way out, and its response on the way back. Its owner must `close` it."""

    #: Whether a response that has no Alt-Svc can be passed on as it is.
    leaves_answers_alone = True
    #: Whether `release` may wait for a person.
    may_wait = False

    def __init__(self, judge: Judge, to: Destination, head: Head) -> None:
        self._judge, self._to = judge, to
        #: What to send.
        self.head = head
        #: If set, give the whole body to `hold` and call `release`, before sending anything.
        self.holds_body = False

    def upload(self, data: bytes) -> None:
        """Call before sending each piece of the body. Raises `Denied`."""
        self._judge.upload(self._to, len(data))

    def hold(self, data: bytes) -> None:
        raise RuntimeError("this request's body is not held")

    def release(self) -> bytes:
        """The body that was held. `head` is now ready."""
        raise RuntimeError("this request's body is not held")

    def respond(self, status: int, headers: Headers) -> Headers:
        """A response's headers, as the workload gets them. This and `download` raise ConnectionError to refuse."""
        return self.fields(headers)

    def fields(self, headers: Headers) -> Headers:
        """Alt-Svc is left out: it would send the client to try QUIC, or to a port that is not granted."""
        return [header for header in headers if header[0].lower() != b"alt-svc"]

    def text(self, data: bytes) -> bytes:
        return data

    def download(self, data: bytes) -> bytes:
        """A piece of the response's body, or of a WebSocket's frames, as the workload gets it."""
        return data

    def finish(self) -> bytes:
        """What is left to pass on at the end of the response."""
        return b""

    def close(self) -> None:
        pass
