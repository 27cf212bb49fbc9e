"""The gateway's own tools: those that work in the policy's sandbox, and those for memory."""

import asyncio
import base64
import inspect
import json
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import msgspec

from immure.api.base import operations_of
from immure.api.memory import access_of
from immure.errors import SandboxGone
from immure.gate import Denial
from immure.runtime.capture import abridged
from immure.runtime.task import TaskRuntime
from immure.services.mcp.rpc import Message, text_result
from immure.steps import await_on
from immure.text import clipped

if TYPE_CHECKING:
    from immure.runtime.operations import SandboxOperations

#: Characters of each stream or file that the model is given.
MAX_SHOWN = 100_000
_MAX_FILE_BYTES, _MAX_ENTRIES = 64 << 20, 1000

_Seconds = Annotated[float, msgspec.Meta(gt=0, le=86400)]


class BuiltinTool(NamedTuple):
    definition: Message
    arguments: type[msgspec.Struct]
    run: Callable[..., Awaitable[Message]]


class BuiltinTools:
    """The built-in tools of one task. The model reads each tool method's docstring as its description."""

    def __init__(self, task: TaskRuntime) -> None:
        self._task = task
        self._opening: asyncio.Future[SandboxOperations] | None = None
        grants = task.policy.memory
        readable, writable = ([name for name in grants if getattr(grants[name], each)] for each in ("read", "write"))
        names = {
            str(name): list[str]()
            for name in task.policy.gateway.tools
            if all(name in ceiling.gateway.tools for ceiling in task.scope.ceilings)
        }
        names |= dict.fromkeys(("memory_read", "memory_search") if readable else (), readable)
        names |= dict.fromkeys(("memory_write", "memory_remove") if writable else (), writable)
        self.table = {name: _described(name, getattr(self, name), namespaces) for name, namespaces in names.items()}

    async def _sandbox(self) -> "SandboxOperations":
        """Return the sandbox, which starts at its first use."""
        if self._opening is None or (self._opening.done() and self._opening.exception()):
            self._opening = asyncio.get_running_loop().run_in_executor(None, operations_of, self._task)
        return await asyncio.shield(self._opening)

    async def call(self, name: str, arguments: Message) -> Message:
        tool = self.table[name]
        try:
            return await tool.run(**msgspec.structs.asdict(msgspec.convert(arguments, tool.arguments)))
        except (ValueError, TypeError, msgspec.ValidationError) as error:
            return text_result(f"Bad arguments: {error}", is_error=True)
        except OSError as error:
            return text_result(f"{error.filename}: {error.strerror}", is_error=True)
        except SandboxGone as error:
            if self._task.is_running and self._opening and self._opening.done() and not self._opening.exception():
                ended = self._opening.result()
                self._opening = None
                await asyncio.to_thread(ended.close)
                return text_result(
                    f"{error.message}. The next call gets a new one, without its private files.", is_error=True
                )
            raise

    async def run_command(self, command: str, timeout: _Seconds = 300, cwd: str = ".", stdin: str = "") -> Message:
        """Run a shell command in the sandbox. Files and background jobs last between calls. `timeout` is in seconds."""
        result = await await_on((await self._sandbox()).run(command, timeout, stdin, None, cwd))
        notes = [f"[exit code {result.exit_code}]"] if result.exit_code else []
        notes += [f"[it reached the {name} limit]" for name in result.limits_hit]
        streams = {"": result.text, "[stderr]\n": result.stderr.decode(errors="replace")}
        return _report(streams, notes, result.denials, is_error=result.exit_code != 0)

    async def run_python(self, code: str, timeout: _Seconds = 300) -> Message:
        """Run Python in the sandbox. Variables last between calls, and the last expression and any figure are shown."""
        result = await await_on((await self._sandbox()).run_code(code, timeout))
        notes = ["[the variables of earlier calls are gone]"] if result.state_lost else []
        streams = {"": result.stdout, "[stderr]\n": result.stderr, "[value]\n": result.value, "[error]\n": result.error}
        shown = "\n".join(each.text or "" for each in result.results if not each.png and each.text != result.value)
        report = _report(streams | {"[shown]\n": shown}, notes, result.denials, is_error=result.error is not None)
        for png in (each.png for each in result.results if each.png):
            report["content"].append({"type": "image", "mimeType": "image/png", "data": base64.b64encode(png).decode()})
        return report

    async def read_file(self, path: str, offset: Annotated[int, msgspec.Meta(ge=0)] = 0) -> Message:
        """Read a text file in the sandbox. A long one comes in parts: `offset` is the character to start at."""
        data = await await_on((await self._sandbox()).read(path, _MAX_FILE_BYTES))
        if b"\0" in data[:8192]:
            return text_result(f"{path} is a binary file of {len(data)} bytes; use a command", is_error=True)
        try:
            text = data.decode()
            end = offset + MAX_SHOWN
        except UnicodeDecodeError:  # Replacing the bad bytes would damage the file if the model wrote it back.
            return text_result(f"{path} is not UTF-8; use a command", is_error=True)
        note = f"\n[{len(text) - end} more characters, from offset {end}]" if len(text) > end else ""
        return text_result(text[offset:end] + note)

    async def write_file(self, path: str, content: str) -> Message:
        """Create or replace a text file in the sandbox, and any missing folders above it."""
        await await_on((await self._sandbox()).write(path, content, None))
        return text_result(f"Wrote {len(content.encode())} bytes.")

    async def list_files(self, path: str = ".") -> Message:
        """List a folder in the sandbox."""
        entries = await await_on((await self._sandbox()).list_folder(path))
        lines = [f"{each.name}/" if each.is_dir else f"{each.name}\t{each.size}" for each in entries[:_MAX_ENTRIES]]
        if len(entries) > _MAX_ENTRIES:
            lines.append(f"[{len(entries) - _MAX_ENTRIES} more]")
        return text_result("\n".join(lines))

    async def memory_read(self, namespace: str, key: str) -> Message:
        """Read what this task or an earlier one has remembered under a key."""
        entry = await await_on(access_of(self._task).read(namespace, key))
        return text_result(entry.value or "") if entry else text_result(f"Nothing is kept under {key}.", is_error=True)

    async def memory_search(self, namespace: str, containing: str = "") -> Message:
        """List what is remembered, or only the entries whose key or value has some text."""
        entries = await await_on(access_of(self._task).search(namespace, containing))
        found = {each.key: clipped(each.value or "", 200) for each in entries[:_MAX_ENTRIES]}
        return text_result(json.dumps(found, ensure_ascii=False))

    async def memory_write(self, namespace: str, key: str, value: str) -> Message:
        """Remember a text for later tasks."""
        await await_on(access_of(self._task).write(namespace, key, value))
        return text_result("Remembered.")

    async def memory_remove(self, namespace: str, key: str) -> Message:
        """Forget what is remembered under a key."""
        await await_on(access_of(self._task).write(namespace, key, None))
        return text_result("Forgotten.")


def _described(name: str, run: Callable[..., Awaitable[Message]], namespaces: list[str]) -> BuiltinTool:
    fields: list[Any] = [
        (each.name, each.annotation, msgspec.NODEFAULT if each.default is each.empty else each.default)
        for each in inspect.signature(run).parameters.values()
    ]
    arguments = msgspec.defstruct(name, fields, forbid_unknown_fields=True)
    schema = msgspec.json.schema_components([arguments])[1][name]
    if namespaces:
        schema["properties"]["namespace"]["enum"] = namespaces
    return BuiltinTool({"name": name, "description": run.__doc__, "inputSchema": schema}, arguments, run)


def _report(
    streams: Mapping[str, str | None], notes: list[str], denials: tuple[Denial, ...], *, is_error: bool
) -> Message:
    parts = [title + abridged(text, MAX_SHOWN) for title, text in streams.items() if text]
    parts += [*notes, *(f"[the policy denied {each.resource}: {each.reason}]" for each in denials[:10])]
    return text_result("\n".join(parts), is_error=is_error)
