"""Turn a tool call into a device command: read the sensors, ask the gate, save the ledger, and only then send it.

The ledger is the site's state on disk. A command "settles" once it can no longer take effect: when the device has
answered it, or it has expired.
"""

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

from immure.errors import ImmureError
from immure.gate import Allow, Ask, Asked, Denial, Request, Verdict, strictest
from immure.runtime.task import TaskRuntime
from immure.services.devices import bounds
from immure.services.devices.ledger import Latch, Ledger
from immure.services.devices.plan import PlannedAction, SitePlan
from immure.services.devices.sessions import Session
from immure.services.devices.transports import Command, Transports
from immure.steps import block_on
from immure.tools.calls import CallContext, ToolCall
from immure.tools.device_protocol import Outcome

#: Seconds for which a call waits for its device's lock. After that, the call is too old to carry out.
LOCK_TIMEOUT = 15.0

# Extra seconds until a command settles, in case the device accepts it just before it expires.
_EXPIRY_MARGIN = 0.25
_SAFE = Allow("safe", "the site declares this safe state")
# A device that is left running is worse than a gap in the record.
_DENIALS_IGNORED_FOR_SAFETY = ("record.unwritable", "task.ended")
_IRREVERSIBLE = Ask("irreversible", "it cannot be undone")


class Actuator:
    def __init__(self, plan: SitePlan, task: TaskRuntime, transports: Transports) -> None:
        self._plan, self._task, self._transports = plan, task, transports
        self.latch = Latch(plan.site.name)
        self.ledger = Ledger(plan.site.name, task.scope.layers[0], task.scope.tree.lock)
        #: For each device's current command: when it expires, and when the commands before it settle.
        self._expiry: dict[str, float] = {}
        self._earlier_settles: dict[str, float] = {}
        self._device_locks = {name: threading.Lock() for name in plan.site.things}

    def call(self, session: Session, tool: str, arguments: dict[str, Any], is_gone: Callable[[], bool]) -> Outcome:
        """Take a reading or run an action for a session. Raises `Denied`."""
        call = ToolCall(CallContext(session.gate, self._task.note, str, self._task.require_ours), tool, arguments, ())
        details = {**call.request.details, **session.identity}
        request = msgspec.structs.replace(call.request, details=details)
        if action := self._plan.actions.get(tool):
            return self._command(session, action, call, request, lambda: is_gone() or not session.is_live)
        argument_denial = Denial(tool, "arguments", "a reading takes no argument") if arguments else None
        request = msgspec.structs.replace(request, coarse=session.client)
        verdict = session.gate.decide(request, lambda: strictest(call.verdict(), [argument_denial]), call.charge)
        if isinstance(verdict, Denial):
            raise verdict.exception()
        name = self._plan.exposed[tool]
        sample = self._transports.read(name, self.ledger.settles.get(name[0], -float("inf")))
        if sample is None or sample.value is None:
            return Outcome("failed", detail="there is no reading")
        age = time.monotonic() - sample.at
        return Outcome("confirmed", value=sample.value, age=round(age, 3) if age < float("inf") else None)

    def _command(
        self, session: Session, action: PlannedAction, call: ToolCall, request: Request, is_gone: Callable[[], bool]
    ) -> Outcome:
        """Decide and send a command. No lock is held while a person is asked, so all is checked again afterwards."""
        name = os.urandom(8).hex()
        shown = {"arguments": request.arguments, **session.identity, "purpose": session.purpose}
        details = {**request.details, "command": name}
        # Marked as not exact, so that an approval never covers a second command.
        request = msgspec.structs.replace(request, arguments=shown, details=details, is_exact=False)

        def static_verdict() -> Verdict:
            stop = self.latch.why()
            problem = action.fault(call.values)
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

        def full_verdict() -> Verdict:
            return strictest(static_verdict(), self._objections(action, call.values, conditions))

        reply = None
        while True:
            with contextlib.ExitStack() as held_locks:
                conditions = None
                if not isinstance(static_verdict(), Denial):
                    conditions = held_locks.enter_context(self._locked_conditions(action))
                owner = self.ledger.running.get(action.tool)
                verdict = session.gate.attempt(request, full_verdict, charge, reply)
                if isinstance(verdict, Allow):
                    outcome = self._send(action, call.values, name, lambda: not (self.latch.why() or is_gone()))
                    self._keep_owner(action, outcome, owner)
                    return outcome
            if not isinstance(verdict, Asked):
                raise verdict.exception()
            reply = block_on(session.gate.ask(verdict, request, lambda: is_gone() or self.latch.why()))

    def make_safe(
        self, action: PlannedAction, goal: dict[str, Any], is_wanted: Callable[[], bool]
    ) -> tuple[bool, bool]:
        """Send one step towards a safe state. Return whether it was confirmed, and whether it was the last."""
        name = os.urandom(8).hex()
        with self._locked_conditions(action) as conditions:
            if not is_wanted():
                return False, False
            given = bounds.towards(action, goal, conditions) if conditions else goal
            problem = action.fault(given)
            argument_denial = Denial(action.tool, "arguments", problem) if problem else None

            def charge(takes: bool) -> None:
                # A safe command uses no budget, so it goes out even if the save fails.
                with contextlib.suppress(ImmureError, OSError):
                    self._commit(action, None)

            details = {"arguments": given, "command": name}
            request = Request("actuate", action.tool, details, facts=lambda: [{"args": given}])
            site_verdict = argument_denial or strictest(_SAFE, self._objections(action, given, conditions))
            verdict = self._task.gate.attempt(request, lambda: site_verdict, charge)
            if (
                isinstance(site_verdict, Allow)
                and isinstance(verdict, Denial)
                and verdict.rule in _DENIALS_IGNORED_FOR_SAFETY
            ):
                logging.getLogger("immure").warning("immure: %s goes unrecorded: %s", action.tool, verdict.reason)
                charge(True)
            elif not isinstance(verdict, Allow):
                return False, False
            return self._send(action, given, name, is_wanted).status == "confirmed", given == goal

    def _keep_owner(self, action: PlannedAction, outcome: Outcome, owner: str | None) -> None:
        """Give a running action back to its earlier session if the new command failed."""
        if outcome.status == "failed" and owner:
            with self.ledger.lock, contextlib.suppress(ImmureError, OSError):
                self.ledger.running[action.tool] = owner
                self.ledger.save()

    @contextlib.contextmanager
    def _locked_conditions(self, action: PlannedAction) -> Iterator[bounds.Conditions | None]:
        """Lock the action's device and its sensors' devices, and give fresh readings, or None on a timeout."""
        sensors = {each: each.reading.parts(action.thing) for each in action.bounds.sensors()}
        deadline = time.monotonic() + LOCK_TIMEOUT
        settles = self.ledger.settles
        with contextlib.ExitStack() as held:
            for thing in sorted({action.thing, *(name[0] for name in sensors.values())}):
                if not self._device_locks[thing].acquire(timeout=max(deadline - time.monotonic(), 0)):
                    yield None
                    return
                held.callback(self._device_locks[thing].release)
            samples = {}
            # The reading that must be freshest comes last.
            for sensor in sorted(sensors, key=lambda each: -each.fresh):
                since = bounds.oldest(sensor, action.thing, settles, time.monotonic())
                samples[sensors[sensor]] = self._transports.read(sensors[sensor], since)
            yield bounds.Conditions(self._plan, samples, settles, time.monotonic())

    def _objections(
        self, action: PlannedAction, given: dict[str, Any], conditions: bounds.Conditions | None
    ) -> Iterator[Denial]:
        if conditions is None:
            yield Denial(action.tool, "busy", "its turn did not come")
        else:
            yield from bounds.by_readings(action, given, conditions._replace(now=time.monotonic()))

    def _commit(self, action: PlannedAction, session: str | None) -> None:
        """Save the ledger before the command is sent. If that fails, the gate denies the command."""
        self._earlier_settles[action.thing] = self.ledger.settles.get(action.thing, 0)
        self._expiry[action.thing] = time.monotonic() + action.bounds.expires
        self.ledger.settles[action.thing] = max(
            self._expiry[action.thing] + _EXPIRY_MARGIN, self._earlier_settles[action.thing]
        )
        if session and self._plan.safe[action.thing]:
            self.ledger.running[action.tool] = session
        self.ledger.save()

    def _send(self, action: PlannedAction, given: dict[str, Any], name: str, is_wanted: Callable[[], bool]) -> Outcome:
        """Send the command, unless it expired or was cancelled while the ledger was being saved."""
        settles = self.ledger.settles
        lifetime = self._expiry[action.thing] - time.monotonic()
        if lifetime > 0 and is_wanted():
            command = Command(name, action.payload(given), lifetime)
            outcome, answered_at = self._transports.send(action.thing, action.endpoint, command)
        else:
            outcome = Outcome("failed", name, detail="it was stopped or expired before it was sent")
            answered_at = time.monotonic()
        if outcome.status != "unknown":  # An earlier unanswered command may still arrive.
            with self.ledger.lock:
                settles[action.thing] = max(answered_at, self._earlier_settles[action.thing])
        self._task.note("device.end", action.tool, command=name, outcome=outcome.status, reason=outcome.detail)
        return outcome
