"""The connections that one handle has to the supervisor of a task."""

import contextlib
import os
import select
import socket
import threading
import time
import weakref
from collections.abc import Callable
from typing import Protocol, TypeVar

import msgspec

from immure import steps
from immure.errors import ImmureError, SandboxGone
from immure.inside.core import wire
from immure.policy import Policy
from immure.record.tasks import find_running
from immure.runtime.command import KILL_TIMEOUT
from immure.runtime.connection import Connection
from immure.runtime.results import Notice
from immure.runtime.supervisor import Supervisor
from immure.steps import Steps, Wait

#: Seconds that the supervisor has to end a command or a cell that a client has given up.
CLEANUP_TIMEOUT = 2 * KILL_TIMEOUT

_links: "weakref.WeakSet[Link]" = weakref.WeakSet()


class Call(Protocol):
    connection: Connection


C = TypeVar("C", bound=Call)


class Status(msgspec.Struct, frozen=True):
    labels: frozenset[str]
    notices: tuple[Notice, ...]


class Link:
    """One connection that says that the handle is open, and one for each call under way. It is thread-safe."""

    def __init__(self, name: str, sandbox: int | str | None) -> None:
        """Find the task. Nothing is asked of its supervisor until `open`."""
        if not isinstance(name, str):
            raise TypeError(f"expected a sandbox's name or a task's id, not {type(name).__name__}")
        if sandbox is not None and type(sandbox) not in (int, str):
            raise TypeError("`sandbox` is the number or the service of one of the task's sandboxes, or None")
        self.task, self.sandbox = find_running(name), sandbox
        self.supervisor = Supervisor(self.task, from_python=True)
        self.output_limit = 0
        #: `_lock` guards `_calls`, and is never held during a wait. `_holding` guards `_held`.
        self._lock, self._holding = threading.RLock(), threading.RLock()
        self._calls: set[Connection] = set()
        self._held: Connection | None = None
        self._last_status: Status | None = None
        #: Why the handle can no longer be used, once that is so.
        self.ended: str | None = None
        _links.add(self)

    def open(self) -> None:
        """Attach to the task, which is then not idle until `close`."""
        with self._holding, contextlib.ExitStack() as undo:
            self.require_open()
            held = undo.enter_context(self.supervisor.open("connect", sandbox=self.sandbox))
            self.output_limit = held.receive()[0]["output_limit"]
            self._held = held
            undo.pop_all()

    def require_open(self) -> None:
        if self.ended:
            raise SandboxGone(self.ended, fix=f'`Sandbox.connect("{self.task}")` gives another, if the task still runs')

    def begin(self, dial: Callable[[], C]) -> Steps[C]:
        """Make a call's connection, away from any event loop. Pass it to `release` when the call is over."""
        made: list[C] = []
        self.require_open()
        try:
            yield from steps.aside(lambda: made.append(dial()))
            with self._lock:
                self.require_open()
                self._calls.add(made[0].connection)
        except BaseException:
            for call in made:
                self.release(call.connection)
            raise
        return made[0]

    def release(self, connection: Connection) -> None:
        with self._lock:
            self._calls.discard(connection)
            connection.close()

    def policy(self) -> Policy:
        """Ask for the task's present policy. It travels as a saved one does, so that no file is read again."""
        from immure.runtime.saved.contents import SavedPolicy

        self.require_open()
        return msgspec.convert(self.supervisor.call("policy")["policy"], SavedPolicy).policy(self.task)

    def status(self) -> Status:
        """Ask for the task's labels and notices. Once it has ended, these are the last that it sent, if it sent any."""
        try:
            return msgspec.convert(self.supervisor.call("status"), Status)
        except SandboxGone:
            with self._holding:
                self._take_last_status(CLEANUP_TIMEOUT)
            if self._last_status is None:
                raise
            return self._last_status

    def _take_last_status(self, patience: float) -> None:
        """Close the held connection, once the supervisor has sent its last reply there or has died."""
        if (held := self._held) is None:
            return
        self._held = None
        with held, contextlib.suppress(ImmureError):
            if steps.ready_now(Wait((held.fileno(),), until=time.monotonic() + patience)):
                self._last_status = msgspec.convert(held.receive()[0], Status)

    def close(self, patience: float = CLEANUP_TIMEOUT) -> None:
        """Hang up, which ends the handle's commands and cells, and wait up to `patience` seconds for that."""
        deadline = time.monotonic() + patience
        copies: list[int] = []
        try:
            with self._lock:
                self.ended = self.ended or f"this handle on task {self.task} was closed"
                calls = list(self._calls)
                for call in calls:
                    call.socket.shutdown(socket.SHUT_WR)
                for call in calls:  # Its own thread reads its last reply and closes it, so wait on a copy.
                    copies.append(os.dup(call.fileno()))
            for copy in copies:
                closing = select.poll()
                closing.register(copy, select.POLLHUP)
                closing.poll(max(deadline - time.monotonic(), 0) * 1000)
        finally:
            wire.close_all(copies)
        with self._holding:
            if self._held:
                self._held.socket.shutdown(socket.SHUT_WR)
            self._take_last_status(deadline - time.monotonic())

    def forget_after_fork(self) -> None:
        """Drop a forked child's copies of the connections, which would hide its parent's end from the supervisor."""
        self._lock, self._holding = threading.RLock(), threading.RLock()
        self.ended = "the handle belongs to the process that this one was forked from"
        for connection in filter(None, (self._held, *self._calls)):
            connection.close()
        self._held, self._calls = None, set()


def _forget_after_fork() -> None:
    for link in list(_links):
        link.forget_after_fork()


os.register_at_fork(after_in_child=_forget_after_fork)
