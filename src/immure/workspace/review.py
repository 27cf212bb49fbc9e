"""Look at held changes, and apply, undo or discard them. Each effect asks the gate first."""

import io
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal

import msgspec

from immure.errors import ImmureError
from immure.gate import Allow, Ask, Denial, Gate, Request
from immure.text import clipped, did_you_mean
from immure.walls import paths
from immure.workspace import changes, patch
from immure.workspace.changes import Difference
from immure.workspace.held import Held
from immure.workspace.suspects import Suspects
from immure.workspace.transaction import Transaction, refuse_conflicts

#: The rule under which the separate yes is asked for.
GUARDED = "workspace.guarded"

#: Characters in a diff that is returned as one string.
LONGEST_DIFF = 256 << 20

_CHOSEN = Allow("workspace.review", "the caller chose to")
_MOST_RECORDED, _LONGEST_SHOWN = 1000, 1 << 20


class Change(msgspec.Struct, frozen=True):
    """One held change. `path` starts at the workspace, or is absolute for a git folder that lies outside it."""

    path: str
    action: Literal["added", "modified", "deleted"]
    kind: Literal["file", "folder", "link", "other"]
    #: This machine runs or trusts it, so it needs a yes of its own.
    guarded: bool = False
    #: It has changed outside as well.
    conflict: bool = False
    #: Why it can never be applied, if it cannot.
    left_out: str | None = None


class Applied(msgspec.Struct, frozen=True):
    applied: tuple[Change, ...] = ()
    #: Chosen, and still held: guarded changes that got no yes, and those that are left out.
    held: tuple[Change, ...] = ()


class Review:
    """The changes as they are when it is made."""

    def __init__(self, held: Held) -> None:
        self._held, self._notes = held, held.read()
        found = changes.differences(held, self._notes)
        suspects = Suspects(held, self._notes, found)
        self._all = {self._change(each, suspects): each for each in found}

    def _name(self, root: int, path: str) -> str:
        return f"{self._notes.roots[root]}/{path}" if root else path

    def _change(self, each: Difference, suspects: Suspects) -> Change:
        action: Literal["added", "modified", "deleted"] = "modified" if each.after else "deleted"
        return Change(
            self._name(each.root, each.path),
            action if each.before else "added",
            entry.kind if (entry := each.after or each.before) else "other",
            guarded=suspects.is_guarded(each),
            conflict=each.is_conflict,
            left_out=each.left_out,
        )

    def changes(self, chosen: Iterable[str] | None = None) -> list[Change]:
        """`chosen` are files or folders: absolute, or from the top of the workspace."""
        if chosen is None:
            return list(self._all)
        top = self._notes.roots[0]
        wanted = {os.path.normpath(os.path.join(top, path)): path for path in chosen}
        matched = {
            each: hits for each in self._all if (hits := wanted.keys() & paths.lineage(os.path.join(top, each.path)))
        }
        for path in wanted.keys() - set().union(*matched.values()):
            hint = did_you_mean(wanted[path], [each.path for each in self._all][:5000])
            raise ImmureError(f"no held change is at or beneath {wanted[path]}{hint}")
        return list(matched)

    def diff(self, shown: Iterable[Change], *, raw: bool = False) -> Iterator[str]:
        """Lines, without their ends."""
        writer = patch.Writer(raw=raw)
        for change in shown:
            each = self._all[change]
            try:
                real, upper = self._notes.roots[each.root], self._held.upper(each.root)
                yield from () if change.left_out else writer.lines(each, change.path.lstrip("/"), real, upper)
            except OSError as error:
                raise ImmureError(f"cannot read {change.path}: {error.strerror}") from None

    def apply(self, gate: Gate, chosen: Iterable[str] | None, *, guarded_by: str | None, overwrite: bool) -> Applied:
        """The caller holds the lock. An apply that was interrupted is finished first, and on its own.

        `guarded_by` names who has said yes to the guarded paths already. Otherwise a person is asked, if there is one.
        """
        if self._notes.is_quarantined:
            raise ImmureError(f"task {self._held.task} was quarantined, so its changes are evidence and never applied")
        latest = Transaction.latest(self._held, self._notes)
        if latest and latest.plan.state != "applied":
            return Applied(self._resume(gate, latest, "workspace.apply", latest.finish, overwrite=overwrite))
        wanted = self.changes(chosen)
        plain = self._workable(each for each in wanted if not each.guarded and not each.left_out)
        whole = self._workable((each for each in wanted if not each.left_out), with_guarded=True)
        if not overwrite:
            refuse_conflicts([each.path for each in plain if each.conflict])
        if guarded := [each for each in whole if each.guarded]:
            request = self._request("workspace.apply", guarded, shows=not guarded_by)
            if guarded_by:
                gate.require(request, Allow(GUARDED, f"{guarded_by} said yes to these guarded paths"))
            plain = whole if guarded_by or not isinstance(gate.decide(request, _ask_about_guarded), Denial) else plain
        if not overwrite:
            refuse_conflicts([each.path for each in plain if each.conflict])
        if rest := [each for each in plain if not each.guarded]:
            gate.require(self._request("workspace.apply", rest), _CHOSEN)
        if plain:
            self._notes.seen = changes.standing(self._notes, self._all.values())
            apart = {self._all[each] for each in guarded}
            Transaction.begin(self._held, self._notes, [self._all[each] for each in plain], apart).finish()
        done = set(plain)
        return Applied(tuple(plain), tuple(each for each in wanted if each not in done))

    def _workable(self, wanted: Iterable[Change], *, with_guarded: bool = False) -> list[Change]:
        """With the new folders that they need, and without whatever needs a change that is not to be made."""
        by_path = {each.path: each for each in self._all}
        chosen = set(wanted)
        for each in list(chosen):
            above = [by_path[path] for path in _above(each.path) if path in by_path]
            needed = [folder for folder in above if self._is_new_folder(folder)] if each.action != "deleted" else []
            if any(folder.guarded for folder in needed) and not with_guarded:
                chosen.discard(each)
            else:
                chosen.update(needed)
        staying = {
            path for each in self._all if each.action == "deleted" and each not in chosen for path in _above(each.path)
        }
        return [
            each for each in self._all if each in chosen and not (each.path in staying and self._ends_a_folder(each))
        ]

    def _is_new_folder(self, change: Change) -> bool:
        each = self._all[change]
        return bool(each.after and each.after.kind == "folder" and not (each.before and each.before.kind == "folder"))

    def _ends_a_folder(self, change: Change) -> bool:
        return not ((after := self._all[change].after) and after.kind == "folder")

    def _request(self, operation: str, listed: Sequence[Change], *, shows: bool = False) -> Request:
        top = self._notes.roots[0]
        named = [f"{each.action} {clipped(each.path, 500)}" for each in listed]
        details = {
            "of": self._held.task,
            "sandbox": self._held.number,
            "count": len(named),
            "changes": named[:_MOST_RECORDED],
        }
        arguments: dict[str, object] = {"changes": named}
        if shows:
            text, is_whole = joined(self.diff(listed), _LONGEST_SHOWN)
            arguments["diff"] = text if is_whole else f"{text}... (there is more, which `immure diff` shows)"
        return Request(
            operation,
            top,
            details,
            arguments=arguments,
            facts=lambda: ({"path": os.path.join(top, each.path)} for each in listed),
            is_exact=False,
        )

    def undo(self, gate: Gate, *, overwrite: bool) -> tuple[Change, ...]:
        """Take back the latest apply, finished or not. Its changes are held again. The caller holds the lock."""
        if (latest := Transaction.latest(self._held, self._notes)) is None:
            raise ImmureError(f"nothing of task {self._held.task} has been applied")
        return self._resume(gate, latest, "workspace.undo", latest.take_back, overwrite=overwrite)

    def _resume(
        self, gate: Gate, work: Transaction, operation: str, act: Callable[[], None], *, overwrite: bool
    ) -> tuple[Change, ...]:
        if not overwrite:
            refuse_conflicts([os.path.relpath(path, self._notes.roots[0]) for path in work.disturbed()])
        listed = tuple(
            Change(
                self._name(step.root, step.path),
                "added" if not step.before else "modified" if step.after else "deleted",
                entry.kind,
                guarded=step.is_guarded,
            )
            for step in work.plan.steps
            if step.stamp and (entry := step.after or step.before)
        )
        gate.require(self._request(operation, listed), _CHOSEN)
        act()
        return listed


def joined(lines: Iterable[str], most: int) -> tuple[str, bool]:
    """At most so many characters, and whether that is all of them. The rest is never made."""
    text = io.StringIO(newline="")
    for line in lines:
        text.write(f"{line}\n")
        if text.tell() > most:
            return text.getvalue()[:most], False
    return text.getvalue(), True


def _ask_about_guarded() -> Ask:
    return Ask(GUARDED, "this machine runs or trusts these paths")


def _above(path: str) -> Iterator[str]:
    while (path := os.path.dirname(path)) not in ("", "/"):
        yield path


def worth_showing(listed: Iterable[Change]) -> list[Change]:
    """All but git's own data, in which nothing is run."""
    return [
        each
        for each in listed
        if each.guarded or each.conflict or not (each.path.startswith("/") or f"{each.path}/".startswith(".git/"))
    ]


def is_interrupted(held: Held) -> bool:
    latest = Transaction.latest(held, held.read())
    return bool(latest and latest.plan.state != "applied")


def can_undo(held: Held) -> bool:
    return Transaction.latest(held, held.read()) is not None


def discard(held: Held, gate: Gate) -> None:
    """What has been applied stays so, and can still be undone. The caller holds the lock."""
    if is_interrupted(held):
        problem = f"an apply or undo of task {held.task} was interrupted"
        raise ImmureError(problem, fix="finish it with `immure apply`, or take it back with `immure undo`")
    notes = held.read()
    details = {"of": held.task, "sandbox": held.number}
    gate.require(
        Request("workspace.discard", notes.roots[0], details, facts=lambda: [{"path": notes.roots[0]}]), _CHOSEN
    )
    held.clear("upper-", "work-", "next-", "last-")
    # An open sandbox goes on from the real folder as it is now.
    notes.began, notes.seen, notes.applied = time.time_ns(), {}, {}
    held.write(notes)


def settle(held: Held, *, is_quarantined: bool) -> None:
    """When the sandbox has ended: note how the real files stand, so that any later change to one is known exactly."""
    held.clear("work-")
    notes = held.read()
    found = changes.differences(held, notes, reads=False)
    if not found and not can_undo(held):
        held.remove()
        return
    notes.seen, notes.is_quarantined = changes.standing(notes, found), is_quarantined
    held.write(notes)
