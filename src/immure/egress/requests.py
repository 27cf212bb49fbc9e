"""Judge one opened request, whichever version of HTTP carries it."""

import re
from collections.abc import Callable, Iterator

import msgspec

from immure.egress import budgets, lending, matching, targets
from immure.egress.judge import Destination, Judge, narrowed
from immure.egress.passage import Head, Headers, Passage
from immure.errors import Denied
from immure.gate import Denial, Verdict, flow, strictest
from immure.policy.requests import unescape
from immure.text import clipped, harmless

#: With any other method, a request may change something.
SAFE_METHODS = {b"GET", b"HEAD", b"OPTIONS"}

_TOKEN = re.compile(rb"[!#$%&'*+.^_`|~0-9A-Za-z-]{1,32}")


def admit(judge: Judge, to: Destination, head: Head) -> Passage:
    """Raises `Denied`. It never waits for a person: the passage's `release` does."""
    judge.name_agrees(to, head.authority.decode("latin-1"), "Host")
    if not _TOKEN.fullmatch(head.method) or head.method.upper() == b"CONNECT":
        raise judge.malformed(to, "CONNECT, and a method that is not a word, are not passed on")
    case = _Case(judge, to, head)
    if judge.allows_at_once(case.request, case.verdict, case.charge if to.terms.budgeted else None):
        return case.passage()
    from immure.egress.questioned import Questioned

    return Questioned(judge, to, case.head, case.settle)


class _Case:
    def __init__(self, judge: Judge, to: Destination, head: Head) -> None:
        self._judge, self._to = judge, to
        self._readings: set[targets.Segments] = set()
        self._others: set[bytes] = set()
        self._problem: str | None = None
        self._body_size = 0
        try:
            if to.terms.has_rules:
                target, self._readings = targets.settle(head.target)
                head = head if target is head.target else head._replace(target=target)
                self._others = matching.overrides(head)
                self._problem = matching.ambiguity(head, self._others)
            elif not re.fullmatch(rb"/[!-\xff]*|\*", head.target):
                raise ValueError("it is not a path")
        except ValueError as error:
            self._problem = f"the path is refused: {error}"
        self.head = head
        path = lending.concealed(judge, re.split(rb"[?#]", head.target)[0]).decode("ascii", "backslashreplace")
        self._resource = clipped(f"{head.method.decode()} {to}{path}", 500)
        self._borne = lending.borne_by(judge, to, head) if to.terms.knows_a_secret else None
        self.request = judge.request("network.request", self._resource, str(to), self._facts)

    def verdict(self) -> Verdict:
        if self._problem:
            return Denial(self._resource, "network.malformed", self._problem)
        if not self._to.stands():
            return narrowed(self._resource)
        rulings = self._rulings()
        return strictest(next(rulings), rulings)

    def _rulings(self) -> Iterator[Verdict]:
        to, labels = self._to, self._judge.labels
        for term in reversed(to.terms.each):
            yield matching.ruling(term, self.head, self._others, self._readings, self._resource)
        if self._borne and (denial := lending.objection(self._judge, to, self.head, self._borne, self._resource)):
            yield denial
        yield from to.terms.leaks(labels)
        if labels and self._borne and self._borne.uses and self._may_change_something():
            yield from filter(None, (flow.hijack(labels, term.grant.accepts, term.entry) for term in to.terms.each))

    def _may_change_something(self) -> bool:
        return self.head.upgrades or not {self.head.method, *matching.overrides(self.head)} <= SAFE_METHODS

    def charge(self, takes: bool) -> Denial | None:
        head = self.head
        # The head counts too: data leaves just as well in a query or a header.
        size = len(head.method) + len(head.target) + sum(len(name) + len(value) for name, value in head.headers)
        declared = [int(value) for value in head.values(b"content-length") if value.isdigit() and len(value) < 20]
        to_follow = max([self._body_size, *declared])
        return budgets.charge(self._to.terms, self._resource, takes, requests=1, upload=size, to_follow=to_follow)

    def _facts(self) -> Iterator[dict[str, object]]:
        written, _, query = self.head.target.partition(b"?")
        for path in {b"/" + b"/".join(reading) for reading in self._readings} or {written}:
            for method in {self.head.method.upper(), *self._others}:
                for spelling in {query, unescape(query.replace(b"+", b" "))}:
                    parts = {"method": method, "path": path, "query": spelling}
                    request = {name: part.decode(errors="replace") for name, part in parts.items()}
                    yield {"host": self._to.host, "port": self._to.port, "request": request}

    def passage(self) -> Passage:
        """Once it is allowed."""
        self._judge.take_labels(self._to)
        if self._borne:
            return lending.Lending(self._judge, self._to, self.head, self._borne)
        return Passage(self._judge, self._to, self.head)

    def settle(self, body: bytes, gone: Callable[[], object]) -> Passage:
        from immure.gate.questions import content

        def shown(data: bytes) -> str:
            return lending.concealed(self._judge, data).decode(errors="surrogateescape")

        self._body_size = len(body)
        path, _, query = self.head.target.partition(b"?")
        headers = [shown(b"%s: %s" % header) for header in self.head.headers]
        arguments = {"method": self.head.method.decode(), "path": shown(path), "query": shown(query)}
        everything = {**arguments, "headers": headers + ["Upgrade: websocket"] * self.head.upgrades}
        facts = content("body", body, lambda data: lending.concealed(self._judge, data))
        details = {**self.request.details, **{name: value for name, value in facts.items() if name != "body"}}
        request = msgspec.structs.replace(self.request, arguments=everything | facts, details=details)
        self._judge.require(request, self.verdict, self.charge, gone)
        return self.passage()


def own_response(problem: Denied | OSError) -> tuple[int, Headers, bytes]:
    """What immure itself answers: a denial that names its rule, or why the destination could not be reached."""
    headers = [(b"content-type", b"text/plain; charset=utf-8"), (b"x-content-type-options", b"nosniff")]
    if isinstance(problem, Denied):
        status, lines = 403, [f"immure denied {problem.resource}: {problem.reason}", f"rule: {problem.rule}"]
        lines += [f"fix: {problem.fix}"] if problem.fix else []
        headers.append((b"x-immure-rule", problem.rule.encode()))
    else:
        status, lines = 502, [f"immure could not reach the destination: {problem.strerror or problem}"]
    body = "".join(f"{harmless(line)}\n" for line in lines).encode()
    return status, [*headers, (b"content-length", str(len(body)).encode())], body
