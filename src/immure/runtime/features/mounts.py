"""Mount more over an image, as a container's options do: private folders, shared volumes and granted host paths."""

import os
import threading
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from immure import paths, state
from immure.errors import PolicyError
from immure.inside.files import credentials
from immure.runtime.feature import SandboxFeature, TaskFeature
from immure.runtime.features.workspace import Workspace
from immure.runtime.results import Notice
from immure.runtime.sandbox import SandboxRuntime
from immure.runtime.task import TaskRuntime
from immure.walls import plan
from immure.walls.base import SandboxSpec
from immure.workspace import subordinate_ids, trees
from immure.workspace.grants.layout import Layout


class Tmpfs(NamedTuple):
    """An empty private folder in memory. With a `size` or without, it counts towards the sandbox's limits."""

    target: str
    size: int | None = None
    mode: int | None = None


class Volume(NamedTuple):
    """A folder that the task's sandboxes share by its name. With `copies`, an empty one gets the image's content."""

    name: str
    target: str
    read_only: bool = False
    copies: bool = True


class HostFolder(NamedTuple):
    """A granted folder or file of the host's, at another path. It is writable only as far as its grant is."""

    source: str
    target: str
    read_only: bool = False


class Volumes(TaskFeature):
    """Keeps a task's volumes until it ends. They lie beside its layers, so they too are removed after a crash."""

    def __init__(self, task: TaskRuntime) -> None:
        self._task = task
        self._holder = f"{os.path.realpath(state.ensure(state.LAYERS))}/{task.record.task}.volumes"
        self._folders: dict[str, str] = {}
        self._lock = threading.Lock()

    def folder(self, name: str) -> str:
        with self._lock:
            if name not in self._folders:
                os.makedirs(self._holder, 0o700, exist_ok=True)
                os.mkdir(folder := f"{self._holder}/{len(self._folders)}")
                os.chmod(folder, 0o755)
                self._folders[name] = folder
            return self._folders[name]

    def close(self) -> None:
        try:
            if self._folders and self._task.stopped == "quarantined":
                self._copy_as_evidence()
        finally:
            subordinate_ids.remove(self._holder)

    def _copy_as_evidence(self) -> None:
        from immure.runtime import quarantine

        name = f"{quarantine.FOLDER}/volumes"
        try:
            with (
                trees.open_real(self._holder) as holder,
                quarantine.EvidenceFolder(f"{self._task.record.folder}/{name}") as kept,
            ):
                if helper := subordinate_ids.find():
                    helper.reclaim(holder)
                for volume, folder in self._folders.items():
                    kept.list(volume=volume, folder=os.path.basename(folder))
                    kept.take(holder, os.path.basename(folder))
            self._task.note("evidence", name, **kept.summary())
        except OSError as error:
            self._task.notify(Notice("evidence", name, f"is incomplete: {error.strerror}"))


class Mounts(SandboxFeature):
    def __init__(
        self,
        sandbox: SandboxRuntime,
        mounts: Sequence[Tmpfs | Volume | HostFolder] = (),
        *,
        shm_size: int | None = None,
        read_only: bool = False,
    ) -> None:
        """With `read_only`, nothing can be written but the mounts."""
        self._sandbox, self._is_read_only = sandbox, read_only
        self._mounts = [Tmpfs("/dev/shm", shm_size), *mounts] if shm_size else mounts

    def contribute(self, spec: SandboxSpec) -> SandboxSpec:
        added = tuple(self._step(mount, number) for number, mount in enumerate(self._mounts))
        spec = spec.replace(access=msgspec.structs.replace(spec.access, added=added))
        return spec.with_amendment(_with_read_only_root) if self._is_read_only else spec

    def _step(self, mount: Tmpfs | Volume | HostFolder, number: int) -> plan.MountStep:
        if isinstance(mount, Tmpfs):
            mode = 0o1777 if mount.mode is None else mount.mode
            return plan.Scratch(mount.target, f"tmpfs-{number}", mode, mount.size)
        if isinstance(mount, Volume):
            source = self._sandbox.task.feature(Volumes).folder(mount.name)
            return plan.Volume(mount.target, source, writable=not mount.read_only, copies=mount.copies)
        return _second_place(mount, self._sandbox.feature(Workspace).layout)


def _second_place(mount: HostFolder, layout: Layout) -> plan.MountStep:
    source, access = os.path.realpath(mount.source), layout.access
    if not paths.enclosing(source, access.all_grants()):
        raise PolicyError(f"cannot mount {mount.source}, which is not granted", fix=f"add `--read {source}`")
    if paths.enclosing(source, {*access.hidden, *layout.hidden}):
        raise PolicyError(f"cannot mount {mount.source}, which is hidden")
    if not os.path.exists(source):
        raise PolicyError(f"cannot mount {mount.source}, which does not exist", fix="create it first")
    is_writable = access.writes(source) and not mount.read_only
    if os.path.isdir(source):
        return plan.Alias(mount.target, source, is_brokered=is_writable)
    # A file's mount would not follow the stand-in that covers it, or the broker when that replaces it.
    is_covered = source in layout.protection.credentials or credentials.format_of(os.path.basename(source))
    if is_covered and mount.read_only and access.writes(source):
        problem = f"cannot mount the credential file {mount.source} read-only, since its grant is writable"
        raise PolicyError(problem, fix=f"add `--read {source}`, or mount its folder")
    if is_covered or is_writable or not os.path.isfile(source):
        return plan.Link(mount.target, source)
    return plan.Alias(mount.target, source)


def _with_read_only_root(planned: plan.Plan) -> plan.Plan:
    return msgspec.structs.replace(planned, image=planned.image and msgspec.structs.replace(planned.image, places=()))
