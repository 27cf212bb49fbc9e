"""A sandbox's network, and the network configuration that all sandboxes of one task share."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from immure.gate import Denial
from immure.network.task_network import SandboxNetwork, TaskNetwork
from immure.policy import Policy
from immure.policy.sections.ssh import destination_of
from immure.runtime.feature import SandboxFeature, TaskFeature
from immure.runtime.features.credentials import leases_of
from immure.runtime.features.workspace import Workspace
from immure.runtime.results import Notice
from immure.runtime.sandbox import SandboxRuntime
from immure.runtime.task import TaskRuntime
from immure.walls.base import SandboxSpec
from immure.workspace.git import config as gitconfig
from immure.workspace.grants.layout import Layout

if TYPE_CHECKING:
    from immure.network.topology import Place
    from immure.runtime.features.git_keys import GitKeys
    from immure.runtime.features.tls_keys import TlsKeys


class SharedNetwork(TaskFeature):
    def __init__(self, task: TaskRuntime) -> None:
        self._task = task
        #: Held while the task is widened, so that no sandbox's network starts or stops meanwhile.
        self.lock = threading.RLock()
        #: The networks of the task's running sandboxes.
        self.running: list[Network] = []
        #: How often the task has been widened.
        self.widenings = 0
        self._network: TaskNetwork | None = None
        self._revision: object = None
        self._expects_hosts = False
        self._listed_keys: list[TlsKeys] = []

    def expect_hosts(self) -> None:
        """Have sandboxes trust a certificate authority from their start, even before a host is allowed.

        A program that reads its authorities once, or only from a variable, can then reach a host that is allowed later.
        """
        self._expects_hosts = True

    def get(self) -> TaskNetwork:
        """Return the network for a new sandbox. It is configured anew whenever the task's grants have changed."""
        task = self._task
        with self.lock:
            revision = task.scope.revision, self.widenings
            if self._network is None or self._revision != revision:
                network = TaskNetwork(task.gate, task.record.task, leases_of(task), self._list_tls_keys)
                if self._expects_hosts:
                    network.open_outbound(opens_tls=True)
                self._network, self._revision = network, revision
            return self._network

    def _list_tls_keys(self) -> Callable[[], None]:
        from immure.runtime.features.tls_keys import TlsKeys

        self._listed_keys.append(keys := TlsKeys(self._task.policy, self._task.record.task))
        return keys.mark_use

    def note_widening(self) -> None:
        self.widenings += 1
        for keys in self._listed_keys:
            keys.follow(self._task.policy)

    def close(self) -> None:
        with self.lock:
            for keys in self._listed_keys:
                keys.close()


class Network(SandboxFeature):
    def __init__(self, sandbox: SandboxRuntime, *, publishes: bool) -> None:
        self.sandbox, self._publishes = sandbox, publishes
        self._of_task = sandbox.task.feature(SharedNetwork)
        self._unrouted = 0
        self._git_keys: GitKeys | None = None
        self._place: Place | None = None

    def take_place(self, place: "Place") -> None:
        """Serve the sandbox as a member of the task's own networks. Call this before `contribute`."""
        self._place = place

    def contribute(self, spec: SandboxSpec) -> SandboxSpec:
        with self._of_task.lock:
            self._widenings = self._of_task.widenings
            shared = self.shared = self._of_task.get()
            #: The files with which the sandbox trusts certificate authorities, among others.
            self.files = shared.configuration.files
        self.own = SandboxNetwork(shared, self.sandbox.number, publishes=self._publishes, place=self._place)
        self.own.gate.git_remotes = spec.git_remotes
        for_secrets = (gitconfig.Setting(*each) for each in shared.git_settings(spec.git_remotes))
        settings = gitconfig.render(each for each in for_secrets if not _leads_away_from_ssh(each, spec.policy))
        spec = spec.with_files({spec.git_config: spec.access.files[spec.git_config] + settings})
        home = self.kept_home = spec.access.kept_home
        configuration = shared.configuration
        if self._place:
            configuration = msgspec.structs.replace(configuration, listeners=self.own.listeners(shared.policy))
        spec = spec.replace(network=configuration).with_amendment(lambda plan: shared.with_trust(plan, home))
        layout = self.sandbox.feature(Workspace).layout
        must_sign = _must_sign(layout, spec.policy)
        if spec.policy.ssh or spec.policy.sign or must_sign:
            from immure.runtime.features import git_keys

            self._git_keys = git_keys.GitKeys(self.sandbox, layout, self.own)
            return self._git_keys.contribute(spec, must_sign=must_sign)
        return spec

    def attach(self) -> None:
        self.own.start(self.sandbox.init.handles, self.sandbox.init.lend_socket)
        with self._of_task.lock:
            self._of_task.running.append(self)
            if self._widenings != self._of_task.widenings:
                from immure.runtime.features import late_network

                late_network.catch_up(self)
        if self._git_keys:
            self._git_keys.attach()

    def refuse(self, operation: str, resource: str, rule: str, reason: str, fix: str | None) -> None:
        """Record a refusal, and count it among the sandbox's denials."""
        self.own.gate.refusal(operation, resource, rule, reason, fix)

    def denials(self, *, after_failure: bool = False) -> Counter[Denial]:
        """Return the denials. Attempts on unroutable addresses count only after a failure: many are harmless probes."""
        if after_failure and (count := self.sandbox.wall.unrouted()) > self._unrouted:
            self._unrouted = count
            if self.own.has_way_out:
                reason = "a program tried an address, not a name, that no grant lists"
                self.refuse("network.connect", "an address", "network.unlisted", reason, "--allow ADDRESS:PORT")
            else:
                reason = "a program tried an address that is on none of this service's networks"
                self.refuse("network.connect", "an address", "network.separate", reason, "change its `networks`")
        return self.own.gate.denials()

    def cut_off(self) -> None:
        self.own.cut()

    def stop(self, *, gently: bool) -> None:
        with self._of_task.lock, contextlib.suppress(ValueError):
            self._of_task.running.remove(self)
        if hasattr(self, "own"):
            self.own.close(gently=gently)

    def report(self) -> None:
        for destination, reason in self.own.gate.failures.items():
            notice = Notice("unreachable", destination, f"is granted, but could not be reached: {reason}")
            self.sandbox.task.notify(notice)


def _must_sign(layout: Layout, policy: Policy) -> bool:
    """Return whether the user's settings require signing, and a commit could reach the host or a server."""
    can_leave = any(layout.access.grants.values()) or bool(policy.network or policy.ssh or policy.asks_about_hosts)
    return can_leave and not layout.access.is_tenants and layout.git_settings.requires_signing(layout.repository)


def _leads_away_from_ssh(setting: gitconfig.Setting, policy: Policy) -> bool:
    """Return whether a setting would send git to HTTPS, for a secret's sake, where the policy grants SSH."""
    remote = destination_of(setting.value) if setting.section == "url" else None
    return remote is not None and any(grant.name == remote[0] for grant in policy.ssh)
