"""A policy's reach, as plain data."""

import math
import os
import sys
from collections.abc import Iterator, Mapping, Sequence

import msgspec

from immure.api import lineage
from immure.egress import terms
from immure.gate import Denial, Scope
from immure.policy import NetworkGrant, Policy
from immure.policy.model import usual_limits
from immure.policy.network import matching
from immure.policy.requirement import required
from immure.policy.tools import Argument, Tool, ToolBudget
from immure.radius import files
from immure.radius.files import Files

FORMAT_VERSION = 1


class Host(msgspec.Struct, frozen=True):
    host: str
    ports: tuple[int, ...]
    #: None means anything, in any protocol.
    allow: tuple[str, ...] | None
    ask: tuple[str, ...]
    secrets: tuple[str, ...]
    address: str | None
    private_addresses: bool
    labels: tuple[str, ...]
    #: With the labels that it accepts because it gives them.
    accepts: tuple[str, ...]
    most_requests: int | None
    most_upload: int | None
    #: What the site's ceiling allows here, where that has rules of its own.
    ceiling: tuple[str, ...] | None = None


class Port(msgspec.Struct, frozen=True):
    port: int
    host_port: int
    labels: tuple[str, ...]
    accepts: tuple[str, ...]


class Credential(msgspec.Struct, frozen=True):
    name: str
    source: str
    ttl: float | None


class Function(msgspec.Struct, frozen=True):
    name: str
    operation: str
    checks: dict[str, str]
    labels: tuple[str, ...]
    accepts: tuple[str, ...]
    asks: bool
    vouches: bool
    trusted: tuple[str, ...]
    most_calls: int | None
    rates: tuple[str, ...]
    #: For each numeric argument, the most that it can add up to over the task. None means that nothing bounds that.
    most_spent: dict[str, float | None]


class HostCommand(msgspec.Struct, frozen=True):
    key: str
    argv: tuple[str, ...]
    folder: str


class Rule(msgspec.Struct, frozen=True):
    name: str
    asks: bool
    text: str


class Flag(msgspec.Struct, frozen=True):
    kind: str
    message: str
    is_severe: bool = True


class Remembering(msgspec.Struct, frozen=True):
    namespace: str
    read: bool
    write: bool
    shared: bool


class Device(msgspec.Struct, frozen=True):
    """Its readings and actions are among the tools."""

    thing: str
    gateway: str | None
    tools: tuple[str, ...]


class Fronted(msgspec.Struct, frozen=True):
    """An MCP server."""

    name: str
    command: tuple[str, ...]
    resources: tuple[str, ...]
    prompts: tuple[str, ...]
    may_ask: tuple[str, ...]
    labels: tuple[str, ...]
    sandbox: "Radius"


class Radius(msgspec.Struct, kw_only=True):
    format: int = FORMAT_VERSION
    policy: str | None
    ceiling: str | None
    agent: str
    isolation: str
    may_be_emulated: bool = False
    #: Its name, which is not looked up. None means the host's programs.
    image: str | None = None
    #: None means no limit.
    limits: dict[str, float | None]
    files: Files
    #: The caller's variables whose values go inside.
    variables: tuple[str, ...]
    network: list[Host]
    asks_about_hosts: bool
    publish: list[Port]
    credentials: list[Credential]
    tools: list[Function]
    rules: list[Rule]
    host_commands: list[HostCommand]
    #: Whether the policy says that somebody will answer questions.
    has_approvals: bool
    quarantine_after: int | None
    #: "software", "any", "tpm" or "confidential": what the policy requires, and a task does not start without.
    assurance: str = "software"
    allows_emulator: bool = False
    memory: list[Remembering] = []
    servers: list[Fronted] = []
    devices: list[Device] = []
    flags: list[Flag] = []
    #: What waits for a person.
    approvals: list[str] = []


def measure(policy: Policy) -> Radius:
    """Raises `PolicyError` where a task would not start under the site's ceiling."""
    scope = Scope(policy, ceilings=lineage.ceilings_over(policy))
    policies = [layer.policy for layer in scope.layers]
    commands = [
        *host_commands(policy),
        *(each for each in host_commands(policies[-1]) if scope.ceilings and each.key == "record.forward"),
    ]
    named = [os.path.join(each.folder, word) for each in commands for word in each.argv["/" not in each.argv[0] :]]
    reach = files.on_this_machine(policy, scope.layers[1:], [path for path in named if os.path.isfile(path)])
    given = {path: labels for labels, path in lineage.file_labels(scope)}
    attestation = required(policy, scope.ceilings)
    return Radius(
        assurance=attestation.require if attestation else "software",
        allows_emulator=bool(attestation and attestation.allow_emulator and attestation.require != "confidential"),
        policy=policy.source,
        ceiling=scope.ceilings[0].source if scope.ceilings else None,
        agent=policy.agent,
        isolation=policy.isolation,
        may_be_emulated=policy.may_be_emulated,
        image=policy.image and str(policy.image),
        limits=limits(lineage.limits_of([policy], scope.ceilings)),
        files=_with_labels(reach, given) if scope.ceilings else reach,
        variables=variables(policy),
        network=[host for grant in policy.network for host in _hosts(scope, grant)],
        asks_about_hosts=policy.asks_about_hosts,
        publish=[Port(*each.ports, each.labels, _accepted(each.accepts, each.labels)) for each in policy.publish],
        credentials=[Credential(name, str(each.source), each.ttl) for name, each in policy.secrets.items()],
        tools=[_function(name, [_with_servers_labels(each, name) for each in policies]) for name in policy.tools],
        rules=[rule for each in policies for rule in rules(each)],
        host_commands=commands,
        has_approvals=policy.approvals is not None,
        quarantine_after=_least([each.quarantine.denials for each in policies]),
        memory=[Remembering(name, each.read, each.write, each.shared) for name, each in policy.memory.items()],
        devices=[Device(each.thing, each.gateway, tuple(dict(each.tools()))) for each in policy.devices],
        servers=[
            Fronted(
                name,
                each.command,
                each.resources,
                each.prompts,
                each.may_ask,
                each.labels,
                measure(policy.of_server(name)),
            )
            for name, each in policy.mcp.items()
        ],
    )


def _with_labels(reach: Files, given: Mapping[str, Sequence[str]]) -> Files:
    for places in (reach.read, reach.write):
        for number, place in enumerate(places):
            overlapping = [
                label
                for path, labels in given.items()
                for label in labels
                if files.overlap(os.path.realpath(path), place.path)
            ]
            places[number] = msgspec.structs.replace(place, labels=tuple(sorted({*place.labels, *overlapping})))
    return reach


def limits(asked: msgspec.Struct) -> dict[str, float | None]:
    usual = usual_limits() if sys.platform != "win32" else {}
    found = {name: value or usual.get(name) for name, value in msgspec.structs.asdict(asked).items()}
    return {name: value and (int(value) if isinstance(value, int) else float(value)) for name, value in found.items()}


def variables(policy: Policy) -> tuple[str, ...]:
    return tuple(name for name in policy.env.passed if name not in policy.env.set)


def host_commands(policy: Policy) -> Iterator[HostCommand]:
    for name, secret in policy.secrets.items():
        for key in ("command", "revoke"):
            if argv := getattr(secret.source, key):
                yield HostCommand(f"secrets.{name}.from.{key}", argv, secret.source.folder or "/")
    if policy.approvals and policy.approvals.notify:
        yield HostCommand("approvals.notify", policy.approvals.notify, policy.approvals.folder or "/")
    if policy.record.forward:
        yield HostCommand("record.forward", policy.record.forward, policy.record.folder or "/")


def rules(policy: Policy) -> list[Rule]:
    if not policy.rules:
        return []
    from immure.policy import cedar

    return [Rule(rule.name, rule.asks, rule.text) for rule in cedar.check(policy.rules, policy.tools).rules]


def _accepted(accepts: Sequence[str], gives: Sequence[str]) -> tuple[str, ...]:
    return tuple(sorted({*accepts, *({"private"} & set(gives))}))


def _least(values: Sequence[int | None]) -> int | None:
    return min((int(each) for each in values if each is not None), default=None)


def _hosts(scope: Scope, grant: NetworkGrant) -> Iterator[Host]:
    """One row for the grant, or more where other entries make its ports differ."""
    rows: dict[Host, list[int]] = {}
    for port in grant.ports:
        found = terms.for_destination(scope, grant.host, port)
        if isinstance(found, Denial):
            continue
        ceiling = found.each[0].grant if scope.ceilings else None
        # The ceiling may have narrower entries beneath a wildcard, and those may accept more.
        bounding = found.each[-1:] if "*" in grant.host else found.each
        own = {label for each in matching(scope.policy.network, grant.host, port) for label in each.labels}
        row = Host(
            host=grant.host,
            ports=(),
            allow=(grant.allow or ()) if grant.has_rules else None,
            ask=grant.ask or (),
            secrets=grant.secret,
            address=found.grant.address,
            private_addresses=grant.private_addresses,
            labels=tuple(sorted(own | found.gives)),
            accepts=tuple(
                label
                for label in ("private", "untrusted")
                if all(label in _accepted(term.grant.accepts, [*term.gives]) for term in bounding)
            ),
            most_requests=_least([term.grant.budget.requests for term in bounding]),
            most_upload=_least([term.grant.budget.upload for term in bounding]),
            ceiling=(*(ceiling.allow or ()), *(ceiling.ask or ())) if ceiling and ceiling.has_rules else None,
        )
        rows.setdefault(row, []).append(port)
    return (msgspec.structs.replace(row, ports=tuple(ports)) for row, ports in rows.items())


def _with_servers_labels(policy: Policy, name: str) -> Tool:
    tool = policy.tools[name]
    return msgspec.structs.replace(tool, labels=(*tool.labels, *policy.labels_of_server(name)))


def _function(name: str, tools: list[Tool]) -> Function:
    labels = sorted({label for tool in tools for label in tool.labels})
    calls = _least([tool.budget.calls for tool in tools if not tool.budget.per])
    numeric = [name for tool in tools for name, kind in tool.kinds().items() if kind == "number"]
    checks: dict[str, str] = {}
    for argument, check in (each for tool in tools for each in tool.args.items()):
        checks[argument] = "; ".join(dict.fromkeys(filter(None, (checks.get(argument), _described(check)))))
    return Function(
        name=name,
        operation=tools[0].operation,
        checks={argument: text for argument, text in checks.items() if text},
        labels=tuple(labels),
        accepts=tuple(sorted(set.intersection(*({*_accepted(tool.accepts, labels)} for tool in tools)))),
        asks=any(tool.ask for tool in tools),
        vouches=all(tool.vouches for tool in tools),
        trusted=tuple(dict.fromkeys(name for tool in tools for name, check in tool.args.items() if check.trusted)),
        most_calls=calls,
        rates=tuple(dict.fromkeys(rate for tool in tools for rate in _rates(tool.budget))),
        most_spent={each: _most_spent(each, tools, calls) for each in numeric if tools[0].operation != "read"},
    )


def _rates(budget: ToolBudget) -> Iterator[str]:
    yield from [str(budget.rate)] * bool(budget.rate)
    for what, most in {"calls": budget.calls, **budget.sum}.items() if budget.per else ():
        yield from [f"{most} {what}/{budget.per:g}s"] * (most is not None)


def _most_spent(name: str, tools: list[Tool], calls: int | None) -> float | None:
    """By a budget on the sum, or by the number of calls and the largest value that one can have."""
    bounds = [tool.budget.sum[name] for tool in tools if name in tool.budget.sum and not tool.budget.per]
    for check in (tool.args[name] for tool in tools if name in tool.args):
        numbers = [each for each in check.choices or () if isinstance(each, int | float)]
        each_call = min(math.inf if check.max is None else check.max, max(numbers, default=math.inf))
        if calls is not None and each_call < math.inf:
            bounds.append(calls * max(each_call, 0) * (check.max_items or 1))
    return 0 if calls == 0 else min(bounds, default=None)


def _described(check: Argument) -> str:
    said = [
        check.type,
        check.min is not None and f"at least {check.min}",
        check.max is not None and f"at most {check.max}",
    ]
    said += [check.choices is not None and f"one of {', '.join(map(repr, check.choices))}"]
    said += [check.pattern is not None and f"matches {check.pattern}", check.beneath and f"beneath {check.beneath}"]
    said += [check.max_length is not None and f"at most {check.max_length} characters"]
    said += [check.max_items is not None and f"at most {check.max_items} items", check.trusted and "trusted"]
    return ", ".join(str(each) for each in said if each)
