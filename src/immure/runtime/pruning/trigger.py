"""Start a round of automatic pruning in a short-lived process, so that no task waits for it or fails with it."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable

from immure import state, version
from immure.runtime import housekeeping
from immure.state import locks

# Not the lowest priority: a busy machine would then starve the round, while `immure prune` waits for its lock.
_PROGRAM = """
import os, sys
os.nice(5)
sys.path += sys.argv[1:]
from immure.runtime.pruning.automatic import main
main()
"""


def attend(tell: Callable[[str], None]) -> None:
    """Pass on what the latest round had to say, and start another if one is due. Of many callers at once, one does."""
    path = housekeeping.pruning_news()
    with locks.holding(path, wait=False), open(path, "r+", encoding="utf-8", errors="replace") as news:
        started = os.path.getmtime(path)
        for line in news.read().splitlines():
            tell(line)
        news.truncate(0)
        if is_due := housekeeping.is_pruning_due(started):
            started = time.time()
        os.utime(path, (started, started))
    if is_due:
        _start_round()


def _start_round() -> None:
    # The current folder and the caller's own import path may be a workload's to write, so neither is used.
    root = os.path.dirname(os.path.dirname(os.path.abspath(version.__file__)))
    libraries = [path for path in sys.path if path == root or path.endswith(("/site-packages", "/dist-packages"))]
    environment = {name: os.environ[name] for name in ("HOME", "LD_LIBRARY_PATH") if name in os.environ}
    child = subprocess.Popen(
        [sys.executable, "-I", "-S", "-X", "utf8", "-c", _PROGRAM, *libraries, root],
        env=environment | {"IMMURE_HOME": state.folder(), "PATH": os.defpath},
        cwd="/",
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    if sys.platform == "linux":
        from immure.walls.limits import hierarchies

        hierarchies.companions.add(child.pid)  # As a stranger in our cgroup, it would cost sandboxes theirs.
    threading.Thread(target=child.wait, name="immure-prune", daemon=True).start()
