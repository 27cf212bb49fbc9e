"""A task from its start to its end: its policy, record, gate, clock and sandboxes."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

from immure import __version__, steps
from immure.api.result import Notice
from immure.errors import HostUnsupported, ImmureError, SandboxGone
from immure.gate import Gate
from immure.policy import Policy
from immure.record import state
from immure.record.writer import FORMAT_VERSION, Record
from immure.text import harmless

if TYPE_CHECKING:
    from immure.api.custody import Custody
    from immure.egress.network import TaskNetwork

CEILING = "/etc/immure/ceiling.toml"


class Member(Protocol):
    def kill(self, cause: str) -> None: ...

    def close(self) -> None: ...


class Lifetime:
    def __init__(self, policy: Policy, *, logs: bool = True) -> None:
        """With `logs`, notices that call for the user's attention also go to the `immure` logger."""
        if os.path.lexists(CEILING):
            raise HostUnsupported(f"this site has {CEILING}, which this release cannot enforce", fix="upgrade immure")
        self.policy = policy
        self.deadline = time.monotonic() + (policy.limits.time or math.inf)
        self.notices: list[Notice] = []
        self._logs = logs
        self._pid = os.getpid()
        self._lock = threading.Condition(threading.RLock())
        self._closing = threading.RLock()
        self._sessions: list[Member] = []
        self._started = self._under_way = 0
        self._network: TaskNetwork | None = None
        self._ended: str | None = None
        self._closed = False
        self._bell = steps.Bell()
        self.record = Record(policy.agent)
        self.gate = Gate(self.record, deadline=self.deadline)
        try:
            self._write_start()
        except BaseException:
            self.record.close()
            raise
        self.custody: Custody | None = None
        try:
            self._take_custody()
        except BaseException as error:
            self.note("task.failed", self.record.task, reason=getattr(error, "message", type(error).__name__))
            self.close()
            raise

    def _take_custody(self) -> None:
        """Only where there is something to keep: most tasks then load none of that code."""
        has_keys = any(grant.is_opened for grant in self.policy.network)
        if has_keys or (os.name == "posix" and state.has_any(state.OWED)):
            from immure.api.custody import Custody

            self.custody = Custody(self.policy, self.record, self.gate, self.note, self.notify)
        if self.policy.secrets and self.deadline != math.inf:  # Leases end on time even if no sandbox ever starts.
            steps.in_background(self._keep_time())

    def _write_start(self) -> None:
        described = self.policy.to_dict()
        if "set" in described.get("env", {}):  # The values may be secrets.
            described["env"]["set"] = sorted(described["env"]["set"])
        self.record.append(
            "task.start",
            self.policy.source or "policy",
            format=FORMAT_VERSION,
            immure=__version__,
            user=os.geteuid() if hasattr(os, "geteuid") else None,
            pid=self._pid,
            policy=described,
        )

    @property
    def is_ours(self) -> bool:
        """False in a forked child, which must neither use nor end its parent's task."""
        return os.getpid() == self._pid

    @contextlib.contextmanager
    def starting(self) -> Iterator[int]:
        """Gives the new sandbox's number. `close` waits, so that a start that it overtakes is still recorded whole."""
        self._require_running()
        with self._lock:
            self._require_running()
            number = self._started = self._started + 1
            self._under_way += 1
        try:
            if number == 1 and self.deadline != math.inf and not self.policy.secrets:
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
                leases = self.custody.vault.leases if self.custody else {}
                keys_used = self.custody.list_tls_keys(self.policy) if self.custody else lambda: None
                self._network = TaskNetwork(self.policy, self.gate, self.record.task, leases, keys_used)
            return self._network

    def adopt(self, session: Member) -> None:
        """From now on it ends with the task."""
        with self._lock:
            self._require_running()
            self._sessions.append(session)

    def _require_running(self) -> None:
        if not self.is_ours:
            raise SandboxGone("the task belongs to the process that this one was forked from")
        if self._ended or time.monotonic() >= self.deadline:
            reason = "has ended" if self._ended == "closed" else "has reached its time limit"
            raise SandboxGone(f"task {self.record.task} {reason}")

    def forget(self, session: Member) -> None:
        with self._lock, contextlib.suppress(ValueError):
            self._sessions.remove(session)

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
            for session in self._sessions:
                session.kill("time")
            if first:
                self.note("limit", "time", amount=self.policy.limits.time)
                if self.custody:
                    self.custody.end_soon()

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
            if time.monotonic() >= self.deadline:
                self.expire()
            with self._lock:
                self._closed, self._ended = True, self._ended or "closed"
                self._lock.wait_for(lambda: not self._under_way)
                sessions = list(self._sessions)
            self._bell.ring()
            stack.callback(self.record.close)
            stack.callback(self.note, "task.end", self.record.task, ended=self._ended)
            stack.callback(self.gate.close)
            if self.custody:
                stack.callback(self.custody.close)
            for session in sessions:
                session.kill("stopped")
                stack.callback(session.close)
