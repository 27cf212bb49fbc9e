"""Combine the policy files and the command line's flags into one policy."""

import argparse
import os
from typing import Any

import msgspec

from immure.cli.options import number
from immure.errors import PolicyError
from immure.paths import within
from immure.policy import NetworkGrant, Policy, hosts
from immure.policy.hosts import HostPattern
from immure.policy.sections.network import deciding
from immure.runtime.delegation import with_default_wall

_NO_LOOSENING = "and no flag loosens a policy's grant"


def policy_from(options: argparse.Namespace, *, has_workspace: bool = True) -> Policy:
    """Return the policy that the files and the flags describe together.

    A scalar flag replaces the file's value and a list flag appends, but none loosens one of the file's grants.
    """
    is_named = options.policy or options.profile
    from_file = Policy.load(*options.policy, profiles=options.profile) if is_named else Policy()
    from_flags = _flags_alone(options)
    _refuse_loosening(from_file, from_flags)
    data = from_file.to_dict()
    if (has_workspace and not (from_file.image or from_flags.image)) or options.workspace:
        data.setdefault("workspace", {})
    narrowed = {grant.path for grant in from_flags.files.read}
    for grant, written in zip(from_file.files.write, data.get("files", {}).pop("write", ()), strict=True):
        data["files"].setdefault("read" if grant.path in narrowed else "write", []).append(written)
    _merge(data, from_flags.to_dict())
    asked = [*(("--allow", text) for text in options.allow), *(("--pass-tls", text) for text in options.pass_tls)]
    data["network"] = [*data.get("network", ()), *_new_hosts(from_file, asked)]
    data["publish"] = [*data.get("publish", ()), *_new_ports(from_file, options.publish)]
    if options.ssh:
        from immure.cli import ssh_flags

        data["ssh"] = ssh_flags.entries(from_file, options.ssh)
    for text in options.secret:
        from immure.cli import secret_flags

        secret_flags.attach(data, text, from_file)
    for text in options.pass_tls:
        _pass_tls(data["network"], text, from_file)
    added = data["network"][len(from_file.network) :]
    for table in added:
        _keep_labels(from_file, table)
    data["network"] += _labelled_beneath(from_file, added)
    if options.isolation:
        data["isolation"] = options.isolation
    if options.workspace:
        data["workspace"]["mode"] = options.workspace
    if options.ask_hosts:
        data.setdefault("approvals", {})["unlisted_hosts"] = "ask"
    origin = {key: getattr(from_file, key) for key in ("source", "added_up", "resolved", "login_hosts")}
    policy = msgspec.structs.replace(Policy.from_dict(data, base="/"), **origin)
    return with_default_wall(policy.as_confidential() if options.confidential else policy)


def _flags_alone(options: argparse.Namespace) -> Policy:
    passed = [each for each in options.env if "=" not in each]
    variables: dict[str, str] = {}
    for name, value in (each.split("=", 1) for each in options.env if "=" in each):
        if variables.setdefault(name, value) != value or name in passed:
            raise PolicyError(f"--env: {name} was given twice", fix="keep the one that you mean")
    given = [
        *((flag, key, getattr(options, name)) for flag, key, name in options.key_options),
        ("--env", "env.pass", passed),
        ("--env", "env.set", variables),
    ]
    data: dict[str, Any] = {}
    for flag, key, value in given:
        if value not in (None, [], {}):
            section, _, name = key.partition(".")
            _merge(data, {section: {name: value} if name else value})
            _check(flag, data)
    return Policy.from_dict(data, base=_here()) if data else Policy()


def _grant_of(flag: str, text: str) -> tuple[NetworkGrant, int | None]:
    """Read HOST[:PORT]. Returns its grant, and the port if one was given."""
    try:
        name, port = (text, None) if "/" in text else hosts.split_port(text.strip())
    except ValueError as error:
        raise PolicyError(f"{flag}: {error}") from None
    return _check(flag, {"network": [{"host": name, **({"ports": [port]} if port else {})}]}).network[0], port


def _pass_tls(tables: list[dict[str, Any]], text: str, from_file: Policy) -> None:
    from immure.cli.network_entries import own_entries

    wanted, port = _grant_of("--pass-tls", text)
    if port is None:
        covering = [grant for grant in from_file.network if grant.host.covers(wanted.host)]
    else:
        decider = deciding(from_file.network, wanted.host, port)
        covering = [decider] if decider else []
    if any(grant.is_opened or grant.tls == "open" for grant in covering):
        raise PolicyError(
            f"--pass-tls: {from_file.source} has the requests to {wanted.host} read, {_NO_LOOSENING}",
            fix="change the policy",
        )
    for table in own_entries(tables, wanted.host, list(wanted.ports), "--pass-tls"):
        if table.get("secret"):
            raise PolicyError(
                f"--pass-tls: a secret is lent to {wanted.host}, and can be put only into requests that are read",
                fix="leave out `--secret` or `--pass-tls` for that host",
            )
        table["tls"] = "pass"


def _new_hosts(from_file: Policy, asked: list[tuple[str, str]]) -> list[dict[str, Any]]:
    """Return `[[network]]` entries for the requested hosts and ports that the file does not already grant.

    A new entry for something that the file covers would override the file's rules for it.
    """
    ports: dict[str, list[int]] = {}
    for flag, text in asked:
        grant, port = _grant_of(flag, text)
        if port is None and any(each.is_opened and each.host.covers(grant.host) for each in from_file.network):
            continue  # The file has rules for this host, and its other web port would be a way round them.
        taken = ports.setdefault(grant.host, [])
        taken += [each for each in grant.ports if each not in taken and not _is_covered(from_file, grant.host, each)]
    return [{"host": str(host), "ports": numbers} for host, numbers in ports.items() if numbers]


def _is_covered(from_file: Policy, host: str, port: int) -> bool:
    grant = deciding(from_file.network, host, port)
    # `*` covers only public addresses, so an explicit address needs its own entry, unless that would bypass settings on
    # the `*` entry.
    adds_address = (
        grant and grant.host == "*" and hosts.as_address(host) and grant == NetworkGrant(grant.host, grant.ports)
    )
    return bool(grant and not adds_address)


def _keep_labels(from_file: Policy, table: dict[str, Any]) -> None:
    """Copy the file's labels for a host to a flag's entry for it, since another port may serve the same data."""
    host = table["host"]
    if not all(deciding(from_file.network, host, port) for port in table["ports"]):
        labels = {label for grant in from_file.network if grant.host.covers(host) for label in grant.labels}
        table["labels"] = sorted(labels.union(table.get("labels", ())))


def _labelled_beneath(from_file: Policy, added: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return a labelled entry for each host that the file labels and a flag's wildcard opens on another port.

    The labels cannot go on the wildcard: a host labelled private may also be sent private data, and that would then be
    true of every host that the wildcard matches.
    """
    tables = {NetworkGrant(HostPattern(table["host"]), tuple(table["ports"])): table for table in added}
    entries = []
    for host in dict.fromkeys(grant.host for grant in from_file.network if grant.labels and _is_public(grant.host)):
        labels = {label for grant in from_file.network if grant.host == host for label in grant.labels}
        for wider, table in tables.items():
            ports = [port for port in wider.ports if deciding([*from_file.network, *tables], host, port) is wider]
            if ports and wider.host != host:
                entry = {"host": str(host), "ports": ports, "labels": sorted(labels.union(table.get("labels", ())))}
                entries.append(table | entry)
    return entries


def _is_public(host: str) -> bool:
    """Whether a wildcard can reach this host: it is a name, or a public address."""
    if not hosts.as_address(host):
        return True
    from immure.network.addresses import classify

    return classify(host) == "public"


def _new_ports(from_file: Policy, published: list[str]) -> list[dict[str, Any]]:
    tables = []
    for text in dict.fromkeys(published):
        outside, _, inside = text.rpartition(":")
        table = {"port": number(inside), **({"host_port": number(outside)} if outside else {})}
        wanted = _check("--publish", {"publish": [table]}).publish[0]
        same = [each for each in from_file.publish if each.port == wanted.port]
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


def _merge(data: dict[str, Any], more: dict[str, Any]) -> None:
    for key, value in more.items():
        if isinstance(value, dict):
            _merge(data.setdefault(key, {}), value)
        else:
            data[key] = [*data.get(key, ()), *value] if isinstance(value, list) else value


def _refuse_loosening(from_file: Policy, from_flags: Policy) -> None:
    grants = {os.path.realpath(grant.path): True for grant in from_file.files.write}
    grants |= {os.path.realpath(grant.path): False for grant in from_file.files.read}
    for grant in from_flags.files.write:
        holders = [path for path in grants if within(os.path.realpath(grant.path), path)]
        if holders and not grants[holder := max(holders, key=len)]:
            raise PolicyError(
                f"--write {grant.path}: {from_file.source} makes {holder} read-only, {_NO_LOOSENING}",
                fix="change the policy",
            )
