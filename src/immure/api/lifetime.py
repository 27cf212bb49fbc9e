"""A task from its start to its end: its policy, record, gate, clock, sandboxes and children."""

import contextlib
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar, cast

from immure import steps
from immure.api import housekeeping, lineage
from immure.api.asking import Asking
from immure.api.control import Control, Handler, Message, sender
from immure.api.journal import Journal
from immure.api.members import Closable, Member, Walled
from immure.api.members import StopOrder as StopOrder
from immure.api.result import Notice
from immure.errors import PolicyError, SandboxGone, name_shortage
from immure.gate import Allow, Gate, Request, Scope
from immure.policy import Limits, Policy, PolicySource
from immure.record import state
from immure.record.writer import Record, new_task_id

if TYPE_CHECKING:
    from immure.api.custody import Custody
    from immure.api.sites import Site
    from immure.attest.attester import Attester
    from immure.credentials.vault import Vault
    from immure.egress.network import TaskNetwork
    from immure.gate.questions import Approver
    from immure.record.signing import Signer
    from immure.tools.calls import Owner
    from immure.tools.guard import Offered

_NAMED = Allow("policy", "the policy names this server")
_HAS_DEVICES = Allow("devices", "the policy names this site")
_WITHIN = Allow("delegation", "the child has nothing that this task lacks")


C = TypeVar("C", bound=Closable)


class Lifetime:
    def __init__(
        self,
        policy: Policy,
        *,
        logs: bool = True,
        approver: "Approver | None" = None,
        parent: "Lifetime | None" = None,
        signers: "Sequence[Signer] | None" = None,
        name: str | None = None,
        scope: Scope | None = None,
        tenant: lineage.Tenant | None = None,
    ) -> None:
        """With `logs`, notices that call for the user's attention also go to the `immure` logger.

        One that has a parent and a `scope` of its own also has its own secrets and image.
        """
        self.parent = parent
        self.tenant: lineage.Tenant | None = parent.tenant if parent else tenant
        self.root: Lifetime = parent.root if parent and not scope else self
        self.scope: Scope = scope or (
            Scope(policy, parent=parent.scope)
            if parent
            else Scope(policy, ceilings=lineage.ceilings_over(policy, tenant))
        )
        self.deadline: float = min(
            time.monotonic() + (self.limits.time or math.inf), parent.deadline if parent else math.inf
        )
        self.asking: Asking = parent.asking if parent else Asking(policy, approver, self, logs=logs)
        self._logs = logs
        self._pid = os.getpid()
        self._lock = threading.Condition(threading.RLock())
        self._closing = threading.RLock()
        self._members: list[Member] = []
        self._started = self._under_way = self._denials = 0
        self._network: TaskNetwork | None = None
        self._custody: Custody | None = None
        self._control: Control | None = None
        self._handlers: dict[str, Handler] = {"stop": self._hear_stop}
        #: What is undone at the end, once every member has ended.
        self._possessions = contextlib.ExitStack()
        #: Its handle keeps them alive: a function may refer to the handle, whose collection ends the task.
        self.tools: weakref.WeakValueDictionary[str, Offered] = weakref.WeakValueDictionary()
        #: Those of its devices, if it is a root task.
        self.sites: list[Site] = []
        self._has_checkpoints = self._has_clock = False
        self._image: Closable | None = None
        self._home = policy.files.home  # It may be given up later.
        self._order: StopOrder | None = None
        self._ended: str | None = None
        self._closed = False
        self._bell = steps.Bell()
        self._attester: Attester | None = parent._attester if parent else self._own_attester()
        if self._attester and not parent:
            signers = (*(signers or ()), *self._attester.signers)
        self._journal: Journal = Journal(
            self.scope, parent._journal if parent else None, name, signers, tenant, logs=logs
        )
        self.record: Record = self._journal.record
        self.notices: list[Notice] = self._journal.notices
        self.gate = Gate(self.record, deadline=self.deadline, scope=self.scope)
        self.gate.on_denial, self.gate.is_halted = self._count_denial, lambda: self.stopped
        try:
            if hasattr(os, "O_PATH"):
                self._control = Control(self.record.task, self._handlers)
            if self._attester:
                self._attest(self._attester)
            if self.root is self:
                self._begin_tree()
            self.take_file_labels()
        except BaseException as error:
            self.note("task.failed", self.record.task, reason=getattr(error, "message", type(error).__name__))
            self.close()
            name_shortage(error)
            raise

    def _own_attester(self) -> "Attester | None":
        if not (self.policy.uses_a_broker or any(layer.policy.attestation for layer in self.scope.layers)):
            return None
        from immure.api import attesting

        return attesting.attester_for(self.policy, self.scope.ceilings, self.tenant)

    def _attest(self, attester: "Attester") -> None:
        from immure.api import attesting, tree_image

        if self.root is self:
            name = self.policy.image
            image = self.tree_image(tree_image.TreeImage).get(self.gate, self.require_running, name) if name else None
            attester = self._attester = attester.with_image(image.id.removeprefix("sha256:") if image else None)
        attesting.begin(attester, self.record)
        self.listen("attest", lambda message: attesting.answer(attester, self.record.task, message))

    def _begin_tree(self) -> None:
        """Most tasks have neither a kept home nor credentials, and load none of that code."""
        policy = self.policy
        self.scope.tree.desk = self.asking.desk
        for crashed in housekeeping.recover():
            self.note("task.recover", crashed)
        if policy.files.home and hasattr(os, "O_PATH"):
            from immure.api.homes import SharedHome

            home = SharedHome(policy.files.home, self.record.task, self.scope.tree)
            self.listen("label", home.hear)
            self._possessions.callback(home.leave)
            home.join()
        self.take_file_labels()  # Before the leases, about which a rule may have something to say.
        if policy.secrets or (os.name == "posix" and state.has_any(state.OWED)):
            from immure.api.custody import Custody

            self._custody = Custody(
                policy,
                self.record.task,
                self.gate,
                self.note,
                self.notify,
                (self.parent or self).policy,
                self._attester,
            )
            self._possessions.callback(self._custody.close)
            if policy.secrets:
                self.listen("revoke", self._custody.revoke)
        if policy.devices:
            self._join_sites()
        if policy.secrets:  # Leases end on time even if no sandbox ever starts.
            self._start_clock()

    def _join_sites(self) -> None:
        from immure.api import sites

        for grants in sites.by_site(self.policy):
            self.gate.require(Request("device.token", str(grants[0].gateway)), _HAS_DEVICES)
            site = sites.Site(self.policy, grants, self.record.task, self.note, lambda: self.is_running)
            self.sites.append(self._possessions.enter_context(contextlib.closing(site)))
            self.tools.update(site.offered)

    def take_file_labels(self) -> None:
        for labels, path in lineage.file_labels(self.scope):
            self.scope.tree.label(labels, path)

    def listen(self, op: str, handler: "Handler") -> None:
        """Take this kind of message from other immure commands."""
        self._handlers[op] = handler

    @property
    def policy(self) -> Policy:
        return self.scope.policy

    @property
    def limits(self) -> Limits:
        return lineage.limits_of(self.scope.policies, self.scope.ceilings)

    @property
    def vault(self) -> "Vault | None":
        return self.root._custody.vault if self.root._custody else None

    @property
    def programs(self) -> list[str]:
        """The files that the host executes on the task's behalf."""
        own = self._custody.programs if self._custody else []
        if self.parent:
            return [*own, *self.parent.programs]
        forwarding = [path for forwarder in self._journal.forwarders for path in forwarder.programs]
        if self.policy.mcp:
            from immure.api.custody import servers_programs

            own = [*own, *servers_programs(self.policy)]
        return [*own, *self.asking.programs, *forwarding, *(self.tenant.protected if self.tenant else ())]

    def delegate(self, source: PolicySource) -> "Lifetime":
        self.require_running()
        if len(self._journal.chain) + 1 >= lineage.DEEPEST:
            raise PolicyError(f"a chain of delegation has at most {lineage.DEEPEST} tasks")
        standing = self.scope.standing
        policy, name = lineage.under(self.scope, source), new_task_id()
        described = lineage.described(policy)
        self.gate.require(Request("task.delegate", name, described, arguments=described), _WITHIN)
        child = Lifetime(policy, logs=self._logs, parent=self, name=name)
        try:
            self.adopt(child)
            if self.scope.standing != standing:  # It was narrowed meanwhile.
                lineage.under(self.scope, policy)
        except BaseException:
            child.close()
            raise
        return child

    def for_server(self, server: str) -> "Lifetime":
        """The task of one of the policy's MCP servers."""
        policy, name = self.policy.of_server(server), new_task_id()
        lineage.ceilings_over(policy, self.tenant)
        self.gate.require(Request("task.delegate", name, {"server": server}), _NAMED)
        child = Lifetime(policy, logs=self._logs, parent=self, name=name, scope=self.scope.beside(policy))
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
            self._start_clock()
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

    def keep_checkpoints(self) -> None:
        """Until the task ends."""
        with self._lock:
            if not self._has_checkpoints:
                self._has_checkpoints = True
                self._possessions.callback(housekeeping.remove_checkpoints, self.record.task)

    def tree_image(self, make: Callable[[], C]) -> C:
        """The one for the whole task tree, which is made on first use and closed when the root task ends."""
        with self.root._lock:
            if self.root._image is None:
                self.root._image = make()
                self.root._possessions.callback(self.root._image.close)
            return cast(C, self.root._image)

    def offered(self, name: str) -> "Offered | None":
        """The function that this task or its nearest ancestor has wrapped under that name."""
        return self.tools.get(name) or (self.parent.offered(name) if self.parent else None)

    def tool_owner(self, *, keeps: object = None, gone: Callable[[], object] | None = None) -> "Owner":
        """For calls by the task's caller; or with `gone`, for those from inside a sandbox."""
        from immure.tools.calls import Owner

        return Owner(self.gate, self.note, self.vault.conceal if self.vault else str, self.require_ours, gone, keeps)

    @property
    def is_running(self) -> bool:
        return not (self._ended or self.stopped) and time.monotonic() < self.deadline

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
        if self.stopped:
            raise SandboxGone(f"task {self.record.task} was {self.stopped}")
        if self._ended or time.monotonic() >= self.deadline:
            reason = "has ended" if self._ended == "closed" else "has reached its time limit"
            raise SandboxGone(f"task {self.record.task} {reason}")

    def forget(self, member: Member) -> None:
        with self._lock, contextlib.suppress(ValueError):
            self._members.remove(member)

    def _start_clock(self) -> None:
        with self._lock:
            if self.deadline != math.inf and not self._has_clock:
                steps.in_background(self._keep_time())
                self._has_clock = True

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

    def wind_down(self) -> None:
        """Before an ordinary close, let each sandbox deliver what its processes have written."""
        with self._lock:
            members = list(self._members)
        for member in members:
            member.wind_down()

    def kill(self, cause: str) -> None:
        """End all that runs for it, without waiting."""
        if cause == "time" or time.monotonic() >= self.deadline:
            self.expire()
        with self._lock:
            if self._order and not self._ended:
                self._obey(self._order)
            self._ended = self._ended or self.stopped or "closed"
            for member in self._members:
                member.kill("stopped")
            self.gate.stop_asking()

    @property
    def stopped(self) -> str | None:
        """ "stopped" or "quarantined", from the moment that this is ordered for the task or an ancestor."""
        return self._order.outcome if self._order else self.parent.stopped if self.parent else None

    def _count_denial(self) -> None:
        if self.stopped:  # What a stopped child is denied says nothing against its parent.
            return
        self._denials += 1
        own = self.scope.layers[: -len(self.parent.scope.layers)] if self.parent else self.scope.layers
        if any(self._denials >= (layer.policy.quarantine.denials or math.inf) for layer in own):
            self.order_stop(StopOrder("quarantined", f"its policy, after {self._denials} denials"))
            self.abandon()
        if self.parent:
            self.parent._count_denial()

    def _hear_stop(self, message: Message) -> Message:
        outcome = "quarantined" if message["quarantine"] is True else "stopped"
        self.order_stop(StopOrder(outcome, sender(message, "stop")))
        self.kill("stopped")
        self.abandon()
        return {}

    def order_stop(self, order: StopOrder) -> None:
        """The gate denies from now on. It takes no lock; `kill` or `close` carries the order out."""
        if not self._ended:
            self._order = self._order or order

    def _obey(self, order: StopOrder) -> None:
        self._ended = order.outcome
        with contextlib.ExitStack() as stack:
            members = [member for task in self.hold_family(stack) for member in task._members]
            sandboxes = [member for member in members if isinstance(member, Walled)]
            for sandbox in sandboxes if order.outcome == "quarantined" else ():
                sandbox.freeze()
            for sandbox in sandboxes:
                sandbox.kill("stopped")
                sandbox.cut_off()
        self.note("task.stop", self.record.task, outcome=order.outcome, by=order.by)
        if self._custody:
            self._custody.end_soon()
        self._journal.tell(Notice("stopped", f"task {self.record.task}", f"was {order.outcome} by {order.by}"))

    def _quarantine_home(self) -> None:
        if self._order and self._ended == "quarantined" and (name := self._home):
            from immure.api import evidence

            place = f"{evidence.FOLDER}/home-{name}"
            try:
                if os.path.isdir(os.path.join(state.folder(), "homes", name)):
                    self.note("evidence", place, **evidence.take_home(name, f"{self.record.folder}/{place}"))
            except OSError as error:
                self.notify(Notice("evidence", place, f"is incomplete: {error.strerror}"))

    def note(self, operation: str, resource: str, **details: object) -> None:
        self._journal.note(operation, resource, **details)

    def notify(self, notice: Notice, *, aloud: bool = True) -> None:
        self._journal.notify(notice, aloud=aloud)

    def abandon(self) -> None:
        """Close it elsewhere, for a caller that may hold any lock, as the collector may."""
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
            try:
                self.wind_down()
            finally:
                self.kill("stopped")
            with self._lock:
                self._closed = True
                self._lock.wait_for(lambda: not self._under_way)
                members = list(self._members)
            self._bell.ring()
            if self.parent:
                stack.callback(self.parent.forget, self)
            stack.callback(self._journal.seal, self._ended)
            if self._control:
                stack.callback(self._control.close)
            stack.callback(self.gate.close)
            stack.callback(self._possessions.close)
            stack.callback(self._quarantine_home)
            for member in members:
                stack.callback(member.close)
