"""What a connected handle and a supervisor send each other, beyond plain JSON: bytes, and a cell's result."""

import msgspec

from immure.inside.core import linux
from immure.runtime.code import CodeError, CodeResult, Rich
from immure.runtime.connection import Connection
from immure.runtime.supervisor import Message


def send(connection: Connection, message: Message, data: bytes | memoryview = b"") -> None:
    """Send a message. Its `data` goes as a memory file, so that a slow reader never holds up the sender."""
    if not data:
        connection.send(message)
        return
    with open(linux.memfd_create("immure-data"), "wb") as file:
        file.write(data)
        file.flush()
        connection.send(message, [file.fileno()])


def receive(connection: Connection) -> tuple[Message, bytes]:
    """Wait for a message and its data. Raises the error that the other end sent in their place."""
    message, descriptors = connection.receive()
    if not descriptors:
        return message, b""
    with open(descriptors[0], "rb") as file:
        file.seek(0)
        return message, file.read()


def encode_cell(result: CodeResult) -> Message:
    error = result.error
    return {
        "plain": msgspec.to_builtins(msgspec.structs.replace(result, error=None, results=())),
        "error": None if error is None else [error.name, error.message, error.traceback],
        "results": [
            {kind: form if isinstance(form, str) else {"hex": form.hex()} for kind, form in shown.items()}
            for shown in result.results
        ],
    }


def decode_cell(message: Message) -> CodeResult:
    return msgspec.structs.replace(
        msgspec.convert(message["plain"], CodeResult),
        error=CodeError.of(*message["error"]) if message["error"] else None,
        results=tuple(
            Rich({kind: form if isinstance(form, str) else bytes.fromhex(form["hex"]) for kind, form in shown.items()})
            for shown in message["results"]
        ),
    )
