"""Find the peers. Those on PyPI and npm are installed into .bench/, and the system's are only looked for."""

import importlib
import importlib.metadata
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from bench.timing import Unavailable

FOLDER = Path(__file__).resolve().parent.parent / ".bench"
PYTHON_PACKAGES = FOLDER / sys.implementation.cache_tag
_NODE_MODULES = FOLDER / "node_modules"


class FromPyPI(NamedTuple):
    name: str
    module: str
    #: For a peer whose content decides the result. The others are taken at their newest.
    release: str | None = None

    def install(self) -> None:
        if not self._version():
            wanted = f"{self.name}=={self.release}" if self.release else self.name
            pip = [sys.executable, "-m", "pip", "install", "--disable-pip-version-check"]
            _install(self.name, [*pip, "--only-binary=:all:", "--target", str(PYTHON_PACKAGES), wanted])

    def load(self) -> ModuleType:
        if not self._version():
            raise Unavailable(f"pip could not install {self.name}")
        return importlib.import_module(self.module)

    def _version(self) -> str:
        found = importlib.metadata.distributions(name=self.name, path=[str(PYTHON_PACKAGES)])
        return next((each.version for each in found), "")

    def __str__(self) -> str:
        return f"{self.name} {self._version()}".strip()


class SourceFromPyPI(NamedTuple):
    name: str
    release: str

    def install(self) -> None:
        if not self._archive().exists():
            pip = [sys.executable, "-m", "pip", "download", "--disable-pip-version-check", "--no-deps"]
            _install(self.name, [*pip, "--no-binary", self.name, "--dest", str(FOLDER), f"{self.name}=={self.release}"])

    def path(self) -> Path:
        if not self._archive().exists():
            raise Unavailable(f"pip could not download {self}")
        return self._archive()

    def _archive(self) -> Path:
        return FOLDER / f"{self.name}-{self.release}.tar.gz"

    def __str__(self) -> str:
        return f"{self.name} {self.release}"


class OwnInstallation:
    """This tree as `pipx install .` leaves it. The packages that only tests need would slow its start."""

    def install(self) -> None:
        _install("immure", [sys.executable, "-m", "venv", "--without-pip", str(FOLDER / "own")])
        pip = [sys.executable, "-m", "pip", "--python", str(FOLDER / "own/bin/python"), "--disable-pip-version-check"]
        _install("immure", [*pip, "install", str(FOLDER.parent)])

    def path(self, program: str) -> str:
        return str(FOLDER / "own/bin" / program)


class FromNpm(NamedTuple):
    name: str
    program: str

    def install(self) -> None:
        if not self._version() and shutil.which("npm"):
            npm = ["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund"]
            _install(self.name, [*npm, "--prefix", str(FOLDER), self.name])

    def path(self) -> str:
        if not self._version():
            raise Unavailable(f"npm could not install {self.name}" if shutil.which("npm") else "install `npm`")
        return str(_NODE_MODULES / ".bin" / self.program)

    def _version(self) -> str:
        manifest = _NODE_MODULES / self.name / "package.json"
        return json.loads(manifest.read_text())["version"] if manifest.exists() else ""

    def __str__(self) -> str:
        return f"{self.program} {self._version()}".strip()


class FromSystem(NamedTuple):
    #: Debian's name for it.
    package: str
    program: str

    def path(self) -> str:
        if found := shutil.which(self.program):
            return found
        raise Unavailable(f"install the `{self.package}` package")

    def __str__(self) -> str:
        if not shutil.which(self.program):
            return self.package
        said = subprocess.run([self.program, "--version"], capture_output=True, text=True, check=False).stdout
        version = re.search(r"\d[\w.~+-]*", said)
        return f"{self.package} {version[0]}" if version else self.package


BUBBLEWRAP = FromSystem("bubblewrap", "bwrap")
IMMURE = OwnInstallation()
GCC = FromSystem("gcc", "gcc")
SIMPLEJSON = SourceFromPyPI("simplejson", "3.20.1")
PODMAN = FromSystem("podman", "podman")
BUSYBOX = FromSystem("busybox-static", "busybox")
RUNSC = FromSystem("runsc", "runsc")
NONO = FromPyPI("nono-py", "nono_py")
SANDLOCK = FromPyPI("sandlock", "sandlock")
AGENTDOJO = FromPyPI("agentdojo", "agentdojo.task_suite.load_suites", "0.1.35")
PANDAS = FromPyPI("pandas", "pandas")
SRT = FromNpm("@anthropic-ai/sandbox-runtime", "srt")
SRT_NEEDS = (BUBBLEWRAP, FromSystem("socat", "socat"), FromSystem("ripgrep", "rg"))


def _install(name: str, command: list[str]) -> None:
    print(f"Installing {name} into {FOLDER.name}/", file=sys.stderr)
    FOLDER.mkdir(exist_ok=True)
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        print(done.stderr.strip(), file=sys.stderr)
