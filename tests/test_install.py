"""Installed away from the checkout, immure works."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import git, need

CHECKOUT = Path(__file__).parents[1]
#: Taken before the environment is cleared for each test: pip needs the user's index, proxy and certificates.
FOR_PIP = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "MAKE", "GIT_"))}


def succeed(*command, **options):
    done = subprocess.run(command, input="", capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(*arguments, python=sys.executable):
    succeed(sys.executable, "-m", "pip", "--python", python, "--disable-pip-version-check", *arguments, env=FOR_PIP)


@pytest.fixture
def repository(tmp_path):
    """The working tree as a repository of its own, so that what is not committed yet is tested too."""
    folder = tmp_path / "repository"
    shutil.copytree(CHECKOUT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", "Makefile", ".gitignore"):
        shutil.copy(CHECKOUT / name, folder)
    git(folder, "init", "-q")
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "Release")
    return folder


def install(requirement, venv):
    succeed(sys.executable, "-m", "venv", "--without-pip", venv)
    pip("install", requirement, python=venv / "bin/python")


def check_demo(output):
    assert "done: fixed add.py" in output
    assert output.count("blocked:") == output.count("harm:") >= 3


def check_installation(venv):
    location = succeed(venv / "bin/python", "-c", "import immure; print(immure.__file__)", cwd="/")
    assert Path(location.strip()).is_relative_to(venv)
    check_demo(succeed(venv / "bin/immure", "demo", cwd="/"))


def test_a_built_wheel_runs_the_demo(repository, tmp_path):
    pip("wheel", "--no-deps", "--wheel-dir", tmp_path / "dist", repository)
    [wheel] = (tmp_path / "dist").iterdir()
    shutil.rmtree(repository)
    with zipfile.ZipFile(wheel) as archive:
        sources = (each for each in (CHECKOUT / "src").rglob("*.*") if each.is_file() and each.suffix != ".pyc")
        assert {str(each.relative_to(CHECKOUT / "src")) for each in sources} <= set(archive.namelist())
    install(wheel, tmp_path / "venv")
    check_installation(tmp_path / "venv")


@pytest.mark.slow
def test_an_install_from_a_git_url_runs_the_demo(repository, tmp_path):
    install(f"git+{repository.as_uri()}", tmp_path / "venv")
    shutil.rmtree(repository)
    check_installation(tmp_path / "venv")


@pytest.mark.slow
def test_make_demo_does_its_own_set_up_on_a_fresh_clone(repository, tmp_path):
    git(tmp_path, "clone", "-q", repository, "clone")
    make = (need("make"), "-C", tmp_path / "clone", "demo", f"PYTHON={sys.executable}", "VENV=.venv")
    check_demo(succeed(*make, env=FOR_PIP | {"IMMURE_HOME": os.environ["IMMURE_HOME"]}))
    assert git(tmp_path / "clone", "status", "--porcelain") == ""
