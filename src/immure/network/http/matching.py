"""Match a request against a grant's `allow` and `ask` rules.

Servers interpret requests differently, so the rules must hold for each method that the request could be taken for,
and for each *reading* of its path: each way in which a server might decode it and split it into segments.
"""

import re

from immure.gate import Allow, Ask, Denial, Verdict
from immure.network.exchange import Head
from immure.network.http.targets import Segments
from immure.network.terms import Term
from immure.policy.requests import unescape
from immure.text import clipped

#: Frameworks let these replace the request's method, so the method that they name is judged too.
METHOD_OVERRIDES = (b"x-http-method-override", b"x-http-method", b"x-method-override")
#: Frameworks let these replace the request's path or host, so they are refused where rules apply.
TARGET_OVERRIDES = (b"x-original-url", b"x-rewrite-url", b"x-forwarded-host", b"x-forwarded-prefix")

# PHP reads a leading `.` as `_`, skips leading spaces, and ends a name at a NUL. Some servers split a query at `;`.
_METHOD_IN_QUERY = re.compile(rb"[?&;][ +]*+[_.]method(?:\0[^=&;?]*+)?=([^&;]*+)", re.IGNORECASE)


def overrides(head: Head) -> set[bytes]:
    """Return the methods named in a request's method-override headers and `_method` query parameters."""
    query = head.target.partition(b"?")[2]
    # An escaped separator is part of a value, and separates nothing.
    query = unescape(re.sub(rb"%(?:26|3[bBfF])", b"-", query)) if b"%" in query else query
    named = [*head.values(*METHOD_OVERRIDES), *_METHOD_IN_QUERY.findall(b"?" + query)]
    return {value.upper() for value in named}


def ambiguity(head: Head, other_methods: set[bytes]) -> str | None:
    """Say why no rule can decide a request, or return None. `other_methods` are its method overrides."""
    if head.values(*TARGET_OVERRIDES):
        return "it has a header with which servers replace the path or the host"
    return "it asks to be taken for more than one other method" if len(other_methods) > 1 else None


def verdict_for(term: Term, head: Head, other_methods: set[bytes], readings: set[Segments], resource: str) -> Verdict:
    """Return one policy's verdict on a request, which must hold for every method and every reading of the path."""
    grant = term.grant
    if not grant.has_rules:
        return Allow("network.host", f"granted as {grant.host}")
    verdict: Allow | Ask | None = None
    for method in (head.method, *other_methods):
        name = method.decode("latin-1")
        for reading in readings:
            # Some servers ignore a method's case, and a path's.
            if grant.ask and (rule := _matching_ask_rule(term, name.upper(), reading)):
                verdict = Ask("network.ask", f'the policy asks about "{rule}"')
            if allowing := next((each for each in grant.allow or () if each.matches(name, reading)), None):
                verdict = verdict or Allow("network.allow", str(allowing))
            elif any(each.matches(name, reading) for each in grant.ask or ()):
                continue
            elif method is not head.method:
                reason = "no `allow` rule matches the method that it asks to be taken for"
                return Denial(resource, "network.allow", reason)
            else:
                fix = _suggested_rule(term, head, reading)
                return Denial(resource, "network.allow", "no `allow` rule matches", fix)
    return verdict or Denial(resource, "network.allow", "no `allow` rule matches")


def _matching_ask_rule(term: Term, method: str, reading: Segments) -> str | None:
    """Return the `ask` rule that matches, ignoring letter case and a final slash so that neither can evade it."""
    folded = tuple(segment.lower() for segment in reading)
    for rule in term.grant.ask or ():
        wanted, _, path = rule.partition(" ")
        loose = type(rule)(f"{wanted} {path.lower().rstrip('/') or '/'}")
        if rule.matches(method, reading) or loose.matches(method, folded[:-1] if folded[-1:] == (b"",) else folded):
            return rule
    return None


def _suggested_rule(term: Term, head: Head, reading: Segments) -> str:
    escaped = (re.sub(rb"[^\w.~:@,=+;-]", lambda char: b"%%%02X" % char[0][0], segment) for segment in reading)
    rule = clipped(f"{head.method.decode()} /{b'/'.join(escaped).decode()}", 300)
    return f'add "{rule}" to `allow` in {term.entry}'
