"""`immure tasks` and `immure log`."""

import argparse
import json

import msgspec

from immure import text
from immure.cli.speech import print_json, print_table, say
from immure.record import reader
from immure.record.tasks import find_task, task_ids

_STYLES = {"running": "green", "crashed": "red", "unreadable": "red", "quarantined": "bold red", "stopped": "yellow"}
# These are in every line, or too long for one. `--json` has them.
_LEFT_OUT = {"seq", "time", "task", "agent", "operation", "resource", "decision", "rule", "reason", "message", "usage"}
_LEFT_OUT |= {
    "policy",
    "environment",
    "read",
    "hide",
    "layers",
    "limits",
    "format",
    "cwd",
    "ceiling",
    "evidence",
    "key_ceiling",
    "rules",
    "plan",
    "keys",
}


def tasks(options: argparse.Namespace) -> int:
    summaries = map(reader.summarise, task_ids())
    if options.json:
        for summary in summaries:
            print_json(msgspec.to_builtins(summary))
    elif rows := [_row(summary) for summary in summaries]:
        print_table(("TASK", "STARTED (UTC)", "AGENT", "STATE", "EXIT", "COMMAND"), rows, _STYLES)
    else:
        say("no task has been recorded yet")
    return 0


def _row(task: reader.Summary) -> tuple[str, ...]:
    status = "" if task.exit_code is None else str(task.exit_code)
    status += "" if task.ended in (None, "exited") else f" ({task.ended})"
    started = task.started[:19].replace("T", " ")
    return task.id, started, task.agent, task.state, status, text.clipped(task.command or "", 80)


def log(options: argparse.Namespace) -> int:
    for entry in reader.entries(find_task(options.task), follows=options.follow):
        if _is_wanted(entry, options):
            print(json.dumps(entry) if options.json else text.harmless(_line(entry)), flush=options.follow)
    return 0


def _is_wanted(entry: reader.Entry, options: argparse.Namespace) -> bool:
    decisions = [*options.decision, *["deny"] * options.denied]
    return (
        (not decisions or entry.get("decision") in decisions)
        and (
            not options.operation or any(f"{entry['operation']}.".startswith(f"{each}.") for each in options.operation)
        )
        and (not options.grep or _searchable(options.grep)[1:-1] in _searchable(entry))
    )


def _searchable(value: object) -> str:
    return json.dumps(value, ensure_ascii=False).casefold()


def _line(entry: reader.Entry) -> str:
    decision = entry.get("decision", "")
    notes = [f"{key}={_plain(value)}" for key, value in entry.items() if key not in _LEFT_OUT and value != []]
    if decision != "allow":
        notes[:0] = [f"{entry[key]};" for key in ("rule", "reason", "message") if key in entry]
    if isinstance(limits := entry.get("limits"), dict):
        notes += [f"{name}={_limit(name, limit)}" for name, limit in limits.items() if isinstance(limit, dict)]
    head = f"{entry['seq']:>4} {entry['time'][11:23]} {decision!s:<5} {entry['operation']:<15} {entry['resource']}"
    return f"{head}  [{' '.join(notes).rstrip(';')}]" if notes else head


def _plain(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _limit(name: str, limit: dict[str, object]) -> str:
    amount = limit.get("amount")
    if name in ("memory", "disk", "output") and isinstance(amount, int):
        amount = text.size(amount)
    return f"{amount}({limit.get('mechanism')})"
