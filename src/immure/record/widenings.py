"""Read from a record what a task's owner added to its policy."""

from typing import Any

from immure.record import reader

#: The decision to widen a task, and the outcome that follows it if the wall could not be changed after all.
WIDEN, FAILED = "task.widen", "task.widen_failed"


def widest_policy(task: str) -> dict[str, Any]:
    """Return the policy with which a task started, as the record has it, with each host and port that was added."""
    entries = reader.entries(task)
    policy: dict[str, Any] = next(entries, {}).get("policy") or {}
    made = []
    for entry in entries:
        if entry["operation"] == WIDEN and entry.get("decision") == "allow":
            made.append(entry)
        elif entry["operation"] == FAILED:
            del made[-1:]
    for key in ("network", "publish"):
        if added := [table for entry in made for table in entry.get(key, ())]:
            policy[key] = [*policy.get(key, ()), *added]
    return policy
