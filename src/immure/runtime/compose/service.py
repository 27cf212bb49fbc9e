"""One running service: its sandbox, its command, that command's output, and its health check."""

import math
import resource
import threading
import time
from collections.abc import Callable, Iterator

import msgspec

from immure.errors import HostUnsupported, ImmureError, PolicyError, SandboxGone
from immure.images.formats import Settings
from immure.policy import Limits
from immure.policy.sections.image import ImagePath
from immure.runtime import failures, running
from immure.runtime.compose.model import Condition, HealthCheck, Mount, Service
from immure.runtime.failures import ServiceFailed
from immure.runtime.feature import SandboxFeature
from immure.runtime.features.mesh import Mesh
from immure.runtime.features.mounts import HostFolder, Mounts, Tmpfs, Volume
from immure.runtime.features.registry import start_sandbox
from immure.runtime.features.tree_image import TreeImage
from immure.runtime.launch import Launch
from immure.runtime.operations import SandboxOperations
from immure.runtime.results import Notice, Result
from immure.runtime.sandbox import SandboxRuntime
from immure.runtime.task import TaskRuntime
from immure.runtime.variant import Variant
from immure.steps import BLOCK, Steps, Wait, block_on, in_background
from immure.text import escape_controls
from immure.walls import launcher
from immure.walls.base import SandboxSpec

#: How much of the end of a service's output is kept.
LOG_BYTES = 1 << 20
#: Seconds of rest for each full block of output, which bounds what a flood costs the supervisor.
_REST = 0.005
#: The first and the longest wait before a restart. A command that has run for `_STEADY` seconds starts over.
_FIRST_DELAY, _LONGEST_DELAY, _STEADY = 0.1, 60, 10
_LEAST_INTERVAL = 0.02
_DOCKERS_CHECK = HealthCheck(interval=30, timeout=30, start_interval=5, retries=3)


def command_of(service: Service, image: Settings) -> list[str]:
    """Combine the entry point and the command as Docker does: a new entry point also drops the image's command."""
    if service.entrypoint is not None:
        return [*filter(None, service.entrypoint[:1]), *service.entrypoint[1:], *(service.command or ())]
    return [*(image.entrypoint or ()), *((image.cmd or ()) if service.command is None else service.command)]


def health_check_of(service: Service, image: Settings) -> HealthCheck | None:
    """Return the service's health check, with its `test` as the arguments to run, or None if it has none."""
    fields = {}
    for name in HealthCheck.__struct_fields__:
        inherited = getattr(image.healthcheck, name, None)
        if inherited and name not in ("test", "retries"):
            inherited = min(max(inherited, 0) / 1e9, threading.TIMEOUT_MAX)
        fields[name] = getattr(service.health_check, name) or inherited or getattr(_DOCKERS_CHECK, name)
    kind, *words = fields.pop("test") or ["NONE"]
    if kind not in ("CMD", "CMD-SHELL") or not words:
        return None
    return HealthCheck((*((image.shell or ("/bin/sh", "-c")) if kind == "CMD-SHELL" else ()), *words), **fields)


class RunningService:
    #: These two are set by `start`.
    sandbox: SandboxRuntime
    operations: SandboxOperations

    def __init__(self, task: TaskRuntime, service: Service, on_change: Callable[[], None]) -> None:
        """`on_change` is called, from any thread, when the command or the sandbox has ended."""
        if service.image is None:
            raise PolicyError(f"service {service.name}: its image has not been built")
        self._task, self.service, self._image, self._on_change = task, service, service.image, on_change
        self._settings = task.root.feature(TreeImage).get(task, service.image).settings
        self.health_check = health_check_of(service, self._settings)
        argv = command_of(service, self._settings)
        try:
            self._launch = Launch.of(argv, None, None, None) if argv else None
            self._check = self.health_check and Launch.of(self.health_check.test, None, None, self.health_check.timeout)
        except ValueError as error:
            raise PolicyError(f"service {service.name}: {error}") from None
        self._log = bytearray()
        self.is_started = self.is_healthy = False
        #: Whether the command has exited with 0 at least once, and how it ended for the last time.
        self.has_succeeded = False
        self.outcome: Result | None = None
        #: Whether a failure is told as a notice. Until the project is ready, it is raised instead.
        self._tells_of_failure = False
        self._lock = threading.Lock()

    @property
    def is_ready(self) -> bool:
        return self.is_started and (self.is_healthy or not self.health_check or self.outcome is not None)

    def why_never(self, condition: Condition) -> str | None:
        """Say why this service could never meet a condition, if that is so."""
        if condition == "service_healthy" and not self.health_check:
            return "has no health check"
        return "has no command" if condition == "service_completed_successfully" and not self._launch else None

    def start(self, mesh: Mesh, scope: str) -> None:
        """Start the sandbox and the command. `scope` keeps this project's volumes apart from another's."""
        service, mounts = self.service, [_mount(each, scope) for each in self.service.mounts]

        def features(sandbox: SandboxRuntime) -> Iterator[SandboxFeature]:
            yield mesh.member(service.name, sandbox)
            if service.mounts or service.shm_size or service.is_read_only:
                yield Mounts(sandbox, mounts, shm_size=service.shm_size, read_only=service.is_read_only)
            if service.ulimits:
                yield _ResourceLimits(service)

        folder = service.workdir or self._task.policy.workdir or ImagePath(self._settings.working_dir or "/")
        variant = Variant(
            image=self._image,
            service=service.name,
            user=service.user,
            allows_set_id=service.allows_set_id,
            workdir=folder,
            env=service.environment,
            limits=self._enforceable_limits(),
            features=features,
        )
        self.sandbox = start_sandbox(self._task, variant=variant)
        self.operations = SandboxOperations(self.sandbox)
        self.sandbox.at_close(self._on_change)
        for name in ("memory", "cpus", "processes"):
            if (getattr(service.limits, name) or 0) > (getattr(self.sandbox.policy.limits, name) or math.inf):
                self._notify(f"asks for more {name} than the task's limit, which holds instead")
        if self._launch:
            launch = msgspec.structs.replace(self._launch, has_no_input=not service.keeps_stdin_open)
            spawned = block_on(self._spawn(launch))
            if spawned.pid is None:
                self._finish(block_on(spawned.wait(None)))
            else:
                in_background(self._follow(spawned, launch))
        self.is_started = True

    def _enforceable_limits(self) -> Limits:
        """Return the service's limits, with a whole core for part of one if the host can give only whole ones."""
        limits = self.service.limits
        if (
            (limits.cpus or 1) >= 1
            or self._task.policy.isolation != "container"
            or launcher.current().nest.place("cpu")
        ):
            return limits
        self._notify(f"has one core, and not {limits.cpus:g}, since this machine gives immure no cpu cgroup")
        return msgspec.structs.replace(limits, cpus=1)

    def _spawn(self, launch: Launch) -> Steps[running.Spawned]:
        return running.Spawned.start(self.sandbox, launch, None, captures=False)

    def _follow(self, spawned: running.Spawned, launch: Launch) -> Steps[None]:
        """Keep the command's output, and start it again for as long as `restart` asks."""
        restarts, delay = self.service.restarts, _FIRST_DELAY
        try:
            while True:
                result = yield from self._collect(spawned)
                if self.sandbox.init.cause or not (restarts and (result.exit_code or self.service.always_restarts)):
                    break
                self.has_succeeded |= result.exit_code == 0
                self._on_change()
                delay = _FIRST_DELAY if result.usage.seconds > _STEADY else delay
                yield Wait(until=time.monotonic() + delay)
                restarts, delay = restarts - 1, min(2 * delay, _LONGEST_DELAY)
                spawned = yield from self._spawn(launch)
        except (ImmureError, OSError) as error:
            result = Result(137, "stopped", stderr=b"" if isinstance(error, SandboxGone) else f"{error}\n".encode())
        self._finish(result)

    def _collect(self, spawned: running.Spawned) -> Steps[Result]:
        with spawned.reading():
            while (chunk := (yield from spawned.next_chunk())) is not None:
                self._keep(chunk)
                if len(chunk) >= BLOCK // 16:
                    yield Wait(until=time.monotonic() + _REST * len(chunk) / BLOCK)
        return (yield from spawned.wait(None))

    def _keep(self, output: bytes) -> None:
        self._log += output
        del self._log[:-LOG_BYTES]

    def _finish(self, result: Result) -> None:
        self._keep(result.stderr)  # It says why a command could not start.
        self.has_succeeded |= result.exit_code == 0
        with self._lock:
            self.outcome = result
            self._tell_if_failed()
        self._on_change()

    def tell_of_failure(self) -> None:
        """From now on, give a notice if the command fails."""
        with self._lock:
            self._tells_of_failure = True
            self._tell_if_failed()

    def _tell_if_failed(self) -> None:
        if not (self._tells_of_failure and self.outcome) or self.sandbox.init.cause in ("stopped", "time"):
            return
        if self.outcome.exit_code:
            last = escape_controls(self.logs().strip().rpartition("\n")[2][-200:])
            self._notify(failures.ending(self.outcome) + (f"; its last line was: {last}" if last else ""))
        elif self.service.health_check.test and self.health_check and not self.is_healthy:
            self._notify("exited before its health check had passed")

    def close(self) -> None:
        if hasattr(self, "operations"):
            self.operations.close()

    def _notify(self, message: str) -> None:
        self._task.notify(Notice("service", f"service {self.service.name}", self._task.conceal(message)))

    def logs(self) -> str:
        return bytes(self._log).decode(errors="replace")

    def await_health(self, rest: Callable[[float], bool]) -> None:
        """Run the check on Docker's schedule until it passes. `rest` waits, and returns False to give up.

        It is run no sooner than that: a database that is still being set up can pass a check, and then restart.
        """
        check, launch = self.health_check, self._check
        if not (check and launch):
            return
        grace_ends, failed = time.monotonic() + check.start_period, 0
        while rest(max(check.start_interval if time.monotonic() < grace_ends else check.interval, _LEAST_INTERVAL)):
            counts = time.monotonic() >= grace_ends
            result = block_on(running.run(self.sandbox, launch, memoryview(b"")))
            if result.exit_code == 0:
                self.is_healthy = True
                return
            failed += counts
            if failed >= check.retries:
                problem = f"did not become healthy: its check `{launch.line[:200]}` {failures.ending(result)}"
                raise self.failure(problem, result)

    def failure(self, problem: str, check: Result | None = None) -> ServiceFailed:
        """Return the error for a problem, with the end of the service's output and what it was denied."""
        lines = failures.quoted("the check's output", check.stdout + check.stderr) if check else []
        lines += failures.quoted("its output", bytes(self._log))
        lines += failures.denial_lines(list(self.sandbox.denials()), "the record")
        return ServiceFailed("\n".join([f"service {self.service.name} {escape_controls(problem)}", *lines]))


def _mount(mount: Mount, scope: str) -> Tmpfs | Volume | HostFolder:
    if mount.kind == "tmpfs":
        return Tmpfs(mount.target, mount.size, mount.mode)
    if mount.kind == "volume":
        return Volume(f"{scope}/{mount.source}", mount.target, mount.is_read_only, mount.copies)
    return HostFolder(mount.source, mount.target, mount.is_read_only)


class _ResourceLimits(SandboxFeature):
    """Applies `ulimits`, as far as the caller's own hard limits allow."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def contribute(self, spec: SandboxSpec) -> SandboxSpec:
        if spec.policy.isolation != "container":
            raise HostUnsupported("`ulimits` needs the container wall", fix="remove it, or use that wall")
        wanted = {
            name: resource.getrlimit(getattr(resource, name))[1] if most < 0 else most
            for name, most in self._service.ulimits.items()
        }
        return spec.with_amendment(lambda plan: msgspec.structs.replace(plan, rlimits=wanted | plan.rlimits))
