"""Read the system's and the user's git configuration, following includes as git does."""

import contextlib
import fnmatch
import os
from collections.abc import Iterator

from immure import paths
from immure.workspace.git import config as gitconfig
from immure.workspace.git.config import Setting
from immure.workspace.git.repository import Repository

_DEEPEST_INCLUDE = 10
_MAX_FILES = 200

#: The settings that make git sign without being asked.
SIGNING_SWITCHES = ("commit.gpgsign", "tag.gpgsign", "tag.forcesignannotated")

#: A setting and its chain of includes, as real paths: the outermost file first, and the setting's own file last.
Sourced = tuple[Setting, tuple[str, ...]]


class UserConfig:
    """The system's and the user's git configuration, as it applies to one repository."""

    def __init__(self, home: str, git_folder: str | None, remotes: list[str]) -> None:
        self._home, self._git_folder, self._remotes = home, git_folder, remotes
        #: git's folder in the user's XDG configuration.
        self.folder = f"{os.environ.get('XDG_CONFIG_HOME') or f'{home}/.config'}/git"
        self._opened = 0
        #: The files that git would refuse.
        self.broken: list[str] = []
        #: The links on the way to each file, by its real path.
        self.links: dict[str, list[str]] = {}
        has_system = os.environ.get("GIT_CONFIG_NOSYSTEM", "").lower() in ("", "0", "false", "no", "off")
        files = [os.environ.get("GIT_CONFIG_SYSTEM") or "/etc/gitconfig"] if has_system else []
        chosen = os.environ.get("GIT_CONFIG_GLOBAL")
        files += [chosen] if chosen else [f"{self.folder}/config", f"{home}/.gitconfig"]
        self.with_origins = [
            *(each for path in files for each in self._read(os.path.abspath(path), ())),
            *_from_variables(),
        ]
        self.settings = [setting for setting, _ in self.with_origins]
        #: The real paths of the files that have settings.
        self.read = list(dict.fromkeys(path for _, origin in self.with_origins for path in origin))

    def of_file(self, path: str) -> list[Sourced]:
        """Return the settings of another file, such as a repository's, with those that it includes."""
        broken = list(self.broken)
        found = list(self._read(path, ()))
        self.broken = broken
        return found

    def of_repository(self, found: Repository) -> list[Sourced]:
        """Return a repository's own settings, and those of its work tree."""
        return [*self.of_file(f"{found.common}/config"), *self.of_file(f"{found.git_folder}/config.worktree")]

    def requires_signing(self, found: Repository | None) -> bool:
        """Return whether the user's settings, or else a repository's, make git sign commits or tags."""
        local = [setting for setting, _ in self.of_repository(found)] if found else []
        values = (gitconfig.last(settings, name) for settings in (self.settings, local) for name in SIGNING_SWITCHES)
        return any((value or "").lower() not in ("", "false", "no", "off", "0") for value in values)

    def guarded(self) -> set[str]:
        """Return the real paths of the user's files that are guarded wherever they lie, so no task can change them."""
        return {os.path.realpath(f"{self._home}/{name}") for name in (".gitconfig", ".config/git/config")}

    def expand(self, path: str) -> str:
        return self._home + path[1:] if path.startswith("~/") else path

    def _read(self, path: str, above: tuple[str, ...]) -> Iterator[Sourced]:
        traced = paths.trace_if_there(path) if paths.exists(path) else None
        if traced is None or len(above) > _DEEPEST_INCLUDE or self._opened >= _MAX_FILES:
            return
        self.links.setdefault(traced.real, []).extend(traced.links)
        self._opened += 1
        origin = (*above, traced.real)
        try:
            settings = gitconfig.parse(paths.read_small(path) or "")
        except ValueError:
            self.broken.append(path)
            return
        for setting in settings:
            yield setting, origin
            if setting.key == "path" and self._includes(setting, path):
                yield from self._read(os.path.join(os.path.dirname(path), self.expand(setting.value)), origin)

    def _includes(self, setting: Setting, path: str) -> bool:
        if setting.section != "includeif":
            return setting.section == "include"
        kind, _, pattern = (setting.name or "").partition(":")
        if kind == "hasconfig":
            return any(_matches(pattern.removeprefix("remote.*.url:"), url) for url in self._remotes)
        if kind not in ("gitdir", "gitdir/i", "onbranch") or self._git_folder is None:
            return False
        pattern += "**" if pattern.endswith("/") else ""
        if kind == "onbranch":
            head = paths.read_small(f"{self._git_folder}/HEAD", 4096) or ""
            return _matches(f"ref: refs/heads/{pattern}", head.strip())
        pattern = os.path.dirname(path) + pattern[1:] if pattern.startswith("./") else pattern
        pattern = os.path.realpath(self._home) + pattern[1:] if pattern.startswith("~/") else pattern
        pattern = ("" if pattern.startswith("/") else "**/") + pattern
        if kind == "gitdir/i":
            return _matches(pattern.lower(), self._git_folder.lower())
        return _matches(pattern, self._git_folder)


def _from_variables() -> Iterator[Sourced]:
    count = os.environ.get("GIT_CONFIG_COUNT", "")
    for number in range(min(int(count), len(os.environ)) if count.isdecimal() else 0):
        section, _, rest = os.environ.get(f"GIT_CONFIG_KEY_{number}", "").partition(".")
        name, dot, key = rest.rpartition(".")
        setting = Setting(
            section.lower(), name if dot else None, key.lower(), os.environ.get(f"GIT_CONFIG_VALUE_{number}", "")
        )
        with contextlib.suppress(ValueError):
            gitconfig.require_writable(setting[:3], [setting.value])
            yield setting, ()


def _matches(pattern: str, path: str) -> bool:
    """Match a path against git's wildcards, of which only `**` crosses a slash."""
    names = path.split("/")
    reached = {0}
    for part in pattern.split("/"):
        if part == "**":
            reached = set(range(min(reached, default=len(names) + 1), len(names) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(names) and fnmatch.fnmatchcase(names[at], part)}
    return len(names) in reached
