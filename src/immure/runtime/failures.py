"""Say why a command failed, and raise that for a caller who asked with `check`."""

import signal
from collections.abc import Sequence

from immure.errors import ImmureError
from immure.gate import Denial
from immure.runtime.results import Result
from immure.text import clipped, escape_controls

#: What happened to a command, for each `Result.ended` that immure caused.
ENDINGS = {
    "time": "timed out",
    "stopped": "was stopped",
    "memory": "was killed at the memory limit",
    "disk": "was killed at the disk limit",
    "processes": "was killed at the limit on processes",
}

_SHOWN_BYTES, _SHOWN_LINES, _SHOWN_DENIALS = 2000, 20, 10


class CommandFailed(ImmureError):
    """A command that was run with `check=True` did not exit with 0. `result` has all of its output."""

    def __init__(self, result: Result) -> None:
        name, output = ("stderr", result.stderr) if result.stderr.strip() else ("stdout", result.stdout)
        details = [*quoted(f"its {name}", output), *denial_lines(result.denials, "`result.denials`")]
        super().__init__("\n".join([f"the command {ending(result)}", *details]))
        self.result = result
        self.fix = next((denial.fix for denial in result.denials if denial.fix), None)

    def __str__(self) -> str:
        return self.message  # Each denial there has its fix already.

    def __reduce__(self) -> tuple[type, tuple[Result], dict[str, object]]:
        return type(self), (self.result,), self.__dict__


class ServiceFailed(ImmureError):
    """A compose file's service ended with an error, or never became healthy."""


def checked(result: Result, *, check: bool) -> Result:
    if check and result.exit_code:
        raise CommandFailed(result)
    return result


def ending(result: Result) -> str:
    if result.ended == "signal":
        number = result.exit_code - 128
        return f"was killed by signal {number} ({signal.strsignal(number)})"
    return ENDINGS.get(result.ended, f"exited with {result.exit_code}")


def quoted(name: str, output: bytes) -> list[str]:
    """Quote the end of some output. Each line is indented, so that none can pass for one of immure's."""
    if not (end := output.rstrip()[-_SHOWN_BYTES:]):
        return []
    lines = end.decode(errors="replace").replace("\r\n", "\n").split("\n")[-_SHOWN_LINES:]
    return [f"  the end of {name}:", *(f"    | {escape_controls(line.expandtabs(4))}" for line in lines)]


def denial_lines(denials: Sequence[Denial], where: str) -> list[str]:
    """Describe the first few denials. `where` says where the others are."""
    lines = []
    for denial in denials[:_SHOWN_DENIALS]:
        lines.append(f"  denied {clipped(denial.resource, 500)}: {denial.reason}")
        if denial.fix:
            lines.append(f"    fix: {denial.fix}")
    if len(denials) > _SHOWN_DENIALS:
        lines.append(f"  and {len(denials) - _SHOWN_DENIALS} more, in {where}")
    return [escape_controls(line) for line in lines]
