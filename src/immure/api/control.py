"""The owner-only socket on which other immure commands reach a running task's supervisor."""

import contextlib
import json
import os
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from immure import steps
from immure.errors import ImmureError, name_shortage
from immure.record import state
from immure.record.tasks import is_running

Message = dict[str, Any]
Handler = Callable[[Message], Message]

_LONGEST = 65536
_PATIENCE, _STOP_PATIENCE = 120.0, 5.0


class Unanswered(ImmureError):
    pass


def user_name(number: int | None = None) -> str:
    """For the record. By default it is this process's user."""
    import pwd

    number = os.geteuid() if number is None else number
    try:
        return f"{pwd.getpwuid(number).pw_name} (uid {number})"
    except KeyError:
        return f"uid {number}"


def sender(message: Message, verb: str) -> str:
    """For the record. A server says for whom it speaks."""
    if isinstance(by := message.get("by"), str):
        return f"{by}, through the server of {message['user']}"
    return f"{message['user']}, with `immure {verb}`"


@contextlib.contextmanager
def _address(task: str) -> Iterator[str]:
    """A socket's path has at most 107 bytes, and the state folder's can have more."""
    handle = os.open(os.path.join(state.folder(), state.RUNNING), os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{handle}/{task}"
    finally:
        os.close(handle)


class Control:
    def __init__(self, task: str, handlers: dict[str, Handler]) -> None:
        self._path = os.path.join(state.ensure(state.RUNNING), task)
        #: By `op`. Each message gains `user`, the name of whoever the kernel says has sent it.
        self.handlers = handlers
        self._bell, self._is_over = steps.Bell(), False
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            with _address(task) as address:
                listener.bind(address)
            os.chmod(self._path, 0o600)
            listener.listen()
            steps.in_background(steps.accepting(listener, self._bell, lambda: self._is_over, self._take))
        except OSError as error:
            listener.close()
            self.close()
            name_shortage(error)
            raise ImmureError(f"cannot listen on {self._path}: {error.strerror}", fix="set IMMURE_HOME") from None

    def _take(self, caller: socket.socket) -> None:
        threading.Thread(target=self._answer, args=(caller,), daemon=True).start()

    def _answer(self, caller: socket.socket) -> None:
        with caller, contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            caller.settimeout(_PATIENCE)
            _, user, _ = struct.unpack("iII", caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            if user in (os.geteuid(), 0):
                request = json.loads(caller.recv(_LONGEST)) | {"user": user_name(user)}
                caller.send(json.dumps(self.handlers[request["op"]](request)).encode(), socket.MSG_NOSIGNAL)

    def close(self) -> None:
        self._is_over = True
        self._bell.ring()
        with contextlib.suppress(OSError):
            os.unlink(self._path)


def ask(task: str, request: Message, patience: float = _PATIENCE) -> Message | None:
    """The supervisor's answer, or None if the task is not running."""
    if not is_running(task):
        return None
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as line:
            line.settimeout(patience)
            with _address(task) as address:
                line.connect(address)
            line.send(json.dumps(request).encode())
            answer: Message = json.loads(line.recv(_LONGEST))
            return answer
    except (OSError, ValueError):
        if not is_running(task):
            return None
        raise Unanswered(f"task {task} does not answer", fix="if it is suspended, resume it or end it") from None


def stop(task: str, *, quarantine: bool, by: str | None = None) -> None:
    """Returns once the task has ended. The order waits for a supervisor that is suspended."""
    deadline = time.monotonic() + 1
    while not os.path.exists(os.path.join(state.folder(), state.RUNNING, task)) and is_running(task):
        if time.monotonic() > deadline:
            break
        time.sleep(0.005)  # It is just starting, or just ending.
    try:
        ask(task, {"op": "stop", "quarantine": quarantine, "by": by}, patience=_STOP_PATIENCE)
    except Unanswered:
        problem = f"task {task} does not answer; if its supervisor is suspended, it will stop as soon as that resumes"
        raise Unanswered(problem, fix="resume or kill the supervisor: `immure log` gives its pid") from None
    while is_running(task):  # Revoking leases and copying evidence can take a while.
        time.sleep(0.005)
