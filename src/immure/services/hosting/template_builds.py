"""Run tenants' builds in the background, each as a task under its key's ceiling and quotas."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

import msgspec

from immure import text
from immure.errors import ImmureError
from immure.images import cache
from immure.images.formats import BadImage
from immure.images.logins import Login
from immure.policy import Policy
from immure.policy.sections.basic import usual_limits
from immure.policy.sections.image import ImageName
from immure.policy.values import Duration, Size
from immure.runtime.build import grants
from immure.runtime.delegation import Tenant, ceilings_over, limits_of, load_sites_ceiling
from immure.runtime.features.registry import start_sandbox, start_task
from immure.runtime.task import StopOrder, TaskRuntime
from immure.runtime.variant import Variant
from immure.services import web
from immure.services.hosting import start_up, template_users
from immure.services.hosting.accounts import Account, Accounts
from immure.services.hosting.library import Build, Level, Library, LogLine, Template, in_image
from immure.services.hosting.template_steps import UNFINISHED, Draft, Step
from immure.services.web import Refusal, unsupported
from immure.steps import block_on

#: A key's builds that run at once. Others wait their turn.
MAX_RUNNING = 2
#: The seconds that a build may take, unless its policy has a lower limit.
MAX_SECONDS = 3600
MAX_LOG_BYTES = 1 << 20
_CHECK_INTERVAL = 0.2


class Recipe(NamedTuple):
    base: ImageName
    login: Login
    steps: list[Step]
    is_fresh: bool
    policy: Policy
    tenant: Tenant


def policy_for_building(policy: Policy, tenant: Tenant) -> Policy:
    """Narrow a template's policy to what a build may use. Raises if the key can have no built image."""
    replace = msgspec.structs.replace
    if policy.isolation != "container":
        raise unsupported(f"building templates behind the `{policy.isolation}` wall; it needs the container wall")
    # A step that saved its environment would leave a dead placeholder in the image, so it gets only logins to indexes.
    secrets = {
        name: it for name, it in policy.secrets.items() if it.source.stored and it.source.stored.index_credential
    }
    network = tuple(replace(each, secret=tuple(it for it in each.secret if it in secrets)) for each in policy.network)
    policy = grants.for_building(in_image(policy, UNFINISHED))
    files = replace(policy.files, write=())
    policy = replace(policy, secrets=secrets, network=network, files=files, tools={}, mcp={}, devices=())
    if tenant.ceiling and tenant.ceiling.image:
        raise Refusal(403, f"this key cannot build templates: its ceiling allows only the image {tenant.ceiling.image}")
    if load_sites_ceiling():
        raise Refusal(
            403, "this server cannot build templates: the site's ceiling allows no image that it does not name"
        )
    most = limits_of([policy], ceilings_over(policy, tenant))
    seconds, disk = min(most.time or MAX_SECONDS, MAX_SECONDS), most.disk or usual_limits()["disk"]
    return replace(policy, limits=replace(policy.limits, time=Duration(seconds), disk=Size(disk)))


class Job:
    """One build, from when it is accepted until it is ready or has failed."""

    def __init__(self, account: Account, library: Library, template: Template, build: Build, recipe: Recipe) -> None:
        self.account, self.library, self.template, self.build, self._recipe = account, library, template, build, recipe
        self._task: TaskRuntime | None = None
        self._file: IO[bytes] | None = None
        #: What has stopped it, if anything has.
        self.stopped_by = ""

    def stop(self, by: str) -> None:
        self.stopped_by = self.stopped_by or by
        if self._task and not self._task.stopped:
            self._task.order_stop(StopOrder("stopped", self.stopped_by))
            self._task.abandon()

    def _log(self, message: str, level: Level = "info") -> None:
        if self._file and (self._file.tell() < MAX_LOG_BYTES or level != "info"):
            self._file.write(msgspec.json.encode(LogLine(time.time(), level, self.build.step, _plain(message))) + b"\n")
            if level == "info" and self._file.tell() >= MAX_LOG_BYTES:
                self._log(f"the log has reached {text.size(MAX_LOG_BYTES)}, and shows no more output", "warn")

    def carry_out(self) -> str:
        """Make the image, and return why that failed, if it did. This blocks."""
        with contextlib.ExitStack() as held:
            try:
                path = self.library.path(self.template, f"{self.build.id}.log")
                self._file = held.enter_context(open(path, "wb", buffering=0))
                self._make(held)
            except (ImmureError, Refusal, BadImage, OSError, ValueError) as error:
                problem = self._explained(error)
                with contextlib.suppress(OSError):
                    self._log(problem, "error")
                if self._task and self._task.is_running:
                    self._task.note("build.failed", self.template.name, step=self.build.step)
                return problem
        return ""

    def _explained(self, error: Exception) -> str:
        if self.stopped_by:
            return f"the build was stopped by {self.stopped_by}"
        step, said = self.build.step, getattr(error, "message", None) or getattr(error, "strerror", None) or str(error)
        where = f"step {step} failed: {self._recipe.steps[int(step) - 1].title}\n  " if step.isdigit() else ""
        return _plain(text.clipped(where + said.removeprefix(f"template: line {step}: "), 8000))

    def _make(self, held: contextlib.ExitStack) -> None:
        recipe, build, library = self._recipe, self.build, self.library
        self.account.disk.require_room()
        room, limits = self.account.disk.room, recipe.policy.limits
        limits = msgspec.structs.replace(limits, disk=Size(min(limits.disk or room, room)))
        policy = msgspec.structs.replace(recipe.policy, limits=limits)
        tenant = recipe.tenant._replace(template=policy)
        task = self._task = held.enter_context(contextlib.closing(start_task(policy, tenant=tenant, logs=False)))
        task.start_clock()
        task.note("template.build", self.template.name, build=build.id)
        self._log(f"FROM {recipe.base.familiar} (task {task.record.task})")
        draft = Draft(task, held, library.owner, library.path(self.template), self._log, room)
        draft.is_fresh = recipe.is_fresh

        def advance(change: Callable[..., None], *arguments: object) -> None:
            try:
                change(*arguments)
            finally:  # A step that is refused once its image is stored takes room too.
                build.images += [each.id for each in draft.made if each.id not in (*build.images, draft.image.id)]
            if draft.image.id not in build.images[-1:]:
                build.images.append(draft.image.id)
                library.save(self.template)
                library.measure()
                self.account.disk.require_room()

        advance(draft.start_from, recipe.base, recipe.login, library.layers)
        advance(draft.add_user)
        advance(draft.add_comforts)
        if not template_users.has_sudo(draft.image):
            self._log("the image has no `sudo`; once a step has installed it, `user` may use it", "warn")
        for number, step in enumerate(recipe.steps, 1):
            build.step = str(number)
            advance(draft.apply, step, number, len(recipe.steps))
        build.step = "finalize"
        advance(draft.finish)
        if build.start_up:
            self._log("trying the start command, and waiting for the ready command")
            with contextlib.closing(start_sandbox(task, variant=Variant(image=UNFINISHED, built=draft.image))) as trial:
                block_on(start_up.run(trial, build.start_up, {}))
        task.require_running()
        task.note("image.build", self.template.name, id=draft.image.id)
        cache.keep(draft.image.id, build.id)


def _plain(message: str) -> str:
    return message.encode(errors="backslashreplace").decode()


class Builds:
    def __init__(self, accounts: Accounts) -> None:
        self._accounts = accounts
        self._running: dict[Job, asyncio.Task[None]] = {}
        self._turns: dict[str, asyncio.Semaphore] = {}
        self._is_closing = False

    def start(self, job: Job) -> None:
        """Accept a build. Until it is over, it counts as one of its key's sandboxes."""
        if self._is_closing:
            raise Refusal(503, "the server is shutting down")
        with contextlib.ExitStack() as reservation:
            reservation.enter_context(job.account.sandboxes.using())
            reservation.enter_context(job.account.memory.using(job.build.memory or 0))
            job.build.status = "building"
            self._running[job] = asyncio.create_task(self._run(job, reservation.pop_all()))
        self._running[job].add_done_callback(lambda _: self._running.pop(job))

    async def _run(self, job: Job, reservation: contextlib.ExitStack) -> None:
        problem = "the server failed; its log says why"
        with reservation, _logging_faults():
            problem = await self._watch(job)
        async with job.library.turn:
            with _logging_faults():
                await asyncio.to_thread(job.library.conclude, job.template, job.build, problem)

    async def _watch(self, job: Job) -> str:
        """Carry out a build in its turn, and stop it if its key is revoked. Returns why it failed, if it did."""
        turns = self._turns.setdefault(job.library.owner, asyncio.Semaphore(MAX_RUNNING))
        async with web.running(turns.acquire()) as turn:
            while not await self._is_done(turn, job):
                if job.stopped_by:
                    return f"the build was stopped by {job.stopped_by}"
        try:
            work = asyncio.create_task(asyncio.to_thread(job.carry_out))
            while not await self._is_done(work, job):
                if job.stopped_by:
                    job.stop(job.stopped_by)  # Its task may have started since.
            return work.result()
        finally:
            turns.release()

    async def _is_done(self, work: asyncio.Task[object], job: Job) -> bool:
        await asyncio.wait([work], timeout=_CHECK_INTERVAL)
        with contextlib.suppress(OSError):
            if not self._accounts.is_valid(job.account):
                job.stop("the revocation of its key")
        return work.done()

    async def stop(self, by: str, template: Template | None = None) -> None:
        """Stop a template's builds, or all, and wait until they are over."""
        jobs = {job: task for job, task in self._running.items() if template is None or job.template is template}
        for job in jobs:
            job.stop(by)
        if jobs:
            await asyncio.wait(jobs.values())

    async def close(self) -> None:
        self._is_closing = True
        await self.stop("the server's shutdown")


@contextlib.contextmanager
def _logging_faults() -> Iterator[None]:
    try:
        yield
    except Exception:
        logging.getLogger("immure").exception("immure: a template's build did not end cleanly")
