"""A wall, as the record describes it."""

import functools
import hashlib
import os

import msgspec

from immure.errors import HostUnsupported
from immure.walls import landlock
from immure.walls.plan import Bind, File, Link, MountStep, Plan, ProcessPlan, Redirect, Scratch

NAMESPACES = ("user", "mount", "pid", "network", "ipc", "uts", "cgroup")


def layers(isolation: str) -> dict[str, object] | None:
    """Return the layers that every such wall on this host must have in force, or None if none can start."""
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
    """Describe what init is told to allow and to forbid. Long texts are given by their SHA-256."""
    return {
        "mounts": _mounts(plan.mounts),
        "held": [overlay.real for overlay in plan.overlays],
        **({"commands": _of_commands(plan.process)} if plan.process else {}),
        "doors": msgspec.to_builtins(plan.listeners),
        "scratch_bytes": plan.scratch_bytes,
        "landlock": msgspec.to_builtins(plan.landlock),
        "seccomp": _digest(plan.seccomp),
        **({"brokering": _digest(plan.brokering)} if plan.brokering else {}),
        "rlimits": plan.rlimits,
        "cores": plan.cores,
    }


def _of_commands(plan: ProcessPlan) -> dict[str, object]:
    layers = {"landlock": msgspec.to_builtins(plan.landlock), "seccomp": _digest(plan.seccomp), "address": plan.address}
    return layers | ({"command_landlock": msgspec.to_builtins(plan.command_landlock)} if plan.command_landlock else {})


_latest: tuple[tuple[MountStep, ...], list[list[str]]] = ((), [])


def _mounts(steps: tuple[MountStep, ...]) -> list[list[str]]:
    global _latest
    latest = _latest
    if latest[0] is not steps:
        latest = _latest = steps, [_step(step) for step in steps]
    return latest[1]


def _step(step: MountStep) -> list[str]:
    if isinstance(step, Bind):
        kind = "device" if step.devices else "write" if step.writable or step.is_brokered else "read"
        return [kind, step.target] if step.source == step.target else [kind, step.target, step.source]
    described = ["private" if isinstance(step, Scratch) else type(step).__name__.lower(), step.target]
    if isinstance(step, Link | Redirect):
        described.append(step.to)
    elif isinstance(step, File):
        described.append(_digest(step.content))
    return described


@functools.lru_cache(maxsize=16)
def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()
