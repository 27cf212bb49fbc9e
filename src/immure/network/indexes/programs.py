"""Run the host's package managers so that no project has a say in their answers."""

import contextlib
import os
import signal
import stat
import subprocess
import tempfile
from collections.abc import Iterable, Mapping, Sequence

from immure import paths
from immure.credentials import index_credentials
from immure.walls.rootfs import toolchains, user
from immure.walls.rootfs.untrusted import UntrustedFolders
from immure.workspace.git.repository import top_level
from immure.workspace.user_settings import places
from immure.workspace.user_settings.tools import TOOLS

SECONDS = 15.0

_MAX_OUTPUT = 1 << 20
#: The variables that a tool is given, besides those with its own prefix. Others could make it load a project's code.
_PASSED = (
    *("HOME", "LD_LIBRARY_PATH", "XDG_CONFIG_DIRS", "PREFIX", *toolchains.XDG_FOLDERS.values()),
    *("PYENV_ROOT", "ASDF_DIR", "ASDF_DATA_DIR", "MISE_DATA_DIR", "RUSTUP_HOME", "VOLTA_HOME"),
)
_PREFIXES = {"pip": "pip_", "uv": "uv_", "npm": "npm_config_", "cargo": "cargo_"}


class NoAnswer(Exception):
    """A tool cannot be asked. The message is the rest of a sentence that begins with the tool's name."""


class Trust:
    """Tells which of the host's paths a task, a repository or another user may have written."""

    def __init__(self, folder: str) -> None:
        """`folder` is in the workspace. The current project is distrusted too, as its file may name another."""
        self.home = os.path.realpath(user.current().home)
        folders = [os.path.realpath(each) for each in (folder, "/proc/self/cwd") if os.path.isdir(each)]
        projects = [top_level(each, self.home) for each in folders if not paths.within(self.home, each)]
        self._untrusted = UntrustedFolders(self.home, projects)

    def in_settings(self, path: str) -> bool:
        """Whether a settings file is the user's own. It may be in a repository, as dotfiles often are."""
        return not any(map(self._untrusted.was_granted, _ways_to(path)))

    def in_programs(self, path: str) -> bool:
        ways = _ways_to(path)
        return not any(map(self._untrusted.holds, ways)) and not _is_open_to_all(ways[0])

    def search_path(self) -> list[str]:
        return [folder for folder in os.get_exec_path() if folder.startswith("/") and self.in_programs(folder)]


def _ways_to(path: str) -> list[str]:
    """Return a path's real path, and then the links on the way there."""
    traced = paths.trace_if_there(path)
    return [traced.real, *traced.links] if traced else [os.path.realpath(path)]


def _is_open_to_all(real: str) -> bool:
    return os.path.exists(real) and bool(os.stat(real).st_mode & stat.S_IWOTH)


class Program:
    """One of the host's package managers."""

    def __init__(self, name: str, trust: Trust, search_path: Sequence[str]) -> None:
        self.name = name
        names = (name, "pip3") if name == "pip" else (name,)
        #: The first such program that can be trusted, and the first of any kind.
        self.path = next(filter(trust.in_programs, _programs(search_path, names)), None)
        self.first_on_path = next(iter(_programs(os.get_exec_path(), names)), None)
        self.variables = {
            variable: value
            for variable, value in os.environ.items()
            if (variable in _PASSED or variable.lower().startswith(_PREFIXES[name]))
            and all(trust.in_settings(each) for each in value.split(":") if each.startswith("/"))
        }
        self.variables |= {"PATH": ":".join(search_path), "LANG": "C.UTF-8"}
        tools = tuple(tool for tool in TOOLS if tool.name == name and self.path)
        #: Its settings files in the usual places, from the system's to the user's.
        self.files = [place.on_host for place in places.existing(tools, self.variables, trust.home, None)][::-1]
        named = (each for path in self.files for each in index_credentials.references(index_credentials.text_of(path)))
        self.variables = {each: os.environ[each] for each in named if each in os.environ} | self.variables

    def run(self, *arguments: str, variables: Mapping[str, str] | None = None, may_fail: bool = False) -> str:
        """Return the program's output. It runs in `/`, where it finds no project's settings, with `variables` added.

        With `may_fail`, its error messages are returned too.
        """
        environment = {**self.variables, "RUSTUP_AUTO_INSTALL": "0", "NO_COLOR": "1", **(variables or {})}
        # A file, unlike a pipe, cannot be held open by a daemon that the program starts.
        with tempfile.TemporaryFile() as output:
            try:
                child = subprocess.Popen(
                    [str(self.path), *arguments],
                    cwd="/",
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output if may_fail else subprocess.DEVNULL,
                    start_new_session=True,
                )
            except OSError as error:
                raise NoAnswer(f"cannot be run: {error.strerror}") from None
            try:
                status = child.wait(SECONDS)
            except subprocess.TimeoutExpired:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
                child.wait()
                raise NoAnswer(f"did not answer in {SECONDS:g} s") from None
            if status and not may_fail:
                raise NoAnswer(f"failed with status {status} at `{self.name} {' '.join(arguments[:2])}`")
            return os.pread(output.fileno(), _MAX_OUTPUT, 0).decode(errors="replace")


def _programs(folders: Iterable[str], names: Sequence[str]) -> list[str]:
    candidates = (os.path.join(folder, name) for folder in folders for name in names)
    return [path for path in candidates if os.path.isfile(path) and os.access(path, os.X_OK)]
