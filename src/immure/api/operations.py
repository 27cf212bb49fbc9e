"""Everything that can be done with a sandbox, for either API to drive. A rollback puts a new wall behind it."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, TypeVar

from immure.api import running
from immure.api.files import FileOperations
from immure.api.job import Command, Launch, StrPath, as_text
from immure.api.pipes import Data, as_bytes
from immure.api.result import Notice, Result
from immure.api.session import Origin, Session
from immure.errors import ImmureError
from immure.steps import Steps, block_on

if TYPE_CHECKING:
    from immure.api.cells import CodeResult, Interpreter
    from immure.api.marks import Checkpoint
    from immure.gate import Gate
    from immure.workspace.held import Held
    from immure.workspace.review import Applied, Change

T = TypeVar("T")

Variables = Mapping[str, str] | None
Paths = StrPath | Iterable[StrPath] | None


class Operations(FileOperations):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._interpreter: tuple[Session, Interpreter] | None = None
        self._making, self._changing = threading.Lock(), threading.RLock()

    def run(
        self, command: Command, timeout: float | None, stdin: Data | None, env: Variables, cwd: StrPath | None
    ) -> Steps[Result]:
        data = as_bytes(b"" if stdin is None else stdin)
        return running.run(self._session, Launch.of(command, env, cwd, timeout), data)

    def spawn(
        self, command: Command, timeout: float | None, env: Variables, cwd: StrPath | None
    ) -> Steps[running.Spawned]:
        launch, session = Launch.of(command, env, cwd, timeout), self._session
        number = yield from session.permit_command(launch.line, launch.cwd, launch.env)
        return running.Spawned(session, launch, number)

    def run_code(self, code: str, timeout: float | None) -> "Steps[CodeResult]":
        with self._making:
            if self._interpreter is None or self._interpreter[0] is not self._session:
                from immure.api.cells import Interpreter

                self._interpreter = self._session, Interpreter(self._session, follows_another=bool(self._interpreter))
            return self._interpreter[1].run(code, timeout)

    def checkpoint(self) -> "Checkpoint":
        with self._changing:
            self._refuse_live("rolled back")
            mark = self._mark("sandbox.checkpoint")
            for path in self._shared():
                notice = Notice("checkpoint", path, "is written directly, so a rollback leaves it as it is")
                if notice not in self._session.task.notices:
                    self._session.task.notify(notice)
            return mark

    def rollback(self, mark: "Checkpoint") -> None:
        from immure.api import marks

        with self._changing:
            self._refuse_live("rolled back")
            session = self._session
            marks.require_usable(mark, session.task.record.task, session.layout.access.held)
            block_on(session.permit_wall("sandbox.rollback", checkpoint=mark.id))
            if session.holding is None:
                self._rebuild(mark, lambda: None)
                return
            held = session.holding.held
            try:  # Copied beside the present ones first, so that a full disk loses nothing.
                marks.restore_held(mark, held.folder, "next-")
                self._rebuild(mark, held.take_next)
            finally:
                held.clear("next-", "last-")

    def fork(self, mark: "Checkpoint | None") -> "Operations":
        from immure.api import marks

        with self._changing, contextlib.ExitStack() as stack:
            self._refuse_live("forked")
            session = self._session
            for path in self._shared():
                raise ImmureError(f"cannot fork: both would write to {path}", fix="grant it read-only, or not at all")
            if mark is None:
                stack.callback((mark := self._mark("sandbox.fork")).discard)
            else:
                marks.require_usable(mark, session.task.record.task, session.layout.access.held)
                block_on(session.permit_wall("sandbox.fork", checkpoint=mark.id))
            like = self._held() if session.holding else None
            return Operations(Session.open(session.task, origin=Origin(session, mark, is_fork=True, like=like)))

    def _mark(self, operation: str | None, *, with_held: bool = True) -> "Checkpoint":
        from immure.api import marks

        session = self._session
        session.task.require_running()
        mark = marks.Checkpoint(session.task.record.task)
        session.task.keep_checkpoints()
        if operation:
            block_on(session.permit_wall(operation, checkpoint=mark.id))
        marks.take(mark, session.cell, with_held=with_held)
        return mark

    def _shared(self) -> list[str]:
        """What it writes that is neither private nor held."""
        access = self._session.layout.access
        live = [path for path in access.grants if access.writes(path) and not access.holds(path)]
        return [*live, *[f"the kept home `{self._session.task.policy.files.home}`"] * bool(access.kept_home)]

    def _refuse_live(self, what: str) -> None:
        if (workspace := self._session.layout.access.workspace) in self._shared():
            problem = f"a live workspace cannot be {what}: its changes are made in {workspace} itself"
            raise ImmureError(problem, fix='use `mode = "review"`')

    def _rebuild(self, mark: "Checkpoint", meanwhile: Callable[[], T]) -> T:
        """End every process, and start again with the private files of `mark`."""
        old = self._session
        holding = old.end_for_another()
        try:
            return meanwhile()
        finally:
            self._session = Session.open(old.task, origin=Origin(old, mark, holding=holding))

    def _held(self) -> "Held":
        if (held := self._session.held) is None:
            raise ImmureError("this sandbox holds no changes", fix='use `mode = "review"` under [workspace]')
        if holding := self._session.holding:
            holding.note_index()
        return held

    def changes(self, paths: Paths) -> "list[Change]":
        from immure.workspace.review import Review

        with self._changing, self._session.cell.paused():
            return Review(held).changes(_listed(paths)) if (held := self._held()).exists else []

    def diff(self, paths: Paths, *, raw: bool) -> str:
        from immure.workspace import review

        with self._changing, self._session.cell.paused():
            if not (held := self._held()).exists:
                return ""
            found = review.Review(held)
            shown = found.changes(_listed(paths))
            lines = found.diff(shown if paths else review.worth_showing(shown), raw=raw)
            text, is_whole = review.joined(lines, review.LONGEST_DIFF)
            if not is_whole:
                raise ImmureError("the diff is too long to return", fix="choose paths, or use `immure diff`")
            return text

    def apply(self, paths: Paths, *, guarded: bool, overwrite: bool) -> "Applied":
        from immure.workspace.review import Applied, Review

        chosen, by = _listed(paths), "the caller" if guarded else None
        if not self._settled().exists:
            return Applied()
        return self._settle(lambda held, gate: Review(held).apply(gate, chosen, guarded_by=by, overwrite=overwrite))

    def undo(self, *, overwrite: bool) -> "tuple[Change, ...]":
        from immure.workspace import review

        if not (self._settled().exists and review.can_undo(self._held())):
            raise ImmureError("nothing of this sandbox has been applied")
        return self._settle(lambda held, gate: review.Review(held).undo(gate, overwrite=overwrite))

    def discard(self) -> None:
        from immure.workspace import review

        if self._settled().exists:
            self._settle(review.discard)

    def _settled(self) -> "Held":
        """A sandbox that has ended at a limit is closed first, which removes what it holds if that is nothing."""
        with self._changing:
            held = self._held()
            if self._session.cell.cause:
                self._session.close()
            return held

    def _settle(self, work: "Callable[[Held, Gate], T]") -> T:
        """A view must not be mounted while the real folder changes, and no workload may touch what is being applied."""
        with self._changing:
            session, held = self._session, self._held()
            if session.cell.cause is None:
                mark = self._mark(None, with_held=False)
                try:
                    return self._rebuild(mark, lambda: work(held, session.task.gate))
                finally:
                    mark.discard()
            session.close()
            with held.locked(), self._gate(held) as gate:
                return work(held, gate)

    @contextlib.contextmanager
    def _gate(self, held: "Held") -> "Iterator[Gate]":
        from immure.api.holding import later_gate

        task = self._session.task
        if task.is_running:
            yield task.gate
        else:
            with later_gate(held, task.asking.approver, logs=True) as gate:
                yield gate

    def close(self) -> None:
        with self._changing:
            self._session.close()


def _listed(paths: Paths) -> list[str] | None:
    return (
        None
        if paths is None
        else [as_text(each) for each in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    )
