"""Limit a sandbox's files to those of a parent's policy or a ceiling, and inherit what is read-only or hidden."""

import msgspec

from immure import paths
from immure.errors import PolicyError
from immure.policy import Policy
from immure.walls.rootfs.view import Access


def present_part(ceiling: Policy) -> Policy:
    """Return a ceiling without its missing paths. It is written for a whole site, and this user may lack some."""
    files, workspace = ceiling.files, ceiling.workspace
    there = {name: tuple(each for each in getattr(files, name) if _is_there(each.path)) for name in ("read", "write")}
    return msgspec.structs.replace(
        ceiling,
        files=msgspec.structs.replace(files, **there, home=None),
        workspace=None if workspace and workspace.path and not _is_there(workspace.path) else workspace,
    )


def _is_there(path: str) -> bool:
    return paths.trace_if_there(str(path)) is not None


def confine(access: Access, outer: Access, origin: str, name: str) -> None:
    """Narrow `access` to `outer`, or raise PolicyError. `origin` and `name` are what messages call the two policies."""
    for path, writable in access.grants.items():
        if not paths.enclosing(path, outer.grants) or paths.enclosing(path, outer.hidden - access.hidden):
            raise PolicyError(f"{origin}: {name} does not grant {path}")
        is_read_only = not outer.writes(path)
        if writable and is_read_only and not paths.enclosing(path, outer.hidden):
            raise PolicyError(f"{origin}: {name} has {path} read-only")
        reaches = [root for root in outer.held if paths.within(path, root) or paths.within(root, path)]
        if writable and any(not paths.enclosing(max(path, root, key=len), access.held) for root in reaches):
            raise PolicyError(f"{origin}: {name} holds changes to {reaches[0]} for review", fix='use `mode = "review"`')
    own = Access(grants=dict(access.grants))
    access.grants.update({path: writable for path, writable in outer.grants.items() if own.writes(path)})
    access.hidden |= outer.hidden
    access.pinned |= outer.pinned
    access.rests_on_modes |= outer.rests_on_modes
