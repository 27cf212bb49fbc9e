"""Compare two policies: a task with its parent or a ceiling, or a policy with its earlier version.

These checks only give an early, clear error. Enforcement lies elsewhere: each request must pass both policies.
"""

from collections.abc import Iterable, Iterator
from typing import Protocol

from immure.errors import PolicyError
from immure.policy.keys import Comparison, Pair, findings
from immure.policy.model import Policy
from immure.policy.requirement import required
from immure.policy.sections.network import deciding


class Reach(Protocol):
    """The comparisons that need more than the two policies. Each says how `new` is wider than `old`."""

    def files(self, new: Policy, old: Policy) -> Iterable[str]: ...

    def trusted_values(self, new: Policy, old: Policy) -> Iterable[str]: ...


def widenings(new: Policy, old: Policy, reach: Reach) -> list[str]:
    """Return every way in which `new` allows more than `old`. A change counts unless it is provably no wider."""
    for policy in (new, old):
        required(policy, ())  # Raises for a policy under which no task could start.
    found = findings(Pair(Comparison("widens", new, old, reach=reach), new, old))
    return list(dict.fromkeys(each.message for each in found))


def require_within(inner: Policy, outer: Policy, name: str, *, is_ceiling: bool = False) -> None:
    """Raise `PolicyError` if `inner` lists what `outer` lacks. `name` is what the message calls `outer`."""
    for found in findings(Pair(Comparison("within", inner, outer, name, is_ceiling), inner, outer)):
        raise _refusal(inner, found.key, found.message, _about_profiles(inner) if is_ceiling else None)


def _about_profiles(policy: Policy) -> str | None:
    """Return advice for a policy that has profiles, since the user may not have written what a ceiling refuses."""
    names = ", ".join(each.profile for each in policy.added_up if each.profile)
    advice = f"this may come from a profile ({names}), which `immure profiles NAME` prints; leave it out, or ask "
    return advice + "whoever keeps the ceiling to allow it" if names else None


def refuse_root_only(inner: Policy, outer: Policy, *, root: Policy, repeating: Policy | None = None) -> None:
    """Raise `PolicyError` if `inner` sets something that only the root task may set.

    That covers the agent's identity, and whatever runs or is trusted on the host. If `repeating` equals `outer`,
    `inner` may repeat the values that `outer` has.
    """
    comparison = Comparison("root_only", inner, outer, root=root, may_repeat=repeating == outer)
    for found in findings(Pair(comparison, inner, outer)):
        raise _refusal(inner, found.key, found.message, found.fix)
    for key, name in _misplaced_secrets(inner, outer):
        raise _refusal(inner, key, f"the task above cannot use {name} here")


def require_same_secrets(inner: Policy, outer: Policy, name: str) -> None:
    """Raise `PolicyError` unless each secret has the same source as in `outer`, and goes to no other destination."""
    found = [f"secrets.{each}" for each, secret in inner.secrets.items() if outer.secrets.get(each) != secret]
    sites = [grant.site for grant in outer.devices]
    found += [f"devices[{number}].key" for number, grant in enumerate(inner.devices) if grant.site not in sites]
    found += [key for key, _ in _misplaced_secrets(inner, outer)]
    if found:
        raise _refusal(inner, found[0], f"{name} does not have this secret, for this destination")


def _refusal(policy: Policy, key: str, problem: str, fix: str | None = None) -> PolicyError:
    return PolicyError(f"{policy.source or 'policy'}: {key}: {problem}", fix=fix)


def _misplaced_secrets(inner: Policy, outer: Policy) -> Iterator[tuple[str, str]]:
    """Yield the key and the name of each secret that `inner` sends where `outer` does not."""
    for number, grant in enumerate(inner.network):
        for port in grant.ports:
            above = deciding(outer.network, grant.host, port)
            for name in grant.secret:
                if not (above and name in above.secret):
                    yield f"network[{number}].secret", name
