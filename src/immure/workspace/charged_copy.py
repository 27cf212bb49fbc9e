"""Copy folders from within a sandbox's cgroup, since the kernel charges a file in a tmpfs to whoever wrote it."""

import json
import os
import subprocess
import sys

from immure.workspace import trees

_PROGRAM = "import sys; sys.path.append(sys.argv[1]); from immure.workspace.charged_copy import main; main()"


def copy(source: int, names: list[str], target: int, cgroup: int) -> None:
    """Do what `trees.Copier` does, in a process that first joins a cgroup by writing to the file `cgroup`."""
    from immure.walls import launcher

    command, environment = launcher.python_for(_PROGRAM)
    request = json.dumps([source, names, target, cgroup]).encode()
    done = subprocess.run(
        command,
        input=request,
        capture_output=True,
        env=environment,
        pass_fds=(source, target, cgroup),
        start_new_session=True,
        check=False,
    )
    if done.stdout:
        raise OSError(*json.loads(done.stdout))
    if done.returncode:
        raise OSError(0, "the copying was cut short, perhaps for lack of memory")


def main() -> None:
    source, names, target, cgroup = json.load(sys.stdin)
    try:
        os.write(cgroup, b"0")
        for name in names:
            trees.Copier(target).copy_one(source, name, name)
    except OSError as error:
        print(json.dumps([error.errno, error.strerror]))
