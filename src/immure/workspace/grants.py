"""Resolve a policy's file grants against the host as it is now."""

import os
import shlex
import sys
from collections.abc import Sequence

from immure.errors import PolicyError
from immure.policy import Policy
from immure.policy.document import similar_path
from immure.record import state
from immure.walls import paths
from immure.walls.launcher import IMPORT_ROOT
from immure.walls.view import EMPTY_WORKSPACE, OWN_FOLDER, Access


def workspace_path(policy: Policy, home: str) -> str | None:
    """The workspace as the policy names it, or None for an empty one."""
    if policy.workspace is None or policy.workspace.mode == "empty":
        return None
    if policy.workspace.path:
        return str(policy.workspace.path)
    return current_project(policy, home)


def current_project(policy: Policy, home: str) -> str:
    from immure.workspace.repository import top_level

    try:
        here = os.getcwd()
    except FileNotFoundError:
        raise PolicyError("the current folder no longer exists") from None
    granted = {os.path.realpath(grant.path) for grant in (*policy.files.read, *policy.files.write)}
    if paths.within(home, here) and here not in granted:
        what = "your home folder" if here == home else "a folder that holds your home"
        raise PolicyError(
            f"the current folder is {here}, {what}, and that is too much to give by default",
            fix=f"go to a project's folder, use `--workspace empty`, or grant it with `--read {here}` or `--write`",
        )
    return top_level(here, home)


def resolve(policy: Policy, workspace: str | None) -> Access:
    named = [(f"files.write[{n}]", grant.path, True) for n, grant in enumerate(policy.files.write)]
    named += [(f"files.read[{n}]", grant.path, False) for n, grant in enumerate(policy.files.read)]
    if workspace and policy.workspace:
        named.insert(0, ("workspace.path", workspace, policy.workspace.mode != "readonly"))  # type: ignore[arg-type]
    access, traces = Access(), {}
    for key, path, writable in named:
        traced = traces[key] = _trace(policy, key, path, writable=writable)
        # Where two grants name one path, read-only stands.
        access.grants[traced.real] = writable and access.grants.get(traced.real, True)
        access.links.update(traced.links)
    for key, traced in traces.items():
        _refuse_planted_links(policy, key, traced, access)
    access.folder = traces["workspace.path"].real if "workspace.path" in traces else EMPTY_WORKSPACE
    access.workspace = access.folder if "workspace.path" in traces else None
    if "workspace.path" in traces and not os.path.isdir(access.folder):
        raise PolicyError(f"{_origin(policy)}: workspace.path: {workspace} is not a folder")
    return access


def _origin(policy: Policy) -> str:
    return policy.source or "policy"


def _trace(policy: Policy, key: str, path: str, *, writable: bool) -> paths.Traced:
    try:
        traced = paths.trace(str(path))
    except OSError as error:
        raise PolicyError(f"{_origin(policy)}: {key}: {path}: {error.strerror}{similar_path(path)}") from None
    kernel = paths.enclosing(traced.real, ("/proc", "/dev", "/sys") if writable else ("/proc", "/dev"))
    own = traced.real if traced.real in ("/run", OWN_FOLDER) else kernel
    if own and not paths.within(traced.real, "/dev/shm"):
        raise PolicyError(f"{_origin(policy)}: {key}: {path} cannot be granted: a sandbox has its own {own}")
    return traced


def _refuse_planted_links(policy: Policy, key: str, traced: paths.Traced, access: Access) -> None:
    """A link in a writable folder may be an earlier workload's, put there to turn this grant on something else."""
    for link in traced.links:
        holder = paths.enclosing(link, [path for path, writable in access.grants.items() if writable])
        if holder and not paths.within(traced.real, holder):
            raise PolicyError(
                f"{_origin(policy)}: {key}: {link} is a link that leads out of a writable folder, to {traced.real}",
                fix=f"if that is what you mean, grant {traced.real} by its own name",
            )


def hide(policy: Policy, access: Access) -> list[str]:
    """Hide immure's state and what the policy names. Returns the policy's paths that lie within a grant."""
    asked = []
    for number, path in enumerate(policy.files.hide):
        if not paths.exists(path) and any(char in os.path.basename(path) for char in "*?["):
            raise PolicyError(
                f"{_origin(policy)}: files.hide[{number}]: {path} does not exist, and patterns are not expanded",
                fix="name each file, or the folder that holds them",
            )
        asked.append(os.path.realpath(path))
        if paths.within(asked[-1], "/proc"):
            raise PolicyError(
                f"{_origin(policy)}: files.hide[{number}]: {path} cannot be hidden: a sandbox has its own /proc"
            )
    asked += map(os.path.realpath, policy.secret_files())
    for each in (*policy.files.hide, *policy.secret_files(), state.folder(), state.usual_folder()):
        if traced := paths.trace_if_there(str(each)):
            access.hidden.add(traced.real)
            access.pinned.update(traced.links)
        elif (closed := paths.closed_folder(str(each))) and access.writes(closed):
            raise closed_error(closed, f"hide {each}")
        elif paths.is_out_of_reach(str(each)) and paths.enclosing(os.path.realpath(each), access.grants):
            access.rests_on_modes = True
    if access.folder in access.grants and (holder := paths.enclosing(access.folder, access.hidden)):
        raise PolicyError(f"{_origin(policy)}: the workspace {access.folder} lies in {holder}, which is hidden")
    return [path for path in asked if paths.enclosing(path, access.grants)]


def closed_error(folder: str, purpose: str) -> PolicyError:
    return PolicyError(
        f"cannot {purpose}: the mode of {folder} keeps immure out, and a command could change it",
        fix=f"check what closed it, then run `chmod u+rx {shlex.quote(folder)}`",
    )


def protect(policy: Policy, access: Access, programs: Sequence[str]) -> list[str]:
    """Make read-only, whatever the grants, what the host runs as immure. Returns the paths that this affected."""
    own = [sys.prefix, sys.base_prefix, sys.executable, f"{IMPORT_ROOT}/immure", IMPORT_ROOT, *_libraries()]
    affected: list[str] = []
    if not any(access.grants.values()):
        return affected
    for path in (*own, *policy.loaded_files(), *programs, "/etc/immure"):
        traced = paths.trace_if_there(path) if paths.exists(path) else None
        # A prefix such as /usr holds much else: a writable grant deep in it is not immure's installation.
        if traced is None or (path in (IMPORT_ROOT, sys.prefix) and traced.real == access.folder):
            continue
        access.pinned.update(traced.links)
        beneath = [] if path in (sys.base_prefix, sys.prefix, IMPORT_ROOT) else list(access.grants)
        for target in (traced.real, *(each for each in beneath if paths.within(each, traced.real))):
            if access.writes(target):
                access.grants[target] = False
                affected += [target] if path in own else []
    return affected


def _libraries() -> list[str]:
    """The folders on the import path that installers own, as opposed to the caller's own code."""
    standard = os.path.dirname(os.__file__)
    return [standard, *(path for path in sys.path if path.endswith(("/site-packages", "/dist-packages")))]
