"""The container wall with an image as its root.

It has one user id and no capability, as without an image: the id is only shown under another number. Where that
can reach nothing of the host's, root has the caller's subordinate ids instead, and the capabilities to use them.
"""

import os
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import msgspec

from immure.errors import HostUnsupported
from immure.images import accounts
from immure.images.pull import Image
from immure.inside import wire
from immure.policy import Limits, Policy
from immure.steps import Wait, ready_now
from immure.walls import account, container, diagnosis, ids, landlock, limits, seccomp, view
from immure.walls.image_view import ImageView
from immure.walls.plan import Furnishing, Overlay, Scratch

_PATIENCE = 60


class Steward(Protocol):
    """What reaches the files of subordinate ids."""

    range: ids.Range

    def size(self, folders: Sequence[str]) -> float: ...


class Root(NamedTuple):
    image: Image
    layer: Overlay
    #: False where the layer comes from a checkpoint, which has its owners already.
    is_fresh: bool
    #: The places where systems keep their certificate authorities, the most usual one first.
    bundles: Sequence[str]


class ImageCell(container.Cell):
    _clone = "image"

    def __init__(self, root: Root, user: str | None, find_steward: Callable[[], Steward | None]) -> None:
        self.image, self._root, self._find_steward = root.image, root, find_steward
        self.account = accounts.look_up(root.image.root, user or root.image.settings.user or "")
        self._steward: Steward | None = None
        super().__init__()

    def draw(self, policy: Policy, asked: Limits, access: view.Access, furnishing: Furnishing, deadline: float) -> None:
        """The usual plan, with the image in the place of the host's programs."""
        super().draw(policy, asked, access, furnishing, deadline)
        self._settle_ids(asked, access)
        seen = ImageView(self.image, self.account, self._root.bundles, has_one_id=not self._steward)
        variables = seen.variables(policy.env, access)
        access.folder = seen.folder(policy, access)
        mounts = seen.mounts(variables["HOME"], access, furnishing)
        self.plan = msgspec.structs.replace(
            self.plan,
            image=self._root.layer,
            capabilities=tuple(ids.CAPABILITIES.values()) if self._steward else (),
            owners=(self.image.owners or ()) if self._steward and self._root.is_fresh else (),
            mounts=mounts,
            landlock=landlock.rules((Scratch("/", "layer"), *mounts), self.plan.landlock.abi),
            seccomp=seccomp.program(self._situations(access)).hex(),
            folder=access.folder,
            environment=container.with_ours(variables, furnishing.variables),
        )

    def confine(self) -> None:
        """init waits for its ids, which the plan decides."""
        reply = self._first_reply()
        if self._steward:
            ids.map_into(reply["pid"], self._steward.range)
        self._tell_init({"ids": [] if self._steward else [self.account.uid, self.account.gid]})
        super().confine()

    def _first_reply(self) -> dict[str, Any]:
        """No command has run yet, so init can be believed."""
        has_spoken = ready_now(Wait([self._control.fileno()], until=time.monotonic() + _PATIENCE))
        reply = wire.read_order(self._control)[0] if has_spoken else None
        if reply is None:
            raise HostUnsupported("the launcher or init died while the wall was being built", fix="run `immure doctor`")
        if reply["kind"] == "failed":
            raise diagnosis.explain(reply["layer"], reply["errno"], reply["detail"])
        return reply

    def described(self) -> dict[str, object]:
        image, user = self.image, f"{self.account.uid}:{self.account.gid}"
        found = {"name": image.name, "digest": image.digest, "id": image.id, "user": user}
        if not self._steward:
            return {"image": found | {"one_id": self._why_one_id}}
        layers = (account.layers("container") or {}) | {"capabilities": list(ids.CAPABILITIES)}
        return {"image": found | {"subordinate_ids": list(self._steward.range)}, "layers": layers}

    def _settle_ids(self, asked: Limits, access: view.Access) -> None:
        obstacle = self._obstacle(access)
        self._steward = None if obstacle else self._find_steward()
        self._why_one_id = obstacle or "the caller has no subordinate ids"
        self._walker = self._steward.size if self._steward else None
        self._kept.append(self._root.layer.upper)
        # RLIMIT_NPROC counts each user apart, so it holds no more for many than it does for root.
        is_exempt = os.geteuid() == 0 or bool(self._steward)
        self.limits = limits.settle(asked, self._launcher.nest.place, kept_home=True, is_root=is_exempt)

    def _obstacle(self, access: view.Access) -> str | None:
        """Why this sandbox may not have subordinate ids, and the capabilities that go with them."""
        owners = self.image.owners
        if (self.account.uid, self.account.gid) != (0, 0):
            return "its user is not root"
        if _writes_host(access):
            return "it writes to a host folder, where files must stay the caller's"
        if access.rests_on_modes:
            return "a hidden path or git's configuration is closed to the caller, and a capability would open it"
        if owners is None or any(max(user, group) > ids.COUNT for _, user, group in owners):
            return "the owners of the image's files cannot be restored"
        return None

    def _situations(self, access: view.Access) -> frozenset[str]:
        applying = {
            # A set-user-id file does no harm in the layer, which no other user can reach.
            "root": os.geteuid() == 0 and _writes_host(access),
            "cores": self.plan.cores,
            "kept home": True,
            "image's root": self.account.uid == 0 and not self._steward,
        }
        return frozenset(name for name, applies in applying.items() if applies)


def _writes_host(access: view.Access) -> bool:
    return bool(access.kept_home) or any(access.grants.values())
