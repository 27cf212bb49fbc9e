"""`task.devices`, for either API."""

import asyncio
import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

from immure.api.lifetime import Lifetime
from immure.errors import Denied
from immure.policy.devices import READING, tool_name
from immure.tools.guard import guard
from immure.tools.sites import Outcome


class Thing:
    """Each of its actions is also a method. A refusal, by the task's policy or by the site, raises `Denied`."""

    def __init__(self, task: Lifetime, keeps: object, name: str) -> None:
        self._task, self._keeps, self._name = task, keeps, name

    def read(self, name: str, /) -> Any:
        """An `Outcome`, whose `value` is the reading."""
        return self.do(READING + name)

    def do(self, action: str, /, *value: object, **arguments: object) -> Any:
        """An `Outcome`. An input that is not an object is the one argument `value`."""
        if len(value) > 1 or (value and "value" in arguments):
            raise TypeError("an action takes one value, or named arguments")
        return self._call(tool_name(self._name, action), {**dict(zip(["value"], value, strict=False)), **arguments})

    def _call(self, name: str, arguments: dict[str, object], gone: Callable[[], object] = bool) -> Any:
        def absent(**_: object) -> Outcome:
            raise Denied("it is not a device's", resource=name, rule="tools.unlisted")

        offered = next((site.offered[name] for site in self._task.root.sites if name in site.offered), None)
        function = offered.for_caller(lambda: gone() or not self._task.is_running) if offered else absent
        return guard(function, self._task.tool_owner(), name, ())(**arguments)

    def __getattr__(self, action: str) -> Callable[..., Any]:
        if action.startswith("_"):
            raise AttributeError(action)
        return lambda *value, **arguments: self.do(action, *value, **arguments)


class AsyncThing(Thing):
    """Cancelling an await withdraws a command that the site has not yet sent."""

    async def _call(self, name: str, arguments: dict[str, object], gone: Callable[[], object] = bool) -> Any:
        self._task.asking.adopt_loop()
        return await in_a_thread(functools.partial(super()._call, name, arguments))


async def in_a_thread(call: Callable[[Callable[[], object]], Outcome]) -> Outcome:
    """`call` is given a function that says whether the await is over."""
    is_over = threading.Event()
    try:
        return await asyncio.to_thread(call, is_over.is_set)
    finally:
        is_over.set()


class Devices:
    """The task's things, by name."""

    def __init__(self, task: Lifetime, keeps: object, kind: type[Thing]) -> None:
        self._task, self._keeps, self._kind = task, keeps, kind  # A task ends when nothing refers to it.

    def __getitem__(self, name: str) -> Thing:
        return self._kind(self._task, self._keeps, name)

    def emergency_stop(self, reason: str = "") -> None:
        """Latch the stop at each site where the task has a grant. Only an operator there can clear it."""
        self._task.require_running()
        granted = self._task.policy.tools.keys() - self._task.scope.dropped.tools
        if not (sites := [site for site in self._task.root.sites if granted & site.offers.keys()]):
            raise Denied("the task has no device", resource="emergency_stop", rule="tools.unlisted")
        self._task.note("device.stop", self._task.record.task, reason=reason[:1000])
        with contextlib.ExitStack() as stack:  # One that fails must not spare the others.
            for site in sites:
                stack.callback(site.emergency_stop, reason)
