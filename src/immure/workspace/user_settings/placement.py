"""Make package managers install to places that outlast the sandbox, and that the same tools use on the host."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from immure import paths
from immure.inside.files.credentials import DEPENDENCY_FOLDERS
from immure.walls.rootfs import private_files, toolchains
from immure.workspace.user_settings.reader import Reader

#: A repository's projects are looked for this far beneath its top, and in this many folders.
_DEEPEST, _MAX_FOLDERS = 2, 200
#: Where in HOME `./gradlew` unpacks each release, and the project's file that says which release to use.
_GRADLE_RELEASES, _GRADLE_CHOICE = ".gradle/wrapper/dists", "gradle/wrapper/gradle-wrapper.properties"


class Placement:
    """What to add to a sandbox's settings."""

    def __init__(self, reader: Reader, settings_files: Mapping[str, str]) -> None:
        """`settings_files` has the text of each settings file that the sandbox has so far, by path."""
        self._reader, self._home, self._settings_files = reader, reader.home, settings_files
        self.variables: dict[str, str] = {}
        #: The text of each settings file to add or replace, by path.
        self.files: dict[str, str] = {}
        #: The `bin` folders of environments to show.
        self.environments: list[str] = []
        if not reader.access.workspace:
            return
        folders = [folder for folder in os.environ.get("PATH", "").split(":") if folder.startswith("/")]
        for program, place in (("poetry", self._poetry), ("yarn", self._yarn), ("pnpm", self._pnpm)):
            if any(paths.exists(f"{folder}/{program}") for folder in folders):
                place()
        if paths.exists(f"{self._home}/{_GRADLE_RELEASES}"):
            self._gradle_wrapper()

    def _projects(self, marker: str) -> Iterator[str]:
        """Yield the folders of the workspace that have this file. A folder may be yielded twice."""
        access = self._reader.access
        top = access.workspace or ""
        above = (folder for folder in paths.lineage(access.folder) if paths.within(folder, top))
        yield from (folder for folder in above if paths.exists(f"{folder}/{marker}"))
        level = [top]
        for _ in range(_DEEPEST):
            level = [entry.path for folder in level for entry in private_files.entries(folder) if _is_source(entry)]
            del level[_MAX_FOLDERS:]
            yield from (folder for folder in level if paths.exists(f"{folder}/{marker}"))

    def _poetry(self) -> None:
        """Show the environments that Poetry has for the project. If there are none, have it make `.venv`."""
        if not (projects := set(self._projects("pyproject.toml"))):
            return
        store = self._poetry_store()
        endings = tuple(f"-{_poetry_hash(project)}" for project in projects)
        found = [entry for entry in private_files.entries(store) if entry.name.rpartition("-py")[0].endswith(endings)]
        self.environments = [f"{entry.path}/bin" for entry in found]
        if found:
            self.variables["POETRY_VIRTUALENVS_PATH"] = store
            # This file has the choice of `poetry env use` for every project.
            chosen = (self._reader.text(f"{store}/envs.toml") or "").replace("\n[", "\n\0[").split("\0")
            if own := "".join(table for table in chosen if table.partition("]")[0].rstrip('"').endswith(endings)):
                self.files[f"{store}/envs.toml"] = own
        elif all(map(self._reader.access.writes, projects)) and not self._reader.access.kept_home:
            # The host's Poetry also prefers an existing `.venv`, so make one only if there is no other environment.
            self.variables["POETRY_VIRTUALENVS_IN_PROJECT"] = "true"

    def _poetry_store(self) -> str:
        """Return the folder of Poetry's environments on the host."""
        folder = os.environ.get("POETRY_CONFIG_DIR") or self._expand("~/.config/pypoetry")
        config = _parsed_toml(self._reader.text(f"{folder}/config.toml"))
        cache = os.environ.get("POETRY_CACHE_DIR") or config.get("cache-dir") or self._expand("~/.cache/pypoetry")
        section = config.get("virtualenvs")
        chosen = os.environ.get("POETRY_VIRTUALENVS_PATH") or (isinstance(section, dict) and section.get("path"))
        return os.path.realpath(
            self._expand(str(chosen or "{cache-dir}/virtualenvs").replace("{cache-dir}", str(cache)))
        )

    def _yarn(self) -> None:
        """Keep Plug'n'Play's archives in the project, since Node loads the packages from them."""
        if project := next(self._projects("package.json"), None):
            own = paths.read_small(f"{project}/.yarnrc.yml") or ""
            lines = (self._settings_files.get(f"{self._home}/.yarnrc.yml", "") + "\n" + own).splitlines()
            linkers = [line for line in lines if line.startswith("nodeLinker:")]
            if not (linkers and ("node-modules" in linkers[-1] or "pnpm" in linkers[-1])):
                self.variables["YARN_ENABLE_GLOBAL_CACHE"] = "false"

    def _pnpm(self) -> None:
        """Use the host's store path. pnpm would pick another, and refuses a `node_modules` from a different store."""
        if next(self._projects("package.json"), None):
            store = f"{os.environ.get('PNPM_HOME') or self._expand('~/.local/share/pnpm')}/store"
            if not paths.within(store, self._home):
                store = f"{self._home}/.local/share/pnpm/store"
            settings = f"{self._home}/.config/pnpm/rc"
            self.files[settings] = f"{self._settings_files.get(settings, '')}\nstore-dir={store}\n".lstrip()
            self.variables["pnpm_config_store_dir"] = store  # From version 11, that file is not read for this.

    def _gradle_wrapper(self) -> None:
        """Show the release that `./gradlew` asks for, if the host has it. It is a toolchain, though not on PATH."""
        for project in set(self._projects(_GRADLE_CHOICE)):
            choice = paths.read_small(f"{project}/{_GRADLE_CHOICE}") or ""
            if url := re.search(r"^distributionUrl=(.*/(gradle-[\w.-]+)\.zip)\s*$", choice, re.MULTILINE):
                folder = f"{self._home}/{_GRADLE_RELEASES}/{url[2]}/{_gradle_hash(url[1])}"
                if paths.exists(unpacked_mark := f"{folder}/{url[2]}.zip.ok"):
                    self.files[unpacked_mark] = "\n"  # Not empty, since empty files are not put in a kept home.
                    self.environments += [
                        f"{entry.path}/bin" for entry in private_files.entries(folder) if entry.is_dir()
                    ]

    def _expand(self, path: str) -> str:
        return toolchains.expand(path, os.environ, self._home)


def _is_source(entry: os.DirEntry[str]) -> bool:
    return (
        not entry.name.startswith(".") and entry.name not in DEPENDENCY_FOLDERS and entry.is_dir(follow_symlinks=False)
    )


def _poetry_hash(project: str) -> str:
    """Return the part of an environment's name by which Poetry tells one project's folder from another's."""
    import base64
    import hashlib

    return base64.urlsafe_b64encode(hashlib.sha256(os.fsencode(project)).digest()).decode()[:8]


def _gradle_hash(escaped_url: str) -> str:
    """Return the name of a release's folder: the MD5 digest of its URL, in base 36."""
    import hashlib

    number = int.from_bytes(hashlib.md5(os.fsencode(escaped_url.replace("\\", "")), usedforsecurity=False).digest())
    digits = ""
    while number:
        number, digit = divmod(number, 36)
        digits = "0123456789abcdefghijklmnopqrstuvwxyz"[digit] + digits
    return digits


def _parsed_toml(text: str | None) -> dict[str, Any]:
    if not text:
        return {}
    import tomllib

    try:
        return tomllib.loads(text)
    except ValueError:  # Poetry itself will say what is wrong.
        return {}
