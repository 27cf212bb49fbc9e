"""Reduce a settings file to the keys that its tool's entry in `tools.TOOLS` allows, without their secrets."""

import fnmatch
import re
from collections.abc import Collection

from immure.workspace.user_settings import formats
from immure.workspace.user_settings.cache import Filtered
from immure.workspace.user_settings.scrubbing import Scrubber, has_secret
from immure.workspace.user_settings.tools import Tool

_DEEPEST = 12
#: npm and Yarn name a login's registry in its key.
_LOGIN_KEY = re.compile(r"(?:https?:)?//([\w.-]+)")
_IN_GRADLE = re.compile(r"""(?s)//[^\n]*|/\*.*?\*/|(name\s*=?\s*)?(["'])(.*?)\2""")
_GRADLE_LOGIN = re.compile(r"\b(?:credentials|authentication)\s*(?:\([^()]*\)\s*)?\{(?:[^{}]|\{[^{}]*\})*\}")


def of_file(tool: Tool, text: str, provided: Collection[str]) -> Filtered:
    """Filter a file. A login that is only `${NAME}` stays, if the policy has `provided` that variable."""
    scrubber = Scrubber()
    keys = _Filter(tool, provided, scrubber)
    try:
        if tool.format == "gradle":
            kept = _gradle_script(text, scrubber)
        elif tool.lines:
            kept = _plain_lines(tool, text)
        else:
            table = keys.table(formats.load(tool.format, text), ())
            kept = formats.dump(tool.format, table) if table else ""
    except ValueError as error:
        return Filtered("", problem=f"{error}, so none of it came in", is_broken=tool.format != "gradle")
    problem = f"may have a secret in `{min(keys.withheld)}`, so that did not come in" if keys.withheld else ""
    return _result(kept, scrubber, problem)


def of_variable(value: str) -> Filtered:
    scrubber = Scrubber()
    if (kept := scrubber.value(value)) is None:
        return Filtered("", problem="may hold a secret, so it did not come in")
    return _result(kept, scrubber, "")


def _result(kept: str, scrubber: Scrubber, problem: str) -> Filtered:
    if scrubber.has_cut_options and not problem:
        problem = "came in without its `-D` and `-X` definitions, which may hold a secret"
    return Filtered(kept, sorted(scrubber.logins), sorted(scrubber.paths), problem)


class _Filter:
    def __init__(self, tool: Tool, provided: Collection[str], scrubber: Scrubber) -> None:
        self._allowed = [key.replace("_", "-").split("/") for key in tool.keys.split()]
        self._references = {f"${{{name}}}" for name in provided}
        self._scrubber = scrubber
        #: The allowed keys that were dropped because their values may hold a secret.
        self.withheld: set[str] = set()

    def table(self, table: formats.Table, path: tuple[str, ...]) -> formats.Table:
        kept = {}
        for key, value in table.items() if len(path) < _DEEPEST else ():
            inner = (*path, str(key).strip('"').removesuffix("[]").lower().replace("_", "-"))
            value = self._list(value, inner) if isinstance(value, list) else self._value(value, inner)
            if value is not None and not has_secret(str(key).replace("/", " ").replace(":", " ")):
                kept[key] = value
            elif login := _LOGIN_KEY.match(inner[-1]):
                self._scrubber.logins.add(login[1])
        return kept

    def _list(self, items: list[object], path: tuple[str, ...]) -> list[object] | None:
        # A list may be a command's arguments, in which one word says that the next is a secret.
        words = " ".join(each for each in items if isinstance(each, str))
        if len(items) > 1 and words and self._value(words, path) is None:
            return None
        return [item for each in items if (item := self._value(each, path)) is not None] or None

    def _value(self, value: object, path: tuple[str, ...]) -> object:
        if isinstance(value, dict):
            return self.table(value, path) or None
        if isinstance(value, str) and value.strip('"') in self._references:
            return value
        if isinstance(value, list) or not self._is_allowed(path):
            return None
        if isinstance(value, str) and (value := self._scrubber.value(value)) is None:
            self.withheld.add(path[-1] if not has_secret(path[-1]) else "a key")
        return value

    def _is_allowed(self, path: tuple[str, ...]) -> bool:
        candidates = (each for each in self._allowed if len(each) == len(path))
        return any(all(map(fnmatch.fnmatchcase, path, each)) for each in candidates)


def _plain_lines(tool: Tool, text: str) -> str:
    """Return the lines that match `tool.lines`, without their comments."""
    lines = (re.sub(r'(?<![ \t])[ \t]+(?:#.*|"[^"]*)$', "", line).rstrip() for line in text.splitlines())
    # In a Vim script, an indented line depends on a condition that is dropped, so it must not match either.
    lines = (line if tool.name == "Vim" else line.lstrip() for line in lines)
    return "".join(f"{line}\n" for line in lines if re.fullmatch(tool.lines, line) and not has_secret(line))


def _gradle_script(text: str, scrubber: Scrubber) -> str:
    """Return an init script without its comments and logins, if its only strings are repositories' URLs and names."""

    def without_comment(piece: re.Match[str]) -> str:
        return piece[0] if piece[2] else ""

    def without_secret(piece: re.Match[str]) -> str:
        name, quote, content = piece.groups()
        is_plain = re.fullmatch(r"[\w -]{1,30}" if name else r"(?:https?|file)://\S+", content)
        if not is_plain or (scrubbed := scrubber.value(content)) is None:
            raise ValueError("is a program that may hold a secret")
        return f"{name or ''}{quote}{scrubbed}{quote}"

    code = _GRADLE_LOGIN.sub("", _IN_GRADLE.sub(without_comment, text))
    # Groovy also has text between slashes, and a number may be a PIN.
    if re.search(r"""[/"']|\d{4}""", _IN_GRADLE.sub("", code)):
        raise ValueError("is a program that may hold a secret")
    return _IN_GRADLE.sub(without_secret, code)
