"""Start a sandbox from another sandbox's checkpoint, for a rollback, a fork or a saved state."""

import collections
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from immure.runtime import checkpoints
from immure.runtime.feature import SandboxFeature, TaskFeature
from immure.runtime.sandbox import SandboxRuntime

if TYPE_CHECKING:
    from immure.runtime.features.held_changes import HeldChanges
    from immure.workspace.grants.layout import Layout
    from immure.workspace.held import Held


class Origin(NamedTuple):
    """The earlier sandbox, and the checkpoint of it, from which a new sandbox starts."""

    #: None for a saved state, which is of another task's sandbox.
    sandbox: SandboxRuntime | None
    checkpoint: checkpoints.Checkpoint
    #: The host folder of the earlier sandbox's workspace. The current folder may have changed since that one started.
    workspace: str | None
    #: Whether the new sandbox is a fork, or replaces a fork after a rollback.
    is_in_a_fork: bool
    #: After a rollback, the store of changes that the new sandbox takes over.
    takes_over: "HeldChanges | None" = None
    #: For a fork, the original sandbox's store of changes.
    copies: "Held | None" = None
    #: For a saved state, the function that puts its held changes into the new sandbox's store.
    fill_store: "Callable[[Held, Layout], None] | None" = None


class OwnSaves(TaskFeature):
    """Remembers which saved states each of a task's sandboxes came from or made, since it may replace only those."""

    def __init__(self, task: object) -> None:
        #: The ids of the states, by the sandbox's number.
        self.ids: dict[int, set[str]] = collections.defaultdict(set)


class RestoredFiles(SandboxFeature):
    """Gives a new sandbox the private files of a checkpoint."""

    def __init__(self, sandbox: SandboxRuntime, origin: Origin) -> None:
        self._sandbox, self._checkpoint = sandbox, origin.checkpoint
        if origin.sandbox and origin.sandbox.init.cause:  # The new one takes its place, and is not a fork of it.
            saves = sandbox.task.feature(OwnSaves)
            saves.ids[sandbox.number] = saves.ids[origin.sandbox.number]

    def attach(self) -> None:
        checkpoints.restore_private(self._checkpoint, self._sandbox)
