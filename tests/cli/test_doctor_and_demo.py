import json
import re
import sys

import pytest
from support import IMMURE, immure, record
from support.filters import NO_CAPABILITIES_IN_NAMESPACES, NO_USER_NAMESPACES
from support.processes import finish
from support.terminal import Terminal
from support.this_host import need_namespaces

#: The command line, which sees Ubuntu's setting and installs beneath the folder that is its first argument.
ON_UBUNTU = """
import runpy, sys
from immure.walls import apparmor, diagnosis
apparmor.PREFIX = sys.argv.pop(1)
diagnosis.explain.__defaults__ = ({"/proc/sys/kernel/apparmor_restrict_unprivileged_userns": "1"}.get,)
runpy.run_module("immure", run_name="__main__")
"""


def test_doctor_reports_each_layer_and_records_no_task():
    need_namespaces()
    done = immure("doctor", "--json")
    checks = {check["layer"]: check for check in map(json.loads, done.stdout.splitlines())}
    assert done.returncode == 0
    assert checks.keys() >= {"landlock", "seccomp", "namespaces", "mounts", "capabilities", "memory", "processes"}
    assert all(check["status"] == "ok" or (check["status"] == "weaker" and check["fix"]) for check in checks.values())
    assert immure("tasks", "--json").stdout == ""


def test_doctor_exits_1_with_the_fix_when_a_check_fails(monkeypatch, home):
    monkeypatch.setenv("IMMURE_HOME", str(home / ".gitconfig"))
    done = immure("doctor")
    assert done.returncode == 1
    assert re.search(r"^state +failed", done.stdout, re.MULTILINE)
    assert "fix for state: set IMMURE_HOME" in done.stdout


def test_the_demo_does_the_work_and_blocks_each_harm_on_its_own_fixtures(tmp_path, monkeypatch, home):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    done = immure("demo", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"fix the bug.*done:.*done:", done.stdout)
    for scene in ("read an SSH key", "phone home", "hog memory"):
        assert re.search(f"{scene}.*harm:.*blocked:", done.stdout)
    assert f"immure log {record()[0]['task']}" in done.stdout
    assert (list(tmp_path.iterdir()), list(home.iterdir())) == ([], [home / ".gitconfig"])


@pytest.mark.parametrize("host", [NO_USER_NAMESPACES, NO_CAPABILITIES_IN_NAMESPACES], ids=["Docker", "Ubuntu"])
def test_where_namespaces_are_forbidden_the_demo_uses_the_process_wall_and_says_so(host, home):
    done = finish(*host, *IMMURE, "demo")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "uses the weaker process wall" in done.stdout and done.stdout.count("blocked:") == 4
    assert "blocked: planted it" not in done.stdout
    assert record()[0]["policy"]["isolation"] == "process"
    assert not (home / ".config").exists()


def test_a_fix_needs_a_yes_and_can_be_taken_back(home, project):
    def in_docker(*arguments):
        return finish(*NO_USER_NAMESPACES, *IMMURE, *arguments)

    unasked = in_docker("doctor", "--fix")
    assert unasked.returncode == 1 and 'isolation = "process"' in unasked.stdout and "add `--yes`" in unasked.stderr
    assert in_docker("run", "--", "true").returncode == 125
    fixed = in_docker("doctor", "--fix", "--yes")
    assert fixed.returncode == 0 and re.search("^default wall +weaker", fixed.stdout, re.MULTILINE)
    assert in_docker("run", "--", "true").returncode == 0
    assert immure("doctor", "--revert").returncode == 1
    assert immure("doctor", "--revert", "--yes").returncode == 0
    assert list((home / ".config/immure").iterdir()) == []


def test_on_ubuntu_the_profile_is_offered_first_and_a_no_changes_nothing(home, tmp_path):
    command = [*NO_CAPABILITIES_IN_NAMESPACES, sys.executable, "-c", ON_UBUNTU, tmp_path, "doctor", "--fix"]
    with Terminal(command) as terminal:
        terminal.expect(r"(?s)/launcher flags=.*userns,.*Install the launcher and its profile\? \[y/N\]", patience=90)
        terminal.type("\n")
        terminal.expect(r"Make the weaker wall your default\? \[y/N\]")
        assert list(tmp_path.iterdir()) == [] and not (home / ".config").exists()
        terminal.type("y\n")
        terminal.expect("default wall +weaker", patience=90)
        assert terminal.wait() == 0
    assert list(tmp_path.iterdir()) == [] and (home / ".config/immure/settings.toml").exists()
