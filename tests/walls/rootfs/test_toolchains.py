"""Toolchains under HOME run with no flags, and the credentials beside them stay hidden."""

import hashlib
import os
import subprocess

import pytest
from support import PYTHON, SYSTEM_PATH, eventually, immure

from immure import Sandbox
from immure.walls.rootfs import toolchains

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
    assert run("--", "sh", "-c", script, "sh", *secrets).stdout in ("", "{}\n")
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


def readable(files, *options):
    """Those of the files whose secret a command can read."""
    done = immure("run", *options, "--", "grep", "-sl", SECRET.strip(), *files)
    assert done.returncode in (0, 1, 2), done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize(("wall", "programs"), [("container", 0), ("container", 100), ("process", 0)])
def test_a_folder_on_path_shows_its_programs_and_the_code_that_they_load(project, home, monkeypatch, wall, programs):
    folder = home / "bin"
    put(folder / "common.sh", '. "${0%/*}/deeper.sh"')
    put(folder / "deeper.sh", "echo sourced")
    put(folder / "helper.py", "print('imported')")
    put(folder / "parts/one.sh", "echo part")
    put(folder / "report", "#!/usr/bin/python3\nimport helper").chmod(0o755)
    put(folder / "bare", "echo bare").chmod(0o755)
    program(folder / "tool", '. "${0%/*}/common.sh"; . "${0%/*}/parts/one.sh" # .env secrets.sh notes.txt taxes/2020')
    link(folder / "app", program(folder / "app-1.2/run", f"cat {put(folder / 'app-1.2/data', 'linked')}"))
    for number in range(programs):
        program(folder / f"other-{number}", "")
    names = ("notes.txt", ".env", "secrets.sh", "unused.py", "id_ed25519", "taxes/2020", "parts/.env", "all.txt")
    private = [str(put(folder / name, SECRET)) for name in names]
    (folder / "all.txt").chmod(0o777)
    monkeypatch.setenv("PATH", f"{folder}:{SYSTEM_PATH}")
    done = immure("run", "--isolation", wall, "--", "sh", "-c", "tool; report; bare; app")
    assert done.stdout == "sourced\npart\nimported\nbare\nlinked", done.stderr
    assert readable(private, "--isolation", wall) == []
    assert readable(private, "--isolation", wall, *(f"--read={path}" for path in private)) == private


def test_a_file_that_becomes_a_program_is_shown_to_the_next_sandbox(home):
    script = put(home / "bin/new.sh", "echo works")
    environment = {"PATH": str(script.parent)}
    eventually(lambda: -1 not in toolchains.find(environment, str(home), (), ()).stamps.values())
    assert toolchains.find(environment, str(home), (), ()).shown == ()
    script.chmod(0o755)
    assert toolchains.find(environment, str(home), (), ()).shown == (str(script.parent),)


def test_an_installation_keeps_back_what_its_user_added(project, home, monkeypatch):
    variables, command, _ = conda(home)
    root, work = home / "miniconda3", variables["CONDA_PREFIX"]
    packaged = put(work / "etc/conda/activate.d/openjdk_activate.sh", "echo packaged\n")
    record = f'{{"sha256": "{hashlib.sha256(packaged.read_bytes()).hexdigest()}"}}'
    put(work / "conda-meta/openjdk-21.0-h1_0.json", record)
    link(work / "bin/extra", program(work / "unusual/extra", f"cat {put(work / 'unusual/data', 'extra')}"))
    names = (
        *("etc/conda/activate.d/env_vars.sh", "etc/conda/activate.d/openjdk_mine.sh", "etc/conda/env_vars.d/a.json"),
        *("conda-meta/history", "conda-meta/state", "etc/my.cnf", "var/db/rows", "bin/notes.txt", "bin/.env"),
        *("notes.txt", "notebooks/a/one", "notebooks/b/two", "pkgs/urls.txt"),
    )
    private = [str(put(prefix / name, SECRET)) for prefix in (root, work) for name in names]
    monkeypatch.setenv("PATH", f"{variables['PATH']}:{SYSTEM_PATH}")
    monkeypatch.setenv("CONDA_PREFIX", str(work))
    script = f"{command}; for hook in {packaged.parent}/*; do . $hook; done; cat {work}/conda-meta/state; extra"
    done = immure("run", "--", "sh", "-ec", script)
    assert done.stdout == "works\npackaged\n{}\nextra", done.stderr
    assert readable(private) == []
    assert readable(private, f"--read={work}/notebooks/a") == [f"{work}/notebooks/a/one"]
    assert readable(private, f"--read={root}") == private


def test_a_virtual_environment_can_be_activated_without_what_was_added_to_its_scripts(project, home, monkeypatch):
    venv = active_venv(home)[0]["VIRTUAL_ENV"]
    scripts = [str(venv / "bin" / name) for name in ("activate", "activate.fish", "activate.csh", "postactivate")]
    for script in scripts:
        with open(script, "a") as file:
            file.write(f"export KEY={SECRET}")
    monkeypatch.setenv("PATH", f"{SYSTEM_PATH}:{venv}/bin")
    done = immure("run", "--", "sh", "-ec", f". {scripts[0]}; python -m installed; deactivate; echo $PATH$KEY")
    assert done.stdout == f"works\n{os.environ['PATH']}\n", done.stderr
    assert readable(scripts) == []
    assert readable(scripts, f"--read={venv}") == scripts


def packages(folder):
    """Install a command that needs a sibling package, beside a build's cache. Returns the command's own file."""
    sibling = put(folder / "node_modules/tool-linux/data", "works\n")
    put(folder / "node_modules/.cache/built", SECRET)
    put(folder / ".env", SECRET)
    return program(folder / "node_modules/tool/bin/tool.js", f"cat {sibling}")


# Each layout makes the command `tool`, and returns its folder on PATH and its other variables.
def node_bin(home):
    link(home / "agents/node_modules/.bin/tool", packages(home / "agents"))
    return home / "agents/node_modules/.bin", {}


def bun_global(home):
    link(home / ".bun/bin/tool", packages(home / ".bun/install/global"))
    return home / ".bun/bin", {}


def wrapper(home):
    packages(home / ".tool")
    program(home / "bin/tool", 'exec "$HOME/.tool/node_modules/tool/bin/tool.js" "$@"')
    return home / "bin", {}


def shebang(home):
    venv = home / "envs/work"
    subprocess.run([PYTHON, "-m", "venv", "--without-pip", venv], check=True)
    put(next(venv.glob("lib/*/site-packages")) / "installed.py", "print('works')")
    put(venv / ".env", SECRET)
    put(home / "bin/tool", f"#!{venv}/bin/python\nimport installed\n").chmod(0o755)
    return home / "bin", {}


def mise(home):
    data = home / "data/mise"
    program(data / "installs/node/20/bin/node", "echo works")
    put(home / ".config/mise/config.toml", f'[tools]\nnode = "20"\n[env]\nA = "{SECRET.strip()}"\n')
    version = """$(sed -n 's/^node = "\\(.*\\)"/\\1/p' ~/.config/mise/config.toml)"""
    program(data / "shims/tool", f"exec ${{MISE_DATA_DIR:-$XDG_DATA_HOME/mise}}/installs/node/{version}/bin/node")
    return data / "shims", {"XDG_DATA_HOME": home / "data"}


def volta(home):
    program(home / ".volta/tools/image/node/20/bin/node", "echo works")
    put(home / ".volta/tools/image/node/20/etc/npmrc", SECRET)
    put(home / ".volta/tools/user/platform.json", "20")
    program(home / ".volta/bin/volta", "cd ~/.volta/tools; exec image/node/$(cat user/platform.json)/bin/node")
    link(home / ".volta/bin/tool", "volta")
    return home / ".volta/bin", {}


def sdkman(home):
    put(home / ".sdkman/bin/sdkman-init.sh")
    library = put(home / ".sdkman/candidates/kotlin/2.0/lib/compiler.jar", "works\n")
    program(home / ".sdkman/candidates/kotlin/2.0/bin/tool", f"cat {library}")
    link(home / ".sdkman/candidates/kotlin/current", "2.0")
    return home / ".sdkman/candidates/kotlin/current/bin", {}


@pytest.mark.parametrize("wall", ["container", "process"])
@pytest.mark.parametrize("layout", [node_bin, bun_global, wrapper, shebang, mise, volta, sdkman])
def test_a_program_on_path_gets_what_it_needs_from_elsewhere(home, monkeypatch, layout, wall):
    folder, variables = layout(home)
    for name, value in {**variables, "PATH": f"{folder}:{SYSTEM_PATH}"}.items():
        monkeypatch.setenv(name, str(value))
    secrets = [str(path) for path in home.rglob("*") if path.is_file() and SECRET.strip().encode() in path.read_bytes()]
    with Sandbox({"isolation": wall}) as box:
        assert box.run("tool 2>&1").text == "works\n"
        assert SECRET.strip() not in box.run(["cat", "/dev/null", *secrets]).text


@pytest.mark.parametrize("planted", ["ln -s {tool} tool", "printf '#!/bin/sh\\nexec {tool}' > tool; chmod +x tool"])
def test_a_command_that_an_earlier_task_left_on_path_gains_nothing(home, monkeypatch, planted):
    tool = packages(home / "private")
    (home / "bin").mkdir()
    with Sandbox({"workspace": {"path": str(home / "bin")}}) as box:
        assert box.run(planted.format(tool=tool)).exit_code == 0
    monkeypatch.setenv("PATH", f"{home}/bin:{SYSTEM_PATH}")
    assert subprocess.run(["tool"], capture_output=True, text=True, check=True).stdout == "works\n"
    with Sandbox() as box:
        assert box.run(f"tool; ls {home}/private").text == ""
