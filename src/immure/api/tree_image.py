"""A task tree's image, which keeps one digest throughout."""

import contextlib
import threading
from collections.abc import Callable

from immure.gate import Allow, Gate, Request
from immure.images import pull
from immure.policy.image import ImageName

_NAMED = Allow("policy", "the policy names this image")


class TreeImage:
    """Pulled for the first sandbox of the tree, and kept from pruning until `close`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holds = contextlib.ExitStack()
        self._image: pull.Image | None = None

    def get(self, gate: Gate, require_running: Callable[[], None], name: ImageName) -> pull.Image:
        with self._lock:
            if self._image is None:
                gate.require(Request("image.load", str(name), {}), _NAMED)
                self._image = self._holds.enter_context(pull.use(name, tick=require_running))
            return self._image

    def close(self) -> None:
        self._holds.close()
