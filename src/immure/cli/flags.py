"""A policy file and the command line's flags, as one policy."""

import argparse
import os
from typing import Any

import msgspec

from immure.cli import secret_flags
from immure.errors import PolicyError
from immure.policy import NetworkGrant, Policy, hosts
from immure.policy.hosts import HostPattern
from immure.policy.network import deciding
from immure.walls.paths import within


def policy_from(options: argparse.Namespace, *, has_workspace: bool = True) -> Policy:
    """A scalar flag replaces the file's value and a list flag appends, but none loosens one of the file's grants."""
    filed = Policy.load(options.policy) if options.policy is not None else Policy()
    flagged = _flags_alone(options)
    _refuse_loosening(filed, flagged)
    data = filed.to_dict()
    if (has_workspace and not (filed.image or flagged.image)) or options.workspace:
        data.setdefault("workspace", {})
    narrowed = {grant.path for grant in flagged.files.read}
    for grant, written in zip(filed.files.write, data.get("files", {}).pop("write", ()), strict=True):
        data["files"].setdefault("read" if grant.path in narrowed else "write", []).append(written)
    _merge(data, flagged.to_dict())
    data["network"] = [*data.get("network", ()), *_new_hosts(filed, options.allow)]
    data["publish"] = [*data.get("publish", ()), *_new_ports(filed, options.publish)]
    for text in options.secret:
        secret_flags.attach(data, text, filed)
    added = data["network"][len(filed.network) :]
    for table in added:
        _keep_labels(filed, table)
    data["network"] += _labelled_beneath(filed, added)
    if options.workspace:
        data["workspace"]["mode"] = options.workspace
    if options.ask_hosts:
        data.setdefault("approvals", {})["unlisted_hosts"] = "ask"
    policy = msgspec.structs.replace(Policy.from_dict(data, base="/"), source=filed.source)
    return policy.as_confidential() if options.confidential else policy


def _flags_alone(options: argparse.Namespace) -> Policy:
    passed = [each for each in options.env if "=" not in each]
    variables = dict(each.split("=", 1) for each in options.env if "=" in each)
    given = [
        ("--isolation", "isolation", options.isolation),
        ("--image", "image", options.image),
        ("--workspace", "workspace.mode", options.workspace),
        *((f"--{name}", f"files.{name}", getattr(options, name)) for name in ("read", "write", "hide", "home")),
        ("--env", "env.pass", passed),
        ("--env", "env.set", variables),
        *((f"--{name}", f"limits.{name}", getattr(options, name)) for name in ("memory", "disk", "time")),
        *((f"--{name}", f"limits.{name}", _number(getattr(options, name))) for name in ("cpus", "processes")),
    ]
    data: dict[str, Any] = {}
    for flag, key, value in given:
        if value not in (None, [], {}):
            section, _, name = key.partition(".")
            _merge(data, {section: {name: value} if name else value})
            _check(flag, data)
    return Policy.from_dict(data, base=_here()) if data else Policy()


def _new_hosts(filed: Policy, allowed: list[str]) -> list[dict[str, Any]]:
    """What the file already covers stays under the file's rules: a more specific grant would override them."""
    ports: dict[str, list[int]] = {}
    for text in allowed:
        try:
            name, port = (text, None) if "/" in text else hosts.split_port(text.strip())
        except ValueError as error:
            raise PolicyError(f"--allow: {error}") from None
        grant = _check("--allow", {"network": [{"host": name, **({"ports": [port]} if port else {})}]}).network[0]
        if port is None and any(each.is_opened and each.host.covers(grant.host) for each in filed.network):
            continue  # The file has rules for this host, and its other web port would be a way round them.
        taken = ports.setdefault(grant.host, [])
        taken += [each for each in grant.ports if each not in taken and not _is_covered(filed, grant.host, each)]
    return [{"host": str(host), "ports": numbers} for host, numbers in ports.items() if numbers]


def _is_covered(filed: Policy, host: str, port: int) -> bool:
    grant = deciding(filed.network, host, port)
    # `*` covers public addresses alone, so naming an address adds something unless `*` has rules to keep.
    adds_address = (
        grant and grant.host == "*" and hosts.as_address(host) and grant == NetworkGrant(grant.host, grant.ports)
    )
    return bool(grant and not adds_address)


def _keep_labels(filed: Policy, table: dict[str, Any]) -> None:
    """A port that a flag adds to a labelled host may well serve what the others do."""
    host = table["host"]
    if not all(deciding(filed.network, host, port) for port in table["ports"]):
        labels = {label for grant in filed.network if grant.host.covers(host) for label in grant.labels}
        table["labels"] = sorted(labels.union(table.get("labels", ())))


def _labelled_beneath(filed: Policy, added: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """An entry for each labelled host that a flag's wildcard opens on another port.

    The wildcard cannot bear the labels itself: what gives private data also accepts it.
    """
    tables = {NetworkGrant(HostPattern(table["host"]), tuple(table["ports"])): table for table in added}
    entries = []
    for host in dict.fromkeys(grant.host for grant in filed.network if grant.labels and _is_public(grant.host)):
        labels = {label for grant in filed.network if grant.host == host for label in grant.labels}
        for wider, table in tables.items():
            ports = [port for port in wider.ports if deciding([*filed.network, *tables], host, port) is wider]
            if ports and wider.host != host:
                entry = {"host": str(host), "ports": ports, "labels": sorted(labels.union(table.get("labels", ())))}
                entries.append(table | entry)
    return entries


def _is_public(host: str) -> bool:
    """No wildcard reaches any other address, and an entry that spelt one out would."""
    if not hosts.as_address(host):
        return True
    from immure.egress.addresses import classify

    return classify(host) == "public"


def _new_ports(filed: Policy, published: list[str]) -> list[dict[str, Any]]:
    tables = []
    for text in dict.fromkeys(published):
        outside, _, inside = text.rpartition(":")
        table = {"port": _number(inside), **({"host_port": _number(outside)} if outside else {})}
        wanted = _check("--publish", {"publish": [table]}).publish[0]
        same = [each for each in filed.publish if each.port == wanted.port]
        if all(each.ports != wanted.ports for each in same):
            tables.append({**table, "labels": sorted({label for each in same for label in each.labels})})
    return tables


def _check(flag: str, data: dict[str, Any]) -> Policy:
    try:
        return Policy.from_dict(data, base=_here())
    except PolicyError as error:
        raise PolicyError(f"{flag}: {error.message.split(': ', 2)[-1]}", fix=error.fix) from None


def _here() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise PolicyError("the current folder no longer exists") from None


def _number(text: str | None) -> object:
    """The number, or else the text, for the policy to refuse."""
    for kind in (int, float):
        try:
            return kind(text or "")
        except ValueError:
            continue
    return text


def _merge(data: dict[str, Any], more: dict[str, Any]) -> None:
    for key, value in more.items():
        if isinstance(value, dict):
            _merge(data.setdefault(key, {}), value)
        else:
            data[key] = [*data.get(key, ()), *value] if isinstance(value, list) else value


def _refuse_loosening(filed: Policy, flagged: Policy) -> None:
    grants = {os.path.realpath(grant.path): True for grant in filed.files.write}
    grants |= {os.path.realpath(grant.path): False for grant in filed.files.read}
    for grant in flagged.files.write:
        holders = [path for path in grants if within(os.path.realpath(grant.path), path)]
        if holders and not grants[holder := max(holders, key=len)]:
            raise PolicyError(
                f"--write {grant.path}: {filed.source} makes {holder} read-only, and no flag loosens a policy's grant",
                fix="change the policy",
            )
