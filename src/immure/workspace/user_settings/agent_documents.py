"""Read the user's instructions, skills and other documents for an agent, without the secrets in them."""

import os
import re
from collections.abc import Mapping

from immure import paths
from immure.inside.files import credentials
from immure.policy.sections.home import Home
from immure.text import encoding_of, listed
from immure.walls.rootfs import private_files, toolchains
from immure.workspace.user_settings.document_secrets import without_secrets
from immure.workspace.user_settings.reader import Omission, Reader, read_flag

MAX_ENTRIES, MAX_BYTES = 5000, 64 << 20

_DEEPEST_FOLDER, _DEEPEST_IMPORT = 12, 5
#: Where a file from outside the user's HOME goes, within the sandbox's.
_FROM_ELSEWHERE = ".immure-imports"
_SCRIPTS = (".sh", ".bash", ".zsh", ".py", ".js", ".mjs", ".cjs", ".ts", ".rb", ".pl")
#: Codex and Gemini CLI append to these files each command that the user approves, in any project. The pattern matches
#: that part. The user's own rules, which may forbid a command, can be in the same file.
_APPROVED_COMMANDS = {
    "/rules/default.rules": r'(?m)^\w+_rule\(.*decision="allow".*\)\r?$\n?',
    "/policies/auto-saved.toml": r"(?s).+",
}
#: `@path` imports a file, except in Markdown's code.
_IMPORT = re.compile(r"(?s)```.*?```|`[^`\n]*`|(?<!\S)@((?:\\ |[^\s`])*[^\s`.,;:!?)])")


def host_path(home: Home, path: str, users_home: str) -> str:
    """Return where the host has a path of `[home]`."""
    moves = {each: place.partition("/") for each, place in home.moved_by.items()}
    moved = {each: os.environ[name] + slash + rest for each, (name, slash, rest) in moves.items() if os.getenv(name)}
    if top := paths.enclosing(path, moved):
        return os.path.abspath(os.path.expanduser(moved[top] + path.removeprefix(top)))
    return toolchains.expand(path, os.environ, users_home)


class Documents:
    """The documents that come in. A *place* is a path within the sandbox's HOME."""

    def __init__(self, reader: Reader, folders: Mapping[str, str]) -> None:
        """`folders` has the place of each of the agent's folders, by its path on the host."""
        self._reader, self._folders = reader, {reader.home: "", **folders}
        #: The text of each document, by its place.
        self.texts: dict[str, str] = {}
        self.executables: set[str] = set()
        #: The place of each file and folder that came in, by its real path on the host.
        self.places: dict[str, str] = {}
        self._entries = self._bytes = 0
        self._omitted: dict[tuple[str, bool], list[str]] = {}

    def copy(self, path: str, place: str) -> None:
        """Take a file or a folder."""
        if not (traced := paths.trace_if_there(path)):
            return
        count = len(self.texts)
        self._take_entry(path, place, traced.real, "")
        if len(self.texts) > count:
            self._reader.sources.append(path)
        if self._is_full():
            limit = f"{MAX_ENTRIES:,} files or {MAX_BYTES >> 20} MiB"
            self._omit(path, f"did not all come in, since an agent gets at most {limit}; `--read` shows a folder whole")

    def _is_full(self) -> bool:
        return self._entries > MAX_ENTRIES or self._bytes > MAX_BYTES

    def _take_entry(self, path: str, place: str, top: str, relative: str) -> None:
        """Take what lies at `relative` within a copied folder, whose real path is `top`."""
        self._entries += 1
        if self._is_full() or not (traced := paths.trace_if_there(path)) or self._reader.is_hidden(traced.real):
            return
        if os.path.islink(path) and relative and not self._is_users_link(traced.real, path, top, relative):
            self._omit(path, "is a link that leads out of its folder, so it did not come in; put a copy there")
        elif not os.path.isdir(traced.real):
            self._take_file(path, place, traced)
        elif self._reader.may_be_another_file(traced):
            self._omit(path, "is a link that a task or a repository may have made, so it did not come in")
        elif relative.count("/") < _DEEPEST_FOLDER:
            self.places.setdefault(traced.real, place)
            for entry in private_files.entries(path):
                if entry.is_dir() and _is_left_out(entry.name, is_at_top=not relative):
                    self._omit(entry.path, "did not come in", matters=False)
                else:
                    self._take_entry(entry.path, f"{place}/{entry.name}", top, f"{relative}/{entry.name}")

    def _is_users_link(self, real: str, path: str, top: str, relative: str) -> bool:
        """Return whether a link is the user's own arrangement. A downloaded skill can have links to anything.

        The user links whole skills into place, or has a tool such as Stow link each file under its own name.
        """
        if paths.within(os.path.realpath(os.path.dirname(path)), real):  # A loop, or all of HOME.
            return False
        if relative.count("/") == 1:
            is_skill = os.path.isfile(f"{real}/SKILL.md")
            return is_skill or not paths.exists(f"{top}/.git") or paths.within(real, top)
        own = os.path.realpath(f"{top}/{relative.split('/')[1]}")
        return bool(paths.enclosing(real, (top, own))) or real.endswith(relative)

    def _take_file(self, path: str, place: str, traced: paths.Traced) -> bool:
        if credentials.is_for_keys(path) or credentials.is_for_keys(traced.real):
            self._omit(path, "may hold credentials, so it did not come in; `--secret` lends one")
            return False
        if not os.path.isfile(traced.real) or (content := self._reader.content(path, traced)) is None:
            return False
        if (encoding := encoding_of(content)) != "utf-8" and place.endswith(".md"):
            content = content.decode(encoding, "replace").encode()
        self._bytes += len(content)
        text = os.fsdecode(content)
        for ending, approved in _APPROVED_COMMANDS.items():
            if path.endswith(ending) and re.search(approved, text):
                self._omit(path, "came in without the commands that you approved, which may be other projects'")
                text = re.sub(approved, "", text)
        self.texts[place] = without_secrets(text)
        if self.texts[place] != text:
            self._omit(path, "came in with stand-ins for what looks like a secret; `--secret` lends one")
        if os.access(traced.real, os.X_OK):
            self.executables.add(place)
        self.places.setdefault(traced.real, place)
        return True

    def take_instructions(self, path: str, place: str, depth: int = 0) -> bool:
        """Take a file, and those that it imports. Returns whether it came in."""
        traced = None if depth and self._is_full() else paths.trace_if_there(path)
        if not (traced and self._take_file(path, place, traced)):
            return False
        self._entries += 1
        self._reader.sources.append(path)

        def relocated(found: re.Match[str]) -> str:
            name = (found[1] or "").replace("\\ ", " ").partition("#")[0]
            target = self.take_named(name, path, depth + 1) if name else None
            if target is None or target == os.path.normpath(os.path.join(os.path.dirname(place), name)):
                return found[0]
            return "@" + os.path.join(".", os.path.relpath(target, os.path.dirname(place))).replace(" ", "\\ ")

        if depth < _DEEPEST_IMPORT:
            self.texts[place] = _IMPORT.sub(relocated, self.texts[place])
        return True

    def take_named(self, name: str, holder: str, depth: int = 0) -> str | None:
        """Take a file that the file `holder` names. Returns its place, or None if it did not come in."""
        name = self._reader.home + name[1:] if name.startswith("~/") else name
        real_holder = os.path.realpath(holder)
        beside = [os.path.normpath(os.path.join(os.path.dirname(each), name)) for each in (holder, real_holder)]
        path = next(filter(os.path.isfile, beside), None)
        if path is None or (os.path.isabs(name) and self._reader.is_shown(path)):
            return None
        # Whoever else could write the holder must not choose which of the user's files come in.
        writers = self._reader.untrusted.granted_folder(real_holder)
        if writers and not paths.within(os.path.realpath(path), writers):
            message = f"is named by {holder}, which a task could write, so it did not come in"
            self._omit(path, f"{message}; {read_flag(path)} shows it")
            return None
        folder = paths.enclosing(path, self._folders)
        place = (self._folders[folder] + path.removeprefix(folder)).lstrip("/") if folder else _FROM_ELSEWHERE + path
        return place if place in self.texts or self.take_instructions(path, place, depth) else None

    def take_script(self, path: str, holder: str) -> None:
        """Take a program that a setting runs, if it lies in one of the agent's folders."""
        is_agents = self._folders.get(paths.enclosing(path, self._folders) or "")
        if is_agents and (path.endswith(_SCRIPTS) or os.access(path, os.X_OK)):
            self.take_named(path, holder, _DEEPEST_IMPORT)

    def _omit(self, path: str, message: str, *, matters: bool = True) -> None:
        self._omitted.setdefault((message, matters), []).append(path)

    def omissions(self) -> list[Omission]:
        """Return one omission for each cause, since a collection of skills can have many files with the same."""
        return [Omission(_first_of(each), message, matters) for (message, matters), each in self._omitted.items()]


def _first_of(omitted: list[str]) -> str:
    first, *others = dict.fromkeys(omitted)
    return f"{first} (like {listed(others, 2)})" if others else first


def _is_left_out(folder: str, *, is_at_top: bool) -> bool:
    """Return whether a folder holds downloads or keys. At the top, a hidden one is the agent's own, like `.system`."""
    is_known = folder in credentials.DEPENDENCY_FOLDERS or folder in credentials.KEY_FOLDERS
    return is_known or (is_at_top and folder.startswith("."))
