"""End a named sandbox that nothing has used for a while, after saving its private files."""

import time

from immure.errors import ImmureError
from immure.runtime import names
from immure.runtime.results import Notice
from immure.runtime.sandbox import SandboxRuntime


class IdleTimer:
    """A sandbox is idle while it has no client, no command, no waiting question and no published connection."""

    def __init__(self, sandbox: SandboxRuntime, name: str, seconds: float) -> None:
        """`seconds` may be infinite."""
        self._sandbox, self._name, self._seconds = sandbox, name, seconds
        #: When the timer last started afresh: at first, or after a failure to save.
        self._restarted = time.monotonic()

    def _idle_since(self) -> float | None:
        task = self._sandbox.task
        moments = [task.idle_since, task.scope.tree.activity.quiet_since()]
        return None if None in moments else max(self._restarted, *filter(None, moments))

    def due(self) -> float:
        """Return the earliest moment at which the sandbox can have been idle for long enough."""
        since = self._idle_since()
        return (time.monotonic() if since is None else since) + self._seconds

    def end_if_due(self) -> None:
        """Save and stop the sandbox if it has been idle for long enough. If it cannot be saved, it goes on running."""
        since, task = self._idle_since(), self._sandbox.task
        if since is None or time.monotonic() < since + self._seconds:
            return
        from immure.runtime.saved.saving import save_idle, stop_saved

        try:
            with self._sandbox.wall.paused():  # Nothing may be written between the save and the end.
                saved = save_idle(self._sandbox, self._name)
                if self._idle_since() == since and task.is_running:
                    names.assign(self._name, task.record.task, saved=saved)
                    task.note("task.idle", self._name, seconds=self._seconds, saved=saved)
                    stop_saved(self._sandbox, "its idle time")
        except ImmureError as error:
            self._restarted = time.monotonic()
            notice = Notice("idle", self._name, f"was idle, but kept running since it was not saved: {error.message}")
            if task.is_running:
                self._sandbox.notify_once(notice)
