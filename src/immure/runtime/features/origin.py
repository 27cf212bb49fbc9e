"""Start a sandbox from another sandbox's checkpoint, for a rollback or a fork."""

from typing import TYPE_CHECKING, NamedTuple

from immure.runtime import checkpoints
from immure.runtime.feature import SandboxFeature
from immure.runtime.sandbox import SandboxRuntime

if TYPE_CHECKING:
    from immure.runtime.features.held_changes import HeldChanges
    from immure.workspace.held import Held


class Origin(NamedTuple):
    """The earlier sandbox, and the checkpoint of it, from which a new sandbox starts."""

    sandbox: SandboxRuntime
    checkpoint: checkpoints.Checkpoint
    #: The host folder of the earlier sandbox's workspace. The current folder may have changed since that one started.
    workspace: str | None
    #: Whether the new sandbox is a fork, or replaces a fork after a rollback.
    is_in_a_fork: bool
    #: After a rollback, the store of changes that the new sandbox takes over.
    takes_over: "HeldChanges | None" = None
    #: For a fork, the original sandbox's store of changes.
    copies: "Held | None" = None


class RestoredFiles(SandboxFeature):
    """Gives a new sandbox the private files of a checkpoint."""

    def __init__(self, sandbox: SandboxRuntime, origin: Origin) -> None:
        self._sandbox, self._checkpoint = sandbox, origin.checkpoint

    def attach(self) -> None:
        checkpoints.restore_private(self._checkpoint, self._sandbox)
