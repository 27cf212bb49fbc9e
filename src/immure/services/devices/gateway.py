"""Assemble a site's device gateway and its routes."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from immure.runtime.features.registry import start_task
from immure.services.devices import ledger
from immure.services.devices.actuator import Actuator
from immure.services.devices.plan import SitePlan
from immure.services.devices.safe_states import SafeStates
from immure.services.devices.sessions import Sessions
from immure.services.devices.transports import Transports
from immure.services.json_api import Caller, Route
from immure.tools import device_protocol
from immure.tools.device_protocol import CallRequest, Empty, Outcome, StopRequest, Token, TokenRequest


class DeviceGateway(NamedTuple):
    task: str
    routes: Mapping[str, Route]
    is_running: Callable[[], bool]


@contextlib.contextmanager
def running(plan: SitePlan) -> Iterator[DeviceGateway]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(ledger.exclusive_use(plan.site.name))
        task = stack.enter_context(contextlib.closing(start_task(plan.policy())))
        sessions = Sessions(plan, task)
        actuator = Actuator(plan, task, stack.enter_context(contextlib.closing(Transports(plan))))
        safe_states = stack.enter_context(contextlib.closing(SafeStates(plan, task, actuator, sessions)))

        def token(caller: Caller, request: TokenRequest) -> Token:
            return sessions.grant(sessions.client(caller.bearer, caller.address), request)

        def call(caller: Caller, request: CallRequest) -> Outcome:
            return actuator.call(sessions.by_token(caller.bearer), request.tool, request.arguments, caller.has_hung_up)

        def end(caller: Caller, request: TokenRequest) -> Empty:
            name = f"{sessions.client(caller.bearer, caller.address)}/{request.task}"
            sessions.end(name, "its task ended")
            safe_states.forget(name)
            return Empty()

        def stop(caller: Caller, request: StopRequest) -> Empty:
            actuator.latch.set(f"the client {sessions.client(caller.bearer, caller.address)}", request.reason)
            return Empty()

        routes = {
            device_protocol.TOKEN: Route(TokenRequest, token),
            device_protocol.CALL: Route(CallRequest, call),
            device_protocol.END: Route(TokenRequest, end),
            device_protocol.STOP: Route(StopRequest, stop),
        }
        yield DeviceGateway(task.record.task, routes, lambda: task.is_running and safe_states.is_working)
