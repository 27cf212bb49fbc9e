"""Control a running task from outside: stop it, answer its approval requests, revoke its leases, and so on.

A task's supervisor is the process that runs it. A call is made directly within that process, and otherwise over a
socket in the state folder, which only its owner can use. `immure stop` needs this module, so it imports little.
"""

import contextlib
import json
import os
import socket
import struct
import threading
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from immure import state, steps
from immure.errors import ImmureError, name_shortage
from immure.record.tasks import is_running

Message = dict[str, Any]

_MAX_LENGTH = 65536
_TIMEOUT, _STOP_TIMEOUT = 120.0, 5.0


class Caller(NamedTuple):
    """Who is asking, for the record."""

    #: The user of the calling process. Over the socket, the kernel says who that is.
    user: str
    #: The client for whom that process speaks, if it is a server.
    client: str | None = None

    def using(self, command: str) -> str:
        """Describe the caller for the record: as a server's client, or else as the user of `immure COMMAND`."""
        if self.client is not None:
            return f"{self.client}, through the server of {self.user}"
        return f"{self.user}, with `immure {command}`"


Handler = Callable[[Caller, Message], Message]


class Unanswered(ImmureError):
    """The task is running, and its supervisor has not answered."""


def user_name(number: int | None = None) -> str:
    """Return a user's name and number, as the record has them. By default it is this process's user."""
    import pwd

    number = os.geteuid() if number is None else number
    try:
        return f"{pwd.getpwuid(number).pw_name} (uid {number})"
    except KeyError:
        return f"uid {number}"


class Supervisor:
    """A client for the supervisor of one task, which may be this process or another."""

    def __init__(self, task: str, *, client: str | None = None) -> None:
        """A server gives the `client` for whom it speaks."""
        self._task, self._client = task, client

    def stop(self, *, quarantine: bool) -> None:
        """End the task, and return once it has ended. The request waits for a supervisor that is suspended."""
        deadline = time.monotonic() + 1
        while not os.path.exists(_socket_path(self._task)) and is_running(self._task) and time.monotonic() < deadline:
            time.sleep(0.005)  # It is just starting, or just ending.
        try:
            self._call({"op": "stop", "quarantine": quarantine}, _STOP_TIMEOUT)
        except Unanswered:
            raise Unanswered(
                f"task {self._task} does not answer; "
                "if its supervisor is suspended, it will stop as soon as that resumes",
                fix="resume or kill the supervisor: `immure log` gives its pid",
            ) from None
        while is_running(self._task):  # Revoking leases and copying evidence can take a while.
            time.sleep(0.005)

    def answer(self, question: str, *, yes: bool, for_task: bool = False) -> bool:
        """Approve or deny a waiting request of this task or a descendant. Returns False if it was no longer waiting."""
        reply = self._call({"op": "answer", "id": question, "yes": yes, "for_task": for_task})
        return bool(reply and reply["taken"])

    def revoke(self, lease: str) -> Message | None:
        """End a lease. If revoking it at its issuer failed, the reply's `owed` says why. None if the task has ended."""
        return self._call({"op": "revoke", "lease": lease})

    def attest(self, nonce: bytes, challenge: bytes) -> Message | None:
        """Ask for fresh evidence. The reply has `evidence` or `failed`. None if the task has ended."""
        return self._call({"op": "attest", "nonce": nonce.hex(), "challenge": challenge.hex()})

    def label(self, labels: Collection[str]) -> None:
        """Add the labels of a shared kept home to the task. The caller holds a lock, so this has a time-out."""
        self._over_socket({"op": "label", "labels": sorted(labels)}, _TIMEOUT)

    def _call(self, request: Message, timeout: float = _TIMEOUT) -> Message | None:
        if endpoint := _endpoints.get(_socket_path(self._task)):
            return endpoint.handle(Caller(user_name(), self._client), request)
        return self._over_socket(request, timeout)

    def _over_socket(self, request: Message, timeout: float) -> Message | None:
        if not is_running(self._task):
            return None
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
                connection.settimeout(timeout)
                with _short_address(self._task) as address:
                    connection.connect(address)
                connection.send(json.dumps(request | {"by": self._client}).encode())
                reply: Message = json.loads(connection.recv(_MAX_LENGTH))
                return reply
        except (OSError, ValueError):
            if not is_running(self._task):
                return None
            problem = f"task {self._task} does not answer"
            raise Unanswered(problem, fix="if it is suspended, resume it or end it") from None


class Endpoint:
    """The task's end of the socket, which serves the calls of every `Supervisor` for that task."""

    def __init__(self, task: str, handlers: dict[str, Handler]) -> None:
        """`handlers` has a function for each request's `op`. More may be added to it later."""
        state.ensure(state.RUNNING)
        self._path = _socket_path(task)
        self._handlers = handlers
        self._bell = steps.Bell()
        self._is_closed = False
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            with _short_address(task) as address:
                listener.bind(address)
            os.chmod(self._path, 0o600)
            listener.listen()
            steps.in_background(steps.accepting(listener, self._bell, lambda: self._is_closed, self._accept))
        except OSError as error:
            listener.close()
            self.close()
            name_shortage(error)
            raise ImmureError(f"cannot listen on {self._path}: {error.strerror}", fix="set IMMURE_HOME") from None
        _endpoints[self._path] = self

    def handle(self, caller: Caller, request: Message) -> Message:
        return self._handlers[request["op"]](caller, request)

    def _accept(self, connection: socket.socket) -> None:
        """Serve a call on a thread of its own, since a handler may wait for an issuer or a TPM."""
        threading.Thread(target=self._serve, args=(connection,), name="immure-call", daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            connection.settimeout(_TIMEOUT)
            _, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            if user in (os.geteuid(), 0):
                request = json.loads(connection.recv(_MAX_LENGTH))
                client = request["by"] if isinstance(request.get("by"), str) else None
                reply = self.handle(Caller(user_name(user), client), request)
                connection.send(json.dumps(reply).encode(), socket.MSG_NOSIGNAL)

    def close(self) -> None:
        _endpoints.pop(self._path, None)
        self._is_closed = True
        self._bell.ring()
        with contextlib.suppress(OSError):
            os.unlink(self._path)


#: The endpoints of this process's own tasks, by the paths of their sockets.
_endpoints: dict[str, Endpoint] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_endpoints.clear)


def _socket_path(task: str) -> str:
    return os.path.join(state.folder(), state.RUNNING, task)


@contextlib.contextmanager
def _short_address(task: str) -> Iterator[str]:
    """Give a path to a task's socket that fits in the 107 bytes of an address, however long the state folder's is."""
    handle = os.open(os.path.join(state.folder(), state.RUNNING), os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{handle}/{task}"
    finally:
        os.close(handle)
