"""What a root file system gives to a wall's plan."""

from typing import Protocol

import msgspec

from immure.policy import Policy
from immure.walls.init import Init
from immure.walls.limits.processes import Measurer
from immure.walls.plan import MountStep, NetworkConfiguration, Overlay
from immure.walls.rootfs.settings import UserSettings
from immure.walls.rootfs.view import Access


class RootPlan(msgspec.Struct, frozen=True, kw_only=True):
    """The fields that `Plan` and `WallPlan` also have mean the same here."""

    mounts: tuple[MountStep, ...]
    folder: str
    environment: dict[str, str]
    #: Which keys of `syscalls.SITUATIONAL` apply because of this root.
    situations: dict[str, bool]
    image: Overlay | None = None
    capabilities: tuple[int, ...] = ()
    owners: tuple[tuple[str, int, int], ...] = ()
    allows_set_id: bool = False
    measurer: Measurer | None = None
    description: dict[str, object] = {}


class RootFileSystem(Protocol):
    is_image: bool

    @property
    def ids(self) -> tuple[int, int] | None:
        """The user and the group that commands run as, unless they are the caller's."""

    def plan(self, policy: Policy, access: Access, network: NetworkConfiguration, settings: UserSettings) -> RootPlan:
        """Plan the root. `access` is a copy, which this may change."""

    def assign_ids(self, init: Init) -> None:
        """Give a new init its user and group ids, if it is waiting for them."""
