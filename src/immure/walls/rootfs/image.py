"""A container image as the root file system, under a private layer that takes every change.

Where that is safe, the sandbox has real users: root is the caller, the others are its subordinate ids, and root has the
capabilities to use them. Otherwise it has one id and no capability, as it does without an image. That id only appears
under another number, and `image_user` enforces the image's file modes on a user other than root.
"""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import msgspec

from immure import paths
from immure.errors import HostUnsupported
from immure.images import accounts, layers
from immure.images.pull import Image
from immure.policy import Policy
from immure.walls import description
from immure.walls.init import Init
from immure.walls.limits.processes import Measurer
from immure.walls.plan import Bind, Mask, MountStep, NetworkConfiguration, Overlay
from immure.walls.rootfs import ids, image_user, one_user, view
from immure.walls.rootfs.base import RootPlan
from immure.walls.rootfs.image_view import ImageView
from immure.walls.rootfs.settings import UserSettings


class IdHelper(layers.IdHelper, Measurer, Protocol):
    """A helper that can read the files that subordinate ids own, which the caller cannot."""

    @property
    def range(self) -> ids.Range: ...

    def reclaim_path(self, folder: str) -> None: ...


class ImageLayer(NamedTuple):
    overlay: Overlay
    #: False if the layer comes from a checkpoint, whose files already have their owners.
    is_fresh: bool
    #: The places where systems keep their certificate authorities, the most usual one first.
    bundles: Sequence[str]
    #: Whether it comes from a checkpoint of a sandbox that had subordinate ids.
    has_owners: bool = False
    #: The names of the folders in that checkpoint.
    restored: Sequence[str] = ()


class ImageRoot:
    is_image = True

    def __init__(
        self, image: Image, layer: ImageLayer, user: str | None, find_helper: Callable[[], IdHelper | None]
    ) -> None:
        self.image, self._layer, self._find_helper = image, layer, find_helper
        self.account = accounts.look_up(image.root, user or image.settings.user or "")
        #: The ids of init. With subordinate ids it is root, and switches user for each command.
        self.ids = self.account.uid, self.account.gid
        #: Whether, with one id, root's `chown` and `setuid` report success.
        self.fakes_owners = True
        #: Whether set-user-id programs may take effect, given subordinate ids.
        self.allows_set_id = False
        #: Set by `plan`: the variables that the image or the policy sets, which do not change with the user.
        self.set_variables: set[str] = set()
        #: Set by `plan`, if the sandbox is to have one id.
        self.obstacle: one_user.Obstacle | None = None
        #: Set by `plan`, if the sandbox is to have subordinate ids.
        self._helper: IdHelper | None = None

    @property
    def why_one_id(self) -> str | None:
        return self.obstacle.reason if self.obstacle else None

    def plan(
        self, policy: Policy, access: view.Access, network: NetworkConfiguration, settings: UserSettings
    ) -> RootPlan:
        helper = self._helper = self._choose_ids(access)
        self.set_variables = {line.partition("=")[0] for line in self.image.settings.env or ()} | set(policy.env.set)
        seen = ImageView(self.image, self.account, self._layer.bundles, has_one_id=not helper)
        variables = settings.variables | seen.variables(policy.env, access)
        access.folder = seen.folder(policy, access)
        if self._layer.is_fresh:  # A checkpoint's layer already has the settings files, perhaps with changes.
            access.files = seen.settings_files(variables["HOME"], access, settings) | access.files
        mounts = seen.mounts(variables["HOME"], access, network, self._layer.restored)
        overlay, is_fresh = self._layer.overlay, self._layer.is_fresh
        own = seen.own_folders(variables["HOME"], access)
        owners: tuple[tuple[str, int, int], ...] = ()
        if helper:
            self.ids = 0, 0
            first, *below = layers.with_owners(self.image.root, helper)
            overlay = msgspec.structs.replace(overlay, real=first, below=tuple(below))
            if self.account.uid and is_fresh:
                owners = self._made_for_user(mounts, own)
        elif self.account.uid:
            overlay = image_user.restricted(overlay, self.image, self.account, own, is_fresh=is_fresh)
        situations = {
            # A set-user-id file does no harm in the layer, which no other user can reach.
            "root": os.geteuid() == 0 and one_user.writes_host(access),
            "image's root": self.account.uid == 0 and not helper and self.fakes_owners,
        }
        origins = {"settings": settings.origins()}
        return RootPlan(
            mounts=mounts,
            folder=access.folder,
            environment=variables,
            situations=situations,
            image=overlay,
            capabilities=tuple(ids.CAPABILITIES.values()) if helper else (),
            owners=owners,
            allows_set_id=bool(helper) and self.allows_set_id,
            measurer=helper,
            description=self._description() | origins,
        )

    def _choose_ids(self, access: view.Access) -> IdHelper | None:
        """Return the helper if the sandbox is to have subordinate ids. Otherwise, note why not."""
        layer, account = self._layer, self.account
        if account.uid and not (layer.is_fresh or layer.has_owners):
            self.obstacle = one_user.RESTORED
            return None
        obstacle = one_user.find_obstacle(self.image, account, access)
        if not obstacle and (helper := self._find_helper()):
            return helper
        self.obstacle = obstacle or one_user.NO_RANGE
        if layer.has_owners and account.uid:
            problem = f"the files to restore have several owners, but this sandbox has one user: {self.obstacle.reason}"
            raise HostUnsupported(problem, fix=self.obstacle.fix)
        if layer.has_owners and (helper := self._find_helper()):
            helper.reclaim_path(layer.overlay.upper)
        return None

    def assign_ids(self, init: Init) -> None:
        """Give init its ids. An image's init waits for them, since the plan decides them."""
        report = init.first_report()
        if self._helper:
            ids.map_into(report["pid"], self._helper.range)
        init.send({"ids": [] if self._helper else list(self.ids)})

    def _description(self) -> dict[str, object]:
        image, user = self.image, f"{self.account.uid}:{self.account.gid}"
        found = {"name": image.name, "digest": image.digest, "id": image.id, "user": user}
        if not self._helper:
            return {"image": found | {"one_id": self.why_one_id}}
        walls = (description.layers("container") or {}) | {
            "capabilities": list(ids.CAPABILITIES),
            "no_new_privs": not self.allows_set_id,
        }
        return {"image": found | {"subordinate_ids": list(self._helper.range)}, "layers": walls}

    def _made_for_user(self, mounts: Sequence[MountStep], own: list[str]) -> tuple[tuple[str, int, int], ...]:
        """List what immure makes for the user: their `own` folders, and what it puts in the first, which is HOME."""
        made = {path for step in mounts for path in paths.lineage(step.target) if paths.within(path, own[0])}
        mounted = {step.target for step in mounts if isinstance(step, Bind | Mask)}
        return tuple(
            (path, self.account.uid, self.account.gid)
            for path in sorted(made.union(own))
            if not paths.enclosing(path, mounted) and not self.image.root.kind(path)
        )
