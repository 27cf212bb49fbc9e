"""Support for code that was written for Jupyter: `!` shell lines, a few `%` magics, and values shown as JSON."""

from __future__ import annotations

import ast
import builtins
import contextlib
import json
import os
import re
import shlex
import subprocess
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_ONLY_PARSE = ast.PyCF_ONLY_AST | getattr(ast, "PyCF_ALLOW_TOP_LEVEL_AWAIT", 0)
_MAGIC_LINE = re.compile(r"(\s*(?:\w+\s*=\s*)?)([!%].*)", re.DOTALL)
_SUBSTITUTION = re.compile(r"\{\{|\}\}|\$\$|\{([^{}]+)\}|\$([A-Za-z_][\w.]*)")


def as_python(code: str) -> str:
    """Rewrite shell lines and magics as calls. Only a line with a syntax error is rewritten, so a string never is."""
    first, _, rest = code.lstrip().partition("\n")
    if first.startswith("%%"):
        return f"__magic__({first.strip()!r}, {rest!r})"
    lines = code.split("\n")
    while "!" in code or "%" in code:
        try:
            compile("\n".join(lines), "", "exec", _ONLY_PARSE, dont_inherit=True)
            break
        except SyntaxError as error:
            start = end = min(error.lineno or 1, len(lines)) - 1
        while start and lines[start - 1].endswith("\\"):
            start -= 1
        while end + 1 < len(lines) and lines[end].endswith("\\"):
            end += 1
        match = _MAGIC_LINE.fullmatch("\n".join(lines[start : end + 1]))
        if match is None:
            break
        text = match[2].replace("\\\n", " ").strip()
        text = f"!{text}" if "=" in match[1] and text.startswith("!") else text
        lines[start : end + 1] = [f"{match[1]}__magic__({text!r})", *[""] * (end - start)]
    return "\n".join(lines)


def _magic(line: str, body: str = "") -> object:
    caller = sys._getframe(1)
    line = _expanded(line, {**caller.f_globals, **caller.f_locals})
    word, rest = [*line.split(None, 1), ""][:2]
    if line.startswith("!!"):
        return _shell(line[2:], stdout=subprocess.PIPE, stderr=subprocess.STDOUT).decode(errors="replace").splitlines()
    if line.startswith("!") or word in ("%%bash", "%%sh", "%pip"):
        _shell(f"{shlex.quote(sys.executable)} -m pip {rest}" if word == "%pip" else body or line[1:])
    elif word == "%cd":
        os.chdir(os.path.expanduser(rest.strip("'\"") or "~"))
    elif word == "%env" and re.match(r"\w+[= ]", rest):
        name, value = re.split("[= ]", rest, maxsplit=1)
        os.environ[name] = value
    elif word == "%%writefile" and not rest.startswith("-"):
        with open(os.path.expanduser(rest.strip("'\"")), "w", encoding="utf-8") as file:
            file.write(body)
    elif word != "%matplotlib":
        raise NotImplementedError(f"immure does not support this use of {word}")
    return None


def _expanded(line: str, names: dict[str, Any]) -> str:
    """Expand `{x}` and `$x` as IPython does. If any of them fails, the line stays as it is."""

    def value(match: re.Match[str]) -> str:
        is_quoted = match[2] and line.count("'", 0, match.start()) % 2
        if is_quoted:
            return match[0]
        return str(eval(match[1] or match[2], names)) if match.lastindex else match[0][0]

    try:
        return _SUBSTITUTION.sub(value, line)
    except Exception:
        return line


def _shell(command: str, **streams: Any) -> bytes:
    shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
    output: bytes = subprocess.run([shell, "-c", command], check=False, **streams).stdout
    return output


def data_forms(value: Any) -> dict[str, str]:
    """Return a list, a dict or a pandas table as JSON, by its media type."""
    with contextlib.suppress(Exception):
        if isinstance(value, (dict, list)):
            return {"application/json": json.dumps(value, allow_nan=False)}
        if "pandas" in sys.modules and issubclass(type(value), sys.modules["pandas"].DataFrame):
            rows = json.loads(value.to_json(orient="values", date_format="iso", double_precision=15))
            columns = {str(name): [row[place] for row in rows] for place, name in enumerate(value.columns)}
            return {"application/x-columns+json": json.dumps(columns)}
    return {}


def install() -> None:
    builtins.__dict__["__magic__"] = _magic
