"""From an order to a command: readings, the gate, the ledger, and only then the wire."""

import contextlib
import logging
import os
import threading
import time
import zoneinfo
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any

import msgspec

from immure.api.lifetime import Lifetime
from immure.devices import bounds
from immure.devices.ledger import Latch, Ledger
from immure.devices.plan import Action, Plan
from immure.devices.sessions import Session
from immure.devices.wires import Command, Wires
from immure.errors import ImmureError
from immure.gate import Allow, Ask, Asked, Denial, Request, Verdict, strictest
from immure.steps import block_on
from immure.tools.calls import Call, Owner
from immure.tools.sites import Outcome

#: Seconds for which an order waits behind others, before it is too old to carry out.
TURN_PATIENCE = 15.0

# For a device that takes a command at its last moment.
_MARGIN = 0.25
_SAFE = Allow("safe", "the site declares this safe state")
# A device that is left running is worse than a gap in the record.
_NO_BAR_TO_SAFETY = ("record.unwritable", "task.ended")
_IRREVERSIBLE = Ask("irreversible", "it cannot be undone")


class Actuator:
    def __init__(self, plan: Plan, task: Lifetime, wires: Wires) -> None:
        self._plan, self._task, self._wires = plan, task, wires
        self.latch = Latch(plan.site.name)
        self.ledger = Ledger(plan.site.name, task.scope.layers[0], task.scope.tree.lock)
        #: For each thing's command in hand: when it expires, and when those before it settle.
        self._expiry: dict[str, float] = {}
        self._earlier: dict[str, float] = {}
        self._turns = {name: threading.Lock() for name in plan.site.things}

    def call(self, session: Session, tool: str, arguments: dict[str, Any], is_gone: Callable[[], bool]) -> Outcome:
        """Raises `Denied`."""
        call = Call(Owner(session.gate, self._task.note, str, self._task.require_ours), tool, arguments, ())
        details = {**call.request.details, **session.named}
        request = msgspec.structs.replace(call.request, details=details)
        if action := self._plan.actions.get(tool):
            return self._command(session, action, call, request, lambda: is_gone() or not session.is_live)
        unwanted = Denial(tool, "arguments", "a reading takes no argument") if arguments else None
        request = msgspec.structs.replace(request, coarse=session.client)
        verdict = session.gate.decide(request, lambda: strictest(call.verdict(), [unwanted]), call.charge)
        if isinstance(verdict, Denial):
            raise verdict.exception()
        name = self._plan.exposed[tool]
        if (
            heard := self._wires.read(name, self.ledger.settles.get(name[0], -float("inf")))
        ) is None or heard.value is None:
            return Outcome("failed", detail="there is no reading")
        age = time.monotonic() - heard.at
        return Outcome("confirmed", value=heard.value, age=round(age, 3) if age < float("inf") else None)

    def _command(
        self, session: Session, action: Action, call: Call, request: Request, is_gone: Callable[[], bool]
    ) -> Outcome:
        """Nothing is held while a person is asked, so everything is checked again after the answer."""
        name, reply = os.urandom(8).hex(), None
        shown = {"arguments": request.arguments, **session.named, "purpose": session.purpose}
        details = {**request.details, "command": name}
        # Not exact, so that no yes ever covers a second command.
        request = msgspec.structs.replace(request, arguments=shown, details=details, is_exact=False)

        def early() -> Verdict:
            stop, problem = self.latch.why(), action.fault(call.values)
            local = datetime.now(zoneinfo.ZoneInfo(self._plan.site.timezone or "UTC")) if action.bounds.hours else None
            objections = [
                Denial(action.tool, "emergency_stop", f"the emergency stop is latched, {stop}") if stop else None,
                Denial(action.tool, "gone", "the task or its request has ended") if is_gone() else None,
                Denial(action.tool, "arguments", problem) if problem else None,
                bounds.by_hours(action, local) if local else None,
            ]
            return strictest(call.verdict(), [*objections, _IRREVERSIBLE if action.bounds.irreversible else None])

        def charge(takes: bool) -> Denial | None:
            if not (denial := call.charge(takes)) and takes:
                self._commit(action, session.name)
            return denial

        def whole() -> Verdict:
            return strictest(early(), self._objections(action, call.values, scene))

        while True:
            with contextlib.ExitStack() as turn:
                scene = None if isinstance(early(), Denial) else turn.enter_context(self._turn(action))
                owner = self.ledger.running.get(action.tool)
                verdict = session.gate.attempt(request, whole, charge, reply)
                if isinstance(verdict, Allow):
                    outcome = self._send(action, call.values, name, lambda: not (self.latch.why() or is_gone()))
                    self._keep_owner(action, outcome, owner)
                    return outcome
            if not isinstance(verdict, Asked):
                raise verdict.exception()
            reply = block_on(session.gate.ask(verdict, request, lambda: is_gone() or self.latch.why()))

    def make_safe(self, action: Action, goal: dict[str, Any], is_wanted: Callable[[], bool]) -> tuple[bool, bool]:
        """Whether a command was confirmed, and whether it was the goal itself. Its interlocks and steps still hold."""
        name = os.urandom(8).hex()
        with self._turn(action) as scene:
            if not is_wanted():
                return False, False
            given = bounds.towards(action, goal, scene) if scene else goal
            problem = action.fault(given)
            unfit = Denial(action.tool, "arguments", problem) if problem else None

            def charge(takes: bool) -> None:
                with contextlib.suppress(ImmureError, OSError):  # It spends nothing, so it need not wait for a disk.
                    self._commit(action, None)

            request = Request(
                "actuate", action.tool, {"arguments": given, "command": name}, facts=lambda: [{"args": given}]
            )
            own = unfit or strictest(_SAFE, self._objections(action, given, scene))
            verdict = self._task.gate.attempt(request, lambda: own, charge)
            if isinstance(own, Allow) and isinstance(verdict, Denial) and verdict.rule in _NO_BAR_TO_SAFETY:
                logging.getLogger("immure").warning("immure: %s goes unrecorded: %s", action.tool, verdict.reason)
                charge(True)
            elif not isinstance(verdict, Allow):
                return False, False
            return self._send(action, given, name, is_wanted).status == "confirmed", given == goal

    def _keep_owner(self, action: Action, outcome: Outcome, owner: str | None) -> None:
        """A command that did nothing takes nothing over."""
        if outcome.status == "failed" and owner:
            with self.ledger.lock, contextlib.suppress(ImmureError, OSError):
                self.ledger.running[action.tool] = owner
                self.ledger.save()

    @contextlib.contextmanager
    def _turn(self, action: Action) -> Iterator[bounds.Scene | None]:
        """No other command reaches its thing or its sensors' meanwhile. None if the turn did not come."""
        sensors = {each: each.reading.parts(action.thing) for each in action.bounds.sensors()}
        deadline, settles = time.monotonic() + TURN_PATIENCE, self.ledger.settles
        with contextlib.ExitStack() as held:
            for thing in sorted({action.thing, *(name[0] for name in sensors.values())}):
                if not self._turns[thing].acquire(timeout=max(deadline - time.monotonic(), 0)):
                    yield None
                    return
                held.callback(self._turns[thing].release)
            by_age = sorted(sensors, key=lambda each: -each.fresh)  # The strictest is read last.
            heard = {
                sensors[each]: self._wires.read(
                    sensors[each], bounds.oldest(each, action.thing, settles, time.monotonic())
                )
                for each in by_age
            }
            yield bounds.Scene(self._plan, heard, settles, time.monotonic())

    def _objections(self, action: Action, given: dict[str, Any], scene: bounds.Scene | None) -> Iterator[Denial]:
        if scene is None:
            yield Denial(action.tool, "busy", "its turn did not come")
        else:
            yield from bounds.by_readings(action, given, scene._replace(now=time.monotonic()))

    def _commit(self, action: Action, session: str | None) -> None:
        """On the disk before the command exists. If that fails, the gate denies."""
        self._earlier[action.thing] = self.ledger.settles.get(action.thing, 0)
        self._expiry[action.thing] = time.monotonic() + action.bounds.expires
        self.ledger.settles[action.thing] = max(self._expiry[action.thing] + _MARGIN, self._earlier[action.thing])
        if session and self._plan.safe[action.thing]:
            self.ledger.running[action.tool] = session
        self.ledger.save()

    def _send(self, action: Action, given: dict[str, Any], name: str, is_wanted: Callable[[], bool]) -> Outcome:
        """The disk may have taken long, so it looks once more."""
        settles = self.ledger.settles
        lasts = self._expiry[action.thing] - time.monotonic()
        if lasts > 0 and is_wanted():
            outcome, answered = self._wires.send(
                action.thing, action.place, Command(name, action.payload(given), lasts)
            )
        else:
            outcome, answered = (
                Outcome("failed", name, detail="it was stopped or expired before it was sent"),
                time.monotonic(),
            )
        if outcome.status != "unknown":  # An earlier one that was may still be on its way.
            with self.ledger.lock:
                settles[action.thing] = max(answered, self._earlier[action.thing])
        self._task.note("device.end", action.tool, command=name, outcome=outcome.status, reason=outcome.detail)
        return outcome
