"""Wait for the answers about an HTTP/2 connection's requests, while its other streams go on."""

import contextlib
import socket
import threading
from collections.abc import Iterator

from immure.egress.lines import Line
from immure.egress.passage import Passage
from immure.errors import Denied

#: The request's body, or why it may not be sent.
Outcome = bytes | Denied | OSError


class Settling:
    def __init__(self) -> None:
        ours, self._theirs = socket.socketpair()
        self._theirs.setblocking(False)
        #: Readable when there is an outcome.
        self.line = Line(ours)
        self._outcomes: list[tuple[int, Outcome]] = []

    def begin(self, stream: int, passage: Passage) -> None:
        try:
            threading.Thread(target=self._settle, args=(stream, passage), name="immure-net", daemon=True).start()
        except RuntimeError as error:
            raise OSError(str(error)) from None

    def _settle(self, stream: int, passage: Passage) -> None:
        outcome: Outcome = ConnectionError("the request could not be judged")
        try:
            outcome = passage.release()
        except (Denied, OSError) as problem:
            outcome = problem
        finally:
            self._outcomes.append((stream, outcome))
            with contextlib.suppress(OSError):
                self._theirs.send(b"!", socket.MSG_NOSIGNAL)

    def outcomes(self) -> Iterator[tuple[int, Outcome]]:
        self.line.read()
        while self._outcomes:
            yield self._outcomes.pop(0)

    def close(self) -> None:
        self.line.socket.close()
        self._theirs.close()
