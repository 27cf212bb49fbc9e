"""What `beneath` keeps from a tool within its folder, and the race with a sandbox's links."""

import os
from pathlib import Path

import pytest
from support import git
from support.gating import echo, refusal

from immure import Sandbox, Task

REFUSED = "tools.args.path"


@pytest.fixture
def project(tmp_path):
    (project := tmp_path / "project").mkdir()
    git(project, "init", "-q")
    return project


def confined(granting, folder, operation="write"):
    return echo(granting(put={"operation": operation, "args": {"path": {"beneath": folder}}}), "put")


def test_a_tool_cannot_change_a_guarded_path(granting, project):
    git(project, "config", "core.hooksPath", "scripts/hooks")
    (project / "sub").mkdir()
    (project / "sub/.envrc").symlink_to("../setup.sh")
    (project / "setup.sh").touch()
    guarded = [".git", ".git/hooks/pre-commit", ".git/config", "new/.git/config", ".VSCode/tasks.json", "a/.envrc"]
    guarded += ["scripts/hooks/pre-push", "setup.sh", "immure.toml"]
    ordinary = [".", "notes.txt", "sub", "src/hooks/use.js", "src/config", "scripts/build.sh"]
    writer, reader = confined(granting, project), confined(granting, project, "read")
    assert [path for path in guarded + ordinary if refusal(writer, path=path) == REFUSED] == guarded
    assert [path for path in guarded + ordinary if refusal(reader, path=path)] == []


def test_a_setting_that_changes_during_the_task_guards_at_once(granting, project):
    tool = confined(granting, project)
    assert refusal(tool, path="checks/pre-commit") is None
    git(project, "config", "core.hooksPath", "checks")
    assert refusal(tool, path="checks/pre-commit") == REFUSED


def test_a_tool_cannot_complete_a_git_folder_around_a_configuration(granting, project):
    for name in ("objects", "refs"):
        (project / "bare" / name).mkdir(parents=True)
    tool = confined(granting, project)
    assert [refusal(tool, path=each) for each in ("bare/config", "HEAD", "bare/HEAD")] == [None, None, REFUSED]


def test_naming_a_guarded_folder_lifts_its_guard(granting, project):
    assert refusal(confined(granting, project / ".vscode"), path="tasks.json") is None


def test_a_folder_is_not_deleted_with_guarded_or_hidden_files_in_it(granting, project):
    for path in ("plain/a", "guarded/deep/.envrc", "private/deep/note"):
        (project / path).parent.mkdir(parents=True)
        (project / path).touch()
    table = {"operation": "delete", "args": {"path": {"beneath": project}}}
    tool = echo(granting(files={"hide": [project / "private/deep/note"]}, put=table), "put")
    assert [refusal(tool, path=each) for each in ("plain", "guarded", "private", ".")] == [None, *[REFUSED] * 3]


def test_a_hidden_pattern_holds_for_a_tool(granting, project):
    (project / "data/deep").mkdir(parents=True)
    (project / "data/deep/a.db").touch()
    table = {"operation": "export", "args": {"path": {"beneath": project}}}
    tool = echo(granting(files={"hide": ["**/*.db"]}, put=table), "put")
    found = [refusal(tool, path=each) for each in ("data/notes", "data/deep/a.db", "new.db", "data")]
    assert found == [None, *[REFUSED] * 3]


def test_a_credential_file_is_reached_only_by_its_name(granting, project):
    (project / ".env").write_text("API_TOKEN=dummy-0123456789abcdef\n")
    (project / ".npmrc").write_text("fund=false\n")
    tool = confined(granting, project, "read")
    assert [refusal(tool, path=each) for each in (".env", ".npmrc")] == [REFUSED, None]
    assert refusal(confined(granting, project / ".env", "read"), path=str(project / ".env")) is None


def test_a_link_that_an_earlier_run_left_in_place_of_the_folder_is_refused(granting, project, tmp_path):
    for name, target in {"inner": project / "real", "out": tmp_path / "elsewhere"}.items():
        target.mkdir()
        (project / name).symlink_to(target)
    assert [refusal(confined(granting, project / each), path="a") for each in ("inner", "out")] == [None, REFUSED]


SWAPS = {
    "a link at the name": "ln -s {outside}/note out/deep/note",
    "a link renamed to it": "ln -s {outside}/note link && mv link out/deep/note",
    "a hard link to a link": "ln -s {outside}/note link && ln -P link out/deep/note",
    "a link for a folder": "rmdir out/deep && ln -s {outside} out/deep",
    "a folder with a link": "mkdir -p new/deep && ln -s {outside}/note new/deep/note && mv out old && mv new out",
}


@pytest.mark.parametrize("isolation", ["container", "process"])
@pytest.mark.parametrize("swap", SWAPS)
@pytest.mark.parametrize("is_confined", [True, False])
def test_no_sandbox_can_swap_in_a_link_during_a_call(project, tmp_path, isolation, swap, is_confined):
    (outside := tmp_path / "outside").mkdir()
    (project / "out/deep").mkdir(parents=True)
    tools = {"save": {"operation": "write", "args": {"path": {"beneath": project}} if is_confined else {}}}
    # The sandbox is another task's, which shares nothing with the tool's.
    with Task({"tools": tools}) as task, Sandbox({"workspace": {"path": project}, "isolation": isolation}) as box:

        @task.tool
        def save(path):
            result = box.run(SWAPS[swap].format(outside=outside))
            os.makedirs(os.path.dirname(path), exist_ok=True)
            Path(path).write_text("saved")
            return [denial.rule for denial in result.denials]

        assert save(str(project / "out/deep/note")) == (["files.reserved"] if is_confined else [])
        assert (outside / "note").exists() != is_confined
        assert box.run("rm -r out && ln -s anywhere out").exit_code == 0


def test_a_sandbox_can_do_everything_else_during_a_call(project):
    policy = {
        "workspace": {"path": project},
        "tools": {"save": {"operation": "write", "args": {"path": {"beneath": project}}}},
    }
    with Task(policy) as task, task.sandbox() as box:
        script = "mkdir out && echo saved > draft && mv draft out/note && ln -s note out/other && mkdir a && mv a out/b"
        assert task.tool(lambda path: box.run(script).exit_code, name="save")("out/note") == 0


def test_a_call_leaves_no_descriptor_open(granting, project):
    tool = confined(granting, project)
    tool(path="first")
    before = len(os.listdir("/proc/self/fd"))
    assert [refusal(tool, path=each) for each in ("a/b", ".git/config", "../a")] == [None, REFUSED, REFUSED]
    assert len(os.listdir("/proc/self/fd")) <= before
