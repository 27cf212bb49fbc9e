"""uv, Poetry and conda do inside what they do outside."""

import hashlib
import json
import os

import pytest
import uv
from support import PYTHON, SLOW_PROCESS, SYSTEM_PATH
from support.island import on_an_island
from support.projects import Mirror, attempt, compare, inside, outside, tarred, use, write, zipped

PROJECT = "[project]\nname = 'app'\nversion = '1'\nrequires-python = '>=3.11'\ndependencies = ['greeting']\n"
walls = pytest.mark.parametrize("wall", ["container", SLOW_PROCESS])


@pytest.fixture
def mirror():
    about = "greeting-1.0.dist-info"
    files = {
        "greeting.py": "def main(): print('hello')\n",
        f"{about}/METADATA": "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n",
        f"{about}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{about}/entry_points.txt": "[console_scripts]\ngreet = greeting:main\n",
    }
    name = "greeting-1.0-py3-none-any.whl"
    wheel = zipped(files | {f"{about}/RECORD": "".join(f"{each},,\n" for each in (*files, f"{about}/RECORD"))})
    link = f'<!DOCTYPE html><a href="/{name}#sha256={hashlib.sha256(wheel).hexdigest()}">{name}</a>'
    with Mirror() as mirror:
        mirror.files = {"/simple/greeting/": link, f"/{name}": wheel}
        yield mirror


@walls
@on_an_island
def test_uv(home, project, mirror, monkeypatch, wall):
    monkeypatch.setenv("PATH", f"{SYSTEM_PATH}:{os.path.dirname(uv.find_uv_bin())}")
    write(home, {".config/uv/uv.toml": f"[[index]]\nurl = '{mirror.base}/simple'\ndefault = true\n"})
    write(project, {"pyproject.toml": PROJECT})
    compare(project, mirror, f"uv sync --python {PYTHON}", "uv run greet", wall=wall)


@pytest.fixture
def poetry(project, mirror, monkeypatch):
    use("poetry", "toolchains/conda", monkeypatch)
    source = (
        f"[tool.poetry]\npackage-mode = false\n[[tool.poetry.source]]\nname = 'own'\nurl = '{mirror.base}/simple'\n"
    )
    write(project, {"pyproject.toml": PROJECT + source})


@pytest.mark.slow
@walls
@on_an_island
def test_poetry(project, mirror, poetry, wall):
    compare(project, mirror, "poetry install", "poetry run greet", wall=wall, varying=[".venv"])


@pytest.mark.slow
@on_an_island
def test_poetry_gets_this_projects_environment_and_no_others(home, project, tmp_path, poetry):
    write(tmp_path / "other", {"pyproject.toml": (project / "pyproject.toml").read_text()})
    outside(f"poetry env use {PYTHON}; poetry install; cd ../other; poetry env use {PYTHON}")
    own, other = (outside(f"cd {folder}; poetry env info --path").strip() for folder in (".", "../other"))
    assert inside("poetry env info --path").stdout.strip() == own
    seen = inside("cd ~/.cache/pypoetry/virtualenvs; ls; cat envs.toml").stdout
    assert os.path.basename(other).rpartition("-py")[0] not in seen
    assert not (project / ".venv").exists()


@pytest.fixture
def conda(home, mirror, monkeypatch):
    use("conda", "toolchains/conda", monkeypatch)
    about = {"name": "greeting", "version": "1", "build": "0", "build_number": 0, "depends": [], "subdir": "noarch"}
    files = {"info/index.json": json.dumps(about), "info/files": "bin/greet\n", "bin/greet": "#!/bin/sh\necho hello\n"}
    package = mirror.files["/noarch/greeting-1-0.tar.bz2"] = tarred(files, "bz2")
    about |= {"sha256": hashlib.sha256(package).hexdigest(), "size": len(package)}
    mirror.files["/noarch/repodata.json"] = {"packages": {"greeting-1-0.tar.bz2": about}}
    write(home, {".condarc": f"channels: [{mirror.base}]\n"})
    # Outside, conda would otherwise write into its own installation, which other tests use.
    monkeypatch.setenv("CONDA_PKGS_DIRS", f"{home}/.conda/pkgs")


@pytest.mark.slow
@walls
@on_an_island
def test_conda(project, mirror, conda, wall):
    write(project, {".gitignore": "env\n"})
    install = (
        "conda create --quiet --yes --override-channels --channel $(conda config --show channels | grep -o 'http.*')"
    )
    compare(project, mirror, f"{install} --prefix ./env greeting", "conda run --prefix ./env greet | grep .", wall=wall)


@pytest.mark.slow
@on_an_island
def test_a_named_conda_environment_is_said_to_vanish_and_the_fix_keeps_it(project, mirror, conda):
    install = f"conda create --quiet --yes --override-channels --channel {mirror.base} --name app greeting"
    assert "~/.conda/envs/app went with the private HOME" in inside(install, *mirror.allow).stderr
    assert attempt("conda run --name app greet").returncode != 0
    assert "went with" not in inside(install, *mirror.allow, "--home", "app").stderr
    assert inside("conda run --name app greet", "--home", "app").stdout.strip() == "hello"
