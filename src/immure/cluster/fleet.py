"""Keep a link to every node, and choose one for each sandbox."""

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
from immure.cluster.link import Link, new_key
from immure.errors import HostUnsupported, ImmureError, SandboxGone
from immure.policy import Limits, Policy

_LOOK_EVERY = 1.0
#: Seconds between two actors on one node, if the first never started.
_START_AGAIN = 30.0


class NodeInfo(msgspec.Struct, frozen=True):
    id: str
    address: str
    cpus: float
    memory: int
    #: Less what every driver's sandboxes have reserved.
    free_cpus: float
    free_memory: int
    #: Why it gets no sandbox at present.
    problem: str | None = None


class Place(NamedTuple):
    """Room that is reserved for one sandbox."""

    link: Link
    key: str
    need: Room


class Fleet:
    def __init__(self) -> None:
        #: Every link that has worked, for its keys and its tasks; and the latest to each node that is alive.
        self._past: list[Link] = []
        self.links: dict[str, Link] = {}
        #: What the driver no longer refers to. The collector adds to it, and so it takes no lock.
        self.dropped: queue.SimpleQueue[tuple[Link, str] | None] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._looking = threading.Lock()
        self._is_closed = False
        self._look()
        self._thread = threading.Thread(target=self._keep_house, name="immure-cluster", daemon=True)
        self._thread.start()

    @property
    def every_link(self) -> list[Link]:
        with self._looking:
            return [*self._past, *self.links.values()]

    def nodes(self) -> list[NodeInfo]:
        """It waits for those that are starting."""
        self._require_open()
        self._look()
        with self._changed:
            self._changed.wait_for(lambda: all(link.keys or link.lost for link in self.links.values()))
        return [_described(link) for link in self.links.values()]

    def place(self, policy: Policy, need: Room, wait: float | None) -> Place:
        wall = _wall_of(policy)
        deadline = time.monotonic() + (math.inf if wait is None else wait)
        refusals: dict[Link, ImmureError] = {}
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

    def _choose(self, need: Room, refusals: dict[Link, ImmureError], deadline: float, wall: str) -> Place:
        with self._changed:
            while True:
                self._require_open()
                links = list(self.links.values())
                able = [link for link in links if not (link.lost or link in refusals) and link.capacity.holds(need)]
                if not able and not any(link.lost and link.keys for link in links):  # That one will go, or start anew.
                    raise _no_node(wall, need, links, refusals)
                after = {link: total([link.used, need]) for link in able if link.is_ready}
                if free := [link for link, used in after.items() if link.capacity.holds(used)]:
                    link = min(free, key=lambda link: after[link].share_of(link.capacity))
                    link.claims[key := new_key()] = need
                    return Place(link, key, need)
                if time.monotonic() >= deadline:
                    raise TimeoutError(f"no node had {need} free in time: close a sandbox, add a node, or raise `wait`")
                self._changed.wait(min(deadline - time.monotonic(), _LOOK_EVERY))

    def forget(self, link: Link, key: str) -> None:
        link.send("forget", key)
        link.inbox.approvers.pop(key, None)
        link.free(key)

    def close(self) -> None:
        """Raises if a node that is still there could not seal a record."""
        with self._looking:
            self._is_closed = True
        self.dropped.put(None)
        self._thread.join()
        with contextlib.ExitStack() as stack:
            for link in self.every_link:
                stack.callback(link.join)
            for link in self.links.values():
                stack.callback(_shut, link)
                link.send("shut")  # All at once, before any is waited for.

    def _require_open(self) -> None:
        if self._is_closed:
            raise SandboxGone("the cluster has been closed")

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _keep_house(self) -> None:
        due = time.monotonic() + _LOOK_EVERY
        while not self._is_closed:
            with contextlib.suppress(queue.Empty):
                if dropped := self.dropped.get(timeout=max(due - time.monotonic(), 0)):
                    self.forget(*dropped)
            if time.monotonic() >= due:
                with contextlib.suppress(ray.exceptions.RayError):  # The links find out for themselves.
                    self._look()
                due = time.monotonic() + _LOOK_EVERY

    def _look(self) -> None:
        with self._looking:
            if self._is_closed:
                return
            links = {node: self._link_to(node, address, capacity) for node, address, capacity in _alive()}
            for old in set(self.links.values()) - set(links.values()):
                old.lose("has left the cluster")
                self._past += [old] if old.keys else []
            self.links = links
        self._wake()

    def _link_to(self, node: str, address: str, capacity: Room) -> Link:
        """An actor that takes another's place has none of its sandboxes."""
        link = self.links.get(node)
        if link is None or (link.lost and (link.keys or time.monotonic() > link.born + _START_AGAIN)):
            return Link(node, address, capacity, self._wake)
        return link


def _wall_of(policy: Policy) -> Policy:
    """What a node must be able to build. Part of a CPU is the one limit that some cannot hold."""
    limits = Limits(cpus=0.99) if (policy.limits.cpus or 1) < 1 else Limits()
    return Policy(isolation=policy.isolation, vm=policy.vm, limits=limits, purpose="find out if this wall can be built")


def _alive() -> Iterator[tuple[str, str, Room]]:
    """A node without CPUs, as a head often is, is not meant for work."""
    for node in ray.nodes() if ray.is_initialized() else ():
        if node["Alive"] and (cpus := node["Resources"].get("CPU")):
            yield node["NodeID"], node["NodeManagerAddress"], Room.of(cpus, node["Resources"].get("memory", 0))


def _shut(link: Link) -> None:
    try:
        with contextlib.suppress(SandboxGone):
            if link.is_ready:
                link.call_uncancelled("shut")
    finally:
        link.lose("was left when the cluster was closed")


def _described(link: Link) -> NodeInfo:
    (cpus, memory), used = link.capacity, link.used
    free = max(cpus - used.millicpus, 0) / 1000, max(memory - used.memory, 0)
    return NodeInfo(link.node, link.address, cpus / 1000, memory, *free, link.lost and f"it {link.lost}")


def _no_node(wall: str, need: Room, links: list[Link], refusals: dict[Link, ImmureError]) -> HostUnsupported:
    def reason(link: Link) -> str:
        if link in refusals:
            return refusals[link].message
        return f"it {link.lost}" if link.lost else f"it has only {link.capacity}"

    reasons = "".join(f"\n  {link.address}: {reason(link)}" for link in links) or " none is alive and has CPUs"
    fix = next((each.fix for each in refusals.values() if each.fix), "ask for less, or add a node that has immure")
    return HostUnsupported(f"no node can start a {wall} sandbox with {need}:{reasons}", fix=fix)
