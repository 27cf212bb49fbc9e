"""The secrets that are leased to one task: one `Lease` for each secret in its policy."""

import contextlib
import os
import threading
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING

from immure.caching import cached_property
from immure.credentials import sources
from immure.credentials.lease import Lease, Note
from immure.errors import PolicyError
from immure.gate import Allow, Gate, Request
from immure.policy import Policy, hosts
from immure.policy.sections.secrets import Secret

if TYPE_CHECKING:
    from immure.attest.attester import Attester

#: The shortest secret that is searched for in text. A shorter one would match ordinary text by chance.
_RECOGNISABLE = 8
_LEASED = Allow("secrets", "the policy leases it to this task")


class Vault:
    def __init__(
        self,
        policy: Policy,
        task: str,
        gate: Gate,
        note: Note,
        search_path: str = os.defpath,
        attester: "Attester | None" = None,
        dropped: Collection[str] = (),
    ) -> None:
        """Lease every secret of the policy. If one has no value, this raises and leaves nothing leased.

        A secret that was `dropped` before the task was saved is not fetched, and its lease is over from the start.
        """
        self.leases: dict[str, Lease] = {}
        try:
            for name, secret in policy.secrets.items():
                grants = [grant for grant in policy.network if name in grant.secret]
                destinations = tuple(hosts.with_port(grant.host, port) for grant in grants for port in grant.ports)
                with _naming(name):
                    kind = _kind_of_lease(secret)
                    lease = kind(str(name), secret, task, destinations, note, search_path, attester, policy.files.home)
                    if name in dropped:
                        self.leases[name], lease.ended = lease, "revoked"
                        continue
                    details = {"lease": lease.id, "source": str(lease.source), "destinations": destinations}
                    gate.require(Request("secret.lease", name, details), _LEASED)
                    self.leases[name] = lease
                    lease.begin()
        except BaseException:
            self.close()
            raise

    @cached_property
    def programs(self) -> list[str]:
        """The files that the sources' commands execute."""
        found = []
        for source in (lease.source for lease in self.leases.values()):
            found += sources.files_of((*source.command, *source.revoke), source.folder or "/")
        return found

    def conceal(self, text: str) -> str:
        """Replace each secret's value with its name, in text that is about to be recorded."""
        for name, value in self._recognisable():
            for spelling in (value, value.replace("'", "'\"'\"'")):  # The second is as `shlex.join` quotes it.
                text = text.replace(spelling, f"[the secret {name}]")
        return text

    def refuse_leaks(self, variables: Mapping[str, str]) -> None:
        for name, value in self._recognisable():
            for variable, text in variables.items():
                if value in text:
                    raise PolicyError(
                        f"the variable {variable} would carry the value of the secret {name} inside",
                        fix=f"leave it out, and use ${name} inside",
                    )

    def _recognisable(self) -> Iterator[tuple[str, str]]:
        for lease in self.leases.values():
            for value in lease.held():
                if len(value.reveal()) >= _RECOGNISABLE:
                    yield lease.name, value.reveal().decode(errors="surrogateescape")

    def close(self) -> dict[Lease, str]:
        """End every lease. Returns those that could not be revoked at their issuer, each with the reason."""
        owed: dict[Lease, str | None] = {}
        threads = []
        for lease in self.leases.values():  # In parallel, so that one slow issuer keeps no other lease alive.
            thread = threading.Thread(
                target=lambda each=lease: owed.update({each: each.end("ended")}), name="immure-lease"
            )
            try:
                thread.start()
                threads.append(thread)
            except RuntimeError:  # The interpreter is shutting down.
                owed[lease] = lease.end("ended")
        for thread in threads:
            thread.join()
        return {lease: why for lease, why in owed.items() if why}


def _kind_of_lease(secret: Secret) -> type[Lease]:
    if not secret.source.login:
        return Lease
    from immure.credentials.logins.lease import LoginLease

    return LoginLease


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except sources.Unavailable as error:
        raise PolicyError(f"the secret {name} has no value: {error.message}", fix=error.fix) from None
