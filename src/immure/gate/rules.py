"""Evaluate one policy's Cedar rules, which can only deny a request or require approval.

Rules see one value for each argument, so a request is expanded into *readings*: one for each combination of its lists'
items and its fractions' neighbouring integers. Every reading must pass.
"""

import functools
import itertools
import json
import math
import time
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import cedarpy

from immure.gate.verdicts import Ask, Denial, Request
from immure.policy import Policy
from immure.policy.cedar import checks
from immure.policy.cedar.rules import ACTIONS
from immure.policy.sections.tools import kind_of
from immure.text import clipped

#: A request with more readings than this is denied.
MAX_READINGS = 1000

_LONG = range(-(2**63), 2**63)
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class _Unreadable(Exception):
    pass


@functools.lru_cache(maxsize=32)
def _compiled(schema: str, text: str) -> tuple[Any, Any]:
    """Compile Cedar rules.

    Requests are evaluated without the schema. That is safe because the types in a context are checked first, so none
    can hold Cedar's `__entity` escape.
    """
    # Cedar denies by default. The policy's grants are checked separately, so permit whatever no rule forbids.
    policies = cedarpy.PolicySet.from_str(f"{text}\npermit(principal, action, resource);")
    return policies, cedarpy.Entities.from_json_str("[]", cedarpy.Schema.from_str(schema))


class CedarRules:
    """One policy's rules, compiled."""

    def __init__(self, policy: Policy) -> None:
        checked = checks.check(policy.rules, policy.tools)
        self._rules = {f"policy{number}": rule for number, rule in enumerate(checked.rules)}
        self._engine = _compiled(checked.schema, "\n".join(rule.text for rule in checked.rules))
        self._arguments: dict[str | None, dict[str, str]] = {}
        for rule in checked.rules:
            self._arguments.setdefault(rule.resource, {}).update(rule.arguments)
        self._opened = {rule.resource for rule in checked.rules if rule.reads_requests}
        #: The text of each rule, by which two sets of rules can be compared.
        self.texts = frozenset(rule.text for rule in checked.rules)

    def read_requests_to(self, host: str) -> bool:
        """Return whether a rule inspects the requests to a host, so that its TLS must be intercepted."""
        return None in self._opened or host in self._opened

    @property
    def read_requests(self) -> bool:
        return bool(self._opened)

    def objections(self, agent: str, request: Request, labels: Collection[str]) -> Iterator[Ask | Denial]:
        action = ACTIONS[request.operation]
        shared = {"labels": list(labels), "time": _moment(int(time.time()))}
        try:
            for facts in self._readings(request):
                name = facts[action.named_by] if action.named_by else request.resource
                question = {
                    "principal": {"type": "Agent", "id": _valid(agent)},
                    "action": {"type": "Action", "id": request.operation},
                    "resource": {"type": action.resource, "id": _valid(name)},
                    "context": _encode(shared | _valid(facts)),
                }
                yield from self._objections(cedarpy.is_authorized(question, *self._engine), request.resource)
        except _Unreadable as error:
            yield Denial(request.resource, "rules.error", f"the rules cannot be evaluated: {error}")

    def _objections(self, result: Any, resource: str) -> Iterator[Ask | Denial]:
        # Cedar skips a `forbid` that fails to evaluate, and answers Allow, so any error must become a denial.
        if result.diagnostics.errors or not (result.allowed or result.diagnostics.reasons):
            raise _Unreadable(clipped(str(next(iter(result.diagnostics.errors), "there was no decision")), 300))
        for each in () if result.allowed else sorted(result.diagnostics.reasons, key=lambda name: (len(name), name)):
            rule = self._rules[each]
            if rule.asks:
                yield Ask(f"rules.{rule.name}", rule.reason or f"the rule {rule.name} asks about it")
            else:
                yield Denial(resource, f"rules.{rule.name}", rule.reason or f"the rule {rule.name} forbids it")

    def _readings(self, request: Request) -> Iterator[dict[str, Any]]:
        for facts in request.facts() if request.facts else ({},):
            if not isinstance(given := facts.get("args"), Mapping):
                yield dict(facts)
                continue
            wanted = self._arguments.get(None, {}) | self._arguments.get(request.resource, {})
            options = {name: found for name, kind in wanted.items() if (found := _options(name, given.get(name), kind))}
            if math.prod(map(len, options.values())) > MAX_READINGS:
                raise _Unreadable(f"its lists have more than {MAX_READINGS} combinations")
            for values in itertools.product(*options.values()):
                yield {"args": dict(zip(options, values, strict=True))}


def _options(name: str, value: Any, kind: str) -> set[object]:
    """Return the Cedar values that an argument must pass as. Cedar has no fraction or null, so 9.5 is 9 and 10."""
    if value is None:
        return set()
    if isinstance(value, list):
        return {option for item in value for option in _options(name, item, kind)}
    if kind_of(value) != kind:
        raise _Unreadable(f"`{name}` is not a {kind}")
    if kind != "number":
        return {value}
    if not _LONG.start < value < _LONG.stop - 1:
        raise _Unreadable(f"`{name}` is out of range")
    return {math.floor(value), math.ceil(value)}


def _valid(value: Any) -> Any:
    """Replace the lone surrogates that stand for bytes that were not UTF-8, since Cedar cannot take them."""
    if isinstance(value, dict):
        return {name: _valid(each) for name, each in value.items()}
    return value.encode(errors="replace").decode() if isinstance(value, str) and not value.isascii() else value


@functools.lru_cache(maxsize=1)
def _moment(epoch: int) -> dict[str, int]:
    year, month, day, hour, minute, _, weekday, _, _ = time.gmtime(epoch)
    date = {"year": year, "month": month, "day": day, "weekday": weekday + 1}
    return {**date, "hour": hour, "minute": minute, "epoch": epoch}
