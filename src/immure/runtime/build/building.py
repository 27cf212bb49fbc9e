"""Carry out a Dockerfile's plan within a task, and reuse each step that has been done before."""

import contextlib
import json
import os
import posixpath
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol

import msgspec

from immure import state
from immure.caching import cached_property
from immure.errors import ImmureError
from immure.images import built
from immure.images.dockerfile import planning
from immure.images.dockerfile.plan import Copy, MakeFolder, Plan, Run, Stage, Step
from immure.images.formats import BadImage, Settings
from immure.images.pull import Image
from immure.policy import Policy
from immure.policy.sections.basic import usual_limits
from immure.policy.sections.image import ImageName
from immure.runtime.build import copying, grants, index_settings
from immure.runtime.build.context_files import ContextFiles
from immure.runtime.build.reporting import BuildFailed, Log
from immure.runtime.feature import TaskFeature
from immure.runtime.features.registry import start_task
from immure.runtime.features.tree_image import TreeImage, take_labels
from immure.runtime.results import Notice
from immure.runtime.task import TaskRuntime
from immure.text import escape_controls, listed
from immure.walls.rootfs import ids
from immure.walls.rootfs.settings import UserSettings

if TYPE_CHECKING:
    from immure.gate.approvals.questions import Approver

#: A release that carries out a step differently has another number, and so reuses no older result.
_VERSION = 1

_Make = Callable[[], AbstractContextManager[Image]]


class Files(Protocol):
    def select(self, step: Copy) -> tuple[list[copying.Source], str]:
        """Return a step's sources, and a text that changes whenever their content does."""


class BuildRequest(msgspec.Struct, frozen=True, kw_only=True):
    #: The context.
    folder: str
    #: What `COPY` reads in the place of `folder`.
    files: Files | None = None
    #: Whose cached steps and names these are, if not the user's own.
    namespace: str | None = None
    #: The Dockerfile's path, by default in `folder`, or else its text.
    file: str | None = None
    text: str | None = None
    target: str | None = None
    args: Mapping[str, str] = {}
    name: ImageName | None = None
    no_cache: bool = False
    #: Whether the context's credential files are copied.
    secrets: bool = False
    #: Whether a step fails rather than leave out a hidden or credential file.
    is_whole: bool = False
    #: Takes each line of progress and output, as plain text.
    log: Log | None = None


class Built(msgspec.Struct, frozen=True):
    """An image that was built."""

    #: What to give as a policy's `image`.
    name: ImageName
    id: str
    #: The id of the task whose record has the build.
    task: str


def start_build(policy: Policy, *, approver: "Approver | None" = None, logs: bool = True) -> TaskRuntime:
    """Start a task for `build_in`. The Dockerfile chooses its images, so the policy's own is dropped."""
    policy = msgspec.structs.replace(grants.for_building(policy), image=None)
    return start_task(policy, approver=approver, logs=logs)


def build(request: BuildRequest, policy: Policy, approver: "Approver | None" = None) -> Built:
    """Build an image in a task of its own."""
    with contextlib.closing(start_build(policy, approver=approver)) as task:
        return build_in(task, request)


def build_in(task: TaskRuntime, request: BuildRequest) -> Built:
    """Build an image under a running task's grants."""
    if request.name:
        built.require_nameable(request.name)
    if not os.path.isdir(request.folder):
        raise ImmureError(f"{escape_controls(request.folder)} is not a folder", fix="name the build's context")
    task.refuse_leaks(request.args)
    task.start_clock()
    with contextlib.ExitStack() as held:
        builder = Builder(task, request, held)
        image = builder.carry_out(builder.plan())
        task.require_running()
        if request.name:
            built.tag(image, request.name, request.namespace)
        name = request.name or built.name_of(image)
        task.note("image.build", str(name), id=image.id)
        task.feature(_HeldImages).locks.enter_context(held.pop_all())
    return Built(name, image.id, task.record.task)


class _HeldImages(TaskFeature):
    """Keeps what a task has built from being pruned until it ends."""

    def __init__(self, task: TaskRuntime) -> None:
        self.locks = contextlib.ExitStack()

    def close(self) -> None:
        self.locks.close()


class _NotReusable(Exception):
    """Carries a step's image past the cache."""


class Builder:
    """Makes images step by step. `held` keeps each from being pruned."""

    def __init__(self, task: TaskRuntime, request: BuildRequest, held: contextlib.ExitStack) -> None:
        self._task, self._request, self._held = task, request, held
        self._log = request.log or (lambda line: None)
        self._file = request.file or os.path.join(request.folder, "Dockerfile")
        self._disk = task.limits.disk or usual_limits()["disk"]
        #: Each finished stage's image, and the image of a registry's that it started from, by its index.
        self._stages: dict[int, tuple[Image, ImageName | None]] = {}
        #: The present step's number, how many there are, and the bytes that they have added so far.
        self._number = self._total = self._added = 0
        #: The images that steps have added to the cache, even those that were then refused.
        self.made: list[Image] = []

    def plan(self) -> Plan:
        request = self._request

        def settings_of(name: ImageName) -> Settings:
            return self._load(name).settings

        target, args = request.target, request.args
        if request.text is not None:
            return planning.plan_text(request.text, "Dockerfile", settings_of, target=target, arguments=args)
        return planning.plan_file(self._file, settings_of, target=target, arguments=args, context=request.folder)

    def _load(self, name: ImageName) -> Image:
        return self._task.root.feature(TreeImage).get(self._task, name)

    def carry_out(self, plan: Plan) -> Image:
        steps = [step for stage in plan.stages for step in stage.steps]
        self._total = len(steps)
        self._prepare(steps)
        if plan.unused_arguments:
            unused = escape_controls(listed(plan.unused_arguments, 5))
            self._task.notify(Notice("argument", "no ARG", f"declares the build argument {unused}"))
        for stage in plan.stages:
            self._stages[stage.index] = self._stage(stage)
        last = plan.stages[-1]
        return self._held.enter_context(built.with_settings(self._stages[last.index][0], last.settings))

    def _prepare(self, steps: list[Step]) -> None:
        """Refuse what cannot be done, and pull every image now, so that no step can choose what is pulled."""
        wall = self._task.policy.isolation
        for step in steps:
            if isinstance(step, Run) and wall != "container":
                raise step.origin.error(f"RUN needs the container wall, not `{wall}`", fix="add --isolation container")
        for step in steps:
            if isinstance(step, Copy) and isinstance(step.source, ImageName):
                self._load(step.source)

    def _stage(self, stage: Stage) -> tuple[Image, ImageName | None]:
        self._log(stage.origin.text)
        if isinstance(stage.base, int):
            image, base = self._stages[stage.base]
        elif base := stage.base:
            image = self._load(base)
        else:
            image = self._held.enter_context(built.with_settings(None, Settings()))
        for step in stage.steps:
            self._number += 1
            try:
                title = f"[{self._number}/{self._total}] {step.origin.text}"
                image = self.step(step, image, base, title, fresh=self._request.no_cache)
            except (ImmureError, BadImage, OSError, ValueError) as error:
                raise self._failure(step, error) from None
        return image, base

    def step(self, step: Step, parent: Image, base: ImageName | None, title: str, *, fresh: bool) -> Image:
        """Return what a step makes of `parent`, which was built on `base`. With `fresh`, no earlier result is used."""
        policy, began = self._task.policy, time.monotonic()
        #: What has been said of this step so far.
        said: set[str] = set()

        def say(remark: str) -> None:
            if remark not in said:
                said.add(remark)
                self._log(title + remark)

        def waiting() -> None:
            self._task.require_running()
            say(" (waiting for another build)")

        def make() -> AbstractContextManager[Image]:
            say("")
            image = self._held.enter_context(work())
            self.made.append(image)
            self._charge(image, parent)
            if inputs is None or self._task.policy is not policy:  # `immure allow` may have widened the task.
                raise _NotReusable(image)
            return contextlib.nullcontext(image)

        with contextlib.ExitStack() as files:
            inputs, work = self._work(step, parent, base, files)
            fields = msgspec.to_builtins(step, enc_hook=str) | {"origin": None}
            key = json.dumps([_VERSION, parent.id, fields, inputs], sort_keys=True, default=str)
            cached = built.step(key, make, namespace=self._request.namespace, fresh=fresh, on_wait=waiting)
            try:
                image = self._held.enter_context(make() if inputs is None else cached)
            except _NotReusable as made:
                image = made.args[0]
        take_labels(self._task, image.settings)
        if is_cached := "" not in said:
            say(" (cached)")
        elif (seconds := time.monotonic() - began) >= 1:
            self._log(f"  done in {seconds:.1f} s")
        self._task.note("build.step", step.origin.text, line=step.origin.line, id=image.id, cached=is_cached)
        return image

    def _charge(self, image: Image, parent: Image) -> None:
        """Count a step's layer towards the disk limit, which is for all the steps together."""
        if image.layers[0] != parent.layers[0]:
            self._added += image.layers[0].facts.written
        if self._added > self._disk:
            raise copying.over_the_limit(self._disk)

    def _work(
        self, step: Step, parent: Image, base: ImageName | None, files: contextlib.ExitStack
    ) -> tuple[object, _Make]:
        """Return what a step's result depends on beside its text and its parent, or None, and how to make it."""
        if isinstance(step, MakeFolder):
            return (), lambda: built.with_entries(parent, Settings(), copying.new_folders(parent, step))
        if isinstance(step, Run):
            granted, indexes = grants.fingerprint(self._task), index_settings.collect(self._task)
            # With one id, a command that ignores the failure of `chown` makes something else.
            inputs = granted and [granted, msgspec.to_builtins(indexes), ids.find() is not None]
            return inputs, lambda: self._run(step, parent, base, indexes)
        digests, sources = self._sources(step, files)
        return digests, lambda: self._copy(step, parent, sources())

    def _run(
        self, step: Run, parent: Image, base: ImageName | None, indexes: UserSettings
    ) -> AbstractContextManager[Image]:
        from immure.runtime.build import running

        return running.changed_by(self._task, step, parent, base, indexes, self._log, self.made)

    @contextlib.contextmanager
    def _copy(self, step: Copy, parent: Image, sources: list[copying.Source]) -> Iterator[Image]:
        from immure.runtime.build import archives

        settings = grants.noting_labels(self._task) if step.checksum else Settings()
        entries = copying.copied(parent, step, sources, self._disk)
        with contextlib.closing(entries), contextlib.ExitStack() as held:
            with archives.reading() if step.unpacks else contextlib.nullcontext():
                making = built.with_entries(parent, settings, entries, tick=self._task.require_running)
                image = held.enter_context(making)
            yield image

    @cached_property
    def _context(self) -> Files:
        if self._request.files:
            return self._request.files
        request = self._request
        files = ContextFiles(self._task, request.folder, self._file, secrets=request.secrets, is_whole=request.is_whole)
        self._held.callback(files.close)
        return files

    def _sources(self, step: Copy, files: contextlib.ExitStack) -> tuple[object, Callable[[], list[copying.Source]]]:
        inline = [copying.inline_source(each) for each in step.inline_files]
        if step.source is not None:
            image = self._stages[step.source][0] if isinstance(step.source, int) else self._load(step.source)
            return image.id, lambda: [*copying.sources_in(image, step.paths), *inline]
        if step.checksum:
            return grants.fingerprint(self._task), lambda: [self._download(step.urls[0], step.checksum, files)[0]]
        local, digest = self._context.select(step) if step.paths else ([], "")
        # Without a checksum, only fetching a URL tells whether what it holds has changed.
        fetched = [self._download(url, None, files) for url in step.urls]
        return [digest, *(each for _, each in fetched)], lambda: [*local, *(each for each, _ in fetched), *inline]

    def _download(self, url: str, checksum: str | None, files: contextlib.ExitStack) -> tuple[copying.Source, str]:
        import urllib.parse

        from immure.runtime.build import downloads

        file = files.enter_context(tempfile.TemporaryFile(dir=state.ensure("images")))  # noqa: SIM115
        digest = downloads.fetch(self._task, url, file, self._disk)
        if checksum not in (None, digest):
            raise ImmureError(f"the file's digest is {digest}, and --checksum says {checksum}")
        name = posixpath.basename(urllib.parse.unquote(urllib.parse.urlsplit(url).path))
        return copying.file_source("" if name in (".", "..") else name, file, 0o600), digest

    def _failure(self, step: Step, error: Exception) -> BuildFailed:
        origin = step.origin
        if isinstance(error, BuildFailed):
            problem, details = error.message, error
        else:
            said = getattr(error, "message", None) or getattr(error, "strerror", None) or str(error)
            problem, details = escape_controls(said.removeprefix(f"{origin}: ")), BuildFailed()
        self._task.note("build.failed", origin.text, line=origin.line)
        return BuildFailed(
            f"{origin}: step {self._number} failed: {origin.text}\n  {problem}",
            fix=getattr(error, "fix", None),
            step=self._number,
            line=origin.line,
            exit_code=details.exit_code,
            output=details.output,
        )
