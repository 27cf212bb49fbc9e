"""Hold changes for review, and compare folders."""

import os
import stat
import subprocess
from pathlib import Path

from immure import Sandbox
from support import eventually

REVIEW = {"workspace": {"mode": "review"}}


def do(box, script):
    """Run a script that must succeed, and return its output."""
    result = box.run(["sh", "-ec", script], timeout=90)
    assert result.exit_code == 0, (result.stderr, result.denials)
    return result.stdout.decode()


def outside(script, folder=None):
    """The same on the host. It returns once a later change would get a later time."""
    done = subprocess.run(["sh", "-ec", script], cwd=folder, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr
    clock = Path(os.environ["HOME"], ".clock")
    clock.touch()
    then = clock.stat().st_ctime_ns
    eventually(lambda: clock.touch() or clock.stat().st_ctime_ns > then)
    return done.stdout


def held(script, policy=None, *, meanwhile=None, **options):
    """An ended sandbox that holds what a script did. `meanwhile` is done outside before it ends."""
    with Sandbox({**REVIEW, **(policy or {})}, **options) as box:
        do(box, script)
        if meanwhile:
            outside(meanwhile)
    return box


def names(changes):
    return [each.path for each in changes]


def snapshot(top, *, exact=False):
    """The type, mode and content of each path. If `exact`, also each file's time and other names."""
    found, inodes = {}, {}
    for path in sorted(Path(top).rglob("*")):
        status, name = path.lstat(), str(path.relative_to(top))
        content = path.read_bytes() if stat.S_ISREG(status.st_mode) else path.is_symlink() and os.readlink(path)
        found[name] = (stat.filemode(status.st_mode), content)
        if exact and not stat.S_ISDIR(status.st_mode):
            found[name] += (status.st_mtime_ns, inodes.setdefault(status.st_ino, name))
    return found


def held_folder(box):
    return Path(os.environ["IMMURE_HOME"], "held", box.task.id, "1")
