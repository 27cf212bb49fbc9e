"""Announce that a request awaits approval: with the terminal's bell, a line of text and the policy's `notify`."""

import contextlib
import os
import subprocess
import threading
from collections.abc import Callable

from immure.credentials import sources
from immure.errors import PolicyError
from immure.gate.approvals.questions import Question
from immure.policy import Policy
from immure.text import clipped, escape_controls

_NOTIFY_SECONDS = 30


class Notifier:
    """The `notify` command. It is found at the task's start, so that nothing put on PATH later can replace it."""

    def __init__(self, policy: Policy, argv: tuple[str, ...], folder: str, search_path: str) -> None:
        self._folder, self._search_path = folder, search_path
        try:
            sources.require_script(argv, folder)
            self._argv = sources.locate(argv, folder, search_path)
        except sources.Unavailable as error:
            raise PolicyError(
                f"{policy.source or 'policy'}: approvals.notify: {error.message}", fix=error.fix
            ) from None
        #: The files that the command executes.
        self.programs = sources.files_of(self._argv, folder)

    def start(self, question: Question, line: str) -> "subprocess.Popen[bytes]":
        variables = {"PATH": self._search_path, "IMMURE_QUESTION": question.id, "IMMURE_TASK": question.task}
        return subprocess.Popen(
            [*self._argv, line],
            cwd=self._folder,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )


class NotificationChannel:
    def __init__(self, say: Callable[[str], None], notifier: Notifier | None, failed: Callable[[str], None]) -> None:
        self._say, self._notifier, self._failed = say, notifier, failed

    def post(self, question: Question) -> None:
        threading.Thread(target=self._announce, args=(question,), name="immure-ask", daemon=True).start()

    def _announce(self, question: Question) -> None:
        what = clipped(f"{question.operation} {question.resource}", 200)
        line = escape_controls(f"{question.agent} waits for approval: {what}; see `immure approvals` ({question.id})")
        with contextlib.ExitStack() as stack:
            try:  # The command starts first, since a write to standard error can block.
                if self._notifier:
                    stack.callback(self._await_command, self._notifier.start(question, f"immure: {line}"))
            except OSError as error:
                self._failed(f"could not be run: {error.strerror}")
            with contextlib.suppress(OSError):
                if os.isatty(2):
                    os.write(2, b"\a")
                self._say(line)

    def _await_command(self, command: "subprocess.Popen[bytes]") -> None:
        try:
            if status := command.wait(_NOTIFY_SECONDS):
                self._failed(f"exited with {status}")
        except subprocess.TimeoutExpired:
            command.kill()
            command.wait()
            self._failed(f"took more than {_NOTIFY_SECONDS} s")

    def remove(self, question: Question) -> None:
        pass
