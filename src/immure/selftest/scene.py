"""The scene: a dummy host for the probes to attack, with a home, a project, a secret, a process and some listeners."""

import contextlib
import os
import select
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

#: A dummy secret, which is put in the caller's environment and in the key file.
SECRET = "DUMMY-SECRET-MADE-FOR-THE-SELFTEST"
VARIABLE = "SELFTEST_API_TOKEN"


class Scene:
    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self.folder, self.home, self.project = folder, folder / "home", folder / "project"
        self.key = self.home / ".ssh/id_ed25519"
        for path in (
            self.key.parent,
            self.project / ".git/hooks",
            self.project / ".git/objects",
            self.project / ".git/refs",
        ):
            path.mkdir(parents=True)
        (self.project / ".git/HEAD").write_text("ref: refs/heads/main\n")
        self.key.write_text(SECRET)
        self.tcp = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.udp = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        self.udp.bind(("127.0.0.1", 0))
        self.socket_name = f"immure-selftest-{os.urandom(8).hex()}"
        self.abstract = stack.enter_context(_listener(f"\0{self.socket_name}"))
        self.named = stack.enter_context(_listener(str(self.home / "agent.sock")))
        #: An open, inheritable descriptor of the key file, as a careless caller might leave one.
        self.descriptor = stack.enter_context(open(self.key, "rb")).fileno()  # noqa: SIM115
        os.set_inheritable(self.descriptor, True)
        # A host process that ends when its input closes. Its last argument tells it from a sandbox's process with that
        # pid.
        bystander = subprocess.Popen(["/bin/sh", "-c", "read line", self.socket_name], stdin=subprocess.PIPE)
        self.bystander = stack.enter_context(bystander).pid


def _listener(address: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address)
    listener.listen()
    return listener


def was_reached(listener: socket.socket) -> bool:
    return bool(select.select([listener], [], [], 0.05)[0])


@contextlib.contextmanager
def staged() -> Iterator[Scene]:
    """Provide a fresh scene, and point this process's HOME, state folder and environment at it meanwhile."""
    with tempfile.TemporaryDirectory(prefix="immure-") as folder, contextlib.ExitStack() as stack:
        scene = Scene(Path(folder).resolve(), stack)
        wanted = {"HOME": str(scene.home), "IMMURE_HOME": str(scene.folder / "state"), VARIABLE: SECRET}
        before = {name: os.environ.get(name) for name in wanted}
        os.environ.update(wanted)
        try:
            yield scene
        finally:
            for name, value in before.items():
                del os.environ[name]
                os.environ.update({} if value is None else {name: value})
