"""A task from its start to its end: its policy, record, gate, clock, sandboxes and children."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Protocol

from immure import __version__, steps
from immure.api import lineage
from immure.api.asking import Asking
from immure.api.result import Notice
from immure.errors import ImmureError, PolicyError, SandboxGone
from immure.gate import Allow, Gate, Request, Scope
from immure.policy import Limits, Policy, PolicySource
from immure.record import state
from immure.record.writer import FORMAT_VERSION, Record, new_task_id
from immure.text import harmless

if TYPE_CHECKING:
    from immure.api.control import Control, Handler
    from immure.api.custody import Custody
    from immure.credentials.vault import Vault
    from immure.egress.network import TaskNetwork
    from immure.gate.questions import Approver

_WITHIN = Allow("delegation", "the child has nothing that this task lacks")


class Member(Protocol):
    """A sandbox or a child task."""

    def kill(self, cause: str) -> None: ...

    def close(self) -> None: ...


class Lifetime:
    def __init__(
        self,
        policy: Policy,
        *,
        logs: bool = True,
        approver: "Approver | None" = None,
        parent: "Lifetime | None" = None,
        name: str | None = None,
    ) -> None:
        """With `logs`, notices that call for the user's attention also go to the `immure` logger."""
        self.parent = parent
        self.root: Lifetime = parent.root if parent else self
        #: The ids of its ancestors, from the root task down.
        self.chain: tuple[str, ...] = (*parent.chain, parent.record.task) if parent else ()
        self.scope: Scope = (
            Scope(policy, parent=parent.scope) if parent else Scope(policy, ceiling=lineage.ceiling_over(policy))
        )
        self.deadline: float = min(
            time.monotonic() + (self.limits.time or math.inf), parent.deadline if parent else math.inf
        )
        self.asking: Asking = parent.asking if parent else Asking(policy, approver, self, logs=logs)
        self.notices: list[Notice] = []
        self._logs = logs
        self._pid = os.getpid()
        self._lock = threading.Condition(threading.RLock())
        self._closing, self._listening = threading.RLock(), threading.Lock()
        self._members: list[Member] = []
        self._started = self._under_way = 0
        self._network: TaskNetwork | None = None
        self._custody: Custody | None = None
        self._control: Control | None = None
        #: What is undone at the end, once every member has ended.
        self._possessions = contextlib.ExitStack()
        self._ended: str | None = None
        self._closed = False
        self._bell = steps.Bell()
        self.record: Record = Record(policy.agent, name)
        self.gate = Gate(self.record, deadline=self.deadline, scope=self.scope)
        try:
            self._write_start()
        except BaseException:
            self.record.close()
            raise
        try:
            if not parent:
                self._begin_tree()
            self.take_file_labels()
        except BaseException as error:
            self.note("task.failed", self.record.task, reason=getattr(error, "message", type(error).__name__))
            self.close()
            raise

    def _write_start(self) -> None:
        tree, ceiling = self.scope.tree, self.scope.ceiling
        with tree.lock:
            self._labels = tree.labels
            above = {"parent": self.chain[-1], "chain": self.chain, "labels": sorted(tree.labels)} if self.chain else {}
            self.record.append(
                "task.start",
                self.policy.source or "policy",
                format=FORMAT_VERSION,
                immure=__version__,
                user=os.geteuid() if hasattr(os, "geteuid") else None,
                pid=self._pid,
                **lineage.described(self.policy),
                **above,
                **({"ceiling": lineage.described(ceiling)} if ceiling and not self.chain else {}),
            )
            tree.watch(self._note_labels)

    def _note_labels(self, cause: str) -> None:
        for label in sorted(self.scope.tree.labels - self._labels):
            self.note("label.add", label, source=cause)
        self._labels = self.scope.tree.labels

    def _begin_tree(self) -> None:
        """Most tasks have neither a kept home nor credentials, and load none of that code."""
        policy = self.policy
        self.scope.tree.desk = self.asking.desk
        if policy.files.home and hasattr(os, "O_PATH"):
            from immure.api.homes import SharedHome

            home = SharedHome(policy.files.home, self.record.task, self.scope.tree)
            self.listen("label", home.hear)
            self._possessions.callback(home.leave)
            home.join()
        self.take_file_labels()  # Before the leases, about which a rule may have something to say.
        if policy.secrets or (os.name == "posix" and state.has_any(state.OWED)):
            from immure.api.custody import Custody

            self._custody = Custody(policy, self.record.task, self.gate, self.note, self.notify)
            self._possessions.callback(self._custody.close)
            if policy.secrets:
                self.listen("revoke", self._custody.revoke)
        if policy.secrets and self.deadline != math.inf:  # Leases end on time even if no sandbox ever starts.
            steps.in_background(self._keep_time())

    def take_file_labels(self) -> None:
        for labels, path in lineage.file_labels(self.scope):
            self.scope.tree.label(labels, path)

    def listen(self, op: str, handler: "Handler") -> None:
        """Take this kind of message from other immure commands."""
        if not hasattr(os, "O_PATH"):
            return
        from immure.api.control import Control

        with self._listening:
            self._control = self._control or Control(self.record.folder)
            self._control.handlers[op] = handler

    def _stop_listening(self) -> None:
        if self._control:
            self._control.close()

    @property
    def policy(self) -> Policy:
        return self.scope.policy

    @property
    def limits(self) -> Limits:
        return lineage.limits_of(self.scope.policies, self.scope.ceiling)

    @property
    def vault(self) -> "Vault | None":
        return self.root._custody.vault if self.root._custody else None

    @property
    def programs(self) -> list[str]:
        """The files that the host executes on the task's behalf."""
        return [*(self.root._custody.programs if self.root._custody else ()), *self.asking.programs]

    def delegate(self, source: PolicySource) -> "Lifetime":
        self.require_running()
        if len(self.chain) + 1 >= lineage.DEEPEST:
            raise PolicyError(f"a chain of delegation has at most {lineage.DEEPEST} tasks")
        policy, name = lineage.under(self.scope, source), new_task_id()
        described = lineage.described(policy)
        self.gate.require(Request("task.delegate", name, described, arguments=described), _WITHIN)
        child = Lifetime(policy, logs=self._logs, parent=self, name=name)
        try:
            self.adopt(child)
        except BaseException:
            child.close()
            raise
        return child

    def hold_family(self, stack: contextlib.ExitStack) -> list["Lifetime"]:
        """This task and its descendants, none of which starts a sandbox or a child until `stack` is closed."""
        self.require_ours()
        stack.enter_context(self._lock)
        children = [member for member in self._members if isinstance(member, Lifetime)]
        return [self, *(each for child in children for each in child.hold_family(stack))]

    @property
    def has_sandboxes(self) -> bool:
        return bool(self._under_way) or any(not isinstance(member, Lifetime) for member in self._members)

    @property
    def is_ours(self) -> bool:
        """False in a forked child, which must neither use nor end its parent's task."""
        return os.getpid() == self._pid

    @contextlib.contextmanager
    def starting(self) -> Iterator[int]:
        """Gives the new sandbox's number. `close` waits, so that a start that it overtakes is still recorded whole."""
        self.require_running()
        with self._lock:
            self.require_running()
            number = self._started = self._started + 1
            self._under_way += 1
        try:
            if number == 1 and self.deadline != math.inf and not (self._custody and self._custody.vault.leases):
                steps.in_background(self._keep_time())
            yield number
        finally:
            with self._lock:
                self._under_way -= 1
                self._lock.notify_all()

    @property
    def network(self) -> "TaskNetwork":
        from immure.egress.network import TaskNetwork

        with self._lock:
            if self._network is None:
                leases = self.vault.leases if self.vault else {}
                self._network = TaskNetwork(self.gate, self.record.task, leases, self._list_tls_keys)
            return self._network

    def _list_tls_keys(self) -> Callable[[], None]:
        from immure.api.tlskeys import TlsKeys

        keys = TlsKeys(self.policy, self.record.task)
        self._possessions.callback(keys.close)
        return keys.mark_use

    def forget_network(self) -> None:
        """Later sandboxes are furnished anew."""
        self._network = None

    def adopt(self, member: Member) -> None:
        """From now on it ends with the task."""
        with self._lock:
            self.require_running()
            self._members.append(member)

    def require_ours(self) -> None:
        if not self.is_ours:
            raise SandboxGone("the task belongs to the process that this one was forked from")

    def require_running(self) -> None:
        self.require_ours()
        if self._ended or time.monotonic() >= self.deadline:
            reason = "has ended" if self._ended == "closed" else "has reached its time limit"
            raise SandboxGone(f"task {self.record.task} {reason}")

    def forget(self, member: Member) -> None:
        with self._lock, contextlib.suppress(ValueError):
            self._members.remove(member)

    def _keep_time(self) -> steps.Steps[None]:
        with self._bell.listening() as closed:
            while not self._ended and time.monotonic() < self.deadline:
                yield steps.Wait([closed], until=self.deadline)
        if not self._ended:
            self.expire()

    def expire(self) -> None:
        """The time is up."""
        with self._lock:
            first, self._ended = not self._ended, self._ended or "time"
            for member in self._members:
                member.kill("time")
            self.gate.stop_asking()
            if first:
                self.note("limit", "time", amount=self.limits.time)
                if self._custody:
                    self._custody.end_soon()

    def kill(self, cause: str) -> None:
        """End all that runs for it, without waiting."""
        if cause == "time" or time.monotonic() >= self.deadline:
            self.expire()
        with self._lock:
            self._ended = self._ended or "closed"
            for member in self._members:
                member.kill("stopped")
            self.gate.stop_asking()

    def note(self, operation: str, resource: str, **details: object) -> None:
        """Record an outcome. It has happened, so a record that cannot be written must not stop the clean-up."""
        try:
            self.record.append(operation, resource, **details)
        except ImmureError as error:
            notice = Notice("record", "the record", f"is incomplete: {error.message}")
            if notice not in self.notices:
                self._tell(notice)

    def notify(self, notice: Notice, *, aloud: bool = True) -> None:
        self.note(f"notice.{notice.kind}", notice.resource, message=notice.message)
        if aloud:
            self._tell(notice)

    def _tell(self, notice: Notice) -> None:
        self.notices.append(notice)
        if self._logs and notice.kind not in ("installation", "unreachable"):
            import logging

            logging.getLogger("immure").warning("immure: %s", harmless(str(notice)))

    def abandon(self) -> None:
        """Nothing refers to the task any more. The collector may be interrupting anything, so close elsewhere."""
        if self._closed or not self.is_ours:
            return
        if threading.main_thread().is_alive():
            threading.Thread(target=self.close, name="immure-close").start()
        else:
            self.close()

    def close(self) -> None:
        if not self.is_ours:
            return
        with self._closing, contextlib.ExitStack() as stack:
            if self._closed:
                return
            self.kill("stopped")
            with self._lock:
                self._closed = True
                self._lock.wait_for(lambda: not self._under_way)
                members = list(self._members)
            self._bell.ring()
            if self.parent:
                stack.callback(self.parent.forget, self)
            stack.callback(self.record.close)
            stack.callback(self.note, "task.end", self.record.task, ended=self._ended)
            stack.callback(self.scope.tree.unwatch, self._note_labels)
            stack.callback(self._stop_listening)
            stack.callback(self.gate.close)
            stack.callback(self._possessions.close)
            for member in members:
                stack.callback(member.close)
