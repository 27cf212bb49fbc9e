"""What the blocking and the asyncio API share."""

import atexit
import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

from immure.api.lifetime import Lifetime, StopOrder
from immure.api.result import Notice
from immure.errors import name_shortage
from immure.policy.model import Policy, PolicySource, as_policy
from immure.walls.diagnosis import require_linux

if TYPE_CHECKING:
    from immure.api.operations import Operations
    from immure.gate.questions import Approver
    from immure.record.signing import Signer

F = TypeVar("F", bound=Callable[..., Any])

#: The most that `files.read` returns unless it is given another `limit`.
MAX_READ = 256 << 20

_with_sandboxes: "weakref.WeakSet[Lifetime]" = weakref.WeakSet()


class TaskHandle:
    def __init__(
        self,
        policy: PolicySource = None,
        *,
        approver: "Approver | None" = None,
        signers: "Sequence[Signer] | None" = None,
    ) -> None:
        """`approver` is asked whenever this task or a descendant needs approval. It may be sync or async.

        `signers` sign their records, in place of the state folder's own keys.
        """
        self._hold(Lifetime(as_policy(policy), approver=approver, signers=signers), None)

    def _hold(self, lifetime: Lifetime, parent: Self | None) -> None:
        self._lifetime = lifetime
        self._parent = parent  # A task ends when nothing refers to it.
        self._tools: dict[str, object] = {}
        weakref.finalize(self, lifetime.abandon)

    @overload
    def tool(self, function: F, /, *, name: str | None = None, ambient: Collection[str] = ()) -> F: ...

    @overload
    def tool(self, /, *, name: str | None = None, ambient: Collection[str] = ()) -> Callable[[F], F]: ...

    def tool(
        self, function: Callable[..., Any] | None = None, /, *, name: str | None = None, ambient: Collection[str] = ()
    ) -> Callable[..., Any]:
        """The function behind the gate, with the same signature and docstring. A refused call raises `Denied`.

        It is granted by `name`, by default its own. `ambient` names the parameters that the model does not choose,
        such as a connection: they are passed as they are, and are neither checked nor recorded.
        """
        if function is None:
            return functools.partial(self.tool, name=name, ambient=ambient)
        from immure.tools.guard import Offered, guard

        guarded = guard(function, self._lifetime.tool_owner(keeps=self), name, ambient)
        self._lifetime.tools[guarded.__name__] = self._tools[guarded.__name__] = Offered(function, ambient)
        return guarded

    def delegate(self, policy: PolicySource = None) -> Self:
        """A child task with only the grants that `policy` lists, under all of this one's restrictions and labels."""
        child = type(self).__new__(type(self))
        child._hold(self._lifetime.delegate(policy), self)
        return child

    def narrow(
        self,
        policy: PolicySource = None,
        *,
        drop_tools: Iterable[str] = (),
        drop_hosts: Iterable[str] = (),
        drop_secrets: Iterable[str] = (),
    ) -> None:
        """Keep only what `policy` lists, or give up what is named: at once, for good, and for its children too."""
        from immure.api.narrowing import narrow

        self._lifetime.require_running()
        narrow(self._lifetime, policy, drop_tools, drop_hosts, drop_secrets)

    def _order_stop(self, *, quarantine: bool) -> None:
        self._lifetime.order_stop(StopOrder("quarantined" if quarantine else "stopped", "its caller"))

    @property
    def labels(self) -> frozenset[str]:
        """Those of its whole tree. They only accumulate."""
        return self._lifetime.scope.tree.labels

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


def prepare_ahead(count: int = 2) -> contextlib.AbstractContextManager[None]:
    """Within this block, keep `count` walls built for the sandboxes that this process starts next. None is reused."""
    require_linux()
    from immure.walls import spares

    if type(count) is not int or not 1 <= count <= spares.MOST:
        raise ValueError(f"`count` is a whole number from 1 to {spares.MOST}")
    return spares.keeping(count)


def operations_of(task: Lifetime) -> "Operations":
    """Start a sandbox. What that needs is imported only now, so that the rest works on any system."""
    require_linux()
    from immure.api.operations import Operations
    from immure.api.session import Session

    _close_before_the_launcher()
    _with_sandboxes.add(task)
    try:
        return Operations(Session.open(task))
    except OSError as error:
        name_shortage(error)
        raise


@functools.cache
def _close_before_the_launcher() -> None:
    """Exit handlers run last first. The launcher's, registered on import, removes the cgroups that closing reads."""
    atexit.register(_close_all)


def _close_all() -> None:
    with contextlib.ExitStack() as stack:
        for task in list(_with_sandboxes):
            stack.callback(task.close)
