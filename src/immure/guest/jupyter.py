"""Runs cells in a Jupyter kernel. It speaks Jupyter's protocol to the kernel, and that of cells.py on descriptor 3.

The arguments are this program's length, the language, and the names of the variables set for this interpreter.
It needs only the standard library, since an image with a kernel for R or Java seldom has ZeroMQ for Python.
"""

from __future__ import annotations

import contextlib
import datetime
import glob
import hmac
import json
import os
import re
import select
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
import uuid

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

_CHANNEL = 3
_MAX_RESULTS = 1000
_TEXT_FORMS = ("text/plain", "text/html", "text/markdown", "text/latex", "image/svg+xml")
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_MORE, _LONG, _COMMAND = 1, 2, 4
_DELIMITER = b"<IDS|MSG>"
#: Jupyter's protocol has no variables, so they are set and unset by code. Java's are system properties, as in E2B.
_VARIABLES = {
    "java": ("System.setProperty({}, {});", "System.clearProperty({});"),
    "julia": ("ENV[{}] = {};", "delete!(ENV, {});"),
    "python": ("__import__('os').environ[{}] = {}", "__import__('os').environ.pop({}, None);"),
    "r": ("do.call(Sys.setenv, setNames(list({1}), {0}))", "Sys.unsetenv({})"),
}


def installed_kernels() -> dict[str, dict[str, Any]]:
    """Return the kernels' specifications by name, from the folders that Jupyter searches, in its order."""
    data = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    prefixes = [sys.prefix, *map(os.path.dirname, os.get_exec_path()), "/usr/local", "/usr"]
    folders = [
        *os.environ.get("JUPYTER_PATH", "").split(":"),
        os.environ.get("JUPYTER_DATA_DIR") or f"{data}/jupyter",
        *(f"{prefix}/share/jupyter" for prefix in prefixes),
    ]
    found: dict[str, dict[str, Any]] = {}
    for folder in filter(None, folders):
        for path in sorted(glob.glob(f"{glob.escape(folder)}/kernels/*/kernel.json")):
            home = os.path.dirname(path)
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError), open(path, "rb") as file:
                spec = json.load(file)
                spec = {**spec, "argv": list(spec["argv"]), "language": str(spec["language"]).lower(), "home": home}
                found.setdefault(os.path.basename(home).lower(), spec)
    return found


def find_kernel(language: str) -> dict[str, Any]:
    """Return the kernel of this name, or else the first for this language. Exits if there is none."""
    kernels = installed_kernels()
    for spec in (kernels.get(language), *(each for each in kernels.values() if each["language"] == language)):
        if spec:
            return spec
    names = {"python", *(each["language"] for each in kernels.values())}
    names |= {name for name, program in (("bash", "bash"), ("javascript", "node")) if shutil.which(program)}
    probe = ["node", "-e", "require('module').stripTypeScriptTypes.name"]
    if shutil.which("node") and not subprocess.run(probe, capture_output=True, check=False).returncode:
        names.add("typescript")
    sys.exit(f"there is no such language here, only {', '.join(sorted(names))}")


class ZmqSocket:
    """The connecting end of a ZeroMQ socket: ZMTP 3.0, with no encryption."""

    def __init__(self, connected: socket.socket, kind: bytes) -> None:
        self._socket = connected
        with contextlib.suppress(OSError):
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.sendall((b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(64, b"\0"))
        self._read(64)
        self._socket.sendall(_frame(_COMMAND, b"\x05READY\x0bSocket-Type" + struct.pack(">I", len(kind)) + kind))
        self._read_frame()

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, *parts: bytes) -> None:
        self._socket.sendall(b"".join(_frame(_MORE, part) for part in parts[:-1]) + _frame(0, parts[-1]))

    def receive(self) -> list[bytes]:
        parts, flags = [], _MORE
        while flags & _MORE:
            flags, part = self._read_frame()
            parts.append(part)
        return parts

    def _read_frame(self) -> tuple[int, bytes]:
        flags = self._read(1)[0]
        return flags, self._read(int.from_bytes(self._read(8 if flags & _LONG else 1), "big"))

    def _read(self, count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            piece = self._socket.recv(min(count - len(data), 1 << 20))
            if not piece:
                raise ConnectionResetError("the kernel has closed its socket")
            data += piece
        return bytes(data)


def _frame(flags: int, body: bytes) -> bytes:
    size = struct.pack(">BQ", flags | _LONG, len(body)) if len(body) > 255 else bytes((flags, len(body)))
    return size + body


def _free_ports() -> dict[str, int]:
    with contextlib.ExitStack() as stack:
        ports = {}
        for name in ("shell", "iopub", "control", "stdin", "hb"):
            holder = stack.enter_context(socket.socket())
            holder.bind(("127.0.0.1", 0))
            ports[f"{name}_port"] = holder.getsockname()[1]
        return ports


def _needs_unix_sockets(spec: dict[str, Any]) -> bool:
    """libzmq aborts on TCP where it cannot list network interfaces. Java's ZeroMQ does not, and has only TCP."""
    try:
        socket.socket(socket.AF_NETLINK, socket.SOCK_RAW).close()
    except OSError:
        return os.path.basename(str(spec["argv"][0])) != "java"
    return False


class Kernel:
    """A running kernel. When it ends, so does this program, with the same status."""

    def __init__(self, spec: dict[str, Any]) -> None:
        self._spec, self.language = spec, spec["language"]
        self._key, self._session = os.urandom(32).hex(), uuid.uuid4().hex
        ports = _free_ports()
        with tempfile.TemporaryDirectory(prefix="kernel-") as folder:
            self._path = f"{folder}/s" if _needs_unix_sockets(spec) else None
            place = {"transport": "ipc", "ip": self._path} if self._path else {"transport": "tcp", "ip": "127.0.0.1"}
            with open(f"{folder}/kernel.json", "w") as file:
                json.dump({**place, **ports, "key": self._key, "signature_scheme": "hmac-sha256"}, file)
            self.process = self._launch(file.name)
            self._shell = self._connect(ports["shell_port"], b"DEALER")
            self._control = self._connect(ports["control_port"], b"DEALER")
            self._iopub = self._connect(ports["iopub_port"], b"SUB")
            self._iopub.send(b"\x01")  # Subscribe to everything.
            # The kernel drops what it publishes until the subscription has reached it.
            while True:
                self._request(self._shell, "kernel_info_request", {})
                self._shell.receive()
                if select.select([self._iopub], [], [], 0.2)[0]:
                    break

    def _launch(self, connection_file: str) -> subprocess.Popen[bytes]:
        spec = self._spec
        argv = [
            word.replace("{connection_file}", connection_file).replace("{resource_dir}", spec["home"])
            for word in spec["argv"]
        ]
        env = {**os.environ, **{name: os.path.expandvars(value) for name, value in spec.get("env", {}).items()}}
        # IPython publishes what is written to its descriptors too, which would then be seen twice.
        output = subprocess.DEVNULL if self.language == "python" else None
        try:
            # In a session of its own, it gets only the interruptions that are passed on.
            return subprocess.Popen(argv, env=env, stdout=output, stderr=output, start_new_session=True)
        except OSError as error:
            sys.exit(f"its kernel needs {argv[0]}: {error.strerror}")

    def _connect(self, port: int, kind: bytes) -> ZmqSocket:
        while self.process.poll() is None:
            attempt = socket.socket(socket.AF_UNIX if self._path else socket.AF_INET)
            with contextlib.suppress(ConnectionError, FileNotFoundError):
                attempt.connect(f"{self._path}-{port}" if self._path else ("127.0.0.1", port))
                return ZmqSocket(attempt, kind)
            attempt.close()
            time.sleep(0.02)
        raise SystemExit(self.process.returncode or 1)

    def _request(self, where: ZmqSocket, kind: str, content: dict[str, Any]) -> str:
        name = uuid.uuid4().hex
        now = datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")  # noqa: UP017
        header = {"msg_id": name, "msg_type": kind, "session": self._session, "username": "", "date": now}
        parts = [json.dumps(part).encode() for part in ({**header, "version": "5.3"}, {}, {}, content)]
        where.send(_DELIMITER, hmac.new(self._key.encode(), b"".join(parts), "sha256").hexdigest().encode(), *parts)
        return name

    def interrupt(self) -> None:
        if self._spec.get("interrupt_mode") == "message":
            self._request(self._control, "interrupt_request", {})
        else:
            os.killpg(self.process.pid, signal.SIGINT)

    def execute(self, code: str, is_interrupted: Callable[[], bool] | None = None) -> Iterator[tuple[str, Any]]:
        """Yield the type and content of each message about a cell. Without `is_interrupted`, the cell is silent."""
        options = {"silent": not is_interrupted, "store_history": bool(is_interrupted), "user_expressions": {}}
        content = {"code": code, "allow_stdin": False, "stop_on_error": False, **options}
        name = self._request(self._shell, "execute_request", content)
        awaited = {"execute_reply", "idle"}
        while awaited:
            if is_interrupted and is_interrupted():
                self.interrupt()
            if self.process.poll() is not None:
                raise ConnectionResetError("the kernel has ended")
            for ready in select.select([self._shell, self._iopub, self._control], [], [], 0.1)[0]:
                parts = ready.receive()
                if _DELIMITER not in parts:
                    continue
                texts = (part.decode(errors="replace") for part in parts[parts.index(_DELIMITER) + 2 :][:4])
                header, parent, _, content = map(json.loads, texts)
                kind = content["execution_state"] if header["msg_type"] == "status" else header["msg_type"]
                if kind == "stream":  # A thread that an earlier cell started may print too.
                    stream = sys.stderr if content["name"] == "stderr" else sys.stdout
                    stream.buffer.write(str(content["text"]).encode(errors="replace"))
                    stream.buffer.flush()
                elif parent and parent.get("msg_id") == name:
                    awaited.discard(kind)
                    yield kind, content


def _forms(data: dict[str, Any]) -> dict[str, str]:
    forms = {"text/plain": ""}
    forms.update({kind: data[kind] for kind in _TEXT_FORMS if isinstance(data.get(kind), str)})
    for kind in ("image/png", "image/jpeg"):
        if isinstance(data.get(kind), str):
            forms[kind] = "".join(data[kind].split())  # Some kernels wrap their base64.
    if "application/json" in data:
        forms["application/json"] = json.dumps(data["application/json"])
    return forms


def _error(name: object, message: object, traceback: list[str] | None = None) -> dict[str, str]:
    lines = _COLOURS.sub("", "\n".join(map(str, traceback or ())))
    return {"name": str(name), "message": str(message), "traceback": lines}


def _encoded(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode(errors="replace")


class Cells:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._channel = socket.socket(fileno=_CHANNEL)
        self._unread = b""
        self._was_signalled = False
        signal.signal(signal.SIGINT, self._note_signal)

    def _note_signal(self, *_: object) -> None:
        self._was_signalled = True

    def _is_interrupted(self) -> bool:
        """Whether SIGINT has just come. One meant for an earlier cell comes with no empty line, and does not count."""
        was_signalled, self._was_signalled = self._was_signalled, False
        return was_signalled and bool(self._unread or select.select([self._channel], [], [], 0)[0])

    def serve(self) -> None:
        self._channel.sendall(b"{}\n")
        while True:
            while b"\n" not in self._unread:
                data = self._channel.recv(1 << 20)
                if not data:
                    return
                self._unread += data
            line, _, self._unread = self._unread.partition(b"\n")
            if line:
                self._channel.sendall(_encoded(self._answer(json.loads(line))) + b"\n")

    def set_variables(self, values: dict[str, str | None]) -> None:
        language = self._kernel.language
        setting, unsetting = _VARIABLES[language]
        for name, value in values.items():
            texts = [json.dumps(text, ensure_ascii=False) for text in (name, value)]
            texts = [text.replace("$", "\\$") if language == "julia" else text for text in texts]
            list(self._kernel.execute((unsetting if value is None else setting).format(*texts)))

    def _answer(self, order: dict[str, Any]) -> dict[str, Any]:
        env = order["env"]
        if not env:
            return self._run(order["code"], order["room"])
        if self._kernel.language not in _VARIABLES:
            why = f"immure cannot set variables for one cell of {self._kernel.language}: set them for the sandbox"
            return {"error": _error("NotImplementedError", why)}
        self.set_variables(env)
        reply = self._run(order["code"], order["room"])
        self.set_variables({name: os.environ.get(name) for name in env})
        return reply

    def _run(self, code: str, room: int) -> dict[str, Any]:
        """Run a cell. Of the `room` bytes that its reply may have, the results get up to three quarters."""
        reply: dict[str, Any] = {"results": []}
        left = room * 3 // 4

        def clipped(text: str) -> str:
            if len(_encoded(text)) <= room // 20:
                return text
            reply["truncated"] = True
            return text[: room // 120]

        for kind, content in self._kernel.execute(code, self._is_interrupted):
            if kind in ("execute_result", "display_data", "update_display_data"):
                forms = _forms(content["data"])
                size = len(_encoded(forms)) + len(", ")
                if kind == "execute_result":
                    reply["value"] = forms["text/plain"]
                if size <= left and len(reply["results"]) < _MAX_RESULTS:
                    reply["results"].append(forms)
                    left -= size
                else:
                    reply["truncated"] = True
            elif kind == "error" or (kind == "execute_reply" and content["status"] != "ok"):
                error = _error(content.get("ename", "Aborted"), content.get("evalue", ""), content.get("traceback"))
                reply.setdefault("error", error)
        if len(_encoded(reply)) > room:
            if "value" in reply:
                reply["value"] = clipped(reply["value"])
            if "error" in reply:
                reply["error"] = {key: clipped(text) for key, text in reply["error"].items()}
        return reply


def main() -> None:
    language, *variables = sys.argv[2:]
    kernel = Kernel(find_kernel(language))
    cells = Cells(kernel)
    try:
        if kernel.language == "java":
            cells.set_variables({name: os.environ.get(name) for name in variables})
        cells.serve()
    except ConnectionError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            kernel.process.wait(1)
    finally:
        kernel.process.kill()
    status = kernel.process.wait()
    sys.exit(128 - status if status < 0 else status)


if __name__ == "__main__":
    main()
