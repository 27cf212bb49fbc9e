"""A sandbox from its start to its end."""

import contextlib
import itertools
import posixpath
import threading
import time
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import msgspec

from immure.api.lifetime import Lifetime
from immure.api.result import Notice
from immure.egress.network import SandboxNetwork
from immure.errors import HostUnsupported, ImmureError
from immure.gate import Allow, Denial, Request
from immure.record import state
from immure.steps import Steps
from immure.text import clipped
from immure.walls import account, landlock
from immure.walls.container import Cell
from immure.walls.limits import CGROUP_FIX
from immure.walls.plan import Scratch
from immure.workspace.layout import Finding, Layout

_RECORDED_LENGTH = 4096
_GRANTED = Allow("policy", "the policy's grants, and nothing else")
_CONFINED = Allow("wall", "it stays within the wall")


class Session:
    @classmethod
    def open(cls, task: Lifetime, start: str | None = None) -> "Session":
        """`start` is a real folder that commands should start in, if it lies in the workspace."""
        with task.starting() as number:
            session = cls(task, number, start)
            try:
                task.adopt(session)
            except BaseException:
                session.close()
                raise
        return session

    def __init__(self, task: Lifetime, number: int, start: str | None) -> None:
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
        try:
            self._start(start)
        except OSError as error:
            task.note("sandbox.failed", task.policy.isolation, sandbox=number, reason=str(error))
            raise HostUnsupported(f"cannot start a sandbox: {error}", fix="run `immure doctor`") from error
        except ImmureError as error:
            task.note("sandbox.failed", task.policy.isolation, sandbox=number, reason=error.message)
            raise

    def _start(self, start: str | None) -> None:
        task = self.task
        self.cell = cell = Cell()
        with contextlib.ExitStack() as undo:
            undo.callback(cell.release)
            undo.callback(cell.end, "stopped")
            self.layout = layout = Layout(task.policy, start, task.programs, above=task.scope.layers[1:])
            undo.callback(layout.guards.close)
            self.network = SandboxNetwork(task.network, self.number)
            undo.callback(self.network.close)
            layout.configure_git(task.network.git_settings(layout.remotes))
            cell.draw(task.policy, task.limits, layout.access, task.network.furnishing, task.deadline)
            if task.vault:
                task.vault.refuse_leaks(cell.plan.environment)
            described = self._description()
            task.gate.require(Request("sandbox.start", task.policy.isolation, described, arguments=described), _GRANTED)
            cell.confine()
            self.takes_granted_ports = cell.takes_granted_ports
            self.network.start(cell.handles, cell.lend_socket)
            undo.pop_all()
        self._tell(layout.findings)
        for notice, asked_for in self._weaknesses():
            # Every record has it. The user hears of it once, and again whenever it touches a limit that they set.
            aloud = state.first_time(f"{zlib.crc32(str(notice).encode()):08x}") or asked_for
            self.task.notify(notice, aloud=aloud)

    def _description(self) -> dict[str, object]:
        access = self.layout.access
        return {
            "sandbox": self.number,
            "folder": access.folder,
            "write": sorted(path for path, writable in access.grants.items() if writable),
            "read": sorted(path for path, writable in access.grants.items() if not writable),
            "hide": sorted(access.hidden),
            "environment": sorted(self.cell.plan.environment),
            "layers": account.layers(),
            "plan": account.of_plan(self.cell.plan),
            "limits": msgspec.to_builtins(self.cell.limits),
        }

    def _weaknesses(self) -> Iterator[tuple[Notice, bool]]:
        for name in ("memory", "processes"):
            limit = getattr(self.cell.limits, name)
            if limit.overshoot:
                message = f"is held by a watcher, not a cgroup, and can be passed by {limit.overshoot}; {CGROUP_FIX}"
                yield Notice("weaker", f"the {name} limit", message), bool(getattr(self.task.limits, name))
        if self.takes_granted_ports:
            message = "has no nf_tables tproxy, so a program inside cannot listen on a port that is granted elsewhere"
            yield Notice("weaker", "this kernel", message), False
        abi = self.cell.plan.landlock.abi
        if abi < landlock.HOST_SOCKETS_ABI and self.layout.access.grants:
            message = f"(ABI {abi}) cannot stop connections to a host socket that lies in a granted folder; hide any"
            yield Notice("weaker", "this kernel's Landlock", message), False
        if abi == 1:
            yield Notice("weaker", "this kernel's Landlock", "(ABI 1) fails each rename between two folders"), False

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
            self._suspects = evidence.processes(proc) if proc is not None else []

    def _keep_evidence(self, suspects: list[dict[str, object]]) -> None:
        from immure.api import evidence

        name = f"{evidence.FOLDER}/sandbox-{self.number}"
        try:
            with evidence.Evidence(f"{self.task.record.folder}/{name}") as kept:
                for process in suspects:
                    kept.list(**process)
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
                self.cell.end("stopped")
                self.network.close(gently=self.cell.cause == "stopped")
                if self.task.stopped == "quarantined":
                    self._keep_evidence(self._suspects)
                self._finish()
            finally:
                self.cell.release()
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
