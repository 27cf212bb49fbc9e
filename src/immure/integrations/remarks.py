"""What a model or a user should be told about a failure, since frameworks pass on only output and messages."""

from immure import Denied, Result
from immure.runtime.failures import ENDINGS

#: The exit code of a command that immure refused to start, as `immure run` gives it.
REFUSED = 125
_ENDINGS = ENDINGS | {"stopped": "was stopped, because its sandbox has ended"}


def with_remarks(output: str, result: Result) -> str:
    """Append immure's reasons for a failure to `output`. A success is left alone, since callers parse it."""
    if result.exit_code == 0:
        return output
    remarks = [f"denied {denial.resource}: {denial.reason}" for denial in result.denials]
    if result.ended in _ENDINGS:
        remarks.append(f"the command {_ENDINGS[result.ended]}")
    if remarks and output and not output.endswith("\n"):
        output += "\n"
    return output + "".join(f"immure: {remark}\n" for remark in remarks)


def refusal(error: Exception) -> str:
    """Return the line that stands for the output of a command that was not started."""
    return f"immure: denied: {error.reason}\n" if isinstance(error, Denied) else f"immure: {error}\n"
