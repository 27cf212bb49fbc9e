"""Hold a request's body, read its actions for the gate, and show the response to a reader that learns from it."""

import weakref
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from immure.network.bodies import git_push, packs
from immure.network.decisions import Destination, NetworkGate
from immure.network.exchange import Head, HttpExchange
from immure.network.http.approval import RequestApproval
from immure.policy.requests import Action

if TYPE_CHECKING:
    from immure.network.bodies.github import KnownIds

#: Decides a request, given a function that reads its actions, its body, and a test of whether its client has gone.
Decide = Callable[[Callable[[], list[Action]], bytes, Callable[[], object]], HttpExchange]

#: The most bytes of a response from which ids are learnt.
_MAX_LEARNT = 8 << 20
_JSON_TYPES = (b"application/json", b"application/json;charset=utf-8")

#: For each sandbox, what each destination has shown it.
_known_ids: "weakref.WeakKeyDictionary[NetworkGate, dict[str, KnownIds]]" = weakref.WeakKeyDictionary()


class JudgedRequest(RequestApproval):
    """An exchange whose request is decided once its body is whole, or once a long push has begun."""

    purpose = "judged"

    def __init__(self, destination: Destination, head: Head, readers: Collection[str], decide: Decide) -> None:
        super().__init__(destination, head, self._judge)
        self._readers, self._decide = readers, decide
        self._learn: Callable[[bytearray], bool] | None = None
        self._response = bytearray()

    def hold(self, data: bytes) -> None:
        super().hold(data)
        self.has_enough = set(self._readers) == {"git"} and len(self._body.data) >= git_push.START

    def _judge(self, body: bytes, gone: Callable[[], object]) -> HttpExchange:
        # A question and the record must not give the size and digest of a part as those of the body.
        return self._decide(lambda: self._actions(body), b"" if self.has_enough else body, gone)

    def _actions(self, body: bytes) -> list[Action]:
        """Return what the body would do, as each of the readers sees it. Raises ValueError if one cannot tell."""
        head, readers = self.head, self._readers
        # Frameworks merge a query's parameters into a body's, and decode what is compressed.
        if b"?" in head.target or head.values(b"content-encoding") or head.upgrades:
            raise ValueError("it comes with a query, an encoding or an upgrade")
        found = []
        if "git" in readers:
            found += git_push.read(packs.Reader(body)).actions
        if "github" in readers:
            from immure.network.bodies import github

            stated = [each.lower().replace(b" ", b"") for each in head.values(b"content-type")]
            if len(stated) != 1 or stated[0] not in _JSON_TYPES:
                raise ValueError("its Content-Type is not application/json")
            known = _known_ids.setdefault(self._destination.gate, {})
            request = github.GithubRequest(body, known.setdefault(str(self._destination), github.KnownIds()))
            found += request.actions
            self._learn = request.learn
        return found

    def download(self, data: bytes) -> bytes:
        return self._observed(super().download(data))

    def finish(self) -> bytes:
        return self._observed(super().finish())

    def _observed(self, data: bytes) -> bytes:
        """Learn from a response before its last byte is passed on, since the client may use an id at once."""
        if self._learn:
            self._response += data
            if len(self._response) > _MAX_LEARNT or (data.rstrip().endswith(b"}") and self._learn(self._response)):
                self._learn, self._response = None, bytearray()
        return data
