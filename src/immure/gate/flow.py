"""Information-flow checks: when a task's labels mean that an action needs approval.

A task gains the label "private" or "untrusted" by reading data of that kind. A destination's policy entry says which
labels it `accepts`, and which it `gives` to a task that reads from it.
"""

from collections.abc import Collection

from immure.gate.verdicts import Ask
from immure.policy.values import Label


def leak(labels: Collection[Label], accepts: Collection[Label], gives: Collection[Label], entry: str) -> Ask | None:
    """Ask before a task with private data sends anything, unless the destination accepts or supplies such data."""
    if "private" in labels and "private" not in accepts and "private" not in gives:
        return Ask("labels.private", "the task has read private data", f'set `accepts = ["private"]` in {entry}')
    return None


def hijack(labels: Collection[Label], accepts: Collection[Label], entry: str) -> Ask | None:
    """Ask before a task that has read untrusted content changes anything outside."""
    if "untrusted" in labels and "untrusted" not in accepts:
        reason = "the task has read untrusted content"
        return Ask("labels.untrusted", reason, f'set `accepts = ["untrusted"]` in {entry}')
    return None
