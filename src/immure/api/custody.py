"""A task's dealings with credentials: its leases, its own keys, and what earlier tasks left owing."""

import os
import threading
from collections.abc import Callable

from immure.api.control import Control, Message
from immure.api.result import Notice
from immure.credentials import debts, inventory
from immure.credentials.lease import Note
from immure.credentials.vault import Vault
from immure.gate import Gate
from immure.policy import Policy, hosts
from immure.record.writer import Record


class Custody:
    def __init__(
        self, policy: Policy, record: Record, gate: Gate, note: Note, notify: Callable[[Notice], None]
    ) -> None:
        self._task, self._note, self._notify = record.task, note, notify
        self._keys: list[inventory.Listing] = []
        self._control: Control | None = None
        self._retrying = threading.Thread(target=self._retry, name="immure-owed", daemon=True)
        self.vault = Vault(policy, record.task, gate, note, _search_path(policy))
        try:
            if policy.secrets and hasattr(os, "O_PATH"):
                self._control = Control(record.folder, {"revoke": self._revoke})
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

    def _revoke(self, request: Message) -> Message:
        lease = {each.id: each for each in self.vault.leases.values()}[request["lease"]]
        return {"owed": lease.end("revoked")}

    def list_tls_keys(self, policy: Policy) -> Callable[[], None]:
        """Add the keys with which the task opens TLS, if it does. Returns what to call when they are used."""
        opened = [grant for grant in policy.network if grant.is_opened]
        destinations = tuple(hosts.with_port(grant.host, port) for grant in opened for port in grant.ports)
        for name in ("task's certificate authority", "task's TLS server key") if opened else ():
            item = inventory.Item(
                id=f"key-{os.urandom(5).hex()}",
                kind="key",
                name=name,
                task=self._task,
                source="the supervisor's memory",
                destinations=destinations,
                algorithm="ECDSA-P256-SHA256",
                created=inventory.timestamp(),
            )
            self._keys.append(inventory.Listing(item))
        return self._mark_use

    def _mark_use(self) -> None:
        now = inventory.timestamp()
        for key in self._keys:
            if key.item.last_use != now and key.item.state == "active":
                key.update(last_use=now)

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
        for key in self._keys:
            key.update(state="ended")
        if self._control:
            self._control.close()
        if self._retrying.is_alive():
            self._retrying.join(debts.REVOKE_SECONDS)


def _search_path(policy: Policy) -> str:
    """The caller's PATH without the folders in which this policy's workloads, past or present, could put a program."""
    if not any(secret.source.command for secret in policy.secrets.values()):
        return os.defpath
    from immure.walls import paths, user
    from immure.workspace import grants

    access = grants.resolve(policy, grants.workspace_path(policy, os.path.realpath(user.current().home)))
    if access.folder in access.grants:  # Even if read-only now: another task may have written it.
        access.grants[access.folder] = True

    def is_safe(folder: str) -> bool:
        traced = paths.trace_if_there(folder) if os.path.isabs(folder) else None
        return traced is not None and not any(map(access.writes, (traced.real, *traced.links)))

    # An empty PATH would mean the current folder.
    return os.pathsep.join(filter(is_safe, os.get_exec_path())) or os.devnull
