"""The supervisor's end of a connection from `guest/git_client.py`, which describes the protocol."""

import contextlib
import select
import socket

import msgspec

from immure.errors import Denied
from immure.guest import git_client
from immure.network import limits
from immure.network.transport.connections import Connection
from immure.text import escape_controls

_MAX_CALL = 8192


class SshCall(msgspec.Struct, tag="ssh", forbid_unknown_fields=True):
    host: str
    port: int | None
    user: str
    command: str
    #: The value of GIT_PROTOCOL.
    protocol: str


class SignCall(msgspec.Struct, tag="sign", forbid_unknown_fields=True):
    #: The kind of signature that git expects, as in `gpg.format`.
    format: str
    #: How many bytes to sign follow the call.
    length: int


class Client:
    """One call from inside, all of which is hostile."""

    def __init__(self, connection: Connection, sock: socket.socket) -> None:
        self.connection, self.socket = connection, sock

    def read_call(self) -> SshCall | SignCall:
        """Raises ValueError for anything but a call."""
        self.socket.settimeout(limits.HANDSHAKE_SECONDS)
        length = int.from_bytes(self.read(4))
        if length > _MAX_CALL:
            raise ValueError("the call is too long")
        try:
            call: SshCall | SignCall = msgspec.json.decode(self.read(length), type=SshCall | SignCall)
        except (msgspec.DecodeError, RecursionError):
            raise ValueError("it is not a call of git's") from None
        self.socket.settimeout(None)
        return call

    def read(self, count: int) -> bytes:
        """Return exactly this many bytes. Raises ConnectionError if the client sends fewer."""
        data = bytearray()
        while len(data) < count:
            if not (more := self.socket.recv(count - len(data))):
                raise ConnectionAbortedError("git has gone")
            data += more
        return bytes(data)

    def stop_reading(self) -> None:
        """Wake a thread that waits for the client's input."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RD)

    def send(self, kind: bytes, data: bytes = b"") -> None:
        self.socket.sendall(kind + len(data).to_bytes(4) + data, socket.MSG_NOSIGNAL)

    def finish(self, status: int) -> None:
        self.send(git_client.EXIT, bytes([status]))

    def refuse(self, denied: Denied) -> None:
        lines = [f"immure denied {denied.resource}: {denied.reason}", *([f"  fix: {denied.fix}"] if denied.fix else [])]
        self.send(git_client.ERRORS, "".join(f"{escape_controls(line)}\n" for line in lines).encode())
        self.finish(git_client.FAILED)

    def is_gone(self) -> bool:
        """Return whether the client has closed or been cut off. One that has only finished sending has not."""
        if self.connection.is_cut:
            return True
        poll = select.poll()
        poll.register(self.socket, select.POLLHUP)
        return bool(poll.poll(0))
