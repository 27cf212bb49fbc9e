"""Give pip, uv, npm and cargo a cache that lasts between runs, and belongs to one project."""

import contextlib
import os

import msgspec

from immure import state
from immure.policy.sections.basic import usual_limits
from immure.runtime.feature import SandboxFeature, TaskFeature
from immure.runtime.results import Notice
from immure.runtime.sandbox import SandboxRuntime
from immure.runtime.task import TaskRuntime
from immure.text import size
from immure.walls.base import SandboxSpec
from immure.walls.limits.disk import KeptFolder
from immure.walls.plan import Bind
from immure.walls.rootfs import user
from immure.walls.rootfs.view import OWN_FOLDER
from immure.workspace import trees
from immure.workspace.grants import resolution
from immure.workspace.packages import project_cache
from immure.workspace.user_settings.home import open_parent

#: The variable with which each tool is told of its folder in the cache.
_FOLDERS = {"PIP_CACHE_DIR": "pip", "UV_CACHE_DIR": "uv", "npm_config_cache": "npm"}
#: Cargo has no variable for its downloads alone, so this path in HOME is a link to the same path in the cache.
CARGO_FOLDER = ".cargo/registry"


class ProjectCache(TaskFeature):
    """A root task's hold on its project's cache. `KeptFolders` passes its labels, and must be opened after this."""

    def __init__(self, task: TaskRuntime, project: str) -> None:
        self._task, self.project = task, project
        self.name = project_cache.name_for(project)
        self._held = contextlib.ExitStack()

    @classmethod
    def of(cls, task: TaskRuntime) -> "ProjectCache | None":
        """Return the feature for a root task. Without a project there is none, and tenants may share a project."""
        project = resolution.workspace_path(task.policy, os.path.realpath(user.current().home))
        return cls(task, os.path.realpath(project)) if project and os.path.isdir(project) and not task.tenant else None

    def open(self) -> None:
        self._held.enter_context(project_cache.in_use(self.name))

    def close(self) -> None:
        """Empty a cache that has outgrown half of the disk limit, since it would leave later runs too little room."""
        self._held.close()
        path, most = project_cache.path_of(self.name), (self._task.limits.disk or usual_limits()["disk"]) // 2
        try:
            if not (KeptFolder(path).walk() > most and project_cache.remove(self.name)):
                return
            message = f"held more than {size(most)}, half of the disk limit, so it was emptied"
        except OSError as error:
            message = f"could not be measured or emptied: {error.strerror}; remove {path}"
        self._task.notify(Notice("packages", "the project's package cache", message))


class CacheMount(SandboxFeature):
    """Shows the cache to a sandbox of that project. It must come between `Workspace` and `HomeSettings`."""

    def __init__(self, sandbox: SandboxRuntime) -> None:
        self._task = sandbox.task

    def contribute(self, spec: SandboxSpec) -> SandboxSpec:
        cache = self._task.root.find(ProjectCache)
        if cache is None or spec.access.workspace != cache.project:
            return spec
        source = os.path.realpath(state.ensure("homes", cache.name))
        target = source if spec.policy.isolation == "process" else f"{OWN_FOLDER}/cache"
        # A workload may have put something else in the way, and that only costs it its own cache.
        with trees.open_real(source) as top, contextlib.suppress(OSError), open_parent(top, f"{CARGO_FOLDER}/index"):
            pass
        # uv would first try hard links from the cache into the project, and warn that they fail.
        variables = {name: f"{target}/{folder}" for name, folder in _FOLDERS.items()} | {"UV_LINK_MODE": "copy"}
        settings = msgspec.structs.replace(
            spec.settings,
            variables=spec.settings.variables | variables,
            home_links=spec.settings.home_links | {CARGO_FOLDER: f"{target}/{CARGO_FOLDER}"},
        )
        access = msgspec.structs.replace(spec.access, kept_cache=Bind(target, source, writable=True))
        return spec.replace(settings=settings, access=access)
