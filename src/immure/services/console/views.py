"""The data that the console shows. It is read from the state folder, so it covers all of this user's tasks."""

import itertools
import json
import os
from typing import Annotated, Any, Literal

import msgspec

from immure import paths
from immure.errors import ImmureError, PolicyError
from immure.gate.approvals import questions
from immure.policy import Policy
from immure.radius import hazards, model, report
from immure.record import keys, reader, tasks, verify, widenings
from immure.runtime.approvals import pending
from immure.text import escape_controls
from immure.workspace.changes import Change
from immure.workspace.held import Held
from immure.workspace.review import review
from immure.workspace.review.listing import is_gits_own

#: The most characters of one sandbox's diff, and the most of its changes, that are shown.
MAX_DIFF_LENGTH, MAX_CHANGES = 1 << 20, 2000
_IN_THE_ROW = frozenset({"seq", "time", "task", "agent", "operation", "resource", "decision"})

TaskId = Annotated[str, msgspec.Meta(pattern="^[0-9a-hjkmnp-tv-z]{16}$", max_length=16)]


class Task(reader.Summary, frozen=True):
    #: The name of the API key for which the task runs, if a server started it.
    key: str | None = None
    parent: str | None = None
    #: The server's sandbox that began or last ran as this task, while that is kept. A listing leaves it out.
    sandbox: str | None = None


class TaskQuery(msgspec.Struct):
    state: Literal["all", "running"] = "all"
    before: TaskId = "z" * 16
    limit: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 50


class Tasks(msgspec.Struct):
    """A page of tasks, the newest first."""

    tasks: list[Task]
    has_more: bool


class EntryQuery(msgspec.Struct):
    start: Annotated[int, msgspec.Meta(ge=0, le=2**53, description="The first `seq` to look at.")] = 0
    only: Literal["all", "refusals"] = "all"
    limit: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 200


class Entries(msgspec.Struct):
    entries: list[dict[str, Any]]
    texts: Annotated[list[str], msgspec.Meta(description="Each entry's further keys, as text to show a person.")]
    #: The `start` with which to ask for the next page.
    next: int
    has_more: bool


class Row(msgspec.Struct):
    thing: str
    detail: str


class Question(questions.Question, frozen=True):
    shown: Annotated[
        list[Row],
        msgspec.Meta(
            description="The arguments as text. Show these: many JSON parsers round numbers and reorder keys."
        ),
    ]


class Section(msgspec.Struct):
    title: str
    rows: list[Row]


class Radius(msgspec.Struct):
    """The blast radius of the policy with which the task started, on this machine as it is now."""

    flags: list[model.Flag]
    sections: list[Section]


class Holding(msgspec.Struct):
    sandbox: int
    changes: list[Change]
    diff: str
    is_whole: bool


def listing(wanted: TaskQuery) -> Tasks:
    names = tasks.running_ids() if wanted.state == "running" else tasks.task_ids()
    older = [name for name in reversed(names) if name < wanted.before]
    return Tasks([described(name) for name in older[: wanted.limit]], len(older) > wanted.limit)


def described(task: str, sandbox: str | None = None) -> Task:
    summary = reader.summarise(task)
    first = {} if summary.state == "unreadable" else next(reader.entries(task), {})
    return Task(**msgspec.structs.asdict(summary), key=first.get("key"), parent=first.get("parent"), sandbox=sandbox)


def entries(task: str, wanted: EntryQuery) -> Entries:
    found = list[reader.Entry]()
    position = wanted.start
    for entry in reader.entries(task, start=wanted.start):
        if len(found) == wanted.limit:
            return Entries(found, _further_keys(found), position, has_more=True)
        position += 1
        if wanted.only == "all" or entry.get("decision") in ("deny", "ask") or entry["operation"] == "limit":
            found.append(entry)
    return Entries(found, _further_keys(found), position, has_more=False)


def _further_keys(entries: list[reader.Entry]) -> list[str]:
    return [_as_text({key: value for key, value in entry.items() if key not in _IN_THE_ROW}) for entry in entries]


def _as_text(value: object) -> str:
    """Return JSON with every digit, the keys in their order, and each invisible character escaped."""
    return "\n".join(map(escape_controls, json.dumps(value, ensure_ascii=False, indent=1).split("\n")))


def waiting() -> list[Question]:
    return [_with_text(posted.question) for posted in pending.waiting([])]


def _with_text(question: questions.Question) -> Question:
    """Add the arguments as text. A name is quoted unless it is plain, so that none can pass for another."""
    rows = [
        Row(name if name.isascii() and name.isidentifier() else _as_text(name), _as_text(value))
        for name, value in question.arguments.items()
    ]
    return Question(**msgspec.structs.asdict(question), shown=rows)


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
    """Rebuild a task's policy from its record, which has the names of set variables but not their values."""
    early = list(itertools.islice(reader.entries(task), 100))
    if not early or not isinstance(early[0].get("policy"), dict):
        raise ImmureError(f"the record of task {task} has no policy")
    data = widenings.widest_policy(task)
    for part in (data, *data.get("mcp", {}).values()):
        if isinstance(part.get("env", {}).get("set"), list):
            part["env"]["set"] = dict.fromkeys(part["env"]["set"], "")
    workspace = data.get("workspace")
    if workspace is not None and "path" not in workspace and workspace.get("mode") != "empty":
        workspace["path"] = _project(task, early)
    if "key" in early[0]:  # A server's sandbox has previews even if its template says nothing of them.
        data.setdefault("previews", {})
    policy = Policy.from_dict(data)
    for file in policy.rules:
        if early[0].get("rules", {}).get(file) != file.digest:
            raise PolicyError(f"{file} has changed since task {task} started")
    return policy


def _project(task: str, early: list[reader.Entry]) -> str:
    """Find the folder in which the task was started, which need not be the server's."""
    for entry in (each for each in early if each["operation"] == "sandbox.start"):
        granted = [path for path in (*entry["write"], *entry["read"]) if paths.within(entry["folder"], path)]
        return str(max(granted, key=len, default=entry["folder"]))
    raise ImmureError(f"task {task} has started no sandbox, so its workspace is not known")


def holdings(task: str) -> list[Holding]:
    return list(map(_holding, Held.of(task)))


def _holding(held: Held) -> Holding:
    found = review.Review(held)
    shown = [each for each in found.changes() if each.guarded or each.conflict or not is_gits_own(each)]
    diff, is_whole = review.join_lines(found.diff(), MAX_DIFF_LENGTH)
    return Holding(held.number, shown[:MAX_CHANGES], diff, is_whole and len(shown) <= MAX_CHANGES)
