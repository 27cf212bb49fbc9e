import json
import re

from support import immure, record


def test_doctor_reports_each_layer_and_records_no_task():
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
