"""Fetch a secret's value. An error names the source and never a value."""

import codecs
import contextlib
import os
import re
import shutil
import signal
import string
import subprocess
import threading
from collections.abc import Callable, Sequence
from typing import IO, Any

from immure.errors import PolicyError
from immure.policy.document import similar_path
from immure.policy.secrets import Stored

LONGEST = 16 << 10
#: Long enough to unlock a password manager.
COMMAND_SECONDS = 120.0

# What editors, and copying from a web page, leave around a value.
_PADDING = string.whitespace + "\ufeff\u00a0\u200b\u202f\u3000"
_SCRIPT = re.compile(r"[^\s:=]+\.(sh|bash|py|js|mjs|ts|rb|pl|php)")


class Unavailable(PolicyError):
    """A source gave no usable value, or could not take one back."""


class Value:
    """A secret's bytes, which no repr, pickle or traceback shows."""

    __slots__ = ("__weakref__", "_bytes")

    def __init__(self, content: bytes) -> None:
        self._bytes = content

    def reveal(self) -> bytes:
        return self._bytes

    def __repr__(self) -> str:
        return "<secret>"

    def __reduce__(self) -> str:
        raise TypeError("a secret cannot be pickled")


def checked(content: bytes, source: object) -> Value:
    """As people save it: with a final newline, a byte-order mark, or as UTF-16."""
    if len(content) > LONGEST:
        raise Unavailable(f"{source} holds more than {LONGEST >> 10}K")
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        content = content.decode("utf-16", "replace").encode()
    content = content.decode(errors="surrogateescape").strip(_PADDING).encode(errors="surrogateescape")
    if not content:
        raise Unavailable(f"{source} is empty")
    if any(byte < 0x20 or byte == 0x7F for byte in content):
        raise Unavailable(f"{source} has more than one line, or a control character", fix="give the value alone")
    return Value(content)


def read(store: Stored) -> Value:
    if store.variable:
        if store.variable not in os.environ:
            raise Unavailable(f"the variable {store.variable} is not set", fix=f"export {store.variable}")
        return checked(os.fsencode(os.environ[store.variable]), f"the variable {store.variable}")
    path = store.file or ""
    try:
        # Without waiting for a writer, in case a workload once left a FIFO there.
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            os.set_blocking(file.fileno(), True)
            content = file.read(LONGEST + 1)
    except OSError as error:
        raise Unavailable(f"cannot read the file {path}: {error.strerror}{similar_path(path)}") from None
    return checked(content, f"the file {path}")


def locate(argv: Sequence[str], folder: str, search_path: str) -> list[str]:
    """The command with its program as a full path, so that nothing put on PATH later can take its place."""
    name = os.path.expanduser(argv[0])
    if program := shutil.which(os.path.join(folder, name) if "/" in name else name, path=search_path):
        return [os.path.abspath(program), *argv[1:]]
    if " " in name:  # What follows the space may be a value.
        first = name.strip().partition(" ")[0]
        raise Unavailable(f"the command {first} ... was not found", fix="give each word as an item of its own")
    if "/" not in name and (skipped := shutil.which(name)):
        raise Unavailable(
            f"the command {name} is only at {skipped}, in a folder that a sandbox could change",
            fix="install it elsewhere, or give its path if you trust it as it is now",
        )
    raise Unavailable(f"the command {argv[0]} was not found, or is not executable")


def require_script(argv: Sequence[str], folder: str) -> None:
    """A file that is not there cannot be made read-only, so a workload could supply it."""
    first = next((each for each in argv[1:] if not each.startswith("-")), "")
    if _SCRIPT.fullmatch(first) and not os.path.isfile(path := os.path.join(folder, first)):
        raise Unavailable(f"the script {path} does not exist{similar_path(path)}")


def files_of(argv: Sequence[str], folder: str) -> list[str]:
    """The program, and each argument that names a file, such as a script."""
    return [path for each in argv if len(each) < 4096 and os.path.isfile(path := os.path.join(folder, each))]


def run(argv: Sequence[str], folder: str, search_path: str) -> bytes:
    """Run a command on the host and return its output. It keeps the terminal, to ask for a passphrase."""
    child = start(argv, folder, search_path, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    output: list[bytes] = []
    # In a thread, because a helper that the command leaves behind may hold the pipe open for ever.
    reader = threading.Thread(target=_collect, args=(child.stdout, output), daemon=True)
    reader.start()
    status = _wait(child, argv, COMMAND_SECONDS, os.kill)
    reader.join(1)
    if status and sum(map(len, output)) <= LONGEST:
        raise _failure(argv, status)
    return b"".join(output)


def hand_back(argv: Sequence[str], folder: str, search_path: str, value: Value, seconds: float) -> None:
    """Run a revoke command, in a session of its own: Ctrl-C misses it, and its time limit ends all that it started."""
    child = start(argv, folder, search_path, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True)
    if child.stdin:
        with contextlib.suppress(BrokenPipeError), child.stdin:
            child.stdin.write(value.reveal() + b"\n")
    if status := _wait(child, argv, seconds, os.killpg):
        raise _failure(argv, status)


def start(argv: Sequence[str], folder: str, search_path: str, **options: Any) -> "subprocess.Popen[bytes]":
    """What it prints on standard error could be a secret, and is dropped."""
    environment = os.environ | {"PATH": search_path}
    try:
        return subprocess.Popen(argv, cwd=folder, env=environment, stderr=subprocess.DEVNULL, **options)
    except OSError as error:
        where = f" in {folder}" if error.filename == folder else ""
        raise Unavailable(f"cannot run {_named(argv)}{where}: {error.strerror}") from None


def _wait(
    child: "subprocess.Popen[bytes]", argv: Sequence[str], seconds: float, kill: Callable[[int, int], None]
) -> int:
    try:
        return child.wait(seconds)
    except BaseException as interruption:
        if child.returncode is None:
            kill(child.pid, signal.SIGKILL)
            child.wait()
        if isinstance(interruption, subprocess.TimeoutExpired):
            raise Unavailable(f"{_named(argv)} did not finish in {seconds:g} s") from None
        raise


def _named(argv: Sequence[str]) -> str:
    return f"the command {os.path.basename(argv[0])}"


def _failure(argv: Sequence[str], status: int) -> Unavailable:
    return Unavailable(f"{_named(argv)} failed with status {status}", fix="run it yourself to see why")


def _collect(pipe: IO[bytes], output: list[bytes]) -> None:
    with pipe:
        while sum(map(len, output)) <= LONGEST and (piece := os.read(pipe.fileno(), LONGEST)):
            output.append(piece)
