"""Let code inside the wall call its task's tools. Each call passes the same gate, and runs outside."""

import asyncio
import contextlib
import functools
import inspect
import itertools
import json
import math
import os
import select
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

import msgspec

from immure import guest, steps
from immure.api.lifetime import Lifetime
from immure.errors import Denied
from immure.guest.cells import TOOLS_FOLDER
from immure.guest.immure_tools import ADDRESS
from immure.text import clipped
from immure.tools.guard import guard
from immure.tools.plain import MOST_VALUES, Flattener, concealed
from immure.walls.container import Cell

#: Bytes in one call, and calls at once. Further ones wait.
LONGEST, MOST_AT_ONCE = 1 << 20, 16
#: Every call is recorded, so calls are slowed to this many bytes a second once they have sent `BURST`.
RATE, BURST = 100 << 10, 64 << 20

_LEAST_COST, _PATIENCE = 1024, 30


class _Call(msgspec.Struct, forbid_unknown_fields=True):
    #: Without one, it asks for the list.
    tool: str | None = None
    args: list[Any] = []
    options: dict[str, Any] = {}


@functools.cache
def client_files() -> dict[str, str]:
    with open(os.path.join(os.path.dirname(guest.__file__), "immure_tools.py")) as file:
        return {f"{TOOLS_FOLDER}/immure_tools.py": file.read()}


class Toolbox:
    def __init__(self, task: Lifetime, cell: Cell) -> None:
        self._task, self._cell = task, cell
        self._bell, self._lock = steps.Bell(), threading.Lock()
        self._open: set[socket.socket] = set()
        self._is_over = False
        self._paid_until = -math.inf  # The monotonic clock starts with the machine, so 0 may be too recent.
        steps.in_background(self._accept(cell.lend_listener(ADDRESS)))

    def _accept(self, listener: socket.socket) -> steps.Steps[None]:
        listener.setblocking(False)
        with listener, self._bell.listening() as rung:
            while not self._is_over:
                has_room = len(self._open) < MOST_AT_ONCE
                ready = yield steps.Wait((rung, *[listener.fileno()] * has_room))
                self._bell.hush(rung)
                try:
                    if listener.fileno() in ready:
                        self._begin(listener.accept()[0])
                except (OSError, RuntimeError):  # Out of descriptors or threads.
                    yield steps.Wait(until=time.monotonic() + 0.1)

    def _begin(self, line: socket.socket) -> None:
        with self._lock:
            threading.Thread(target=self._serve, args=(line,), name="immure-tool", daemon=True).start()
            self._open.add(line)

    def _serve(self, line: socket.socket) -> None:
        try:
            with contextlib.suppress(OSError), line.makefile("rb") as requests:
                line.settimeout(_PATIENCE)
                request = requests.readline(LONGEST)
                self._pay(len(request))
                if self._cell.cause or _has_hung_up(line):  # Nobody wants it any more.
                    return
                line.sendall(json.dumps(self._answer(request, line)).encode() + b"\n", socket.MSG_NOSIGNAL)
        finally:
            with self._lock:
                self._open.discard(line)
                line.close()
            self._bell.ring()

    def _pay(self, size: int) -> None:
        with self._lock:
            self._paid_until = max(self._paid_until, time.monotonic() - BURST / RATE) + max(size, _LEAST_COST) / RATE
            due = self._paid_until
        while not self._is_over and time.monotonic() < due:
            time.sleep(0.01)

    def _answer(self, request: bytes, line: socket.socket) -> dict[str, object]:
        try:
            if not request.endswith(b"\n"):
                raise ValueError
            call = msgspec.convert(json.loads(request), _Call)
        except (ValueError, RecursionError):
            return {"error": f"a call is one line of JSON, of less than {LONGEST >> 20} MiB"}
        conceal = self._task.vault.conceal if self._task.vault else str
        try:
            result = self._listing() if call.tool is None else self._call(call.tool, call, line)
            return {"value": concealed(Flattener().plain(result), conceal)}
        except Denied as denied:
            return {"error": conceal(denied.message), "rule": denied.rule}
        except BaseException as error:  # Even SystemExit: this thread is the call's alone.
            # Concealed first, because a secret that is cut in two would not be found.
            return {"error": clipped(conceal(f"{type(error).__name__}: {error}"), 10_000)}

    def _listing(self) -> dict[str, str]:
        found = {
            name: self._task.offered(name) for name in self._task.policy.tools.keys() - self._task.scope.dropped.tools
        }
        return {name: _about(each.function, each.ambient) for name, each in sorted(found.items()) if each}

    def _call(self, name: str, call: _Call, line: socket.socket) -> object:
        is_granted = name in self._task.policy.tools
        offered = self._task.offered(name) if is_granted else None
        if is_granted and not offered:
            raise LookupError(f"{name} is granted, but was never given to `task.tool`")
        # What is not granted is denied and recorded like any other call.
        owner = self._task.tool_owner(gone=lambda: self._cell.cause or _has_hung_up(line))
        function, ambient = (offered.for_caller(owner.gone or bool), offered.ambient) if offered else (_nothing, ())
        tool = guard(function, owner, clipped(name, 200) or "?", ambient)
        result = tool(*call.args, **call.options)
        if inspect.isasyncgen(result):
            result = _gathered(result)
        if inspect.iscoroutine(result):
            loop = self._task.asking.loop
            is_usable = loop and loop.is_running()
            return (
                asyncio.run_coroutine_threadsafe(result, loop).result() if loop and is_usable else asyncio.run(result)
            )
        if inspect.isgenerator(result):
            with contextlib.closing(result):
                return list(itertools.islice(result, MOST_VALUES))  # With the list itself, one too many to send.
        return result

    def close(self) -> None:
        self._is_over = True
        self._bell.ring()
        with self._lock:
            for line in self._open:
                with contextlib.suppress(OSError):
                    line.shutdown(socket.SHUT_RDWR)


def _has_hung_up(line: socket.socket) -> bool:
    """A caller that has only finished writing has not."""
    poll = select.poll()
    poll.register(line, select.POLLHUP)
    return bool(poll.poll(0))


def _nothing(*args: object, **options: object) -> None:
    raise LookupError("there is no such tool")


async def _gathered(results: Any) -> list[object]:
    found = []
    async with contextlib.aclosing(results):
        async for each in results:
            found.append(each)
            if len(found) == MOST_VALUES:
                break
    return found


def _about(function: Callable[..., Any], ambient: tuple[str, ...]) -> str:
    """Without its defaults, which are the host's."""
    names = [name for name in inspect.signature(function).parameters if name not in ambient]
    summary = (inspect.getdoc(function) or "").partition("\n")[0]
    return f"({', '.join(names)}){': ' * bool(summary)}{summary}"
