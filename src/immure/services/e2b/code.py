"""E2B's code interpreter: cells, and the contexts in which they run."""

import asyncio
import codecs
import contextlib
import time
from collections.abc import AsyncGenerator, Iterator
from typing import Literal

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from immure.errors import HostUnsupported
from immure.runtime import languages
from immure.runtime.code import CodeError, CodeResult, Rich
from immure.runtime.pipes import Source
from immure.services import web
from immure.services.e2b import entry
from immure.services.e2b.processes import Variables, launch_of
from immure.services.hosting.hosted import HostedSandbox
from immure.services.web import Refusal

_MEDIA_FIELDS = {
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/javascript": "javascript",
}
_JSON_FIELDS = {
    "application/json": "json",
    "application/x-columns+json": "data",
    "application/x-chart+json": "chart",
    "application/x-extra+json": "extra",
}


class _Cell(msgspec.Struct):
    code: str
    context_id: str | None = None
    language: str | None = None
    env_vars: Variables | None = None


class _NewContext(msgspec.Struct):
    language: str | None = None
    cwd: str | None = None


class _Output:
    """What a cell has printed or displayed and the client has yet to get. The policy's output limit bounds it."""

    def __init__(self) -> None:
        self.has_output = asyncio.Event()
        self._pending: list[tuple[Source | Literal["result"], bytearray]] = []
        self._decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")}

    def append(self, source: Source, data: bytes) -> None:
        # Past 1,000 entries, output joins its stream's last one. That bounds the list, but loses the interleaving.
        recent = self._pending[-1 if len(self._pending) < 1000 else -2 :]
        if same := [kept for name, kept in recent if name == source]:
            same[0].extend(data)
        else:
            self._pending.append((source, bytearray(data)))
        self.has_output.set()

    def show(self, rich: Rich) -> None:
        self._pending.append(("result", bytearray(_result(rich, is_main=False))))
        self.has_output.set()

    def take(self) -> bytes:
        self.has_output.clear()
        pending, self._pending = self._pending, []
        return b"".join(data if kind == "result" else self._decoded(kind, data) for kind, data in pending)

    def _decoded(self, source: Source, data: bytearray) -> bytes:
        text = self._decoders[source].decode(data)
        return _printed(source, text) if text else b""


def _line(kind: str, **fields: object) -> bytes:
    return web.encoded({"type": kind, **fields}) + b"\n"


def _printed(source: str, text: str) -> bytes:
    return _line(source, text=text, timestamp=time.time_ns())


@contextlib.contextmanager
def _checking_language() -> Iterator[None]:
    """Blame the request for a language that is misnamed, or that the sandbox does not have."""
    try:
        yield
    except ValueError as error:
        raise Refusal(400, str(error)) from None
    except HostUnsupported as error:
        raise Refusal(400, web.as_refusal(error).message) from None


async def execute(request: Request) -> Response:
    hosted = await entry.addressed(request)
    cell = await web.body(request, _Cell)
    if cell.context_id and cell.language:
        raise Refusal(400, "a cell names a context or a language, but not both")
    launch_of(["true"], cell.env_vars or {}, ".")  # Raises for a bad variable, before the response has begun.
    if cell.context_id:
        context = hosted.contexts.find(cell.context_id)
    else:
        with _checking_language():
            context = await hosted.contexts.default(languages.normalized(cell.language))
    return web.Stream(_execution(request, hosted, context.described.id, cell), "application/x-ndjson")


async def _execution(request: Request, hosted: HostedSandbox, name: str, asked: _Cell) -> AsyncGenerator[bytes, None]:
    output = _Output()
    try:
        if hosted.is_paused:
            await web.hang_up(request)
        context = hosted.contexts.find(name)
        async with context.cell(asked.code, asked.env_vars or {}, output.append, output.show) as cell:
            for end in (cell.task, cell.detached):
                end.add_done_callback(lambda _: output.has_output.set())
            yield _line("number_of_executions", execution_count=cell.number)
            while not cell.task.done() and not cell.detached.done():
                await output.has_output.wait()
                yield output.take()
            yield output.take()
            if cell.detached.done() or not hosted.is_alive:
                await web.hang_up(request)
            if cell.task.cancelled():
                raise Refusal(409, "the context was restarted or removed")
            yield b"".join(_outcome(cell.task.result()))
    except web.EXPECTED as error:
        yield _error(CodeError.of(type(error).__name__, web.as_refusal(error).message))
    except ValueError as error:  # The language cannot take this cell, or one of its variables.
        yield _error(CodeError.of("ValueError", str(error)))
    yield _line("end_of_execution")


def _outcome(result: CodeResult) -> Iterator[bytes]:
    main = next((each for each in reversed(result.results) if each.text == result.value), None)
    yield from (_result(each, is_main=each is main) for each in result.results)
    if result.value is not None and main is None:
        yield _result(Rich({"text/plain": result.value}), is_main=True)
    remarks = [f"denied {denial.resource}: {denial.reason}" for denial in result.denials if result.error]
    if result.truncated:
        remarks.append("the output was cut at its limit")
    if result.state_lost:
        remarks.append("the variables of earlier cells are gone")
    yield from (_printed("stderr", f"immure: {remark}\n") for remark in remarks)
    if result.error:
        yield _error(result.error)


def _error(error: CodeError) -> bytes:
    return _line("error", name=error.name, value=error.message, traceback=error.traceback)


def _result(rich: Rich, *, is_main: bool) -> bytes:
    """Encode a rich result. As in E2B, the text of a string has no quotes."""
    text = rich.text or ""
    is_quoted = len(text) > 1 and text.startswith(("'", '"')) and text.endswith(text[0])
    fields: dict[str, object] = {"text": text[1:-1] if is_quoted else text}
    fields |= {name: rich[kind] for kind, name in _MEDIA_FIELDS.items() if kind in rich}
    line = _line("result", **fields, is_main_result=is_main)
    # JSON is checked and passed on as it is. Decoded, it could be many times as large.
    extra = [f',"{name}":{rich[kind]!s}' for kind, name in _JSON_FIELDS.items() if _is_json(rich.get(kind))]
    return line[:-2] + "".join(extra).encode() + line[-2:]


def _is_json(form: str | bytes | None) -> bool:
    try:
        is_one_line = isinstance(form, str) and form.isascii() and form.isprintable()
        return is_one_line and bool(msgspec.json.decode(form or "", type=msgspec.Raw))
    except (ValueError, RecursionError):
        return False


async def add_context(request: Request) -> Response:
    hosted = await entry.addressed(request)
    new = await web.body(request, _NewContext)
    cwd = hosted.path(new.cwd or "")
    await hosted.perform(hosted.files.stat(f"{cwd}/."))
    with _checking_language():
        context = await hosted.contexts.add(languages.normalized(new.language), cwd)
    return web.answer(context.described)


async def list_contexts(request: Request) -> Response:
    return web.answer((await entry.addressed(request)).contexts.described())


async def remove_context(request: Request) -> Response:
    await (await entry.addressed(request)).contexts.remove(request.path_params["context"])
    return web.answer(None)


async def restart_context(request: Request) -> Response:
    await (await entry.addressed(request)).contexts.find(request.path_params["context"]).restart()
    return web.answer(None)


ROUTES = [
    Route("/execute", execute, methods=["POST"]),
    Route("/contexts", add_context, methods=["POST"]),
    Route("/contexts", list_contexts, methods=["GET"]),
    Route("/contexts/{context}", remove_context, methods=["DELETE"]),
    Route("/contexts/{context}/restart", restart_context, methods=["POST"]),
]
