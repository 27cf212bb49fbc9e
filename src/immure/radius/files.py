"""What a policy lets a task read and change on this machine, defaults and guards included."""

import os
import sys
from collections.abc import Sequence

import msgspec

from immure.gate import Layer
from immure.policy import Policy


class Place(msgspec.Struct, frozen=True):
    path: str
    why: str
    labels: tuple[str, ...] = ()


class Files(msgspec.Struct):
    """The deepest entry decides, except that `hidden` beats all. Paths are real."""

    #: Can be read, changed and destroyed.
    write: list[Place] = []
    read: list[Place] = []
    #: Within `write`, and yet read-only.
    guarded: list[str] = []
    hidden: list[str] = []
    #: The system's programs and the toolchains on PATH, read-only.
    system: list[str] = []
    #: The sandbox's own, which end with it.
    private: list[str] = []
    kept_home: str | None = None
    #: Granted, and not on this machine.
    missing: list[str] = []
    #: Within `write`, and changed only by `immure apply`.
    held: list[str] = []

    def holds(self, path: str) -> bool:
        return any(within(path, folder) for folder in self.held)

    def level(self, path: str) -> int:
        """0 for out of reach, 1 for readable, 2 for writable."""
        levels = dict.fromkeys(self.system, 1) | {each.path: 2 for each in self.write}
        levels |= dict.fromkeys([*(each.path for each in self.read), *self.guarded], 1)
        holders = [folder for folder in levels if within(path, folder)]
        return 0 if not holders or any(within(path, each) for each in self.hidden) else levels[max(holders, key=len)]


def within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))


def overlap(one: str, other: str) -> bool:
    return within(one, other) or within(other, one)


def _project(policy: Policy) -> str | None:
    if not policy.workspace or policy.workspace.mode == "empty":
        return None
    if policy.workspace.path or sys.platform != "linux":
        return policy.workspace.path or os.getcwd()
    from immure.workspace.grants import current_project

    return current_project(policy, os.path.realpath(os.path.expanduser("~")))


def as_written(policy: Policy) -> Files:
    """From the policy alone."""
    real, files = os.path.realpath, policy.files
    found = Files(kept_home=files.home, hidden=[real(path) for path in (*files.hide, *policy.secret_files())])
    if (project := _project(policy)) and policy.workspace:
        place = Place(real(project), f"the workspace, {policy.workspace.mode}", policy.workspace.labels)
        (found.read if policy.workspace.mode == "readonly" else found.write).append(place)
        found.held = [place.path] * (policy.workspace.mode == "review")
    found.read += [Place(real(grant.path), "granted", grant.labels) for grant in files.read]
    found.write += [Place(real(grant.path), "granted", grant.labels) for grant in files.write]
    found.missing = [each.path for each in (*found.write, *found.read) if not os.path.exists(each.path)]
    return found


def on_this_machine(policy: Policy, above: Sequence[Layer], programs: Sequence[str]) -> Files:
    """With what a sandbox would add and take away, if it started now."""
    found = as_written(policy)
    if sys.platform != "linux":
        return found
    from immure.walls import system, toolchains, user, view
    from immure.walls.plan import Bind, Mask, Scratch
    from immure.workspace.bounds import present_part
    from immure.workspace.layout import Layout

    layout = Layout(present_part(policy), None, programs, above)
    layout.guards.close()
    access, caller = layout.access, user.current()
    found.held = list(access.held) or found.held
    named = {each.path for each in (*found.write, *found.read)}
    for path, writable in sorted(access.grants.items()):
        if not writable and found.level(path) == 2:
            found.guarded.append(path)
        elif path not in named and found.level(path) < 1 + writable:
            (found.write if writable else found.read).append(Place(path, "the workspace's repository"))
    found.guarded += [path for path in access.copies if found.level(path) == 2]
    writable_ones = [path for path, writable in access.grants.items() if writable]
    tools = toolchains.find(os.environ, caller.home, writable_ones, {access.folder, *writable_ones})
    steps = view.build_over([*system.PRIVATE_FOLDERS], access) if policy.image else view.build(access, tools, caller)
    shown = [step.source for step in steps if isinstance(step, Bind) and not step.devices]
    found.system = [path for path in shown if not any(within(path, grant) for grant in access.grants)]
    found.private = [step.target for step in steps if isinstance(step, Scratch) and step.name != view.COPIES]
    if found.kept_home:
        found.private = [path for path in found.private if path != os.path.realpath(caller.home)]
    masked = [step.target for step in steps if isinstance(step, Mask) and not within(step.target, "/proc")]
    found.hidden = sorted(path for path in {*found.hidden, *access.hidden, *masked} if _is_in_sight(found, path))
    return found


def _is_in_sight(files: Files, path: str) -> bool:
    shown = [*files.system, *(each.path for each in (*files.read, *files.write))]
    return any(overlap(path, folder) for folder in shown)
