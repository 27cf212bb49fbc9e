"""A sandbox from its start to its end."""

import contextlib
import itertools
import posixpath
import threading
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from immure.api import housekeeping, weaknesses
from immure.api.lifetime import Lifetime
from immure.api.result import Notice
from immure.egress.network import SandboxNetwork
from immure.errors import HostUnsupported, ImmureError, PolicyError, name_shortage
from immure.gate import Allow, Denial, Request
from immure.policy import Policy
from immure.policy.values import HostPath
from immure.record import state
from immure.steps import Steps
from immure.text import clipped
from immure.walls import account, spares
from immure.walls.container import Cell
from immure.walls.plan import Scratch
from immure.workspace.layout import Finding, Layout

if TYPE_CHECKING:
    from immure.api.holding import Holding
    from immure.api.marks import Checkpoint
    from immure.workspace.held import Held

_RECORDED_LENGTH = 4096
_GRANTED = Allow("policy", "the policy's grants, and nothing else")
_CONFINED = Allow("wall", "it stays within the wall")


class Origin(NamedTuple):
    """For a sandbox that follows another, after a rollback or as its fork."""

    session: "Session"
    mark: "Checkpoint"
    #: The held changes that it takes over.
    holding: "Holding | None" = None
    is_fork: bool = False
    #: For a fork, those of its original.
    like: "Held | None" = None


class Session:
    @classmethod
    def open(cls, task: Lifetime, start: str | None = None, origin: Origin | None = None) -> "Session":
        """`start` is a real folder that commands should start in, if it lies in the workspace."""
        with contextlib.ExitStack() as stack, contextlib.ExitStack() as undo:
            if origin and origin.holding:
                undo.callback(origin.holding.release)
            number = stack.enter_context(task.starting())
            undo.pop_all()
            session = cls(task, number, start, origin)
            try:
                task.adopt(session)
            except BaseException:
                session.close()
                raise
        return session

    def __init__(self, task: Lifetime, number: int, start: str | None, origin: Origin | None) -> None:
        self.task = task
        self.number = number
        self._commands = itertools.count(1)
        self._lock = threading.RLock()
        self._closed = False
        self._unrouted = 0
        #: The processes that were frozen for a quarantine.
        self._suspects: list[dict[str, object]] = []
        self._recorded: Counter[str] = Counter()
        self._ending = threading.RLock()
        self._unfinished: dict[int, str] = {}
        self._at_close = contextlib.ExitStack()
        self.is_fork: bool = bool(origin and (origin.is_fork or origin.session.is_fork))
        self.holding = origin.holding if origin else None
        #: Its held changes, also once it has ended.
        self.held: Held | None = None
        self.python = task.policy.python
        try:
            self._start(start, origin)
        except OSError as error:
            task.note("sandbox.failed", task.policy.isolation, sandbox=number, reason=str(error))
            name_shortage(error)
            raise HostUnsupported(f"cannot start a sandbox: {error}", fix="run `immure doctor`") from error
        except ImmureError as error:
            task.note("sandbox.failed", task.policy.isolation, sandbox=number, reason=error.message)
            raise

    def _start(self, start: str | None, origin: Origin | None) -> None:
        task, began = self.task, time.time_ns()
        policy = _with_workspace_of(origin.session, task.policy) if origin else task.policy
        with contextlib.ExitStack() as undo:
            undo.callback(self._release_held)
            undo.callback(self._at_close.close)
            self.cell = cell = self._new_cell(origin)
            undo.callback(cell.release)
            undo.callback(cell.end, "stopped")
            self.layout = layout = Layout(
                policy, start, task.programs, above=task.scope.layers[1:], is_tenants=bool(task.tenant)
            )
            undo.callback(layout.guards.close)
            self.network = SandboxNetwork(task.network, self.number, publishes=not self.is_fork)
            undo.callback(self.network.close)
            layout.configure_git(task.network.git_settings(layout.remotes))
            if layout.access.held:
                self._hold(began, origin)
            if task.policy.tools:
                from immure.api import toolbox

                layout.access.files.update(toolbox.client_files())
            cell.draw(task.policy, task.limits, layout.access, task.network.furnishing, task.deadline)
            if task.vault:
                task.vault.refuse_leaks(cell.plan.environment)
            cell.find_init()
            described = self._description() | ({"follows": origin.session.number} if origin else {})
            task.gate.require(Request("sandbox.start", task.policy.isolation, described, arguments=described), _GRANTED)
            if self.python.preload:
                cell.fork_from_parent(task.policy, layout.access)
            cell.confine()
            if origin:
                from immure.api import marks

                marks.restore_private(origin.mark, cell)
            if task.policy.tools:
                self.at_close(toolbox.Toolbox(task, cell).close)
            self.takes_granted_ports = cell.takes_granted_ports
            self.network.start(cell.handles, cell.lend_socket)
            undo.pop_all()
        self._tell(layout.findings)
        for notice, asked_for in weaknesses.of(task, cell, layout, takes_granted_ports=self.takes_granted_ports):
            # Every record has it. The user hears of it once, and again whenever it touches a limit that they set.
            aloud = state.first_time(f"{zlib.crc32(str(notice).encode()):08x}") or asked_for
            self.task.notify(notice, aloud=aloud)

    def _new_cell(self, origin: Origin | None) -> Cell:
        if name := self.task.policy.image:
            from immure.api import imaging

            return imaging.new_cell(self.task, name, self.number, origin.mark if origin else None, self._at_close)
        if self.task.policy.isolation == "process":
            from immure.walls.process import ProcessCell

            private = housekeeping.private_folder(self.task.record.task, self.number)
            return ProcessCell(self._at_close.enter_context(private))
        if self.task.policy.isolation == "microvm":
            from immure.walls.machine.cell import Machine

            return Machine()
        if spares.are_kept() and not self.python.preload:
            return spares.PreparedCell()
        return Cell(is_warm=bool(self.python.preload))

    def _hold(self, began: int, origin: Origin | None) -> None:
        from immure.api import marks
        from immure.api.holding import Holding

        access = self.layout.access
        if self.holding is None:
            self.holding = Holding(self.task, self.number, self.layout, began, origin.like if origin else None)
            if origin:
                marks.restore_held(origin.mark, self.holding.held.folder, "")
        self.held = self.holding.held
        if list(access.held) != self.holding.roots:
            raise PolicyError("the workspace is no longer the one whose changes are held")
        access.overlays = self.held.overlays(self.holding.roots, self.number)

    def _release_held(self) -> None:
        holding, self.holding = self.holding, None
        if holding:
            holding.release()

    def at_close(self, callback: Callable[[], None]) -> None:
        self._at_close.callback(callback)

    def end_for_another(self) -> "Holding | None":
        """Close, and hand over the held changes, which stay locked."""
        with self._lock:
            holding, self.holding = self.holding, None
            self.close()
        return holding

    def _description(self) -> dict[str, object]:
        access = self.layout.access
        return {
            "sandbox": self.number,
            "folder": access.folder,
            "write": sorted(path for path, writable in access.grants.items() if writable),
            "read": sorted(path for path, writable in access.grants.items() if not writable),
            "hide": sorted(access.hidden),
            "environment": sorted(self.cell.plan.environment),
            "layers": account.layers(self.task.policy.isolation),
            "plan": account.of_plan(self.cell.plan),
            **({"preload": self.python.preload} if self.python.preload else {}),
            "limits": msgspec.to_builtins(self.cell.limits),
            **self.cell.described(),
        }

    def _tell(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self.task.notify(Notice(*finding))

    def _permit(self, request: Request) -> Steps[None]:
        """Ask the gate for something that happens inside the wall."""
        if self.task.is_ours and self.task.deadline <= time.monotonic():
            self.task.expire()
        if self.task.stopped:
            self.task.require_running()
        if self.cell.cause:
            raise self.cell.gone()
        verdict = yield from self.task.gate.deciding(request, _CONFINED, gone=lambda: self.cell.cause)
        if isinstance(verdict, Denial):
            raise verdict.exception()

    def _shown(self, name: str, data: bytes | memoryview) -> dict[str, object]:
        """Only a rule can ask about what stays within the wall."""
        if not (data and self.task.scope.has_rules):
            return {}
        from immure.gate.questions import content

        return content(name, data)

    def permit_file(self, op: str, path: str, options: Mapping[str, object], data: bytes | memoryview) -> Steps[None]:
        def facts() -> list[dict[str, object]]:
            return [{"path": "/" + posixpath.normpath(posixpath.join(self.layout.access.folder, path)).lstrip("/")}]

        arguments = {**options, **self._shown("content", data)}
        yield from self._permit(Request(f"files.{op}", path, {"sandbox": self.number}, None, arguments, facts))

    def permit_command(
        self, line: str, cwd: str, env: Mapping[str, str], stdin: bytes | memoryview = b""
    ) -> Steps[int]:
        """Returns the command's number, for `record_end`."""
        number, concealed = next(self._commands), self._concealed(line, env)
        resource, details = (
            clipped(concealed, _RECORDED_LENGTH),
            {"sandbox": self.number, "command": number, "cwd": cwd},
        )
        arguments = {"command": concealed, "cwd": cwd, "env": env, **self._shown("stdin", stdin)}
        yield from self._permit(
            Request("command.start", resource, details, None, arguments, lambda: [{"command": line}])
        )
        self._unfinished[number] = resource
        return number

    def permit_code(self, code: str, number: int, env: Mapping[str, str]) -> Steps[str]:
        """Returns the cell as the record has it."""
        concealed = self._concealed(code, env)
        resource, details = clipped(concealed, _RECORDED_LENGTH), {"sandbox": self.number, "cell": number}
        arguments = {"code": concealed, **({"env": env} if env else {})}
        yield from self._permit(Request("code.run", resource, details, None, arguments, lambda: [{"command": code}]))
        return resource

    def permit_wall(self, operation: str, **details: object) -> Steps[None]:
        """A rollback may also revive a sandbox that has ended at a limit."""
        request = Request(operation, self.task.policy.isolation, {"sandbox": self.number, **details})
        if operation == "sandbox.rollback" and not self._closed:
            self.task.require_running()
            self.task.gate.require(request, _CONFINED)
        else:
            yield from self._permit(request)

    def _concealed(self, line: str, env: Mapping[str, str]) -> str:
        """The command line for the record. `-- curl -H "$TOKEN"` is expanded outside, to the real value."""
        if vault := self.task.vault:
            vault.refuse_leaks(env)
            if (concealed := vault.conceal(line)) != line:
                advice = "took a secret's real value inside; use single quotes, for a shell there to expand"
                self.task.notify(Notice("exposed", "the command line", advice))
                line = concealed
        return line

    def denials_since(self, before: Counter[Denial], *, failed: bool) -> tuple[Denial, ...]:
        """Programs probe for routes in passing, so those that the kernel refused are told only after a failure."""
        if failed and (count := self.cell.unrouted()) > self._unrouted:
            self._unrouted = count
            reason = "a program tried an address, not a name, that no grant lists"
            self.network.judge.refusal(
                "network.connect", "an address", "network.unlisted", reason, "--allow ADDRESS:PORT"
            )
        since = self.network.judge.denials()
        since = since - before if since else since
        return tuple(msgspec.structs.replace(denial, count=count) for denial, count in since.items())

    def record_limit(self, name: str, hits: int = 0, **details: object) -> None:
        limit = getattr(self.cell.limits, name)
        self._recorded[name] = max(self._recorded[name], hits)
        self.task.note("limit", name, sandbox=self.number, **({"amount": limit and limit.amount} | details))

    def wind_down(self) -> None:
        if not self.task.stopped:
            self.cell.wind_down()

    def kill(self, cause: str) -> None:
        self.cell.kill(cause)

    def cut_off(self) -> None:
        """End its connections now, with whatever they have yet to deliver."""
        self.network.cut()

    def freeze(self) -> None:
        """For a quarantine. `close` will keep its private files."""
        from immure.api import evidence

        self.cell.freeze()
        with self.cell.handle("proc") as proc, contextlib.suppress(OSError):
            self._suspects = evidence.processes(proc, self.cell.pids()) if proc is not None else []

    def _keep_evidence(self, suspects: list[dict[str, object]]) -> None:
        from immure.api import evidence

        name = f"{evidence.FOLDER}/sandbox-{self.number}"
        try:
            with evidence.Evidence(f"{self.task.record.folder}/{name}") as kept:
                for process in suspects:
                    kept.list(**process)
                if self.cell.plan.image:
                    from immure.api import imaging

                    imaging.keep_layer(self.cell, kept)
                for step in self.cell.plan.mounts:
                    if isinstance(step, Scratch):
                        kept.take(self.cell.handles["scratch"], step.name)
            self.task.note("evidence", name, sandbox=self.number, processes=len(suspects), **kept.summary())
        except OSError as error:
            self.task.notify(Notice("evidence", name, f"is incomplete: {error.strerror}"))

    def close(self) -> None:
        if not self.task.is_ours:
            return
        with self._lock:
            if self._closed:
                return
            self._closed = True
            try:
                try:
                    self.wind_down()
                finally:
                    self.cell.end("stopped")
                self.network.close(gently=self.cell.cause == "stopped")
                if self.task.stopped == "quarantined":
                    self._keep_evidence(self._suspects)
                self._finish()
            finally:
                self.cell.release()
                self._at_close.close()
                self._release_held()
                self.task.forget(self)

    def _finish(self) -> None:
        with self._ending:
            for number in list(self._unfinished):
                self.record_end(number, exit_code=124 if self.cell.cause == "time" else 137, ended=self.cell.cause)
        for name, hits in self.cell.meter.read().hits.items():
            if hits > self._recorded[name]:  # By a background job, between commands.
                self.record_limit(name, hits)
        for destination, reason in self.network.judge.failures.items():
            self.task.notify(Notice("unreachable", destination, f"is granted, but could not be reached: {reason}"))
        self._tell(self.layout.finish(self.cell.handles.get("scratch"), self.task.gate))
        self.task.note("sandbox.end", self.task.policy.isolation, sandbox=self.number, ended=self.cell.cause)

    def record_end(self, command: int, limits: Iterable[tuple[str, int]] = (), **details: object) -> None:
        """Once for each command: by whoever collects its end, or else when the sandbox closes."""
        with self._ending:
            if (resource := self._unfinished.pop(command, None)) is not None:
                for name, hits in limits:
                    self.record_limit(name, hits, command=command)
                self.task.note("command.end", resource, sandbox=self.number, command=command, **details)


def _with_workspace_of(earlier: Session, policy: Policy) -> Policy:
    """The current folder may have changed since that one started."""
    if not (policy.workspace and (path := earlier.layout.access.workspace)) or policy.workspace.path:
        return policy
    return msgspec.structs.replace(policy, workspace=msgspec.structs.replace(policy.workspace, path=HostPath(path)))
