"""Run a command for a client of the task's socket. `remote_command.py` is the other end."""

import contextlib
import os

import msgspec

from immure.errors import ImmureError, SandboxGone
from immure.inside.core import wire
from immure.runtime.command import RunningCommand, Streams
from immure.runtime.connection import Connection, Disconnected
from immure.runtime.launch import Launch
from immure.runtime.sandbox import SandboxRuntime
from immure.runtime.supervisor import Caller, Message
from immure.runtime.task import TaskRuntime
from immure.steps import Wait, ready_now


def find_sandbox(task: TaskRuntime, number: int | None = None) -> SandboxRuntime:
    """Return the task's running sandbox of this number, or else its only one."""
    task.require_running()
    running = {each.number: each for each in task.started_sandboxes() if isinstance(each, SandboxRuntime)}
    name, numbers = f"task {task.record.task}", ", ".join(map(str, sorted(running)))
    if not running:
        raise ImmureError(f"{name} has no sandbox now", fix="`immure start NAME` makes one that stays")
    if number is None and len(running) > 1:
        raise ImmureError(f"{name} has the sandboxes {numbers}", fix=f"choose one, as with --sandbox {min(running)}")
    if number is not None and number not in running:
        raise ImmureError(f"{name} has no sandbox {number}", fix=f"choose from {numbers}")
    return running[min(running) if number is None else number]


def serve(task: TaskRuntime, caller: Caller, request: Message) -> Message:
    """Handle the call `exec`."""
    if caller.connection is None:
        raise TypeError("`exec` is a call for `Supervisor.open`")
    order, _ = caller.connection.receive()
    service = _Service(find_sandbox(task, request["sandbox"]), caller.connection)
    service.run(_checked(order["launch"]), caller, has_stdin=order["has_stdin"], captures=request["captures"])
    return {"kind": "end"}


def _checked(fields: Message) -> Launch:
    """Return a client's `Launch`. The line that the gate and the record see is made here, from what will run."""
    argv = fields["argv"]
    is_script = argv == ["/bin/sh", "-c", fields.get("line")]
    launch = Launch.of(argv[2] if is_script else argv, fields.get("env"), fields.get("cwd"), fields.get("timeout"))
    others = {name: value for name, value in fields.items() if name not in ("argv", "line", "env", "cwd", "timeout")}
    return msgspec.structs.replace(launch, **others | {"descriptors": tuple(fields.get("descriptors", ()))})


class _Service:
    def __init__(self, sandbox: SandboxRuntime, connection: Connection) -> None:
        self._sandbox, self._connection = sandbox, connection
        self._has_client = True
        #: Whether the client has yet to answer a pause. A workload must not fill a suspended client's socket.
        self._is_pause_unanswered = False
        self._truncated: bool | None = None

    def run(self, launch: Launch, caller: Caller, *, has_stdin: bool, captures: bool) -> None:
        command = self._start(launch, caller.using("exec"), self._stdin() if has_stdin else b"")
        with contextlib.closing(command):
            self._follow(command)
            self._connection.send({"kind": "done"})
            while captures and self._has_client and self._truncated is None:
                self._obey(command)
            result = command.result(truncated=bool(self._truncated))
        report = {"result": result.report(), "start_error": command.start_error.decode(), "remarks": []}
        self._connection.send({"kind": "report", **report})
        while self._has_client:
            self._obey(command)

    def _stdin(self) -> bytes:
        """Fetch the input that the client is going to write, if a rule could put it in a question."""
        if not self._sandbox.task.scope.has_rules:
            return b""
        self._connection.send({"kind": "show_stdin"})
        text: str = self._connection.receive()[0]["stdin"]
        return text.encode("latin-1")

    def _start(self, launch: Launch, by: str, stdin: bytes) -> RunningCommand:
        """Drive `SandboxRuntime.start`. If the client leaves while a question waits, that is withdrawn."""
        client = self._connection.fileno()
        with contextlib.closing(self._sandbox.start(launch, self._streams, stdin, by=by)) as starting:
            try:
                wait = next(starting)
                while client not in (ready := ready_now(wait._replace(read=(*wait.read, client)))):
                    wait = starting.send(ready)
            except StopIteration as started:
                command: RunningCommand = started.value
                return command
        self._sandbox.task.require_running()
        raise Disconnected("the client has ended")

    def _streams(self) -> Streams:
        self._connection.send({"kind": "allowed", "terminal_grants": list(self._sandbox.policy.terminal.allow)})
        message, descriptors = self._connection.receive()
        return Streams(descriptors, message["terminal"])

    def _follow(self, command: RunningCommand) -> None:
        client = self._connection.fileno()
        while not command.done:
            watched = (command.fileno(), client) if self._has_client else (command.fileno(),)
            ready = ready_now(Wait(watched, until=command.wake_at))
            had_pid = command.pid is not None
            command.advance(readable=command.fileno() in ready)
            if (master := command.terminal) is not None:
                command.terminal = None
                self._connection.send({"kind": "terminal"}, [master])
                os.close(master)
            if command.pid is not None and not had_pid:
                self._connection.send({"kind": "pid", "pid": command.pid})
            if command.paused and not self._is_pause_unanswered:
                self._is_pause_unanswered = True
                self._connection.send({"kind": "paused"})
            command.paused = False
            if client in ready and not command.done:
                self._obey(command)

    def _obey(self, command: RunningCommand) -> None:
        """Carry out the client's next request. Its leaving ends a command that still runs."""
        try:
            message, descriptors = self._connection.receive()
        except Disconnected:
            self._has_client = False
            message, descriptors = {"op": "kill"}, []
        if message["op"] == "drain":
            with contextlib.suppress(SandboxGone):
                self._sandbox.init.ask({"op": "drain"}, descriptors).close()
        elif message["op"] == "report":
            self._truncated = message["truncated"]
        elif message["op"] == "signal" and not command.done:
            self._is_pause_unanswered = False
            command.signal(message["number"])
        elif not command.done:
            command.kill("stopped")
        wire.close_all(descriptors)
