"""List, in the inventory of credentials, the keys with which a task intercepts its sandboxes' TLS connections."""

import os

from immure.credentials import inventory
from immure.policy import Policy, hosts


class TlsKeys:
    def __init__(self, policy: Policy, task: str) -> None:
        self._keys = [
            inventory.Listing(
                inventory.InventoryItem(
                    id=f"key-{os.urandom(5).hex()}",
                    kind="key",
                    name=name,
                    task=task,
                    source="the supervisor's memory",
                    destinations=_destinations(policy),
                    algorithm="ECDSA-P256-SHA256",
                    created=inventory.timestamp(),
                )
            )
            for name in ("task's certificate authority", "task's TLS server key")
        ]

    def follow(self, policy: Policy) -> None:
        """List the destinations of a policy that has been widened."""
        for key in self._keys:
            key.update(destinations=tuple(dict.fromkeys((*key.item.destinations, *_destinations(policy)))))

    def mark_use(self) -> None:
        now = inventory.timestamp()
        for key in self._keys:
            if key.item.last_use != now and key.item.state == "active":
                key.update(last_use=now)

    def close(self) -> None:
        for key in self._keys:
            key.update(state="ended")


def _destinations(policy: Policy) -> tuple[str, ...]:
    granted = [(grant, port) for grant in policy.network for port in grant.ports]
    opened = [(grant, port) for grant, port in granted if grant.opens_tls(port)] or granted
    return tuple(hosts.with_port(grant.host, port) for grant, port in opened)
