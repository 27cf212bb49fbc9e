"""Turn the arguments of `--allow` and `--publish` into entries that add to a policy, and loosen none of its own.

`immure allow` and `immure publish` read theirs here too. `flag` is what an error calls the argument.
"""

import re
from typing import Any

from immure.errors import PolicyError
from immure.policy import NetworkGrant, Policy, hosts
from immure.policy.addresses import classify
from immure.policy.hosts import HostPattern
from immure.policy.sections.network import Published, deciding

Table = dict[str, Any]


def grant_of(flag: str, text: str) -> tuple[NetworkGrant, int | None]:
    """Read HOST[:PORT]. Returns its grant, and the port if one was given."""
    try:
        name, port = (text, None) if "/" in text else hosts.split_port(text.strip())
    except ValueError as error:
        raise PolicyError(f"{flag}: {error}") from None
    return _check(flag, {"network": [{"host": name, **({"ports": [port]} if port else {})}]}).network[0], port


def new_hosts(policy: Policy, asked: list[tuple[str, str]]) -> list[Table]:
    """Return `[[network]]` entries for the requested hosts and ports that the policy does not already grant.

    A new entry for something that the policy covers would override its rules for it.
    """
    ports: dict[str, list[int]] = {}
    for flag, text in asked:
        grant, port = grant_of(flag, text)
        if port is None and any(each.is_opened and each.host.covers(grant.host) for each in policy.network):
            continue  # The policy has rules for this host, and its other web port would be a way round them.
        taken = ports.setdefault(grant.host, [])
        taken += [each for each in grant.ports if each not in taken and not _is_covered(policy, grant.host, each)]
    return [{"host": str(host), "ports": numbers} for host, numbers in ports.items() if numbers]


def _is_covered(policy: Policy, host: str, port: int) -> bool:
    grant = deciding(policy.network, host, port)
    # `*` covers only public addresses, so an explicit address needs its own entry, unless that would bypass settings on
    # the `*` entry.
    adds_address = (
        grant and grant.host == "*" and hosts.as_address(host) and grant == NetworkGrant(grant.host, grant.ports)
    )
    return bool(grant and not adds_address)


def add_labels(policy: Policy, added: list[Table]) -> list[Table]:
    """Give new entries the policy's labels for their hosts. Returns any further entries that this needs."""
    for table in added:
        _keep_labels(policy, table)
    return _labelled_beneath(policy, added)


def _keep_labels(policy: Policy, table: Table) -> None:
    """Copy the policy's labels for a host to a flag's entry for it, since another port may serve the same data."""
    host = table["host"]
    if not all(deciding(policy.network, host, port) for port in table["ports"]):
        labels = {label for grant in policy.network if grant.host.covers(host) for label in grant.labels}
        table["labels"] = sorted(labels.union(table.get("labels", ())))


def _labelled_beneath(policy: Policy, added: list[Table]) -> list[Table]:
    """Return a labelled entry for each host that the policy labels and a flag's wildcard opens on another port.

    The labels cannot go on the wildcard: a host labelled private may also be sent private data, and that would then be
    true of every host that the wildcard matches.
    """
    tables = {NetworkGrant(HostPattern(table["host"]), tuple(table["ports"])): table for table in added}
    entries = []
    for host in dict.fromkeys(grant.host for grant in policy.network if grant.labels and _is_public(grant.host)):
        labels = {label for grant in policy.network if grant.host == host for label in grant.labels}
        for wider, table in tables.items():
            ports = [port for port in wider.ports if deciding([*policy.network, *tables], host, port) is wider]
            if ports and wider.host != host:
                entry = {"host": str(host), "ports": ports, "labels": sorted(labels.union(table.get("labels", ())))}
                entries.append(table | entry)
    return entries


def _is_public(host: str) -> bool:
    """Whether a wildcard can reach this host: it is a name, or a public address."""
    return not hosts.as_address(host) or classify(host) == "public"


def published_of(flag: str, text: str) -> Published:
    """Read [HOST_PORT:]PORT."""
    if not (found := re.fullmatch(r"(?:([0-9]{1,9}):)?([0-9]{1,9})", text.strip())):
        fix = "write PORT or HOST_PORT:PORT, as in 8080:3000; it is always TCP, on 127.0.0.1"
        raise PolicyError(f"{flag}: {text!r} is not a port", fix=fix)
    table = {"port": int(found[2]), **({"host_port": int(found[1])} if found[1] else {})}
    return _check(flag, {"publish": [table]}).publish[0]


def new_ports(policy: Policy, flag: str, published: list[str]) -> list[Table]:
    """Read each [HOST_PORT:]PORT. Returns `publish` entries for those that the policy lacks."""
    tables = []
    for text in dict.fromkeys(published):
        wanted = published_of(flag, text)
        table = {"port": wanted.port, **({"host_port": wanted.host_port} if wanted.host_port else {})}
        same = [each for each in policy.publish if each.port == wanted.port]
        if all(each.ports != wanted.ports for each in same):
            tables.append({**table, "labels": sorted({label for each in same for label in each.labels})})
    return tables


def _check(flag: str, data: Table) -> Policy:
    try:
        return Policy.from_dict(data, base="/")
    except PolicyError as error:
        raise PolicyError(f"{flag}: {error.message.split(': ', 2)[-1]}", fix=error.fix) from None
