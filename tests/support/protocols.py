"""Hold both ends of a connection that passes through a real sandbox's network, and play each of them by hand."""

import contextlib
import http.client
import os
import queue
import select
import socket
import ssl
import struct
import sys
import tempfile
import textwrap
import threading
from pathlib import Path

from immure import Task
from support import eventually, record
from support.processes import python
from support.servers import Authority, Tcp

HOST = "api.test"
PATIENCE = 20
#: What a grant needs in order to be opened, while it refuses nothing that a test sends.
OPENED = {"budget": {"requests": 1_000_000}}
#: For `parametrize`: each way in which a connection can be carried.
WAYS = {
    "plain-unopened": {},
    "plain-opened": OPENED,
    "tls-unopened": {"tls": True},
    "tls-host-checked": {"tls": True, "opens_tls": True},
    "tls-opened": {"tls": True, **OPENED},
}

_DIALLER = """
import os, socket, sys
door = socket.socket(socket.AF_UNIX)
door.connect(sys.argv[1])
while port := door.recv(16):
    with socket.socket() as line:
        try:
            line.connect((sys.argv[2], int(port)))
        except ConnectionResetError:
            pass
        socket.send_fds(door, [b"."], [line.fileno()])
"""


def request(line="GET /", *headers, body=b"", host=HOST):
    return "\r\n".join([f"{line} HTTP/1.1", f"Host: {host}", *headers, "", ""]).encode() + body


def response(body=b"", status="200 OK"):
    return f"HTTP/1.1 {status}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def denied_rules():
    return [entry["rule"] for entry in record() if entry.get("decision") == "deny"]


def network_threads():
    return sum(thread.name == "immure-net" for thread in threading.enumerate())


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def with_test_packages(program, *arguments):
    """A command that runs this very Python, and the `files` section under which a sandbox can."""
    command = [sys.executable, "-I", "-c", textwrap.dedent(program), *map(str, arguments)]
    return command, {"read": sorted({sys.prefix, sys.base_prefix})}


class End:
    """One end of a connection."""

    def __init__(self, line):
        line.settimeout(PATIENCE)
        self.socket, self.send = line, line.sendall
        self._file = line.makefile("rb")
        self.read, self.readline = self._file.read, self._file.readline

    def head(self):
        lines = [self.readline()]
        while lines[-1].strip():
            lines.append(self.readline())
        return b"".join(lines)

    def response(self, method="GET"):
        """The next response, with its whole `body`."""
        answer = self.begin_response(method)
        answer.body = answer.read()
        return answer

    def begin_response(self, method="GET"):
        answer = http.client.HTTPResponse(_Borrowed(self._file), method=method)
        answer.begin()
        return answer

    def remainder(self):
        """All that arrives before the connection ends, whether or not it ends well."""
        data = b""
        with contextlib.suppress(ConnectionError, ssl.SSLError):
            while more := self._file.read1():
                data += more
        return data

    def flood(self, block, most=256 << 20):
        """Send `block` again and again until the other end takes no more. Returns how many bytes went."""
        sent = 0
        self.socket.setblocking(False)
        while select.select([], [self.socket], [], 0.5)[1]:
            assert sent < most, "it never had to wait"
            with contextlib.suppress(BlockingIOError, ssl.SSLWantWriteError):
                sent += self.socket.send(block[sent % len(block) :])
        self.socket.settimeout(PATIENCE)
        return sent

    def half_close(self):
        self.socket.shutdown(socket.SHUT_WR)

    def reset(self):
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close()

    def close(self):
        self._file.close()
        self.socket.close()


class _Borrowed:
    """`HTTPResponse` would make a buffer of its own, and close it."""

    def __init__(self, file):
        self._file = file

    def makefile(self, _):
        return self

    def close(self):
        pass

    def __getattr__(self, name):
        return getattr(self._file, name)


class Stage(contextlib.ExitStack):
    """A task that may reach one server as `HOST`, under `grant`. Without a `server`, `accept` gives its connections."""

    def __init__(self, server=None, *, tls=False, opens_tls=False, alpn=(), **grant):
        """With `opens_tls`, the server's port is treated as 443 is by default."""
        super().__init__()
        folder = self.enter_context(tempfile.TemporaryDirectory())
        self._tls, self._doors = tls, {}
        #: The protocols that clients offer: at first, those that the server has.
        self.offered = alpn
        self._accepted, self._over = queue.SimpleQueue(), threading.Event()
        self.callback(self._over.set)
        authority = Authority(folder)
        context = authority.context(HOST, alpn=alpn) if tls else None
        self.server = self.enter_context(server or Tcp(self._hold, tls=context))
        grant = self.server.grant(HOST, **{"ca": authority.path, **grant, **({"tls": "open"} if opens_tls else {})})
        self._hatch = self.enter_context(socket.create_server(f"{folder}/hatch", family=socket.AF_UNIX))
        self._hatch.settimeout(PATIENCE)
        self.task = self.enter_context(Task({"network": [grant], "files": {"write": [self._hatch.getsockname()]}}))
        self.box = self.task.sandbox()

    def _hold(self, line):
        end = End(line)
        self._accepted.put(end)
        self._over.wait()
        end.close()

    def accept(self):
        return self._accepted.get(timeout=PATIENCE)

    def dial(self, box=None, *, server_name=HOST, tls=None):
        """A socket that a program in the sandbox connected, and then handed out."""
        box = box or self.box
        door = self._doors[box] = self._doors.get(box) or self._start_dialler(box)
        door.sendall(b"%d" % self.server.port)
        line = self.enter_context(socket.socket(fileno=socket.recv_fds(door, 1, 1)[1][0]))
        line.settimeout(PATIENCE)
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._tls if tls is None else tls:
            context = ssl.create_default_context(cadata=box.run('cat "$SSL_CERT_FILE"').text)
            context.check_hostname = server_name == HOST
            context.set_alpn_protocols(self.offered)
            line = context.wrap_socket(line, server_hostname=server_name)
        return self.enter_context(contextlib.closing(End(line)))

    def _start_dialler(self, box):
        box.spawn([*python(_DIALLER), self._hatch.getsockname(), HOST])
        door = self.enter_context(self._hatch.accept()[0])
        door.settimeout(PATIENCE)
        return door

    def begin(self, data, box=None):
        """Connect and send `data`. Returns both ends, once the server has read a head."""
        client = self.dial(box)
        client.send(data)
        server = self.accept()
        server.first_head = server.head()
        return client, server

    def settle(self):
        """Wait until the supervisor has finished with every connection."""
        eventually(lambda: not network_threads())
