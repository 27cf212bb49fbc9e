"""Call the task's tools from inside its sandbox. Each runs outside, behind the gate.

    from immure_tools import tools
    tools.send_money(recipient="a@example.com", amount=5)

From a shell: python3 immure_tools.py send_money '{"recipient": "a@example.com", "amount": 5}'
"""

from __future__ import annotations

import json
import socket
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

ADDRESS = "\0immure-tools"


class Denied(Exception):
    """The gate refused the call."""

    def __init__(self, message: str, rule: str = "") -> None:
        super().__init__(message)
        self.rule = rule


class ToolError(Exception):
    """The tool raised, or could not be called in that way."""


def _request(request: dict[str, Any]) -> Any:
    message = json.dumps(request).encode() + b"\n"
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(ADDRESS)
        try:
            connection.sendall(message)
        except ConnectionError:  # The call was refused before it was fully sent, and the reply says why.
            message = b""
        with connection.makefile("rb") as replies:
            reply = json.loads(replies.readline() or b'{"error": "the task has ended"}')
    if "rule" in reply:
        raise Denied(reply["error"], reply["rule"])
    if "error" in reply:
        raise ToolError(reply["error"])
    return reply["value"]


class _Tools:
    Denied = Denied
    ToolError = ToolError

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return lambda *args, **options: _request({"tool": name, "args": args, "options": options})

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def __dir__(self) -> list[str]:
        return list(_request({}))

    def __repr__(self) -> str:
        return "\n".join(f"{name}{about}" for name, about in _request({}).items()) or "(no tools)"


tools = _Tools()

if __name__ == "__main__":
    try:
        if len(sys.argv) > 1:
            arguments = json.loads("".join(sys.argv[2:]) or "{}")
            print(json.dumps(tools[sys.argv[1]](**arguments)))
        else:
            print(tools)
    except (Denied, ToolError, ValueError, TypeError) as problem:
        sys.exit(f"{type(problem).__name__}: {problem}")
