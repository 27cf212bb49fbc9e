"""A descriptor cannot cross to another kernel. It is described on one side, and a twin of it is made on the other."""

from __future__ import annotations

import fcntl
import os
import socket
import stat
import termios

from immure.inside import wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    #: A kind, and what else the twin needs.
    Shape = tuple[str, Any]

_LOCAL_MODES = 3
_READS_LINES = termios.ICANON | termios.ECHO


def describe(descriptor: int) -> Shape:
    mode = os.fstat(descriptor).st_mode
    if stat.S_ISFIFO(mode):
        return "reader" if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY else "writer", None
    if stat.S_ISSOCK(mode):
        with socket.socket(fileno=os.dup(descriptor)) as sock:
            return _describe_socket(sock)
    return ("terminal", termios.tcgetwinsize(descriptor)) if os.isatty(descriptor) else ("nothing", None)


def _describe_socket(sock: socket.socket) -> Shape:
    is_local = sock.family == socket.AF_UNIX
    if sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
        return ("listener", os.fsdecode(sock.getsockname())) if is_local else ("door", None)
    if sock.type == socket.SOCK_STREAM:
        return "stream" if is_local else "tcp", None
    return "packets" if is_local else "resolver", None


def twin(kind: str, detail: Any) -> tuple[int, tuple[int, str] | None]:
    """What to pass on in its place, and if anything is to be carried, the other end of that and its kind."""
    if kind in ("reader", "writer"):
        reader, writer = os.pipe()
        return (reader, (writer, "writer")) if kind == "reader" else (writer, (reader, "reader"))
    if kind == "terminal":
        master, slave = _plain_terminal(detail)
        return master, (slave, kind)
    if kind in _PAIRS:
        passed, kept = _PAIRS[kind]()
        return passed.detach(), (kept.detach(), kind)
    if kind == "listener":
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(_abstract(detail))
            listener.listen(128)
            return listener.detach(), None
    # The container on the host has doors and a resolver of its own, which are dialled.
    return os.open("/dev/null", os.O_RDWR), None


def _tcp_pair() -> tuple[socket.socket, socket.socket]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        line = socket.socket()
        line.connect(listener.getsockname())  # Not `create_connection`, which imports a codec.
        return line, listener.accept()[0]


_PAIRS = {"packets": wire.pair, "stream": socket.socketpair, "tcp": _tcp_pair}


def _plain_terminal(size: tuple[int, int]) -> tuple[int, int]:
    """It changes no byte. The guest's terminal does the echoing, the editing and the signals."""
    master, slave = os.openpty()
    *_, in_speed, out_speed, keys = termios.tcgetattr(slave)
    termios.tcsetattr(slave, termios.TCSANOW, [0, 0, termios.CS8 | termios.CREAD, 0, in_speed, out_speed, keys])
    termios.tcsetwinsize(slave, size)
    return master, slave


def terminal_state(terminal: int, *, is_guest: bool) -> object:
    """What this side knows and the other must be told: the window's size, or whether the command reads lines."""
    if is_guest:
        return termios.tcgetattr(terminal)[_LOCAL_MODES] & _READS_LINES == _READS_LINES
    return termios.tcgetwinsize(terminal)


def set_terminal_state(terminal: int, state: Any, *, is_guest: bool) -> None:
    if is_guest:
        termios.tcsetwinsize(terminal, state)
        return
    modes = termios.tcgetattr(terminal)
    modes[_LOCAL_MODES] = wire.READS_LINES if state else 0
    termios.tcsetattr(terminal, termios.TCSANOW, modes)


def _abstract(name: str) -> str:
    """A path could be a socket of the host's, in a granted folder."""
    if not name.startswith("\0"):
        raise PermissionError("only abstract names are carried")
    return name


def dial(address: Any, *, datagrams: bool) -> int:
    """On the host, where the container has only loopback and its doors."""
    family = socket.AF_UNIX if isinstance(address, str) else socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM if datagrams else socket.SOCK_STREAM) as line:
        line.setblocking(False)
        try:  # noqa: SIM105
            line.connect(_abstract(address) if isinstance(address, str) else tuple(address))
        except BlockingIOError:
            pass
        return line.detach()
