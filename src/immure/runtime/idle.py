"""End a named sandbox that nobody has asked to end, after saving its private files."""

import time

from immure.errors import ImmureError
from immure.runtime.results import Notice
from immure.runtime.sandbox import SandboxRuntime
from immure.runtime.task import StopOrder


def save_at_end(sandbox: SandboxRuntime, name: str, signal: str | None) -> None:
    """Save a sandbox whose processes have been killed, or save and stop one whose supervisor has had a `signal`.

    A reboot does both, in any order. If it cannot be saved, it ends all the same.
    """
    from immure.runtime.saved.saving import note_saved, save_unasked

    task = sandbox.task
    with sandbox.wall.paused():
        try:
            note_saved(sandbox, save_unasked(sandbox, name, signal or "the loss of its processes"))
        except ImmureError as error:
            task.notify(Notice("saved", name, f"could not be saved as it ended: {error.message}"))
        if signal:
            task.order_stop(StopOrder("stopped", signal))
            task.kill("stopped")


class IdleTimer:
    """A sandbox is idle while it has no client, no command, no waiting question and no published connection."""

    def __init__(self, sandbox: SandboxRuntime, name: str, seconds: float) -> None:
        """`seconds` may be infinite."""
        self._sandbox, self._name, self._seconds = sandbox, name, seconds
        #: When the timer last started afresh: at first, or after a failure to save.
        self._restarted = time.monotonic()

    def _idle_since(self) -> float | None:
        since = self._sandbox.task.idle_since
        return None if since is None else max(self._restarted, since)

    def due(self) -> float:
        """Return the earliest moment at which the sandbox can have been idle for long enough."""
        since = self._idle_since()
        return (time.monotonic() if since is None else since) + self._seconds

    def end_if_due(self) -> None:
        """Save and stop the sandbox if it has been idle for long enough. If it cannot be saved, it goes on running."""
        since, task = self._idle_since(), self._sandbox.task
        if since is None or time.monotonic() < since + self._seconds:
            return
        from immure.runtime.saved.saving import save_unasked, stop_saved

        try:
            with self._sandbox.wall.paused():  # Nothing may be written between the save and the end.
                saved = save_unasked(self._sandbox, self._name, "its idle time")
                if self._idle_since() == since and task.is_running:
                    task.note("task.idle", self._name, seconds=self._seconds, saved=saved)
                    stop_saved(self._sandbox, saved, "its idle time")
        except ImmureError as error:
            self._restarted = time.monotonic()
            notice = Notice("idle", self._name, f"was idle, but kept running since it was not saved: {error.message}")
            if task.is_running:
                self._sandbox.notify_once(notice)
