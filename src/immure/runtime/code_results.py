"""What a cell gives back, and the replies of the interpreter from which that is read. No reply is trusted."""

from collections.abc import Callable
from typing import Annotated, Any, Self

import msgspec

from immure.gate import Denial
from immure.guest.cells import MAX_RESULTS


class CodeError(str):
    """What a cell raised. As text, it is the traceback."""

    name: str
    message: str

    @classmethod
    def of(cls, name: str, message: str, traceback: str | None = None) -> Self:
        error = cls(traceback or f"{name}: {message}")
        error.name, error.message = name, message
        return error

    @property
    def traceback(self) -> str:
        return str(self)


class Rich(dict[str, str | bytes]):
    """One displayed value, by media type. The workload made it: show its HTML only where a script can do no harm."""

    def _text(self, kind: str) -> str | None:
        return form if isinstance(form := self.get(kind), str) else None

    @property
    def text(self) -> str | None:
        return self._text("text/plain")

    @property
    def html(self) -> str | None:
        return self._text("text/html")

    @property
    def png(self) -> bytes | None:
        return form if isinstance(form := self.get("image/png"), bytes) else None

    @property
    def chart(self) -> dict[str, Any] | None:
        """A figure's kind, labels and data. None if it has none, or the workload sent something else."""
        try:
            return msgspec.json.decode(self._text("application/x-chart+json") or "", type=dict[str, Any])
        except (ValueError, RecursionError):
            return None


class CodeResult(msgspec.Struct, frozen=True, repr_omit_defaults=True):
    #: The `repr` of the last expression, unless that is None.
    value: str | None = None
    stdout: str = ""
    stderr: str = ""
    error: CodeError | None = None
    #: Figures, data frames, and whatever was given to `display`.
    results: tuple[Rich, ...] = ()
    #: "exited" if the cell came to its end, even by an exception; "time"; "crashed"; or as for a command.
    ended: str = "exited"
    #: Whether the variables of earlier cells are gone, because the interpreter ended during or just before this cell.
    state_lost: bool = False
    truncated: bool = False
    denials: tuple[Denial, ...] = ()


class _Raised(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    message: str
    traceback: str


class _Forms(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """One displayed value, by media type. `text` is required, so that empty values cannot decode to much memory."""

    text: str = msgspec.field(name="text/plain")
    html: str | None = msgspec.field(name="text/html", default=None)
    markdown: str | None = msgspec.field(name="text/markdown", default=None)
    latex: str | None = msgspec.field(name="text/latex", default=None)
    svg: str | None = msgspec.field(name="image/svg+xml", default=None)
    png: bytes | None = msgspec.field(name="image/png", default=None)
    jpeg: bytes | None = msgspec.field(name="image/jpeg", default=None)
    pdf: bytes | None = msgspec.field(name="application/pdf", default=None)
    javascript: str | None = msgspec.field(name="application/javascript", default=None)
    #: The rest are JSON text. `extra` is an object with the forms of any other media type.
    chart: str | None = msgspec.field(name="application/x-chart+json", default=None)
    extra: str | None = msgspec.field(name="application/x-extra+json", default=None)
    plain_data: str | None = msgspec.field(name="application/json", default=None)
    columns: str | None = msgspec.field(name="application/x-columns+json", default=None)

    def rich(self) -> Rich:
        return Rich(msgspec.to_builtins(self, builtin_types=(bytes,)))


class Reply(msgspec.Struct, forbid_unknown_fields=True):
    value: str | None = None
    error: _Raised | None = None
    results: Annotated[list[_Forms], msgspec.Meta(max_length=MAX_RESULTS)] = []
    truncated: bool = False
    #: Whether this has only results, and the cell runs on.
    is_partial: bool = False


def parse_reply(line: bytes | None) -> Reply | None:
    try:
        return None if line is None else msgspec.json.decode(line, type=Reply)
    except ValueError:
        return None


class EarlyResults:
    """Passes on the results that a cell sends ahead of its reply, up to a number of bytes."""

    def __init__(self, on_result: Callable[[Rich], None] | None, room: int) -> None:
        self._on_result, self.room, self._count = on_result, room if on_result else 0, 0

    def take(self, line: bytes) -> bool:
        """Return False for a line that is not such a result, or is one too many."""
        if not self._on_result or len(line) > self.room or self._count == MAX_RESULTS:
            return False
        reply = parse_reply(line)
        if reply is None or not reply.is_partial or len(reply.results) != 1:
            return False
        self.room -= len(line)
        self._count += 1
        self._on_result(reply.results[0].rich())
        return True
