"""Tiny projects and a mirror for them, and the comparison of a tool's work inside a sandbox with its work outside."""

import io
import json
import os
import shutil
import subprocess
import tarfile
import tempfile
import urllib.parse
import zipfile
from pathlib import Path

import pytest

from immure.workspace import trees
from support import IMMURE, SYSTEM_PATH, git, immure, need, record
from support.island import is_an_island
from support.servers import Http

#: `make toolchains` installs into folders of this one.
BUILD = Path(__file__).parents[2] / "build"


def use(program, folder, monkeypatch):
    """Put a folder of `make toolchains` on PATH. The test skips if it lacks the program."""
    if not shutil.which(program, path=BUILD / folder / "bin"):
        pytest.skip(f"needs {program}, which `make toolchains` installs")
    monkeypatch.setenv("PATH", f"{BUILD / folder}/bin:{SYSTEM_PATH}")


def write(folder, files):
    """Write texts by relative path. A dict is written as JSON."""
    for name, content in files.items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(content, indent=2) + "\n" if isinstance(content, dict) else content)


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


def tarred(files, compression="gz"):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode=f"w:{compression}") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(text), 0o755 if text.startswith("#!") else 0o644
            archive.addfile(entry, io.BytesIO(text.encode()))
    return content.getvalue()


class Mirror(Http):
    """Serves `files` by path: bytes, a text, or a dict as JSON."""

    def __init__(self):
        super().__init__(self._answer)
        self.files, self.base = {}, self.url("localhost", "")
        self.allow = ("--allow", f"localhost:{self.port}")

    def _answer(self, request):
        content = self.files.get(urllib.parse.unquote(request.target))
        if isinstance(content, dict):
            return 200, {"Content-Type": "application/json"}, json.dumps(content).encode()
        if isinstance(content, str):
            return 200, {"Content-Type": "text/html"}, content.encode()
        return content or (404, {}, b"")


def _as_a_user(*command):
    """Run a command as an ordinary account whose home is the test's. Call it on an island.

    As root, Yarn would write into /usr/local. Java takes its home from the user database, and not from HOME.
    """
    assert is_an_island(), "these tools may call out"
    with tempfile.NamedTemporaryFile("w") as accounts:
        print(f"tester:x:1000:1000::{os.environ['HOME']}:/bin/sh", file=accounts, flush=True)
        become = f'mount --bind {accounts.name} /etc/passwd && exec unshare --map-user=1000 --map-group=1000 "$@"'
        command = [need("unshare"), "--mount", "sh", "-c", become, "sh", *command]
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=280)


def outside(script):
    """Run a script that must succeed, and return its output."""
    done = _as_a_user("sh", "-ec", script)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def attempt(script, *flags):
    """Run a script in a sandbox, and return the completed process."""
    return _as_a_user(*IMMURE, "run", *flags, "--", "sh", "-ec", script)


def inside(script, *flags):
    """The same, for a script that must succeed with nothing denied."""
    done = attempt(script, *flags)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "immure: denied" not in done.stderr, done.stderr
    return done


def _listing(folder, leaving_out=()):
    """The mode of each path, but for those that have one of these names in them."""
    names = (path.relative_to(folder) for path in folder.rglob("*"))
    return {name: (folder / name).lstat().st_mode for name in names if {".git", *leaving_out}.isdisjoint(name.parts)}


def _remove_all_but(folder, kept):
    for name in sorted(_listing(folder).keys() - kept.keys()):
        if (path := folder / name).is_dir() and not path.is_symlink():
            trees.remove(str(path))
        elif os.path.lexists(path):
            path.unlink()


def compare(project, mirror, install, check, *, wall="container", varying=(), works_offline=True):
    """Hold a tool to what it does outside. The mirror is named in HOME, and `check` prints "hello" if all is well.

    Paths with a name in `varying` may differ between the two installations.
    """
    home, behind = Path(os.environ["HOME"]), ("--isolation", wall)
    git(project, "add", "-A")
    git(project, "commit", "-qm", "Add the project")
    settings, sources = _listing(home), _listing(project)

    outside(install)
    assert outside(check) == "hello\n"
    made_outside = _listing(project, varying)
    assert inside(check, *behind, *(() if works_offline else mirror.allow)).stdout == "hello\n"

    _remove_all_but(home, settings)
    _remove_all_but(project, sources)
    mirror.requests.clear()
    inside(install, *behind, *mirror.allow)
    installing = record()[0]["task"]
    assert mirror.requests
    assert inside(check, *behind, *mirror.allow).stdout == "hello\n"
    checking = record()[0]["task"]
    assert _listing(project, varying) == made_outside
    assert _listing(home) == settings

    left = shutil.copytree(project, project.with_name("left"), symlinks=True)
    undone = [immure("undo", task).stderr for task in (checking, installing)]
    assert _listing(project) == sources, undone
    assert git(project, "status", "--short") == ""
    shutil.copytree(left, project, symlinks=True, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".git"))
    assert outside(check) == "hello\n"
    outside(install)
