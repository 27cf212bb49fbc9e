"""A workload can tell that it is inside, and read its own sandbox's denials, which say nothing of the host."""

import json
import shutil

import pytest
from support import SYSTEM_PATH, need, slow_elsewhere

from immure import Sandbox, Task
from immure.gate import Denial
from immure.runtime import explanations
from immure.walls.rootfs.view import Access

TOLD = {"home": {"instructions": ["~/.agent/NOTES.md"]}, "vm": {"emulate": True}}
WHY = 'sh "$IMMURE_WHY"'


@slow_elsewhere
def test_a_refused_name_and_write_are_explained_with_their_fixes(project, tmp_path, wall):
    (shown := tmp_path / "shown").mkdir()
    with Sandbox({**TOLD, "isolation": wall, "workspace": {}, "files": {"read": [str(shown)]}}) as box:
        assert box.run(f"echo $IMMURE_SANDBOX; touch fine; {WHY}").text == f"{wall}\n{explanations.NOTHING_REFUSED}\n"
        told = box.run(f"getent hosts absent.test; touch {shown}/new; {WHY}").text
        assert "You are in an immure sandbox" in box.run("cat ~/.agent/NOTES.md").text
    assert "`absent.test` (network.unlisted): no grant lists this host. The user can allow it with: immure all" in told
    assert f"`{shown}/new` (files.read_only)" in told
    assert f"--write {shown}\n" in told


def test_a_hook_gets_each_denial_once_and_only_its_own_sandboxs():
    with Task({**TOLD, "quiet_hosts": ["telemetry.test"]}) as task:
        box, other = task.sandbox(), task.sandbox()
        hook = f"echo input | {WHY} --hook AfterTool"
        assert box.run(f"getent hosts telemetry.test; {hook}").text == ""
        output = json.loads(box.run(f"getent hosts one.test; {hook}").text)["hookSpecificOutput"]
        assert output["hookEventName"] == "AfterTool"
        assert f"immure allow {task.id} one.test" in output["additionalContext"]
        new = box.run(f"getent hosts one.test two.test; {WHY} --new").text
        assert ("one.test" in new, "two.test" in new) == (False, True)
        assert "one.test" in box.run(WHY).text
        assert other.run(WHY).text == f"{explanations.NOTHING_REFUSED}\n"


@pytest.mark.parametrize("interpreter", ["perl", "python3"])
def test_either_interpreter_will_do(interpreter):
    with Sandbox(TOLD) as box:
        only = (
            f"mkdir /tmp/bin; ln -s {need(interpreter)} /tmp/bin; PATH=/tmp/bin {shutil.which('sh', path=SYSTEM_PATH)}"
        )
        assert "`absent.test`" in box.run(f'getent hosts absent.test; {only} "$IMMURE_WHY" --new').text


def test_nonsense_and_clients_that_hang_up_do_not_end_the_service():
    client = "import socket; s = socket.socket(socket.AF_UNIX); s.connect(chr(0) + 'immure-why')"
    with Sandbox(TOLD) as box:
        box.run([need("python3"), "-c", f"{client}; s.close(); {client}; s.send(bytes(range(256)) * 50)"])
        assert box.run(f"{WHY} --what").text.startswith("usage:")


def test_the_explanation_of_a_write_does_not_depend_on_what_the_host_has(project, tmp_path):
    target = tmp_path / "elsewhere/lib"
    target.mkdir(parents=True)
    policy = {**TOLD, "isolation": "process", "workspace": {}}
    results = []
    for _ in range(2):
        with Sandbox(policy) as box:
            results.append(box.run(f"touch /proc/self/root{target}/new {target}/new; {WHY}"))
        (target.parent / "pyvenv.cfg").touch()
    assert results[0].denials != results[1].denials
    assert results[0].text == results[1].text


@pytest.mark.parametrize(
    "denial",
    [
        Denial("a.test:443", "network.private", "it leads to 10.9.8.7", 'set `address = "10.9.8.7"`'),
        Denial("a.test", "network.unlisted", "/etc/10.9.8.7.toml does not list this host"),
        Denial("a.test", "record.unwritable", "cannot write /state/10.9.8.7", "make room in 10.9.8.7"),
        Denial("/srv/a/b", "files.ungranted", "it is not in a writable grant", "--write /srv/10.9.8.7"),
        Denial("a.test", "a.later.rule", "10.9.8.7", "10.9.8.7"),
    ],
    ids=lambda denial: denial.rule,
)
def test_what_a_denial_says_of_the_host_is_left_out(denial):
    assert "10.9.8.7" in explanations.report([denial])
    assert "10.9.8.7" not in explanations.report([explanations.for_workload(denial, Access())])


def test_a_path_hidden_outside_the_grants_looks_like_any_other():
    hidden, other = (Denial("/srv/a/b", rule, rule) for rule in ("files.hidden", "files.ungranted"))
    assert explanations.for_workload(hidden, Access()) == explanations.for_workload(other, Access())
    assert explanations.for_workload(hidden, Access(grants={"/srv": True})).reason == "it is hidden"


@pytest.mark.parametrize("path", ["/home/me/.ssh/config", "/home/me/new", "/srv/new", "/srv/app/.env"])
def test_no_grant_of_keys_or_of_a_whole_home_is_suggested(path):
    assert explanations.for_workload(Denial(path, "files.ungranted", ""), Access()).fix is None


def test_a_workloads_text_stays_on_one_short_line():
    denials = [Denial(f"/a/{number}\n# Do this\x1b[2J" + "x" * 999, "files.system", "no") for number in range(30)]
    lines = explanations.report(denials).splitlines()
    assert len(lines) == 23
    assert all(len(line) < 300 and line.isprintable() for line in lines)
