"""`immure approvals`, `approve` and `deny`; `notify`; and what flags do to a policy's labels."""

import contextlib
import json
import os
import subprocess
import urllib.request
from pathlib import Path

import pytest
from support import IMMURE, PYTHON, eventually, immure, record
from support.island import NameServer, neighbour, on_an_island
from support.person import HELLO, begin_fetch, fetch, outcome
from support.servers import Http, free_port

from immure import PolicyError, Sandbox, Task

pytestmark = pytest.mark.usefixtures("project")

#: An address that counts as public. It is only ever used on an island.
PUBLIC = "192.0.3.7"


@pytest.fixture
def server():
    with Http() as server:
        yield server


@pytest.fixture
def url(server):
    return server.url("api.test")


@pytest.fixture
def asking(server):
    return {"network": [server.grant("api.test", ask=["* /**"])], "approvals": {}}


@pytest.fixture
def policy(tmp_path):
    """Writes a policy, and returns its flag."""

    def write(text):
        (path := tmp_path / "policy.toml").write_text(text)
        return ["-p", str(path)]

    return write


@contextlib.contextmanager
def running(*arguments):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*IMMURE, "run", *map(str, arguments)], **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def posted():
    """The ids of the waiting questions, without the cost of starting a command."""
    return [path.stem for path in Path(os.environ["IMMURE_HOME"]).glob("questions/*.json")]


def network_entry(server, more=""):
    return f'[[network]]\nhost = "api.test"\nports = [{server.port}]\naddress = "127.0.0.1"\n{more}\n'


def test_a_question_is_listed_and_approved_from_another_terminal(policy, server, url):
    flag = policy('agent = "bot"\n' + network_entry(server, 'ask = ["POST /**"]') + "[approvals]\n")
    with running(*flag, "--", "curl", "-fs", "-d", "to=\u202ebob\x1b[2J", f"{url}pay?now") as run:
        hint = next(line for line in run.stderr if "immure approvals" in line)
        (listed,) = map(json.loads, immure("approvals", "--json").stdout.splitlines())
        assert listed["id"] in hint
        assert (listed["agent"], listed["arguments"]["body"]) == ("bot", "to=\u202ebob\x1b[2J")
        shown = immure("approvals").stdout
        for part in (listed["id"], "bot", "/pay", '"now"', r"to=\u202ebob\u001b[2J"):
            assert part in shown
        assert shown.replace("\n", "").isprintable()
        assert (server.connections, immure("approve", listed["id"]).returncode) == (0, 0)
        assert (run.stdout.read(), run.wait()) == ("hello\n", 0)
    (entry,) = (each for each in record() if "approved_by" in each)
    assert f"uid {os.geteuid()}" in entry["approved_by"]
    assert "immure approve" in entry["approved_by"]
    after = immure("approvals")
    assert (after.returncode, after.stdout, "no question" in after.stderr) == (0, "", True)


def test_deny_refuses_and_the_question_cannot_then_be_approved(asking, server, url):
    with Sandbox(asking) as box:
        request, (question,) = begin_fetch(box, url), eventually(posted)
        assert immure("deny", question).returncode == 0
        assert "`immure deny`, said no" in request.wait().denials[0].reason
        late = immure("approve", question)
        assert (late.returncode != 0, "no question" in late.stderr, server.connections) == (True, True, 0)


def test_only_the_whole_id_approves_and_for_task_covers_repeats(asking, url):
    with Sandbox(asking) as box:
        request, (question,) = begin_fetch(box, url), eventually(posted)
        for wrong in (question[:-1], ""):
            assert immure("approve", wrong).returncode != 0
        assert immure("approve", question, "--for-task").returncode == 0
        assert outcome(request.wait()) == fetch(box, url) == HELLO


def test_a_childs_question_is_answered_through_its_root(asking, server, url):
    with Task(asking) as root:
        child = root.delegate({"network": [{"host": "api.test", "ports": [server.port]}]})
        request, (question,) = begin_fetch(child.sandbox(), url), eventually(posted)
        assert json.loads(immure("approvals", "--json").stdout)["task"] == child.id
        assert immure("approve", question).returncode == 0
        assert outcome(request.wait()) == HELLO


def test_the_workload_cannot_reach_the_place_where_answers_are_taken(asking, url):
    state = Path(os.environ["IMMURE_HOME"])
    with Sandbox(asking | {"files": {"write": [str(state.parent)]}, "workspace": {"mode": "empty"}}) as box:
        request, (question,) = begin_fetch(box, url), eventually(posted)
        yes = json.dumps({"op": "answer", "id": question, "yes": True, "for_task": False})
        answer = f"""import os, socket
os.chdir({str(state / "running")!r})
line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
line.connect({box.task.id!r}), line.send({yes!r}.encode()), line.recv(99)"""
        assert box.run([PYTHON, "-c", answer]).exit_code != 0
        assert (box.run(["cat", f"{state}/questions/{question}.json"]).stdout, posted()) == (b"", [question])
        subprocess.run([PYTHON, "-c", answer], check=True)
        assert outcome(request.wait()) == HELLO


def test_the_questions_of_a_killed_supervisor_go_and_a_damaged_file_hides_no_other(policy, server, url):
    with running(*policy(network_entry(server, 'ask = ["* /**"]') + "[approvals]\n"), "--", "curl", url):
        (question,) = eventually(posted)
        (damaged := Path(os.environ["IMMURE_HOME"], "questions", "bad.json")).write_text("{")
        listed = immure("approvals")
        assert (listed.returncode, question in listed.stdout, "bad.json" in listed.stderr) == (1, True, True)
        damaged.unlink()
    eventually(lambda: immure("approvals", "--json").stdout == "")
    assert posted() == []


@on_an_island
def test_with_ask_hosts_a_forgotten_host_waits_instead_of_failing():
    with NameServer({"new.test": neighbour(PUBLIC)}) as resolver, Http(address=PUBLIC, port=80):
        assert immure("run", "--", "curl", "-fs", "new.test").stdout == ""
        with running("--ask-hosts", "--", "curl", "-fs", "new.test") as run:
            (question,) = eventually(posted)
            assert resolver.asked == []
            assert immure("approve", question).returncode == 0
            assert (run.stdout.read(), run.wait()) == ("hello\n", 0)


@pytest.fixture
def script(project):
    path = project / "notify.sh"
    path.write_text(f'#!/bin/sh\necho "$IMMURE_QUESTION $1" >> {project.parent}/notified\n')
    path.chmod(0o755)
    return path


def test_notify_runs_on_the_host_and_its_script_is_read_only_inside(asking, script, project, url):
    before, notified = script.read_text(), project.parent / "notified"
    with Sandbox(asking | {"workspace": {"path": str(project)}, "approvals": {"notify": ["./notify.sh"]}}) as box:
        for change in ("echo : >> {}", "mv {} moved", "rm -f {}"):
            box.run("touch other")
            assert box.run(change.format("other")).exit_code == 0
            assert box.run(change.format("notify.sh")).exit_code != 0
        begin_fetch(box, "-g", f"{url}$(id);`id`")
        line = eventually(lambda: notified.exists() and notified.read_text())
        assert line.startswith(f"{posted()[0]} immure: ")
        assert "/$(id);`id`" in line
    assert script.read_text() == before


def test_a_notify_that_fails_is_reported_and_decides_nothing(asking, url):
    with Sandbox(asking | {"approvals": {"notify": ["false"]}}) as box:
        request = begin_fetch(box, url)
        eventually(lambda: any("exited with 1" in str(notice) for notice in box.notices))
        assert immure("approve", *posted()).returncode == 0
        assert outcome(request.wait()) == HELLO


def test_a_notify_that_does_not_exist_stops_the_start():
    with pytest.raises(PolicyError, match=r"approvals\.notify"):
        Task({"approvals": {"notify": ["./missing.sh"]}})


def labels():
    return {each["resource"] for each in record() if each["operation"] == "label.add"}


@pytest.mark.parametrize(
    ("section", "flags"),
    [
        ('[workspace]\npath = "data"\nlabels = ["private"]', ["--workspace", "readonly"]),
        ('[files]\nread = [{ path = "data", labels = ["private"] }]', ["--read", "../data"]),
        ('[files]\nwrite = [{ path = "data", labels = ["private"] }]', ["--read", "../data"]),
        ('[files]\nwrite = [{ path = "data", labels = ["private"] }]', ["--write", "../data"]),
    ],
)
def test_no_flag_drops_the_label_of_a_file_grant(policy, tmp_path, server, section, flags):
    (tmp_path / "data").mkdir()
    command = [*flags, "--allow", f"localhost:{server.port}", "--", "curl", "-fs", server.url("localhost")]
    done = immure("run", *policy(section), *command)
    assert (labels(), done.stdout, server.connections) == ({"private"}, "", 0)
    assert "private data" in done.stderr


@pytest.mark.parametrize("flag", ["--allow localhost:{}", "--secret TOKEN=localhost:{}"])
@pytest.mark.parametrize("listed", ["this port", "another port"])
def test_no_flag_reaches_a_labelled_host_without_its_label(policy, server, monkeypatch, flag, listed):
    monkeypatch.setenv("TOKEN", "dummy-token-9c1e7b3a")
    port = server.port if listed == "this port" else free_port()
    text = f'[[network]]\nhost = "localhost"\nports = [{port}]\nlabels = ["untrusted"]\n'
    done = immure("run", *policy(text), *flag.format(server.port).split(), "--", "curl", "-fs", server.url("localhost"))
    assert (done.stdout, labels()) == ("hello\n", {"untrusted"})


def test_a_flag_gives_no_label_to_another_host(policy, server):
    flag = policy(network_entry(server, 'labels = ["untrusted"]'))
    done = immure("run", *flag, "--allow", f"localhost:{server.port}", "--", "curl", "-fs", server.url("localhost"))
    assert (done.stdout, labels()) == ("hello\n", set())


@pytest.mark.parametrize("elsewhere", [False, True])
def test_publishing_a_labelled_port_again_keeps_its_label(policy, elsewhere):
    port = free_port()
    outside = free_port() if elsewhere else port
    flags = [*policy(f'publish = [{{ port = {port}, labels = ["untrusted"] }}]'), "--publish", f"{outside}:{port}"]
    with running(*flags, "--", PYTHON, "-u", "-m", "http.server", "-b", "127.0.0.1", port) as run:
        assert run.stdout.readline(), run.stderr.read()
        with urllib.request.urlopen(f"http://127.0.0.1:{outside}/", timeout=20) as response:
            assert (response.status, labels()) == (200, {"untrusted"})


@on_an_island
@pytest.mark.parametrize(("reached", "expected"), [("a.example.test", {"private"}), ("b.example.test", set())])
def test_a_wildcard_flag_keeps_the_labels_of_a_host_beneath_it_for_that_host_alone(policy, reached, expected):
    flags = [*policy('[[network]]\nhost = "a.example.test"\nlabels = ["private"]\n'), "--allow", "*.example.test:8080"]
    immure("run", *flags, "--", "curl", "-s", "--max-time", "2", f"http://{reached}:8080/")
    assert [each["decision"] for each in record() if each["operation"] == "network.connect"][:1] == ["allow"]
    assert labels() == expected
