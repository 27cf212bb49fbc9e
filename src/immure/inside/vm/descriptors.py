"""A descriptor cannot cross to another kernel, so one side describes it and the other makes a "twin" of that kind."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import stat
import termios

from immure.inside.core import wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    #: A descriptor's kind, and any detail needed to make its twin, such as a terminal's size.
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
        return ("listener", os.fsdecode(sock.getsockname())) if is_local else ("outbound", None)
    if sock.type == socket.SOCK_STREAM:
        return "stream" if is_local else "tcp", None
    return "packets" if is_local or sock.type == socket.SOCK_RAW else "resolver", None


def twin(kind: str, detail: Any) -> tuple[int, tuple[int, str] | None]:
    """Make the twin of a descriptor on the other side.

    Returns the twin and, if it carries data, the descriptor and the kind of its other end, for the bridge to keep.
    """
    if kind in ("reader", "writer"):
        reader, writer = os.pipe()
        return (reader, (writer, "writer")) if kind == "reader" else (writer, (reader, "reader"))
    if kind == "terminal":
        master, slave = _raw_terminal(detail)
        return master, (slave, kind)
    if kind in _PAIRS:
        passed, kept = _PAIRS[kind]()
        return passed.detach(), (kept.detach(), kind)
    if kind == "listener":
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(_require_abstract(detail))
            listener.listen(128)
            return listener.detach(), None
    # Other kinds need no twin. The host's container has its own listeners and resolver, which `dial` connects to.
    return os.open("/dev/null", os.O_RDWR), None


def _tcp_pair() -> tuple[socket.socket, socket.socket]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        sock = socket.socket()
        sock.connect(listener.getsockname())  # Not `create_connection`, which imports a codec.
        return sock, listener.accept()[0]


_PAIRS = {"packets": wire.pair, "stream": socket.socketpair, "tcp": _tcp_pair}


def _raw_terminal(size: tuple[int, int]) -> tuple[int, int]:
    """Open a terminal that changes no byte. The guest's terminal does the echoing, the editing and the signals."""
    master, slave = os.openpty()
    *_, in_speed, out_speed, keys = termios.tcgetattr(slave)
    modes = [0, 0, termios.CS8 | termios.CREAD, wire.READS_LINES, in_speed, out_speed, keys]
    termios.tcsetattr(slave, termios.TCSANOW, modes)
    termios.tcsetwinsize(slave, size)
    return master, slave


def terminal_state(terminal: int, *, is_guest: bool) -> object:
    """Return what the other side must be told: the host's window size, or whether the guest's command reads lines."""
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


def _require_abstract(name: str) -> str:
    """Refuse a socket's path, which could be a socket of the host's in a granted folder."""
    if not name.startswith("\0"):
        raise PermissionError("only abstract names are carried")
    return name


def dial(address: Any, *, datagrams: bool) -> int:
    """Connect to an address in the host's container, which has only loopback and the supervisor's listeners."""
    family = socket.AF_UNIX
    if not isinstance(address, str):
        family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM if datagrams else socket.SOCK_STREAM) as sock:
        sock.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            sock.connect(_require_abstract(address) if isinstance(address, str) else tuple(address))
        return sock.detach()
