"""Where a container's init comes from: a new clone, a warm parent (`preload.py`) or a pool (`pool.py`)."""

from collections.abc import Callable
from typing import Protocol

from immure.walls.base import SandboxSpec, WallPlan
from immure.walls.init import Init


class InitSource(Protocol):
    init: Init

    def choose(self, spec: SandboxSpec, plan: WallPlan) -> dict[str, object]:
        """Settle on an init for a finished plan, and return what the record should say of that."""

    def start(self, spec: SandboxSpec, plan: WallPlan, assign_ids: Callable[[Init], None]) -> None:
        """Return once `init` has applied the plan. The gate has allowed the sandbox by now."""


class Cloned:
    """Asks the launcher for a clone at once, so that the kernel makes its namespaces while the plan is being made."""

    def __init__(self, kind: str) -> None:
        """`kind` names one of the launcher's ways to start an init."""
        self.init = Init()
        self.init.spawn(lambda launcher: launcher.start_init(op=kind))

    def choose(self, spec: SandboxSpec, plan: WallPlan) -> dict[str, object]:
        return {}

    def start(self, spec: SandboxSpec, plan: WallPlan, assign_ids: Callable[[Init], None]) -> None:
        assign_ids(self.init)
        self.init.confine(plan.init, plan.limits)
