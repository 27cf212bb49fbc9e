"""Drop grants from a running task and its descendants."""

import contextlib
from collections.abc import Iterable

import msgspec

from immure.api import lineage
from immure.api.lifetime import Lifetime
from immure.egress.terms import opens_tls
from immure.errors import HostUnsupported, PolicyError
from immure.gate import Layer
from immure.gate.scope import Dropped
from immure.policy import Policy, PolicySource


def narrow(
    task: Lifetime, source: PolicySource, tools: Iterable[str], hosts: Iterable[str], secrets: Iterable[str]
) -> None:
    """All of it, or nothing."""
    if source is None and not (tools or hosts or secrets):
        raise PolicyError(
            "narrow: give the policy that is to remain, or something to drop", fix="`{}` drops everything"
        )
    with contextlib.ExitStack() as stack:
        family = task.hold_family(stack)
        dropped = lineage.dropping(task.policy, tools, hosts, secrets)
        layer = None if source is None else Layer(lineage.under(task.scope, source, is_own=True))
        if layer:
            _require_possible(task, layer, [member for member in family if member.has_sandboxes])
        task.scope.narrow(layer, dropped)
        for member in family:
            if layer and (rest := _remainder(member.policy, layer.policy)) != member.policy:
                member.scope.narrow(Layer(rest), Dropped())
            member.forget_network()
        details = {f"drop_{name}": sorted(names) for name, names in dropped._asdict().items() if names}
        task.note("task.narrow", task.record.task, **details, **(lineage.described(layer.policy) if layer else {}))
    task.take_file_labels()
    for name, lease in task.vault.leases.items() if task.vault and task.root is task else ():
        if name in dropped.secrets or name not in task.policy.secrets:
            lease.end("revoked")


def _remainder(policy: Policy, above: Policy) -> Policy:
    """A descendant's policy without the variables and the kept home that are gone. No request is made for those."""
    replace = msgspec.structs.replace
    env = replace(policy.env, passed=tuple(name for name in policy.env.passed if name in above.env.passed))
    return replace(policy, env=env, files=policy.files if above.files.home else replace(policy.files, home=None))


def _require_possible(task: Lifetime, layer: Layer, with_sandboxes: list[Lifetime]) -> None:
    old, new = task.policy, layer.policy
    if new.limits.time not in (None, task.limits.time):
        raise PolicyError(f"{new.source or 'policy'}: limits.time: a task's time limit is fixed at its start")
    if not with_sandboxes:
        return
    changed = [
        name
        for name in ("isolation", "vm", "workspace", "files", "env", "workdir", "user")
        if getattr(new, name) != getattr(old, name)
    ]
    changed += ["limits"] * _lowers_a_limit(task, new)
    if opens_tls([layer]) and not all(opens_tls(member.scope.layers) for member in with_sandboxes):
        changed.append("rules on requests, which need a certificate authority inside")
    if changed:
        raise HostUnsupported(
            f"cannot narrow task {task.record.task}: a wall that is already built cannot take other {changed[0]}",
            fix="close its sandboxes and its children's first, or keep that part as it is",
        )


def _lowers_a_limit(task: Lifetime, new: Policy) -> bool:
    return lineage.limits_of([new, *task.scope.policies], task.scope.ceilings) != task.limits
