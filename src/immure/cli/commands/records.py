"""`immure tasks` and `immure log`."""

import argparse
import itertools
import json
import os
import shlex
from collections.abc import Iterable, Iterator

from immure import text
from immure.cli.messages import print_json, print_table, say
from immure.record import reader
from immure.record.tasks import find_task, listed, log_path, newest_first, running_ids, task_ids

#: How many ended tasks are listed without `--all`.
_LATEST = 10
_NO_TASKS = "no task has been recorded yet"
_STYLES = {"running": "green", "crashed": "red", "unreadable": "red", "quarantined": "bold red", "stopped": "yellow"}
#: The fields that a line of the log has in columns of their own, or that are too long for it. `--json` has them.
_LEFT_OUT = {"seq", "time", "task", "agent", "operation", "resource", "decision", "rule", "reason", "message", "usage"}
_LEFT_OUT |= {"policy", "environment", "read", "hide", "layers", "limits", "format", "cwd", "ceiling", "evidence"}
_LEFT_OUT |= {"key_ceiling", "rules", "plan", "keys"}


def tasks(options: argparse.Namespace) -> None:
    if not (options.running or options.all or options.json):
        _show_running_and_latest()
        return
    summaries = _summaries(running_ids() if options.running else task_ids())
    if options.json:
        for summary in summaries:
            print_json(summary)
    else:
        _show(list(summaries), otherwise="no task is running" if options.running else _NO_TASKS)


def _show_running_and_latest() -> None:
    running, known = running_ids(), listed()
    latest = sorted(itertools.islice((task for task in newest_first(known) if task not in running), _LATEST))
    shown = sorted(_summaries([*running, *latest]), key=lambda task: task.state != "running")
    _show(shown, otherwise=_NO_TASKS)
    if len(latest) == _LATEST and (more := len(known) - len(shown)) > 0:
        say(f"and {more:,} earlier task{'s' if more > 1 else ''}, which `immure tasks --all` lists")


def _show(shown: list[reader.Summary], *, otherwise: str) -> None:
    if shown:
        print_table(("TASK", "NAME", "STARTED (UTC)", "AGENT", "OUTCOME", "COMMAND"), list(map(_row, shown)), _STYLES)
    else:
        say(otherwise)


def _summaries(ids: Iterable[str]) -> Iterator[reader.Summary]:
    for task in ids:
        summary = reader.summarise(task)
        if summary.state != "unreadable" or os.path.isdir(os.path.dirname(log_path(task))):  # It was just pruned.
            yield summary


def _row(task: reader.Summary) -> tuple[str, ...]:
    started = task.started[:16].replace("T", " ")
    command = text.clipped(task.command or task.purpose, 80)
    if task.state == "running" and task.ended:
        command = f"(last: {command})"
    return task.id, task.name or "-", started, task.agent, task.outcome, command


def log(options: argparse.Namespace) -> None:
    is_brokered = False
    task = find_task(options.task)
    if options.files or options.programs:
        from immure.cli.commands.review import subject

        task = subject(task)
    for entry in reader.entries(task, follows=options.follow):
        is_brokered = is_brokered or entry["operation"] == "process.exec"
        if _is_wanted(entry, options):
            print(json.dumps(entry) if options.json else text.escape_controls(_line(entry)), flush=options.follow)
    if options.programs and not is_brokered:
        say(f"task {task} had no file broker, so only its commands are recorded", fix="see `--operation command`")


def _is_wanted(entry: reader.Entry, options: argparse.Namespace) -> bool:
    decisions = [*options.decision, "deny"] if options.denied else options.decision
    shorthands = {"file": options.files, "process": options.programs}
    operations = [*options.operation, *(name for name, is_given in shorthands.items() if is_given)]
    return (
        (not decisions or entry.get("decision") in decisions)
        and (not operations or any(f"{entry['operation']}.".startswith(f"{each}.") for each in operations))
        and (not options.grep or _searchable(options.grep)[1:-1] in _searchable(entry))
    )


def _searchable(value: object) -> str:
    return json.dumps(value, ensure_ascii=False).casefold()


def _line(entry: reader.Entry) -> str:
    decision = entry.get("decision", "")
    notes = [f"{key}={_plain(value)}" for key, value in entry.items() if key not in _LEFT_OUT and value != []]
    if entry["operation"] == "process.exec" and isinstance(arguments := entry.get("arguments"), list):
        notes = [shlex.join(map(str, arguments)) + (" ..." if entry.get("truncated") else "")]
    elif entry["operation"].startswith("file.") and "before" in entry:
        origin = [f"from {entry['from']}:"] if "from" in entry else []
        notes = [*origin, _version(entry["before"]), "->", _version(entry.get("after"))]
    if decision != "allow":
        notes[:0] = [f"{entry[key]};" for key in ("rule", "reason", "message") if key in entry]
    if isinstance(limits := entry.get("limits"), dict):
        notes += [f"{name}={_limit(name, limit)}" for name, limit in limits.items() if isinstance(limit, dict)]
    head = f"{entry['seq']:>4} {entry['time'][11:23]} {decision!s:<5} {entry['operation']:<15} {entry['resource']}"
    return f"{head}  [{' '.join(notes).rstrip(';')}]" if notes else head


def _version(described: object) -> str:
    """Describe a file before or after a change, with the start of its digest."""
    if not isinstance(described, dict):
        return "nothing"
    if "link" in described:
        return f"a link to {described['link']}"
    return f"{described.get('mode')} {str(described.get('digest') or '')[:19]}".strip()


def _plain(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _limit(name: str, limit: dict[str, object]) -> str:
    amount = limit.get("amount")
    if name in ("memory", "disk", "output") and isinstance(amount, int):
        amount = text.size(amount)
    return f"{amount}({limit.get('mechanism')})"
