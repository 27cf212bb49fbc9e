"""The gateway, from its start to its end."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from immure.api.lifetime import Lifetime
from immure.devices import ledger
from immure.devices.actuator import Actuator
from immure.devices.keeper import Keeper
from immure.devices.plan import Plan
from immure.devices.sessions import Sessions
from immure.devices.wires import Wires
from immure.tools import sites
from immure.web.small import Caller, Route


class Gateway(NamedTuple):
    task: str
    routes: Mapping[str, Route]
    is_running: Callable[[], bool]


@contextlib.contextmanager
def running(plan: Plan) -> Iterator[Gateway]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(ledger.sole_use(plan.site.name))
        task = stack.enter_context(contextlib.closing(Lifetime(plan.policy())))
        sessions = Sessions(plan, task)
        actuator = Actuator(plan, task, stack.enter_context(contextlib.closing(Wires(plan))))
        keeper = stack.enter_context(contextlib.closing(Keeper(plan, task, actuator, sessions)))

        def token(caller: Caller, wish: sites.Wish) -> sites.Token:
            return sessions.grant(sessions.client(caller.bearer, caller.address), wish)

        def call(caller: Caller, order: sites.Order) -> sites.Outcome:
            return actuator.call(sessions.holding(caller.bearer), order.tool, order.arguments, caller.is_gone)

        def end(caller: Caller, wish: sites.Wish) -> sites.Nothing:
            sessions.end(name := f"{sessions.client(caller.bearer, caller.address)}/{wish.task}", "its task ended")
            keeper.forget(name)
            return sites.Nothing()

        def stop(caller: Caller, alarm: sites.Alarm) -> sites.Nothing:
            actuator.latch.set(f"the client {sessions.client(caller.bearer, caller.address)}", alarm.reason)
            return sites.Nothing()

        routes = {
            sites.TOKEN: Route(sites.Wish, token),
            sites.CALL: Route(sites.Order, call),
            sites.END: Route(sites.Wish, end),
            sites.STOP: Route(sites.Alarm, stop),
        }
        yield Gateway(task.record.task, routes, lambda: task.is_running and keeper.is_working)
