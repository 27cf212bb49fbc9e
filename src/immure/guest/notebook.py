"""Turn a cell that was written for Jupyter into Python: take off its indentation, and rewrite magics as calls.

Only a cell that is not valid Python comes here. Every line keeps its number, for tracebacks.
"""

from __future__ import annotations

import ast
import linecache
import re

_CALL = "__magic__"
_TARGETS = r"[\w.,()\[\]'\"* \t]+"
_MAGIC = re.compile(rf"([ \t]*)((?:{_TARGETS}=[ \t]*)?)((?:!(?!=)|%(?=[A-Za-z_]))(?:\\\n|.)*)")
_HELP = re.compile(r"([ \t]*)(?:\?\??([\w.]+)|([\w.]+)\?\??)[ \t]*$", re.MULTILINE)
_TOKEN = re.compile(
    r"""('''|\"\"\")(?:\\.|[^\\])*?\1 | (['"])(?:\\.|[^\\\n])*?\2 | \#[^\n]* | \\\n | [()\[\]{}\n]""",
    re.DOTALL | re.VERBOSE,
)
_FIRST_STATEMENT = re.compile(r"^([ \t]*)[^\s#]", re.MULTILINE)


def parse(code: str, name: str, flags: int) -> ast.AST:
    """Parse a cell, and have tracebacks show its magics as they were typed."""
    python = as_python(code)
    typed = code.split("\n")
    lines = [typed[number] if _CALL in line else line for number, line in enumerate(python.split("\n"))]
    linecache.cache[name] = (len(code), None, [f"{line}\n" for line in lines], name)
    tree: ast.AST = compile(python, name, "exec", flags, dont_inherit=True)
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == _CALL:
            node.col_offset = node.end_col_offset = -1  # The typed line has other columns, so underline nothing.
    return tree


def as_python(code: str) -> str:
    code = code.lstrip("\ufeff").replace("\r\n", "\n")
    first = _FIRST_STATEMENT.search(code)
    if first is None:
        return code
    margin = first[1]
    lines = code.split("\n")
    # A cell that is indented as a whole loses its margin in strings too. In any other, strings stay as they are.
    if all(line.startswith(margin) or not line.strip() for line in code[first.start() :].split("\n")):
        code, margin = "\n".join(_without(margin, line) for line in lines), ""
    skipped = code[: len(code) - len(code.lstrip())].count("\n")
    head, _, body = code.lstrip().partition("\n")
    if head.startswith("%%"):
        body += "\n" if body and not body.endswith("\n") else ""  # As in IPython, so that a written file ends its line.
        return "\n" * skipped + f"{_CALL}({head.strip()!r}, {body!r})"
    if head.startswith("pip install ") and not body.strip():  # IPython needs no `%` in a cell of one line.
        code = "\n" * skipped + f"%{head}"
    statements, position = [], 0
    while position < len(code):
        statement, position = _statement(code, position)
        statements.append(_without(margin, statement))
    return "".join(statements)


def _without(margin: str, text: str) -> str:
    return text[len(margin) :] if text.startswith(margin) else text


def _statement(code: str, start: int) -> tuple[str, int]:
    """Return the logical line that begins at `start`, as Python, and where the next one begins."""
    magic = _MAGIC.match(code, start)
    if magic:
        indent, assignment, text = magic.groups()
        line = text.replace("\\\n", " ").strip()
        if assignment and line.startswith("!") and not line.startswith("!!"):
            line = f"!{line}"
        return f"{indent}{assignment}{_CALL}({line!r})" + "\n" * (text.count("\n") + 1), magic.end() + 1
    question = _HELP.match(code, start)
    if question:
        return f"{question[1]}help({question[2] or question[3]})\n", question.end() + 1
    depth = 0
    for token in _TOKEN.finditer(code, start):
        if token[0] in ("(", "[", "{"):
            depth += 1
        elif token[0] in (")", "]", "}"):
            depth -= 1
        elif token[0] == "\n" and depth <= 0:
            return code[start : token.end()], token.end()
    return code[start:], len(code)
