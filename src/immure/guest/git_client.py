"""Stand in for ssh, ssh-keygen and gpg when git runs them in a sandbox, and have the supervisor use the keys.

The first argument names the program. A call is a length of four bytes and that much JSON, followed by its input. Each
part of the answer is a byte for its kind, a length of four bytes, and data.
"""

from __future__ import annotations

import contextlib
import getopt
import json
import os
import socket
import sys
import threading

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

ADDRESS = "\0immure-git"
#: The kinds of answer. `DIRECT` means that the sandbox may connect by itself, with keys of its own.
OUTPUT, ERRORS, EXIT, DIRECT = b"o", b"e", b"x", b"d"
#: The exit status of a refusal, which is ssh's for an error of its own.
FAILED = 255
#: The file beside this one that has the user's public OpenPGP key.
PUBLIC_KEY = "signing-key.asc"

_SSH_OPTIONS = "1246AaCfGgKkMNnqsTtVvXxYyB:b:c:D:E:e:F:I:i:J:L:l:m:O:o:P:p:Q:R:S:W:w:"


def _connect(call: dict[str, object]) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(ADDRESS)
    text = json.dumps(call).encode()
    connection.sendall(len(text).to_bytes(4, "big") + text)
    return connection


def _answer(connection: socket.socket, output: Callable[[bytes], object], errors: Callable[[bytes], object]) -> int:
    """Pass on the supervisor's answer, and return its exit status, or -1 for `DIRECT`."""
    with contextlib.suppress(ConnectionResetError), connection.makefile("rb") as parts:
        for kind in iter(lambda: parts.read(1), b""):
            data = parts.read(int.from_bytes(parts.read(4), "big"))
            if kind in (EXIT, DIRECT):
                return data[0] if data else -1
            (output if kind == OUTPUT else errors)(data)
    errors(b"immure closed the connection; `immure log last --denied` says why\n")
    return FAILED


def _write(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def _send_input(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        for data in iter(lambda: os.read(0, 1 << 16), b""):
            connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)


def _ssh(arguments: list[str]) -> int:
    pairs, words = getopt.getopt(arguments, _SSH_OPTIONS)
    options = dict(pairs)
    if not words or "-G" in options:
        return _run_real("ssh", arguments)
    user, _, host = words[0].rpartition("@")
    call: dict[str, object] = {
        "type": "ssh",
        "host": host,
        "port": int(options["-p"]) if "-p" in options else None,
        "user": options.get("-l", user),
        "command": " ".join(words[1:]),
        "protocol": os.environ.get("GIT_PROTOCOL", ""),
    }
    connection = _connect(call)
    sender = threading.Thread(target=_send_input, args=(connection,), daemon=True)

    def output(data: bytes) -> None:
        if sender.ident is None:  # Only now is it sure that no real ssh will need the input.
            sender.start()
        _write(1, data)

    status = _answer(connection, output, lambda data: _write(2, data))
    return _run_real("ssh", arguments) if status < 0 else status


def _sign(kind: str, payload: bytes, errors: Callable[[bytes], object]) -> bytes | None:
    parts: list[bytes] = []
    with _connect({"type": "sign", "format": kind, "length": len(payload)}) as connection:
        with contextlib.suppress(ConnectionError):  # It was refused before it was fully sent, and the answer says why.
            connection.sendall(payload)
        return None if _answer(connection, parts.append, errors) else b"".join(parts)


def _ssh_keygen(arguments: list[str]) -> int:
    if arguments[:4] != ["-Y", "sign", "-n", "git"]:
        return _run_real("ssh-keygen", arguments)
    with open(arguments[-1], "rb") as file:
        signature = _sign("ssh", file.read(), lambda data: _write(2, data))
    if signature is None:
        return FAILED
    with open(f"{arguments[-1]}.sig", "wb") as file:
        file.write(signature)
    return 0


def _gpg(arguments: list[str]) -> int:
    if "-bsau" not in arguments:
        return _verify_with_gpg(arguments)
    signature = _sign("openpgp", sys.stdin.buffer.read(), _tell_past_git)
    if signature is None:
        return FAILED
    _write(1, signature)
    _write(2, b"\n[GNUPG:] SIG_CREATED \n")  # git looks for this.
    return 0


def _tell_past_git(message: bytes) -> None:
    """Write to git's own standard error if possible, since many versions of git discard what gpg says."""
    try:
        descriptor = os.open(f"/proc/{os.getppid()}/fd/2", os.O_WRONLY | os.O_APPEND | os.O_NOCTTY | os.O_NONBLOCK)
        if os.path.isfile(descriptor):  # git has its own position in a file, and would write over the message.
            descriptor = 2
    except OSError:
        descriptor = 2
    _write(descriptor, message)


def _verify_with_gpg(arguments: list[str]) -> int:
    """Run the sandbox's gpg with a temporary keyring, in which the user's public key is trusted."""
    import subprocess
    import tempfile

    key = os.path.join(os.path.dirname(os.path.abspath(__file__)), PUBLIC_KEY)
    if not os.path.exists(key):
        return _run_real("gpg", arguments)
    with tempfile.TemporaryDirectory() as folder:
        gpg = ["gpg", "--homedir", folder, "--batch", "--no-autostart", "--quiet"]
        imported = subprocess.run([*gpg, "--status-fd=1", "--import", key], input=b"", capture_output=True).stdout
        fingerprints = [line.split()[-1].decode() for line in imported.splitlines() if b" IMPORT_OK " in line]
        return subprocess.call([*gpg, *(f"--trusted-key={each[-16:]}" for each in fingerprints), *arguments])


def _run_real(program: str, arguments: list[str]) -> int:
    os.execvp(program, [program, *arguments])


if __name__ == "__main__":
    try:
        code = {"ssh": _ssh, "ssh-keygen": _ssh_keygen, "gpg": _gpg}[sys.argv[1]](sys.argv[2:])
    except (OSError, ValueError, getopt.GetoptError) as problem:
        _write(2, f"immure: {sys.argv[1]}: {problem}\n".encode(errors="replace"))
        code = FAILED
    os._exit(code)  # The thread that sends the input may still be reading.
