"""Fetch a secret's value. An error names the source and never a value."""

import codecs
import contextlib
import os
import shutil
import signal
import string
import subprocess
import threading
from collections.abc import Sequence

from immure.errors import PolicyError
from immure.policy.document import similar_path
from immure.policy.secrets import Stored

LONGEST = 16 << 10
#: Long enough to unlock a password manager.
COMMAND_SECONDS = 120.0

# What editors, and copying from a web page, leave around a value.
_PADDING = string.whitespace + "\ufeff\u00a0\u200b\u202f\u3000"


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


def locate(argv: Sequence[str], folder: str) -> list[str]:
    """The command with its program as a full path, so that nothing put on PATH later can take its place."""
    name = os.path.expanduser(argv[0])
    program = shutil.which(os.path.join(folder, name) if "/" in name else name)
    if program is None:
        raise Unavailable(f"the command {argv[0]} was not found, or is not executable")
    return [os.path.abspath(program), *argv[1:]]


def files_of(argv: Sequence[str], folder: str) -> list[str]:
    """The program, and each argument that names a file, such as a script."""
    return [path for each in argv if len(each) < 4096 and os.path.isfile(path := os.path.join(folder, each))]


def run(argv: Sequence[str], folder: str, given: Value | None = None, seconds: float = COMMAND_SECONDS) -> bytes:
    """Run a command on the host and return its output. What it prints on standard error could be a secret: dropped."""
    name = f"the command {os.path.basename(argv[0])}"
    try:
        child = subprocess.Popen(
            argv, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
    except OSError as error:
        raise Unavailable(f"cannot run {name}: {error.strerror}") from None
    output: list[bytes] = []
    # In a thread, because a helper that the command leaves behind may hold the pipe open for ever.
    reader = threading.Thread(target=_talk, args=(child, given, output), daemon=True)
    reader.start()
    try:
        status = child.wait(seconds)
    except BaseException as interruption:
        child.send_signal(signal.SIGKILL)
        child.wait()
        if isinstance(interruption, subprocess.TimeoutExpired):
            raise Unavailable(f"{name} did not finish in {seconds:g} s") from None
        raise
    reader.join(1)
    if status and sum(map(len, output)) <= LONGEST:
        raise Unavailable(f"{name} failed with status {status}", fix="run it yourself to see why")
    return b"".join(output)


def _talk(child: "subprocess.Popen[bytes]", given: Value | None, output: list[bytes]) -> None:
    if child.stdin and child.stdout:
        with contextlib.suppress(BrokenPipeError), child.stdin:
            child.stdin.write(given.reveal() + b"\n" if given else b"")
        with child.stdout:
            while sum(map(len, output)) <= LONGEST and (piece := os.read(child.stdout.fileno(), LONGEST)):
                output.append(piece)
