"""A sandbox's network, and the network configuration that all sandboxes of one task share."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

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
    from immure.runtime.features.git_keys import GitKeys


class _SharedNetwork(TaskFeature):
    def __init__(self, task: TaskRuntime) -> None:
        self._task = task
        self._lock = threading.Lock()
        self._network: TaskNetwork | None = None
        self._revision = task.scope.revision
        self._listed_keys = contextlib.ExitStack()

    def get(self) -> TaskNetwork:
        """Return the network for a new sandbox. It is configured anew whenever the task has been narrowed."""
        task = self._task
        with self._lock:
            if self._network is None or self._revision != task.scope.revision:
                self._revision = task.scope.revision
                self._network = TaskNetwork(task.gate, task.record.task, leases_of(task), self._list_tls_keys)
            return self._network

    def _list_tls_keys(self) -> Callable[[], None]:
        from immure.runtime.features.tls_keys import TlsKeys

        keys = TlsKeys(self._task.policy, self._task.record.task)
        self._listed_keys.callback(keys.close)
        return keys.mark_use

    def close(self) -> None:
        self._listed_keys.close()


class Network(SandboxFeature):
    def __init__(self, sandbox: SandboxRuntime, *, publishes: bool) -> None:
        self._sandbox, self._publishes = sandbox, publishes
        self._unrouted = 0
        self._git_keys: GitKeys | None = None

    def contribute(self, spec: SandboxSpec) -> SandboxSpec:
        shared = self._sandbox.task.feature(_SharedNetwork).get()
        self._own = SandboxNetwork(shared, self._sandbox.number, publishes=self._publishes)
        self._own.gate.git_remotes = spec.git_remotes
        for_secrets = (gitconfig.Setting(*each) for each in shared.git_settings(spec.git_remotes))
        settings = gitconfig.render(each for each in for_secrets if not _leads_away_from_ssh(each, spec.policy))
        spec = spec.with_files({spec.git_config: spec.access.files[spec.git_config] + settings})
        home = spec.access.kept_home
        spec = spec.replace(network=shared.configuration).with_amendment(lambda plan: shared.with_trust(plan, home))
        layout = self._sandbox.feature(Workspace).layout
        must_sign = _must_sign(layout, spec.policy)
        if spec.policy.ssh or spec.policy.sign or must_sign:
            from immure.runtime.features import git_keys

            self._git_keys = git_keys.GitKeys(self._sandbox, layout, self._own)
            return self._git_keys.contribute(spec, must_sign=must_sign)
        return spec

    def attach(self) -> None:
        self._own.start(self._sandbox.init.handles, self._sandbox.init.lend_socket)
        if self._git_keys:
            self._git_keys.attach()

    def refuse(self, operation: str, resource: str, rule: str, reason: str, fix: str | None) -> None:
        """Record a refusal, and count it among the sandbox's denials."""
        self._own.gate.refusal(operation, resource, rule, reason, fix)

    def denials(self, *, after_failure: bool = False) -> Counter[Denial]:
        """Return the denials. Attempts on unroutable addresses count only after a failure: many are harmless probes."""
        if after_failure and (count := self._sandbox.wall.unrouted()) > self._unrouted:
            self._unrouted = count
            reason = "a program tried an address, not a name, that no grant lists"
            self.refuse("network.connect", "an address", "network.unlisted", reason, "--allow ADDRESS:PORT")
        return self._own.gate.denials()

    def cut_off(self) -> None:
        self._own.cut()

    def stop(self, *, gently: bool) -> None:
        if hasattr(self, "_own"):
            self._own.close(gently=gently)

    def report(self) -> None:
        for destination, reason in self._own.gate.failures.items():
            notice = Notice("unreachable", destination, f"is granted, but could not be reached: {reason}")
            self._sandbox.task.notify(notice)


def _must_sign(layout: Layout, policy: Policy) -> bool:
    """Return whether the user's settings require signing, and a commit could reach the host or a server."""
    can_leave = any(layout.access.grants.values()) or bool(policy.network or policy.ssh or policy.asks_about_hosts)
    return can_leave and not layout.access.is_tenants and layout.git_settings.requires_signing(layout.repository)


def _leads_away_from_ssh(setting: gitconfig.Setting, policy: Policy) -> bool:
    """Return whether a setting would send git to HTTPS, for a secret's sake, where the policy grants SSH."""
    remote = destination_of(setting.value) if setting.section == "url" else None
    return remote is not None and any(grant.name == remote[0] for grant in policy.ssh)
