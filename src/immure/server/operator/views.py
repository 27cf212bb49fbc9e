"""What an operator is shown, from the state folder. So it covers every task of this user's, not only the server's."""

import itertools
import os
from typing import Annotated, Any, Literal

import msgspec

from immure.errors import ImmureError, PolicyError
from immure.policy import Policy
from immure.radius import hazards, model, report
from immure.record import keys, reader, tasks, verify
from immure.text import clipped
from immure.walls import paths
from immure.workspace import review
from immure.workspace.held import Held

#: Characters of one sandbox's diff, and its changes that are listed.
LONGEST_DIFF, MOST_CHANGES = 1 << 20, 2000

TaskId = Annotated[str, msgspec.Meta(pattern="^[0-9a-hjkmnp-tv-z]{16}$", max_length=16)]


class Task(reader.Summary, frozen=True):
    purpose: str = ""
    #: The server's key that it runs for.
    key: str | None = None
    parent: str | None = None


class TaskQuery(msgspec.Struct):
    state: Literal["all", "running"] = "all"
    before: TaskId = "z" * 16
    limit: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 50


class Tasks(msgspec.Struct):
    """The newest first."""

    tasks: list[Task]
    has_more: bool


class EntryQuery(msgspec.Struct):
    start: Annotated[int, msgspec.Meta(ge=0, le=2**53, description="The first `seq` to look at.")] = 0
    only: Literal["all", "refusals"] = "all"
    limit: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 200


class Entries(msgspec.Struct):
    entries: list[dict[str, Any]]
    #: The `start` that follows these.
    next: int
    has_more: bool


class Row(msgspec.Struct):
    thing: str
    detail: str


class Section(msgspec.Struct):
    title: str
    rows: list[Row]


class Radius(msgspec.Struct):
    """That of the policy with which the task started, on this machine as it is now."""

    flags: list[model.Flag]
    sections: list[Section]


class Holding(msgspec.Struct):
    sandbox: int
    changes: list[review.Change]
    diff: str
    is_whole: bool


def listing(wanted: TaskQuery) -> Tasks:
    names = tasks.running_ids() if wanted.state == "running" else tasks.task_ids()
    older = [name for name in reversed(names) if name < wanted.before]
    return Tasks([described(name) for name in older[: wanted.limit]], len(older) > wanted.limit)


def described(task: str) -> Task:
    summary = reader.summarise(task)
    first = {} if summary.state == "unreadable" else next(reader.entries(task), {})
    purpose = clipped(str(first.get("policy", {}).get("purpose", "")), 500)
    return Task(**msgspec.structs.asdict(summary), purpose=purpose, key=first.get("key"), parent=first.get("parent"))


def entries(task: str, wanted: EntryQuery) -> Entries:
    found, place = list[reader.Entry](), wanted.start
    for entry in reader.entries(task, start=wanted.start):
        if len(found) == wanted.limit:
            return Entries(found, place, has_more=True)
        place += 1
        if wanted.only == "all" or entry.get("decision") in ("deny", "ask") or entry["operation"] == "limit":
            found.append(entry)
    return Entries(found, place, has_more=False)


def verification(task: str) -> verify.Finding:
    trusted = {key for path in keys.public_files() for key in keys.read_public(path)}
    return verify.verify(os.path.dirname(tasks.log_path(task)), trusted)


def radius(task: str) -> Radius:
    measured = model.measure(_policy_of(task))
    measured.flags, measured.approvals = hazards.flags(measured), hazards.approvals(measured)
    sections = [
        Section(each.title, [Row(*row) for row in each.rows] or [Row(each.otherwise, "")])
        for each in report.sections(measured)
    ]
    return Radius(measured.flags, sections)


def _policy_of(task: str) -> Policy:
    """The record has the names of the variables that were set, and not their values."""
    early = list(itertools.islice(reader.entries(task), 100))
    if not early or not isinstance(data := early[0].get("policy"), dict):
        raise ImmureError(f"the record of task {task} has no policy")
    for part in (data, *data.get("mcp", {}).values()):
        if isinstance(part.get("env", {}).get("set"), list):
            part["env"]["set"] = dict.fromkeys(part["env"]["set"], "")
    workspace = data.get("workspace")
    if workspace is not None and "path" not in workspace and workspace.get("mode") != "empty":
        workspace["path"] = _project(task, early)
    policy = Policy.from_dict(data)
    for file in policy.rules:
        if early[0].get("rules", {}).get(file) != file.digest:
            raise PolicyError(f"{file} has changed since task {task} started")
    return policy


def _project(task: str, early: list[reader.Entry]) -> str:
    """The folder that the task was started in is not the server's."""
    for entry in (each for each in early if each["operation"] == "sandbox.start"):
        granted = [path for path in (*entry["write"], *entry["read"]) if paths.within(entry["folder"], path)]
        return str(max(granted, key=len, default=entry["folder"]))
    raise ImmureError(f"task {task} has started no sandbox, so its workspace is not known")


def holdings(task: str) -> list[Holding]:
    return list(map(_holding, Held.of(task)))


def _holding(held: Held) -> Holding:
    found = review.Review(held)
    shown = review.worth_showing(found.changes())
    diff, is_whole = review.joined(found.diff(shown[:MOST_CHANGES]), LONGEST_DIFF)
    return Holding(held.number, shown[:MOST_CHANGES], diff, is_whole and len(shown) <= MOST_CHANGES)
