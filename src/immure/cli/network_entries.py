"""Change what a policy's `[[network]]` tables say about one host, and leave the rest of each entry as it is."""

from typing import Any

from immure.errors import PolicyError
from immure.policy import NetworkGrant, Policy
from immure.policy.sections.network import deciding

Table = dict[str, Any]


def grants_of(tables: list[Table]) -> list[NetworkGrant]:
    """Parse `[[network]]` tables, leaving out `secret`: it refers to a section that these tables do not include."""
    bare = ({key: value for key, value in table.items() if key != "secret"} for table in tables)
    return [Policy.from_dict({"network": [table]}, base="/").network[0] for table in bare]


def own_entries(tables: list[Table], host: str, ports: list[int], flag: str) -> list[Table]:
    """Return entries for exactly this host and these ports, split off from wider ones or added as need be."""
    grants = grants_of(tables)
    by_grant: dict[NetworkGrant | None, list[int]] = {}
    for port in ports:
        by_grant.setdefault(deciding(grants, host, port), []).append(port)
    entries = []
    for grant, numbers in by_grant.items():
        wider = tables[grants.index(grant)] if grant else {}
        if grant and grant.host == host:
            if set(grant.ports) == set(numbers):
                entries.append(wider)
                continue
            wider["ports"] = [port for port in grant.ports if port not in numbers]
        if grant and "budget" in wider:
            raise PolicyError(
                f"{flag}: {host} shares a budget with the rest of the entry for {grant.host}, "
                "and a flag cannot split it",
                fix="say it in the policy",
            )
        tables.append({**wider, "host": str(host), "ports": numbers})
        entries.append(tables[-1])
    return entries
