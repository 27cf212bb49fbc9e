"""Tell somebody that a question is waiting: the terminal's bell, a line of text, and the policy's `notify`."""

import contextlib
import os
import subprocess
import threading
from collections.abc import Callable

from immure.credentials import sources
from immure.errors import PolicyError
from immure.gate.questions import Question
from immure.policy import Policy
from immure.text import clipped, harmless

_NOTIFY_SECONDS = 30


class Notifier:
    """`approvals.notify`. It is found at the task's start, so that nothing put on PATH later can take its place."""

    def __init__(self, policy: Policy, argv: tuple[str, ...], folder: str, search_path: str) -> None:
        self._folder, self._search_path = folder, search_path
        try:
            sources.require_script(argv, folder)
            self._argv = sources.locate(argv, folder, search_path)
        except sources.Unavailable as error:
            raise PolicyError(
                f"{policy.source or 'policy'}: approvals.notify: {error.message}", fix=error.fix
            ) from None
        #: The files that it executes.
        self.programs = sources.files_of(self._argv, folder)

    def run(self, question: Question, line: str) -> str | None:
        """Returns what went wrong, if anything did."""
        variables = {"PATH": self._search_path, "IMMURE_QUESTION": question.id, "IMMURE_TASK": question.task}
        try:
            status = subprocess.run(
                [*self._argv, line],
                cwd=self._folder,
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=_NOTIFY_SECONDS,
                start_new_session=True,
            ).returncode
        except subprocess.TimeoutExpired:
            return f"took more than {_NOTIFY_SECONDS} s"
        except OSError as error:
            return f"could not be run: {error.strerror}"
        return f"exited with {status}" if status else None


class Alarm:
    def __init__(self, say: Callable[[str], None], notifier: Notifier | None, failed: Callable[[str], None]) -> None:
        self._say, self._notifier, self._failed = say, notifier, failed

    def post(self, question: Question) -> None:
        threading.Thread(target=self._sound, args=(question,), name="immure-ask", daemon=True).start()

    def _sound(self, question: Question) -> None:
        what = clipped(f"{question.operation} {question.resource}", 200)
        line = harmless(f"{question.agent} waits for approval: {what}; see `immure approvals` ({question.id})")
        if self._notifier:
            threading.Thread(target=self._notify, args=(self._notifier, question, line), daemon=True).start()
        with contextlib.suppress(OSError):
            if os.isatty(2):
                os.write(2, b"\a")
            self._say(line)

    def _notify(self, notifier: Notifier, question: Question, line: str) -> None:
        if problem := notifier.run(question, f"immure: {line}"):
            self._failed(problem)

    def remove(self, question: Question) -> None:
        pass
