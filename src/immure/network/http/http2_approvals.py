"""Wait for a person to approve HTTP/2 requests, without blocking the connection's other streams."""

import contextlib
import socket
import threading
from collections.abc import Iterator

from immure.errors import Denied
from immure.network.exchange import HttpExchange
from immure.network.tls.streams import Stream

#: The request's body, or why it may not be sent.
Outcome = bytes | Denied | OSError


class PendingDecisions:
    """The requests of one connection that wait for a person, each in a thread of its own."""

    def __init__(self) -> None:
        ours, self._notifier = socket.socketpair()
        self._notifier.setblocking(False)
        #: Readable when there is an outcome.
        self.wakeup = Stream(ours)
        self._outcomes: list[tuple[int, Outcome]] = []

    def begin(self, stream_id: int, exchange: HttpExchange) -> None:
        thread = threading.Thread(target=self._decide, args=(stream_id, exchange), name="immure-net", daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            raise OSError(str(error)) from None

    def _decide(self, stream_id: int, exchange: HttpExchange) -> None:
        outcome: Outcome = ConnectionError("the request could not be judged")
        try:
            outcome = exchange.release()
        except (Denied, OSError) as problem:
            outcome = problem
        finally:
            self._outcomes.append((stream_id, outcome))
            with contextlib.suppress(OSError):
                self._notifier.send(b"!", socket.MSG_NOSIGNAL)

    def outcomes(self) -> Iterator[tuple[int, Outcome]]:
        self.wakeup.read()
        while self._outcomes:
            yield self._outcomes.pop(0)

    def close(self) -> None:
        self.wakeup.socket.close()
        self._notifier.close()
