"""A container image as the root file system, under a private layer that takes every change.

Where that is safe, the sandbox has real users: root is the caller, the others are its subordinate ids, and root has the
capabilities to use them. Otherwise it has one id and no capability, as it does without an image. That id only appears
under another number, and `image_user` enforces the image's file modes on a user other than root.
"""

import os
import stat
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import msgspec

from immure import paths
from immure.images import accounts, layers
from immure.images.pull import Image
from immure.policy import Policy
from immure.text import escape_controls
from immure.walls import description
from immure.walls.init import Init
from immure.walls.plan import Bind, Mask, MountStep, NetworkConfiguration, Overlay
from immure.walls.rootfs import ids, image_user, view
from immure.walls.rootfs.base import RootPlan
from immure.walls.rootfs.image_view import ImageView
from immure.walls.rootfs.settings import UserSettings


class IdHelper(layers.IdHelper, Protocol):
    """A helper that can read the files that subordinate ids own, which the caller cannot."""

    @property
    def range(self) -> ids.Range: ...

    def size(self, folders: Sequence[str]) -> float: ...


class ImageLayer(NamedTuple):
    overlay: Overlay
    #: False if the layer comes from a checkpoint, whose files already have their owners.
    is_fresh: bool
    #: The places where systems keep their certificate authorities, the most usual one first.
    bundles: Sequence[str]


class Obstacle(NamedTuple):
    """Why a sandbox has only one user, and the way to give it more."""

    reason: str
    fix: str


_NO_RANGE = Obstacle(
    "the caller has no subordinate ids",
    "install `newuidmap` (Debian's `uidmap`), and give the caller 65,536 ids in /etc/subuid and /etc/subgid",
)


class ImageRoot:
    is_image = True

    def __init__(
        self, image: Image, layer: ImageLayer, user: str | None, find_helper: Callable[[], IdHelper | None]
    ) -> None:
        self._image, self._layer, self._find_helper = image, layer, find_helper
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
        self.obstacle: Obstacle | None = None
        #: Set by `plan`, if the sandbox is to have subordinate ids.
        self._helper: IdHelper | None = None

    @property
    def why_one_id(self) -> str | None:
        return self.obstacle.reason if self.obstacle else None

    def plan(
        self, policy: Policy, access: view.Access, network: NetworkConfiguration, settings: UserSettings
    ) -> RootPlan:
        obstacle = self._find_obstacle(access)
        helper = self._helper = None if obstacle else self._find_helper()
        self.obstacle = None if helper else obstacle or _NO_RANGE
        self.set_variables = {line.partition("=")[0] for line in self._image.settings.env or ()} | set(policy.env.set)
        seen = ImageView(self._image, self.account, self._layer.bundles, has_one_id=not helper)
        variables = settings.variables | seen.variables(policy.env, access)
        access.folder = seen.folder(policy, access)
        if self._layer.is_fresh:  # A checkpoint's layer already has the settings files, perhaps with changes.
            access.files = seen.settings_files(variables["HOME"], access, settings) | access.files
        mounts = seen.mounts(variables["HOME"], access, network)
        overlay, is_fresh = self._layer.overlay, self._layer.is_fresh
        own = seen.own_folders(variables["HOME"], access)
        owners: tuple[tuple[str, int, int], ...] = ()
        if helper:
            self.ids = 0, 0
            first, *below = layers.with_owners(self._image.root, helper)
            overlay = msgspec.structs.replace(overlay, real=first, below=tuple(below))
            if self.account.uid and is_fresh:
                owners = self._owned_by_user(mounts, own[0], own)
        elif self.account.uid:
            overlay = image_user.restricted(overlay, self._image, self.account, own, is_fresh=is_fresh)
        situations = {
            # A set-user-id file does no harm in the layer, which no other user can reach.
            "root": os.geteuid() == 0 and _writes_host(access),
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
            measure=helper.size if helper else None,
            description=self._description() | origins,
        )

    def assign_ids(self, init: Init) -> None:
        """Give init its ids. An image's init waits for them, since the plan decides them."""
        report = init.first_report()
        if self._helper:
            ids.map_into(report["pid"], self._helper.range)
        init.send({"ids": [] if self._helper else list(self.ids)})

    def _description(self) -> dict[str, object]:
        image, user = self._image, f"{self.account.uid}:{self.account.gid}"
        found = {"name": image.name, "digest": image.digest, "id": image.id, "user": user}
        if not self._helper:
            return {"image": found | {"one_id": self.why_one_id}}
        walls = (description.layers("container") or {}) | {"capabilities": list(ids.CAPABILITIES)}
        return {"image": found | {"subordinate_ids": list(self._helper.range)}, "layers": walls}

    def _owned_by_user(
        self, mounts: Sequence[MountStep], home: str, own: list[str]
    ) -> tuple[tuple[str, int, int], ...]:
        """List what immure makes for a user other than root: the folders in `own`, and what it puts in HOME."""
        made = set(own)
        for step in mounts:
            if paths.within(step.target, home) and step.target != home:
                made.update(
                    paths.lineage(os.path.dirname(step.target))
                    if isinstance(step, Bind)
                    else paths.lineage(step.target)
                )
        mounted = {step.target for step in mounts if isinstance(step, Bind | Mask)}
        return tuple(
            (path, self.account.uid, self.account.gid)
            for path in sorted(made)
            if (path in own or paths.within(path, home))
            and not paths.enclosing(path, mounted)
            and not self._image.root.kind(path)
        )

    def _find_obstacle(self, access: view.Access) -> Obstacle | None:
        """Return why this sandbox may not have subordinate ids, and the capabilities that go with them."""
        if _writes_host(access):
            return Obstacle(
                "it writes to a host folder, where files must stay the caller's and root could give them away",
                "grant the folder read-only, or copy it with `files.upload` and `files.download`",
            )
        if access.rests_on_modes:
            return Obstacle(
                "a hidden path or git's configuration is closed to the caller, and a capability would open it",
                "make it readable to yourself, or grant less",
            )
        if max(self._image.highest_id, self.account.uid, self.account.gid) > ids.COUNT:
            return Obstacle(f"the image or its user has an id above {ids.COUNT}", "build the image with lower ids")
        if self.account.uid and access.workspace:
            return Obstacle(
                "git refuses a workspace that is not its user's", 'set `user = "root"`, or use no workspace'
            )
        if self.account.uid and (closed := self._closed_above(access.grants)):
            reason = f"a grant lies beneath the image's {escape_controls(closed)}, which its user cannot enter"
            return Obstacle(reason, "move the granted folder elsewhere")
        return _obstacle_in_grants(access, self.account.uid) if access.grants else None

    def _closed_above(self, grants: Iterable[str]) -> str | None:
        """Return a folder of the image that would keep the sandbox's user from one of its grants."""
        root, account = self._image.root, self.account
        for folder in {above for path in grants for above in paths.lineage(os.path.dirname(path))} - {"/"}:
            if root.kind(folder) == stat.S_IFDIR:
                user, group, mode = root.attributes(folder)
                is_member = group in (account.gid, *account.groups)
                if not mode & (stat.S_IXUSR if user == account.uid else stat.S_IXGRP if is_member else stat.S_IXOTH):
                    return folder
        return None


def _obstacle_in_grants(access: view.Access, user: int) -> Obstacle | None:
    """Several users must neither open a granted file to a root caller, nor close one to the sandbox's own user."""
    from immure.walls.rootfs import closed_files

    try:
        if os.geteuid() == 0 and (path := closed_files.find(access, closed_files.closed_to_root)):
            reason = f"the mode of {escape_controls(path)} denies its owner, and a capability would open it"
            return Obstacle(reason, "hide that path, or grant less")
        if user and (path := closed_files.find(access, closed_files.closed_to_others)):
            reason = f"only the caller's own id can read {escape_controls(path)}, which is granted to its user"
            return Obstacle(reason, "let others read that path, or hide it")
    except closed_files.TooMany:
        return Obstacle("its grants have too many files to check their modes", "grant less")
    return None


def _writes_host(access: view.Access) -> bool:
    return bool(access.kept_folders()) or any(access.grants.values())
