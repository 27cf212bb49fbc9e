"""Decide, record, and only then let the effect happen."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from immure.errors import ImmureError
from immure.gate.scope import Scope
from immure.gate.tally import Tally
from immure.gate.verdicts import Allow, Ask, Denial, Request, Verdict, strictest
from immure.policy import Policy
from immure.record.writer import Record
from immure.steps import Steps, block_on

if TYPE_CHECKING:
    from immure.gate.desk import Desk
    from immure.gate.questions import Answer, Question

#: What the grants of every layer say of a request. It changes nothing, and may be called again after a wait.
Grant = Callable[[], Verdict] | Allow
#: Says whether there is room in the budgets. Called with True, which is once and last, it also takes that room.
Charge = Callable[[bool], Denial | None]
#: A restriction looks at a request that a grant allows, and can only take that away.
Restriction = Callable[[Request], Denial | None]

USUAL_WAIT = 300.0

_NOBODY = "there is nobody to ask"


class Asked(NamedTuple):
    """A question that is due, as things stood."""

    ask: Ask
    labels: frozenset[str]


class Reply(NamedTuple):
    to: Asked
    question: str | None
    answer: "Answer"


class Gate:
    """One task's gate."""

    def __init__(self, record: Record, *, deadline: float = math.inf, scope: Scope | None = None) -> None:
        self.scope = scope or Scope(Policy())
        self.tree = self.scope.tree
        self.deadline = deadline
        self._record = record
        self._open = self._may_ask = True
        #: Says how the task was stopped, if it was.
        self.is_halted: Callable[[], str | None] = lambda: None
        #: Called after each denial, with the tree's lock held.
        self.on_denial: Callable[[], None] = lambda: None
        self._tally = Tally()
        self._restrictions: list[Restriction] = []
        #: Approvals for the rest of the task, by what they cover: who gave each, and to which question.
        self._standing: dict[bytes, dict[str, object]] = {}
        self._desk: Desk | None = None

    def restrict(self, restriction: Restriction) -> None:
        self._restrictions.append(restriction)

    def decide(
        self, request: Request, grant: Grant, charge: Charge | None = None, gone: Callable[[], object] = bool
    ) -> Allow | Denial:
        """It waits if a person must be asked, until `gone` is true. Any error on the way is a denial."""
        verdict = self.attempt(request, grant, charge)
        if isinstance(verdict, Asked):
            return block_on(self._asking(verdict, request, grant, charge, gone))
        return verdict

    def deciding(
        self, request: Request, grant: Grant, charge: Charge | None = None, gone: Callable[[], object] = bool
    ) -> Steps[Allow | Denial]:
        """`decide`, for a caller that may be an event loop."""
        verdict = self.attempt(request, grant, charge)
        if isinstance(verdict, Asked):
            return (yield from self._asking(verdict, request, grant, charge, gone))
        return verdict

    def require(self, request: Request, grant: Grant) -> None:
        """Raise `Denied` unless the request is allowed."""
        verdict = self.decide(request, grant)
        if isinstance(verdict, Denial):
            raise verdict.exception()

    def attempt(
        self, request: Request, grant: Grant, charge: Charge | None = None, reply: Reply | None = None
    ) -> Allow | Denial | Asked:
        """Decide without waiting. Where a person would have to be asked, nothing is spent or recorded."""
        with self.tree.lock:
            try:
                verdict, notes = self._judge(request, grant, charge, reply)
            except Exception as error:
                verdict, notes = _failure(request, error), {}
            if isinstance(verdict, Asked):
                return verdict
            try:
                self._write(request, verdict, notes)
                if isinstance(verdict, Allow) and (fault := self._record.fault):  # That very line was not copied.
                    self._write(request, verdict := Denial(request.resource, "record.unwritable", fault), {})
            except ImmureError as error:
                if not self._open:
                    return Denial(request.resource, "task.ended", "the task has ended")
                return Denial(request.resource, "record.unwritable", error.message, error.fix)
            if isinstance(verdict, Denial):
                self.on_denial()
            return verdict

    def close(self) -> None:
        """Deny from now on, and record the totals of what was counted."""
        with self.tree.lock, contextlib.suppress(ImmureError):  # The task's last line will fail too, and say so.
            self._open = False
            for (operation, resource, decision, rule), count in self._tally.totals():
                self._record.append("repeats", resource, of=operation, verdict=decision, rule=rule, count=count)
        self.stop_asking()

    def stop_asking(self) -> None:
        """The task is ending, so every question of its own, waiting or yet to come, is a no."""
        self._may_ask = False
        if self._desk:
            self._desk.withdraw(self._record.task)

    def _judge(
        self, request: Request, grant: Grant, charge: Charge | None, reply: Reply | None
    ) -> tuple[Allow | Denial | Asked, Mapping[str, object]]:
        notes: Mapping[str, object] = {"question": reply.question} if reply and reply.question else {}
        if reply and not reply.answer.is_yes:
            return _unapproved(request, reply.to.ask, reply.answer.text), notes
        verdict = strictest(grant if isinstance(grant, Allow) else grant(), self._objections(request))
        if isinstance(verdict, Denial):
            return verdict, notes
        if isinstance(verdict, Ask):
            if charge and (denial := charge(False)):  # Nobody is asked for what could not happen.
                return denial, notes
            asked = Asked(verdict, self.tree.labels)
            if not (approval := self._approval(request, asked, reply)):
                return asked if self._may_ask and self.tree.desk() else _unapproved(request, verdict, _NOBODY), notes
            verdict, notes = Allow(verdict.rule, verdict.reason), approval
        return (charge and charge(True)) or verdict, notes

    def _objections(self, request: Request) -> Iterator[Verdict | None]:
        if time.monotonic() >= self.deadline:
            yield Denial(request.resource, "limits.time", "the task's time is up")
        if not self._open:
            yield Denial(request.resource, "task.ended", "the task has ended")
        if how := self.is_halted():
            yield Denial(request.resource, "task.ended", f"the task was {how}")
        if fault := self._record.fault:
            yield Denial(request.resource, "record.unwritable", fault)
        for restriction in self._restrictions:
            yield restriction(request)
        for layer in self.scope.layers:
            if layer.rules:
                yield from layer.rules.objections(self.scope.policy.agent, request, self.tree.labels)

    def _approval(self, request: Request, asked: Asked, reply: Reply | None) -> Mapping[str, object] | None:
        """A yes covers what the person saw: if the labels or the reasons have changed since, they are asked again."""
        if reply and reply.to == asked:
            notes: dict[str, object] = {"question": reply.question, "approved_by": reply.answer.text}
            if reply.answer.for_task and request.is_exact:
                notes = self._standing[_identity(request, asked)] = {**notes, "for_task": True}
            return notes
        return self._standing.get(_identity(request, asked)) if self._standing and request.is_exact else None

    def _asking(
        self,
        asked: Asked,
        request: Request,
        grant: Grant,
        charge: Charge | None,
        gone: Callable[[], object],
    ) -> Steps[Allow | Denial]:
        while True:
            verdict = self.attempt(request, grant, charge, (yield from self.ask(asked, request, gone)))
            if not isinstance(verdict, Asked):
                return verdict
            asked = verdict

    def ask(self, asked: Asked, request: Request, gone: Callable[[], object]) -> Steps[Reply]:
        """Put the question that `attempt` found due. The reply counts for nothing until `attempt` is given it."""
        from immure.gate.questions import Answer

        try:
            return Reply(asked, *(yield from self._put(asked, request, gone)))
        except Exception as error:
            return Reply(asked, None, Answer(False, f"asking failed: {getattr(error, 'message', None) or error}"))
        except BaseException:
            self.attempt(
                request, lambda: asked.ask, None, Reply(asked, None, Answer(False, "the wait was interrupted"))
            )
            raise

    def _put(self, asked: Asked, request: Request, gone: Callable[[], object]) -> Steps[tuple[str | None, "Answer"]]:
        """The id is None if the question was never put, or if this effect joined it and left before the answer."""
        from immure.gate.desk import Pending
        from immure.gate.questions import Answer

        if (desk := self.tree.desk()) is None:
            return None, Answer(False, _NOBODY)
        self._desk = desk
        merges_as = (self, request.resource, asked) if request.operation == "network.connect" else None
        new = Pending(
            self._question(request, asked), merges_as, from_inside=request.is_from_inside or request.coarse is not None
        )
        was_put = []

        def begin(question: "Question") -> None:
            notes = {"decision": "ask", "rule": question.rule, "reason": question.reason, "question": question.id}
            self._record.append(request.operation, request.resource, **notes, **self._labels(), **request.details)
            was_put.append(question)

        question, answer = yield from desk.asking(new, begin, lambda: gone() or not self._may_ask)
        # A workload can join a question and leave it at will, so leaving is counted like any other denial.
        has_shared = question is not new.question and not desk.is_waiting(question.id)
        return question.id if was_put or has_shared else None, answer

    def _question(self, request: Request, asked: Asked) -> "Question":
        from immure.gate.questions import Question

        waits = [each.wait for layer in self.scope.layers if (each := layer.policy.approvals) and each.wait]
        return Question(
            id=os.urandom(5).hex(),
            task=self._record.task,
            agent=self.scope.policy.agent,
            purpose=self.tree.purpose,
            operation=request.operation,
            resource=request.resource,
            arguments=msgspec.to_builtins(dict(request.arguments)),
            labels=tuple(sorted(asked.labels)),
            rule=asked.ask.rule,
            reason=asked.ask.reason,
            expires=time.time() + min(min(waits, default=USUAL_WAIT), self.deadline - time.monotonic()),
        )

    def _labels(self) -> dict[str, object]:
        return {"labels": sorted(self.tree.labels)} if self.tree.labels else {}

    def _write(self, request: Request, verdict: Allow | Denial, notes: Mapping[str, object]) -> None:
        decision = "allow" if isinstance(verdict, Allow) else "deny"
        fields = {"decision": decision, "rule": verdict.rule, "reason": verdict.reason, **notes, **self._labels()}
        if isinstance(verdict, Denial) and verdict.fix:
            fields["fix"] = verdict.fix
        if request.coarse is None or (notes and "for_task" not in notes):
            self._record.append(request.operation, request.resource, **fields, **request.details)
            return
        key = self._tally.key(request.operation, request.resource, request.coarse, decision, verdict.rule)
        if (counts := self._tally.line_due(key)) is not None:
            self._record.append(request.operation, key[1], **fields, **request.details, **counts)
        self._tally.count(key, counts)


def _failure(request: Request, error: Exception) -> Denial:
    return Denial(request.resource, "gate.error", f"deciding failed with {type(error).__name__}")


def _unapproved(request: Request, ask: Ask, what_happened: str) -> Denial:
    return Denial(request.resource, ask.rule, f"it needs approval because {ask.reason}, and {what_happened}", ask.fix)


def _identity(request: Request, asked: Asked) -> bytes:
    import hashlib

    covered = (request.operation, request.resource, request.arguments, sorted(asked.labels))
    return hashlib.sha256(ascii(covered).encode()).digest()
