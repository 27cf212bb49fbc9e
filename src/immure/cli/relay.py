"""Copy between immure's own streams and a command's. The command never holds the caller's descriptors."""

import contextlib
import errno
import fcntl
import math
import os
import stat
import threading
import time

from immure.api.pipes import BLOCK, waiting_in
from immure.api.screen import screen
from immure.inside import linux
from immure.steps import Wait, ready_now

_PAGE = os.sysconf("SC_PAGE_SIZE")
# Peeking is slow, and a command that has read this much probably reads it all.
_PEEKED_AT_MOST = 1 << 20


def in_foreground(terminal: int) -> bool:
    try:
        return os.tcgetpgrp(terminal) == os.getpgrp()
    except OSError:  # It is not our controlling terminal, so job control does not apply.
        return os.isatty(terminal)


class Outward(threading.Thread):
    """Copies until every writer inside has gone. It owns `source`."""

    def __init__(self, source: int, sink: int) -> None:
        super().__init__(daemon=True)
        self._source, self._sink = source, sink
        #: Set if output was lost for another reason than that its reader left.
        self.error: OSError | None = None
        self.start()

    def run(self) -> None:
        try:
            while data := self._read():
                while data:
                    screen.may_relay.wait()
                    try:
                        data = data[os.write(self._sink, data) :]
                    except BlockingIOError:
                        ready_now(Wait(write=(self._sink,)))
        except OSError as error:
            self.error = None if error.errno in (errno.EPIPE, errno.EIO, errno.ECONNRESET) else error
        finally:
            os.close(self._source)  # The command now gets SIGPIPE, as it would outside.

    def _read(self) -> memoryview:
        while True:
            try:
                return memoryview(os.read(self._source, BLOCK))
            except BlockingIOError:
                ready_now(Wait((self._source,)))


class _Stopped(Exception):
    pass


class Inward(threading.Thread):
    """Feeds standard input to a command, and leaves what the command does not read for the caller's next one."""

    def __init__(self, sink: int, reader: int | None) -> None:
        """It owns both. `reader` is the command's end of the pipe, or None if `sink` is a terminal."""
        super().__init__(daemon=True)
        self._sink, self._reader = sink, reader
        self._halt = os.eventfd(0)
        self._sent = 0
        self._peeked = 0
        self.last_input = -math.inf
        self._kind = stat.S_IFMT(os.fstat(0).st_mode)
        os.set_blocking(sink, False)
        self.start()

    def run(self) -> None:
        with contextlib.suppress(OSError, _Stopped):
            if self._kind == stat.S_IFIFO:
                self._peek()
            offset = os.lseek(0, 0, os.SEEK_CUR) if self._kind == stat.S_IFREG else None
            while data := self._read() if offset is None else os.pread(0, BLOCK, offset + self._sent):
                self._write(data)
        os.close(self._sink)

    def _peek(self) -> None:
        """Show the command a page at a time, and take each from the caller's pipe only once it has been read."""
        usual = fcntl.fcntl(self._sink, fcntl.F_GETPIPE_SZ)
        fcntl.fcntl(self._sink, fcntl.F_SETPIPE_SZ, _PAGE)
        while self._sent < _PEEKED_AT_MOST:
            self._wait(Wait((0,)))
            try:
                self._peeked = linux.tee(0, self._sink, _PAGE)
            except BlockingIOError:
                continue
            if not self._peeked:
                return
            self._wait(Wait(write=(self._sink,)))
            taken, self._peeked = self._peeked, 0
            self._sent += len(os.read(0, taken))
        with contextlib.suppress(PermissionError):
            fcntl.fcntl(self._sink, fcntl.F_SETPIPE_SZ, usual)

    def _read(self) -> bytes:
        while True:
            self._wait(Wait((0,)))
            # Those keys are for another job, or for a question.
            if os.isatty(0) and not (in_foreground(0) and screen.may_relay.is_set()):
                self._wait(Wait(until=time.monotonic() + 0.1))
                continue
            # A question may have taken those keys since. A read that waited would take the answer to the next one.
            if not ready_now(Wait((0,), until=0)):
                continue
            with contextlib.suppress(BlockingIOError):
                data = os.read(0, BLOCK)
                self.last_input = time.monotonic()
                return data

    def _write(self, data: bytes) -> None:
        while data:
            self._wait(Wait(write=(self._sink,)))
            with contextlib.suppress(BlockingIOError):
                count = os.write(self._sink, data)
                self._sent += count
                data = data[count:]

    def _wait(self, wait: Wait) -> None:
        if self._halt in ready_now(wait._replace(read=(*wait.read, self._halt))):
            raise _Stopped

    def stop(self) -> None:
        """Once the command has ended."""
        os.eventfd_write(self._halt, 1)
        self.join(1)
        if self._reader is None:
            return
        unread = waiting_in(self._reader)
        with contextlib.suppress(OSError):
            if self._peeked > unread:
                os.read(0, self._peeked - unread)
            elif self._kind == stat.S_IFREG:
                os.lseek(0, max(self._sent - unread, 0), os.SEEK_CUR)
        os.close(self._reader)
