"""Share the job slots of a `make` that started immure. The command gets separate pipes, never make's own."""

import contextlib
import fcntl
import os
import re
import stat
import threading
import time
from collections.abc import Collection

from immure.inside.core import wire
from immure.steps import Wait, ready_now

_AUTH = re.compile(r"--jobserver-(?:auth|fds)=(?:(\d{1,9}),(\d{1,9})|fifo:(\S+))")
#: The other parts of MAKEFLAGS that the command gets: one-letter options and the job count. Variables may be secrets.
_HARMLESS = re.compile(r"^[A-Za-z]+(?!\S)|(?<!\S)-j\d*(?!\S)")
#: A slot that the command has not taken in this time goes back to make, and other jobs get as long to take it.
_OFFER_SECONDS = 0.05


class Jobserver(threading.Thread):
    """Borrows one slot at a time for the command. It gives back exactly what it took, however the command ends."""

    @classmethod
    def find(cls, flags: str, inherited: Collection[int], taken: Collection[int]) -> "Jobserver | None":
        """Join the jobserver that MAKEFLAGS names, or return None: make closes its pipe for some recipes."""
        if not (matches := _AUTH.findall(flags.partition(" -- ")[0])):
            return None
        *ends, path = matches[-1]
        if path:
            first = max((2, *inherited, *taken)) + 1
            numbers = first, first + 1
        else:
            numbers = int(ends[0]), int(ends[1])
            if not all(each in inherited for each in numbers) or not os.path.sameopenfile(*numbers):
                return None
            path = f"/proc/self/fd/{numbers[0]}"
        with contextlib.suppress(OSError):
            if stat.S_ISFIFO(os.stat(path).st_mode):
                # Reopen the pipe, so that O_NONBLOCK does not affect make's own descriptor.
                return cls(os.open(path, os.O_RDWR | os.O_NONBLOCK), numbers)
        return None

    def __init__(self, shared: int, numbers: tuple[int, int]) -> None:
        super().__init__(daemon=True)
        #: The descriptors on which the command takes slots, and gives them back.
        self.numbers = numbers
        self._shared = shared
        self._borrowed = bytearray()
        self._stop_event = os.eventfd(0)

    def flags(self, outside: str, inside: str | None) -> str:
        """Return the command's MAKEFLAGS. `inside` is what the policy gives it, if anything."""
        auth = "--jobserver-auth={},{}".format(*self.numbers)
        if inside is not None:
            return _AUTH.sub(auth, inside)
        return " ".join([*_HARMLESS.findall(outside.partition(" -- ")[0]), auth])

    def connect(self) -> list[int]:
        """Start offering job slots, and return the command's two descriptors."""
        taking, self._offers = os.pipe()
        self._returns, giving = os.pipe()
        # Reopen the pipe to take back unused slots without blocking, while the command's descriptor stays blocking.
        self._untaken = os.open(f"/proc/self/fd/{taking}", os.O_RDONLY | os.O_NONBLOCK)
        # A pipe of one page is writable only while it is empty, which tells when an offer has been taken.
        fcntl.fcntl(self._offers, fcntl.F_SETPIPE_SZ, 1)
        os.set_blocking(self._offers, False)
        os.set_blocking(self._returns, False)
        self._kept_open = os.dup(giving)
        self.start()
        return [taking, giving]

    def run(self) -> None:
        while self._wait(Wait((self._shared,))):
            with contextlib.suppress(BlockingIOError):
                self._borrowed += os.read(self._shared, 1)
                os.write(self._offers, self._borrowed[-1:])
            self._wait(Wait(write=(self._offers,), until=time.monotonic() + _OFFER_SECONDS))
            if self._give_back(self._untaken):
                self._wait(Wait(until=time.monotonic() + _OFFER_SECONDS))

    def _wait(self, wait: Wait) -> bool:
        """Wait, and meanwhile pass on the slots that come back. Returns False once the command has ended."""
        while True:
            ready = ready_now(wait._replace(read=(*wait.read, self._returns, self._stop_event)))
            if self._stop_event in ready:
                return False
            if self._returns not in ready:
                return True
            # The command returned slots that it never had. Sleep, so that it cannot keep this thread busy.
            if not self._give_back(self._returns):
                time.sleep(_OFFER_SECONDS)

    def _give_back(self, pipe: int) -> int:
        """Give make a borrowed slot for each byte in a pipe, and return how many that was."""
        try:
            count = min(len(os.read(pipe, 4096)), len(self._borrowed))
        except BlockingIOError:
            return 0
        os.write(self._shared, self._borrowed[:count])
        del self._borrowed[:count]
        return count

    def stop(self) -> None:
        """Give back every slot that the command still had."""
        os.eventfd_write(self._stop_event, 1)
        self.join()
        os.write(self._shared, self._borrowed)
        wire.close_all([self._shared, self._offers, self._returns, self._untaken, self._kept_open, self._stop_event])
