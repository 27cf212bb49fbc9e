"""Helpers that several test modules share."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from support import this_host

IMMURE = [sys.executable, "-m", "immure"]
SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
#: A Python that every sandbox can see.
PYTHON = "/usr/bin/python3"
SLOW_PROCESS, SLOW_VM = (pytest.param(wall, marks=pytest.mark.slow) for wall in ("process", "microvm"))
#: For a test of something that only a container has.
container_only = pytest.mark.parametrize("wall", ["container"])
#: For one of something that the process wall lacks, or that a micro-VM lacks.
with_namespaces = pytest.mark.parametrize("wall", ["container", SLOW_VM])
on_the_hosts_kernel = pytest.mark.parametrize("wall", ["container", "process"])
#: For one that the quick suite runs behind the container wall alone.
slow_elsewhere = pytest.mark.parametrize("wall", ["container", SLOW_PROCESS, SLOW_VM])


def need(program):
    """The path of a system program. The test skips without it."""
    path = shutil.which(program, path=f"{SYSTEM_PATH}:/usr/sbin:/sbin")
    if path is None:
        pytest.skip(f"needs {program}")
    if program in ("bwrap", "unshare"):
        this_host.need_namespaces()
    return path


def immure(*arguments, timeout=120, **options):
    """Run the command line to its end, and return the completed process, with its output as text."""
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    options.setdefault("text", True)
    return subprocess.run([*IMMURE, *map(str, arguments)], capture_output=True, timeout=timeout, **options)


def git(folder, *arguments):
    command = [need("git"), "-C", str(folder), *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def record(task="last"):
    """The entries in a task's log, without one that is still being written."""
    tasks = Path(os.environ["IMMURE_HOME"], "tasks")
    folder = max(tasks.iterdir()) if task == "last" else tasks / task
    return [json.loads(line) for line in (folder / "log.jsonl").read_bytes().split(b"\n")[:-1]]


def eventually(condition, patience=20):
    """Wait for something that must happen, and return it."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        this_host.stop_waiting_if_refused()
        time.sleep(0.02)
    return value


@contextlib.contextmanager
def folder_in(parent):
    """A temporary folder that is removed whatever its modes are."""
    from immure.workspace import trees

    folder = tempfile.mkdtemp(dir=parent)
    try:
        yield folder
    finally:
        trees.remove(folder)
