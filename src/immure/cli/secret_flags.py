"""`--secret NAME=HOST`."""

import os
from typing import Any

from immure.errors import PolicyError
from immure.policy import NetworkGrant, Policy, hosts
from immure.policy.network import deciding
from immure.policy.secrets import AWS_KEY_ID, AWS_SESSION
from immure.policy.values import VariableName

_EXAMPLE = "write it like `--secret GH_TOKEN=github.example.com`"


def attach(data: dict[str, Any], text: str, filed: Policy) -> None:
    """Lease a variable of the caller's to a host. Whatever rules the host already has stay in force."""
    name, wanted, has_port = _parse(text)
    grants = [Policy.from_dict({"network": [_bare(table)]}, base="/").network[0] for table in data["network"]]
    ports = list(wanted.ports) if has_port else _ports_of(wanted.host, grants) or list(wanted.ports)
    if name in filed.secrets:
        if not all((grant := deciding(filed.network, wanted.host, port)) and name in grant.secret for port in ports):
            raise PolicyError(f"--secret: {filed.source} says where {name} works, and no flag loosens a policy's grant")
        return
    data.setdefault("secrets", {})[name] = {"from": f"env:{name}"}
    by_grant: dict[NetworkGrant | None, list[int]] = {}
    for port in ports:
        by_grant.setdefault(deciding(grants, wanted.host, port), []).append(port)
    for grant, numbers in by_grant.items():
        table = _own_entry(data["network"], grants, grant, wanted.host, numbers)
        table["secret"] = list(dict.fromkeys([*table.get("secret", ()), name]))


def _ports_of(host: str, grants: list[NetworkGrant]) -> list[int]:
    """Those of its own entries, or else of the rules that cover it: any other port would be a way round them."""
    own = [grant for grant in grants if grant.host == host]
    ruling = [grant for grant in grants if grant.is_opened and grant.host.covers(host)]
    return list(dict.fromkeys(port for grant in own or ruling for port in grant.ports))


def _parse(text: str) -> tuple[str, NetworkGrant, bool]:
    """No error repeats the text: it may be a value, given by mistake."""
    name, _, place = text.partition("=")
    if name in (AWS_KEY_ID, AWS_SESSION):
        raise PolicyError(
            f"--secret: {name} comes with its key", fix="give `--secret AWS_SECRET_ACCESS_KEY=HOST` alone"
        )
    is_expanded = name and name not in os.environ and name in os.environ.values()  # As by `--secret $TOKEN=HOST`.
    if not place or is_expanded or place.strip() == os.environ.get(name, "").strip():
        raise PolicyError("--secret takes a variable's name and a host, not the value", fix=_EXAMPLE)
    try:
        host, port = hosts.split_port(place.strip())
        grant = Policy.from_dict({"network": [{"host": host, **({"ports": [port]} if port else {})}]}, base="/")
        return str(VariableName.read(name)), grant.network[0], port is not None
    except (ValueError, PolicyError):
        raise PolicyError("--secret takes a variable's name and a host; localhost needs a port", fix=_EXAMPLE) from None


def _bare(table: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key != "secret"}


def _own_entry(
    tables: list[dict[str, Any]], grants: list[NetworkGrant], grant: NetworkGrant | None, host: str, ports: list[int]
) -> dict[str, Any]:
    """The entry for exactly this host and these ports, split off from a wider one if need be."""
    wider = tables[grants.index(grant)] if grant else {}
    if grant and grant.host == host:
        if set(grant.ports) == set(ports):
            return wider
        wider["ports"] = [port for port in grant.ports if port not in ports]
    if grant and "budget" in wider:
        raise PolicyError(
            f"--secret: {host} shares a budget with the rest of the entry for {grant.host}, and a flag cannot split it",
            fix="give the secret in the policy",
        )
    tables.append({**wider, "host": str(host), "ports": ports})
    return tables[-1]
