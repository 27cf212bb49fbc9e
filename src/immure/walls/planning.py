"""Turn a sandbox's spec into the plan for a container, on which the other walls build too."""

import contextlib
import math
import os
import signal
import time
from collections.abc import Iterator

import msgspec

from immure.walls import foreign_ids, landlock, seccomp, syscalls
from immure.walls.base import SandboxSpec, WallPlan
from immure.walls.init import Init
from immure.walls.launcher import Launcher
from immure.walls.limits import limits
from immure.walls.limits.meter import Meter
from immure.walls.plan import Plan, Scratch, Volume
from immure.walls.rootfs import system
from immure.walls.rootfs.base import RootFileSystem
from immure.walls.rootfs.view import Access

_CAP_SYS_CHROOT = 18


def files_of(spec: SandboxSpec) -> Access:
    """Return a copy of a spec's access, with the files that its network needs."""
    access, network = spec.access, spec.network
    return msgspec.structs.replace(
        access, files=access.files | network.files, replaced=access.replaced | network.replaced
    )


def container_plan(spec: SandboxSpec, root_file_system: RootFileSystem, launcher: Launcher) -> WallPlan:
    """Return the plan, before the spec's amendments. The limits are settled for the cgroups of this `launcher`."""
    access = files_of(spec)
    root = root_file_system.plan(spec.policy, access, spec.network, spec.settings)
    # These are what the sandbox writes to the host's disk, other than through a grant.
    kept = access.kept_folders()
    kept += [overlay.upper for overlay in (*access.overlays, root.image) if overlay]
    kept += dict.fromkeys(step.source for step in access.added if isinstance(step, Volume))
    disk_folders = (*kept, *(access.stores[1:] if access.brokered() else ()))
    # RLIMIT_NPROC does not apply to root, and counts each subordinate id separately.
    is_exempt = os.geteuid() == 0 or bool(root.capabilities)
    settled = limits.resolve(spec.limits, launcher.nest.place, kept_home=bool(disk_folders), is_root=is_exempt)
    cores = settled.cores()
    is_watched = not settled.memory.by_cgroup
    situations = root.situations | {
        "cores": bool(cores),
        "kept home": bool(kept),
        "brokered": bool(access.grants),
        "watched memory": is_watched,
    }
    brokers_set_id = bool(root.image and situations["root"] and not root.capabilities)
    spared: tuple[str, ...] = ("chroot",) if _CAP_SYS_CHROOT in root.capabilities else ()
    spared += syscalls.MODE_CHANGES if brokers_set_id else ()
    program = seccomp.program(frozenset(name for name, applies in situations.items() if applies), spared)
    # Only with subordinate ids, or as an image's root, may calls that name other ids succeed.
    if not (root.capabilities or situations.get("image's root")):
        program = foreign_ids.refusals(*root_file_system.ids or (os.geteuid(), os.getegid())) + program
    brokering = b""
    # Without grants or an image, a broker is needed only for moves under Landlock ABI 1.
    if access.grants or root.image or access.stores:
        hands_over_writes = bool(access.grants) or brokers_set_id
        brokering, _ = seccomp.for_brokering(has_grants=hands_over_writes, makes_moves=landlock.refuses_moves())
    own_variables = {"IMMURE_SANDBOX": spec.policy.isolation, **spec.variables}
    plan = Plan(
        mounts=root.mounts,
        listeners=spec.network.listeners,
        scratch_bytes=settled.scratch_bytes,
        landlock=landlock.rules((Scratch("/", "layer"), *root.mounts) if root.image else root.mounts, landlock.abi()),
        seccomp=program.hex(),
        rlimits=settled.rlimits(spec.helpers),
        cores=cores,
        watched=is_watched,
        hostname=system.HOSTNAME,
        folder=root.folder,
        environment=own_variables | with_network(root.environment, spec.network.variables),
        # A second late, so that the supervisor, which can report the reason, normally ends the sandbox first.
        seconds=None if spec.deadline == math.inf else spec.deadline - time.monotonic() + 1,
        overlays=access.overlays,
        image=root.image,
        capabilities=root.capabilities,
        owners=root.owners,
        allows_set_id=root.allows_set_id,
        opens_low_ports=root.image is not None,
        brokers_set_id=brokers_set_id,
        brokering=brokering.hex(),
    )
    return WallPlan(
        init=plan,
        limits=settled,
        folder=root.folder,
        disk_folders=disk_folders,
        measurer=root.measurer,
        description=root.description,
    )


def with_network(variables: dict[str, str], ours: dict[str, str]) -> dict[str, str]:
    """Add the network's variables. They win, except that Java's options are a list to which the policy may add."""
    java = " ".join(each["JAVA_TOOL_OPTIONS"] for each in (ours, variables) if "JAVA_TOOL_OPTIONS" in each)
    return variables | ours | ({"JAVA_TOOL_OPTIONS": java} if java else {})


@contextlib.contextmanager
def mover_for(init: Init, plan: Plan) -> Iterator[list[int]]:
    """Give the socket of the helper that renames and links for a confined file broker, if this kernel needs one."""
    if not landlock.refuses_moves():
        yield []
        return
    writable = [path for path, rights in plan.landlock.paths.items() if rights & landlock.MAKE_REG]
    with init.start_helper("mover", {"writable": writable, "seccomp": seccomp.for_the_broker().hex()}, (), {}) as mover:
        yield [mover.fileno()]


def start_meter(init: Init, spec: SandboxSpec, plan: WallPlan) -> Meter:
    """Start to watch a confined init's limits."""
    if init.cgroups is None:
        raise init.gone()
    return Meter(
        plan.limits,
        init.cgroups,
        init.handles,
        list(plan.disk_folders),
        growth=spec.growth,
        kill_workload=lambda: init.signal_workload(signal.SIGKILL),
        end_sandbox=init.kill,
        measurer=plan.measurer,
        pids=init.processes.pids,
    )
