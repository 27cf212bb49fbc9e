"""The private networks on which a task's services reach each other."""

import os
import socket
import threading

import msgspec

from immure.errors import HostUnsupported, PolicyError
from immure.inside.core import wire
from immure.network.topology import Place, Topology
from immure.runtime.feature import SandboxFeature
from immure.runtime.features.network import Network
from immure.runtime.sandbox import SandboxRuntime
from immure.runtime.task import TaskRuntime
from immure.walls import reconfiguring, replies
from immure.walls.base import SandboxSpec
from immure.walls.init import TIMEOUT, Init


class Mesh:
    """One set of networks. Its switch, which holds their bridges, exists only while a sandbox is linked to it."""

    def __init__(self, task: TaskRuntime, topology: Topology) -> None:
        """Record the networks. Raises `PolicyError` if the task's wall cannot link sandboxes."""
        if topology.subnets and task.policy.isolation != "container":
            problem = f"network {next(iter(topology.subnets))}: only the container wall can link services to each other"
            raise PolicyError(problem, fix='use `isolation = "container"`, or `network_mode: none` for each service')
        self.topology = topology
        self._switch: int | None = None
        self._linked: set[Init] = set()
        #: Also keeps two helpers from reading each other's replies on the switch's socket.
        self._lock = threading.Lock()
        for name, segment in topology.segments.items():
            if services := topology.members_of(name):
                members = {service: topology.addresses.get(name, {}).get(service) for service in services}
                subnet = str(topology.subnets[name]) if name in topology.subnets else None
                task.note("network.create", name, internal=segment.internal, subnet=subnet, members=members)

    def member(self, service: str, sandbox: SandboxRuntime) -> SandboxFeature:
        """Return the feature that makes a starting sandbox this service, or a fork of it."""
        return Membership(self, sandbox, self.topology.place(service, is_fork=sandbox.service != service))

    def link(self, init: Init, place: Place) -> None:
        reconfiguring.keep_namespaces(init)
        with self._lock:
            self._linked.add(init)
            if self._switch is None:
                maker = init.start_helper("switch", {"bridges": list(self.topology.bridges.values())}, (), {})
                (self._switch,) = _outcome(maker)
            request = {"links": [each._asdict() for each in place.links]}
            _outcome(init.start_helper("link", request, ("net",), {"switch": self._switch}))

    def unlink(self, init: Init) -> None:
        """Forget a sandbox that has ended. The kernel removes its links with its namespace, in its own time."""
        with self._lock:
            self._linked.discard(init)
            if self._switch is not None and not self._linked:
                os.close(self._switch)
                self._switch = None


class Membership(SandboxFeature):
    """Gives a sandbox a service's host name, links and view of names."""

    def __init__(self, mesh: Mesh, sandbox: SandboxRuntime, place: Place) -> None:
        self._mesh, self._sandbox, self._place = mesh, sandbox, place

    def open(self) -> None:
        self._sandbox.feature(Network).take_place(self._place)

    def contribute(self, spec: SandboxSpec) -> SandboxSpec:
        place = self._place
        spec = spec.with_files({"/etc/hosts": place.hosts_file, "/etc/hostname": f"{place.hostname}\n"})
        if place.links:  # nmap takes root to have raw sockets, and otherwise gives up.
            spec = spec.replace(variables=spec.variables | {"NMAP_UNPRIVILEGED": "1"})
        return spec.with_amendment(lambda plan: msgspec.structs.replace(plan, hostname=place.hostname))

    def confined(self) -> None:
        if self._place.links:
            self._mesh.link(self._sandbox.init, self._place)

    def stop(self, *, gently: bool) -> None:
        self._mesh.unlink(self._sandbox.init)


def _outcome(helper: socket.socket) -> list[int]:
    """Wait for a helper to finish, and return the descriptors that it sends."""
    with helper:
        helper.settimeout(TIMEOUT)
        reply, descriptors = replies.receive(helper)
    if isinstance(reply, replies.Ready):
        return descriptors
    wire.close_all(descriptors)
    reason = f"{reply.layer}: {reply.detail}" if isinstance(reply, replies.Failed) else "its helper died"
    raise HostUnsupported(
        f"cannot link the task's services to each other: {reason}",
        fix="the kernel needs veth, bridge and nf_tables (`sudo modprobe -a veth bridge nf_tables`), "
        "and /proc/sys/net must be writable",
    )
