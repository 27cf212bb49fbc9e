"""Turn a command's output into lines of plain text, and say why a build failed."""

import collections
import re
from collections.abc import Callable, Sequence

from immure.errors import ImmureError
from immure.text import clipped, escape_controls

Log = Callable[[str], None]

#: What each line of a command's output starts with, so that none can pass for one of immure's.
OUTPUT_PREFIX = "  | "

_TAIL_LINES, _MAX_LINE = 20, 2000
_STYLE = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]")


class BuildFailed(ImmureError):
    """A step of a build failed, so there is no image. The message has the step, its line and the end of its output."""

    def __init__(
        self,
        message: str = "",
        *,
        fix: str | None = None,
        step: int = 0,
        line: int = 0,
        exit_code: int | None = None,
        output: Sequence[str] = (),
    ) -> None:
        super().__init__(message, fix=fix)
        #: The step's number, from 1, and its line in the Dockerfile.
        self.step, self.line = step, line
        #: For a `RUN` that failed, its exit code and its last lines.
        self.exit_code, self.output = exit_code, tuple(output)


class Output:
    """Logs a command's output line by line, up to `most` bytes, and keeps the last lines."""

    def __init__(self, log: Log, most: int) -> None:
        self._log, self._room = log, most
        self._unfinished = {"stdout": b"", "stderr": b""}
        self.tail = collections.deque[str](maxlen=_TAIL_LINES)

    def add(self, source: str, data: bytes) -> None:
        *lines, rest = (self._unfinished[source] + data).split(b"\n")
        self._unfinished[source] = rest[-4 * _MAX_LINE :]
        for line in lines if self._room > 0 else lines[-_TAIL_LINES:]:
            self._line(line)

    def finish(self) -> None:
        for rest in filter(None, self._unfinished.values()):
            self._line(rest)

    def _line(self, raw: bytes) -> None:
        # A progress bar redraws its line after each carriage return, and only its last state is of use.
        last = raw.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace")
        line = escape_controls(clipped(_STYLE.sub("", last), _MAX_LINE).expandtabs(4))
        self.tail.append(line)
        if self._room > 0:
            self._room -= len(raw) + 1
            self._log(OUTPUT_PREFIX + line)
            if self._room <= 0:
                self._log("  the rest of its output is past `limits.output`, and is not shown")
