"""How one sandbox differs from the others of its task, as a compose file's service or a step of a build does."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from immure.errors import PolicyError
from immure.policy import Limits, Policy
from immure.policy.sections.image import ImageName, ImagePath, ImageUser
from immure.policy.values import Variables
from immure.runtime import delegation
from immure.runtime.feature import SandboxFeature
from immure.runtime.task import TaskRuntime

if TYPE_CHECKING:
    from immure.images.pull import Image


class Variant(msgspec.Struct, frozen=True, kw_only=True):
    """A sandbox's own image, user, folder, variables and limits. It has its task's grants, and can add none."""

    image: ImageName
    #: An image that was built on `image`, and is used in its place. The caller keeps it from being pruned.
    built: "Image | None" = None
    #: The name by which the record and `immure exec` know the sandbox. A fork has none.
    service: str | None = None
    user: ImageUser | None = None
    #: With False, `sudo` and other set-id programs gain nothing, even where the policy would let them.
    allows_set_id: bool = True
    workdir: ImagePath | None = None
    #: These override the image's variables, and the policy's override these.
    env: Mapping[str, str] = {}
    #: Each counts only if it is lower than the task's.
    limits: Limits = Limits()
    #: Gives the further features of a `SandboxRuntime`. It is called again for one that a fork or a rollback starts.
    features: Callable[[Any], Iterable[SandboxFeature]] = lambda sandbox: ()

    def policy_in(self, task: TaskRuntime) -> Policy:
        """Return the policy of such a sandbox of this task. Raises `PolicyError` if the task may not have one."""
        require_image_allowed(task, self.image)
        policy, replace = task.policy, msgspec.structs.replace
        taken = {*policy.secrets, *(name for name in policy.env.passed if name in os.environ)}
        variables = {name: value for name, value in self.env.items() if name not in taken} | policy.env.set
        own_limits = Policy(limits=replace(self.limits, time=None))
        try:
            varied = replace(
                policy,
                image=self.image,
                user=self.user or policy.user,
                workdir=self.workdir or policy.workdir,
                env=replace(policy.env, set=Variables(variables)),
                limits=delegation.limits_of([own_limits, *task.scope.policies], task.scope.ceilings),
            )
            varied.__post_init__()
        except ValueError as error:
            raise PolicyError(f"{policy.source or 'policy'}: {error}") from None
        return varied


def require_image_allowed(task: TaskRuntime, image: ImageName) -> None:
    """Raise unless every ceiling and policy of the task names this image. A root task's own may instead name none."""
    for layer in reversed(task.scope.layers):
        if layer.policy.image == image:
            continue
        if layer.is_ceiling or task.parent:
            whose = f"the ceiling {layer.policy.source}" if layer.is_ceiling else "the parent task"
            raise PolicyError(f"image: {whose} does not have the image {image}")
        if layer.policy.image:
            problem = f"image: the task's policy allows only the image {layer.policy.image}, and not {image}"
            raise PolicyError(problem, fix="leave `image` out of the policy")
