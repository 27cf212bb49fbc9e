"""The interfaces through which a task and a sandbox use their features, without knowing any of them by name.

`features/registry.py` says which features a task or a sandbox has. Every method does nothing unless it is overridden.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from immure.gate import Denial
from immure.record.signing import Signer

if TYPE_CHECKING:
    from immure.runtime.launch import Launch
    from immure.runtime.quarantine import EvidenceFolder
    from immure.walls.base import SandboxSpec
    from immure.walls.rootfs.base import RootFileSystem


class TaskFeature:
    """An optional part of a task, such as its secrets or devices. Features are closed in reverse order."""

    #: Further signers for the task's record. They are read before the record begins, and so before `open`.
    signers: Sequence[Signer] = ()
    #: Whether `conceal` can ever change a text.
    holds_secrets = False

    def open(self) -> None:
        """Start, once the task has its record and its gate. `close` follows even if this raises."""

    def programs(self) -> list[str]:
        """Return the files that the host executes for this feature, which no sandbox may change."""
        return []

    def conceal(self, text: str) -> str:
        """Return a text without the secrets that this feature holds."""
        return text

    def refuse_leaks(self, variables: Mapping[str, str]) -> None:
        """Raise if these environment variables, which are about to enter a sandbox, hold a secret of this feature's."""

    def narrowed(self) -> None:
        """React to the task having given up some of its grants."""

    def halt(self) -> None:
        """Start shutting down, without waiting. The task was stopped or ran out of time, and `close` may come late."""

    def keep_evidence(self) -> None:
        """Save evidence for a quarantine. This runs before any feature's `close`, which may wait for other machines."""

    def close(self) -> None:
        """Shut down. This is called once every sandbox and child of the task has ended."""


class CallersPython(TaskFeature):
    """Marks a root task that a Python program started for itself, so that `run_code` uses that program's packages.

    The server and the MCP gateway leave it out: their own Python is immure's, and not their clients'.
    """

    def __init__(self, task: object) -> None:
        pass


class SandboxFeature:
    """A part of a sandbox, such as its workspace or network. The methods are in the order in which they are called."""

    def open(self) -> "RootFileSystem | None":
        """Prepare what the wall is made from. Returns a root file system, if this feature provides one."""
        return None

    def contribute(self, spec: "SandboxSpec") -> "SandboxSpec":
        """Return the spec with this feature's part added."""
        return spec

    def confined(self) -> None:
        """Do any set-up that needs the host's side of the wall to be in force. Nothing runs in the sandbox yet."""

    def attach(self) -> None:
        """Start to serve the sandbox. Its wall is complete, and commands are about to run."""

    def command_starting(self, launch: "Launch") -> None:
        """Take note of a command that the gate has allowed."""

    @property
    def is_slow_to_sync(self) -> bool:
        return False

    def sync(self) -> None:
        """Wait until this feature has processed everything that the workload has done so far."""

    def denials(self, *, after_failure: bool = False) -> Counter[Denial]:
        """Return each denial so far, with its count. After a failure, include those that seldom matter."""
        return Counter()

    def cut_off(self) -> None:
        """Cut any traffic that is still leaving the sandbox, without waiting, because the task has been stopped."""

    def stop(self, *, gently: bool) -> None:
        """Stop serving, once the processes are gone or the start has failed. `gently` is for an ordinary close."""

    def keep_evidence(self, folder: "EvidenceFolder") -> None:
        """Copy this feature's files into the evidence of a quarantine."""

    def report(self) -> None:
        """Record outcomes and give notices, before the sandbox's end is recorded."""

    def close(self) -> None:
        """Free what is left, once the wall has been released. This is called after a failed start too."""
