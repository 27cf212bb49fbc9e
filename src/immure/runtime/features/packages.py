"""When a package manager starts in a sandbox, copy in the project's packages from the caller's cache on the host."""

import contextlib
import os
import posixpath
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from immure import paths
from immure.inside.files.programs import PACKAGE_MANAGERS
from immure.runtime.feature import SandboxFeature
from immure.runtime.features.user_settings import tell_of
from immure.runtime.launch import Launch
from immure.runtime.results import Notice
from immure.runtime.sandbox import SandboxRuntime
from immure.walls.base import SandboxSpec
from immure.walls.rootfs import user
from immure.workspace import trees
from immure.workspace.user_settings.reader import Omission

if TYPE_CHECKING:
    from immure.workspace.packages.locked import Cache

#: Each program's cache that is never copied in, because nothing proves which parts of it are this project's.
_DOWNLOADS = {
    "mvn": ".m2/repository",
    "mvnw": ".m2/repository",
    "gradle": ".gradle/caches",
    "gradlew": ".gradle/caches",
}
_BUILD_CACHES = {"go": ".cache/go-build", "ccache": ".cache/ccache"}
#: The most versions of lock files for which one sandbox is given packages. A workload could make any number.
_MAX_LOCKS = 64


class Packages(SandboxFeature):
    """Copies a lock file's packages into a sandbox's HOME. It must come after `Workspace`, which sets `access`."""

    def __init__(self, sandbox: SandboxRuntime) -> None:
        self._sandbox = sandbox
        self._lock = threading.Lock()
        #: The caches that the user has been told of, and the versions of lock files whose packages were copied.
        self._done: set[object] = set()
        self._is_wanted = False

    def contribute(self, spec: SandboxSpec) -> SandboxSpec:
        self._access = access = spec.access
        self._home = os.path.realpath(user.current().home)
        takes_settings = all(layer.policy.files.settings for layer in self._sandbox.task.scope.layers)
        self._is_wanted = bool(takes_settings and access.workspace and not (access.is_tenants or spec.policy.image))
        return spec

    def command_starting(self, launch: Launch) -> None:
        folder = posixpath.normpath(posixpath.join(self._sandbox.plan.folder, launch.cwd))
        self.prepare_for(posixpath.basename(launch.argv[0]), folder)

    def prepare_for(self, program: str, folder: str) -> None:
        """Prepare HOME for a program that is about to start in a folder. The workload chose both."""
        if not self._is_wanted or program not in PACKAGE_MANAGERS:
            return
        from immure.workspace.packages import locked

        with self._lock:
            if program in _DOWNLOADS:  # With no network either, the build is sure to fail.
                self._tell_of_missing(_DOWNLOADS[program], is_repeated=not self._sandbox.task.policy.network)
            if program in _BUILD_CACHES:
                self._tell_of_missing(_BUILD_CACHES[program], is_repeated=False)
            if program in locked.CACHES:
                self._supply(locked.CACHES[program], os.path.normpath(folder))

    def _tell_of_missing(self, name: str, *, is_repeated: bool) -> None:
        """Tell the user, once, that the cache `name` in their HOME is not in the sandbox."""
        access, store = self._access, f"{self._home}/{name}"
        if store in self._done or access.kept_home or not paths.exists(store) or paths.enclosing(store, access.grants):
            return
        self._done.add(store)
        message = (
            "is not shown, since it holds other projects' code too; "
            "with `--home NAME`, what one run downloads or builds stays for the next"
        )
        tell_of(self._sandbox, Omission(store, message, is_repeated=is_repeated))

    def _supply(self, cache: "Cache", folder: str) -> None:
        """Copy in the cached packages that the nearest lock file at or above `folder` names."""
        from immure.workspace.packages import supply

        access = self._access
        within = (each for each in paths.lineage(folder) if paths.within(each, access.workspace or ""))
        project = next((each for each in within if paths.exists(f"{each}/{cache.lock_file}")), None)
        if project is None or len(self._done) >= _MAX_LOCKS:
            return
        lock_file = f"{project}/{cache.lock_file}"
        store = cache.on_host(self._home)
        version = lock_file, paths.stamp(lock_file)
        if version in self._done or not os.path.isdir(store):
            return
        self._done.add(version)
        try:
            with self._open_home(is_for_cargo=cache.lock_file == "Cargo.lock") as home:
                count = 0 if home is None else supply.copy(cache, project, store, home, access.hidden)
        except OSError as error:
            message = f"names packages in {store} that could not all come in: {error.strerror}"
            self._sandbox.task.notify(Notice("packages", lock_file, f"{message}; `--home NAME` puts HOME on disk"))
            return
        if count:
            notice = Notice("packages", lock_file, f"names packages in {store}, so {count:,} files were copied in")
            self._sandbox.task.notify(notice, aloud=False)

    @contextlib.contextmanager
    def _open_home(self, *, is_for_cargo: bool) -> Iterator[int | None]:
        """Open the sandbox's own HOME. Gives None if the sandbox uses the caller's HOME, or has ended.

        If the project has a cache, cargo's part of HOME is in that.
        """
        cache = self._access.kept_cache
        if kept := cache.source if cache and is_for_cargo else self._access.kept_home:
            with trees.open_real(kept) as home:
                yield home
            return
        with self._sandbox.init.handle("scratch") as scratch:
            if scratch is None or trees.status_of(scratch, "home") is None:
                yield None
                return
            with trees.open_folder(scratch, "home") as home:
                yield home
