"""What it costs to start a sandbox, and a command in one."""

import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from bench import bubblewrap, peers, table, timing
from bench.timing import Action, Contender
from immure import Sandbox
from immure.api.lifetime import Lifetime
from immure.api.session import Session
from immure.policy import Policy, PolicySource
from immure.walls.plan import Step

PEERS = (peers.NONO, peers.SANDLOCK, peers.SRT)

TRUE = [shutil.which("true", path=os.defpath) or "true"]
_SYSTEM = [path for path in ("/usr", "/bin", "/lib", "/lib64", "/etc") if os.path.exists(path)]
_MANY_FILES, _FILES_IN_A_FOLDER = 200_000, 100


def measure(folder: Path, effort: float) -> Iterator[str]:
    yield _new_sandbox(300 * effort)
    yield _process_wall(300 * effort)
    yield _open_sandbox(1000 * effort)
    yield _command_line(folder, 40 * effort)
    yield _large_workspace(folder, 200 * effort)


def _new_sandbox(rounds: float) -> str:
    mounts, limits_by = _default_plan()
    ours = Contender(f"immure, every layer (memory limit: {limits_by})", lambda: partial(_start_run_close, None))
    others = {
        _peer(f"{peers.BUBBLEWRAP}, the same mounts", partial(bubblewrap.with_mounts, mounts, TRUE)): 2.0,
        _peer(f"{peers.BUBBLEWRAP}, a minimal root", partial(bubblewrap.minimal, TRUE)): 2.0,
        _peer(f"{peers.NONO}, no namespaces", partial(timing.in_own_process, _nono)): None,
        _peer(f"{peers.SANDLOCK}, no namespaces", partial(timing.in_own_process, _sandlock)): None,
    }
    timing.interleave([ours, *others], rounds)
    return table.comparison("`Sandbox()`, run `true`, close", ours, others)


def _process_wall(rounds: float) -> str:
    ours = Contender("immure, the process wall", lambda: partial(_start_run_close, {"isolation": "process"}))
    others: dict[Contender, float | None] = {_peer(str(peers.SANDLOCK), partial(timing.in_own_process, _sandlock)): 1.0}
    timing.interleave([ours, *others], rounds)
    return table.comparison("Start, `true` and close, without namespaces", ours, others)


def _open_sandbox(rounds: float) -> str:
    with Sandbox() as box:
        ours = Contender("`Sandbox.run`", lambda: partial(_run_in, box))
        bare = Contender("`subprocess.run`, unconfined", lambda: partial(timing.run, TRUE))
        timing.interleave([ours, bare], rounds)
    return table.comparison("`true` in an open sandbox", ours, {bare: 2.0})


def _command_line(folder: Path, rounds: float) -> str:
    project = _repository(folder / "project")
    line = [str(Path(sys.executable).with_name("immure")), "run", "--", "true"]
    ours = Contender("`immure run -- true`", lambda: partial(timing.run, line, cwd=project))
    others = {
        _peer(str(peers.SRT), partial(_srt, folder, project)): 0.5,
        _peer(f"gVisor {peers.RUNSC}", partial(_runsc, folder, project)): None,
        Contender("`python -c pass`, unconfined", lambda: partial(timing.run, [sys.executable, "-c", "pass"])): None,
    }
    timing.interleave([ours, *others], rounds)
    return table.comparison("The command line, in a git repository", ours, others)


def _large_workspace(folder: Path, rounds: float) -> str:
    def contender(name: str, workspace: Path) -> Contender:
        return Contender(name, lambda: partial(_start_run_close, {"workspace": {"path": str(workspace)}}))

    large = contender(f"{_MANY_FILES:,} files", _fill(_repository(folder / "large")))
    empty = contender("no files", _repository(folder / "empty"))
    timing.interleave([large, empty], rounds)
    return table.comparison("Start, `true` and close, in a live git repository", large, {empty: None})


def _start_run_close(policy: PolicySource) -> None:
    with Sandbox(policy) as box:
        _run_in(box)


def _run_in(box: Sandbox) -> None:
    result = box.run(TRUE)
    timing.require_success(result.exit_code, result.stderr)


def _default_plan() -> tuple[tuple[Step, ...], str]:
    """The mounts of `Sandbox()`, and the mechanism that holds its memory limit."""
    task = Lifetime(Policy(), logs=False)
    try:
        cell = Session.open(task).cell
        return cell.plan.mounts, cell.limits.memory.mechanism
    finally:
        task.close()


def _peer(name: str, prepare: Callable[[], Action]) -> Contender:
    return Contender(name, prepare, is_peer=True)


def _nono() -> Action:
    nono = peers.NONO.load()

    def run() -> None:
        grants = nono.CapabilitySet()
        for path in _SYSTEM:
            grants.allow_path(path, nono.AccessMode.READ)
        grants.block_network()
        result = nono.sandboxed_exec(grants, TRUE, cwd="/usr")
        timing.require_success(result.exit_code, result.stderr)

    return run


def _sandlock() -> Action:
    sandlock = peers.SANDLOCK.load()

    def run() -> None:
        result = sandlock.Sandbox(fs_readable=_SYSTEM).run(TRUE)
        timing.require_success(result.exit_code, result.stderr)

    return run


def _srt(folder: Path, project: Path) -> Action:
    for program in peers.SRT_NEEDS:
        program.path()
    settings = folder / "srt.json"
    network: dict[str, list[str]] = {"allowedDomains": [], "deniedDomains": []}
    files = {"denyRead": [], "allowWrite": ["."], "denyWrite": []}
    settings.write_text(json.dumps({"network": network, "filesystem": files}))
    return partial(timing.run, [peers.SRT.path(), "--settings", str(settings), "true"], cwd=project)


def _runsc(folder: Path, project: Path) -> Action:
    options = ["--rootless", "--network=none", "--ignore-cgroups", f"--root={folder / 'runsc'}"]
    return partial(timing.run, [peers.RUNSC.path(), *options, "do", *TRUE], cwd=project)


def _repository(folder: Path) -> Path:
    timing.run(["git", "init", "--quiet", str(folder)])
    return folder


def _fill(workspace: Path) -> Path:
    for number in range(_MANY_FILES // _FILES_IN_A_FOLDER):
        package = workspace / "node_modules" / f"package-{number}"
        package.mkdir(parents=True)
        for name in range(_FILES_IN_A_FOLDER):
            os.mknod(f"{package}/{name}.js")
    return workspace
