"""QEMU's control socket (QMP), used to save a guest and to restore one. It is closed before any workload runs."""

import json
import socket
import time
from typing import Any, BinaryIO


class Monitor:
    """Every method raises OSError if QEMU fails, ends or is too slow."""

    def __init__(self, line: socket.socket, deadline: float) -> None:
        self._socket, self._deadline = line, deadline
        self._unread = b""
        self._events: set[str] = set()
        self._execute("qmp_capabilities")

    def save(self, file: BinaryIO) -> None:
        self._execute("migrate-set-parameters", {"max-bandwidth": 1 << 40})
        with self._stream("migrate") as stream:
            while block := receive(stream, self._deadline):
                file.write(block)
        while (status := self._execute("query-migrate").get("status")) != "completed":
            if status in ("failed", "cancelled"):
                raise OSError("QEMU could not save the guest")
            time.sleep(0.01)

    def restore(self, file: BinaryIO) -> None:
        """Stream a snapshot from the file's position. QEMU never holds the file, so it cannot change it for others."""
        with self._stream("migrate-incoming") as stream:
            stream.settimeout(max(self._deadline - time.monotonic(), 0.001))
            stream.sendfile(file, file.tell())
        while "RESUME" not in self._events:
            self._next()

    def _stream(self, command: str) -> socket.socket:
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                self._execute("getfd", {"fdname": "state"}, theirs.fileno())
            self._execute(command, {"uri": "fd:state"})
        except BaseException:
            ours.close()
            raise
        return ours

    def _execute(self, command: str, arguments: dict[str, object] | None = None, *descriptors: int) -> dict[str, Any]:
        request = json.dumps({"execute": command, "arguments": arguments or {}}).encode()
        if descriptors:
            socket.send_fds(self._socket, [request], descriptors)
        else:
            self._socket.sendall(request)
        while "return" not in (message := self._next()):
            if "error" in message:
                raise OSError(f"QEMU refused `{command}`: {message['error'].get('desc')}")
        result: dict[str, Any] = message["return"]
        return result

    def _next(self) -> dict[str, Any]:
        while b"\n" not in self._unread:
            if not (more := receive(self._socket, self._deadline)):
                raise ConnectionError("QEMU ended")
            self._unread += more
        line, _, self._unread = self._unread.partition(b"\n")
        message: dict[str, Any] = json.loads(line)
        self._events.add(message.get("event", ""))
        return message


def receive(line: socket.socket, deadline: float) -> bytes:
    line.settimeout(max(deadline - time.monotonic(), 0.001))
    return line.recv(1 << 18)
