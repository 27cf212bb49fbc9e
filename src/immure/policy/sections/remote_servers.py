"""What follows from `url` and `secret` under `[mcp.NAME]`: the server's one network grant, and its secret."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from immure.policy import hosts
from immure.policy.hosts import HostPattern
from immure.policy.sections.network import NetworkGrant, deciding
from immure.policy.sections.servers import Server


def grants_of(server: Server) -> tuple[NetworkGrant, ...]:
    """Return a server's network grants. A remote one's reach its URL alone, and its `network` may say by what way."""
    url, secret, given = server.url, server.secret, server.network
    if url is None:
        return given
    host, port = url.parts.host, url.parts.port
    entry = deciding(given, host, port) or NetworkGrant(HostPattern(host))
    if any(
        each is not entry or each.has_rules or each.secret or each.labels or each.accepts or each.tls for each in given
    ):
        raise ValueError(
            f"with `url`, `network` is one entry for {hosts.with_port(host, port)}, "
            "which may set `address`, `private_addresses`, `ca` and `budget`"
        )
    grant = msgspec.structs.replace(
        entry,
        host=HostPattern(host),
        ports=(port,),
        allow=url.rules(),
        secret=(secret,) if secret else (),
        accepts=server.accepts,
    )
    return (grant,)


def accepting_every_label(grants: Sequence[NetworkGrant]) -> tuple[NetworkGrant, ...]:
    """Return the grants under which a remote server's messages are sent.

    The gate has weighed the labels for each call, resource and prompt already. Asking again for its HTTP request would
    also hold up the lists of tools, which carry no data. A ceiling's own entry for the host still applies.
    """
    return tuple(msgspec.structs.replace(each, accepts=("private", "untrusted")) for each in grants)


def hand_out_secrets(policy: dict[str, Any]) -> None:
    """Define each server's `secret` in that server's own table, in a policy's data that is not yet checked.

    The definition is the server's own, or else the policy's, or else the caller's variable of that name. A secret of
    the policy's that only servers use leaves the policy, so that the gateway's sandbox gets no placeholder for it.
    """
    servers, shared = policy.get("mcp"), policy.get("secrets", {})
    if not (isinstance(servers, Mapping) and isinstance(shared, Mapping)):
        return
    handed_out = set()
    for name, server in servers.items():
        if isinstance(server, Mapping) and isinstance(secret := server.get("secret"), str) and "secrets" not in server:
            own = {secret: shared.get(secret, {"from": f"env:{secret}"})}
            policy["mcp"] = {**policy["mcp"], name: {**server, "secrets": own}}
            handed_out.add(secret)
    if unused := handed_out.intersection(shared) - _named_in(policy.get("network")):
        policy["secrets"] = {name: each for name, each in shared.items() if name not in unused}


def _named_in(network: object) -> set[str]:
    """Return the secrets that `[[network]]` entries name."""
    entries = network if isinstance(network, list | tuple) else ()
    values = [entry.get("secret") for entry in entries if isinstance(entry, Mapping)]
    return {str(name) for value in values for name in (value if isinstance(value, list | tuple) else [value])}
