"""The file broker's main class, which connects its parts and does the periodic work between system calls.

A shadow is a private copy that the workload writes in place of a guarded or credential file. The supervisor judges it
once it is closed (see `shadows`).
"""

from __future__ import annotations

import contextlib
import errno
import os
import socket

from immure.inside.core import linux, wire
from immure.inside.core.calls import CONTINUE, refuse
from immure.inside.files import programs
from immure.inside.files.handlers import Handlers, Unreadable
from immure.inside.files.host_writer import HostWriter
from immure.inside.files.journal import Journal
from immure.inside.files.operations import Operations
from immure.inside.files.outside import Outside
from immure.inside.files.resolver import ENTRY, PathResolver
from immure.inside.files.rules import Refused, Root, Target, WriteRules
from immure.inside.files.shadows import Shadows
from immure.inside.files.socket_names import SocketNames
from immure.inside.files.supervisor import SupervisorConnection
from immure.inside.files.writers import Writer, Writers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from immure.inside.core.calls import Descriptor, Handler, SystemCall
    from immure.inside.core.wire import Message

#: Seconds between two checks of the files that are open for writing.
TICK = 0.02
#: Before every call, this many of the newest open shadows are checked, so that one just closed is judged first.
_SHADOWS_CHECKED_EACH_CALL = 8
#: Open files are also checked after this many opens, since the broker holds a descriptor for each until then.
_MAX_OPENS_BETWEEN_CHECKS = 200


class Broker:
    def __init__(self, config: Message, roots: list[Root], channel: socket.socket, folders: dict[str, int]) -> None:
        """`folders` has descriptors for the workload's root (`view`), the journal's `store` and the `shadows`."""
        self._supervisor = SupervisorConnection(channel)
        self._journal = Journal(folders["store"], config["prefix"], lambda: self._supervisor.ask({"kind": "begin"}))
        self._writers = Writers(self._journal)
        self.rules = WriteRules(config, roots)
        self.shadows = Shadows(config, folders["shadows"], self.rules, self._writers, self._supervisor)
        host = HostWriter(self._journal, self._writers, self._is_ordinary, self._supervisor)
        self.shadows.host = host
        self.resolver = PathResolver(self.rules, self._writers, folders["view"], config)
        self.socket_names = SocketNames(self.resolver, self._supervisor)
        self._operations = Operations(self.rules, host, self.shadows)
        outside = Outside(config, folders["view"], self._report)
        decides_set_id = config.get("brokers_set_id", False)
        self._files = Handlers(self.rules, self.resolver, self._operations, outside, decides_set_id=decides_set_id)
        self.adopt_umask = self._files.adopt_umask
        self._disk_limit: int = config["disk"]
        #: A timer that becomes readable when `tick` is due.
        self.timer = linux.timerfd_create()
        self._is_ticking = False
        self._next_check, self._growth = _MAX_OPENS_BETWEEN_CHECKS, 0
        #: Opens of a pipe that wait for its other end.
        self._waiting: list[tuple[SystemCall, Handler]] = []

    def _is_ordinary(self, root: Root, path: str) -> bool:
        return self.rules.is_writable(path) and not self.shadows.applies(root, path)

    def handlers(self) -> dict[str, Handler]:
        return {
            **{name: self.supervised(handler) for name, handler in self._files.table().items()},
            **dict.fromkeys(("execve", "execveat"), self.supervised(self._execute)),
            **dict.fromkeys(("connect", "bind"), self.socket_names.note),
            "fallocate": self._allocate,
            "rt_sigaction": programs.restart_after_children,
        }

    def supervised(self, handler: Handler) -> Handler:
        """Wrap a handler with the checks that come before every call, and with the reporting of its refusals."""

        def handle(call: SystemCall) -> int | Descriptor | None:
            if not self._is_ticking:
                self._start_timer()
            if len(self._writers.open) > self._next_check:
                self._check_writers(list(self._writers.open.values()))
            elif self.shadows.writers:
                self._check_writers(self.shadows.writers[-_SHADOWS_CHECKED_EACH_CALL:])
            try:
                if (result := handler(call)) is None:
                    self._waiting.append((call, handle))
            except Refused as refusal:
                self._report(refusal)
                raise
            except Unreadable:
                return CONTINUE
            return result

        return handle

    def _start_timer(self) -> None:
        linux.timerfd_settime(self.timer, TICK)
        self._is_ticking = True

    def _report(self, refusal: Refused) -> None:
        path, detail = refusal.path[:4096], refusal.detail[:1000]
        self._supervisor.notify({"kind": "refused", "rule": refusal.rule, "path": path, "detail": detail})

    def _execute(self, call: SystemCall) -> int:
        self._files.umasks.pop(call.pid, None)
        with contextlib.suppress(OSError):  # init's memory is unreadable, but the supervisor knows what init starts.
            if report := programs.describe(call, self.resolver):
                self._supervisor.notify(report)
                if (name := report["program"].rpartition("/")[2]) in programs.PACKAGE_MANAGERS:
                    self._supervisor.ask({"kind": "starting", "name": name, "folder": report["folder"]})
        return CONTINUE

    def _allocate(self, call: SystemCall) -> int:
        """Refuse a `fallocate` beyond the disk limit, since one call could fill the host's disk between two ticks."""
        is_followed = call.integer(0) >= 0 and self.resolver.is_followed(call, call.integer(0))
        self._check_writers(list(self._writers.open.values()) if is_followed else [])
        if is_followed and not call.integer(1) & 2 and call.arguments[3] + self._writers.growth > self._disk_limit:
            raise refuse(errno.ENOSPC)
        return CONTINUE

    def bind(self, call: SystemCall, path: str, bind: Callable[[Target], object]) -> int:
        """Call `bind` to create a Unix socket at a path in a writable grant. Returns CONTINUE for any other path."""
        target = self.resolver.locate(call, linux.AT_FDCWD, path, ENTRY)
        if not isinstance(target, Target):
            return CONTINUE
        self._files.adopt_umask(call)
        try:
            self._operations.make_special(target, lambda: bind(target))
        except FileExistsError:
            raise refuse(errno.EADDRINUSE) from None
        return 0

    def _check_writers(self, writers: list[Writer]) -> None:
        """Count how much these open files have grown, and have the supervisor judge each shadow that is now closed."""
        self._writers.sweep([each for each in writers if not each.is_closed])
        self._next_check = len(self._writers.open) + _MAX_OPENS_BETWEEN_CHECKS
        for writer in [each for each in self.shadows.writers if each.is_closed]:
            self.shadows.writers.remove(writer)
            self._judge(writer.shadow_of or "", is_last=False)

    def _judge(self, path: str, *, is_last: bool) -> None:
        if (root := self.rules.root_of(path)) is None:
            return
        parent, _, name = path.rpartition("/")
        try:
            folder = os.dup(root.descriptor) if root.is_file else root.open(parent, os.O_PATH | os.O_DIRECTORY)
        except OSError:  # Its folder has gone.
            return
        try:
            self.shadows.judge(Target(root, path, folder, name), is_last=is_last)
        except Refused as refusal:
            self._report(refusal)
        except OSError:  # The supervisor has told the user why.
            pass
        finally:
            os.close(folder)

    def tick(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self.timer, 8)
        self._is_ticking = False
        self._files.umasks.clear()
        self.catch_up()
        waiting, self._waiting = self._waiting, []
        for call, handler in waiting:
            with contextlib.suppress(OSError):  # Its caller has gone.
                call.listener.require_waiting(call)
                call.listener.answer(call, handler)
        if self._writers.open or self._waiting:
            self._start_timer()

    def catch_up(self) -> None:
        """Bring the journal, the shadows and the supervisor's count of disk use up to date."""
        self._check_writers(list(self._writers.open.values()))
        with contextlib.suppress(OSError):  # The next change will fail for the same reason, and say so.
            self._journal.flush()
            self._journal.touch()
        if (growth := self._writers.growth + self._journal.size) != self._growth:
            self._growth = growth
            self._supervisor.notify({"kind": "growth", "bytes": growth})

    def handle_request(self, control: socket.socket) -> bool:
        """Serve the supervisor's next request, which is always for `catch_up`. Returns False once it has hung up."""
        config, _ = wire.read_trusted(control)
        if config is not None:
            self.catch_up()
            self._supervisor.notify({"kind": "synced", "number": config["number"]})
        return config is not None

    def finish(self) -> None:
        """Have the deferred shadows judged, and complete the journal. The workload must have ended."""
        self.catch_up()
        with contextlib.suppress(OSError):
            for path in self._supervisor.ask({"kind": "deferred"})["paths"]:
                self._judge(path, is_last=True)
        self.catch_up()
