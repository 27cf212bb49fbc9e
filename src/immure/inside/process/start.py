"""Confine init with Landlock and seccomp alone, and each command a little further."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import signal
import socket

from immure.inside import commands, confine, family, files, init, linux, wire
from immure.inside.process import attributes, calls, neighbours, sockets

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from immure.inside.wire import Message

    Waits = Iterator[tuple[int, int]]


def main(control: socket.socket, user: int, group: int) -> None:
    confinement = confine.Confinement()
    try:
        # Asked to end, it first ends the workload. If it is killed instead, the launcher does.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGTERM)
        linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
        os.setsid()
        confinement.introduce()
        plan, _ = wire.read_order(control)
        if plan is None:
            return
        if not family.proc_is_ours():
            raise OSError(errno.ESRCH, "/proc belongs to another PID namespace")
        network = sockets.Sockets(plan)
        confinement.handles |= network.open_passes()
        confinement.restrict(plan, control, has_namespaces=False)
    except OSError as error:
        confine.report_failure(control, confinement.layer, error)
        return
    files.off_limits = {os.stat(path).st_dev for path in ("/proc", "/dev/pts") if os.path.ismount(path)}
    runner = Commands(plan, confinement.oom_score)
    server = init.Init(control, plan, runner)
    server.handlers |= {"socket": network.lend_socket, "listen": network.lend_listener}
    handlers = (
        network.handlers() | attributes.Attributes(plan["process"]["writable"]).handlers() | neighbours.handlers()
    )
    server.begin(
        runner.listeners(lambda listener: server.begin(calls.serve(listener, plan["process"]["calls"], handlers)))
    )
    server.begin(_until_asked_to_end())
    try:
        server.serve(confinement.handles)
    finally:
        family.end_children(set())


def _until_asked_to_end() -> Waits:
    yield linux.signalfd(signal.SIGTERM), select.POLLIN
    raise SystemExit


class Commands(commands.Commands):
    def __init__(self, plan: Message, oom_score: int) -> None:
        super().__init__(plan["environment"], oom_score, None)
        self._rules: Message = plan["process"]["landlock"]
        self._filter = bytes.fromhex(plan["process"]["seccomp"])
        self._ours, self._theirs = wire.pair()
        self._kept = (self._theirs.fileno(),)

    def listeners(self, adopt: Callable[[int], None]) -> Waits:
        """Each command sends the descriptor on which its calls arrive."""
        while True:
            yield self._ours.fileno(), select.POLLIN
            for listener in wire.receive(self._ours)[1]:
                adopt(listener)

    def _pids(self) -> list[int]:
        return family.descendants(os.getpid())

    def _signal_one(self, pid: int, number: int) -> None:
        family.send(pid, number, os.getpid())

    def _signal_everyone(self, number: int) -> None:
        """Again until there is nobody new, since one may fork meanwhile."""
        told: set[int] = set()
        for _ in range(100):
            if not (fresh := set(self._pids()) - told):
                return
            for pid in fresh:
                self._signal_one(pid, number)
            told |= fresh

    def _replace_self(self, argv: list[str], environment: dict[str, str]) -> int:
        """init may read all of /proc and open any terminal. A command gets only its own entry and its own terminal."""
        own = [f"/proc/{os.getpid()}", *{os.ttyname(number) for number in range(3) if os.isatty(number)}]
        confine.landlock({**self._rules, "paths": self._rules["paths"] | dict.fromkeys(own, self._rules["handled"])})
        listener = linux.seccomp_listener(self._filter)
        wire.send(self._theirs, {}, [listener])
        os.close(listener)
        return super()._replace_self(argv, environment)

    def _spawn(self, argv: list[str], environment: dict[str, str], streams: list[int]) -> int:
        news, tell = os.pipe()
        try:
            if (child := os.fork()) == 0:
                self._become(argv, environment, streams, tell)
        finally:
            os.close(tell)
        with open(news, "rb", buffering=0) as pipe:
            failure = pipe.read(8192)
        if failure:
            code, _, name = os.fsdecode(failure).partition(" ")
            message, _, name = name.partition("\0")
            raise OSError(int(code), message, name or None)
        return child

    def _become(self, argv: list[str], environment: dict[str, str], streams: list[int], tell: int) -> None:
        try:
            os.setsid()
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            self._replace_self(argv, environment)
        except OSError as error:
            with contextlib.suppress(OSError):
                os.write(
                    tell, os.fsencode(f"{error.errno or errno.EINVAL} {error.strerror}\0{error.filename or ''}")[:4000]
                )
        finally:
            os._exit(126)
