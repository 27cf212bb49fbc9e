"""Each fix that immure prints works when it is pasted into a shell or a policy, and grants no more than it must."""

import contextlib
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from support import IMMURE, PYTHON, SYSTEM_PATH, immure, need
from support.servers import Authority, Http
from support.terminal import Terminal

from immure import Denied, Task
from immure.gate import Denial
from immure.network.decisions import Destination, NetworkGate
from immure.network.terms import for_destination
from immure.runtime.hints import with_port

#: The command line, on a host whose /etc/hosts has db.test, and whose DNS gives loopback for that and intranet.test.
WITH_NAMES = """
import runpy, socket, sys
from immure.network import local_names
local_names.HOSTS_FILE, real = sys.argv.pop(1), socket.getaddrinfo
def look_up(host, *more, **options):
    if host not in (b"db.test", b"intranet.test"):
        raise socket.gaierror(socket.EAI_NONAME, "unknown")
    return real("127.0.0.1", *more, **options)
socket.getaddrinfo = look_up
runpy.run_module("immure", run_name="__main__")
"""
ENTRY = '[[network]]\nhost = "api.test"\naddress = "127.0.0.1"\nports = [{port}]\n'
CURL = "curl -fsS -o /dev/null"
CONNECT = f"{PYTHON} -ISc 'import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1])'"


class Case(NamedTuple):
    command: str
    #: The part of the message that is followed.
    hint: str
    flags: str = ""
    #: Whether the hint's flag takes the place of `flags`, as it then says.
    replaces: bool = False
    #: A policy, whose last table is the one that a hint about a policy names.
    policy: str = ""


CASES = {
    "a name, on the port that the command gives": Case(f"{CURL} http://db.test:{{port}}", "--allow db.test:{port}"),
    "another port of a granted name": Case(
        f"{CURL} http://db.test:{{port}}", "--allow db.test:{port}", "--allow db.test"
    ),
    "a port of the host's": Case(f"{CURL} http://127.0.0.1:{{port}}", "--allow localhost:{port}"),
    "a name beneath localhost": Case(f"{CURL} http://app.localhost:{{port}}", "--allow localhost:{port}"),
    "a socket of the host's": Case(f"{CONNECT} {{socket}}", "--write {socket}"),
    "a socket granted to read": Case(f"{CONNECT} {{socket}}", "--write {socket}", "--read {socket}", replaces=True),
    "a private address": Case(
        f"{CURL} http://intranet.test:{{port}}",
        'set `address = "127.0.0.1"`',
        policy='[[network]]\nhost = "intranet.test"\nports = [{port}]\n',
    ),
    "a request": Case(
        f"{CURL} -X PUT 'http://api.test:{{port}}/a%20b/*'",
        'add "PUT /a%20b/%2A" to `allow`',
        policy=ENTRY + "allow = []",
    ),
    "a port under rules": Case(
        f"{CURL} http://api.test:{{port}}",
        "add {port} to `ports`",
        policy=ENTRY.replace("{port}", "1") + 'allow = ["GET /"]',
    ),
    "a budget": Case(
        f"{CURL} http://api.test:{{port}}", "raise `budget.requests`", policy=ENTRY + "budget.requests = 0"
    ),
    "a pinned certificate": Case(
        f"{CURL} --cacert {{authority}} https://db.test:{{tls}}",
        'set `tls = "pass"`',
        "--read {authority}",
        policy='[[network]]\nhost = "db.test"\nports = [{tls}]\ntls = "open"\n',
    ),
    "a login of the program's own": Case(
        f"{CURL} -H 'Authorization: Bearer own' http://api.test:{{port}}",
        "set `allow_foreign_credentials = true`",
        policy='secrets.TOKEN.from = "env:TOKEN"\n' + ENTRY + 'secret = "TOKEN"\n',
    ),
    "private data": Case(
        f"{CURL} http://api.test:{{port}}",
        'set `accepts = ["private"]`',
        policy='files.read = [{{ path = "{top}/hosts", labels = ["private"] }}]\napprovals.wait = "0.1s"\n' + ENTRY,
    ),
    "a new file": Case("touch {data}/new", "--write {data}"),
    "a file that is there": Case("sh -c 'echo more >> \"$0\"' {data}/log", "--write {log}"),
    "a virtual environment": Case("touch {top}/venv/lib/a {top}/venv/bin/a", "--write {top}/venv"),
    "a read-only grant": Case("rm {data}/log", "--write {data}", "--read {data}", replaces=True),
    "a read-only workspace": Case("touch new", "--workspace live", "--workspace readonly", replaces=True),
    "a file beside a key": Case("touch {top}/keys/out", "run `touch {top}/keys/out`, and add --write {top}/keys/out"),
    "a descriptor": Case(f"{PYTHON} -ISc 'import os; os.read(3, 1)' 3<{{top}}/hosts", "--fd 3"),
    "memory": Case(
        f"{PYTHON} -ISc 'import time; a = b\"x\" * (70 << 20); time.sleep(0.3)'", "--memory 128M", "--memory 64M", True
    ),
}


@pytest.fixture
def scene(project, tmp_path, monkeypatch):
    """The fixtures that the cases name, each as a shell would take it."""
    need("curl")
    monkeypatch.setenv("TOKEN", "dummy-token-0123456789")
    with contextlib.ExitStack() as stack:
        # As an installation on PATH, it is in sight with no grant. The rest of /tmp is private, and so is writable.
        (top := tmp_path / "tool").mkdir()
        for name in ("bin", "lib/node_modules", "venv/bin", "venv/lib"):
            (top / name).mkdir(parents=True)
        (top / "venv/pyvenv.cfg").touch()
        monkeypatch.setenv("PATH", f"{SYSTEM_PATH}:{top}/bin")
        (data := top / "Bob's $data").mkdir()
        (data / "log").touch()
        (top / "keys").mkdir()
        (top / "keys/id_ed25519").write_text("dummy\n")
        (top / "hosts").write_text("127.0.0.1 db.test\n")
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(str(tmp_path / "my db"))
        listener.listen()
        authority = Authority(top)
        plain, tls = stack.enter_context(Http()), stack.enter_context(Http(tls=authority.context("db.test")))
        named = {
            "top": top,
            "data": data,
            "log": data / "log",
            "socket": tmp_path / "my db",
            "authority": authority.path,
        }
        yield {name: shlex.quote(str(path)) for name, path in named.items()} | {"port": plain.port, "tls": tls.port}


def followed(hint, flags, policy):
    """Return the flags and the policy, with a hint followed to the letter."""
    if making := re.fullmatch(r"run `(.*)`, and add (.*)", hint):
        subprocess.run(making[1], shell=True, check=True)
        hint = making[2]
    if hint.startswith("--"):
        return f"{flags} {hint}", policy
    if line := re.fullmatch(r"set `(.*)`", hint):
        others = re.sub(rf"(?m)^{line[1].split()[0]} = .*", "", policy)
        return flags, f"{others}\n{line[1]}"
    if item := re.fullmatch(r"add (.*) to `(\w+)`", hint):
        return flags, policy.replace(f"{item[2]} = [", f"{item[2]} = [{item[1]}, ")
    key = re.fullmatch(r"raise `(.*)`", hint)[1]
    return flags, policy.replace(f"{key} = 0", f"{key} = 1")


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_hint_works_when_it_is_followed(case, scene, tmp_path):
    def run(flags, policy):
        (tmp_path / "policy.toml").write_text(policy)
        program = shlex.join([sys.executable, "-c", WITH_NAMES, f"{scene['top']}/hosts"])
        line = f"{program} run {f'-p {tmp_path}/policy.toml' if policy else ''} {flags} -- {command}"
        return subprocess.run(line, shell=True, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120)

    command, hint, flags, policy = (each.format(**scene) for each in (*case[:3], case.policy))
    refused = run(flags, policy)
    assert refused.returncode != 0
    assert re.search(rf"(fix: |add |with ){re.escape(hint)}( [(i]|$)", refused.stderr, re.MULTILINE), refused.stderr
    allowed = run(*followed(hint, "" if case.replaces else flags, policy))
    assert (allowed.returncode, "fix:" in allowed.stderr) == (0, False), allowed.stderr


@pytest.mark.parametrize(
    "name", ["keys/id_ed25519", ".ssh/config", "bin/git", "other/.envrc", "other/.vscode/tasks.json"]
)
def test_no_hint_grants_a_key_or_lifts_a_guard(scene, name):
    path = Path(scene["top"], name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    refused = immure("run", "--", "sh", "-c", f"echo x >> {path}")
    assert f"denied {path}" in refused.stderr
    assert ("fix: do it outside" in refused.stderr, "--write" in refused.stderr) == (True, False)


def test_the_terminals_hint_works(project):
    copy = ["--", "printf", r"\033]52;c;aGk=\007done"]
    with Terminal([*IMMURE, "run", *copy]) as terminal:
        shown = terminal.expect(r"(?s)(.*)done.*to allow, add ([^\r]*)\r")
    assert (b"]52;" in shown[1], shown[2]) == (False, b"--terminal-allow clipboard")
    with Terminal([*IMMURE, "run", *shlex.split(shown[2].decode()), *copy]) as terminal:
        terminal.expect(r"\]52;c;aGk=")


@pytest.mark.parametrize(
    ("before", "hint", "after"),
    [
        ({}, "add [tools.ping], with its `operation`", {"ping": {"operation": "read"}}),
        (
            {"ping": {"operation": "read", "budget": {"calls": 0}}},
            "raise `budget.calls` in [tools.ping]",
            {"ping": {"operation": "read", "budget": {"calls": 1}}},
        ),
    ],
)
def test_a_tools_hint_works(before, hint, after):
    with Task({"tools": before}) as task, pytest.raises(Denied) as denied:
        task.tool(lambda: "pong", name="ping")()
    assert denied.value.fix == hint
    with Task({"tools": after}) as task:
        assert task.tool(lambda: "pong", name="ping")() == "pong"


@pytest.mark.parametrize(
    ("line", "port"),
    [
        ("curl https://a.test/x", ""),
        ("curl https://a.test:8443/x", ":8443"),
        ("curl https://b.a.test:8443 a.test.example.com:81", ""),
        ("scp me@a.test:file .", ":22, or for git over SSH, --ssh a.test"),
        ("pip install git+ssh://git@a.test:2222/project", ":2222, or for git over SSH, --ssh a.test:2222"),
        ("psql -h a.test", ":5432"),
        ("/usr/bin/psql -h A.test -p 6432", ":6432"),
        ("app postgres://me:dummy@a.test/db", ":5432"),
        ("make -p 7 a.test", ""),
        ("curl a.test:99999", ""),
    ],
)
def test_the_hint_for_a_name_has_the_port_that_the_command_line_shows(line, port):
    denial = Denial("a.test", "network.unlisted", "no grant lists this host", "--allow a.test")
    assert with_port(denial, line).fix == f"--allow a.test{port}"


@pytest.mark.parametrize(
    ("host", "fix"),
    [("fd00::7", "--allow '[fd00::7]:80'"), ("10.0.0.7", "--allow 10.0.0.7:80"), ("169.254.169.254", None)],
)
def test_an_address_is_quoted_for_a_shell_and_a_metadata_service_is_never_offered(host, fix):
    """This is a decision alone. Nothing is dialled."""
    with Task({"network": [{"host": "*"}]}) as task:
        gate = NetworkGate(task._runtime.gate, 1, {})
        destination = Destination(gate, host, 80, for_destination(gate.scope, host, 80), None, None, None)
        with pytest.raises(Denied) as denied:
            destination.usable_addresses([host])
    assert [each.fix for each in gate.denials()] == [fix]
    assert denied.value.fix == (fix and fix.replace("--allow", f"immure allow {task.id}"))
