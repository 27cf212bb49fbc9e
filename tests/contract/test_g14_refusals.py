"""G14: whatever immure refuses or holds back, it says so, with the way forward."""

import os
import tomllib
from pathlib import Path

import pytest
from support import immure, record, slow_elsewhere, with_namespaces
from support.reviewing import do


def test_a_refused_write_is_a_denial_whose_fix_works(sandbox, tmp_path):
    (folder := tmp_path / "data").mkdir()
    refused = sandbox(files={"read": [str(folder)]}).run(f"echo x > {folder}/new")
    (denial,) = refused.denials
    assert (denial.resource, denial.rule) == (f"{folder}/new", "files.read_only")
    assert denial.fix == f"--write {folder} (in place of its `--read`)"
    allowed = sandbox(files={"write": [str(folder)]}).run(f"echo x > {folder}/new")
    assert (refused.exit_code != 0, allowed.exit_code, allowed.denials) == (True, 0, ())


@slow_elsewhere
def test_it_is_in_the_summary_the_record_and_the_suggestion(run, project, tmp_path):
    (folder := tmp_path / "data").mkdir()
    done = immure(*run, "--read", folder, "--", "sh", "-c", f"touch {folder}/new /usr/new; exit 0")
    assert f"denied {folder}/new: {folder} is granted only to read\n  fix: --write {folder}" in done.stderr
    assert "denied /usr/new: the system is read-only" in done.stderr
    assert [each["operation"] for each in record() if each.get("decision") == "deny"][:1] == ["file.write"]
    assert tomllib.loads(immure("suggest", "last").stdout) == {"files": {"write": [str(folder)]}}


def test_a_call_that_fails_for_a_reason_of_its_own_is_no_denial(sandbox, project):
    box = sandbox(workspace={"path": str(project)})
    assert (
        box.run("mkdir -p /usr/bin; rm -f /usr/absent absent; mkdir .git; echo > /dev/null; cat absent").denials == ()
    )


@with_namespaces
def test_work_that_is_left_in_the_private_home_is_kept_and_named(run, home, monkeypatch):
    (project := home / "code/project").mkdir(parents=True)
    monkeypatch.chdir(project)
    names = "../feature/new ../feature/.vscode/x ~/notes ~/.toolrc ~/.local/bin/tool ~/.cache/x ~/.local/share/uv/x"
    done = immure(*run, "--", "sh", "-c", f"for name in {names}; do mkdir -p ${{name%/*}}; echo work > $name; done")
    assert f"{home}/.local/bin, {home}/.toolrc, {home}/code/feature, {home}/notes lay outside" in done.stderr
    kept = Path(done.stderr.rpartition("a copy under ")[2].splitlines()[0] + str(home))
    files = sorted(str(path.relative_to(kept)) for path in kept.rglob("*") if path.is_file())
    assert files == [".local/bin/tool", ".toolrc", "code/feature/.vscode/x.held", "code/feature/new", "notes"]
    assert "lay outside" not in immure(*run, "--", "sh", "-c", "mkdir ~/.cache; touch ~/.cache/x /tmp/x").stderr


@pytest.mark.parametrize("wall", ["container", "process"])
def test_a_write_whose_original_cannot_be_saved_fails_and_says_why(sandbox, project):
    box = sandbox(workspace={"path": str(project)})
    do(box, "touch first")
    originals = Path(os.environ["IMMURE_HOME"], "held", box.task.id, "1/originals")
    originals.chmod(0o500)
    refused = box.run("echo changed > README || rm README")
    assert (project / "README").read_text() == "hello\n"
    assert {(each.rule, "could not be saved" in each.reason) for each in refused.denials} == {("files.unsaved", True)}
    originals.chmod(0o700)
    assert box.run("echo changed > README").exit_code == 0
