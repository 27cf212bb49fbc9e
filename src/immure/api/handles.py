"""What the blocking and the asyncio API share."""

import atexit
import contextlib
import functools
import weakref
from typing import TYPE_CHECKING

from immure.api.lifetime import Lifetime
from immure.api.result import Notice
from immure.policy.model import Policy, PolicySource, as_policy
from immure.walls.diagnosis import require_linux

if TYPE_CHECKING:
    from immure.api.operations import Operations

#: The most that `files.read` returns unless it is given another `limit`.
MAX_READ = 256 << 20

_with_sandboxes: "weakref.WeakSet[Lifetime]" = weakref.WeakSet()


class TaskHandle:
    def __init__(self, policy: PolicySource = None) -> None:
        self._lifetime = Lifetime(as_policy(policy))
        weakref.finalize(self, self._lifetime.abandon)

    @property
    def id(self) -> str:
        return self._lifetime.record.task

    @property
    def policy(self) -> Policy:
        return self._lifetime.policy

    @property
    def notices(self) -> tuple[Notice, ...]:
        """What the user should know. Guarded paths are checked when a sandbox closes, so look after that."""
        return tuple(self._lifetime.notices)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"


def operations_of(task: Lifetime) -> "Operations":
    """Start a sandbox. What that needs is imported only now, so that the rest works on any system."""
    require_linux()
    from immure.api.operations import Operations
    from immure.api.session import Session

    _close_before_the_launcher()
    _with_sandboxes.add(task)
    return Operations(Session.open(task))


@functools.cache
def _close_before_the_launcher() -> None:
    """Exit handlers run last first. The launcher's, registered on import, removes the cgroups that closing reads."""
    atexit.register(_close_all)


def _close_all() -> None:
    with contextlib.ExitStack() as stack:
        for task in list(_with_sandboxes):
            stack.callback(task.close)
