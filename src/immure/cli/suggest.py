"""`immure suggest`: the least that would have allowed what a task was denied. It prints, and changes nothing.

The workload chose every name in a denial, so each is checked before it is written as TOML.
"""

import argparse
import json
import re
from collections.abc import Iterator
from typing import Any

from immure.api import lineage
from immure.cli.speech import print_json, say
from immure.egress.addresses import classify
from immure.policy import hosts
from immure.policy.hosts import HostPattern
from immure.policy.network import WEB_PORTS
from immure.policy.requests import RequestRule
from immure.policy.tools import read_name
from immure.record import reader
from immure.record.tasks import find_task
from immure.text import clipped, harmless

_EDITS = ("network.allow", "network.budget.", "tools.budget.", "tools.args.", "network.certificate")
_MISSING_RULE = re.compile(r'add "([^"]+)" to `allow` in the \[\[network\]\] entry for (\S+)')
_GIVEN_UP = "the policy grants it, and the task had given it up"
_MOST_COMMENTS = 50


class _Suggestion:
    def __init__(self, start: reader.Entry, refused: set[str]) -> None:
        """`start` is the record's first entry, and `refused` are the subjects to which somebody said no."""
        self._policy, self._refused = start.get("policy", {}), refused
        self._ceiling = start.get("ceiling", {}).get("policy")
        #: Each host's ports. A look-up has none.
        self.hosts: dict[str, set[int]] = {}
        self.tools: dict[str, None] = {}
        #: For the entries that the policy has already.
        self.rules: dict[str, dict[str, None]] = {}
        self.edits: dict[str, None] = {}
        self.left_out: dict[str, None] = {}

    def add(self, denial: reader.Entry) -> None:
        resource, rule, fix = denial["resource"], str(denial.get("rule")), str(denial.get("fix") or "")
        try:
            if _subject(denial) in self._refused and (rule.endswith(".unlisted") or _is_refusal(denial)):
                raise ValueError("it was refused when it was asked about")
            if fix.endswith(lineage.CEILING) or (rule == "network.unlisted" and not fix):
                raise ValueError(f"{denial.get('reason')}, and that is the site's ceiling")
            if rule == "network.unlisted" and fix == "--allow ADDRESS:PORT":
                self.edits[f"{denial.get('reason')}: add a [[network]] entry for it, if it is meant"] = None
            elif rule == "network.unlisted" and fix.startswith("--allow"):
                self._add_host(resource)
            elif rule == "tools.unlisted":
                self._add_tool(read_name(resource))
            elif rule == "network.allow" and (match := _MISSING_RULE.fullmatch(fix)):
                self.rules.setdefault(HostPattern.read(match[2]), {})[RequestRule.read(match[1])] = None
            elif rule.startswith(_EDITS) or rule == "network.unlisted":
                self.edits[f"{resource}: {fix or denial.get('reason')}"] = None
            else:
                raise ValueError(f"{denial.get('reason')} ({rule})")
        except ValueError as error:
            self.left_out[f"{resource}: {error}"] = None

    def _add_host(self, resource: str) -> None:
        name, port = hosts.split_port(resource)
        host = hosts.normalise(name)
        if hosts.as_address(host) and (kind := classify(host)) != "public":
            raise ValueError(f"it is a {kind} address")
        if host == hosts.LOCALHOST:
            raise ValueError("it is this machine")
        ports = {port} if port else set(WEB_PORTS)
        if self._ceiling is not None and not (ports := ports & _ports(_covering(self._ceiling, host))):
            raise ValueError("the site's ceiling does not grant it")
        granted = _covering(self._policy, host)
        if ports & _ports(granted) or (granted and not port):
            raise ValueError(_GIVEN_UP)
        # An entry of its own would have none of the other's labels, budget or address.
        if fuller := [grant["host"] for grant in granted if grant.keys() - {"host", "ports"}]:
            self.edits[f"{resource}: add {port} to `ports` in the [[network]] entry for {max(fuller, key=len)}"] = None
        else:
            self.hosts.setdefault(host, set()).update(ports)

    def _add_tool(self, name: str) -> None:
        if name in self._policy.get("tools", ()):
            raise ValueError(_GIVEN_UP)
        if self._ceiling is not None and name not in self._ceiling.get("tools", ()):
            raise ValueError("the site's ceiling does not grant it")
        self.tools[name] = None

    def data(self) -> dict[str, object]:
        return {
            "network": [{"host": host, "ports": sorted(ports)} for host, ports in self.hosts.items()],
            "tools": {name: {"operation": "write"} for name in self.tools},
            "allow": {host: list(rules) for host, rules in self.rules.items()},
            "edits": list(self.edits),
            "left_out": list(self.left_out),
        }

    def toml(self) -> Iterator[str]:
        for host, ports in self.hosts.items():
            yield from ("", "[[network]]", f'host = "{host}"')
            yield from [f"ports = {sorted(ports)}"] * (ports != set(WEB_PORTS))
        for name in self.tools:
            key = name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else json.dumps(name, ensure_ascii=False)
            yield from ("", f"[tools.{key}]", 'operation = "write"  # A guess: say what it really does.')
        for host, rules in self.rules.items():
            yield from _comments(f"Add to `allow` in the [[network]] entry for {host}", [*map(json.dumps, rules)])
        yield from _comments("Change by hand", list(self.edits))
        yield from _comments("Denied, and not suggested", list(self.left_out))


def _covering(policy: dict[str, Any], host: str) -> list[dict[str, Any]]:
    return [grant for grant in policy.get("network", ()) if HostPattern(grant["host"]).covers(host)]


def _ports(grants: list[dict[str, Any]]) -> set[int]:
    return {port for grant in grants for port in grant.get("ports", WEB_PORTS)}


def _is_refusal(entry: reader.Entry) -> bool:
    return entry.get("decision") == "deny" and str(entry.get("reason")).endswith(" said no")


def _subject(denial: reader.Entry) -> str:
    """A no to a host covers its other ports, and its later attempts that nobody answered."""
    resource: str = denial["resource"]
    return re.sub(r":\d+$", "", resource) if denial["operation"] == "network.connect" else resource


def _comments(heading: str, lines: list[str]) -> Iterator[str]:
    if lines:
        yield from ("", f"# {heading}:")
        yield from (f"#   {harmless(clipped(line, 400))}" for line in lines[:_MOST_COMMENTS])
        yield from [f"#   and {len(lines) - _MOST_COMMENTS} more"] * (len(lines) > _MOST_COMMENTS)


def main(options: argparse.Namespace) -> int:
    task = find_task(options.task)
    refused = {_subject(entry) for entry in reader.entries(task) if _is_refusal(entry)}
    entries = reader.entries(task)
    suggestion = _Suggestion(next(entries, {}), refused)
    for entry in entries:
        if entry.get("decision") == "deny":
            suggestion.add(entry)
    if options.json:
        print_json(suggestion.data())
    elif lines := list(suggestion.toml()):
        print(f"# From the denials of task {task}. The workload chose these names: review each one.", *lines, sep="\n")
    else:
        say(f"task {task} was denied nothing")
    return 0
