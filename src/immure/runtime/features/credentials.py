"""Manage a root task's leases (its time-limited use of each secret), and retry earlier tasks' failed revocations."""

import os
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING

from immure import state
from immure.policy import Policy
from immure.runtime.feature import TaskFeature
from immure.runtime.results import Notice
from immure.runtime.search_path import search_path
from immure.runtime.supervisor import Caller, Message
from immure.runtime.task import TaskRuntime

if TYPE_CHECKING:
    from immure.credentials.lease import Lease
    from immure.credentials.vault import Vault


class TaskCredentials(TaskFeature):
    """Holds the leases. Every sandbox imports this module, so the code for credentials is imported in `open`."""

    def __init__(self, task: TaskRuntime) -> None:
        self._task = task
        self.vault: Vault | None = None
        self._retrying = threading.Thread(target=self._retry, name="immure-owed", daemon=True)

    def open(self) -> None:
        task, policy = self._task, self._task.policy
        if not (policy.secrets or (os.name == "posix" and state.has_any(state.PENDING_REVOCATIONS))):
            return
        from immure.credentials.vault import Vault
        from immure.runtime.features.attestation import attester_of

        task.take_file_labels()  # First, because a Cedar rule may forbid a lease to a task with those labels.
        runs_commands = any(secret.source.command for secret in policy.secrets.values())
        path = search_path((task.parent or task).policy) if runs_commands else os.defpath
        dropped = task.scope.dropped.secrets
        self.vault = Vault(policy, task.record.task, task.gate, task.note, path, attester_of(task), dropped)
        self.holds_secrets = True
        self._retrying.start()
        if policy.secrets:
            task.listen("revoke", self._revoke)
            task.start_clock()  # Leases end on time even if no sandbox ever starts.

    def _retry(self) -> None:
        from immure.credentials import revocations

        for name, error in revocations.retry().items():
            self._task.note("secret.retry", name.rpartition(".")[0], **({"owed": error.message} if error else {}))

    def _revoke(self, caller: Caller, request: Message) -> Message:
        lease = {each.id: each for each in leases_of(self._task).values()}[request["lease"]]
        return {"owed": lease.end("revoked")}

    def programs(self) -> list[str]:
        from immure.credentials import revocations

        own = [*self.vault.programs, *revocations.pending_programs()] if self.vault else []
        return [*own, *_servers_programs(self._task.policy)]

    def conceal(self, text: str) -> str:
        return self.vault.conceal(text) if self.vault else text

    def refuse_leaks(self, variables: Mapping[str, str]) -> None:
        if self.vault:
            self.vault.refuse_leaks(variables)

    def narrowed(self) -> None:
        kept = self._task.policy.secrets.keys() - self._task.scope.dropped.secrets
        for name, lease in leases_of(self._task).items():
            if name not in kept:
                lease.end("revoked")

    def halt(self) -> None:
        if self.vault and self.vault.leases:
            threading.Thread(target=self.vault.close, name="immure-lease", daemon=True).start()

    def close(self) -> None:
        if self.vault is None:
            return
        from immure.credentials import revocations

        for lease, why in self.vault.close().items():
            message = (
                f"is not yet revoked at its issuer: {why}; later tasks try again, as does `immure revoke {lease.id}`"
            )
            self._task.notify(Notice("owed", f"the secret {lease.name}", message))
        if self._retrying.is_alive():
            self._retrying.join(revocations.REVOKE_SECONDS)


def leases_of(task: TaskRuntime) -> Mapping[str, "Lease"]:
    """Return the leases of a task's root, by the names of their secrets."""
    credentials = task.root.find(TaskCredentials)
    return credentials.vault.leases if credentials and credentials.vault else {}


def _servers_programs(policy: Policy) -> list[str]:
    """Return the files that the host executes for the secrets of MCP servers, whether or not those have started."""
    from immure.credentials import sources

    used = [secret.source for server in policy.mcp.values() for secret in server.secrets.values()]
    commands = [(argv, each.folder or "/") for each in used for argv in (each.command, each.revoke) if argv]
    if not commands:
        return []
    folders = search_path(policy)
    located = [(sources.locate(argv, folder, folders), folder) for argv, folder in commands]
    return [path for argv, folder in located for path in sources.files_of(argv, folder)]
