"""A root task's dealings with credentials: its leases, and what earlier tasks left owing."""

import os
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from immure.api.control import Message
from immure.api.result import Notice
from immure.credentials import debts, sources
from immure.credentials.lease import Note
from immure.credentials.vault import Vault
from immure.gate import Gate
from immure.policy import Policy

if TYPE_CHECKING:
    from immure.attest.attester import Attester


class Custody:
    def __init__(
        self,
        policy: Policy,
        task: str,
        gate: Gate,
        note: Note,
        notify: Callable[[Notice], None],
        whole: Policy | None = None,
        attester: "Attester | None" = None,
    ) -> None:
        """For a server's policy, `whole` is the gateway's."""
        self._note, self._notify = note, notify
        self._retrying = threading.Thread(target=self._retry, name="immure-owed", daemon=True)
        runs_commands = any(secret.source.command for secret in policy.secrets.values())
        self.vault = Vault(
            policy, task, gate, note, search_path(whole or policy) if runs_commands else os.defpath, attester
        )
        try:
            self._retrying.start()
        except BaseException:
            self.close()
            raise

    @property
    def programs(self) -> list[str]:
        """Files that the host executes for a credential, now or at a later retry."""
        return [*self.vault.programs, *debts.programs_owed()]

    def _retry(self) -> None:
        for debt, error in debts.settle().items():
            self._note("secret.retry", debt.rpartition(".")[0], **({"owed": error.message} if error else {}))

    def revoke(self, request: Message) -> Message:
        lease = {each.id: each for each in self.vault.leases.values()}[request["lease"]]
        return {"owed": lease.end("revoked")}

    def end_soon(self) -> None:
        """The task's time is up. Its owner may be slow to close it, and issuers should not wait for that."""
        if self.vault.leases:
            threading.Thread(target=self.vault.close, name="immure-lease", daemon=True).start()

    def close(self) -> None:
        for lease, why in self.vault.close().items():
            message = (
                f"is not yet revoked at its issuer: {why}; later tasks try again, as does `immure revoke {lease.id}`"
            )
            self._notify(Notice("owed", f"the secret {lease.name}", message))
        if self._retrying.is_alive():
            self._retrying.join(debts.REVOKE_SECONDS)


def servers_programs(policy: Policy) -> list[str]:
    """The files that the host executes for the secrets of its MCP servers, whether or not those have started."""
    used = [secret.source for server in policy.mcp.values() for secret in server.secrets.values()]
    commands = [(argv, each.folder or "/") for each in used for argv in (each.command, each.revoke) if argv]
    located = [(sources.locate(argv, folder, search_path(policy)), folder) for argv, folder in commands]
    return [path for argv, folder in located for path in sources.files_of(argv, folder)]


def search_path(policy: Policy) -> str:
    """The caller's PATH without the folders in which this policy's workloads, past or present, could put a program."""
    if sys.platform != "linux":  # There are no workloads.
        return os.environ.get("PATH") or os.defpath
    from immure.walls import paths, user
    from immure.workspace import grants

    home, parts = os.path.realpath(user.current().home), (policy, *map(policy.of_server, policy.mcp))
    accesses = [grants.resolve(part, grants.workspace_path(part, home)) for part in parts]
    for access in accesses:
        if access.folder in access.grants:  # Even if read-only now: another task may have written it.
            access.grants[access.folder] = True

    def is_safe(folder: str) -> bool:
        traced = paths.trace_if_there(folder) if os.path.isabs(folder) else None
        return traced is not None and not any(
            each.writes(path) for each in accesses for path in (traced.real, *traced.links)
        )

    # An empty PATH would mean the current folder.
    return os.pathsep.join(filter(is_safe, os.get_exec_path())) or os.devnull
