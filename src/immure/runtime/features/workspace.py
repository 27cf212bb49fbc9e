"""Give a sandbox its access to the host's files.

This covers the paths that its policy grants, the store of its changes, and the file broker that makes its writes.
"""

import time
from typing import TYPE_CHECKING

import msgspec

from immure.errors import PolicyError
from immure.policy import Policy
from immure.policy.values import HostPath
from immure.runtime.feature import SandboxFeature
from immure.runtime.features.user_settings import tell_of
from immure.runtime.launch import Launch
from immure.runtime.results import Notice
from immure.runtime.sandbox import SandboxRuntime
from immure.walls import landlock
from immure.walls.base import SandboxSpec
from immure.walls.rootfs import untrusted
from immure.workspace.grants.layout import Layout

if TYPE_CHECKING:
    from immure.runtime.features.file_broker import Deny, FileBroker
    from immure.runtime.features.held_changes import HeldChanges
    from immure.runtime.features.origin import Origin
    from immure.workspace.held import Held
    from immure.workspace.held_credentials import HeldCredentials


class Workspace(SandboxFeature):
    def __init__(self, sandbox: SandboxRuntime, folder: str | None, origin: "Origin | None", deny: "Deny") -> None:
        """Commands start in `folder`, if that lies in the workspace. `deny` records a refused write."""
        self._sandbox, self._folder, self._origin, self._deny = sandbox, folder, origin, deny
        self._began = time.time_ns()
        self._broker: FileBroker | None = None
        self._is_handed_over = False
        #: Whether the sandbox was saved as it ended, so that no work in its private folders needs rescuing.
        self.ended_saved = False
        #: The store of the sandbox's changes, locked while the sandbox runs. None without a writable grant.
        self.changes = origin.takes_over if origin else None
        #: The location of those changes, which stays set after the sandbox has ended.
        self.held: Held | None = None

    def contribute(self, spec: SandboxSpec) -> SandboxSpec:
        task = self._sandbox.task
        policy = _in_folder(spec.policy, self._origin.workspace) if self._origin else spec.policy
        self.layout = layout = Layout(
            policy, self._folder, task.programs, above=task.scope.layers[1:], is_tenants=bool(task.tenant)
        )
        untrusted.remember(filter(layout.access.writes, layout.access.grants))
        settings, self._omissions = layout.take_user_settings()
        spec = spec.replace(settings=settings.concealed(task.conceal))
        layout.access.files = {path: task.conceal(text) for path, text in layout.access.files.items()}
        if layout.access.brokered():
            self._hold_changes()
        if layout.access.grants or policy.image or landlock.refuses_moves():
            from immure.runtime.features.file_broker import FileBroker

            self._broker = FileBroker(self._sandbox, layout, self.changes, self._deny)
            spec = self._broker.contribute(spec)
        return spec.replace(access=layout.access, git_config=layout.git_config, git_remotes=layout.remotes)

    def _hold_changes(self) -> None:
        from immure.runtime.features.held_changes import HeldChanges

        sandbox, origin, access = self._sandbox, self._origin, self.layout.access
        if self.changes is None:
            copies = origin.copies if origin else None
            self.changes = HeldChanges(sandbox.task, sandbox.number, self.layout, self._began, copies)
            if origin and origin.fill_store:
                origin.fill_store(self.changes.held, self.layout)
            elif origin:
                from immure.runtime import checkpoints

                checkpoints.restore_held(origin.checkpoint, self.changes.held.folder, "")
        self.held = self.changes.held
        if origin:
            from immure.runtime import checkpoints

            checkpoints.restore_credentials(origin.checkpoint, self.held, self.layout)
        if list(access.held) != self.changes.roots[: len(access.held)]:
            raise PolicyError("the workspace is no longer the one whose changes are held")
        access.overlays = self.held.overlays(list(access.held), sandbox.number)
        self.changes.begin()

    def confined(self) -> None:
        if self._broker:
            self._broker.start()

    def attach(self) -> None:
        for finding in self.layout.findings:
            self._sandbox.task.notify(Notice(*finding))
        for omission in dict.fromkeys(self._omissions):
            tell_of(self._sandbox, omission)

    def command_starting(self, launch: Launch) -> None:
        if self._broker:
            self._broker.note_command(launch)

    @property
    def is_slow_to_sync(self) -> bool:
        return self._broker is not None

    def sync(self) -> None:
        if self._broker:
            self._broker.sync()

    def credentials(self) -> "HeldCredentials":
        """Return what must go with a copy of the held changes. The workload must be paused until that is made.

        The table of masked files goes on growing while this sandbox runs, so it also covers the changes at its end.
        """
        from immure.workspace.held_credentials import HeldCredentials

        self.sync()
        files = list(self._broker.deferred()) if self._broker else []
        return HeldCredentials(self.layout.protection.credentials, files)

    def hand_over(self) -> "HeldChanges | None":
        """Close the sandbox, and return its changes, which stay locked for the sandbox that follows it."""
        self._is_handed_over = True
        try:
            self._sandbox.close()
        except BaseException:  # No sandbox will follow, so nothing else would unlock them.
            self._is_handed_over = False
            self.close()
            raise
        changes, self.changes = self.changes, None
        return changes

    def stop(self, *, gently: bool) -> None:
        if self._broker:
            self._broker.close()

    def report(self) -> None:
        if self.changes is None:
            return
        sandbox, workspace = self._sandbox, self.layout.access.workspace
        self.changes.account(sandbox.number)
        is_ordinary = not (sandbox.task.tenant or sandbox.plan.image or sandbox.task.stopped == "quarantined")
        if workspace and is_ordinary and not (self._is_handed_over or self.ended_saved):
            self.changes.keep_leftovers(sandbox, workspace)

    def close(self) -> None:
        if self.changes and not self._is_handed_over:
            changes, self.changes = self.changes, None
            changes.release()


def _in_folder(policy: Policy, folder: str | None) -> Policy:
    """Return the policy with `folder` as its workspace's path, if it has a workspace that names no path."""
    if not (policy.workspace and folder) or policy.workspace.path:
        return policy
    return msgspec.structs.replace(policy, workspace=msgspec.structs.replace(policy.workspace, path=HostPath(folder)))
