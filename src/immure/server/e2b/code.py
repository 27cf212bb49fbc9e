"""The code interpreter."""

import asyncio
import codecs
import time
from collections.abc import AsyncGenerator, Iterator

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from immure.api.cells import CodeError, CodeResult, Rich
from immure.api.pipes import Source
from immure.server import contexts, web
from immure.server.contexts import Context
from immure.server.e2b import entry
from immure.server.e2b.processes import Variables, launch_of
from immure.server.hosted import Hosted
from immure.server.web import Refusal

_FORMS = {
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
}
_JSON_FORMS = {"application/json": "json", "application/x-columns+json": "data"}


class _Cell(msgspec.Struct):
    code: str
    context_id: str | None = None
    language: str | None = None
    env_vars: Variables | None = None


class _New(msgspec.Struct):
    language: str | None = None
    cwd: str | None = None


class _Output:
    """What a cell has printed, and the client has yet to get. The output limit bounds it."""

    def __init__(self) -> None:
        self.news = asyncio.Event()
        self._pending: list[tuple[Source, bytearray]] = []
        self._decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")}

    def hear(self, source: Source, data: bytes) -> None:
        # A slow client gets the two streams out of step, and the list stays short.
        recent = self._pending[-1 if len(self._pending) < 1000 else -2 :]
        if same := [kept for name, kept in recent if name == source]:
            same[0].extend(data)
        else:
            self._pending.append((source, bytearray(data)))
        self.news.set()

    def take(self) -> bytes:
        self.news.clear()
        pending, self._pending = self._pending, []
        texts = ((source, self._decoders[source].decode(data)) for source, data in pending)
        return b"".join(_printed(source, text) for source, text in texts if text)


def _line(kind: str, **fields: object) -> bytes:
    return web.encoded({"type": kind, **fields}) + b"\n"


def _printed(source: str, text: str) -> bytes:
    return _line(source, text=text, timestamp=time.time_ns())


def _require_python(language: str | None) -> None:
    if (language or "python").strip().lower() != "python":
        raise web.unsupported("languages other than Python in the interpreter: run them as commands")


async def execute(request: Request) -> Response:
    hosted, cell = await entry.addressed(request), await web.body(request, _Cell)
    _require_python(cell.language)
    launch_of(["true"], cell.env_vars or {}, ".")
    hosted.contexts.find(name := cell.context_id or contexts.USUAL)
    return web.Stream(_execution(hosted, name, cell), "application/x-ndjson")


async def _execution(hosted: Hosted, name: str, cell: _Cell) -> AsyncGenerator[bytes, None]:
    output = _Output()
    try:
        async with (context := hosted.contexts.find(name)).cell(cell.code, cell.env_vars or {}, output.hear) as task:
            task.add_done_callback(lambda _: output.news.set())
            yield _line("number_of_executions", execution_count=context.count)
            while not task.done():
                await output.news.wait()
                yield output.take()
            if task.cancelled():
                raise Refusal(409, "the context was restarted or removed")
            yield output.take() + b"".join(_outcome(task.result()))
    except web.EXPECTED as error:
        yield _error(CodeError.of(type(error).__name__, web.as_refusal(error).message))
    yield _line("end_of_execution")


def _outcome(result: CodeResult) -> Iterator[bytes]:
    main = next((each for each in reversed(result.results) if each.text == result.value), None)
    yield from (_result(each, is_main=each is main) for each in result.results)
    if result.value is not None and main is None:
        yield _result(Rich({"text/plain": result.value}), is_main=True)
    remarks = [f"denied {denial.resource}: {denial.reason}" for denial in result.denials if result.error]
    remarks += ["the output was cut at its limit"] * result.truncated
    remarks += ["the variables of earlier cells are gone"] * result.state_lost
    yield from (_printed("stderr", f"immure: {remark}\n") for remark in remarks)
    if result.error:
        yield _error(result.error)


def _error(error: CodeError) -> bytes:
    return _line("error", name=error.name, value=error.message, traceback=error.traceback)


def _result(rich: Rich, *, is_main: bool) -> bytes:
    """As in E2B, a string has no quotes."""
    text = rich.text or ""
    fields: dict[str, object] = {"text": text[1:-1] if len(text) > 1 and text[0] == text[-1] in "'\"" else text}
    fields |= {name: rich[kind] for kind, name in _FORMS.items() if kind in rich}
    line = _line("result", **fields, is_main_result=is_main)
    # Checked, and passed on as it is: decoded, it could be many times as large.
    extra = [f',"{name}":{rich[kind]!s}' for kind, name in _JSON_FORMS.items() if _is_json(rich.get(kind))]
    return line[:-2] + "".join(extra).encode() + line[-2:]


def _is_json(form: str | bytes | None) -> bool:
    try:
        is_one_line = isinstance(form, str) and form.isascii() and form.isprintable()
        return is_one_line and bool(msgspec.json.decode(form or "", type=msgspec.Raw))
    except (ValueError, RecursionError):
        return False


def _described(context: Context) -> dict[str, str]:
    return {"id": context.id, "language": "python", "cwd": context.cwd}


async def add_context(request: Request) -> Response:
    hosted, new = await entry.addressed(request), await web.body(request, _New)
    _require_python(new.language)
    await hosted.errand(hosted.files.stat(f"{(cwd := hosted.path(new.cwd or ''))}/."))
    return web.answer(_described(hosted.contexts.add(cwd)))


async def list_contexts(request: Request) -> Response:
    return web.answer([_described(each) for each in (await entry.addressed(request)).contexts.all.values()])


async def restart_context(request: Request) -> Response:
    await (await entry.addressed(request)).contexts.find(request.path_params["context"]).restart()
    return web.answer(None)


async def remove_context(request: Request) -> Response:
    await (await entry.addressed(request)).contexts.remove(request.path_params["context"])
    return web.answer(None)


ROUTES = [
    Route("/execute", execute, methods=["POST"]),
    Route("/contexts", add_context, methods=["POST"]),
    Route("/contexts", list_contexts, methods=["GET"]),
    Route("/contexts/{context}", remove_context, methods=["DELETE"]),
    Route("/contexts/{context}/restart", restart_context, methods=["POST"]),
]
