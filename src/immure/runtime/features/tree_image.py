"""The image that a root task and all its descendants share. Its name is resolved once, so all use the same digest."""

import contextlib
import threading

from immure.gate import Allow, Request
from immure.images import cache, pull
from immure.policy.sections.image import ImageName
from immure.runtime.feature import TaskFeature
from immure.runtime.task import TaskRuntime

_NAMED = Allow("policy", "the policy names this image")


class TreeImage(TaskFeature):
    """Pulls the image for the first sandbox of a tree, and keeps it from pruning until the root task ends."""

    def __init__(self, task: TaskRuntime) -> None:
        self._lock = threading.Lock()
        self._holds = contextlib.ExitStack()
        self._image: pull.Image | None = None
        #: For a task that resumes a saved state, the very image that its name stood for then.
        self.pinned: cache.Name | None = None

    def get(self, asking: TaskRuntime, name: ImageName) -> pull.Image:
        with self._lock:
            if self._image is None:
                asking.gate.require(Request("image.load", str(name), {}), _NAMED)
                self._image = self._holds.enter_context(pull.use(name, pinned=self.pinned, tick=asking.require_running))
            return self._image

    def close(self) -> None:
        self._holds.close()
