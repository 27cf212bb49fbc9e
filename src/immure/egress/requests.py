"""Judge one opened request, whichever version of HTTP carries it."""

import re

from immure.egress import lending, targets
from immure.egress.judge import Destination, Judge
from immure.egress.passage import Head, Headers, Passage
from immure.errors import Denied
from immure.gate import Allow, Denial, Verdict
from immure.policy.requests import unescape
from immure.text import clipped, harmless

#: Frameworks let these replace the request's method, so the method that they name is judged too.
METHOD_OVERRIDES = (b"x-http-method-override", b"x-http-method", b"x-method-override")
#: Frameworks let these replace its path or host, so a request with rules may not have them.
PLACE_OVERRIDES = (b"x-original-url", b"x-rewrite-url", b"x-forwarded-host", b"x-forwarded-prefix")

# PHP reads a leading `.` as `_`, skips leading spaces, and ends a name at a NUL. Some servers split a query at `;`.
_METHOD_IN_QUERY = re.compile(rb"[?&;][ +]*+[_.]method(?:\0[^=&;?]*+)?=([^&;]*+)", re.IGNORECASE)
_TOKEN = re.compile(rb"[!#$%&'*+.^_`|~0-9A-Za-z-]{1,32}")


def admit(judge: Judge, to: Destination, head: Head) -> Passage:
    """Raises `Denied`."""
    judge.name_agrees(to, head.authority.decode("latin-1"), "Host")
    if not _TOKEN.fullmatch(head.method) or head.method.upper() == b"CONNECT":
        raise judge.malformed(to, "CONNECT, and a method that is not a word, are not passed on")
    readings: set[targets.Segments] = set()
    problem = None
    try:
        if to.grant.allow is not None:
            target, readings = targets.settle(head.target)
            head = head._replace(target=target)
        elif not re.fullmatch(rb"/[!-\xff]*|\*", head.target):
            problem = "it is not a path"
    except ValueError as error:
        problem = str(error)
    path = lending.concealed(judge, re.split(rb"[?#]", head.target)[0]).decode("ascii", "backslashreplace")
    resource = clipped(f"{head.method.decode()} {to}{path}", 500)

    borne = lending.borne_by(judge, to, head) if to.grant.secret else None

    def verdict() -> Verdict:
        if problem:
            return Denial(resource, "network.malformed", f"the path is refused: {problem}")
        ruling = _by_rules(to, head, readings, resource)
        if isinstance(ruling, Denial):
            return ruling
        return (
            (borne and lending.objection(judge, to, head, borne, resource))
            or _by_budget(judge, to, head, resource)
            or ruling
        )

    judge.ask("network.request", resource, str(to), verdict)
    return lending.Lending(judge, to, head, borne) if borne else Passage(judge, to, head)


def _by_rules(to: Destination, head: Head, readings: set[targets.Segments], resource: str) -> Verdict:
    rules = to.grant.allow
    if rules is None:
        return Allow("network.host", f"granted as {to.grant.host}")
    if head.values(*PLACE_OVERRIDES):
        return Denial(resource, "network.malformed", "it has a header with which servers replace the path or the host")
    overrides = _overrides(head)
    if len(overrides) > 1:
        return Denial(resource, "network.malformed", "it asks to be taken for more than one other method")
    matched = []
    for method in (head.method, *overrides):
        for reading in readings:
            matched.append(next((rule for rule in rules if rule.matches(method.decode("latin-1"), reading)), None))
            if matched[-1] is None and method is not head.method:
                return Denial(
                    resource, "network.allow", "no `allow` rule matches the method that it asks to be taken for"
                )
            if matched[-1] is None:
                return Denial(resource, "network.allow", "no `allow` rule matches", _rule_for(to, head, reading))
    return Allow("network.allow", str(matched[0]))


def _overrides(head: Head) -> set[bytes]:
    """The methods that a request asks to be taken for."""
    query = head.target.partition(b"?")[2]
    # An escaped separator is part of a value, and separates nothing.
    query = unescape(re.sub(rb"%(?:26|3[bBfF])", b"-", query)) if b"%" in query else query
    named = [*head.values(*METHOD_OVERRIDES), *_METHOD_IN_QUERY.findall(b"?" + query)]
    return {value.upper() for value in named}


def _rule_for(to: Destination, head: Head, reading: targets.Segments) -> str:
    escaped = (re.sub(rb"[^\w.~:@,=+;-]", lambda char: b"%%%02X" % char[0][0], segment) for segment in reading)
    rule = clipped(f"{head.method.decode()} /{b'/'.join(escaped).decode()}", 300)
    return f'add "{rule}" to `allow` in {to.entry}'


def _by_budget(judge: Judge, to: Destination, head: Head, resource: str) -> Denial | None:
    if to.grant.budget.requests is None and to.grant.budget.upload is None:
        return None
    # The head counts too: data leaves just as well in a query or a header.
    size = len(head.method) + len(head.target) + sum(len(name) + len(value) for name, value in head.headers)
    declared = [int(value) for value in head.values(b"content-length") if value.isdigit() and len(value) < 20]
    return judge.spend(to, resource, requests=1, upload=size, to_follow=max(declared, default=0))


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
