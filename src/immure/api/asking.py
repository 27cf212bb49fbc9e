"""Who can answer a task tree's questions, and how each is reached."""

import os
import sys
import threading
from typing import TYPE_CHECKING, Protocol

from immure.api.result import Notice
from immure.api.screen import screen
from immure.policy import Policy
from immure.record.writer import Record

if TYPE_CHECKING:
    import asyncio

    from immure.api.alarm import Notifier
    from immure.api.control import Handler
    from immure.gate.desk import Channel, Desk
    from immure.gate.questions import Approver


class Root(Protocol):
    """What asking needs of the root task."""

    record: Record
    notices: list[Notice]

    def listen(self, op: str, handler: "Handler") -> None: ...

    def notify(self, notice: Notice) -> None: ...


class Asking:
    """Nothing is loaded or opened before the first question."""

    def __init__(self, policy: Policy, approver: "Approver | None", root: Root, *, logs: bool) -> None:
        """With `logs`, the line that says that a question is waiting goes to the `immure` logger."""
        if approver is not None and not callable(approver):
            raise TypeError("`approver` is a function that takes a Question")
        self._root, self.approver, self._logs = root, approver, logs
        self._has_section = policy.approvals is not None
        self._notifier = _notifier(policy)
        self._desk: Desk | None = None
        self._lock = threading.Lock()
        self.loop: asyncio.AbstractEventLoop | None = None

    @property
    def programs(self) -> list[str]:
        return self._notifier.programs if self._notifier else []

    def adopt_loop(self) -> None:
        """An async approver runs on an `AsyncTask`'s loop. Not on a `Task`'s, which its calls may be blocking."""
        if "asyncio" in sys.modules:
            self.loop = sys.modules["asyncio"]._get_running_loop() or self.loop

    def desk(self) -> "Desk | None":
        if not (self.approver or self._has_section or screen.is_free() or screen.turn.locked()):
            return None
        from immure.gate.desk import Desk

        with self._lock:
            if self._desk is None:
                desk = Desk()
                desk.channels = self._channels(desk)
                self._desk = desk
            return self._desk

    def _channels(self, desk: "Desk") -> list["Channel"]:
        channels: list[Channel] = []
        if self._has_section or not self.approver:
            from immure.api.alarm import Alarm
            from immure.api.board import Board

            board = Board(desk, self._root.record.task)
            self._root.listen("answer", board.hear)
            channels += [board, Alarm(self._say, self._notifier, self._notify_failed)]
        if self.approver:
            from immure.gate.approver import Callback

            channels.append(Callback(self.approver, desk, lambda: self.loop))
        elif os.name == "posix" and os.isatty(2):
            from immure.api.prompt import Prompt

            channels.append(Prompt(desk))
        return channels

    def _say(self, line: str) -> None:
        """A terminal has the bell and the prompt instead."""
        if os.isatty(2):
            return
        if self._logs:
            import logging

            logging.getLogger("immure").warning("immure: %s", line)
        else:
            os.write(2, f"immure: {line}\n".encode(errors="backslashreplace"))

    def _notify_failed(self, problem: str) -> None:
        if (notice := Notice("notify", "the `notify` command", problem)) not in self._root.notices:
            self._root.notify(notice)


def _notifier(policy: Policy) -> "Notifier | None":
    if not (policy.approvals and policy.approvals.notify):
        return None
    from immure.api.alarm import Notifier
    from immure.api.custody import search_path

    return Notifier(policy, policy.approvals.notify, policy.approvals.folder or "/", search_path(policy))
