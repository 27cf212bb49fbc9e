"""Refuse a policy that lists what the one above it lacks.

This gives the early, clear error. What keeps a child within its parent is that every request passes both.
"""

import itertools
from collections.abc import Iterator, Sequence

from immure.errors import PolicyError
from immure.policy import hosts
from immure.policy.model import WALLS, Limits, Policy
from immure.policy.network import NetworkGrant, deciding
from immure.policy.requests import RequestRule, unescape
from immure.policy.values import Label
from immure.text import did_you_mean

#: A key of the inner policy, and what is wrong with it. `{}` stands for the outer policy.
Excess = tuple[str, str]


def require_within(inner: Policy, outer: Policy, name: str, *, is_ceiling: bool = False) -> None:
    """`name` is what messages call `outer`. Under a ceiling, a person can be asked about the hosts that it has."""
    found = [*_tools(inner, outer), *_network(inner, outer), *_others(inner, outer), *_memory(inner, outer)]
    found += [*_servers(inner, outer), *_devices(inner, outer, is_ceiling=is_ceiling)]
    has_every_host = outer.asks_about_hosts or any(grant.host == "*" for grant in outer.network)
    if inner.asks_about_hosts and not (has_every_host or is_ceiling):
        found.append(("approvals.unlisted_hosts", "{} denies them"))
    for key, problem in found:
        raise PolicyError(f"{inner.source or 'policy'}: {key}: {problem.replace('{}', name)}")


def require_plain(inner: Policy, outer: Policy, *, repeating: Policy | None = None) -> None:
    """What runs or is trusted on the host, and who the agent is, are for the root task alone to say.

    `inner` may say again what `repeating` does.
    """
    said = repeating or Policy()
    notify = inner.approvals.notify if inner.approvals else ()
    is_new = notify and notify != (said.approvals.notify if said.approvals else ())
    found = [("approvals.notify", "a command")] if is_new else []
    is_own = inner.python.preload and (
        inner.python.executable != outer.python.executable or {*inner.python.preload} - {*outer.python.preload}
    )
    found += [("python.preload", "what is imported ahead")] * bool(is_own)
    found += [(f"mcp.{name}", "a server") for name, each in inner.mcp.items() if said.mcp.get(name) != each]
    found += [("attestation", "what is attested")] * (inner.attestation not in (None, outer.attestation))
    found += [("record.forward", "a command")] * (inner.record.forward not in ((), said.record.forward))
    for number, grant in enumerate(inner.network):
        for key, port in itertools.product(("address", "ca"), grant.ports):
            if getattr(grant, key) not in (None, getattr(deciding(said.network, grant.host, port), key, None)):
                found.append((f"network[{number}].{key}", "an address" if key == "address" else "an authority"))
    found += [
        (f"secrets.{name}", "a secret") for name, each in inner.secrets.items() if outer.secrets.get(name) != each
    ]
    for name, tool in inner.tools.items():
        checks = outer.tools[name].args.items() if name in outer.tools else ()
        hidden = {each for each, check in checks if check.hashed}
        for each in sorted({each for each, check in tool.args.items() if check.hashed} - hidden):
            found.append((f"tools.{name}.args.{each}.hashed", "what the record leaves out"))
    for key, what in found:
        raise PolicyError(
            f"{inner.source or 'policy'}: {key}: only a root task can define {what}",
            fix="leave it out: the root task's applies",
        )
    for key, problem in _secrets(inner, outer):
        raise PolicyError(f"{inner.source or 'policy'}: {key}: {problem}")
    if inner.agent != outer.agent:
        raise PolicyError(f"{inner.source or 'policy'}: agent: the task is `{outer.agent}`, and that cannot change")
    if inner.files.home and inner.files.home != outer.files.home:
        raise PolicyError(f"{inner.source or 'policy'}: files.home: the task above has no home `{inner.files.home}`")


def require_same_secrets(inner: Policy, outer: Policy, name: str) -> None:
    """Each comes from the same source, and goes to no other destination."""
    found = [f"secrets.{each}" for each, secret in inner.secrets.items() if outer.secrets.get(each) != secret]
    sites = [grant.site for grant in outer.devices]
    found += [f"devices[{number}].key" for number, grant in enumerate(inner.devices) if grant.site not in sites]
    for key in (*found, *(key for key, _ in _secrets(inner, outer))):
        raise PolicyError(f"{inner.source or 'policy'}: {key}: {name} does not have this secret, for this destination")


def _accepting(key: str, accepts: Sequence[Label], outer: Sequence[Label], given: Sequence[Label]) -> Iterator[Excess]:
    for label in set(accepts) - set(outer) - ({"private"} & set(given)):
        yield f"{key}.accepts", f"{{}} does not accept `{label}` here"


def _tools(inner: Policy, outer: Policy) -> Iterator[Excess]:
    for name, tool in inner.tools.items():
        if (above := outer.tools.get(name)) is None:
            yield f"tools.{name}", f"{{}} does not grant this tool{did_you_mean(name, outer.tools)}"
            continue
        if tool.operation != above.operation:
            yield f"tools.{name}.operation", f"in {{}} it is {above.operation}"
        if tool.vouches and not above.vouches:
            yield f"tools.{name}.vouches", "in {} it does not vouch"
        yield from _accepting(f"tools.{name}", tool.accepts, above.accepts, above.labels)


def _memory(inner: Policy, outer: Policy) -> Iterator[Excess]:
    for name, grant in inner.memory.items():
        for access in ("read", "write"):
            if getattr(grant, access) and not (name in outer.memory and outer.memory[name].covers(grant, access)):
                yield f"memory.{name}.{access}", "{} does not grant this"


def _servers(inner: Policy, outer: Policy) -> Iterator[Excess]:
    """A server's sandbox is bounded as any other. This is for what passes between it and the client."""
    for name, server in inner.mcp.items():
        above = outer.mcp.get(name)
        if above and (above.command, above.image) != (server.command, server.image):
            yield f"mcp.{name}.command", "in {} this server has another command or image"
        for key in ("resources", "prompts", "may_ask", "accepts"):
            for extra in sorted(set(getattr(server, key)) - set(getattr(above, key, ()))):
                yield f"mcp.{name}.{key}", f"{{}} does not list `{extra}` for this server"
        for label in sorted(set(above.labels if above else ()) - set(server.labels)):
            yield f"mcp.{name}.labels", f"in {{}} it is labelled `{label}`"


def _devices(inner: Policy, outer: Policy, *, is_ceiling: bool) -> Iterator[Excess]:
    """What it may do with them is compared as tools. A ceiling may leave the site, or the key, to the task."""
    above = {grant.thing: grant for grant in outer.devices}
    for number, grant in enumerate(inner.devices):
        if (other := above.get(grant.thing)) is None:
            yield f"devices[{number}]", f"{{}} does not grant `{grant.thing}`"
        elif grant.gateway and (other.gateway not in (None, grant.gateway) if is_ceiling else other.site != grant.site):
            yield f"devices[{number}].gateway", "{} has another site or key for it"


def _network(inner: Policy, outer: Policy) -> Iterator[Excess]:
    for number, grant in enumerate(inner.network):
        for port in grant.ports:
            if (above := deciding(outer.network, grant.host, port)) is None:
                yield f"network[{number}]", f"{{}} does not grant {hosts.with_port(grant.host, port)}"
            else:
                yield from _grant(f"network[{number}]", grant, above)
    published = {each.ports: each for each in outer.publish}
    for number, each in enumerate(inner.publish):
        if (offered := published.get(each.ports)) is None:
            yield f"publish[{number}]", f"{{}} does not publish port {each.port}"
        else:
            yield from _accepting(f"publish[{number}]", each.accepts, offered.accepts, offered.labels)


def _grant(key: str, grant: NetworkGrant, above: NetworkGrant) -> Iterator[Excess]:
    yield from _accepting(key, grant.accepts, above.accepts, above.labels)
    if grant.address and grant.address != above.address and not above.private_addresses:
        yield f"{key}.address", "{} does not allow this address"
    # `*` is every public host, and a grant that spells an address out trusts it whatever its kind.
    if hosts.as_address(grant.host) and above.host == "*" and not above.private_addresses:
        yield f"{key}.host", "{} does not name this address"
    if grant.private_addresses and not above.private_addresses:
        yield f"{key}.private_addresses", "{} does not set it"
    if grant.allow_foreign_credentials and above.secret and not above.allow_foreign_credentials:
        yield f"{key}.allow_foreign_credentials", "{} does not set it"
    for name in ("allow", "ask") if above.has_rules else ():
        for rule in getattr(grant, name) or ():
            if not _is_covered(rule, (*(above.allow or ()), *(above.ask or ()))):
                yield f"{key}.{name}", f'no rule of {{}} covers "{rule}"'


def _is_covered(rule: RequestRule, others: Sequence[RequestRule]) -> bool:
    """The rule is tried as a request, with each `**` as one segment and as more than another rule spells out."""
    method, _, path = rule.partition(" ")
    parts = path.encode().split(b"/")[1:]
    longest = max((each.count("/") for each in others), default=0)
    for count in (1, longest + 1):
        segments = [unescape(part) for part in parts for _ in range(count if part == b"**" else 1)]
        if not any(each.matches(method, segments) for each in others):
            return False
    return True


def _secrets(inner: Policy, outer: Policy) -> Iterator[Excess]:
    for number, grant in enumerate(inner.network):
        for port in grant.ports:
            above = deciding(outer.network, grant.host, port)
            for name in set(grant.secret) - set(above.secret if above else ()):
                yield f"network[{number}].secret", f"the task above cannot use {name} here"


def _others(inner: Policy, outer: Policy) -> Iterator[Excess]:
    if inner.image not in (None, outer.image):
        yield "image", "{} does not have this image"
    for variable in inner.env.passed:
        if variable not in outer.env.passed or variable in outer.env.set:
            yield "env.pass", f"{{}} does not pass {variable}"
    least = outer.weakest_wall
    for key in ("isolation", "min_isolation"):
        if (wall := getattr(inner, key)) and WALLS.index(wall) < WALLS.index(least):
            yield key, f"{{}} accepts no wall weaker than `{least}`"
    if least == "microvm" and inner.vm.emulate and not outer.vm.emulate:
        yield "vm.emulate", "{} does not accept emulation"
    for name in Limits.__struct_fields__:
        if (getattr(inner.limits, name) or 0) > (getattr(outer.limits, name) or float("inf")):
            yield f"limits.{name}", "it is more than {} allows"
