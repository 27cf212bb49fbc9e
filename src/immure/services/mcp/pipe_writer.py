"""Write to a pipe without ever holding up the event loop."""

import asyncio
import os
from collections.abc import Callable


class PipeWriter:
    def __init__(self, pipe: int, on_broken: Callable[[], None]) -> None:
        os.set_blocking(pipe, False)
        self._pipe, self._on_broken = pipe, on_broken
        self._loop = asyncio.get_running_loop()
        self.unwritten = bytearray()
        self._is_waiting = self._is_closed = False

    def write(self, data: bytes) -> None:
        if not self._is_closed:
            self.unwritten += data
            if not self._is_waiting:
                self._flush()

    def _flush(self) -> None:
        try:
            del self.unwritten[: os.write(self._pipe, self.unwritten)]
        except BlockingIOError:
            pass
        except OSError:
            self.close()
            self._on_broken()
        self._watch_pipe(bool(self.unwritten))

    def _watch_pipe(self, is_wanted: bool) -> None:
        if is_wanted and not self._is_waiting:
            self._loop.add_writer(self._pipe, self._flush)
        elif self._is_waiting and not is_wanted:
            self._loop.remove_writer(self._pipe)
        self._is_waiting = is_wanted

    def close(self) -> None:
        """Stop writing. The pipe stays open, for its owner to close."""
        self._is_closed = True
        self.unwritten.clear()
        self._watch_pipe(False)
