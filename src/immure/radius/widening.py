"""Every way in which one policy allows what another did not. What cannot be shown to be no wider counts as wider."""

import math
import os
import re
from collections.abc import Iterator, Sequence

from immure.errors import PolicyError
from immure.policy import NetworkGrant, Policy, hosts
from immure.policy.model import WALLS
from immure.policy.network import Published, deciding, matching
from immure.policy.requirement import required
from immure.policy.tools import Argument, Tool
from immure.radius import files, hazards, model
from immure.tools.arguments import LONGEST_MATCHED

_Labelled = NetworkGrant | Published | Tool

_LEVELS = ("out of reach", "readable", "writable")
_TOKEN = re.compile(r'//[^\n]*|"(?:[^"\\]|\\.)*"|\w+|\S', re.DOTALL)


def widenings(new: Policy, old: Policy) -> list[str]:
    parts = (_files, _file_labels, _network, _shared_budgets, _published, _secrets, _tools, _image, _others)
    return list(
        dict.fromkeys(line for part in (*parts, _memory, _servers, _attestation, _devices) for line in part(new, old))
    )


def _attestation(new: Policy, old: Policy) -> Iterator[str]:
    now, before = required(new, ()), required(old, ())
    if before and (not now or before.require not in ("any", now.require)):
        yield f"it no longer requires attestation{f' of the kind `{before.require}`' * bool(now)}"
    elif before and now and (now.allow_emulator > before.allow_emulator or set(before.pcrs) - set(now.pcrs)):
        yield "its attestation now accepts an emulator, or covers fewer PCRs"


def _devices(new: Policy, old: Policy) -> Iterator[str]:
    """What it may do with them is compared as tools."""
    before = {grant.thing: grant.site for grant in old.devices}
    for grant in new.devices:
        if before.get(grant.thing) != grant.site:
            yield (
                f"it has the device {grant.thing}, at another site or with another key"
                if grant.thing in before
                else f"it has the device {grant.thing}"
            )


def _memory(new: Policy, old: Policy) -> Iterator[str]:
    for name, grant in new.memory.items():
        for access in ("read", "write"):
            if getattr(grant, access) and not (name in old.memory and old.memory[name].covers(grant, access)):
                yield f"it can now {access} the {'shared ' * grant.shared}memory {name}"


def _servers(new: Policy, old: Policy) -> Iterator[str]:
    yield from (f"the gateway now offers {name}" for name in new.gateway.tools if name not in old.gateway.tools)
    for name, server in new.mcp.items():
        if (before := old.mcp.get(name)) is None or before.command != server.command:
            yield f"the server {name} is new, or has another command"
            continue
        yield from (f"for the server {name}, {line}" for line in widenings(new.of_server(name), old.of_server(name)))
        if "private" in server.labels and "private" not in before.labels:
            yield f"the server {name} now accepts private data"
        for key in ("resources", "prompts", "may_ask", "accepts"):
            added = [each for each in getattr(server, key) if each not in getattr(before, key)]
            yield from (f"the server {name} now has `{each}` in `{key}`" for each in added)
        yield from (
            f"the server {name} is no longer labelled {each}" for each in before.labels if each not in server.labels
        )


def _image(new: Policy, old: Policy) -> Iterator[str]:
    if new.image != old.image:
        now, before = (f"the image {each.image}" if each.image else "the host's programs" for each in (new, old))
        yield f"it has {now}; it had {before}"
    elif new.user != old.user:
        yield f"it runs as {new.user or 'the default user'}; it ran as {old.user or 'the default user'}"


def _rises(new: float | None, old: float | None) -> bool:
    """None is no bound."""
    return (math.inf if new is None else new) > (math.inf if old is None else old)


def _gives(policy: Policy, label: str) -> bool:
    """A kept home and memory have whatever labels earlier tasks left in them, and a server may bring any."""
    grants: list[_Labelled] = [*policy.network, *policy.publish, *policy.tools.values()]
    inherits = (
        policy.files.home or policy.mcp or policy.is_a_servers or any(each.read for each in policy.memory.values())
    )
    return bool(inherits) or label in _at_the_start(policy) or any(label in each.labels for each in grants)


def _at_the_start(policy: Policy) -> set[str]:
    grants = (policy.workspace, *policy.files.read, *policy.files.write)
    return {label for each in grants if each for label in each.labels}


def _flow(
    what: str, gives: tuple[Sequence[str], ...], accepts: tuple[Sequence[str], ...], old: Policy
) -> Iterator[str]:
    """Each pair is the new and the old. What gives private data accepts it too, from any source."""
    for label in sorted(set(gives[1]) - set(gives[0])):
        yield f"{what} is no longer labelled {label}"
    now, before = ({*accepted, *({"private"} & set(given))} for accepted, given in zip(accepts, gives, strict=True))
    for label in sorted(now - before):
        if label in accepts[0] or _gives(old, label):
            yield f"{what} now accepts {label} data"


def _reach(policy: Policy) -> files.Files:
    """An old policy may no longer start on this machine."""
    try:
        return files.on_this_machine(policy, (), ())
    except PolicyError:
        return files.as_written(policy)


def _files(new: Policy, old: Policy) -> Iterator[str]:
    now, before = _reach(new), _reach(old)
    places = [place.path for reach in (now, before) for place in (*reach.write, *reach.read)]
    loaded = {os.path.realpath(path) for path in old.loaded_files()}
    for path in dict.fromkeys((*places, *before.hidden, *(each for each in before.guarded if each not in loaded))):
        if now.level(path) > before.level(path):
            yield f"{path} is now {_LEVELS[now.level(path)]}; it was {_LEVELS[before.level(path)]}"
        elif now.level(path) == 2 and before.holds(path) and not now.holds(path):
            yield f"changes to {path} are no longer held for review"
    # Another machine may show what this one does not, and `hide` binds a tool's `beneath` too.
    beneath = [str(check.beneath) for tool in new.tools.values() for check in tool.args.values() if check.beneath]
    shown, hidden = [*hazards.SYSTEM, *map(os.path.realpath, beneath)], files.as_written(new).hidden
    for path in files.as_written(old).hidden:
        is_hidden = any(files.within(path, each) for each in hidden)
        if not (is_hidden or now.level(path)) and any(files.overlap(path, each) for each in shown):
            yield f"{path} is no longer hidden"
    for path in sorted({place.path for place in now.write} - {place.path for place in before.write}):
        if hazards.is_trusted_by_name(path) and before.level(path) == 2:
            yield f"{path} is named, which lifts its guard"
    if now.kept_home not in (None, before.kept_home):
        yield f"it has the kept home `{now.kept_home}`"


def _file_labels(new: Policy, old: Policy) -> Iterator[str]:
    """These hold from the start, over all that the task has. So even to drop a labelled grant can spare a question."""
    now, before = files.as_written(new), files.as_written(old)
    paths = [place.path for place in (*now.write, *now.read)]
    for label in sorted(_at_the_start(old) - _at_the_start(new)):
        labelled = [place.path for place in (*before.write, *before.read) if label in place.labels]
        kept = [path for path in labelled if any(files.overlap(path, each) for each in paths)]
        yield from (f"{path} is no longer labelled {label}" for path in kept)
        freed = [*_held_by(label, new), *(rule.name for rule in model.rules(new) if f'"{label}"' in rule.text)]
        if freed and not kept:
            yield f"the task no longer starts labelled {label}, which frees {', '.join(freed)}"


def _held_by(label: str, policy: Policy) -> list[str]:
    named: list[tuple[str, _Labelled]]
    if label == "private":
        named = [(each.host, each) for each in policy.network]
        named += [*((f"port {each.port}", each) for each in policy.publish), *policy.tools.items()]
        return [name for name, each in named if label not in (*each.accepts, *each.labels)]
    named = [(each.host, each) for each in policy.network if each.secret]
    named += [(name, tool) for name, tool in policy.tools.items() if tool.operation != "read"]
    return [name for name, each in named if label not in each.accepts]


def _destinations(new: Policy, old: Policy) -> Iterator[tuple[str, int, NetworkGrant | None, NetworkGrant | None]]:
    """Whether a grant decides can only change at a pattern that one of the two policies has."""
    for host, port in dict.fromkeys((each.host, port) for each in (*new.network, *old.network) for port in each.ports):
        yield host, port, deciding(new.network, host, port), deciding(old.network, host, port)


def _network(new: Policy, old: Policy) -> Iterator[str]:
    for host, port, now, before in _destinations(new, old):
        place = hosts.with_port(host, port)
        if now and (not before or (before.host == "*" and now.host == host and hosts.as_address(host))):
            yield f"{place} can now be reached"
        elif now and before:
            given = (
                [label for each in matching(policy.network, host, port) for label in each.labels]
                for policy in (new, old)
            )
            yield from _flow(host, tuple(given), (now.accepts, before.accepts), old)
            yield from (f"{host}: {change}" for change in _grant(now, before))
        elif before and new.asks_about_hosts and _restricts(before) and not hosts.is_loopback(host):
            yield f"{place} can now be approved, without the rules, budget and labels that it had"
    if new.asks_about_hosts and not old.asks_about_hosts:
        yield "a person can now approve any other public host"


def _restricts(grant: NetworkGrant) -> bool:
    return bool(grant.is_opened or grant.labels or grant.budget.upload is not None)


def _shared_budgets(new: Policy, old: Policy) -> Iterator[str]:
    """Each entry has its own budget, so two that take the place of one can spend both."""
    heirs: dict[NetworkGrant, set[NetworkGrant]] = {}
    for _, _, now, before in _destinations(new, old):
        if now and before:
            heirs.setdefault(before, set()).add(now)
    for before, grants in heirs.items():
        for name in ("requests", "upload"):
            amounts = [getattr(grant.budget, name) for grant in grants]
            if _rises(None if None in amounts else sum(amounts), getattr(before.budget, name)):
                yield f"{before.host}: its {name} budget is larger, or gone"


def _grant(now: NetworkGrant, before: NetworkGrant) -> Iterator[str]:
    yield from (f"the secret {name} now works there" for name in now.secret if name not in before.secret)
    if now.address != before.address:
        yield f"it now leads to {now.address or 'whatever its name resolves to'}"
    if now.ca not in (None, before.ca):
        yield f"the authority {now.ca} is now trusted"
    for key in ("private_addresses", "allow_foreign_credentials"):
        yield from [f"`{key}` is now set"] * (getattr(now, key) and not getattr(before, key))
    if before.secret and not now.secret and not (before.allow_foreign_credentials and now.is_opened):
        yield "without a secret of its own, it takes anybody's credentials"
    if before.has_rules and not now.has_rules:
        yield "every request is now allowed"
    elif before.has_rules:
        allowed, asked = before.allow or (), before.ask or ()
        for rule in now.allow or ():
            is_asked = any(each.covers(rule) for each in now.ask or ())
            if not any(each.covers(rule) for each in (*allowed, *(asked if is_asked else ()))):
                yield f'"{rule}" is now allowed'
        for rule in now.ask or ():
            yield from [f'"{rule}" can now be approved'] * (not any(each.covers(rule) for each in (*allowed, *asked)))
        for rule in asked:
            still = any(each.covers(rule) for each in now.ask or ())
            yield from [f'"{rule}" no longer asks'] * (not still and any(map(rule.may_overlap, now.allow or ())))


def _published(new: Policy, old: Policy) -> Iterator[str]:
    earlier = {each.ports: each for each in old.publish}
    for now in new.publish:
        if before := earlier.get(now.ports):
            yield from _flow(f"port {now.port}", (now.labels, before.labels), (now.accepts, before.accepts), old)
        else:
            yield f"port {now.port} is now published"


def _secrets(new: Policy, old: Policy) -> Iterator[str]:
    for name, now in new.secrets.items():
        if (before := old.secrets.get(name)) is None:
            yield f"it has the secret {name}, from {now.source}"
            continue
        for key in ("source", "header", "access_key_id", "session_token"):
            yield from [f"the secret {name} has another {key}"] * (getattr(now, key) != getattr(before, key))
        yield from [f"the secret {name} lasts longer"] * _rises(now.ttl, before.ttl)


def _tools(new: Policy, old: Policy) -> Iterator[str]:
    for name, now in new.tools.items():
        if (before := old.tools.get(name)) is None:
            yield f"it has the tool {name} ({now.operation})"
            continue
        yield from _flow(name, (now.labels, before.labels), (now.accepts, before.accepts), old)
        yield from (f"{name}: {change}" for change in _tool(now, before))
        was_held = before.operation != "read" and "untrusted" not in before.accepts and _gives(old, "untrusted")
        was_vetted = any(check.trusted and not check.optional for check in before.args.values())
        if was_held and _trusted(now) - _trusted(before) and not was_vetted and not now.ask:
            yield f"{name}: with its trusted arguments, it no longer asks after untrusted content"
    if new.purpose not in ("", old.purpose) and any(map(_trusted, new.tools.values())):
        yield "the purpose has changed, and with it what counts as trusted"


def _trusted(tool: Tool) -> set[str]:
    return {name for name, check in tool.args.items() if check.trusted}


def _tool(now: Tool, before: Tool) -> Iterator[str]:
    yield from [f"its operation is now {now.operation}"] * (now.operation != before.operation)
    yield from ["it no longer asks"] * (before.ask and not now.ask)
    yield from ["it now vouches"] * (now.vouches and not before.vouches)
    yield from ["its budget of calls is larger, or gone"] * _rises(now.budget.calls, before.budget.calls)
    if before.budget.calls is not None or before.budget.sum:
        yield from ["its budget's window is shorter"] * ((now.budget.per or math.inf) < (before.budget.per or math.inf))
    if limit := before.budget.rate:
        rate = now.budget.rate
        yield from ["its rate is higher, or gone"] * (
            not rate or rate.calls * math.ceil(limit.seconds / rate.seconds) > limit.calls
        )
    for name, most in before.budget.sum.items():
        yield from [f"its budget for `{name}` is larger, or gone"] * _rises(now.budget.sum.get(name), most)
    for name, check in before.args.items():
        yield from (f"`{name}` has a looser `{key}`" for key in _loosened(now.args.get(name, Argument()), check))


def _loosened(now: Argument, before: Argument) -> Iterator[str]:
    signs = {
        "type": before.type and now.type != before.type and (before.type, now.type) != ("number", "integer"),
        "min": before.min is not None and (now.min is None or now.min < before.min),
        **{key: _rises(getattr(now, key), getattr(before, key)) for key in ("max", "max_items")},
        "max_length": _rises(_longest(now), _longest(before)) and (now.max_length, before.max_length) != (None, None),
        "choices": before.choices is not None
        and (now.choices is None or {*map(repr, now.choices)} - {*map(repr, before.choices)}),
        "pattern": before.pattern not in (None, now.pattern),
        "beneath": before.beneath
        and not (now.beneath and files.within(os.path.realpath(now.beneath), os.path.realpath(before.beneath))),
        "optional": now.optional and not before.optional and before != Argument(),
        **{key: getattr(before, key) and not getattr(now, key) for key in ("trusted", "hashed")},
    }
    return (key for key, is_looser in signs.items() if is_looser)


def _longest(check: Argument) -> int | None:
    return LONGEST_MATCHED if check.max_length is None and check.pattern is not None else check.max_length


def _others(new: Policy, old: Policy) -> Iterator[str]:
    yield from (
        f"the variable {name} is now passed in" for name in model.variables(new) if name not in model.variables(old)
    )
    for what, pair in (
        ("wall", (new.isolation, old.isolation)),
        ("weakest wall", (new.weakest_wall, old.weakest_wall)),
    ):
        yield from [f"its {what} is now `{pair[0]}`"] * (WALLS.index(pair[0]) < WALLS.index(pair[1]))
    yield from ["its micro-VM may now be emulated"] * (
        new.may_be_emulated and old.isolation == "microvm" and not old.vm.emulate
    )
    yield from ["a flag can now choose a weaker wall"] * (
        old.min_isolation not in (None, WALLS[0]) and not new.min_isolation
    )
    now, before = model.limits(new.limits), model.limits(old.limits)
    yield from (f"the {name} limit is higher, or gone" for name in now if _rises(now[name], before[name]))
    kept = {_essence(rule.text) for rule in model.rules(new)}
    yield from (
        f"the rule {rule.name} is changed or gone" for rule in model.rules(old) if _essence(rule.text) not in kept
    )
    if new.agent != old.agent and any("Agent::" in _essence(rule.text) for rule in model.rules(old)):
        yield "the agent has changed, and a rule names one"
    for command in (each for each in model.host_commands(new) if each not in model.host_commands(old)):
        yield f"`{command.key}` runs a new command on the host"
    yield from ["the record is no longer forwarded"] * bool(old.record.forward and not new.record.forward)
    yield from ["it takes more denials to quarantine it"] * _rises(new.quarantine.denials, old.quarantine.denials)


def _essence(rule: str) -> str:
    return "".join(token for token in _TOKEN.findall(rule) if not token.startswith("//"))
