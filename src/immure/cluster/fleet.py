"""Keep a `NodeLink` to every node of the cluster, and choose a node for each sandbox."""

import contextlib
import math
import queue
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import ray

from immure.cluster.capacity import Room, total
from immure.cluster.link import NodeLink, new_key
from immure.errors import HostUnsupported, ImmureError, SandboxGone
from immure.policy import Limits, Policy

_REFRESH_INTERVAL = 1.0
#: Seconds to wait before trying another actor on a node where the last one never started.
_RESTART_DELAY = 30.0


class NodeInfo(msgspec.Struct, frozen=True):
    id: str
    address: str
    cpus: float
    memory: int
    #: The CPUs and memory that no driver's sandboxes have reserved.
    free_cpus: float
    free_memory: int
    #: Why the node gets no sandbox at present.
    problem: str | None = None


class Placement(NamedTuple):
    """The node, and the CPU and memory, reserved for one sandbox."""

    link: NodeLink
    key: str
    need: Room


class NodePool:
    def __init__(self) -> None:
        #: `_past` has lost links that once worked, kept for their keys and tasks. `links` has each live node's latest.
        self._past: list[NodeLink] = []
        self.links: dict[str, NodeLink] = {}
        #: Remote objects that the driver no longer refers to. Finalizers add to this queue, so that must take no lock.
        self.dropped: queue.SimpleQueue[tuple[NodeLink, str] | None] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._refreshing = threading.Lock()
        self._is_closed = False
        self._refresh()
        self._thread = threading.Thread(target=self._maintain, name="immure-cluster", daemon=True)
        self._thread.start()

    @property
    def every_link(self) -> list[NodeLink]:
        with self._refreshing:
            return [*self._past, *self.links.values()]

    def nodes(self) -> list[NodeInfo]:
        """Describe the nodes, after waiting for those that are starting."""
        self._require_open()
        self._refresh()
        with self._changed:
            self._changed.wait_for(lambda: all(link.keys or link.lost for link in self.links.values()))
        return [_described(link) for link in self.links.values()]

    def place(self, policy: Policy, need: Room, wait: float | None) -> Placement:
        wall = _wall_of(policy)
        deadline = time.monotonic() + (math.inf if wait is None else wait)
        refusals: dict[NodeLink, ImmureError] = {}
        while True:
            place = self._choose(need, refusals, deadline, policy.isolation)
            is_granted = False
            try:
                is_granted, place.link.others = place.link.call("reserve", place.key, wall, need)
            except (HostUnsupported, SandboxGone) as refusal:
                refusals[place.link] = refusal
            finally:
                if not is_granted:
                    self.forget(place.link, place.key)
            if is_granted:
                return place

    def _choose(self, need: Room, refusals: dict[NodeLink, ImmureError], deadline: float, wall: str) -> Placement:
        with self._changed:
            while True:
                self._require_open()
                links = list(self.links.values())
                able = [link for link in links if not (link.lost or link in refusals) and link.capacity.holds(need)]
                # A link that worked before it was lost is soon replaced, so it is worth waiting for.
                if not able and not any(link.lost and link.keys for link in links):
                    raise _no_node(wall, need, links, refusals)
                after = {link: total([link.used, need]) for link in able if link.is_ready}
                if free := [link for link, used in after.items() if link.capacity.holds(used)]:
                    link = min(free, key=lambda link: after[link].share_of(link.capacity))
                    link.claims[key := new_key()] = need
                    return Placement(link, key, need)
                if time.monotonic() >= deadline:
                    raise TimeoutError(f"no node had {need} free in time: close a sandbox, add a node, or raise `wait`")
                self._changed.wait(min(deadline - time.monotonic(), _REFRESH_INTERVAL))

    def forget(self, link: NodeLink, key: str) -> None:
        link.send("forget", key)
        link.inbox.approvers.pop(key, None)
        link.free(key)

    def close(self) -> None:
        """Shut down every actor. Raises if a node that is still there could not seal a record."""
        with self._refreshing:
            self._is_closed = True
        self.dropped.put(None)
        self._thread.join()
        with contextlib.ExitStack() as stack:
            for link in self.every_link:
                stack.callback(link.join)
            for link in self.links.values():
                stack.callback(_shut_down, link)
                link.send("shutdown")  # All at once, before any is waited for.

    def _require_open(self) -> None:
        if self._is_closed:
            raise SandboxGone("the cluster has been closed")

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _maintain(self) -> None:
        due = time.monotonic() + _REFRESH_INTERVAL
        while not self._is_closed:
            with contextlib.suppress(queue.Empty):
                if dropped := self.dropped.get(timeout=max(due - time.monotonic(), 0)):
                    self.forget(*dropped)
            if time.monotonic() >= due:
                with contextlib.suppress(ray.exceptions.RayError):  # Each link detects a Ray failure by itself.
                    self._refresh()
                due = time.monotonic() + _REFRESH_INTERVAL

    def _refresh(self) -> None:
        with self._refreshing:
            if self._is_closed:
                return
            links = {node: self._link_to(node, address, capacity) for node, address, capacity in _alive()}
            for old in set(self.links.values()) - set(links.values()):
                old.mark_lost("has left the cluster")
                if old.keys:
                    self._past.append(old)
            self.links = links
        self._wake()

    def _link_to(self, node: str, address: str, capacity: Room) -> NodeLink:
        """Return the node's link, or a new one if that is lost. A new actor has none of the old one's sandboxes."""
        link = self.links.get(node)
        if link is None or (link.lost and (link.keys or time.monotonic() > link.created + _RESTART_DELAY)):
            return NodeLink(node, address, capacity, self._wake)
        return link


def _wall_of(policy: Policy) -> Policy:
    """Return a minimal policy with which a node can test that it supports this policy's isolation.

    The only limit kept is a fractional CPU, since that is the one that some nodes cannot enforce.
    """
    limits = Limits(cpus=0.99) if (policy.limits.cpus or 1) < 1 else Limits()
    return Policy(isolation=policy.isolation, vm=policy.vm, limits=limits, purpose="find out if this wall can be built")


def _alive() -> Iterator[tuple[str, str, Room]]:
    """Yield the live nodes that have CPUs. One without, as a head often is, is not meant for work."""
    for node in ray.nodes() if ray.is_initialized() else ():
        if node["Alive"] and (cpus := node["Resources"].get("CPU")):
            yield node["NodeID"], node["NodeManagerAddress"], Room.of(cpus, node["Resources"].get("memory", 0))


def _shut_down(link: NodeLink) -> None:
    try:
        with contextlib.suppress(SandboxGone):
            if link.is_ready:
                link.call_uncancelled("shutdown")
    finally:
        link.mark_lost("was left when the cluster was closed")


def _described(link: NodeLink) -> NodeInfo:
    (cpus, memory), used = link.capacity, link.used
    free = max(cpus - used.millicpus, 0) / 1000, max(memory - used.memory, 0)
    return NodeInfo(link.node, link.address, cpus / 1000, memory, *free, link.lost and f"it {link.lost}")


def _no_node(wall: str, need: Room, links: list[NodeLink], refusals: dict[NodeLink, ImmureError]) -> HostUnsupported:
    def reason(link: NodeLink) -> str:
        if link in refusals:
            return refusals[link].message
        return f"it {link.lost}" if link.lost else f"it has only {link.capacity}"

    reasons = "".join(f"\n  {link.address}: {reason(link)}" for link in links) or " none is alive and has CPUs"
    fix = next((each.fix for each in refusals.values() if each.fix), "ask for less, or add a node that has immure")
    return HostUnsupported(f"no node can start a {wall} sandbox with {need}:{reasons}", fix=fix)
