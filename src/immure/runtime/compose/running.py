"""Start a project's services, each as soon as those that it depends on are ready."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping

from immure.errors import ImmureError, PolicyError, SandboxGone
from immure.network.topology import Topology
from immure.policy import Policy, PolicySource
from immure.runtime import failures
from immure.runtime.compose.host_files import HostFiles, grant_advice
from immure.runtime.compose.images import prepare
from immure.runtime.compose.loading import ComposeSource, load
from immure.runtime.compose.model import Condition, Project
from immure.runtime.compose.service import RunningService
from immure.runtime.features.mesh import Mesh
from immure.runtime.launch import StrPath
from immure.runtime.results import Notice
from immure.runtime.task import TaskRuntime
from immure.steps import Bell, Steps, Wait, aside
from immure.text import escape_controls


def start_project(
    task: TaskRuntime,
    source: ComposeSource,
    env: Mapping[str, str] | None = None,
    folder: StrPath | None = None,
    build: PolicySource = None,
    log: Callable[[str], None] | None = None,
) -> Steps["RunningProject"]:
    """Read a project, get its images, and wait until every service is ready. A failure leaves none running."""

    def make() -> RunningProject:
        task.require_running()
        project = load(source, task.policy, env, folder, above=task.scope.layers[1:])
        _require_grants(task, project)
        mesh = Mesh(task, project.topology())
        for notice in (*project.notices, *_unpublished(task.policy, mesh.topology)):
            task.notify(notice)
        return RunningProject(task, prepare(task, project, build, log), mesh)

    project = yield from aside(make)
    try:
        yield from project.start()
    except GeneratorExit:
        project.close()
        raise
    except BaseException:
        yield from aside(project.close)
        raise
    return project


def _require_grants(task: TaskRuntime, project: Project) -> None:
    files = HostFiles(task.policy, task.scope.layers[1:])
    for mount in (mount for service in project.services.values() for mount in service.mounts):
        if mount.kind == "bind" and not files.is_granted(mount.source):
            problem = escape_controls(f"{mount.place}: {mount.source} is a path on the host, and is not granted")
            raise PolicyError(problem, fix=grant_advice(mount.source))


def _unpublished(policy: Policy, topology: Topology) -> Iterator[Notice]:
    """Tell of ports that the file or the policy names, and that lead nowhere."""
    published = {each.port for each in policy.publish}
    for name, member in topology.members.items():
        place = topology.place(name)
        if not place.has_way_out and (lost := [*filter(place.receives, published)]):
            yield Notice("compose", f"service {name}", f"has no way out, so port {min(lost)} is not published")
        elif place.has_way_out and (closed := set(member.ports) - published):
            message = f"lists `ports`, which opens nothing on this machine; `--publish {min(closed)}` does"
            yield Notice("compose", f"service {name}", message)


class RunningProject:
    def __init__(self, task: TaskRuntime, project: Project, mesh: Mesh) -> None:
        """`project` has no build left."""
        self._task, self._mesh, self._scope = task, mesh, os.urandom(4).hex()
        self.default = project.default
        #: The threads that start services wait on `_changed`, and the caller on `_bell`.
        self._changed, self._bell = threading.Condition(), Bell()
        self._threads: list[threading.Thread] = []
        self._error: BaseException | None = None
        self._is_closing = False
        self.services = {name: RunningService(task, each, self._announce) for name, each in project.services.items()}
        for name, service in project.services.items():
            for other, condition in service.depends_on.items():
                if problem := self.services[other].why_never(condition):
                    raise PolicyError(f"service {name}: it waits for {other} with `{condition}`, which {problem}")

    def _announce(self) -> None:
        with self._changed:
            self._changed.notify_all()
        self._bell.ring()

    def start(self) -> Steps[None]:
        with self._bell.listening() as rung:
            for service in self.services.values():
                thread = threading.Thread(target=self._bring_up, args=(service,), name="immure-service", daemon=True)
                self._threads.append(thread)
                thread.start()
            while not self._is_ready():
                yield Wait((rung,), until=self._task.deadline)
                self._bell.hush(rung)

    def _is_ready(self) -> bool:
        """Return whether every service is ready. Raises once one has failed."""
        self._task.require_running()
        with self._changed:
            for service in (each for each in self.services.values() if each.is_started):
                if service.outcome and service.outcome.exit_code:
                    raise service.failure(failures.ending(service.outcome))
            if self._error:
                raise self._error
            if not all(each.is_ready for each in self.services.values()):
                return False
            for service in self.services.values():
                service.tell_of_failure()
            return True

    def _bring_up(self, service: RunningService) -> None:
        def rest(seconds: float) -> bool:
            with self._changed:
                return not self._changed.wait_for(lambda: self._is_closing or service.outcome, seconds)

        wanted = service.service.depends_on.items()
        try:
            with self._changed:
                self._changed.wait_for(lambda: self._is_closing or all(self._meets(*each) for each in wanted))
                if self._is_closing:
                    return
            service.start(self._mesh, self._scope)
            self._announce()
            service.await_health(rest)
        except BaseException as error:
            if isinstance(error, ImmureError) and not isinstance(error, failures.ServiceFailed | SandboxGone):
                error.message = f"service {service.service.name}: {error.message}"
            self._error = self._error or error
        self._announce()

    def _meets(self, name: str, condition: Condition) -> bool:
        other = self.services[name]
        if condition == "service_completed_successfully":
            return other.has_succeeded
        if condition == "service_healthy" and other.has_succeeded and other.outcome and not other.is_healthy:
            raise other.failure("exited before it became healthy")
        return other.is_healthy if condition == "service_healthy" else other.is_started

    def close(self) -> None:
        """End every service."""
        self._is_closing = True
        self._announce()
        with contextlib.ExitStack() as stack:
            # Closing a sandbox ends its health check. One that was still starting is closed once its thread has ended.
            for service in self.services.values():
                stack.callback(service.close)
            for thread in self._threads:
                if thread.is_alive():
                    stack.callback(thread.join)
            for service in self.services.values():
                stack.callback(service.close)
