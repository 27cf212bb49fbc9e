"""The operator's routes, as a table from which both the server and its OpenAPI description are made."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, NamedTuple

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from immure.api import board, control
from immure.errors import ImmureError
from immure.gate.questions import Question
from immure.record import tasks, verify
from immure.record.writer import is_task_id
from immure.server import logins, service, web
from immure.server.keys import Key, Role
from immure.server.operator import guard, views
from immure.server.web import Refusal

PREFIX = "/operator"
LONGEST_BODY = 4096

_ANSWERING: tuple[Role, ...] = ("operator",)
_LOOKING: tuple[Role, ...] = ("operator", "viewer")


class Call(NamedTuple):
    request: Request
    key: Key
    #: The query or the body.
    given: Any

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
    handle: Callable[[Call], Awaitable[object]]
    #: None if the answer has no body.
    gives: object
    takes: type[msgspec.Struct] | None = None
    roles: tuple[Role, ...] = _LOOKING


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


async def _log_in(call: Call) -> Login:
    shared = service.of(call.request)
    shared.accounts.of(guard.bearer(call.request), *_LOOKING)  # A login cannot be used to renew itself.
    return Login(shared.logins.begin(call.key.digest), call.key.id, call.key.role, logins.LIFETIME)


async def _log_out(call: Call) -> None:
    service.of(call.request).logins.end(guard.bearer(call.request))


def _apart(work: Callable[[Call], object]) -> Callable[[Call], Awaitable[object]]:
    """In a thread. What keeps it from an answer is the state of the task, and no fault of the server's."""

    async def handle(call: Call) -> object:
        try:
            async with service.of(call.request).accounts.by_digest(call.key.digest, call.key.role).transfers:
                return await asyncio.to_thread(work, call)
        except (ImmureError, OSError) as error:
            raise Refusal(409, web.as_refusal(error).message) from None

    return handle


def _stop(call: Call) -> None:
    if not tasks.is_running(call.task):
        raise Refusal(409, "the task has ended already")
    control.stop(call.task, quarantine=call.given.quarantine, by=call.by)


def _answer(call: Call) -> None:
    posted = next((each for each in board.waiting([]) if each.id == call.request.path_params["question"]), None)
    if posted is None or not board.answer(posted, yes=call.given.approve, for_task=call.given.for_task, by=call.by):
        raise Refusal(404, "that question is not waiting")


OPERATIONS = (
    Operation("POST", "/login", "Exchange a key for a token that expires.", _log_in, Login),
    Operation("POST", "/logout", "End the token that this request bears.", _log_out, None),
    Operation(
        "GET", "/tasks", "List tasks.", _apart(lambda call: views.listing(call.given)), views.Tasks, views.TaskQuery
    ),
    Operation("GET", "/tasks/{task}", "Describe a task.", _apart(lambda call: views.described(call.task)), views.Task),
    Operation(
        "GET",
        "/tasks/{task}/entries",
        "Read its record.",
        _apart(lambda call: views.entries(call.task, call.given)),
        views.Entries,
        views.EntryQuery,
    ),
    Operation(
        "GET",
        "/tasks/{task}/verification",
        "Check its record's signatures.",
        _apart(lambda call: views.verification(call.task)),
        verify.Finding,
    ),
    Operation(
        "GET",
        "/tasks/{task}/radius",
        "The worst that it could do.",
        _apart(lambda call: views.radius(call.task)),
        views.Radius,
    ),
    Operation(
        "GET",
        "/tasks/{task}/changes",
        "The changes that it holds for review.",
        _apart(lambda call: views.holdings(call.task)),
        list[views.Holding],
    ),
    Operation("POST", "/tasks/{task}/stop", "End it and its children now.", _apart(_stop), None, Stop, _ANSWERING),
    Operation(
        "GET",
        "/questions",
        "List the questions that are waiting, the most urgent first.",
        _apart(lambda call: [each.question for each in board.waiting([])]),
        list[Question],
    ),
    Operation("POST", "/questions/{question}", "Answer one.", _apart(_answer), None, Verdict, _ANSWERING),
)


def _route(operation: Operation) -> Route:
    async def endpoint(request: Request) -> Response:
        guard.require_our_page(request)
        key, given = guard.key_of(request, *operation.roles), None
        if operation.takes and operation.method == "GET":
            given = web.query(request, operation.takes)
        elif operation.takes:
            given = await web.body(request, operation.takes, LONGEST_BODY)
        outcome = await operation.handle(Call(request, key, given))
        return Response(status_code=204) if operation.gives is None else web.answer(outcome)

    return Route(PREFIX + operation.path, endpoint, methods=[operation.method])


ROUTES = list(map(_route, OPERATIONS))
