"""Ray clusters for tests. A head calls out and listens everywhere, so one runs only where loopback is all there is."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

from support import eventually, need
from support.processes import is_running

HEAD, JOINER = "127.0.0.2", "127.0.0.3"
TOKEN = "a-dummy-token-for-the-tests"

_MARK = "PYTEST_RAY_FOLDER"


def apart(command, folder):
    """Run a command in namespaces of its own, which end with it."""
    unshare = [need("unshare"), *["--map-root-user"] * (os.geteuid() != 0)]
    unshare += ["--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    # The shell stays as PID 1, to reap orphans.
    shell = ["sh", "-c", f'{need("ip")} link set lo up && "$@"; exit $?', "sh"]
    return subprocess.run(
        [*unshare, *shell, *map(str, command)],
        env=os.environ | {_MARK: str(folder), "PYTEST_NO_SKIPS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )


class Ray:
    """A head, and any nodes that join it. Each has its own HOME and state folder, as another machine would."""

    def __init__(self, name="ray", port=6379, **settings):
        assert [name for _, name in socket.if_nameindex()] == ["lo"] and _MARK in os.environ, "this needs `apart`"
        self.folder = Path(os.environ[_MARK], name)
        self.folder.mkdir()
        self.address, self._settings = f"{HEAD}:{port}", settings
        self.token_file = self.folder / "token"
        self.token_file.write_text(TOKEN)
        self.nodes = {}
        self._start("head", HEAD, "--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={self.folder}")

    def environment(self, name):
        (home := self.folder / f"home-{name}").mkdir(exist_ok=True)
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        return {
            "PATH": os.environ["PATH"],
            "HOME": str(home),
            "IMMURE_HOME": str(self.state(name)),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(self.token_file),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1/",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0" if name in ("head", "driver") else "1",
            **self._settings,
        }

    def state(self, name):
        return self.folder / f"state-{name}"

    def join(self, name, *, under=()):
        self._start(name, JOINER, f"--address={self.address}", under=under)

    def _start(self, name, address, *options, under=()):
        log = self.folder / f"{name}.log"
        command = [*under, sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *options]
        command += [f"--node-ip-address={address}", "--num-cpus=1", f"--memory={2 << 30}"]
        command += [f"--object-store-memory={80 << 20}"]
        own = {"RAY_AUTH_TOKEN": TOKEN, "NODE_NAME": name, "PYTHONUNBUFFERED": "1"}
        with log.open("w") as output:
            process = self.nodes[name] = subprocess.Popen(
                command, env=self.environment(name) | own, stdout=output, stderr=output
            )
        eventually(lambda: process.poll() is not None or "Ray runtime started" in log.read_text(), 120)
        assert process.poll() is None, log.read_text()

    def kill(self, name):
        """SIGKILL a node's raylet, and nothing else."""
        (raylet,) = [pid for pid in children(self.nodes[name].pid) if title(pid).split("\0")[0].endswith("/raylet")]
        os.kill(raylet, signal.SIGKILL)

    def actors(self):
        found = [each for node in self.nodes.values() for pid in children(node.pid) for each in children(pid)]
        return {pid for pid in found if title(pid).startswith("ray::Node") and is_running(pid)}


def children(pid):
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if int(Path("/proc", name, "stat").read_text().rpartition(")")[2].split()[1]) == pid:
                found.append(int(name))
    return found


def title(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_text()
    return ""
