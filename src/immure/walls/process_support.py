"""Refuse a policy that needs mounts, which the process wall cannot make (G11 in docs/guarantees.md)."""

import os
from collections.abc import Sequence

from immure import paths
from immure.errors import HostUnsupported
from immure.policy.sections import hiding
from immure.walls.base import FileNeeds
from immure.walls.rootfs.view import Access


def _refuse(what: str, fix: str) -> HostUnsupported:
    return HostUnsupported(f"the process wall cannot {what}", fix=f"{fix}, or use `--isolation container`")


def require_possible(needs: FileNeeds) -> None:
    access, policies, hidden, patterns = needs
    if access.held:
        raise _refuse("hold changes for review", "use `--workspace live`")
    if policies[0].python.preload:
        raise _refuse("preload modules", "leave out `preload`")
    writable = [path for path, writes in access.grants.items() if writes]
    asked = {os.path.realpath(path) for policy in policies for path in policy.files.hide}
    for path in sorted({*hidden, *access.hidden}):
        if holder := paths.enclosing(path, writable):
            raise _refuse(f"hide {path} within {holder}, which is writable", "move it out")
        if path in asked and paths.enclosing(path, access.grants) and not os.path.isfile(path):
            raise _refuse(f"hide the names in {path}, within a granted folder", "hide files one by one")
    _refuse_patterns(access, patterns)


def _refuse_patterns(access: Access, described: Sequence[hiding.Described]) -> None:
    """Raise if a `hide` pattern overlaps a grant.

    Landlock's rules are fixed, and cannot hide a file that matches later.
    """
    for pattern in described:
        if (literal := hiding.literal_of(pattern["entry"])) and paths.exists(literal):
            continue  # The entry is a literal path with brackets in its name, not a pattern.
        if any(paths.within(top, path) or paths.within(path, top) for top in pattern["tops"] for path in access.grants):
            raise _refuse(f"hide what matches {hiding.in_words(pattern['entry'])}", "hide files one by one")
