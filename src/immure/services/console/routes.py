"""The operator's routes, as a table from which both the server and its OpenAPI description are made."""

import asyncio
import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from immure.errors import ImmureError
from immure.record import tasks, verify
from immure.record.writer import is_task_id
from immure.runtime.approvals import pending
from immure.runtime.supervisor import Supervisor
from immure.runtime.task import StopOrder
from immure.services import web
from immure.services.console import guard, views
from immure.services.hosting import logins, service
from immure.services.hosting.keys import Key, Role, digest_of
from immure.services.web import Refusal

PREFIX = "/operator"
MAX_BODY_BYTES = 4096

_OPERATORS: tuple[Role, ...] = ("operator",)
_VIEWERS: tuple[Role, ...] = ("operator", "viewer")


class ApiRequest(NamedTuple):
    request: Request
    key: Key
    #: The decoded query or body.
    arguments: Any

    @property
    def task(self) -> str:
        name: str = self.request.path_params["task"]
        if not (is_task_id(name) and os.path.exists(tasks.log_path(name))):
            raise Refusal(404, "there is no such task")
        return name

    @property
    def by(self) -> str:
        return f"the key `{self.key.id}`"


class Operation(NamedTuple):
    method: str
    path: str
    summary: str
    handle: Callable[[ApiRequest], Any]
    #: The type of the response's body, or None if it has none.
    response_type: object
    request_type: type[msgspec.Struct] | None = None
    roles: tuple[Role, ...] = _VIEWERS


class Login(msgspec.Struct):
    token: str
    name: str
    role: Role
    seconds: int


class Stop(msgspec.Struct, forbid_unknown_fields=True):
    quarantine: bool = False


class Verdict(msgspec.Struct, forbid_unknown_fields=True):
    approve: bool
    for_task: Annotated[bool, msgspec.Meta(description="A yes also covers identical requests of that task.")] = False


async def _log_in(call: ApiRequest) -> Login:
    shared = service.of(call.request)
    # This accepts only an API key, so that a login cannot be used to renew itself.
    shared.accounts.authenticate(digest_of(guard.bearer(call.request)), *_VIEWERS)
    return Login(shared.logins.begin(call.key.digest), call.key.id, call.key.role, logins.LIFETIME)


async def _log_out(call: ApiRequest) -> None:
    service.of(call.request).logins.end(guard.bearer(call.request))


async def _in_thread(handle: Callable[[ApiRequest], object], call: ApiRequest) -> object:
    """Run a blocking handler. Its errors come from the state of the task, and are no fault of the server's."""
    try:
        async with service.of(call.request).accounts.authenticate(call.key.digest, call.key.role).transfers:
            return await asyncio.to_thread(handle, call)
    except (ImmureError, OSError) as error:
        raise Refusal(409, web.as_refusal(error).message) from None


async def _describe(call: ApiRequest) -> object:
    hosted = service.of(call.request).fleet.continuing(call.task)
    return await _in_thread(lambda call: views.described(call.task, hosted.id if hosted else None), call)


async def _stop(call: ApiRequest) -> None:
    fleet, quarantine = service.of(call.request).fleet, call.arguments.quarantine
    if tasks.is_running(call.task):
        await _in_thread(lambda call: Supervisor(call.task, client=call.by).stop(quarantine=quarantine), call)
    elif hosted := fleet.continuing(call.task):
        await fleet.stop(hosted, StopOrder("quarantined" if quarantine else "stopped", call.by))
    else:
        raise Refusal(409, "the task has ended already")


def _answer(call: ApiRequest) -> None:
    posted = next((each for each in pending.waiting([]) if each.id == call.request.path_params["question"]), None)
    if posted is None or not pending.answer(
        posted, yes=call.arguments.approve, for_task=call.arguments.for_task, by=call.by
    ):
        raise Refusal(404, "that question is not waiting")


def _task_view(path: str, summary: str, view: Callable[[str], object], response_type: object) -> Operation:
    return Operation("GET", "/tasks/{task}" + path, summary, lambda call: view(call.task), response_type)


OPERATIONS = (
    Operation("POST", "/login", "Exchange a key for a token that expires.", _log_in, Login),
    Operation("POST", "/logout", "End the token that this request bears.", _log_out, None),
    Operation("GET", "/tasks", "List tasks.", lambda call: views.listing(call.arguments), views.Tasks, views.TaskQuery),
    Operation("GET", "/tasks/{task}", "Describe a task.", _describe, views.Task),
    Operation(
        "GET",
        "/tasks/{task}/entries",
        "Read its record.",
        lambda call: views.entries(call.task, call.arguments),
        views.Entries,
        views.EntryQuery,
    ),
    _task_view("/verification", "Check its record's signatures.", views.verification, verify.Finding),
    _task_view("/radius", "Show the worst that its policy allows.", views.radius, views.Radius),
    _task_view("/changes", "The changes that it holds for review.", views.holdings, list[views.Holding]),
    Operation("POST", "/tasks/{task}/stop", "End it and its children now.", _stop, None, Stop, _OPERATORS),
    Operation(
        "GET",
        "/questions",
        "List the questions that are waiting, the most urgent first.",
        lambda call: views.waiting(),
        list[views.Question],
    ),
    Operation("POST", "/questions/{question}", "Approve or deny a question.", _answer, None, Verdict, _OPERATORS),
)


def _route(operation: Operation) -> Route:
    async def endpoint(request: Request) -> Response:
        guard.require_our_page(request)
        key = guard.key_of(request, *operation.roles)
        arguments = None
        if operation.request_type and operation.method == "GET":
            arguments = web.query(request, operation.request_type)
        elif operation.request_type:
            arguments = await web.body(request, operation.request_type, MAX_BODY_BYTES)
        handle = operation.handle
        call = ApiRequest(request, key, arguments)
        outcome = await (handle(call) if inspect.iscoroutinefunction(handle) else _in_thread(handle, call))
        return Response(status_code=204) if operation.response_type is None else web.answer(outcome)

    return Route(PREFIX + operation.path, endpoint, methods=[operation.method])


ROUTES = list(map(_route, OPERATIONS))
