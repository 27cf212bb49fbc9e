"""A container image as the root file system, under a private layer that takes every change.

Normally the sandbox has one user id and no capability, as it does without an image. The id only appears under another
number, and `image_user` enforces the image's file modes on a user other than root. If the sandbox can write nothing on
the host, root instead gets the caller's subordinate ids, and the capabilities to use them.
"""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from immure.images import accounts
from immure.images.pull import Image
from immure.policy import Policy
from immure.walls import description
from immure.walls.init import Init
from immure.walls.plan import NetworkConfiguration, Overlay
from immure.walls.rootfs import ids, image_user, view
from immure.walls.rootfs.base import RootPlan
from immure.walls.rootfs.image_view import ImageView
from immure.walls.rootfs.settings import UserSettings


class IdHelper(Protocol):
    """A helper that can read the files that subordinate ids own, which the caller cannot."""

    range: ids.Range

    def size(self, folders: Sequence[str]) -> float: ...


class ImageLayer(NamedTuple):
    overlay: Overlay
    #: False if the layer comes from a checkpoint, whose files already have their owners.
    is_fresh: bool
    #: The places where systems keep their certificate authorities, the most usual one first.
    bundles: Sequence[str]


class ImageRoot:
    is_image = True

    def __init__(
        self, image: Image, layer: ImageLayer, user: str | None, find_helper: Callable[[], IdHelper | None]
    ) -> None:
        self._image, self._layer, self._find_helper = image, layer, find_helper
        self._account = accounts.look_up(image.root, user or image.settings.user or "")
        self.ids = self._account.uid, self._account.gid
        #: Set by `plan`, if the sandbox is to have subordinate ids.
        self._helper: IdHelper | None = None

    def plan(
        self, policy: Policy, access: view.Access, network: NetworkConfiguration, settings: UserSettings
    ) -> RootPlan:
        obstacle = self._obstacle(access)
        helper = self._helper = None if obstacle else self._find_helper()
        seen = ImageView(self._image, self._account, self._layer.bundles, has_one_id=not helper)
        variables = settings.variables | seen.variables(policy.env, access)
        access.folder = seen.folder(policy, access)
        if self._layer.is_fresh:  # A checkpoint's layer already has the settings files, perhaps with changes.
            access.files = seen.settings_files(variables["HOME"], access, settings) | access.files
        mounts = seen.mounts(variables["HOME"], access, network)
        overlay, is_fresh = self._layer.overlay, self._layer.is_fresh
        if self._account.uid:
            own = seen.own_folders(variables["HOME"], access)
            overlay = image_user.restricted(overlay, self._image, self._account, own, is_fresh=is_fresh)
        situations = {
            # A set-user-id file does no harm in the layer, which no other user can reach.
            "root": os.geteuid() == 0 and _writes_host(access),
            "image's root": self._account.uid == 0 and not helper,
        }
        origins = {"settings": settings.origins()}
        return RootPlan(
            mounts=mounts,
            folder=access.folder,
            environment=variables,
            situations=situations,
            image=overlay,
            capabilities=tuple(ids.CAPABILITIES.values()) if helper else (),
            owners=(self._image.owners or ()) if helper and is_fresh else (),
            measure=helper.size if helper else None,
            description=self._description(obstacle or "the caller has no subordinate ids") | origins,
        )

    def assign_ids(self, init: Init) -> None:
        """Give init its ids. An image's init waits for them, since the plan decides them."""
        report = init.first_report()
        if self._helper:
            ids.map_into(report["pid"], self._helper.range)
        init.send({"ids": [] if self._helper else list(self.ids)})

    def _description(self, why_one_id: str) -> dict[str, object]:
        image, user = self._image, f"{self._account.uid}:{self._account.gid}"
        found = {"name": image.name, "digest": image.digest, "id": image.id, "user": user}
        if not self._helper:
            return {"image": found | {"one_id": why_one_id}}
        layers = (description.layers("container") or {}) | {"capabilities": list(ids.CAPABILITIES)}
        return {"image": found | {"subordinate_ids": list(self._helper.range)}, "layers": layers}

    def _obstacle(self, access: view.Access) -> str | None:
        """Return why this sandbox may not have subordinate ids, and the capabilities that go with them."""
        owners = self._image.owners
        if self.ids != (0, 0):
            return "its user is not root"
        if _writes_host(access):
            return "it writes to a host folder, where files must stay the caller's"
        if access.rests_on_modes:
            return "a hidden path or git's configuration is closed to the caller, and a capability would open it"
        if owners is None or any(max(user, group) > ids.COUNT for _, user, group in owners):
            return "the owners of the image's files cannot be restored"
        return None


def _writes_host(access: view.Access) -> bool:
    return bool(access.kept_folders()) or any(access.grants.values())
