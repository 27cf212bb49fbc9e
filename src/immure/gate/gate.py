"""Decide, record, and only then let the effect happen."""

import contextlib
import math
import threading
import time
from collections.abc import Callable

from immure.errors import ImmureError
from immure.gate.tally import Tally
from immure.gate.verdicts import Allow, Denial, Request, Verdict
from immure.record.writer import Record

#: A restriction looks at a request that a grant allows, and can only take that away.
Restriction = Callable[[Request], Denial | None]


class Gate:
    """One task's gate."""

    def __init__(self, record: Record, *, deadline: float = math.inf) -> None:
        self._record = record
        self._deadline = deadline
        self._open = True
        self._tally = Tally()
        self._lock = threading.Lock()
        self._restrictions: list[Restriction] = [self._while_the_task_lasts]

    def restrict(self, restriction: Restriction) -> None:
        self._restrictions.append(restriction)

    def decide(self, request: Request, grant: Callable[[], Verdict] | Allow) -> Verdict:
        """`grant` is what the policy's grants say of the request. Any error on the way is a denial."""
        try:
            verdict = self._restricted(request, grant if isinstance(grant, Allow) else grant())
        except Exception as error:
            verdict = Denial(request.resource, "gate.error", f"deciding failed with {type(error).__name__}")
        try:
            self._write(request, verdict)
        except ImmureError as error:
            return Denial(request.resource, "record.unwritable", error.message, error.fix)
        return verdict

    def require(self, request: Request, grant: Callable[[], Verdict] | Allow) -> None:
        """Raise `Denied` unless the request is allowed."""
        verdict = self.decide(request, grant)
        if isinstance(verdict, Denial):
            raise verdict.exception()

    def close(self) -> None:
        """Deny from now on, and record the totals of what was counted."""
        self._open = False
        with self._lock, contextlib.suppress(ImmureError):  # The task's last line will fail too, and say so.
            for (operation, resource, decision, rule), count in self._tally.totals():
                self._record.append("repeats", resource, of=operation, verdict=decision, rule=rule, count=count)

    def _restricted(self, request: Request, verdict: Verdict) -> Verdict:
        if isinstance(verdict, Allow):
            for restriction in self._restrictions:
                if denial := restriction(request):
                    return denial
        return verdict

    def _while_the_task_lasts(self, request: Request) -> Denial | None:
        if time.monotonic() >= self._deadline:
            return Denial(request.resource, "limits.time", "the task's time is up")
        return None if self._open else Denial(request.resource, "task.ended", "the task has ended")

    def _write(self, request: Request, verdict: Verdict) -> None:
        decision = "allow" if isinstance(verdict, Allow) else "deny"
        fields = {"decision": decision, "rule": verdict.rule, "reason": verdict.reason}
        if isinstance(verdict, Denial) and verdict.fix:
            fields["fix"] = verdict.fix
        if request.coarse is None:
            self._record.append(request.operation, request.resource, **fields, **request.details)
            return
        with self._lock:
            key = self._tally.key(request.operation, request.resource, request.coarse, decision, verdict.rule)
            if (counts := self._tally.line_due(key)) is not None:
                self._record.append(request.operation, key[1], **fields, **request.details, **counts)
            self._tally.count(key, counts)
