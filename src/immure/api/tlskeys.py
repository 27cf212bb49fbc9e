"""The keys with which a task opens TLS, as the inventory lists them."""

import os

from immure.credentials import inventory
from immure.policy import Policy, hosts


class TlsKeys:
    def __init__(self, policy: Policy, task: str) -> None:
        opened = [grant for grant in policy.network if grant.is_opened] or policy.network
        destinations = tuple(hosts.with_port(grant.host, port) for grant in opened for port in grant.ports)
        self._keys = [
            inventory.Listing(
                inventory.Item(
                    id=f"key-{os.urandom(5).hex()}",
                    kind="key",
                    name=name,
                    task=task,
                    source="the supervisor's memory",
                    destinations=destinations,
                    algorithm="ECDSA-P256-SHA256",
                    created=inventory.timestamp(),
                )
            )
            for name in ("task's certificate authority", "task's TLS server key")
        ]

    def mark_use(self) -> None:
        now = inventory.timestamp()
        for key in self._keys:
            if key.item.last_use != now and key.item.state == "active":
                key.update(last_use=now)

    def close(self) -> None:
        for key in self._keys:
            key.update(state="ended")
