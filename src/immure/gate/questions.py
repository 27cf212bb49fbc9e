"""What a person is asked, and how they answer."""

import hashlib
import json
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import msgspec

from immure.text import clipped, harmless

#: Of a body or a file, a question shows this many bytes. The digest covers the rest.
SHOWN_BYTES = 1 << 20


def content(name: str, data: bytes | memoryview, conceal: Callable[[bytes], bytes] = bytes) -> dict[str, object]:
    """Bytes, as a question's arguments."""
    if not data:
        return {}
    text = conceal(bytes(data[:SHOWN_BYTES])).decode(errors="surrogateescape")
    rest = f"... ({len(data) - SHOWN_BYTES} more bytes)" if len(data) > SHOWN_BYTES else ""
    return {name: text + rest, f"{name}_bytes": len(data), f"{name}_sha256": hashlib.sha256(data).hexdigest()}


class Question(msgspec.Struct, frozen=True):
    """An effect that waits for a person. `str` gives it as text that is safe to print; the fields are as they came."""

    id: str
    task: str
    agent: str
    #: The root task's.
    purpose: str
    operation: str
    resource: str
    #: Plain data, and a copy: changing it changes nothing.
    arguments: dict[str, Any]
    labels: tuple[str, ...]
    #: Why it is asked.
    rule: str
    reason: str
    #: Seconds since the epoch, after which the answer is no.
    expires: float

    def lines(self, longest: int | None = None) -> Iterator[str]:
        """With `longest`, each value is cut to so many characters, and says so."""
        rows = [("who", f"{self.agent} (task {self.task})"), ("purpose", clipped(self.purpose, 300))]
        rows += [("what", f"{self.operation} {self.resource}"), ("why", f"{self.reason} ({self.rule})")]
        rows += [("labels", ", ".join(self.labels))]
        for name, text in rows:
            if text:
                yield harmless(f"{name:<8} {text}")
        for name, value in self.arguments.items():
            text = json.dumps(value, ensure_ascii=False)
            label = name if name.isidentifier() else json.dumps(name)
            yield harmless(f"  {label} = {clipped(text, longest) if longest else text}")

    def __str__(self) -> str:
        return "\n".join(self.lines())


class Approval(msgspec.Struct, frozen=True, kw_only=True):
    """A yes. With `for_task` it covers every later request of that task that is identical, labels included."""

    #: Who said so, for the record.
    by: str | None = None
    for_task: bool = False


#: Only `True` or an `Approval` approves.
Approver = Callable[[Question], bool | Approval | Awaitable[bool | Approval | None] | None]


class Answer(msgspec.Struct, frozen=True):
    is_yes: bool
    #: Who approved; or, for a no, a phrase that says what happened.
    text: str
    for_task: bool = False
