"""What a task and a site's gateway say to each other."""

from typing import Annotated, Any, Literal

import msgspec

TOKEN, CALL, END, STOP = "/v1/token", "/v1/call", "/v1/end", "/v1/stop"

_Short = Annotated[str, msgspec.Meta(max_length=200)]


class Wish(msgspec.Struct, forbid_unknown_fields=True):
    """With the client's key. The same task asks again before its token runs out."""

    task: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-z]{1,64}\Z")]
    agent: _Short
    purpose: Annotated[str, msgspec.Meta(max_length=1000)]
    #: As in a policy's `[tools]`.
    tools: dict[_Short, Any]


class Offer(msgspec.Struct):
    description: str
    #: A JSON Schema of its arguments, within the site's bounds.
    schema: dict[str, Any]


class Token(msgspec.Struct):
    token: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{1,200}\Z")]
    seconds: Annotated[float, msgspec.Meta(gt=0, le=3600)]
    offers: dict[str, Offer]


class Order(msgspec.Struct, forbid_unknown_fields=True):
    tool: _Short
    arguments: dict[str, Any]


class Alarm(msgspec.Struct, forbid_unknown_fields=True):
    reason: Annotated[str, msgspec.Meta(max_length=1000)] = ""


class Nothing(msgspec.Struct):
    pass


class Outcome(msgspec.Struct, frozen=True):
    """Of a command or a reading. After "unknown", the device may or may not have acted: look before trying again."""

    status: Literal["confirmed", "failed", "unknown"]
    #: The command's id, which the device and both records have.
    id: str | None = None
    #: The action's output, or the reading.
    value: Any = None
    #: Of a reading, in seconds. None if nobody knows.
    age: float | None = None
    detail: str = ""
