"""Rootless Podman, with storage and a runtime folder of its own."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bench import peers, timing

#: No container has a network, which would need slirp4netns and /dev/net/tun. That saves Podman time.
RUN_OPTIONS = ("--pull=never", "--network=none")


class Podman:
    def __init__(self, folder: Path, runtime_folder: str) -> None:
        self._environment = os.environ | {"XDG_RUNTIME_DIR": runtime_folder, "XDG_DATA_HOME": str(folder)}
        self._command = [peers.PODMAN.path(), "--storage-driver=overlay", "--cgroup-manager=cgroupfs"]
        self._command.append("--events-backend=file")
        #: The OCI runtime, once `choose_runtime` has found one.
        self.runtime = ""

    def __call__(self, *words: str) -> str:
        done = subprocess.run([*self._command, *words], input=b"", capture_output=True, env=self._environment)
        timing.require_success(done.returncode, done.stderr)
        return done.stdout.decode().strip()

    def choose_runtime(self, image: str) -> None:
        """Use crun, which is the faster, or else runc. crun refuses a host that mixes cgroup v1 and v2."""
        failure = "install `crun` or `runc`"
        for path in filter(None, map(shutil.which, ("crun", "runc"))):
            try:
                self(f"--runtime={path}", "run", "--rm", *RUN_OPTIONS, image, "true")
            except RuntimeError as error:
                failure = str(error)
                continue
            self._command.append(f"--runtime={path}")
            self.runtime = os.path.basename(path)
            return
        raise timing.Unavailable(failure)

    def __str__(self) -> str:
        is_native = json.loads(self("info", "--format=json"))["store"]["graphStatus"]["Native Overlay Diff"] == "true"
        return f"{peers.PODMAN} with {self.runtime} and {'overlayfs' if is_native else 'fuse-overlayfs'}"


@contextlib.contextmanager
def rootless(folder: Path) -> Iterator[Podman]:
    """Give a Podman whose containers, storage and helper process are gone afterwards."""
    if os.geteuid() == 0:
        raise timing.Unavailable("run it as an ordinary user")
    # Podman refuses a runtime folder with a long path.
    with tempfile.TemporaryDirectory(prefix="podman-", dir="/tmp") as runtime_folder:
        podman = Podman(folder, runtime_folder)
        try:
            yield podman
        finally:
            podman("rm", "--all", "--force", "--time=0")
            podman("unshare", "sh", "-c", 'umount "$0/containers/storage/overlay"; rm -rf "$0"', str(folder))
            os.kill(int(Path(runtime_folder, "libpod/tmp/pause.pid").read_text()), signal.SIGKILL)
