"""Waiting questions, as files that `immure approvals` lists. An answer goes to the supervisor, never into a file."""

import contextlib
import json
import os

import msgspec

from immure.api import control
from immure.errors import ImmureError, name_shortage
from immure.gate.desk import Desk
from immure.gate.questions import Answer, Question
from immure.record import store
from immure.record.tasks import is_running

FOLDER = "questions"


class Posted(store.Filed):
    #: The root task, whose supervisor takes the answer.
    root: str
    question: Question


class Board:
    def __init__(self, desk: Desk, root: str) -> None:
        self._desk, self._root = desk, root

    def post(self, question: Question) -> None:
        posted = Posted(id=question.id, root=self._root, question=question)
        # Not msgspec's encoder, which refuses the lone surrogates that stand for bytes.
        content = json.dumps(msgspec.to_builtins(posted)).encode()
        store.write(store.path_of(FOLDER, question.id), content, durable=False)

    def remove(self, question: Question) -> None:
        _remove(question.id)

    def hear(self, message: control.Message) -> control.Message:
        who = control.sender(message, "approve" if message["yes"] is True else "deny")
        answer = (
            Answer(True, who, message["for_task"] is True)
            if message["yes"] is True
            else Answer(False, f"{who}, said no")
        )
        return {"taken": self._desk.answer(message["id"], answer)}


def _remove(question: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(store.path_of(FOLDER, question))


def waiting(damaged: list[ImmureError]) -> list[Posted]:
    """The most urgent first. Those of a supervisor that has died are removed."""
    found = []
    for name in store.names(FOLDER):
        path = store.path_of(FOLDER, name)
        try:
            with open(path, "rb") as file:
                data = json.load(file)
            if data["format"] != store.FORMAT_VERSION:
                raise ImmureError(f"{path}: unknown format {data['format']}", fix="upgrade immure")
            posted = msgspec.convert(data, Posted)
        except FileNotFoundError:
            continue
        except (ImmureError, OSError, ValueError, LookupError, TypeError) as error:
            name_shortage(error)
            unreadable = ImmureError(f"{path} cannot be read, or is damaged", fix="remove it")
            damaged.append(error if isinstance(error, ImmureError) else unreadable)
            continue
        if is_running(posted.root):
            found.append(posted)
        else:
            _remove(name)
    return sorted(found, key=lambda each: each.question.expires)


def answer(posted: Posted, *, yes: bool, for_task: bool = False, by: str | None = None) -> bool:
    """False if it was no longer waiting."""
    reply = control.ask(posted.root, {"op": "answer", "id": posted.id, "yes": yes, "for_task": for_task, "by": by})
    return bool(reply and reply["taken"])
