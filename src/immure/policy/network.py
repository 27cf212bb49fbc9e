"""`[[network]]` and `publish`."""

from collections.abc import Iterable, Sequence
from typing import Annotated

import msgspec

from immure.policy import hosts
from immure.policy.hosts import Address, HostPattern
from immure.policy.requests import RequestRule
from immure.policy.schema import Section
from immure.policy.values import HostPath, Labels, Size, VariableName

Port = Annotated[int, msgspec.Meta(ge=1, le=65535)]

WEB_PORTS = (80, 443)
#: Each takes listening sockets in every sandbox.
MOST_LOCAL_PORTS = 50


class Budget(Section, frozen=True):
    """For the whole task, across its sandboxes and connections."""

    requests: Annotated[int, msgspec.Meta(ge=0)] | None = None
    upload: Size | None = None


class NetworkGrant(Section, frozen=True):
    host: HostPattern
    ports: tuple[Port, ...] = WEB_PORTS
    address: Address | None = None
    private_addresses: bool = False
    ca: HostPath | None = None
    #: With neither this nor `ask`, every request is allowed.
    allow: tuple[RequestRule, ...] | None = None
    budget: Budget = Budget()
    #: The secrets that work here. One may be written without a list.
    secret: tuple[VariableName, ...] = ()
    #: Lets requests bear credentials other than those, and so lets data go to somebody else's account.
    allow_foreign_credentials: bool = False
    #: Requests that wait for a person. It beats `allow`.
    ask: tuple[RequestRule, ...] | None = None
    labels: Labels = ()
    accepts: Labels = ()

    @staticmethod
    def check_keys(table: dict[str, object]) -> None:
        if isinstance(table.get("ask"), bool):
            raise ValueError('`ask` lists requests here; for all of them, write `ask = ["* /**"]`')
        if isinstance(table.get("secret"), str):
            table["secret"] = [table["secret"]]
        if "host" in table and "ports" not in table and hosts.is_loopback(host := HostPattern.read(table["host"])):
            raise ValueError(f"{host} needs a port: it is granted one service at a time")

    @property
    def has_rules(self) -> bool:
        return self.allow is not None or self.ask is not None

    @property
    def is_opened(self) -> bool:
        """Whether immure must read the requests, and so open the TLS."""
        return self.has_rules or self.budget.requests is not None or bool(self.secret)


class Published(Section, frozen=True):
    """A port of the sandbox's, offered on the host's loopback."""

    port: Port
    host_port: Port | None = None
    labels: Labels = ()
    accepts: Labels = ()

    shorthand = "port"

    @property
    def ports(self) -> tuple[int, int]:
        """Inside, and outside."""
        return self.port, self.host_port or self.port


def matching(grants: Iterable[NetworkGrant], host: str, port: int) -> list[NetworkGrant]:
    return [grant for grant in grants if port in grant.ports and grant.host.covers(host)]


def deciding(grants: Iterable[NetworkGrant], host: str, port: int) -> NetworkGrant | None:
    """The most specific grant for a normal host and a port."""
    return max(matching(grants, host, port), key=lambda grant: grant.host.specificity, default=None)


def check_claims(grants: Sequence[NetworkGrant], published: Sequence[Published]) -> None:
    """Raises ValueError where two entries claim the same thing."""
    claimed: dict[tuple[str, int], int] = {}
    for number, grant in enumerate(grants):
        for port in grant.ports:
            for host in addresses_inside(grant.host) or (grant.host,):
                if (first := claimed.setdefault((host, port), number)) != number:
                    both = f"network[{first}] and network[{number}]"
                    raise ValueError(f"{both} both grant {hosts.with_port(grant.host, port)}; merge them")
    local = {port for host, port in claimed if hosts.is_loopback(host)}
    if len(local) > MOST_LOCAL_PORTS or len(published) > MOST_LOCAL_PORTS:
        raise ValueError(f"at most {MOST_LOCAL_PORTS} ports can be granted on localhost, and as many published")
    outside = [each.ports[1] for each in published]
    for each, port in zip(published, outside, strict=True):
        if local & {each.port, port} or outside.count(port) > 1:
            raise ValueError(f"port {port} is published twice, or is both published and granted on localhost")


def addresses_inside(host: str) -> tuple[str, ...]:
    """Where a grant on the host's loopback appears in a sandbox. Nothing, for any other grant."""
    return ("127.0.0.1", "::1") if host == hosts.LOCALHOST else (host,) if hosts.is_loopback(host) else ()
