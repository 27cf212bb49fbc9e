"""What the driver holds of things that live on a node."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, cast

from immure.api.result import Notice
from immure.cluster.fleet import Fleet
from immure.cluster.hosting import Standing
from immure.cluster.link import Link, new_key
from immure.errors import SandboxGone
from immure.policy import Policy


class Handle:
    """Something on a node, which is forgotten there once nothing here refers to it."""

    def __init__(self, fleet: Fleet, link: Link, key: str, parent: Handle | None = None) -> None:
        self.fleet, self.link, self.key, self._parent = fleet, link, key, parent
        weakref.finalize(self, fleet.dropped.put, (link, key)).atexit = False

    def child(self) -> Handle:
        return Handle(self.fleet, self.link, new_key(), self)

    def use(self, member: str, /, *arguments: object, **options: object) -> Any:
        return self.link.call("use", self.key, member, *arguments, **options)

    def make(self, member: str, /, *arguments: object, **options: object) -> tuple[Handle, str]:
        new = self.child()
        return new, self.link.call("make", new.key, self.key, member, *arguments, **options)


class RemoteTask:
    """What can be known of a sandbox's task. Once it is closed, that no longer needs its node."""

    def __init__(self, handle: Handle, name: str, policy: Policy) -> None:
        self.id, self.policy, self._handle = name, policy, handle
        self._keys = [handle.key]
        self._standing: Standing | None = None

    @property
    def labels(self) -> frozenset[str]:
        return self._latest()[0]

    @property
    def notices(self) -> tuple[Notice, ...]:
        return self._latest()[1]

    def _latest(self) -> Standing:
        """Labels that were heard while it ran may be too few, so only those of a closed task are kept."""
        try:
            return cast(Standing, self._handle.link.call("standing", self._handle.key))
        except SandboxGone:
            if self._standing is None:
                raise
            return self._standing

    def close(self) -> None:
        """End its sandboxes and leases, and seal its record."""
        link = self._handle.link
        try:
            with contextlib.suppress(SandboxGone):
                self._standing = link.call_uncancelled("end", self._handle.key)
        finally:
            link.free(*self._keys)

    def __repr__(self) -> str:
        return f"<RemoteTask {self.id}>"
