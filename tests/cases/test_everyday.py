"""Ordinary tools, doing ordinary work, with no network."""

import json
import os
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
import uv
from support import PYTHON, SLOW_PROCESS, SYSTEM_PATH, immure, need

import immure as package

#: The start of each command line, which `_behind_the_wall` fills in.
RUN = []
#: For a test that CI runs behind both walls. Behind the process wall the others are slow ones.
quick_behind_both = pytest.mark.parametrize("wall", ["container", "process"])


@pytest.fixture(params=["container", SLOW_PROCESS])
def wall(request):
    return request.param


@pytest.fixture(autouse=True)
def _behind_the_wall(wall):
    RUN[:] = "run", "--isolation", wall


def output(script, *flags, **options):
    done = immure(*RUN, *flags, "--", "bash", "-ec", script, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def python(source):
    return output(f"{PYTHON} - <<'END'\n{source}\nEND")


@pytest.fixture
def wheel(project):
    path = project / "greeting-1.0-py3-none-any.whl"
    files = {
        "greeting.py": "print('hello')\n",
        "greeting-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n",
        "greeting-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "greeting-1.0.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return path


def test_venv_and_pip_work_in_a_private_home(home, wheel):
    script = f"{PYTHON} -m venv ~/env; ~/env/bin/pip -q install --no-index {wheel}; ~/env/bin/python -m greeting"
    assert output(script) == "hello\n"
    assert os.listdir(home) == [".gitconfig"]


@quick_behind_both
def test_uv_makes_an_environment_and_installs_into_it(home, wheel, monkeypatch):
    monkeypatch.setenv("PATH", f"{SYSTEM_PATH}:{os.path.dirname(uv.find_uv_bin())}")
    script = f"uv venv -q --offline -p {PYTHON}; uv pip install -q --offline {wheel}; .venv/bin/python -m greeting"
    assert output(script) == "hello\n"
    assert os.listdir(home) == [".gitconfig"]


def test_npm_packs_installs_and_runs_a_script(project, home):
    need("npm")
    (project / "greeting").mkdir()
    (project / "greeting/package.json").write_text(json.dumps({"name": "greeting", "version": "1.0.0"}))
    (project / "greeting/index.js").write_text("console.log('hello')")
    (project / "package.json").write_text(json.dumps({"scripts": {"test": "node -r greeting -e 0"}}))
    script = "npm pack ./greeting >&2; npm install --no-audit ./greeting-1.0.0.tgz >&2; npm --silent test"
    assert output(script, "--env", "npm_config_offline=true") == "hello\n"
    assert os.listdir(home) == [".gitconfig"]


@quick_behind_both
def test_mktemp_here_documents_and_process_substitution_work_on_private_folders(project):
    long = "x" * 70_000  # Too long for a pipe, so bash makes a file.
    script = f"mktemp; mktemp -d; mktemp -p /dev/shm; mktemp -p /var/tmp; cat <(cat <<END\n{long}\nEND\n)"
    *made, text = output(script).split()
    assert text == long
    assert [os.path.dirname(path) for path in made] == ["/tmp", "/tmp", "/dev/shm", "/var/tmp"]
    assert not any(map(os.path.exists, made))


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_multiprocessing_works_with_a_manager_and_a_pool(project, method):
    (project / "work.py").write_text(
        "import multiprocessing\n"
        "if __name__ == '__main__':\n"
        f"    context = multiprocessing.get_context({method!r})\n"
        "    with context.Manager() as manager, context.Pool(2) as pool:\n"
        "        shared = manager.list()\n"
        "        pool.map(shared.append, range(4))\n"
        "        print(sorted(shared), context.Value('i', 7).value)\n"
    )
    assert output(f"{PYTHON} work.py") == "[0, 1, 2, 3] 7\n"


@pytest.mark.parametrize(
    ("family", "address"),
    [
        ("AF_INET", ("localhost", 0)),
        ("AF_INET", ("0.0.0.0", 0)),
        ("AF_UNIX", "/tmp/server.sock"),
        ("AF_UNIX", "in-the-workspace.sock"),
        ("AF_UNIX", "\0abstract"),
    ],
)
def test_a_server_answers_a_client_in_another_process(project, family, address):
    source = f"""
import os, socket
server = socket.socket(socket.{family})
server.bind({address!r})
server.listen()
if os.fork() == 0:
    server.accept()[0].sendall(b"hello")
else:
    client = socket.socket(socket.{family})
    client.connect(server.getsockname())
    print(client.recv(5).decode())
"""
    assert python(source) == "hello\n"


def test_a_kept_home_keeps_logins_history_and_caches_for_its_name_alone(project, home):
    day = "mkdir -p ~/.agent ~/.cache; cd; for each in .agent/login .history .cache/x; do echo day >> $each; done"
    read = "cat ~/.agent/login ~/.history ~/.cache/x || true"
    output(day, "--home", "coding")
    assert output(f"{day}; {read}", "--home", "coding") == "day\n" * 6
    assert output(read, "--home", "other") == ""
    assert output(read) == ""
    assert os.listdir(home) == [".gitconfig"]


def test_a_kept_home_works_with_a_project_under_home(home):
    folder = home / "code/app"
    folder.mkdir(parents=True)
    output("touch ~/login made", "--home", "coding", cwd=folder)
    assert output("ls ~/login made", "--home", "coding", cwd=folder).split() == [f"{home}/login", "made"]
    assert os.listdir(folder) == ["made"]


def test_a_link_left_in_a_kept_home_does_not_redirect_a_later_mount(project, home, tmp_path, wall):
    folder, elsewhere = home / "code/app", tmp_path / "elsewhere"
    folder.mkdir(parents=True)
    elsewhere.mkdir()
    output(f"ln -s {elsewhere} ~/code", "--home", "coding")
    done = immure(*RUN, "--home", "coding", "--", "true", cwd=folder)
    assert done.returncode == (125 if wall == "container" else 0)  # The process wall mounts nothing.
    assert os.listdir(elsewhere) == []


def test_headless_chromium_renders_a_page(project):
    need("chromium")
    (project / "page.html").write_text("<body><script>document.body.append(`made by ${6 * 7}`)</script>")
    offline = "--host-resolver-rules='MAP * ~NOTFOUND'"
    script = f"chromium --headless --no-sandbox {offline} --screenshot=page.png --dump-dom file://$PWD/page.html"
    assert "made by 42" in output(script)
    assert (project / "page.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def service(project, monkeypatch):
    """A subfolder of the repository, with an active virtual environment."""
    folder = project / "services/api"
    folder.mkdir(parents=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / ".venv"], check=True)
    monkeypatch.setenv("VIRTUAL_ENV", str(folder / ".venv"))
    monkeypatch.setenv("PATH", f"{folder}/.venv/bin:{SYSTEM_PATH}")
    monkeypatch.chdir(folder)
    return folder


def pip_install(wheel):
    """With this Python's own pip. Debian keeps that apart."""
    folders = (Path(sysconfig.get_path("stdlib"), "ensurepip/_bundled"), Path("/usr/share/python-wheels"))
    pip = next(each for folder in folders for each in folder.glob("pip-*.whl"))
    return f"python {pip}/pip -q install --no-index {wheel}"


def test_in_a_subfolder_git_finds_the_repository_and_pip_writes_to_the_venv(project, service, wheel):
    assert output(f"pwd; git rev-parse --show-toplevel; {pip_install(wheel)}") == f"{service}\n{project}\n"
    assert subprocess.check_output([service / ".venv/bin/python", "-m", "greeting"]) == b"hello\n"


def test_the_summary_says_why_pip_cannot_write_to_the_venv_that_immure_runs_from(service, wheel, wall):
    libraries = next(service.glob(".venv/lib/*/site-packages"))
    folders = [Path(package.__file__).parents[1], sysconfig.get_path("purelib")]
    (libraries / "immure.pth").write_text("".join(f"{each}\n" for each in folders))
    # pip lists each folder on its path. Behind the process wall one that is not granted exists, and cannot be listed.
    grants = [f"--read={each}" for each in folders] if wall == "process" else []

    def run(script):
        command = [service / ".venv/bin/python", "-m", "immure", *RUN, *grants, "--", "sh", "-c", script]
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120)

    done = run(pip_install(wheel))
    assert done.returncode == 1
    assert f"{service}/.venv is read-only inside because immure itself runs from it" in done.stderr
    assert run("mv .venv aside").returncode == 1
    assert not (libraries / "greeting.py").exists()
    quiet = run("touch made")
    assert (quiet.returncode, "read-only" in quiet.stderr) == (0, False)
