"""The driver's references to objects that live on a node."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, cast

from immure.cluster.fleet import NodePool
from immure.cluster.hosting import TaskStatus
from immure.cluster.link import NodeLink, new_key
from immure.errors import SandboxGone
from immure.policy import Policy
from immure.runtime.results import Notice


class Handle:
    """A reference to an object on a node. The node forgets the object once nothing here refers to it."""

    def __init__(self, pool: NodePool, link: NodeLink, key: str, parent: Handle | None = None) -> None:
        self.pool, self.link, self.key, self._parent = pool, link, key, parent
        weakref.finalize(self, pool.dropped.put, (link, key)).atexit = False

    def child(self) -> Handle:
        return Handle(self.pool, self.link, new_key(), self)

    def use(self, member: str, /, *arguments: object, **options: object) -> Any:
        return self.link.call("use", self.key, member, *arguments, **options)

    def make(self, member: str, /, *arguments: object, **options: object) -> tuple[Handle, Any]:
        new = self.child()
        return new, self.link.call("make", new.key, self.key, member, *arguments, **options)


class RemoteTask:
    """A remote sandbox's task. Once it is closed, reading it no longer needs its node."""

    def __init__(self, handle: Handle, name: str, policy: Policy) -> None:
        self.id, self.policy, self._handle = name, policy, handle
        self._keys = [handle.key]
        self._final_status: TaskStatus | None = None

    @property
    def labels(self) -> frozenset[str]:
        return self._latest()[0]

    @property
    def notices(self) -> tuple[Notice, ...]:
        return self._latest()[1]

    def _latest(self) -> TaskStatus:
        """Ask the node for the status. Only a closed task's is cached, since a running task can gain labels."""
        try:
            return cast(TaskStatus, self._handle.link.call("status", self._handle.key))
        except SandboxGone:
            if self._final_status is None:
                raise
            return self._final_status

    def close(self) -> None:
        """End its sandboxes and leases, and seal its record."""
        link = self._handle.link
        try:
            with contextlib.suppress(SandboxGone):
                self._final_status = link.call_uncancelled("end", self._handle.key)
        finally:
            link.free(*self._keys)

    def __repr__(self) -> str:
        return f"<RemoteTask {self.id}>"
