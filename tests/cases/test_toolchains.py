"""Toolchains under HOME run with no flags, and the credentials beside them stay hidden."""

import os
import subprocess

import pytest
from support import PYTHON, SYSTEM_PATH, immure

SECRET = "dummy-token\n"


def put(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def program(path, script):
    put(path, f"#!/bin/sh\n{script}\n").chmod(0o755)
    return path


def link(path, to):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(to)


def python_at(prefix):
    """Like a real one, it needs the library beside it."""
    library = put(prefix / "lib/python3.12/os.py", "works\n")
    return program(prefix / "bin/python", f"cat {library}")


# Each layout returns its variables, its command and its credential files.
def pyenv(home):
    root = home / ".pyenv"
    python_at(root / "versions/3.12.1")
    put(root / "version", "3.12.1\n")
    program(root / "libexec/pyenv", 'exec "$PYENV_ROOT/versions/$(cat "$PYENV_ROOT/version")/bin/$2"')
    program(root / "shims/python", f"exec {root}/libexec/pyenv exec python")
    secrets = [".pyenv/versions/3.12.1/pip.conf", ".pyenv/.git/config", ".pypirc"]
    return {"PATH": root / "shims", "PYENV_ROOT": root}, "python", secrets


def uv(home):
    data = home / ".local/share/uv"
    python = python_at(data / "python/cpython-3.12.1")
    program(home / ".local/bin/uv", f"exec {python}")
    secrets = [".local/share/uv/credentials/credentials.toml", ".config/uv/uv.toml", ".local/share/keyrings/login"]
    return {"PATH": home / ".local/bin"}, "uv", secrets


def uv_tool(home):
    tool = home / ".local/share/uv/tools/linter"
    python = python_at(home / ".local/share/uv/python/cpython-3.12.1")
    put(tool / "pyvenv.cfg", f"home = {python.parent}\n")
    link(tool / "bin/python", python)
    link(home / ".local/bin/linter", program(tool / "bin/linter", f"exec {tool}/bin/python"))
    return {"PATH": home / ".local/bin"}, "linter", [".local/share/uv/tools/linter/uv-receipt.toml"]


def nvm(home):
    prefix = home / ".nvm/versions/node/v22.1.0"
    library = put(prefix / "lib/node_modules/npm/lib/cli.js", "works\n")
    program(prefix / "lib/node_modules/npm/bin/npm-cli.js", f"cat {library}")
    link(prefix / "bin/npm", "../lib/node_modules/npm/bin/npm-cli.js")
    return {"PATH": prefix / "bin", "NVM_DIR": home / ".nvm"}, "npm", [prefix / "etc/npmrc", ".npmrc"]


def rustup(home):
    put(home / ".rustup/settings.toml", "stable")
    program(home / ".rustup/toolchains/stable/bin/cargo", "echo works")
    program(home / ".cargo/bin/rustup", "exec ~/.rustup/toolchains/$(cat ~/.rustup/settings.toml)/bin/${0##*/}")
    link(home / ".cargo/bin/cargo", "rustup")
    return {"PATH": home / ".cargo/bin"}, "cargo", [".cargo/credentials.toml", ".cargo/config.toml"]


def conda(home):
    root = home / "miniconda3"
    for prefix in (root, root / "envs/work"):
        python_at(prefix)
        put(prefix / "conda-meta/history")
    program(root / "condabin/conda", f'{root}/bin/python > /dev/null && exec "$CONDA_PREFIX/bin/python"')
    variables = {"PATH": f"{root}/envs/work/bin:{root}/condabin", "CONDA_PREFIX": root / "envs/work"}
    return variables, "conda", [root / ".condarc", root / "envs/work/conda-meta/state", ".conda/token"]


def active_venv(home):
    venv = home / "envs/work"
    subprocess.run([PYTHON, "-m", "venv", "--without-pip", venv], check=True)
    put(next(venv.glob("lib/*/site-packages")) / "installed.py", "print('works')")
    return {"PATH": venv / "bin", "VIRTUAL_ENV": venv}, "python -m installed", [venv / "pip.conf", venv / ".env"]


@pytest.mark.parametrize("layout", [pyenv, uv, uv_tool, nvm, rustup, conda, active_venv])
def test_a_toolchain_runs_read_only_and_without_its_credentials(project, home, layout):
    variables, command, secrets = layout(home)
    secrets = [put(home / name, SECRET) for name in secrets]
    environment = {**os.environ, **variables, "PATH": f"{variables['PATH']}:{SYSTEM_PATH}"}

    def run(*arguments):
        return immure("run", *arguments, env=environment)

    done = run("--", *command.split())
    assert done.stdout == "works\n", done.stderr
    script = f'cat "$@"; touch "$(dirname "$(command -v {command.split()[0]})")/new" && echo wrote'
    assert run("--", "sh", "-c", script, "sh", *secrets).stdout == ""
    grants = [f"--read={path}" for path in secrets]
    assert run(*grants, "--", "cat", *secrets).stdout == SECRET * len(secrets)


def test_a_folder_on_path_does_not_bring_its_parent(project, home, monkeypatch):
    program(home / "work/bin/tool", "echo works")
    notes = put(home / "work/notes", SECRET)
    monkeypatch.setenv("PATH", f"{home}/work/bin:{home}:{SYSTEM_PATH}")
    assert immure("run", "--", "sh", "-c", f"tool; cat {notes}").stdout == "works\n"


def test_a_link_planted_on_path_in_the_workspace_gains_nothing(project, home, monkeypatch):
    tool = program(home / "private/tool", "echo works")
    link(project / "bin/tool", tool)
    link(project / "more", tool.parent)
    monkeypatch.setenv("PATH", f"{project}/bin:{project}/more:{SYSTEM_PATH}")
    assert immure("run", "--", "tool").returncode == 127
    link(home / "bin/tool", tool)
    monkeypatch.setenv("PATH", f"{home}/bin:{SYSTEM_PATH}")
    assert immure("run", "--", "tool").stdout == "works\n"


def test_a_projects_venv_finds_its_interpreter_without_being_active(project, home):
    link(project / ".venv/bin/python", python_at(home / ".local/share/uv/python/cpython-3.12.1"))
    assert immure("run", "--", ".venv/bin/python").stdout == "works\n"


def test_a_toolchain_runs_in_a_kept_home_and_again_the_next_time(project, home, monkeypatch):
    variables, command, _ = rustup(home)
    monkeypatch.setenv("PATH", f"{variables['PATH']}:{SYSTEM_PATH}")
    for _ in range(2):
        done = immure("run", "--home", "daily", "--", "sh", "-ec", f"mkdir -p ~/.cargo/registry; {command}")
        assert done.stdout == "works\n", done.stderr


def test_a_kept_home_follows_an_upgrade_of_a_linked_toolchain(project, home, monkeypatch):
    monkeypatch.setenv("PATH", f"{home}/tool/current/bin:{SYSTEM_PATH}")
    for version in ("1", "2"):
        program(home / f"tool/{version}/bin/tool", f"echo {version}")
        (home / "tool/current").unlink(missing_ok=True)
        link(home / "tool/current", version)
        assert immure("run", "--home", "daily", "--", "tool").stdout == f"{version}\n"


@pytest.mark.parametrize("name", ["share", "bin", "versions"])
@pytest.mark.parametrize("mode", ["readonly", "empty"])
def test_a_link_that_an_earlier_run_left_in_a_venv_gains_nothing(project, home, monkeypatch, name, mode):
    key = put(home / ".ssh/key", SECRET)
    put(project / ".venv/pyvenv.cfg")
    if name != "bin":
        program(project / ".venv/bin/tool", "echo works")
    if name == "versions":
        (project / ".venv/shims").mkdir()
    link(project / ".venv" / name, key.parent)
    monkeypatch.setenv("PATH", f"{project}/.venv/bin:{SYSTEM_PATH}")
    done = immure("run", "--workspace", mode, "--", "sh", "-c", f"tool; cat {key}")
    assert done.stdout == ("" if name == "bin" else "works\n")


def test_a_version_manager_may_keep_its_versions_elsewhere(project, home, tmp_path, monkeypatch):
    (tmp_path / "versions").mkdir()
    link(home / ".pyenv/versions", tmp_path / "versions")
    put(home / ".pyenv/.git/HEAD")
    variables, command, _ = pyenv(home)
    monkeypatch.setenv("PATH", f"{variables['PATH']}:{SYSTEM_PATH}")
    monkeypatch.setenv("PYENV_ROOT", str(variables["PYENV_ROOT"]))
    assert immure("run", "--", command).stdout == "works\n"


def test_a_go_project_is_not_taken_for_a_go_installation(project, home, monkeypatch):
    program(home / "work/bin/tool", "echo works")
    source = put(home / "work/pkg/tool/main.go", SECRET)
    monkeypatch.setenv("PATH", f"{home}/work/bin:{SYSTEM_PATH}")
    assert immure("run", "--", "sh", "-c", f"tool; cat {source}").stdout == "works\n"
    put(home / "work/pkg/tool/linux_amd64/compile")
    assert immure("run", "--", "cat", source).stdout == SECRET
