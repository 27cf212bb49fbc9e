"""An image's part in a sandbox, which has a layer of its own."""

import contextlib
import os
from typing import TYPE_CHECKING

from immure.api import marks
from immure.api.lifetime import Lifetime
from immure.api.tree_image import TreeImage
from immure.errors import HostUnsupported
from immure.policy.image import ImageName
from immure.record import state
from immure.walls.container import Cell
from immure.walls.image import ImageCell, Root
from immure.walls.plan import Overlay
from immure.workspace import steward, trees

if TYPE_CHECKING:
    from immure.api.evidence import Evidence
    from immure.api.marks import Checkpoint


def new_cell(
    task: Lifetime, name: ImageName, number: int, mark: "Checkpoint | None", at_end: contextlib.ExitStack
) -> ImageCell:
    """Its layer starts as that of `mark`, and is removed when `at_end` closes."""
    from immure.egress.trust import SYSTEM_BUNDLES

    image = task.tree_image(TreeImage).get(task.gate, task.require_running, name)
    folder = f"{os.path.realpath(state.ensure(state.LAYERS))}/{task.record.task}.{number}"
    os.mkdir(folder, 0o700)
    at_end.callback(steward.remove, folder)
    _require_attributes(folder)
    root = Overlay(image.root, f"{folder}/{marks.LAYER}", f"{folder}/work")
    os.mkdir(root.work, 0o700)
    if mark:
        marks.restore_layer(mark, folder)
    else:
        os.mkdir(root.upper)
        os.chmod(root.upper, 0o755)
    kind = ImageCell
    if task.policy.isolation == "microvm":
        from immure.walls.machine.cell import ImageMachine as kind
    return kind(Root(image, root, mark is None, SYSTEM_BUNDLES), task.policy.user, steward.find)


def keep_layer(cell: Cell, kept: "Evidence") -> None:
    """For a quarantine, once nothing is running. It also opens the private folders to the caller."""
    if cell.plan.image:
        with trees.open_real(os.path.dirname(cell.plan.image.upper)) as holder:
            for folder in (holder, cell.handles["scratch"]) if cell.plan.capabilities else ():
                steward.current().reclaim(folder)
            kept.take(holder, marks.LAYER)


def _require_attributes(folder: str) -> None:
    try:
        os.setxattr(folder, "user.immure", b"")
    except OSError as error:
        raise HostUnsupported(
            f"a layer cannot be kept in {state.folder()}, which takes no extended attributes: {error.strerror}",
            fix="set IMMURE_HOME to a folder on ext4, XFS or btrfs",
        ) from None
