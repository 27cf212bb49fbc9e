"""The user's git identity and preferences, without their credentials, helpers or signing keys."""

import fnmatch
import os
import re
from collections.abc import Iterator

from immure.walls import paths
from immure.workspace import gitconfig
from immure.workspace.gitconfig import Setting

#: The settings that are repeated inside: who commits, and what git would do to the same files outside.
CARRIED = re.compile(
    r"(user|author|committer)\.(name|email)|init\.defaultbranch"
    r"|core\.(autocrlf|eol|safecrlf|quotepath|whitespace|commentchar)"
    r"|pull\.(rebase|ff)|push\.(default|autosetupremote)|merge\.(ff|conflictstyle)|rebase\.auto(stash|squash)"
    r"|filter\.lfs\.(clean|smudge|process|required)|alias\.[\w-]+"
)

_DEEPEST_INCLUDE = 10
# Inside, another user's files have no owner that git knows. Its check protects nothing there.
_ANY_OWNER = Setting("safe", None, "directory", "*")


class UserConfig:
    """The system's and the user's git configuration, as it applies to one repository."""

    def __init__(self, home: str, git_folder: str | None, remotes: list[str]) -> None:
        self._home, self._git_folder, self._remotes = home, git_folder, remotes
        self._base = os.environ.get("XDG_CONFIG_HOME") or f"{home}/.config"
        chosen = os.environ.get("GIT_CONFIG_GLOBAL")
        files = ["/etc/gitconfig", *([chosen] if chosen else [f"{self._base}/git/config", f"{home}/.gitconfig"])]
        self.settings = [setting for path in files for setting in self._read(path, 0)]

    def files(self, folder: str, *, is_personal: bool = True) -> dict[str, str]:
        """The sandbox's system-wide git files, to be put in `folder`. If `is_personal`, with the user's settings."""
        if not is_personal:
            return {f"{folder}/gitconfig": gitconfig.render([_ANY_OWNER])}
        settings = [each for each in self.settings if CARRIED.fullmatch(each.dotted) and not each.value.startswith("!")]
        for name in ("author.name", "author.email", "committer.name", "committer.email"):
            if value := os.environ.get(f"GIT_{name.replace('.', '_').upper()}"):
                settings.append(Setting(name.partition(".")[0], None, name.partition(".")[2], value))
        settings.append(_ANY_OWNER)
        files = {}
        for key, usual in (("excludesfile", "ignore"), ("attributesfile", "attributes")):
            path = gitconfig.last(self.settings, f"core.{key}") or f"{self._base}/git/{usual}"
            if text := paths.read_small(self.expand(path)):
                files[f"{folder}/git{usual}"] = text
                settings.append(Setting("core", None, key, f"{folder}/git{usual}"))
        return {f"{folder}/gitconfig": gitconfig.render(settings), **files}

    def expand(self, path: str) -> str:
        return self._home + path[1:] if path.startswith("~/") else path

    def _read(self, path: str, depth: int) -> Iterator[Setting]:
        if not paths.exists(path):
            return
        for setting in gitconfig.parse_leniently(paths.read_small(path)):
            yield setting
            if setting.key == "path" and depth < _DEEPEST_INCLUDE and self._includes(setting, path):
                yield from self._read(os.path.join(os.path.dirname(path), self.expand(setting.value)), depth + 1)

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
        fold = str.lower if kind == "gitdir/i" else str
        return _matches(fold(pattern), fold(self._git_folder))


def _matches(pattern: str, path: str) -> bool:
    """git's wildcards: only `**` crosses a slash."""
    names = path.split("/")
    reached = {0}
    for part in pattern.split("/"):
        if part == "**":
            reached = set(range(min(reached, default=len(names) + 1), len(names) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(names) and fnmatch.fnmatchcase(names[at], part)}
    return len(names) in reached
