"""`immure diff`, `apply`, `undo` and `discard`, and the offer at the end of a run."""

import argparse
import contextlib
import os
import sys
from collections import Counter
from collections.abc import Sequence

import msgspec

from immure.api import holding
from immure.api.control import user_name
from immure.api.prompt import ask_plainly
from immure.api.screen import screen
from immure.cli.speech import print_json, say
from immure.errors import ImmureError
from immure.record import reader
from immure.record.tasks import find_task
from immure.workspace import patch, review
from immure.workspace.held import Held
from immure.workspace.review import Change, Review

_COLOURS = {"diff ": "1", "--- ": "1", "+++ ": "1", "@@": "36", "+": "32", "-": "31"}
_MOST_LISTED = 20


def _subject(name: str) -> str:
    """An apply has a record of its own, which is then the last. It stands for the task whose changes it applied."""
    task = find_task(name)
    with contextlib.suppress(ImmureError):
        purpose = next(reader.entries(task), {}).get("policy", {}).get("purpose", "")
        if not Held.of(task) and purpose.startswith(holding.PURPOSE):
            return find_task(purpose.removeprefix(holding.PURPOSE))
    return task


def _held(options: argparse.Namespace) -> Held | None:
    task = _subject(options.task)
    found = [each for each in Held.of(task) if options.sandbox in (None, each.number)]
    if len(found) > 1:
        numbers = ", ".join(str(each.number) for each in found)
        raise ImmureError(f"task {task} holds the changes of sandboxes {numbers}", fix="choose one with `--sandbox`")
    if not found and options.verb == "undo":
        raise ImmureError(f"nothing of task {task} has been applied")
    if not found:
        say(f"task {task} holds no changes" + f" of sandbox {options.sandbox}" * (options.sandbox is not None))
    return found[0] if found else None


def _chosen(options: argparse.Namespace, held: Held) -> list[str] | None:
    """Within the workspace, a path starts at the current folder, as for git. Elsewhere it starts at the top."""
    top, here = held.read().roots[0], os.getcwd()
    start = here if os.path.commonpath([top, here]) == top else top
    return [os.path.join(start, path) for path in options.paths] or None


def _marks(change: Change) -> str:
    said = ["guarded"] * change.guarded + ["also changed outside"] * change.conflict
    said += [f"left out: {change.left_out}"] * bool(change.left_out)
    return f"  ({'; '.join(said)})" if said else ""


def _row(change: Change) -> str:
    return f"{change.action:<8}  {patch.quoted(change.path + '/' * (change.kind == 'folder'))}{_marks(change)}"


def _tally(changes: Sequence[Change]) -> str:
    shown = review.worth_showing(changes)
    counts = Counter(each.action for each in shown if each.kind != "folder") or Counter(each.action for each in shown)
    parts = [f"{count} {action}" for action, count in counts.items()]
    return ", ".join(parts + ["git's own data"] * (len(shown) < len(changes)))


def diff(options: argparse.Namespace) -> int:
    if held := _held(options):
        found, chosen = Review(held), _chosen(options, held)
        changes = found.changes(chosen)
        if options.json:
            for change in changes:
                print_json(msgspec.to_builtins(change))
        else:
            _show(found, changes, is_whole=bool(chosen or options.all), stat=options.stat, raw=options.raw)
        if review.is_interrupted(held):
            say("an apply or undo was interrupted", fix="`immure apply` finishes it, and `immure undo` takes it back")
    return 0


def _show(
    found: Review, changes: list[Change], *, is_whole: bool = False, stat: bool = False, raw: bool = False
) -> None:
    shown = changes if is_whole else review.worth_showing(changes)
    is_terminal = sys.stdout.isatty()
    for line in map(_row, shown) if stat else found.diff(shown, raw=raw and not is_terminal):
        colour = next((code for start, code in _COLOURS.items() if line.startswith(start)), None)
        is_coloured = colour and is_terminal and not os.environ.get("NO_COLOR")
        sys.stdout.buffer.write(
            (f"\x1b[{colour}m{line}\x1b[0m\n" if is_coloured else f"{line}\n").encode(errors="surrogateescape")
        )
    sys.stdout.buffer.flush()
    for change in [] if stat else [each for each in shown if _marks(each)][:_MOST_LISTED]:
        say(_row(change))
    if hidden := len(changes) - len(shown):
        say(f"and {hidden} changes to git's own data, such as commits, which `--all` shows")


def apply(options: argparse.Namespace) -> int:
    if held := _held(options):
        _apply(held, _chosen(options, held), guarded=options.guarded, overwrite=options.overwrite)
    return 0


def _apply(held: Held, chosen: list[str] | None, *, guarded: bool = False, overwrite: bool = False) -> None:
    by = f"{user_name()}, with `--guarded`" if guarded else None
    with held.locked(), holding.later_gate(held, None, logs=False) as gate:
        was_interrupted = review.is_interrupted(held)
        outcome = Review(held).apply(gate, chosen, guarded_by=by, overwrite=overwrite)
    if outcome.applied:
        what = "finished the interrupted apply" if was_interrupted else "applied"
        say(f"{what}: {_tally(outcome.applied)}; `immure undo {held.task}` takes that back")
    elif not outcome.held:
        say(f"task {held.task} has nothing left to apply")
    for change in outcome.held[:_MOST_LISTED]:
        say(f"not applied: {_row(change)}")
    if any(each.guarded for each in outcome.held):
        say("this machine runs or trusts guarded paths", fix=f"read them, then `immure apply {held.task} --guarded`")


def undo(options: argparse.Namespace) -> int:
    if held := _held(options):
        with held.locked(), holding.later_gate(held, None, logs=False) as gate:
            say(f"took back: {_tally(Review(held).undo(gate, overwrite=options.overwrite))}")
    return 0


def discard(options: argparse.Namespace) -> int:
    if held := _held(options):
        _discard(held)
    return 0


def _discard(held: Held) -> None:
    with held.locked(), holding.later_gate(held, None, logs=False) as gate:
        review.discard(held, gate)


def offer(held: Held) -> None:
    """At the end of `immure run`. Whatever goes wrong here, the exit status stays the command's."""
    try:
        if not held.exists or not (changes := (found := Review(held)).changes()):
            return None
        say(f"changes are held for review: {_tally(changes)}")
        while os.isatty(0) and screen.is_free() and not held.read().is_quarantined:
            word = ask_plainly("[a]pply, show the [d]iff, [l]ist them, [k]eep them for later, or `discard`? [k]: ")
            if word in ("a", "apply"):
                return _apply(held, None)
            if word == "discard":
                return _discard(held)
            if word not in ("d", "diff", "l", "list"):
                break
            _show(found, changes, stat=word.startswith("l"))
    except ImmureError as error:
        say(error.message, fix=error.fix)
    except KeyboardInterrupt:
        print(file=sys.stderr)
    return say(f"see them with `immure diff {held.task}`; then `immure apply` or `immure discard`")
