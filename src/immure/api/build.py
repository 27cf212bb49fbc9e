"""Build an image from Python."""

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from immure.policy.model import PolicySource, as_policy
from immure.policy.sections.image import read_name
from immure.walls.diagnosis import require_linux

if TYPE_CHECKING:
    from immure.gate.approvals.questions import Approver
    from immure.runtime.build.building import Built
    from immure.runtime.launch import StrPath


def build_image(
    folder: "StrPath",
    name: str | None = None,
    *,
    policy: PolicySource = None,
    file: "StrPath | None" = None,
    target: str | None = None,
    args: Mapping[str, str] | None = None,
    no_cache: bool = False,
    secrets: bool = False,
    approver: "Approver | None" = None,
    log: Callable[[str], None] | None = None,
) -> "Built":
    """Build the Dockerfile in `folder`, or at `file`. Each `RUN` has the grants and limits of `policy`, and no others.

    `log` is given each line of progress and output. Credential files in `folder`, such as `.env`, are left out unless
    `secrets`. Raises `BuildFailed` if a step fails. Of many threads or processes that ask at once, one does each step.
    """
    require_linux()
    from immure.runtime.build import building

    if not all(isinstance(each, str) for pair in (args or {}).items() for each in pair):
        raise TypeError("the names and values in `args` must be str")
    request = building.BuildRequest(
        folder=os.fspath(folder),
        file=None if file is None else os.fspath(file),
        target=target,
        args=dict(args or {}),
        name=None if name is None else read_name(name),
        no_cache=no_cache,
        secrets=secrets,
        log=log,
    )
    return building.build(request, as_policy(policy), approver)
