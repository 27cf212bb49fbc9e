"""The supervisor's end of the launcher. The command line starts it first, so this module imports little."""

import atexit
import contextlib
import fcntl
import os
import select
import socket
import sys
import threading

from immure.errors import HostUnsupported
from immure.inside import linux, wire
from immure.walls import hierarchies

TYPE_CHECKING = False
if TYPE_CHECKING:
    from immure.walls.cgroups import Nest

#: The folder that the `immure` package was imported from.
IMPORT_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))

_PROGRAM = "import sys; sys.path.append(sys.argv[1]); from immure.inside.launcher import main; main()"
_PATIENCE = 30


class Launcher:
    def __init__(self, prefix: list[str]) -> None:
        self._socket, theirs = wire.pair()
        self._nest: Nest | None = None
        self._lock = threading.Lock()
        with theirs:
            self.pid = _spawn([*prefix, sys.executable, "-I", "-S", "-X", "utf8", "-c", _PROGRAM, IMPORT_ROOT], theirs)

    def answers(self) -> bool:
        self._socket.settimeout(_PATIENCE)
        try:
            wire.send(self._socket, {"op": "ping"})
            return bool(wire.receive(self._socket)[0])
        except OSError:
            return False
        finally:
            self._socket.settimeout(None)

    def has_died(self) -> bool:
        poll = select.poll()
        poll.register(self._socket, select.POLLHUP)
        return bool(poll.poll(0))

    def start_init(self, *, op: str = "start") -> socket.socket:
        """Ask for a new init or another kind of clone, and return its control socket without waiting for it."""
        self.nest.make_room()
        ours, theirs = wire.pair()
        with theirs:
            try:
                wire.send(self._socket, {"op": op}, [theirs.fileno()])
            except OSError:
                ours.close()
                raise
        return ours

    @property
    def nest(self) -> "Nest":
        from immure.walls.cgroups import Nest

        with self._lock:
            self._nest = self._nest or Nest(self.pid, self._entrust)
            return self._nest

    def _entrust(self, cgroup: str) -> None:
        wire.send(self._socket, {"op": "tidy", "cgroups": [cgroup]})

    def let_go(self) -> None:
        self._socket.close()
        if self._nest:
            self._nest.let_go()

    def stop(self) -> None:
        """Returns once every init is dead and every cgroup is gone."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(self.pid, 0)
        if self._nest:
            self._nest.remove()
        self.let_go()


def _spawn(argv: list[str], channel: socket.socket) -> int:
    process = linux.pidfd_open(os.getpid())
    # Moved clear of 0 to 4 first, so that placing one cannot overwrite the other.
    handed = [fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, 5) for each in (channel.fileno(), process)]
    actions = [
        *((os.POSIX_SPAWN_OPEN, number, "/dev/null", os.O_RDWR, 0) for number in range(3)),
        *((os.POSIX_SPAWN_DUP2, each, number) for number, each in enumerate(handed, 3)),
    ]
    # Only what systemd-run needs to find its manager, and what this interpreter may need to start at all.
    environment = {"XDG_RUNTIME_DIR": f"/run/user/{os.geteuid()}"} if argv[0] != sys.executable else {}
    environment |= {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
    try:
        return os.posix_spawn(argv[0], argv, environment, file_actions=actions, setpgroup=0)
    finally:
        wire.close_all([process, *handed])


_current: Launcher | None = None
_lock = threading.Lock()


def current(*, unless: Launcher | None = None) -> Launcher:
    """This process's launcher, started on first use, or anew if it has died, as `unless` was found to have."""
    global _current
    with _lock:
        if _current is not None and (_current is unless or _current.has_died()):
            _current.stop()
            _current = None
        if _current is None:
            _current = _start()
        return _current


def _start() -> Launcher:
    try:
        if prefix := hierarchies.scope_command():
            launcher = Launcher(prefix)
            if launcher.answers():
                return launcher
            with contextlib.suppress(ProcessLookupError):
                os.kill(launcher.pid, 9)
            launcher.stop()
        return Launcher([])
    except OSError as error:
        raise HostUnsupported(
            f"cannot start the launcher with {sys.executable}: {error.strerror}", fix="run `immure doctor`"
        ) from None


def _stop() -> None:
    if _current:
        _current.stop()


def _forget_after_fork() -> None:
    global _current, _lock
    if _current:
        _current.let_go()
    _current, _lock = None, threading.Lock()


atexit.register(_stop)
os.register_at_fork(after_in_child=_forget_after_fork)
