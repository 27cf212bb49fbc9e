"""What the two labels mean for one effect."""

from collections.abc import Collection

from immure.gate.verdicts import Ask
from immure.policy.values import Label


def leak(labels: Collection[Label], accepts: Collection[Label], gives: Collection[Label], entry: str) -> Ask | None:
    """For anything that data can reach. What gives private data can also be sent it."""
    if "private" in labels and "private" not in accepts and "private" not in gives:
        return Ask("labels.private", "the task has read private data", f'set `accepts = ["private"]` in {entry}')
    return None


def hijack(labels: Collection[Label], accepts: Collection[Label], entry: str) -> Ask | None:
    """For anything that changes the world."""
    if "untrusted" in labels and "untrusted" not in accepts:
        reason = "the task has read untrusted content"
        return Ask("labels.untrusted", reason, f'set `accepts = ["untrusted"]` in {entry}')
    return None
