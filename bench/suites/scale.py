"""What a thousand live sandboxes cost, and what the wall costs a real build."""

import contextlib
import os
import re
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from bench import bubblewrap, peers, table, timing
from bench.timing import Action, Contender
from immure import Sandbox, Task
from immure.runtime.features.registry import start_sandbox

PEERS = (peers.SIMPLEJSON,)

_STEPS, _SAMPLE = (10, 100, 1000), 10
_BUILD = """
export REQUIRE_SPEEDUPS=1 PYTHONDONTWRITEBYTECODE=1
rm -rf build simplejson/*.so && "$0" setup.py -q build_ext --inplace && "$0" -m pytest -q -p no:cacheprovider simplejson
"""


def measure(folder: Path, effort: float) -> Iterator[str]:
    yield _build(folder, 30 * effort)
    yield _crowd([count for count in _STEPS if count <= max(1000 * effort, 10)])


def _crowd(steps: list[int]) -> str:
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard := resource.getrlimit(resource.RLIMIT_NOFILE)[1], hard))
    with Task() as task:
        mounts = start_sandbox(task._runtime).plan.mounts
    rows = list(_grow("immure", _open_sandbox, steps, has_targets=True))
    with contextlib.suppress(timing.Unavailable):
        rows += _grow(f"{peers.BUBBLEWRAP}, the same mounts", bubblewrap.kept_open(mounts), steps, has_targets=False)
    header = ("", "live", "PSS each, MB", "kernel each, MB", "latest start, ms", "of the first", "target")
    return f"### Live sandboxes of one supervisor\n\n{table.markdown(header, rows)}"


def _open_sandbox(stack: contextlib.ExitStack) -> None:
    result = stack.enter_context(Sandbox()).run(["true"])
    timing.require_success(result.exit_code, result.stderr)


def _grow(
    name: str, start: Callable[[contextlib.ExitStack], None], steps: list[int], *, has_targets: bool
) -> Iterator[tuple[str, ...]]:
    time.sleep(5)  # The kernel is still tearing down what came before.
    seconds: list[float] = []
    before = _proportional(), _kernels()
    with contextlib.ExitStack() as stack:
        for count in steps:
            while len(seconds) < count:
                began = time.perf_counter()
                start(stack)
                seconds.append(time.perf_counter() - began)
            own, kernels = (
                (now - then) / count for now, then in zip((_proportional(), _kernels()), before, strict=True)
            )
            first, latest = statistics.median(seconds[:_SAMPLE]), statistics.median(seconds[-_SAMPLE:])
            verdicts = ("met" if each else "MISSED" for each in (own <= 2, latest <= 2 * first))
            target = "2 MB: {}; twice the first: {}".format(*verdicts) if has_targets and count == _STEPS[-1] else ""
            figures = (f"{each:.2f}" for each in (own, kernels, latest * 1000, latest / first))
            yield name, f"{count:,}", *figures, target


def _proportional(pid: int | str = "self") -> float:
    """Megabytes, of a process and all its descendants."""
    try:
        children = [each for path in Path(f"/proc/{pid}/task").glob("*/children") for each in path.read_text().split()]
        return _megabytes(f"/proc/{pid}/smaps_rollup", "Pss") + sum(map(_proportional, children))
    except (FileNotFoundError, ProcessLookupError):
        return 0


def _kernels() -> float:
    return _megabytes("/proc/meminfo", "Slab|KernelStack|PageTables|Percpu")


def _megabytes(path: str, names: str) -> float:
    return sum(map(int, re.findall(rf"^(?:{names}): +(\d+) kB", Path(path).read_text(), re.MULTILINE))) * 1024 / 1e6


def _build(folder: Path, rounds: float) -> str:
    line, title = ["sh", "-c", _BUILD, sys.executable], f"Building and testing {peers.SIMPLEJSON}"
    try:
        peers.GCC.path()
        timing.run(["tar", "--no-same-owner", "-xf", str(peers.SIMPLEJSON.path())], cwd=folder)
    except timing.Unavailable as why:
        return f"### {title}\n\nNot measured: {why}."
    project = next(folder.iterdir())
    policy = {"workspace": {"path": str(project)}, "files": {"read": [sys.prefix, sys.base_prefix]}}
    variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    def inside() -> None:
        with Sandbox(policy) as box:
            result = box.run(line, env=variables)
        timing.require_success(result.exit_code, result.stderr)

    def outside() -> Action:
        return partial(timing.run, line, cwd=project, env=os.environ | variables)

    ours, bare = Contender("in a new sandbox", lambda: inside), Contender("unconfined", outside)
    timing.interleave([ours, bare], rounds)
    return table.comparison(title, ours, {bare: 1.1})
