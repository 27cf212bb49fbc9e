"""Where the supervisor looks for the programs that it runs on the host for a policy."""

import os
import sys

from immure.policy import Policy


def search_path(policy: Policy) -> str:
    """Return the caller's PATH without the folders in which this policy's workloads could ever have put a program."""
    if sys.platform != "linux":  # Sandboxes run only on Linux.
        return os.environ.get("PATH") or os.defpath
    from immure import paths
    from immure.walls.rootfs import user
    from immure.workspace.grants import resolution

    home = os.path.realpath(user.current().home)
    parts = (policy, *map(policy.of_server, policy.mcp))
    accesses = [resolution.resolve(part, resolution.workspace_path(part, home)) for part in parts]
    for access in accesses:
        if access.folder in access.grants:  # Even if read-only now: another task may have written it.
            access.grants[access.folder] = True

    def is_safe(folder: str) -> bool:
        traced = paths.trace_if_there(folder) if os.path.isabs(folder) else None
        return traced is not None and not any(
            each.writes(path) for each in accesses for path in (traced.real, *traced.links)
        )

    # An empty PATH would mean the current folder.
    return os.pathsep.join(filter(is_safe, os.get_exec_path())) or os.devnull
