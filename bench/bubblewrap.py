"""Command lines for bubblewrap."""

import contextlib
import os
import subprocess
from collections.abc import Callable, Iterable, Sequence

from bench import peers, timing
from immure.inside.core import linux
from immure.walls import plan

# Named one by one, because `--unshare-all` goes on without the user and cgroup namespaces if it cannot make them.
_CONFINEMENT = (
    *(f"--unshare-{name}" for name in ("user", "pid", "net", "ipc", "uts", "cgroup")),
    *("--die-with-parent", "--new-session", "--cap-drop", "ALL"),
)


def minimal(command: Sequence[str]) -> timing.Action:
    """The least that a program needs: /usr, its links, /proc, /dev and /tmp."""
    root = ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
    for path in filter(os.path.exists, ("/usr", "/bin", "/lib", "/lib64")):
        root += ["--symlink", os.readlink(path), path] if os.path.islink(path) else ["--ro-bind", path, path]
    line = [peers.BUBBLEWRAP.path(), *_CONFINEMENT, *root, *command]
    return lambda: timing.run(line)


def with_mounts(steps: Iterable[plan.MountStep], command: Sequence[str]) -> timing.Action:
    """The root that immure builds from these steps."""
    files: list[int] = []
    root = [word for step in steps for word in _options(step, files)]
    line = [peers.BUBBLEWRAP.path(), *_CONFINEMENT, *root, "--remount-ro", "/", *command]

    def run() -> None:
        for file in files:
            os.lseek(file, 0, os.SEEK_SET)
        timing.run(line, pass_fds=files)

    return run


def kept_open(steps: Iterable[plan.MountStep]) -> Callable[[contextlib.ExitStack], None]:
    """Starts one that has run `true`, and waits for its input until the stack is closed."""
    files: list[int] = []
    root = [word for step in steps for word in _options(step, files)]
    line = [peers.BUBBLEWRAP.path(), *_CONFINEMENT, *root, "--remount-ro", "/", "sh", "-c", "/bin/true; echo; read _"]

    def start(stack: contextlib.ExitStack) -> None:
        for file in files:
            os.lseek(file, 0, os.SEEK_SET)
        process = subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=files)
        if not ((output := stack.enter_context(process).stdout) and output.readline()):
            raise timing.Unavailable("it did not start")

    return start


def _options(step: plan.MountStep, files: list[int]) -> list[str]:
    match step:
        case plan.Bind():
            kind = "--dev-bind" if step.devices else "--bind" if step.writable else "--ro-bind"
            return [kind, step.source, step.target]
        case plan.File():
            files.append(linux.memfd_create("content"))
            os.write(files[-1], os.fsencode(step.content))
            return ["--file", str(files[-1]), step.target]
        case plan.Link():
            return ["--symlink", step.to, step.target]
        case plan.Folder():
            return ["--dir", step.target]
        case plan.Proc():
            return ["--proc", step.target]
        case plan.Mask() if not os.path.isdir(step.target):
            return ["--ro-bind", "/dev/null", step.target]
        # bubblewrap makes a devpts only as part of a whole /dev, so a tmpfs stands in for it.
        case plan.Scratch() | plan.Mask() | plan.Terminals():
            return ["--tmpfs", step.target]
    raise timing.Unavailable(f"it has nothing like the step {type(step).__name__}")
