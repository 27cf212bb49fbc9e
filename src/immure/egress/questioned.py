"""A request that waits for a person. Its body is held, so that what is approved is what is sent."""

import threading
from collections.abc import Callable

from immure.egress.held import HeldBody
from immure.egress.judge import Destination, Judge
from immure.egress.passage import Head, Headers, Passage

#: Given the whole body and a test of whether the client has gone, it waits for the answer. Raises `Denied`.
Settle = Callable[[bytes, Callable[[], object]], Passage]


class Questioned(Passage):
    leaves_answers_alone = False
    may_wait = True

    def __init__(self, judge: Judge, to: Destination, head: Head, settle: Settle) -> None:
        super().__init__(judge, to, head)
        self.holds_body = True
        self._settle = settle
        self._body = HeldBody(judge, to, "approved")
        self._allowed = Passage(judge, to, head)
        self._lock = threading.Lock()
        self._is_closed = False

    def hold(self, data: bytes) -> None:
        self._body.add(data)

    def release(self) -> bytes:
        body = bytes(self._body.data)
        allowed = self._settle(body, lambda: self._is_closed or self._to.is_abandoned())
        with self._lock:
            self._allowed = allowed
            if self._is_closed:
                allowed.close()
                raise ConnectionAbortedError("the client left")
            if allowed.holds_body:
                self._body.drop()
                allowed.hold(body)
                body = allowed.release()
            else:
                allowed.upload(body)
        self.head = allowed.head
        return body

    def respond(self, status: int, headers: Headers) -> Headers:
        return self._allowed.respond(status, headers)

    def fields(self, headers: Headers) -> Headers:
        return self._allowed.fields(headers)

    def text(self, data: bytes) -> bytes:
        return self._allowed.text(data)

    def download(self, data: bytes) -> bytes:
        return self._allowed.download(data)

    def finish(self) -> bytes:
        return self._allowed.finish()

    def close(self) -> None:
        """From any thread. It withdraws the question."""
        self._is_closed = True
        with self._lock:
            self._allowed.close()
            self._body.drop()
