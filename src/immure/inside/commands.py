"""init's side of commands: start them, report their ends, and end one with everything that it started."""

from __future__ import annotations

import errno
import functools
import os
import resource
import select
import signal
import socket
import time

from immure.inside import family, linux, terminal, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from immure.inside.wire import Message

    Waits = Iterator[tuple[int, int]]

# Linux ignores RLIMIT_LOCKS, every descendant inherits it, and none can raise it. So each command gets a lower value
# than the last, and that mark finds its processes even after a double fork and `setsid`.
_MARK = 10


class Commands:
    def __init__(self, environment: dict[str, str], oom_score: int, interpreter: Callable[[], object] | None) -> None:
        self._interpreter = interpreter
        self.environment = environment
        self._oom_score = oom_score
        self._usual_score = os.pread(oom_score, 16, 0)
        hard = resource.getrlimit(_MARK)[1]
        self._mark = 2**62 if hard == resource.RLIM_INFINITY else hard
        self._channels: dict[int, socket.socket] = {}
        #: Descriptors that a child needs until it executes its program.
        self._kept: tuple[int, ...] = ()

    def start(self, order: Message, channel: socket.socket, descriptors: list[int]) -> Waits:
        """Run one command, and pass it the signals that arrive on its channel. Closing the channel kills it."""
        mark = self._mark = max(self._mark - 1, 0)
        resource.setrlimit(_MARK, (mark, mark))
        if order.get("has_no_input") and os.access(os.devnull, os.R_OK):
            descriptors[0], pipe = os.open(os.devnull, os.O_RDONLY), descriptors[0]
            os.close(pipe)
        child, leader = self._launch(order, channel, descriptors)
        while descriptors:
            os.close(descriptors.pop())
        self._channels[child] = channel
        if order.get("tells_pid"):
            _tell(channel, {"kind": "started", "pid": leader})
        while True:
            yield channel.fileno(), select.POLLIN
            message, _ = wire.read_order(channel)
            running = self._channels.get(child) is channel
            if message is None:
                if running:
                    del self._channels[child]
                    self._kill(mark)
                return
            if message["op"] == "kill":
                self._kill(mark)
            elif running:
                _signal(-leader, message["number"])

    def _launch(self, order: Message, channel: socket.socket, streams: list[int]) -> tuple[int, int]:
        """Returns init's child and the command's process group."""
        try:
            os.chdir(order["cwd"])
        except OSError as error:
            raise OSError(errno.ENOTDIR, f"cannot start in this folder: {error.strerror}", order["cwd"]) from None
        environment = {**self.environment, "PWD": os.getcwd(), **order["env"]}
        argv: list[str] = order["argv"]
        # Children inherit the score, so the kernel picks any of them before init when memory runs out.
        os.pwrite(self._oom_score, b"1000", 0)
        try:
            if order["terminal"] is not None:
                become = functools.partial(self._replace_self, argv, environment)
                return terminal.start(order["terminal"], channel, streams, become, self._kept)
            if order["is_interpreter"] and self._interpreter:
                child = fork(self._interpreter, environment, streams)
            else:
                child = self._spawn(argv, environment, streams)
            return child, child
        finally:
            os.pwrite(self._oom_score, self._usual_score, 0)

    def _replace_self(self, argv: list[str], environment: dict[str, str]) -> int:
        return execute(argv, environment, os.execve)

    def _spawn(self, argv: list[str], environment: dict[str, str], streams: list[int]) -> int:
        actions = [(os.POSIX_SPAWN_DUP2, stream, number) for number, stream in enumerate(streams)]
        return execute(
            argv, environment, lambda *what: os.posix_spawn(*what, file_actions=actions, setpgroup=0, setsigmask=())
        )

    def _pids(self) -> list[int]:
        """Every process but init."""
        return [int(name) for name in os.listdir("/proc") if name.isdigit() and name != "1"]

    def _signal_one(self, pid: int, number: int) -> None:
        _signal(pid, number)

    def _signal_everyone(self, number: int) -> None:
        """In a PID namespace, -1 reaches all at once, and no fork can outrun it."""
        if os.getpid() == 1:
            _signal(-1, number)

    def signal_all(self, order: Message, channel: socket.socket, descriptors: list[int]) -> Waits:
        self._signal_everyone(order["number"])
        wire.send(channel, {"kind": "done"})
        return iter(())

    def reap(self) -> None:
        while True:
            try:
                child, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not child:
                return
            if channel := self._channels.pop(child, None):
                report = {
                    "kind": "exited",
                    "status": os.waitstatus_to_exitcode(status),
                    "cpu_seconds": usage.ru_utime + usage.ru_stime,
                    "peak_memory": usage.ru_maxrss * 1024,
                }
                _tell(channel, report)

    def _kill(self, mark: int) -> None:
        """Kill the processes with this mark or a forged one, and return once they are dead."""
        quiet_rounds = 0
        while quiet_rounds < 2:
            marks = _living(self._pids())
            doomed = [pid for pid, each in marks.items() if each == mark or each < self._mark]
            if len(doomed) == len(marks):
                self._signal_everyone(signal.SIGKILL)
            for pid in doomed:
                self._signal_one(pid, signal.SIGKILL)
            quiet_rounds = 0 if doomed else quiet_rounds + 1
            time.sleep(0.001)


def fork(work: Callable[[], object], environment: dict[str, str], streams: list[int]) -> int:
    """A command that starts with init's memory, and with nothing else of init's."""
    if child := os.fork():
        return child
    try:
        os.setpgid(0, 0)
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        linux.close_range(len(streams))
        linux.prctl(linux.PR_SET_DUMPABLE, 1)
        linux.set_name(b"python")
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        os.environ.clear()
        os.environ.update(environment)
        work()
    finally:
        os._exit(1)


def _tell(channel: socket.socket, report: Message) -> None:
    try:  # noqa: SIM105
        wire.send(channel, report)
    except OSError:  # The supervisor has stopped listening.
        pass


def _signal(pid: int, number: int) -> None:
    try:  # noqa: SIM105
        os.kill(pid, number)
    except ProcessLookupError:
        pass


def _living(pids: list[int]) -> dict[int, int]:
    """The mark of each of them that has a thread left."""
    marks = {}
    for pid in pids:
        try:
            fields = family.fields_of(pid)
            if fields[0] != b"Z" or fields[17] != b"1":
                marks[pid] = resource.prlimit(pid, _MARK)[1]
        except (OSError, IndexError):  # It has just ended.
            pass
    return marks


def execute(argv: list[str], environment: dict[str, str], run: Callable[[str, list[str], dict[str, str]], int]) -> int:
    """Find and run a program as a shell would."""
    name = argv[0]
    path = name if "/" in name else _search(name, environment.get("PATH", ""))
    try:
        return run(path, argv, environment)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
        with open(path, "rb") as file:
            if b"\0" in file.read(128):
                raise
    return run("/bin/sh", ["sh", path, *argv[1:]], environment)


def _search(name: str, search_path: str) -> str:
    candidates = [f"{folder or '.'}/{name}" for folder in search_path.split(":")]
    for mode in (os.X_OK, os.F_OK):
        for path in candidates:
            if os.access(path, mode) and not os.path.isdir(path):
                return path
    raise OSError(errno.ENOENT, "command not found", name)
