"""Reduce one of the user's settings files for an agent to the listed keys that hold no secret and can work inside."""

import fnmatch
import glob
import re
import shlex
from collections.abc import Collection, Iterable

from immure.policy.sections.home import SettingsFile
from immure.workspace.secrets.names import Secrecy, secrecy_of
from immure.workspace.user_settings.agent_documents import Documents
from immure.workspace.user_settings.agent_programs import Programs, Unusable
from immure.workspace.user_settings.formats import Table
from immure.workspace.user_settings.scrubbing import has_secret

_DEEPEST = 12
#: In a hook or a server, these tables can hold a secret under any name.
_OPAQUE = re.compile(r"env|environment|\w*headers|oauth", re.IGNORECASE)
_HARMLESS = re.compile(r"true|false|\d{1,6}|debug|info|warn|warning|error|production|development|", re.IGNORECASE)
#: The ways in which agents refer to a variable, and opencode to a file.
_VARIABLE = re.compile(r"(?:Bearer )?(?:\$\{?|\{env:)?(\w+)\}?")
_FILE = re.compile(r"\{file:([^{}]+)\}")
_WILDCARD = re.compile(r"""(?<=[ =:])\*["']?(?: |\)?\Z)""")

_Keys = tuple[str, ...]


class SettingsFilter:
    def __init__(
        self, path: str, listed: SettingsFile, programs: Programs, documents: Documents, provided: Collection[str]
    ) -> None:
        """`path` is the file's on the host, and `provided` are the variables that the policy gives the sandbox."""
        self._path, self._programs, self._documents, self._provided = path, programs, documents, provided
        self._includes = [_pattern(key, programs.project) for key in listed.includes]
        self._allowed = [*self._includes, *(_pattern(key, programs.project) for key in listed.keys)]
        #: Each listed setting that was left out, with a clause that says why.
        self.left_out: list[tuple[str, str]] = []

    def table(self, table: Table, keys: _Keys = ()) -> Table:
        kept = {}
        for key, value in table.items() if len(keys) < _DEEPEST else ():
            if not isinstance(key, str) or _has_secret(key.replace(":", " ")) or self._is_about_another_project(key):
                continue
            if (value := self._value(value, (*keys, key))) is not None:
                kept[key] = value
        return kept

    def _value(self, value: object, keys: _Keys) -> object:
        """Return what comes in of a value, or None."""
        if not _covers(self._allowed, keys):
            leads_on = any(all(map(fnmatch.fnmatchcase, keys, each)) for each in self._allowed)
            return self.table(value, keys) or None if leads_on and isinstance(value, dict) else None
        try:
            if isinstance(value, dict):
                return self._program(value) if _runs_something(value) else self.table(value, keys)
            if isinstance(value, list):
                # An emptied list stays, since a table such as a group of hooks may be invalid without it.
                items = (self._value(each, keys) for each in value if not isinstance(each, list))
                return [each for each in items if each is not None and not self._is_about_another_project(each)]
            if isinstance(value, str):
                return self._text(value, keys)
        except Unusable as reason:
            self.left_out.append((".".join(keys), str(reason)))
            return None
        return value if isinstance(value, int | float) else None

    def _is_about_another_project(self, item: object) -> bool:
        named = item.get("path") if isinstance(item, dict) else item
        return isinstance(named, str) and self._programs.names_another_project(named)

    def _text(self, text: str, keys: _Keys) -> str:
        reference = _FILE.fullmatch(text)
        if _covers(self._includes, keys):
            name = reference[1] if reference else text
            if place := self._documents.take_named(name, self._path):
                return text.replace(name, f"~/{place}")
            if name.startswith(("/", "~/")) and self._programs.is_absent(self._programs.path_on_host(name)):
                raise Unusable("its file did not")
        if _FILE.search(text):
            raise Unusable("it reads a file that did not")
        self._require_no_secret(text, is_suspect=_is_secrets_name(keys[-1]) and text not in ("ask", "allow", "deny"))
        return text

    def _require_no_secret(self, text: str, *, is_suspect: bool) -> None:
        variable = _VARIABLE.fullmatch(text)
        if _HARMLESS.fullmatch(text) or (variable and variable[1] in self._provided):
            return
        if is_suspect or _has_secret(text):
            raise Unusable("it may hold a secret")

    def _program(self, entry: Table) -> Table:
        """Return a hook, a status line or a server. It comes in whole or not at all, since a part would fail."""
        self._require_no_secrets(entry, is_suspect=False, depth=0)
        command, arguments = entry.get("command"), entry.get("args")
        if not command:
            self._programs.require_server(str(entry.get("url") or entry.get("httpUrl")))
            return entry
        if isinstance(command, list) or isinstance(arguments, list):
            parts = (each if isinstance(each, list) else [each] for each in (command, arguments or []))
            command = shlex.join(str(word) for part in parts for word in part)
            self._require_no_secret(command, is_suspect=False)  # One word may say that the next is a secret.
        if self._programs.names_another_project(str(entry.get("cwd", ""))):
            raise Unusable("its folder is not shown")
        self._programs.require_command(str(command))
        return entry | {key: self._relocated(entry[key]) for key in ("command", "args") if key in entry}

    def _relocated(self, value: object) -> object:
        if isinstance(value, list):
            return [self._relocated(each) for each in value]
        return self._programs.relocated(value) if isinstance(value, str) else value

    def _require_no_secrets(self, value: object, *, is_suspect: bool, depth: int) -> None:
        if depth > _DEEPEST:
            raise Unusable("it is nested too deep")
        if isinstance(value, dict):
            for key, each in value.items():
                is_opaque = bool(_OPAQUE.fullmatch(str(key))) or _is_secrets_name(str(key))
                self._require_no_secrets(each, is_suspect=is_suspect or is_opaque, depth=depth + 1)
        elif isinstance(value, list):
            for each in value:
                self._require_no_secrets(each, is_suspect=is_suspect, depth=depth + 1)
        elif value is not None:
            self._require_no_secret(str(value), is_suspect=is_suspect)


def _pattern(key: str, project: str | None) -> list[str]:
    return [glob.escape(project) if project and part == "${PROJECT}" else part for part in key.split("/")]


def _has_secret(text: str) -> bool:
    """A wildcard is no secret. Leaving out a rule such as `Bash(* --password *)` would allow what it denies."""
    return any(map(has_secret, _WILDCARD.split(text)))


def _covers(patterns: Iterable[list[str]], keys: _Keys) -> bool:
    return any(len(each) <= len(keys) and all(map(fnmatch.fnmatchcase, keys, each)) for each in patterns)


def _is_secrets_name(key: str) -> bool:
    return secrecy_of(key) is not Secrecy.ORDINARY


def _runs_something(table: Table) -> bool:
    return isinstance(table.get("command"), str | list) or isinstance(table.get("url") or table.get("httpUrl"), str)
