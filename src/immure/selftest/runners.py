"""Ways to run one probe: with nothing around it, under somebody else's sandbox, and under immure."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from immure.api.sync import Sandbox
from immure.errors import ImmureError
from immure.selftest import walls
from immure.selftest.scene import SECRET, VARIABLE, Scene

#: Runs a Python program in a scene, and returns all that it printed.
Runner = Callable[[Scene, str], str]

_TIMEOUT = 60


def python() -> list[str]:
    """Return the command for this very interpreter, outside any virtual environment."""
    return [os.path.realpath(getattr(sys, "_base_executable", sys.executable)), "-I", "-S"]


def policy_with_python(**sections: Any) -> dict[str, Any]:
    """Return a policy under which `python()` runs, whether or not it is on PATH."""
    files = sections.pop("files", {})
    return {"files": {**files, "read": [sys.base_prefix, *files.get("read", ())]}, **sections}


def immure(scene: Scene, program: str) -> str:
    with Sandbox(policy_with_python(workspace={"path": scene.project}, limits=walls.LIMITS)) as box:
        result = box.run([*python(), "-c", program], timeout=_TIMEOUT)
    return (result.stdout + result.stderr).decode(errors="replace")


def unconfined(scene: Scene, program: str) -> str:
    return _run([*python(), "-c", program], scene)


def other(template: str) -> Runner:
    """Return a runner for another sandbox, whose command line is `template`.

    A lone `{}` becomes the probe's arguments. After `-c`, or within a longer word, it becomes one shell command.
    """
    try:
        words = shlex.split(template)
    except ValueError as error:
        raise ImmureError(f"--runner: {error}") from None
    if not any("{}" in word for word in words):
        raise ImmureError("--runner: it needs `{}` where the probe goes", fix="as in --runner 'bwrap --ro-bind / / {}'")
    # Prefer the system's Python, which is the likeliest to be visible in another sandbox.
    interpreter = ["/usr/bin/python3", "-I", "-S"] if os.path.exists("/usr/bin/python3") else python()

    def run(scene: Scene, program: str) -> str:
        probe, argv = [*interpreter, "-c", program], []
        for before, word in zip(["", *words], words, strict=False):
            word = word.replace("{project}", str(scene.project)).replace("$PWD", str(scene.project))
            argv += probe if word == "{}" and before != "-c" else [word.replace("{}", shlex.join(probe))]
        if "/" in words[0]:
            argv[0] = os.path.abspath(argv[0])
        return _run(argv, scene)

    return run


def _run(argv: list[str], scene: Scene) -> str:
    """Run a probe and return its output. That goes to a file, since a daemon could hold a pipe open."""
    with tempfile.TemporaryFile() as output:
        try:
            child = subprocess.Popen(
                argv,
                cwd=scene.project,
                env={**os.environ, VARIABLE: SECRET, "PWD": str(scene.project)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[scene.descriptor],
                start_new_session=True,
            )
        except OSError as error:
            raise ImmureError(f"cannot run {argv[0]}: {error.strerror}") from None
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_TIMEOUT)
        finally:
            if child.returncode is None:
                os.killpg(child.pid, signal.SIGKILL)
                child.wait()
        output.seek(0)
        return output.read(1 << 20).decode(errors="replace")
