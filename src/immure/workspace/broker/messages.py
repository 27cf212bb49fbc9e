"""The messages that the file broker may send. It handles a workload's input, so any other message ends the sandbox."""

import json
from typing import Annotated

import msgspec

_Name = Annotated[str, msgspec.Meta(pattern=r"^\.immure-[0-9a-f]{12}$")]


class Message(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag_field="kind", tag=str.lower):
    pass


class Refused(Message, frozen=True):
    rule: str
    path: str
    detail: str


class Program(Message, frozen=True):
    program: str
    arguments: tuple[str, ...]
    is_whole: bool
    folder: str


class Socket(Message, frozen=True):
    """The workload has connected to a Unix socket or a loopback port, or, if `is_own`, has bound one."""

    address: str | Annotated[int, msgspec.Meta(ge=1, le=65535)]
    is_own: bool


class Growth(Message, frozen=True):
    bytes: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class Replacing(Message, frozen=True):
    """A review workspace is about to remove or replace the file at this path."""

    path: str


class Synced(Message, frozen=True):
    number: int


class Saved(Message, frozen=True):
    """A report from the covers helper: the host has changed this path, or perhaps any path if it is empty."""

    path: str


class Question(Message, frozen=True):
    """A message to which the broker waits for an answer."""


class Begin(Question, frozen=True):
    pass


class Deferred(Question, frozen=True):
    pass


class Starting(Question, frozen=True):
    """A package manager of this name is about to start in a folder."""

    name: str
    folder: str


class FindShadow(Question, frozen=True):
    path: str


class Open(Question, frozen=True):
    path: str
    role: str | None


class Judge(Question, frozen=True):
    path: str
    role: str | None
    is_last: bool


class Put(Question, frozen=True):
    path: str
    role: str | None
    draft: _Name
    origin: str | None


class Remove(Question, frozen=True):
    path: str
    role: str | None


class CheckHarmless(Question, frozen=True):
    path: str
    role: str


class Moved(Question, frozen=True):
    path: str
    to: str


_REPORT = Refused | Program | Socket | Growth | Replacing | Synced | Saved
_ANY = _REPORT | Begin | Deferred | Starting | FindShadow | Open | Judge | Put | Remove | CheckHarmless | Moved


def parse(body: bytes) -> Message:
    """Parse a message or raise ValueError. msgspec's parser would refuse the lone surrogates that a name may hold."""
    try:
        message: Message = msgspec.convert(json.loads(body), _ANY)
    except (RecursionError, msgspec.ValidationError) as error:
        raise ValueError(str(error)) from None
    return message
