"""Commands and terminals."""

import contextlib
import math
import signal
from collections.abc import AsyncGenerator, Sequence
from typing import Annotated, Literal

import msgspec

from immure.api.job import Launch
from immure.api.pipes import Size
from immure.api.result import Chunk, Result
from immure.integrations.remarks import with_remarks
from immure.server.commands import Command
from immure.server.e2b import rpc
from immure.server.hosted import Hosted
from immure.server.web import Refusal
from immure.steps import await_on
from immure.text import clipped

_Cells = Annotated[int, msgspec.Meta(ge=0, le=65535)]
Variables = Annotated[dict[str, str], msgspec.Meta(max_length=1000)]


class _Config(msgspec.Struct, omit_defaults=True):
    cmd: str
    args: Annotated[list[str], msgspec.Meta(max_length=10_000)] = []
    envs: Variables = {}
    cwd: str | None = None

    def abridged(self) -> "_Config":
        """What is kept of it, for a listing."""
        if len(msgspec.json.encode(self)) <= 16 << 10:
            return self
        return _Config(clipped(self.cmd, 200), [clipped(each, 1000) for each in self.args[:8]])


class _Size(msgspec.Struct):
    rows: _Cells = 0
    cols: _Cells = 0


class _Terminal(msgspec.Struct):
    size: _Size = msgspec.field(default_factory=_Size)

    def measured(self) -> Size:
        return Size(self.size.rows or 24, self.size.cols or 80)


class _Start(msgspec.Struct):
    process: _Config
    pty: _Terminal | None = None
    tag: Annotated[str, msgspec.Meta(max_length=256)] | None = None
    stdin: bool = True


class _Selector(msgspec.Struct):
    pid: int | None = None
    tag: str | None = None


class _About(msgspec.Struct):
    process: _Selector

    def command(self, hosted: Hosted) -> Command:
        return hosted.commands.find(self.process.pid, self.process.tag)


class _Update(_About):
    pty: _Terminal | None = None


class _Signal(_About):
    signal: Literal["SIGNAL_SIGTERM", "SIGNAL_SIGKILL"]


class _Input(msgspec.Struct):
    stdin: bytes = b""
    pty: bytes = b""


class _Send(_About):
    input: _Input


class _Data(msgspec.Struct):
    input: _Input


class _Streamed(msgspec.Struct):
    start: _About | None = None
    data: _Data | None = None


class _Nothing(msgspec.Struct):
    pass


def launch_of(argv: Sequence[str], env: dict[str, str], cwd: str, seconds: float = math.inf) -> Launch:
    try:
        return Launch.of(argv, env, cwd, seconds)
    except ValueError as error:
        raise Refusal(400, str(error)) from None


async def _start(hosted: Hosted, asked: _Start, seconds: float) -> AsyncGenerator[object, None]:
    config, size = asked.process, asked.pty.measured() if asked.pty else None
    launch = launch_of(
        [config.cmd, *config.args], hosted.terms.env | config.envs, hosted.path(config.cwd or ""), seconds
    )
    launch = msgspec.structs.replace(launch, has_no_input=not (asked.stdin or size))
    command = await hosted.commands.start(launch, size, config.abridged(), asked.tag)
    async with contextlib.aclosing(_events(hosted, command)) as events:
        async for event in events:
            yield event


def _connect(hosted: Hosted, asked: _About, seconds: float) -> AsyncGenerator[object, None]:
    return _events(hosted, asked.command(hosted))


async def _events(hosted: Hosted, command: Command) -> AsyncGenerator[object, None]:
    with command.followed() as feed:
        yield {"event": {"start": {"pid": command.pid}}}
        while not isinstance(news := await rpc.soon(feed), Result):
            if isinstance(news, Exception):
                raise news
            yield {"event": {"keepalive": {}} if news is None else _output(command, news)}
    if news.ended in ("stopped", "time") and hosted.session.cell.cause:
        raise hosted.session.cell.gone()
    if news.ended == "time":
        raise Refusal(504, "the command was killed at its time-out")
    yield {"event": {"end": _ending(news)}}


def _output(command: Command, chunk: Chunk) -> dict[str, object]:
    return {"data": {"pty" if command.has_terminal else chunk.source: bytes(chunk)}}


def _ending(result: Result) -> dict[str, object]:
    """As in E2B, a command that a signal ended has the code -1."""
    has_exited = result.ended == "exited"
    status = f"exit status {result.exit_code}" if has_exited else f"signal: {_signal_name(result.exit_code - 128)}"
    remarked = msgspec.structs.replace(result, ended="signal") if result.ended == "stopped" else result
    error = {"error": with_remarks(status, remarked).rstrip()} if result.exit_code else {}
    return {"exitCode": result.exit_code if has_exited else -1, "exited": has_exited, "status": status, **error}


def _signal_name(number: int) -> str:
    return (signal.strsignal(number) or str(number)).lower()


async def _list(hosted: Hosted, asked: _Nothing) -> object:
    return {
        "processes": [
            {"pid": each.pid, "config": each.told, **({"tag": each.tag} if each.tag else {})}
            for each in hosted.commands.running
        ]
    }


async def _update(hosted: Hosted, asked: _Update) -> None:
    if asked.pty:
        asked.command(hosted).spawned.resize(asked.pty.measured())


async def _signal(hosted: Hosted, asked: _Signal) -> None:
    asked.command(hosted).signal(signal.Signals[asked.signal.removeprefix("SIGNAL_")])


async def _send(hosted: Hosted, asked: _Send) -> None:
    await _write(asked.command(hosted), asked.input)


async def _write(command: Command, given: _Input, *, then_close: bool = False) -> None:
    try:
        await await_on(command.spawned.write(given.stdin + given.pty, then_close=then_close))
    except BrokenPipeError:
        raise Refusal(400, "the command's input is closed; start it with `stdin` set") from None


async def _stream_input(hosted: Hosted, messages: AsyncGenerator[_Streamed, None]) -> None:
    command = None
    async for message in messages:
        command = message.start.command(hosted) if message.start else command
        if message.data and not command:
            raise Refusal(400, "the first message must name a command")
        if message.data and command:
            await _write(command, message.data.input)


async def _close_input(hosted: Hosted, asked: _About) -> None:
    if (command := asked.command(hosted)).has_terminal:
        raise Refusal(400, "a terminal's input is ended with Ctrl-D")
    await _write(command, _Input(), then_close=True)


ROUTES = [
    rpc.streaming("/process.Process/Start", _Start, _start),
    rpc.streaming("/process.Process/Connect", _About, _connect),
    rpc.unary("/process.Process/List", _Nothing, _list),
    rpc.unary("/process.Process/Update", _Update, _update),
    rpc.unary("/process.Process/SendSignal", _Signal, _signal),
    rpc.unary("/process.Process/SendInput", _Send, _send),
    rpc.gathering("/process.Process/StreamInput", _Streamed, _stream_input),
    rpc.unary("/process.Process/CloseStdin", _About, _close_input),
]
