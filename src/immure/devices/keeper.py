"""Bring each thing to its safe state: once a task has left it running, and at an emergency stop."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from immure.api.lifetime import Lifetime
from immure.devices.actuator import Actuator
from immure.devices.plan import Action, Plan
from immure.devices.sessions import Sessions
from immure.errors import ImmureError
from immure.policy.servers import JOINT

#: Seconds that a gateway which is shutting down spends on safe states. The rest waits for its next start.
LAST_PATIENCE = 10.0

#: How the name begins that stands in the place of a session, for what an emergency stop has to make safe.
_STOP = "/"
_ROUND, _FIRST_RETRY, _LAST_RETRY, _MOST_STEPS = 0.05, 0.5, 30.0, 1000


class Keeper:
    def __init__(self, plan: Plan, task: Lifetime, actuator: Actuator, sessions: Sessions) -> None:
        self._plan, self._task, self._actuator, self._sessions = plan, task, actuator, sessions
        self._ledger = actuator.ledger
        #: After a restart, the tasks that were known before have until their tokens would have expired.
        self._awaited = dict.fromkeys(self._ledger.running.values(), time.monotonic() + plan.site.token_ttl)
        self._stop: str | None = None
        self._workers: dict[str, threading.Thread] = {}
        self._is_closing, self._is_over = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._keep, name="immure-safe", daemon=True)
        self._thread.start()

    @property
    def is_working(self) -> bool:
        return self._thread.is_alive()

    def forget(self, session: str) -> None:
        """It has said that it is ending."""
        self._awaited.pop(session, None)

    def _keep(self) -> None:
        while not self._is_closing.wait(_ROUND):
            self._round()

    def _round(self) -> None:
        self._sessions.sweep()
        if (stop := self._actuator.latch.why()) != self._stop:
            self._task.note("device.stop" if stop else "device.clear", self._plan.site.name, reason=stop or "")
            with self._ledger.lock, contextlib.suppress(ImmureError, OSError):
                name = _STOP + os.urandom(8).hex()
                self._ledger.running |= {thing: name for thing, safe in self._plan.safe.items() if safe and stop}
                self._ledger.save()
            self._stop = stop
        for thing in {name.partition(JOINT)[0] for name in list(self._ledger.running)}:
            if self._left(thing) and (thing not in self._workers or not self._workers[thing].is_alive()):
                self._workers[thing] = threading.Thread(target=self._make_safe, args=(thing,), daemon=True)
                self._workers[thing].start()

    def _left(self, thing: str) -> dict[str, str]:
        """The ledger's entries for the thing whose sessions have gone."""
        return {
            name: session
            for name, session in list(self._ledger.running.items())
            if name.partition(JOINT)[0] == thing and self._plan.safe.get(thing) and not self._is_there(session)
        }

    def _is_there(self, session: str) -> bool:
        is_awaited = not session.startswith(_STOP) and time.monotonic() < self._awaited.get(session, 0)
        return is_awaited or self._sessions.has(session)

    def _make_safe(self, thing: str) -> None:
        """Until each command is confirmed, or what is left has changed. One that fails does not hold up the next."""
        left, due, pause = self._left(thing), list(self._plan.safe[thing]), _FIRST_RETRY
        settles = self._ledger.settles.get(thing, 0)  # Until then, an unanswered command could still undo the work.

        def is_wanted() -> bool:
            return bool(left) and self._left(thing) == left and not self._is_over.is_set()

        while is_wanted():
            is_settled = time.monotonic() >= settles
            failed = [each for each in due if not self._reach(*each, is_wanted)]
            if is_settled and not (due := failed):
                self._note_safe(thing, left)
                return
            if failed and pause == _FIRST_RETRY * 4:
                logging.getLogger("immure").warning("immure: %s is not yet safe; the record says why", thing)
            until, pause = time.monotonic() + pause if failed else settles, min(2 * pause, _LAST_RETRY)
            while time.monotonic() < until and is_wanted():
                time.sleep(_ROUND)

    def _note_safe(self, thing: str, left: dict[str, str]) -> None:
        with self._ledger.lock, contextlib.suppress(ImmureError, OSError):
            for name, _ in left.items() & self._ledger.running.items():
                del self._ledger.running[name]
            self._task.note("device.safe", thing)
            self._ledger.save()

    def _reach(self, action: Action, goal: dict[str, Any], is_wanted: Callable[[], bool]) -> bool:
        for _ in range(_MOST_STEPS):
            is_confirmed, is_there = self._actuator.make_safe(action, goal, is_wanted)
            if is_there or not is_confirmed:
                return is_confirmed and is_there
        return False

    def close(self) -> None:
        """No task can command anything from here on, so each has left what it was running."""
        self._is_closing.set()
        self._thread.join()
        self._awaited.clear()
        self._sessions.end_all("the gateway's shutdown")
        self._round()
        deadline = time.monotonic() + LAST_PATIENCE
        for worker in self._workers.values():
            worker.join(max(deadline - time.monotonic(), 0))
        self._is_over.set()
