"""Find the toolchains that PATH leads to, without the credentials that are kept beside them.

A folder is shown whole only when its layout proves it to be an installation. Otherwise only the PATH entry is.
"""

import functools
import glob
import os
import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from immure.walls import paths
from immure.walls.system import PROGRAMS

#: A file that only an installation's own folder has.
INSTALLATIONS = {
    "pyvenv.cfg": "a virtual environment",
    "conda-meta/history": "conda",
    "lib/python3*/os.py": "Python",
    "lib/pypy3*/os.py": "PyPy",
    "lib/node_modules": "Node, or npm's global packages",
    "lib/jvm.cfg": "Java",
    "lib/rustlib": "Rust",
    "lib/ruby": "Ruby",
    "pkg/tool/*/compile": "Go",
    "Cellar": "Homebrew",
    "bin/m2.conf": "Maven",
}

#: What a version manager (pyenv, rbenv, asdf, mise) needs beside its `shims` folder.
MANAGER_PARTS = ("bin", "libexec", "lib", "shims", "versions", "installs", "plugins", "pyenv.d", "rbenv.d", "version")

#: Hidden in every installation and PATH entry.
CREDENTIALS = (
    *("pip.conf", "uv.toml", ".pypirc", ".npmrc", "etc/npmrc", "lib/node_modules/npm/npmrc"),
    *(".condarc", "condarc", "condarc.d", ".mambarc", "conda-meta/state", "conf/settings.xml"),
    *("credentials", "credentials.toml", ".netrc", ".git-credentials", ".env", ".git"),
)

#: Variables that say where a toolchain is. Each is passed in when the folder that it names is shown.
LOCATORS = (
    *("VIRTUAL_ENV", "CONDA_PREFIX", "PYENV_ROOT", "RBENV_ROOT", "ASDF_DIR", "ASDF_DATA_DIR", "MISE_DATA_DIR"),
    *("RUSTUP_HOME", "NVM_DIR", "JAVA_HOME", "GOROOT", "UV_PYTHON_INSTALL_DIR"),
)
#: Variables that choose a version.
SELECTORS = ("PYENV_VERSION", "RBENV_VERSION", "RUSTUP_TOOLCHAIN", "CONDA_DEFAULT_ENV")

_INPUTS = ("PATH", "XDG_DATA_HOME", *LOCATORS)
_MOST_PER_FOLDER = 2000
# Longer than a file system's clock tick: a folder changed this recently may change again with the same time.
_SETTLED_NS = 50_000_000


class Toolchains(NamedTuple):
    shown: tuple[str, ...]
    links: dict[str, str]
    hidden: tuple[str, ...]
    #: The modification time of each folder that was examined. While they are unchanged, so is the answer.
    stamps: dict[str, int]


def find(environment: Mapping[str, str], home: str, writable: Iterable[str], projects: Iterable[str]) -> Toolchains:
    """`writable` folders are the workload's, so nothing in them is believed. `projects` may each have a .venv."""
    inputs = tuple(environment.get(name, "") for name in _INPUTS)
    environments = tuple(path for folder in projects if paths.exists(path := f"{folder}/.venv/bin"))
    writable = tuple(writable)
    # Most workspaces have no bearing on the search, and those can all share one answer.
    found = _fresh(inputs, home, (), environments)
    if any(paths.enclosing(folder, writable) for folder in (*found.stamps, *found.shown)):
        return _fresh(inputs, home, writable, environments)
    return found


def _fresh(*key: object) -> Toolchains:
    found = _remembered(*key)
    if any(_stamp(folder) != stamp for folder, stamp in found.stamps.items()):
        _remembered.cache_clear()
        found = _remembered(*key)
    return found


def _stamp(folder: str) -> int:
    try:
        return os.stat(folder).st_mtime_ns
    except OSError:
        return 0


@functools.lru_cache(maxsize=16)
def _remembered(inputs: tuple[str, ...], home: str, writable: tuple[str, ...], projects: tuple[str, ...]) -> Toolchains:
    environment = dict(zip(_INPUTS, inputs, strict=True))
    search = _Search(environment, home, writable)
    for entry in dict.fromkeys(environment["PATH"].split(":")):
        if entry.startswith("/"):
            search.path_entry(entry)
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX", "JAVA_HOME", "GOROOT"):
        if environment[name].startswith("/"):
            search.path_entry(f"{environment[name]}/bin")
    for folder in projects:
        search.interpreter(folder)
    return search.result()


class _Search:
    def __init__(self, environment: dict[str, str], home: str, writable: tuple[str, ...]) -> None:
        self._environment = environment
        self._home = os.path.realpath(home)
        self._writable = writable
        self._data = environment["XDG_DATA_HOME"] or f"{home}/.local/share"
        # Folders that hold much besides a toolchain, whatever their layout.
        self._too_wide = {*paths.lineage(self._home), f"{self._home}/.local", os.path.realpath(self._data)}
        self._too_wide |= {"/tmp", "/var", "/var/tmp", "/opt", "/etc", "/run", "/home", "/mnt", "/srv"}
        self._shown: set[str] = set()
        self._links: dict[str, str] = {}
        self._hidden: set[str] = set()
        self._stamps: dict[str, int] = {}
        self._installations: dict[str, bool] = {}

    def result(self) -> Toolchains:
        outermost = [path for path in self._shown if not paths.enclosing(os.path.dirname(path), self._shown)]
        return Toolchains(tuple(sorted(outermost)), self._links, tuple(sorted(self._hidden)), self._stamps)

    def path_entry(self, entry: str) -> None:
        traced = paths.trace_if_there(entry)
        if traced is None or not paths.enclosing(traced.real, PROGRAMS):
            self._watch(entry)
        if traced is None or self._is_planted(traced) or self._leaves_a_project(traced):
            self.interpreter(entry)
        elif traced.real == "/usr/local/bin":
            self._follow_links(traced.real)
        elif not paths.enclosing(traced.real, PROGRAMS) and os.path.isdir(traced.real) and self._show(traced):
            parent, name = os.path.split(traced.real)
            self._hide_credentials(traced.real)
            if name == "shims" or os.path.isdir(f"{parent}/shims"):
                self._version_manager(parent)
            elif not self._installation(parent):
                self._companions(traced.real)
            self._follow_links(traced.real)

    def interpreter(self, folder: str) -> None:
        """The Python behind a virtual environment that a workload may have written: shown only if it is one."""
        self._watch(folder)
        traced = paths.trace_if_there(f"{folder}/python")
        if traced and not paths.enclosing(traced.real, (*PROGRAMS, *self._writable)):
            prefix = os.path.dirname(os.path.dirname(traced.real))
            if _matches(prefix, "lib/p*3*/os.py") and self._installation(prefix):
                self._links.update(traced.links)

    def _version_manager(self, root: str) -> None:
        self._watch(root)
        self._watch(f"{root}/versions")
        for part in MANAGER_PARTS:
            self._show_path(f"{root}/{part}")
        for version in (*_children(f"{root}/versions"), *glob.glob(f"{glob.escape(root)}/installs/*/*")):
            if not os.path.islink(version):
                self._hide_credentials(version)
        self._show_path(f"{self._home}/.tool-versions")

    def _companions(self, folder: str) -> None:
        if paths.exists(f"{folder}/rustup"):
            rustup = self._environment["RUSTUP_HOME"] or f"{self._home}/.rustup"
            self._show_path(f"{rustup}/toolchains")
            self._show_path(f"{rustup}/settings.toml")
        if paths.exists(f"{folder}/uv"):
            self._show_path(self._environment["UV_PYTHON_INSTALL_DIR"] or f"{self._data}/uv/python")
        if folder == f"{self._home}/.local/bin":  # `pip install --user` and `npm install --prefix ~/.local`.
            self._watch(f"{self._home}/.local/lib")
            for library in (*_matches(self._home, ".local/lib/python3*"), f"{self._home}/.local/lib/node_modules"):
                self._show_path(library)

    def _follow_links(self, folder: str) -> None:
        """Installers such as uv and pipx put links on PATH, to programs that live elsewhere."""
        self._watch(folder)
        for path in _children(folder):
            traced = paths.trace_if_there(os.path.basename(path), folder) if os.path.islink(path) else None
            if not traced or self._is_planted(traced) or not _is_program(traced.real):
                continue
            self._links.update(traced.links)
            if not paths.enclosing(traced.real, (*PROGRAMS, *self._shown)):
                above = list(paths.lineage(traced.real))[2:7]
                if not any(self._installation(prefix) for prefix in above):
                    self._show(traced)

    def _installation(self, prefix: str) -> bool:
        """Show the folder if it is an installation."""
        if prefix not in self._installations:
            proven = prefix not in self._too_wide and any(_matches(prefix, marker) for marker in INSTALLATIONS)
            self._installations[prefix] = proven
            if proven:
                self._show_installation(prefix)
        return self._installations[prefix]

    def _show_installation(self, prefix: str) -> None:
        if paths.exists(f"{prefix}/pyvenv.cfg"):
            # People make a virtual environment at the top of a project, so its other contents are not shown.
            for part in ("bin", "lib", "lib64", "include", "share", "pyvenv.cfg"):
                self._show_path(f"{prefix}/{part}")
            self._watch(prefix)
            self.interpreter(f"{prefix}/bin")
            settings = (line.partition("=") for line in (paths.read_small(f"{prefix}/pyvenv.cfg") or "").splitlines())
            for base in [value.strip() for key, _, value in settings if key.strip() == "home"]:
                self.interpreter(base)
        else:
            self._show_path(prefix)
            self._watch(f"{prefix}/envs")
            for each in (prefix, *_children(f"{prefix}/envs")):
                self._hide_credentials(each)

    def _hide_credentials(self, folder: str) -> None:
        for name in CREDENTIALS:
            parent = os.path.dirname(path := f"{folder}/{name}")
            if parent == folder or paths.exists(parent):
                self._watch(parent)
            if paths.exists(path) and not _is_program(path) and (traced := paths.trace_if_there(path)):
                self._hidden.add(traced.real)

    def _show_path(self, path: str) -> None:
        traced = paths.trace_if_there(path)
        if traced and not self._is_planted(traced) and not self._leaves_a_project(traced):
            self._show(traced)

    def _show(self, traced: paths.Traced) -> bool:
        if traced.real in self._too_wide or paths.enclosing(traced.real, ("/proc", "/sys", "/dev")):
            return False
        self._shown.add(traced.real)
        self._links.update(traced.links)
        return True

    def _is_planted(self, traced: paths.Traced) -> bool:
        for link in traced.links:
            self._watch(os.path.dirname(link))
        return any(paths.enclosing(path, self._writable) for path in (traced.real, *traced.links))

    def _leaves_a_project(self, traced: paths.Traced) -> bool:
        """A project that this sandbox cannot write may have been an earlier one's workspace."""
        folders = {folder for link in traced.links for folder in paths.lineage(os.path.dirname(link))}
        return any(self._is_project(folder) for folder in folders if not paths.within(traced.real, folder))

    def _is_project(self, folder: str) -> bool:
        # Version managers are git clones too, in hidden folders of HOME.
        if folder in self._too_wide or folder.startswith(f"{self._home}/."):
            return False
        return paths.exists(f"{folder}/.git") or paths.exists(f"{folder}/pyvenv.cfg")

    def _watch(self, folder: str) -> None:
        if folder not in self._stamps:
            stamp = _stamp(folder)
            self._stamps[folder] = -1 if 0 <= time.time_ns() - stamp < _SETTLED_NS else stamp


def _matches(folder: str, pattern: str) -> list[str]:
    if "*" in pattern:
        return glob.glob(f"{glob.escape(folder)}/{pattern}")
    return [f"{folder}/{pattern}"] if paths.exists(f"{folder}/{pattern}") else []


def _children(folder: str) -> list[str]:
    try:
        return [f"{folder}/{name}" for name in sorted(os.listdir(folder))[:_MOST_PER_FOLDER]]
    except OSError:
        return []


def _is_program(path: str) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.X_OK)):
        return False
    try:
        with open(path, "rb") as file:
            return file.read(4).startswith((b"#!", b"\x7fELF"))
    except OSError:
        return False
