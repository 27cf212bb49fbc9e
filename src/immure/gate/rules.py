"""Evaluate one policy's Cedar rules. They can only deny or ask."""

import functools
import itertools
import json
import math
import time
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import cedarpy

from immure.gate.verdicts import Ask, Denial, Request
from immure.policy import Policy, cedar
from immure.policy.rules import ACTIONS
from immure.policy.tools import kind_of
from immure.text import clipped

#: A request with lists or fractions in it is judged once for each reading. One with more than this is denied.
MOST_READINGS = 1000

_LONG = range(-(2**63), 2**63)
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class _Unreadable(Exception):
    pass


@functools.lru_cache(maxsize=32)
def _compiled(schema: str, text: str) -> tuple[Any, Any]:
    """A request needs no schema: its context holds only values of checked kinds, and so no `__entity`."""
    # Cedar denies by default, and here the grants have already had their say.
    policies = cedarpy.PolicySet.from_str(f"{text}\npermit(principal, action, resource);")
    return policies, cedarpy.Entities.from_json_str("[]", cedarpy.Schema.from_str(schema))


class Rules:
    def __init__(self, policy: Policy) -> None:
        checked = cedar.check(policy.rules, policy.tools)
        self._rules = {f"policy{number}": rule for number, rule in enumerate(checked.rules)}
        self._engine = _compiled(checked.schema, "\n".join(rule.text for rule in checked.rules))
        self._arguments: dict[str | None, dict[str, str]] = {}
        for rule in checked.rules:
            self._arguments.setdefault(rule.resource, {}).update(rule.arguments)
        self._opened = {rule.resource for rule in checked.rules if rule.reads_requests}
        #: Equal for rules that say the same.
        self.texts = frozenset(rule.text for rule in checked.rules)

    def read_requests_to(self, host: str) -> bool:
        """Whether its TLS must be opened."""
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
        # Cedar skips a `forbid` that fails, and answers Allow.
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
            if math.prod(map(len, options.values())) > MOST_READINGS:
                raise _Unreadable(f"its lists have more than {MOST_READINGS} combinations")
            for values in itertools.product(*options.values()):
                yield {"args": dict(zip(options, values, strict=True))}


def _options(name: str, value: Any, kind: str) -> set[object]:
    """Cedar has neither fractions nor nothing, so 9.5 must pass both as 9 and as 10, and None is left out."""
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
    """Bytes that were not UTF-8 are held as lone surrogates, which Cedar cannot take."""
    if isinstance(value, dict):
        return {name: _valid(each) for name, each in value.items()}
    return value.encode(errors="replace").decode() if isinstance(value, str) and not value.isascii() else value


@functools.lru_cache(maxsize=1)
def _moment(epoch: int) -> dict[str, int]:
    year, month, day, hour, minute, _, weekday, _, _ = time.gmtime(epoch)
    date = {"year": year, "month": month, "day": day, "weekday": weekday + 1}
    return {**date, "hour": hour, "minute": minute, "epoch": epoch}
