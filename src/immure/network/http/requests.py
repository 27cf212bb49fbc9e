"""Ask the gate about one HTTP request, whether it came in HTTP/1.1 or HTTP/2."""

import re
from collections.abc import Callable, Iterator

import msgspec

from immure.errors import Denied
from immure.gate import Denial, Verdict, flow, strictest
from immure.network import budgets
from immure.network.decisions import Destination, narrowed
from immure.network.exchange import Head, Headers, HttpExchange, OwnAnswer, without
from immure.network.http import matching, targets
from immure.network.secrets import injection, token_endpoint
from immure.network.terms import Term
from immure.policy.requests import Action, unescape
from immure.text import clipped, escape_controls

#: With any other method, a request may change something.
SAFE_METHODS = {b"GET", b"HEAD", b"OPTIONS"}

_TOKEN = re.compile(rb"[!#$%&'*+.^_`|~0-9A-Za-z-]{1,32}")
_ANY_PATH = re.compile(rb"/[!-\xff]*|\*")


def admit(destination: Destination, head: Head) -> HttpExchange:
    """Decide a request, or raise `Denied`. If a person must answer, the exchange's `release` waits for that."""
    destination.gate.handshakes.note_request(str(destination))
    destination.require_name(head.authority.decode("latin-1"), "Host")
    if not _TOKEN.fullmatch(head.method) or head.method.upper() == b"CONNECT":
        raise destination.malformed("CONNECT, and a method that is not a word, are not passed on")
    if not destination.terms.is_opened:  # The gate has decided the whole connection.
        if not _ANY_PATH.fullmatch(head.target):
            raise destination.malformed("a request's target is not a path")
        destination.upload(head.size)
        return HttpExchange(destination, head)
    decision = _RequestDecision(destination, head)
    if decision.readers:
        return decision.hold_body()
    charge = decision.charge if destination.terms.budgeted else None
    if destination.gate.allows_at_once(decision.request, decision.verdict, charge):
        return decision.start_exchange()
    from immure.network.http.approval import RequestApproval

    return RequestApproval(destination, decision.head, decision.await_approval)


class _RequestDecision:
    """What the gate needs to decide one request: its verdict, its cost and its facts for Cedar rules."""

    def __init__(self, destination: Destination, head: Head) -> None:
        self._destination = destination
        self._readings: set[targets.Segments] = set()
        self._other_methods: set[bytes] = set()
        self._problem: str | None = None
        self._body_size = 0
        #: The kinds of body that the rules must read, and the actions that were found.
        self.readers: set[str] = set()
        self._actions: list[Action] = []
        try:
            if destination.terms.has_rules:
                target, self._readings = targets.normalise(head.target)
                head = head if target is head.target else head._replace(target=target)
                self._other_methods = matching.overrides(head)
                self._problem = matching.ambiguity(head, self._other_methods)
            elif not _ANY_PATH.fullmatch(head.target):
                raise ValueError("it is not a path")
        except ValueError as error:
            self._problem = f"the path is refused: {error}"
        if destination.terms.has_rules and not self._problem:
            self.readers = {reader for term in destination.terms.each for reader in self._readers_for(term, head)}
        if self.readers:  # A reader may learn from the response, which must then not be compressed.
            head = head._replace(headers=without(head.headers, b"accept-encoding"))
        self.head = head
        path = injection.concealed(destination, re.split(rb"[?#]", head.target)[0]).decode("ascii", "backslashreplace")
        self._resource = clipped(f"{head.method.decode()} {destination}{path}", 500)
        self._credentials = injection.credentials_in(destination, head) if destination.terms.knows_a_secret else None
        self.request = destination.gate.request("network.request", self._resource, str(destination), self._facts)

    def _readers_for(self, term: Term, head: Head) -> set[str]:
        return matching.readers_for(term, head, self._other_methods, self._readings)

    def hold_body(self) -> HttpExchange:
        """Return an exchange that decides the request once its body has been read."""
        from immure.network.http.judging import JudgedRequest

        return JudgedRequest(self._destination, self.head, self.readers, self._await_judgement)

    def _await_judgement(
        self, read: Callable[[], list[Action]], body: bytes, gone: Callable[[], object]
    ) -> HttpExchange:
        try:
            self._actions = read()
        except ValueError as error:
            self._problem = f"its body cannot be judged: {clipped(str(error), 300)}"
        shown = [clipped(str(action), 200) for action in self._actions[:20]]
        self.request = msgspec.structs.replace(self.request, details={**self.request.details, "actions": shown})
        return self.await_approval(body, gone)

    def verdict(self) -> Verdict:
        if self._problem:
            return Denial(self._resource, "network.malformed", self._problem)
        if not self._destination.still_holds():
            return narrowed(self._resource)
        rulings = self._rulings()
        verdict = strictest(next(rulings), rulings)
        return token_endpoint.explained(self._destination, verdict) if isinstance(verdict, Denial) else verdict

    def _rulings(self) -> Iterator[Verdict]:
        destination, labels = self._destination, self._destination.gate.labels
        for term in reversed(destination.terms.each):
            readers = self._readers_for(term, self.head) if self._actions else ()
            actions = [action for action in self._actions if action.reader in readers]
            yield matching.verdict_for(term, self.head, self._other_methods, self._readings, self._resource, actions)
        credentials = self._credentials
        if credentials and (denial := injection.objection(destination, self.head, credentials, self._resource)):
            yield denial
        yield from destination.terms.leaks(labels)
        if labels and credentials and credentials.uses and self._may_change_something():
            for term in destination.terms.each:
                if ask := flow.hijack(labels, term.grant.accepts, term.entry):
                    yield ask

    def _may_change_something(self) -> bool:
        return self.head.upgrades or not {self.head.method, *matching.overrides(self.head)} <= SAFE_METHODS

    def charge(self, commit: bool) -> Denial | None:
        head = self.head
        declared = [int(value) for value in head.values(b"content-length") if value.isdigit() and len(value) < 20]
        to_follow = max([self._body_size, *declared])
        terms = self._destination.terms
        return budgets.charge(terms.budgeted, self._resource, commit, requests=1, upload=head.size, to_follow=to_follow)

    def _paths(self) -> set[bytes]:
        return {b"/" + b"/".join(reading) for reading in self._readings} or {self.head.target.partition(b"?")[0]}

    def _facts(self) -> Iterator[dict[str, object]]:
        query = self.head.target.partition(b"?")[2]
        for path in self._paths():
            for method in {self.head.method.upper(), *self._other_methods}:
                for spelling in {query, unescape(query.replace(b"+", b" "))}:
                    parts = {"method": method, "path": path, "query": spelling}
                    request = {name: part.decode(errors="replace") for name, part in parts.items()}
                    yield {"host": self._destination.host, "port": self._destination.port, "request": request}

    def start_exchange(self) -> HttpExchange:
        """Start the exchange, once the request is allowed."""
        self._destination.apply_labels()
        if self._credentials:
            if login := token_endpoint.login_at(self._destination, self._paths()):
                return token_endpoint.TokenRequest(self._destination, self.head, login, self._resource)
            return injection.SecretInjection(self._destination, self.head, self._credentials)
        return HttpExchange(self._destination, self.head)

    def await_approval(self, body: bytes, gone: Callable[[], object]) -> HttpExchange:
        from immure.gate.approvals.questions import content

        def shown(data: bytes) -> str:
            return injection.concealed(self._destination, data).decode(errors="surrogateescape")

        self._body_size = len(body)
        method = self.head.method.decode()
        path, _, query = self.head.target.partition(b"?")
        headers = [shown(b"%s: %s" % header) for header in self.head.headers]
        if self.head.upgrades:
            headers.append("Upgrade: websocket")
        facts = content("body", body, lambda data: injection.concealed(self._destination, data))
        arguments = {"method": method, "path": shown(path), "query": shown(query), "headers": headers}
        details = {**self.request.details, **{name: value for name, value in facts.items() if name != "body"}}
        request = msgspec.structs.replace(self.request, arguments=arguments | facts, details=details)
        self._destination.gate.require(request, self.verdict, self.charge, gone)
        return self.start_exchange()


def own_response(problem: Denied | OSError) -> tuple[int, Headers, bytes]:
    """Return immure's own response: a denial with its rule, or why the destination could not be reached."""
    if isinstance(problem, OwnAnswer):
        length = str(len(problem.body)).encode()
        return 200, [(b"content-type", b"application/json"), (b"content-length", length)], problem.body
    headers = [(b"content-type", b"text/plain; charset=utf-8"), (b"x-content-type-options", b"nosniff")]
    if isinstance(problem, Denied):
        status, lines = 403, [f"immure denied {problem.resource}: {problem.reason}", f"rule: {problem.rule}"]
        lines += [f"fix: {problem.fix}"] if problem.fix else []
        headers.append((b"x-immure-rule", problem.rule.encode()))
    else:
        status, lines = 502, [f"immure could not reach the destination: {problem.strerror or problem}"]
    body = "".join(f"{escape_controls(line)}\n" for line in lines).encode()
    return status, [*headers, (b"content-length", str(len(body)).encode())], body
