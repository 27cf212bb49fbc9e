"""`immure save`, `stop --save`, `start --from` and `saved`."""

import json

import pytest
from support import IMMURE, immure, record, slow_elsewhere
from support.machines import as_toml
from support.servers import Http
from support.terminal import Terminal

from immure import Sandbox, cli
from immure.record import tasks

pytestmark = pytest.mark.usefixtures("no_supervisor_is_left")


@pytest.fixture
def command(capsys):
    """Runs immure in this process, which `start` cannot be. Gives its status, its output and what it said."""
    return lambda *words: (cli.main(list(words)), *capsys.readouterr())


def done(*arguments, **options):
    result = immure(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@slow_elsewhere
def test_a_sandbox_is_stopped_saved_and_started_again_from_any_folder(wall, project, command, home):
    (project / "src").mkdir()
    (policy := home / "policy.toml").write_text(as_toml(wall))
    first = done("start", "dev", "-p", policy, "--processes", "99", cwd=project / "src")
    done("exec", "dev", "--", "sh", "-c", "echo kept > ~/note")
    status, _, said = command("stop", "--save", "dev")
    assert status == 0 and "`immure start dev --from dev`" in said and not tasks.is_running(first)
    assert "lay outside the project" not in said
    operations = [each["operation"] for each in record(first)]
    assert operations.index("sandbox.save") < operations.index("sandbox.saved") < operations.index("task.stop")
    listed = json.loads(command("saved", "--json")[1])
    assert (listed["name"], listed["task"], listed["workspace"]) == ("dev", first, str(project))

    second = done("start", "dev", "--from", "dev", "--time", "1h", cwd=home)
    assert done("exec", "dev", "--", "sh", "-c", "cat ~/note; pwd", cwd=home) == f"kept\n{project}/src"
    assert record(second)[0]["policy"]["limits"] == {"processes": 99, "time": 3600}
    assert command("stop", "dev", "--save")[0] == command("saved", "remove", "dev")[0] == 0
    assert command("saved") == (0, "", "immure: no state is saved\n")
    assert command("verify", second)[0] == 0


def test_a_sandbox_that_cannot_be_saved_is_not_stopped(command):
    with Sandbox() as other, Sandbox() as box:
        assert command("save", other.task.id, "taken")[0] == 0
        for flags, advice in (((), "--as NAME"), (("--as", "taken"), "--replace")):
            status, _, said = command("stop", box.task.id, "--save", *flags)
            assert status == 1 and advice in said and box.run("true").exit_code == 0
        assert command("stop", box.task.id, "--save", "--as", "taken", "--replace")[0] == 0
        assert json.loads(command("saved", "--json")[1])["task"] == box.task.id
        assert command("stop", box.task.id, "--save", "--as", "late")[0] == 1


@pytest.mark.slow
def test_flags_change_only_limits_and_a_file_replaces_the_policy(save_after, tmp_path):
    save_after("echo kept > note", {"env": {"set": {"OLD": "1"}}})
    for flags in (("--allow", "a.test"), ("--isolation", "container"), ("--workspace", "live")):
        refused = immure("start", "dev", "--from", "kept", *flags)
        assert refused.returncode == 125 and "flags can change only the limits" in refused.stderr
    assert "did you mean `kept`" in immure("start", "dev", "--from", "kpet").stderr
    (policy := tmp_path / "policy.toml").write_text('env.set.NEW = "2"')
    done("start", "dev", "--from", "kept", "-p", policy, "--env", "MORE=3")
    assert done("exec", "dev", "--", "sh", "-c", "cat note; echo $OLD$NEW$MORE") == "kept\n23"


@pytest.mark.slow
def test_a_host_that_a_person_allowed_is_still_allowed(project):
    with Http(lambda request: b"reached") as server:
        done("start", "dev")
        done("save", "dev", "before")
        done("allow", "dev", f"127.0.0.1:{server.port}")
        done("stop", "dev", "--save")
        for name, expected in (("before", ""), ("dev", "reached")):
            done("start", name, "--from", name)
            assert immure("exec", name, "--", "curl", "-s", server.url("127.0.0.1")).stdout == expected


@pytest.mark.slow
def test_a_run_in_another_terminal_is_saved_and_goes_on(project, sh):
    script = "echo kept > ~/note; echo ready; read line; echo got $line"
    with Terminal([*IMMURE, "run", "--", "sh", "-c", script]) as terminal:
        terminal.expect("ready")
        done("save", "last", "kept")
        terminal.type("this\n")
        terminal.expect("got this")
        assert terminal.wait() == 0
    with Sandbox.resume("kept") as again:
        assert sh(again, "cat ~/note") == "kept\n"


@pytest.mark.slow
def test_stop_does_not_save_one_of_several_sandboxes_and_its_advice_works(command):
    with Sandbox() as box, box.fork():
        status, _, said = command("stop", box.task.id, "--save", "--as", "kept")
        assert status == 1 and f"immure save {box.task.id} NAME --sandbox N" in said
        assert command("save", box.task.id, "kept", "--sandbox", "2")[0] == 0
