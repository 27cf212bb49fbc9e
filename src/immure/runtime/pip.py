"""Decide whether pip may install for a Python that is marked as externally managed (PEP 668).

The mark protects the host's packages. In most sandboxes pip cannot reach those, and installs into the private home.
"""

import posixpath

from immure import paths
from immure.runtime.sandbox import SandboxRuntime
from immure.walls.plan import Alias

_OVERRIDE = "PIP_BREAK_SYSTEM_PACKAGES"


def defaults(sandbox: SandboxRuntime) -> dict[str, str]:
    """Return the variable that overrides the mark, unless the policy sets it or pip could then write to the host."""
    environment = sandbox.plan.environment
    if _OVERRIDE in environment:
        return {}
    programs = [*environment.get("PATH", "").split(":"), posixpath.dirname(sandbox.policy.python.program)]
    places = [posixpath.normpath(f"{folder}/../lib") for folder in programs]
    places.append(posixpath.join(environment.get("HOME", "/"), ".local"))
    aliases = [step.target for step in sandbox.plan.mounts if isinstance(step, Alias) and step.is_brokered]
    for granted in (*sandbox.writable_grants, *aliases):
        if any(paths.within(place, granted) or paths.within(granted, place) for place in places):
            return {}
    return {_OVERRIDE: "1"}
