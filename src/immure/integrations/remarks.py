"""What a model should be told about a failed command, since frameworks pass on only its output and status."""

from immure import Result
from immure.runtime.failures import ENDINGS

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
