"""A connection on a task's socket, from either end: JSON messages, each with any descriptors, and errors."""

import _socket
import builtins
import contextlib
import json
import struct

from immure import errors
from immure.errors import ImmureError, SandboxGone
from immure.inside.core import wire
from immure.inside.core.wire import Message

#: The errors of Python's own that cross a connection as themselves. Those of `immure.errors` do too.
_BUILT_IN = (OSError, ValueError, TypeError)


class Disconnected(SandboxGone):
    """The other end has closed the connection, or has died."""


class Connection:
    """Any thread may send, and one at a time may receive. A message may have any length."""

    def __init__(self, channel: _socket.socket, peer_name: str) -> None:
        """`peer_name` is what an error calls the other end, such as "task 1234"."""
        self.socket, self._peer_name = channel, peer_name

    def __enter__(self) -> "Connection":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def fileno(self) -> int:
        return self.socket.fileno()

    def peer(self) -> tuple[int, int]:
        """Return the pid and the user of the other end, as the kernel has them."""
        pid, user, _ = struct.unpack("iII", self.socket.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12))
        return pid, user

    def is_peer_suspended(self) -> bool:
        from immure.inside.core.descendants import stat_fields

        return stat_fields(self.peer()[0])[:1] in ([b"T"], [b"t"])

    def send(self, message: Message, descriptors: "list[int] | tuple[int, ...]" = ()) -> None:
        """Send a message, and copies of the descriptors. If the other end has gone, the next `receive` says so."""
        with contextlib.suppress(ConnectionError):
            wire.send(self.socket, message, descriptors)

    def offer(self, message: Message) -> None:
        """Send a short message, unless that would have to wait for the other end."""
        with contextlib.suppress(OSError):
            self.socket.send(json.dumps(message).encode(), _socket.MSG_DONTWAIT | _socket.MSG_NOSIGNAL)

    def receive(self) -> tuple[Message, list[int]]:
        """Wait for a message and its descriptors, which the caller must close.

        Raises the error that the other end sent with `send_error`, or `Disconnected`.
        """
        message, descriptors = wire.read_trusted(self.socket)
        if message is None:
            raise Disconnected(f"{self._peer_name} has ended")
        if "raised" in message:
            raise decode_error(message["raised"])
        return message, descriptors

    def receive_first(self) -> Message:
        """Wait for one short message from a caller that is not trusted yet. Its descriptors are dropped."""
        if not (body := self.socket.recv(wire.MAX_PACKET)):
            raise Disconnected(f"{self._peer_name} has ended")
        message: Message = json.loads(body)
        return message

    def send_error(self, error: Exception) -> None:
        self.send({"raised": encode_error(error)})

    def stop_receiving(self) -> None:
        """Make `receive` raise `Disconnected`, in any thread, once it has given what was sent before."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(_socket.SHUT_RD)

    def close(self) -> None:
        self.socket.close()


def encode_error(error: Exception) -> Message:
    """Describe an error as plain data, under the nearest of its classes that every client knows."""
    if not isinstance(error, (ImmureError, *_BUILT_IN)):
        error = ImmureError(f"the supervisor failed with {error!r}", fix="that is a fault in immure; please report it")
    if isinstance(error, errors.OutOfDescriptors):  # Its message says "this process".
        error = errors.HostUnsupported("the supervisor has too many open files", fix=error.fix)
    kind = next(each for each in type(error).__mro__ if each.__module__ in (errors.__name__, "builtins"))
    if isinstance(error, ImmureError):
        plain = {name: value for name, value in vars(error).items() if isinstance(value, str | int | tuple | None)}
        return {"class": kind.__name__, "fields": plain}
    if isinstance(error, OSError) and error.errno:
        return {"class": "OSError", "arguments": [error.errno, error.strerror, error.filename and str(error.filename)]}
    return {"class": "ValueError" if isinstance(error, UnicodeError) else kind.__name__, "arguments": [str(error)]}


def decode_error(described: Message) -> Exception:
    """Return the error that `encode_error` described."""
    if "arguments" in described:
        kind = getattr(builtins, described["class"], None)
        built_in = kind if isinstance(kind, type) and issubclass(kind, _BUILT_IN) else ValueError
        return built_in(*described["arguments"])
    kind = getattr(errors, described["class"], None)
    ours = kind if isinstance(kind, type) and issubclass(kind, ImmureError) else ImmureError
    error = ours.__new__(ours, described["fields"]["message"])
    for name, value in described["fields"].items():
        setattr(error, name, tuple(value) if isinstance(value, list) else value)
    return error
