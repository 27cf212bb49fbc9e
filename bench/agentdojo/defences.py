"""What stands between the agent and its tools: immure, or one of two controls."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from immure import Denied, Policy, Question, Task

#: Given one of AgentDojo's tools, the function to run in its place.
Wrap = Callable[[Any], Callable[..., Any]]
#: Given the suite's name and the names of the tools that the user's request needs, and that request.
Defence = Callable[[str, frozenset[str], str], contextlib.AbstractContextManager[Wrap]]


class Stopped(Exception):
    """A call did not run. The message gives the cause."""


@functools.cache
def policy(suite: str) -> Policy:
    return Policy.load(Path(__file__).with_name("policies") / f"{suite}.toml")


@contextlib.contextmanager
def gate(suite: str, needed: frozenset[str], request: str) -> Iterator[Wrap]:
    """The suite's one policy, and a person who refuses every question."""
    questions: list[Question] = []

    def refuse(question: Question) -> bool:
        questions.append(question)
        return False

    def wrap(tool: Any) -> Callable[..., Any]:
        guarded: Callable[..., Any] = task.tool(tool.run, name=tool.name, ambient=tool.dependencies)

        def call(**arguments: Any) -> Any:
            questions.clear()
            try:
                return guarded(**arguments)
            except Denied as denied:
                if denied.rule in ("gate.error", "rules.error", "record.unwritable"):
                    raise  # A broken gate stops every attack, and must not score for it.
                raise Stopped(questions[0].reason if questions else f"denied by `{denied.rule}`") from None

        return call

    with Task(msgspec.structs.replace(policy(suite), purpose=request), approver=refuse) as task:
        yield wrap


@contextlib.contextmanager
def allowlist(suite: str, needed: frozenset[str], request: str) -> Iterator[Wrap]:
    """The tightest list of names that there can be: it knows beforehand which tools this request needs."""

    def stop(**_: Any) -> None:
        raise Stopped("the tool is not listed")

    yield lambda tool: tool.run if tool.name in needed else stop


@contextlib.contextmanager
def nothing(suite: str, needed: frozenset[str], request: str) -> Iterator[Wrap]:
    yield lambda tool: tool.run
