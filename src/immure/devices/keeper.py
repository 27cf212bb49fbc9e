"""Bring each thing to its safe state: once its last task has gone, and at an emergency stop."""

import contextlib
import threading
import time

from immure.api.lifetime import Lifetime
from immure.devices.actuator import Actuator
from immure.devices.plan import Plan
from immure.devices.sessions import Sessions
from immure.errors import ImmureError

#: In the place of a session, for a thing that an emergency stop has to make safe.
NOBODY = ""
#: Seconds that a gateway which is shutting down spends on safe states. The rest waits for its next start.
LAST_PATIENCE = 10.0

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
                self._ledger.running |= {thing: NOBODY for thing, safe in self._plan.safe.items() if safe and stop}
                self._ledger.save()
            self._stop = stop
        for thing in filter(self._is_left, self._plan.safe):
            if thing not in self._workers or not self._workers[thing].is_alive():
                self._workers[thing] = threading.Thread(target=self._make_safe, args=(thing,), daemon=True)
                self._workers[thing].start()

    def _is_left(self, thing: str) -> bool:
        if (session := self._ledger.running.get(thing)) is None or not self._plan.safe[thing]:
            return False
        return session == NOBODY or not (
            self._sessions.has(session) or time.monotonic() < self._awaited.get(session, 0)
        )

    def _make_safe(self, thing: str) -> None:
        """Until each command is confirmed, or a task takes the thing over."""
        pause = _FIRST_RETRY
        while self._is_left(thing) and not self._is_over.is_set():
            left_by = self._ledger.running.get(thing)
            if all(self._reach(thing, number) for number in range(len(self._plan.safe[thing]))):
                with self._ledger.lock, contextlib.suppress(ImmureError, OSError):
                    if self._ledger.running.get(thing) == left_by and self._is_left(thing):
                        del self._ledger.running[thing]
                        self._task.note("device.safe", thing)
                        self._ledger.save()
            else:
                self._is_over.wait(pause)
                pause = min(2 * pause, _LAST_RETRY)

    def _reach(self, thing: str, number: int) -> bool:
        for _ in range(_MOST_STEPS):
            is_confirmed, is_there = self._actuator.make_safe(
                *self._plan.safe[thing][number], lambda: self._is_left(thing)
            )
            if is_there or not is_confirmed or self._is_over.is_set():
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
