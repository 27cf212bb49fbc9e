"""Read objects from a store that a workload can write. Each is checked against its id, and no setting is obeyed."""

import hashlib
import os
import select
import time
from typing import TYPE_CHECKING, NamedTuple

from immure.workspace.git import program

if TYPE_CHECKING:
    import subprocess

MAX_OBJECT_BYTES = 16 << 20

_MAX_HEADER_BYTES = 200


class GitObject(NamedTuple):
    kind: bytes
    body: bytes


def object_id(algorithm: str, kind: bytes, body: bytes) -> str:
    """Return the hexadecimal id that git gives an object."""
    return hashlib.new(algorithm, b"%s %d\0%s" % (kind, len(body), body)).hexdigest()


class ObjectReader:
    """Owns one `git cat-file --batch`, which starts with the first read, and again after a failure."""

    def __init__(self, objects_folder: str, algorithm: str) -> None:
        self._objects_folder, self._algorithm = objects_folder, algorithm
        self._process: subprocess.Popen[bytes] | None = None
        self._received = bytearray()

    def read(self, wanted: str, deadline: float) -> GitObject | None:
        """Return the object with this id, or None if it is missing, too large or not what its id says.

        Raises OSError if git fails, or has not answered when the monotonic clock reaches `deadline`. Raises
        HostUnsupported if the state folder cannot be used.
        """
        try:
            if self._process is not None:
                return self._ask(self._process, wanted, deadline)
            # git has finished with its git folder by the time that it first answers.
            with program.empty_git_folder(self._algorithm) as git_folder:
                self._process = program.start(["cat-file", "--batch"], git_folder, [self._objects_folder])
                return self._ask(self._process, wanted, deadline)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        process, self._process = self._process, None
        self._received.clear()
        if process is not None:
            with process:
                process.kill()

    def _ask(self, process: "subprocess.Popen[bytes]", wanted: str, deadline: float) -> GitObject | None:
        if process.stdin is None or process.stdout is None:
            raise BrokenPipeError("git has no pipes")
        process.stdin.write(f"{wanted}\n".encode())
        output = process.stdout.fileno()
        while b"\n" not in self._received and len(self._received) < _MAX_HEADER_BYTES:
            self._receive(output, deadline)
        header = self._take(self._received.find(b"\n") + 1).split()
        if header == [wanted.encode(), b"missing"]:
            return None
        if len(header) != 3 or header[0] != wanted.encode() or not header[2].isdigit():
            raise OSError("git's answer is not the one that was asked for")
        kind = header[1]
        size = int(header[2])
        if size > MAX_OBJECT_BYTES:
            self.close()
            return None
        while len(self._received) <= size:
            self._receive(output, deadline)
        body = self._take(size + 1)[:-1]
        return GitObject(kind, body) if object_id(self._algorithm, kind, body) == wanted else None

    def _receive(self, output: int, deadline: float) -> None:
        poller = select.poll()
        poller.register(output, select.POLLIN)
        seconds = deadline - time.monotonic()
        if seconds <= 0 or not poller.poll(seconds * 1000):
            raise TimeoutError("git did not answer in time")
        piece = os.read(output, 1 << 16)
        if not piece:
            raise BrokenPipeError("git ended")
        self._received += piece

    def _take(self, count: int) -> bytes:
        taken = bytes(self._received[:count])
        del self._received[:count]
        return taken
