"""The task behind `Sandbox.connect`, which another process supervises."""

import weakref
from typing import TYPE_CHECKING, NoReturn

from immure.api.base import TaskHandle
from immure.errors import ImmureError
from immure.policy import Policy
from immure.runtime.results import Notice
from immure.runtime.supervisor import Supervisor
from immure.walls.diagnosis import require_linux

if TYPE_CHECKING:
    from immure.runtime.connected.operations import ConnectedOperations


class ConnectedHandle(TaskHandle):
    """Closing this, or dropping it, ends only the commands and cells that were started through it."""

    def __init__(self, name: str, sandbox: int | str | None) -> None:
        require_linux()
        from immure.runtime.connected.link import Link

        self._link = Link(name, sandbox)
        weakref.finalize(self, self._link.close, patience=0)

    @property
    def _runtime(self) -> NoReturn:  # type: ignore[override]
        raise self._not_ours()

    def _not_ours(self) -> ImmureError:
        return ImmureError(
            f"only the process that supervises task {self.id} can do this, and not a connected handle",
            fix="do it in the program that made the task, or make a `Task` of your own",
        )

    def _open_sandbox(self) -> "ConnectedOperations":
        from immure.runtime.connected.operations import ConnectedOperations

        self._link.open()
        return ConnectedOperations(self._link)

    def _adopt_loop(self) -> None:
        """Do nothing, since the task's approver is its supervisor's."""

    def _supervisor(self) -> Supervisor:
        self._link.require_open()
        return self._link.supervisor

    def _close(self) -> None:
        self._link.close()

    def _stop(self, *, quarantine: bool) -> None:
        self._supervisor().stop(quarantine=bool(quarantine))
        self._link.close()

    @property
    def id(self) -> str:
        return self._link.task

    @property
    def policy(self) -> Policy:
        return self._link.policy()

    @property
    def labels(self) -> frozenset[str]:
        return self._link.status().labels

    @property
    def notices(self) -> tuple[Notice, ...]:
        return self._link.status().notices
