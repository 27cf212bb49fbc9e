"""The messages between a task and the device gateway of a site."""

from typing import Annotated, Any, Literal

import msgspec

TOKEN, CALL, END, STOP = "/v1/token", "/v1/call", "/v1/end", "/v1/stop"

_Short = Annotated[str, msgspec.Meta(max_length=200)]


class TokenRequest(msgspec.Struct, forbid_unknown_fields=True):
    """A task's request for a token, sent with the client's key. The task repeats it before the token expires."""

    task: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-z]{1,64}\Z")]
    agent: _Short
    purpose: Annotated[str, msgspec.Meta(max_length=1000)]
    #: The tools that the task wants, as in a policy's `[tools]`.
    tools: dict[_Short, Any]


class Offer(msgspec.Struct):
    description: str
    #: A JSON Schema of the tool's arguments, within the site's bounds.
    schema: dict[str, Any]


class Token(msgspec.Struct):
    token: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{1,200}\Z")]
    seconds: Annotated[float, msgspec.Meta(gt=0, le=3600)]
    offers: dict[str, Offer]


class CallRequest(msgspec.Struct, forbid_unknown_fields=True):
    tool: _Short
    arguments: dict[str, Any]


class StopRequest(msgspec.Struct, forbid_unknown_fields=True):
    reason: Annotated[str, msgspec.Meta(max_length=1000)] = ""


class Empty(msgspec.Struct):
    pass


class Outcome(msgspec.Struct, frozen=True):
    """The result of a command or a reading. After "unknown" the device may have acted: look before retrying."""

    status: Literal["confirmed", "failed", "unknown"]
    #: The command's id, as it appears at the device and in the records of both the task and the site.
    id: str | None = None
    #: The action's output, or the reading.
    value: Any = None
    #: A reading's age in seconds, or None if nobody knows it.
    age: float | None = None
    detail: str = ""
