"""What a build's commands are granted, and the fingerprint of that, under which their results are cached."""

import os
import stat
from collections.abc import Iterator

import msgspec

from immure.images.formats import Settings
from immure.policy import Policy
from immure.policy.sections.basic import Workspace
from immure.policy.sections.home import Home
from immure.runtime.task import TaskRuntime

#: The keys of a policy that cannot change what a command that succeeds has made.
_WITHOUT_EFFECT = ("agent", "purpose", "limits", "record", "quarantine", "terminal", "quiet_hosts")
#: The most granted files that are looked at to tell whether any has changed.
_MAX_GRANTED_FILES = 50_000


def for_building(policy: Policy) -> Policy:
    """Return a policy without what would put the caller's own things in an image, or take a step's files out of it."""
    labels = policy.workspace.labels if policy.workspace else ()
    return msgspec.structs.replace(
        policy,
        user=None,
        workdir=None,
        # The context takes the workspace's place, so it keeps the labels.
        workspace=Workspace(mode="empty", labels=labels) if labels else None,
        files=msgspec.structs.replace(policy.files, home=None, cache=False),
        home=Home(),
        publish=(),
        sign=False,
    )


def noting_labels(task: TaskRuntime) -> Settings:
    """Return the configuration of a step's image. It only says what the task had read by then."""
    return Settings(labels=dict.fromkeys(task.scope.tree.labels, ""))


def fingerprint(task: TaskRuntime) -> list[object] | None:
    """Describe all that a command can get from its task. Returns None if that cannot be, so nothing may be reused."""
    policy = task.policy
    if policy.files.write or policy.tools or policy.devices or policy.asks_about_hosts:
        return None
    granted = []
    for version in (each for grant in policy.files.read for each in _versions(os.path.realpath(grant.path))):
        granted.append(version)
        if version is None or len(granted) > _MAX_GRANTED_FILES:
            return None
    layers = [_described(layer.policy) for layer in task.scope.layers]
    passed = {name: os.environ.get(name) for name in policy.env.from_caller}
    return [layers, [sorted(each) for each in task.scope.dropped], passed, granted]


def _described(policy: Policy) -> dict[str, object]:
    plain = {key: value for key, value in for_building(policy).to_dict().items() if key not in _WITHOUT_EFFECT}
    return plain | {"rules": [file.digest for file in policy.rules]}


def _versions(top: str) -> Iterator[tuple[str, int, int, int] | None]:
    """Yield what changes whenever a file at or beneath `top` does, or None for one of which that cannot be known."""
    pending = [top]
    while pending:
        try:
            status = os.lstat(path := pending.pop())
            if stat.S_ISDIR(status.st_mode):
                pending += sorted(os.path.join(path, name) for name in os.listdir(path))
        except OSError:
            yield None
            return
        is_stored = stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
        yield (path, status.st_ino, status.st_size, status.st_ctime_ns) if is_stored else None
