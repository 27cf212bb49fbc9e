"""The images that a root task and its descendants use. Each name is resolved once, so all get the same digest."""

import contextlib
import threading
from typing import TYPE_CHECKING

from immure.gate import Allow, Request
from immure.images import cache, pull
from immure.images.formats import Settings
from immure.policy.sections.image import ImageName
from immure.policy.values import Label
from immure.runtime.feature import TaskFeature
from immure.runtime.task import TaskRuntime

if TYPE_CHECKING:
    from immure.runtime.sandbox import SandboxRuntime

_NAMED = Allow("policy", "the policy names this image")
_CHOSEN = Allow("policy", "the policy leaves the image to its caller")
_LABELS: tuple[Label, ...] = ("private", "untrusted")


class TreeImage(TaskFeature):
    """Pulls an image for the first sandbox of a tree that needs it, and keeps it from pruning until the root ends."""

    def __init__(self, task: TaskRuntime) -> None:
        self._holds = contextlib.ExitStack()
        self._images: dict[ImageName, pull.Image] = {}
        #: A lock for each name, so that different images are pulled at the same time.
        self._locks: dict[ImageName, threading.Lock] = {}
        #: For a task that resumes a saved state, the very image that its policy's name stood for then.
        self.pinned: cache.Name | None = None

    def get(self, asking: TaskRuntime, name: ImageName) -> pull.Image:
        """Return an image, once the gate has allowed it. Raises `PolicyError` if a policy names another."""
        if not (is_named := name == asking.policy.image):
            from immure.runtime.variant import require_image_allowed

            require_image_allowed(asking, name)
        with self._locks.setdefault(name, threading.Lock()):
            if name not in self._images:
                asking.gate.require(Request("image.load", str(name), {}), _NAMED if is_named else _CHOSEN)
                using = pull.use(
                    name,
                    pinned=self.pinned if is_named else None,
                    complete=not is_named,
                    namespace=asking.tenant.name if asking.tenant else None,
                    tick=asking.require_running,
                )
                self._images[name] = self._holds.enter_context(using)
                if asking.tenant and name.startswith(pull.BUILT):  # A template holds whatever its build has read.
                    take_labels(asking, self._images[name].settings)
            return self._images[name]

    def close(self) -> None:
        self._holds.close()


def take_labels(task: TaskRuntime, settings: Settings) -> None:
    """Label a task as the one that built an image was. It could otherwise send out what that one fetched."""
    task.scope.tree.label([label for label in _LABELS if label in (settings.labels or ())], "a cached step")


def image_of(sandbox: "SandboxRuntime", name: ImageName) -> pull.Image:
    """Return the image of a sandbox whose policy has this name for it."""
    if sandbox.variant and sandbox.variant.built:
        return sandbox.variant.built
    return sandbox.task.root.feature(TreeImage).get(sandbox.task, name)
