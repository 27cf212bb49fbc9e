"""Carry out a `RUN`: start a sandbox on the image so far, and make an image of what its command changed."""

import contextlib
import os
from collections.abc import Iterator

import msgspec

from immure import paths
from immure.errors import HostUnsupported, ImmureError
from immure.images import built
from immure.images.dockerfile.plan import Run
from immure.images.formats import Settings
from immure.images.pull import Image
from immure.network.tls import trust
from immure.policy import Policy
from immure.policy.sections.basic import usual_limits
from immure.policy.sections.image import ImageName
from immure.runtime import failures, summary
from immure.runtime.build import copying, grants, leaks
from immure.runtime.build.reporting import BuildFailed, Log, Output
from immure.runtime.feature import SandboxFeature
from immure.runtime.features import image as image_feature
from immure.runtime.features.index_credentials import IndexCredentials
from immure.runtime.features.mounts import Mounts, Tmpfs
from immure.runtime.features.registry import start_sandbox
from immure.runtime.launch import Launch
from immure.runtime.results import Result
from immure.runtime.running import Spawned
from immure.runtime.sandbox import SandboxRuntime
from immure.runtime.task import TaskRuntime
from immure.runtime.variant import Variant
from immure.steps import block_on
from immure.text import escape_controls
from immure.walls.base import SandboxSpec
from immure.walls.plan import File, Folder, Link, Listeners, MountStep, Plan
from immure.walls.rootfs.settings import UserSettings
from immure.walls.rootfs.view import OWN_FOLDER
from immure.workspace import subordinate_ids

_SCRIPT, _GIT_SETTINGS, _WGET_SETTINGS = (f"{OWN_FOLDER}/{name}" for name in ("script", "gitconfig", "wgetrc"))
_MAX_BUNDLE = 16 << 20
#: The variables that an ordinary sandbox has and Docker's steps do not. Some come from the caller's terminal.
_NOT_IN_STEPS = ("LANG", "USER", "LOGNAME", "TZ", "TERM", "COLORTERM", "NO_COLOR")


class _StepVariant(Variant, frozen=True, kw_only=True):
    def policy_in(self, task: TaskRuntime) -> Policy:
        policy = grants.for_building(super().policy_in(task))
        return msgspec.structs.replace(policy, files=msgspec.structs.replace(policy.files, settings=False))


@contextlib.contextmanager
def changed_by(
    task: TaskRuntime,
    step: Run,
    parent: Image,
    base: ImageName | None,
    indexes: UserSettings,
    log: Log,
    made: list[Image],
) -> Iterator[Image]:
    """Provide the image that a step makes of `parent`, which was built on the image `base`.

    `indexes` has the settings that the step gets of the caller's. The image is added to `made`, even if it is refused.
    """
    copying.look_up(parent, step.user)
    settings = Settings(
        env=[f"{name}={value}" for name, value in step.env.items()], user=step.user, working_dir=step.workdir
    )
    scratch = [Tmpfs(path) for path in step.scratch_folders]
    variant = _StepVariant(
        image=base or built.name_of(parent),
        built=parent._replace(settings=settings),
        features=lambda sandbox: [Mounts(sandbox, scratch), _LikeDocker(sandbox, step, parent, indexes)],
    )
    with contextlib.ExitStack() as held:
        with contextlib.closing(start_sandbox(task, variant=variant)) as sandbox:
            _run(sandbox, step, log)
            # This comes once every process has ended, and before the sandbox's layer is removed.
            sandbox.at_close(lambda: made.append(held.enter_context(_with_changes(sandbox, parent))))
        task.require_running()
        leaks.refuse(task, made[-1], parent)
        yield made[-1]


def _run(sandbox: SandboxRuntime, step: Run, log: Log) -> None:
    root = sandbox.feature(image_feature.Image).root
    if root.obstacle and (root.account.uid or root.account.gid):
        problem = f"a step cannot run as {step.user} in a sandbox with one id: {root.obstacle.reason}"
        raise HostUnsupported(problem, fix=root.obstacle.fix)
    output = Output(log, sandbox.task.limits.output or usual_limits()["output"])
    launch = msgspec.structs.replace(Launch.of(step.argv or [_SCRIPT], None, None, None), has_no_input=True)
    process = block_on(Spawned.start(sandbox, launch, None, captures=False))
    with process.reading():
        block_on(process.write(b"", then_close=True))
        while (chunk := block_on(process.next_chunk())) is not None:
            output.add(chunk.source, chunk)
    result = block_on(process.wait(None))
    output.add("stderr", result.stderr)  # This only says why a command could not start.
    output.finish()
    said = summary.remarks(result, sandbox.limits, sandbox.task.scope.ceilings, sandbox.task.record.task, "it")
    remarks = [(message, fix and _with_policy_form(fix)) for message, fix in said]
    if result.exit_code and root.obstacle:
        remarks.append((f"it had one id, so `chown` and `su` fail: {root.obstacle.reason}", root.obstacle.fix))
    lines = [escape_controls(line) for remark in remarks for line in _lines(*remark)]
    if result.exit_code:
        raise _failure(result, list(output.tail), lines)
    for line in lines:
        log(line)


def _lines(message: str, fix: str | None) -> list[str]:
    return [f"  {message}", f"    fix: {fix}"] if fix else [f"  {message}"]


def _with_policy_form(fix: str) -> str:
    return f"{fix} (in a policy, a [[network]] entry)" if fix.startswith("--allow") and "[[" not in fix else fix


def _failure(result: Result, tail: list[str], remarks: list[str]) -> BuildFailed:
    quoted = ["  the end of its output:", *(f"    | {line}" for line in tail)] if tail else []
    ending = "was killed" if result.ended in result.limits_hit else failures.ending(result)
    message = "\n".join([f"the command {ending}", *quoted, *remarks])
    return BuildFailed(message, exit_code=result.exit_code, output=tail)


def _with_changes(sandbox: SandboxRuntime, parent: Image) -> contextlib.AbstractContextManager[Image]:
    plan = sandbox.plan
    if plan.image is None:
        raise ImmureError("the step's sandbox has no layer")
    bundles = (each.content for each in plan.mounts if isinstance(each, File) and each.target == trust.BUNDLE)
    if any(paths.read_small(plan.image.upper + trust.BUNDLE, _MAX_BUNDLE) != content for content in bundles):
        raise ImmureError(
            "it wrote to the bundle of certificate authorities, which is the sandbox's while immure opens TLS",
            fix="use `update-ca-certificates`, or grant its hosts with --pass-tls",
        )
    own = {each.target: each.to if isinstance(each, Link) else None for each in plan.mounts}
    # A settings file that the step has rewritten, as `pip config set` does, is the step's own.
    texts = sandbox.feature(_LikeDocker).settings_texts
    own |= {each.target: each.content for each in plan.mounts if isinstance(each, File) and each.content in texts}
    own.pop(plan.folder, None)
    helper = subordinate_ids.current() if plan.capabilities else None
    settings = grants.noting_labels(sandbox.task)
    tick = sandbox.task.require_running
    return built.with_changes(parent, settings, plan.image.upper, helper=helper, leave_out=own, tick=tick)


class _LikeDocker(SandboxFeature):
    """Takes out of a sandbox the comforts that would change what a step makes."""

    def __init__(self, sandbox: SandboxRuntime, step: Run, parent: Image, indexes: UserSettings) -> None:
        self._sandbox, self._step, self._parent, self._indexes = sandbox, step, parent, indexes

    def contribute(self, spec: SandboxSpec) -> SandboxSpec:
        self._git_file = spec.git_config
        self._sandbox.feature(image_feature.Image).root.fakes_owners = False
        spec = IndexCredentials(self._sandbox).contribute(spec.replace(settings=self._indexes))
        self.settings_texts = {*spec.settings.home_files.values(), *spec.settings.other_files.values()}
        return spec.with_amendment(self._amended)

    def _amended(self, plan: Plan) -> Plan:
        step = self._step
        mounts = [self._moved(each) for each in plan.mounts if not _is_comfort(each, plan.folder)]
        mounts += [File(_SCRIPT, step.script)] if step.script else []
        environment = self._environment(plan.environment)
        if bundle := environment.get("SSL_CERT_FILE"):
            # wget reads no variable for this, and installing `ca-certificates` replaces the link that it relies on.
            mounts.append(File(_WGET_SETTINGS, f"ca_certificate = {bundle}\n"))
            # Unlike WGETRC, this does no harm to whoever keeps a step's variables for later, when the file is gone.
            environment.setdefault("SYSTEM_WGETRC", _WGET_SETTINGS)
        made = {plan.folder, *(path for each in mounts for path in paths.lineage(each.target))}
        return msgspec.structs.replace(
            plan,
            mounts=tuple(sorted(mounts, key=lambda each: each.target)),
            environment=environment,
            owners=tuple(each for each in plan.owners if each[0] in made),
            listeners=plan.listeners if step.has_network else Listeners(),
        )

    def _moved(self, mount: MountStep) -> MountStep:
        """Leave /etc/gitconfig to the image, so that `git config --system` lasts."""
        return msgspec.structs.replace(mount, target=_GIT_SETTINGS) if mount.target == self._git_file else mount

    def _environment(self, usual: dict[str, str]) -> dict[str, str]:
        env = self._sandbox.policy.env
        chosen = {*self._step.env, *env.set, *(name for name in env.passed if name in os.environ)}
        variables = {name: value for name, value in usual.items() if name in chosen or name not in _NOT_IN_STEPS}
        if "HOME" not in chosen:
            variables["HOME"] = copying.look_up(self._parent, self._step.user).home or "/"
        include = {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "include.path", "GIT_CONFIG_VALUE_0": _GIT_SETTINGS}
        return include | variables


def _is_comfort(mount: MountStep, folder: str) -> bool:
    """Return whether a step makes a folder that the image lacks, or something in HOME."""
    is_needed = mount.target == folder or paths.enclosing(mount.target, ("/dev", OWN_FOLDER))
    return (isinstance(mount, Folder) and not is_needed) or "/.pki/nssdb" in mount.target
