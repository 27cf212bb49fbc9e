"""Match a request against `allow` and `ask`, under every method and path that a server might take it for."""

import re

from immure.egress.passage import Head
from immure.egress.targets import Segments
from immure.egress.terms import Term
from immure.gate import Allow, Ask, Denial, Verdict
from immure.policy.requests import unescape
from immure.text import clipped

#: Frameworks let these replace the request's method, so the method that they name is judged too.
METHOD_OVERRIDES = (b"x-http-method-override", b"x-http-method", b"x-method-override")
#: Frameworks let these replace its path or host, so a request with rules may not have them.
PLACE_OVERRIDES = (b"x-original-url", b"x-rewrite-url", b"x-forwarded-host", b"x-forwarded-prefix")

# PHP reads a leading `.` as `_`, skips leading spaces, and ends a name at a NUL. Some servers split a query at `;`.
_METHOD_IN_QUERY = re.compile(rb"[?&;][ +]*+[_.]method(?:\0[^=&;?]*+)?=([^&;]*+)", re.IGNORECASE)


def overrides(head: Head) -> set[bytes]:
    """The methods that a request asks to be taken for."""
    query = head.target.partition(b"?")[2]
    # An escaped separator is part of a value, and separates nothing.
    query = unescape(re.sub(rb"%(?:26|3[bBfF])", b"-", query)) if b"%" in query else query
    named = [*head.values(*METHOD_OVERRIDES), *_METHOD_IN_QUERY.findall(b"?" + query)]
    return {value.upper() for value in named}


def ambiguity(head: Head, others: set[bytes]) -> str | None:
    """Why no rule can judge it. `others` are its overrides."""
    if head.values(*PLACE_OVERRIDES):
        return "it has a header with which servers replace the path or the host"
    return "it asks to be taken for more than one other method" if len(others) > 1 else None


def ruling(term: Term, head: Head, others: set[bytes], readings: set[Segments], resource: str) -> Verdict:
    grant = term.grant
    if not grant.has_rules:
        return Allow("network.host", f"granted as {grant.host}")
    verdict: Allow | Ask | None = None
    for method in (head.method, *others):
        name = method.decode("latin-1")
        for reading in readings:
            # Some servers ignore a method's case, and a path's.
            if grant.ask and (rule := _asking(term, name.upper(), reading)):
                verdict = Ask("network.ask", f'the policy asks about "{rule}"')
            if allowing := next((each for each in grant.allow or () if each.matches(name, reading)), None):
                verdict = verdict or Allow("network.allow", str(allowing))
            elif any(each.matches(name, reading) for each in grant.ask or ()):
                continue
            elif method is not head.method:
                reason = "no `allow` rule matches the method that it asks to be taken for"
                return Denial(resource, "network.allow", reason)
            else:
                return Denial(resource, "network.allow", "no `allow` rule matches", _rule_for(term, head, reading))
    return verdict or Denial(resource, "network.allow", "no `allow` rule matches")


def _asking(term: Term, method: str, reading: Segments) -> str | None:
    """An `ask` carves its requests out of a wider `allow`, so it also matches with another case or a final slash."""
    folded = tuple(segment.lower() for segment in reading)
    for rule in term.grant.ask or ():
        wanted, _, path = rule.partition(" ")
        loose = type(rule)(f"{wanted} {path.lower().rstrip('/') or '/'}")
        if rule.matches(method, reading) or loose.matches(method, folded[:-1] if folded[-1:] == (b"",) else folded):
            return rule
    return None


def _rule_for(term: Term, head: Head, reading: Segments) -> str:
    escaped = (re.sub(rb"[^\w.~:@,=+;-]", lambda char: b"%%%02X" % char[0][0], segment) for segment in reading)
    rule = clipped(f"{head.method.decode()} /{b'/'.join(escaped).decode()}", 300)
    return f'add "{rule}" to `allow` in {term.entry}'
