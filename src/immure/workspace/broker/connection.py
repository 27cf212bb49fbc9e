"""The supervisor's end of one sandbox's file broker: a thread that answers its questions and receives its reports."""

import contextlib
import errno
import select
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

from immure.errors import ImmureError
from immure.inside.core import wire
from immure.workspace.broker import messages
from immure.workspace.broker.shadows import ShadowStore

#: Seconds to wait for a broker that is busy with another call, and for one that is finishing.
_SYNC_TIMEOUT, _FINISH_TIMEOUT = 5.0, 60.0
#: The least seconds between two searches for credential files that the host has added, and the largest fraction of the
#: time that searching may take.
_SEARCH_EVERY, _SEARCH_SHARE = 2.0, 0.02


class BrokerOwner(Protocol):
    """What the connection needs of its sandbox."""

    def refused(self, rule: str, path: str, detail: str) -> None: ...

    def started(self, program: messages.Program) -> None: ...

    def starting(self, name: str, folder: str) -> None: ...

    def used(self, socket: messages.Socket) -> None: ...

    def grew(self, size: int) -> None: ...

    def begin(self) -> None: ...

    def replacing(self, path: str) -> None: ...

    def caught_up(self) -> None: ...

    def credential_files(self) -> list[str]: ...

    def failed(self) -> None: ...


class BrokerConnection:
    def __init__(
        self, shadows: ShadowStore, formats: dict[str, str], writes: Callable[[str], bool], owner: BrokerOwner
    ) -> None:
        """`formats` gives each credential file's format by its path, and `writes` says where the workload may write."""
        self._shadows, self._formats, self._writes, self._owner = shadows, formats, writes, owner
        self._channel, self.theirs = wire.pair()
        self._control: socket.socket | None = None
        self._thread = threading.Thread(target=self._serve, name="immure-files", daemon=True)
        self._progress = threading.Condition()
        self._syncs_requested = self._syncs_done = 0
        self._is_closing = self._is_over = False

    def attach(self, control: socket.socket) -> None:
        """Keep the socket on which the broker, now started, takes requests."""
        self._control = control
        control.setblocking(False)
        self.theirs.close()

    def listen(self) -> None:
        self._thread.start()

    def sync(self) -> None:
        """Wait until all that the workload has done so far has been judged, counted and reported."""
        with self._progress:
            if self._control is None or self._is_closing:
                return
            number = self._syncs_requested = self._syncs_requested + 1
            with contextlib.suppress(OSError):
                wire.send(self._control, {"number": number})
                self._progress.wait_for(lambda: self._syncs_done >= number or self._is_over, _SYNC_TIMEOUT)

    def close(self) -> None:
        """Let the broker finish its journal and end. The workload must have ended."""
        with self._progress:
            self._is_closing = True
            if self._control:
                self._control.close()
        self.theirs.close()
        if self._thread.is_alive():
            self._thread.join(_FINISH_TIMEOUT)
            self._channel.shutdown(socket.SHUT_RDWR)
            self._thread.join()
        self._channel.close()

    def disown(self) -> None:
        """Close a forked child's copies of the sockets, which would keep its parent's broker waiting."""
        if self._control:
            self._control.close()
        self._channel.close()

    def _serve(self) -> None:
        poll = select.poll()
        sockets = {self._channel.fileno(): self._channel}
        if covers := self._shadows.covers:
            sockets[covers.events.fileno()] = covers.events
        for descriptor in sockets:
            poll.register(descriptor, select.POLLIN)
        next_search = time.monotonic() + _SEARCH_EVERY
        try:
            while True:
                if self._shadows.covers and time.monotonic() >= next_search:
                    next_search = self._search()
                timeout = max(next_search - time.monotonic(), 0) * 1000 if self._shadows.covers else None
                for descriptor, _ in poll.poll(timeout):
                    body, descriptors = wire.receive(sockets[descriptor])
                    wire.close_all(descriptors)
                    if not body:
                        return
                    self._handle(messages.parse(body))
        except (OSError, ValueError):
            return
        finally:
            with self._progress:
                self._is_over = True
                self._progress.notify_all()
            self._channel.shutdown(socket.SHUT_RDWR)
            if not self._is_closing:
                self._owner.failed()

    def _search(self) -> float:
        """Cover the credential files that have appeared where no folder is watched. Returns when to look again."""
        began = time.monotonic()
        for path in self._owner.credential_files():
            self._shadows.look(path)
        return began + max(_SEARCH_EVERY, (time.monotonic() - began) / _SEARCH_SHARE)

    def _handle(self, message: messages.Message) -> None:
        if isinstance(message, messages.Question):
            wire.send(self._channel, self._answer_or_refuse(message))
        elif isinstance(message, messages.Program):
            self._owner.started(message)
        elif isinstance(message, messages.Refused):
            self._owner.refused(message.rule, message.path, message.detail)
        elif isinstance(message, messages.Socket):
            self._owner.used(message)
        elif isinstance(message, messages.Growth):
            self._owner.grew(message.bytes)
        elif isinstance(message, messages.Replacing):
            self._owner.replacing(message.path)
        elif isinstance(message, messages.Saved):
            self._shadows.follow_host(message.path, self._formats)
        elif isinstance(message, messages.Synced):
            self._owner.caught_up()
            with self._progress:
                self._syncs_done = message.number
                self._progress.notify_all()

    def _answer_or_refuse(self, question: messages.Question) -> dict[str, Any]:
        try:
            return self._answer(question)
        except (OSError, ImmureError) as error:
            reason = getattr(error, "strerror", None) or getattr(error, "message", "")
            self._owner.refused("files.failed", getattr(question, "path", ""), reason)
            return {"errno": getattr(error, "errno", None) or errno.EIO}

    def _answer(self, question: messages.Question) -> dict[str, Any]:
        shadows = self._shadows
        if isinstance(question, messages.Begin):
            self._owner.begin()
            return {}
        if isinstance(question, messages.Starting):
            self._owner.starting(question.name, question.folder)
            return {}
        if isinstance(question, messages.Deferred):
            return {"paths": [path for path, shadow in shadows.all.items() if shadow.is_deferred or shadow.is_open]}
        if isinstance(question, messages.FindShadow):
            shadow = shadows.look(question.path)
            return {"shadow": shadow and shadow.name}
        if not self._writes(path := getattr(question, "path", "")):
            raise OSError(errno.EROFS, "it is not in a writable grant")
        guarded = None
        if isinstance(question, messages.Open):
            return {"shadow": shadows.open(path, question.role).name}
        if isinstance(question, messages.CheckHarmless):
            return {"is_harmless": shadows.is_harmless(path, question.role)}
        if isinstance(question, messages.Judge):
            guarded = shadows.judge(path, question.role, is_last=question.is_last)
        elif isinstance(question, messages.Put):
            guarded = shadows.put(path, question.role, question.draft, question.origin)
        elif isinstance(question, messages.Remove):
            shadows.remove(path, question.role)
        elif isinstance(question, messages.Moved):
            shadows.moved(path, question.to, self._formats)
        return {"guarded": [guarded] if guarded else []}
