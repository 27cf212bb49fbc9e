"""All of one task's leases."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from immure.credentials import sources
from immure.credentials.lease import Lease, Note
from immure.errors import PolicyError
from immure.gate import Allow, Gate, Request
from immure.policy import Policy, hosts

if TYPE_CHECKING:
    from immure.attest.attester import Attester

#: A shorter value turns up in ordinary text by chance.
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
    ) -> None:
        """Raises, with nothing left leased, unless every secret has a value."""
        self.leases: dict[str, Lease] = {}
        try:
            for name, secret in policy.secrets.items():
                grants = [grant for grant in policy.network if name in grant.secret]
                destinations = tuple(hosts.with_port(grant.host, port) for grant in grants for port in grant.ports)
                with _naming(name):
                    lease = Lease(str(name), secret, task, destinations, note, search_path, attester)
                    details = {"lease": lease.id, "source": str(lease.source), "destinations": destinations}
                    gate.require(Request("secret.lease", name, details), _LEASED)
                    self.leases[name] = lease
                    lease.begin()
        except BaseException:
            self.close()
            raise

    @functools.cached_property
    def programs(self) -> list[str]:
        """The files that the sources' commands execute."""
        found = [(argv, each.source.folder or "/") for each in self.leases.values() for argv in _commands(each)]
        return [path for argv, folder in found for path in sources.files_of(argv, folder)]

    def conceal(self, text: str) -> str:
        """For text of the caller's that is about to be recorded."""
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
        """End every lease. Returns those whose revocation is still owed, and why."""
        owed: dict[Lease, str | None] = {}
        threads = []
        for lease in self.leases.values():  # Side by side, so that one slow issuer keeps no other lease alive.
            thread = threading.Thread(target=lambda each=lease: owed.update({each: each.end("ended")}))
            try:
                thread.start()
                threads.append(thread)
            except RuntimeError:  # The interpreter is shutting down.
                owed[lease] = lease.end("ended")
        for thread in threads:
            thread.join()
        return {lease: why for lease, why in owed.items() if why}


def _commands(lease: Lease) -> list[tuple[str, ...]]:
    return [lease.source.command, lease.source.revoke]


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except sources.Unavailable as error:
        raise PolicyError(f"the secret {name} has no value: {error.message}", fix=error.fix) from None
