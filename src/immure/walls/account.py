"""A wall, as the record describes it."""

import functools
import hashlib
import os

import msgspec

from immure.errors import HostUnsupported
from immure.walls import landlock
from immure.walls.plan import Bind, File, Link, Plan, ProcessPlan, Redirect, Scratch, Step

NAMESPACES = ("user", "mount", "pid", "network", "ipc", "uts", "cgroup")


def layers(isolation: str) -> dict[str, object] | None:
    """What every such wall on this host has in force, or else does not start. None if none can start."""
    try:
        abi = landlock.abi()
    except HostUnsupported:
        return None
    fixed = {"seccomp": "allowlist", "capabilities": "none", "no_new_privs": True}
    return {
        "namespaces": () if isolation == "process" else NAMESPACES,
        "landlock": abi,
        **fixed,
        "kernel": os.uname().release,
    }


def of_plan(plan: Plan) -> dict[str, object]:
    """What init is told to allow and to forbid. Long texts are given by their SHA-256."""
    return {
        "mounts": _mounts(plan.mounts),
        "pinned": {step.target: step.pinned for step in plan.mounts if isinstance(step, Bind) and step.pinned},
        "held": [overlay.real for overlay in plan.overlays],
        **({"commands": _of_commands(plan.process)} if plan.process else {}),
        "doors": msgspec.to_builtins(plan.doors),
        "scratch_bytes": plan.scratch_bytes,
        "landlock": msgspec.to_builtins(plan.landlock),
        "seccomp": _digest(plan.seccomp),
        "rlimits": plan.rlimits,
        "cores": plan.cores,
    }


def _of_commands(plan: ProcessPlan) -> dict[str, object]:
    return {"landlock": msgspec.to_builtins(plan.landlock), "seccomp": _digest(plan.seccomp), "address": plan.address}


_latest: tuple[tuple[Step, ...], list[list[str]]] = ((), [])


def _mounts(steps: tuple[Step, ...]) -> list[list[str]]:
    global _latest
    latest = _latest
    if latest[0] is not steps:
        latest = _latest = steps, [_step(step) for step in steps]
    return latest[1]


def _step(step: Step) -> list[str]:
    if isinstance(step, Bind):
        kind = "device" if step.devices else "write" if step.writable else "read"
        return [kind, step.target, *[step.source] * (step.source != step.target)]
    more = [step.to] if isinstance(step, Link | Redirect) else [_digest(step.content)] if isinstance(step, File) else []
    return ["private" if isinstance(step, Scratch) else type(step).__name__.lower(), step.target, *more]


@functools.lru_cache(maxsize=16)
def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()
