"""A repository's configuration inside is a private copy. At the end, only its harmless changes reach the host."""

import os
import re
from collections.abc import Callable
from typing import NamedTuple

from immure.inside import linux
from immure.walls import paths
from immure.workspace import gitconfig
from immure.workspace.gitconfig import Setting

_NAME = r"\w[\w./+@#=,-]{0,199}"
_REF = r"refs/[\w./+@#=,*-]{1,240}"
_HOST, _PATH = r"(?:\w[\w.-]*@)?\w[\w.-]*", r"[\w./~+%@-]*"
#: No helper transport, no password, and no host or path that a program could take for an option.
_URL = rf"(?:https?|ssh|git)://{_HOST}(?::\d+)?/{_PATH}|{_HOST}:(?![:-]|//){_PATH}"

#: The keys that may reach the host, and the values that they may have.
HARMLESS = {
    ("branch", "remote"): r"\w[\w.-]{0,99}|\.",
    ("branch", "merge"): _REF,
    ("branch", "rebase"): "true|false",
    ("remote", "url"): _URL,
    ("remote", "fetch"): r"\+?refs/heads/[\w./*-]+:refs/remotes/[\w./*-]+",
}
MOST_CHANGES = 200

_Key = tuple[str, str | None, str]


class Changes(NamedTuple):
    #: The new values of each harmless key; none for one that was removed.
    harmless: dict[_Key, list[str]]
    refused: list[str]


def without_credentials(text: str) -> str:
    """The same configuration, less the passwords in its URLs and its extra HTTP headers."""
    settings = gitconfig.parse(text)
    cleaned = [
        setting._replace(name=setting.name and _scrubbed(setting.name), value=_scrubbed(setting.value))
        for setting in settings
        if setting.key != "extraheader" and setting.section != "credential"
    ]
    return text if cleaned == settings else gitconfig.render(cleaned)


def _scrubbed(text: str) -> str:
    """Over HTTP a bare user name is often a token. Elsewhere it is needed, and goes only with a password."""
    return re.sub(r"(?i)(https?://)[^/\s]+@|(://)[^/:\s]*:[^/\s]*@", r"\1\2", text)


def compare(before: str, after: str, is_safe_folder: Callable[[str], bool]) -> Changes:
    """Raises ValueError if `after` is not git configuration."""
    old, new = _by_key(before), _by_key(after)
    known_remotes = {name for section, name, _ in old if section == "remote"}
    changed = [key for key in dict.fromkeys((*old, *new)) if old.get(key) != new.get(key)]
    if len(changed) > MOST_CHANGES:
        raise ValueError(f"more than {MOST_CHANGES} keys changed")

    def allowed(key: _Key, remotes: set[str | None]) -> bool:
        section, name, leaf = key
        if (section, leaf) not in HARMLESS or not re.fullmatch(_NAME, name or ""):
            return False
        values = new.get(key, [])
        if section == "remote" and (name in known_remotes or name not in remotes):
            return False
        if leaf == "remote" and not {*values} <= {*remotes, "."}:
            return False
        if leaf == "fetch" and not all(f":refs/remotes/{name}/" in value for value in values):
            return False
        return all(_fits(section, leaf, value, is_safe_folder) for value in values)

    named = {key[1] for key in changed if key[::2] == ("remote", "url") and allowed(key, {key[1]})}
    harmless = {key: new.get(key, []) for key in changed if allowed(key, known_remotes | named)}
    refused = [key for key in changed if key not in harmless]
    # Half of an upstream would point the branch at the wrong place.
    halves = [key for key in harmless if key[0] == "branch" and ("branch", key[1], "remote") in refused]
    kept = {key: values for key, values in harmless.items() if key not in halves}
    return Changes(kept, [Setting(*key, "").dotted for key in (*refused, *halves)])


def _fits(section: str, leaf: str, value: str, is_safe_folder: Callable[[str], bool]) -> bool:
    if leaf == "url" and re.fullmatch(f"(?:file://)?/{_PATH}", value):
        return is_safe_folder(value.removeprefix("file://"))
    return re.fullmatch(HARMLESS[section, leaf], value) is not None


def _by_key(text: str) -> dict[_Key, list[str]]:
    values: dict[_Key, list[str]] = {}
    for setting in gitconfig.parse(text):
        values.setdefault(setting[:3], []).append(setting.value)
    return values


def merged(text: str, changes: dict[_Key, list[str]]) -> str:
    """The host's text with the changes made, and all else as it was."""
    for setting in reversed(gitconfig.parse(text)):
        if setting[:3] in changes:
            start, end = setting.span
            before, after = text[:start].rstrip(" \t"), text[end:]
            text = before + (after.removeprefix("\n") if before.endswith("\n") else after)
    added = gitconfig.render(Setting(*key, value) for key, values in changes.items() for value in values)
    return text + ("" if text.endswith("\n") or not text else "\n") + added


def carry(path: str, changes: dict[_Key, list[str]], is_original: Callable[[os.stat_result], bool]) -> None:
    """Write under git's own lock, and in place: a rename would lift the guard of every other sandbox on this file."""
    folder = linux.openat2(linux.AT_FDCWD, os.path.dirname(path), os.O_PATH, linux.RESOLVE_NO_SYMLINKS)
    name = os.path.basename(path)
    try:
        os.close(os.open(f"{name}.lock", os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder))
        try:
            with open(os.open(name, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "r+b") as file:
                text = paths.read_open(file.fileno())
                if text is None or not is_original(os.fstat(file.fileno())):
                    raise ValueError("it was replaced during the run")
                content = os.fsencode(merged(text, changes))
                os.posix_fallocate(file.fileno(), 0, max(len(content), 1))  # So a full disk cannot leave half a file.
                file.write(content)
                file.truncate()
        finally:
            os.unlink(f"{name}.lock", dir_fd=folder)
    finally:
        os.close(folder)
