"""Paths that the host later executes or trusts, and grants of unusual shapes."""

import json
import os
import subprocess

import pytest
from support import eventually, git, immure, record, slow_elsewhere

from immure import PolicyError, Sandbox
from immure.inside.files import guards

LIVE = {"workspace": {"path": "."}}
IN_PROJECT, IN_HOME = guards.names_in(guards.IN_PROJECT), guards.names_in(guards.IN_HOME)


def shell(script, *flags, **options):
    return immure("run", *flags, "--", "sh", "-ec", script, **options)


def output(script, *flags, **options):
    done = shell(script, *flags, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def put(path, text="original\n"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def findings():
    return {entry["resource"]: entry["message"] for entry in record() if entry["operation"] == "notice.guard"}


@pytest.mark.parametrize("folder", [".", "apps/deep/er"])
def test_every_listed_name_is_guarded_at_any_depth(project, folder):
    names = [f"{folder}/{name}" for name in IN_PROJECT]
    for name in (*names, "ordinary"):
        put(project / name, "# original\n")
    output("".join(f"echo changed >> {name}; grep -q changed {name};" for name in (*names, "ordinary")))
    assert {(project / name).read_text() for name in names} == {"# original\n"}
    assert "changed" in (project / "ordinary").read_text()
    held = [name for name in names if os.path.basename(name) not in guards.CACHES.split()]
    assert findings().keys() == {str(project / name) for name in held}


@slow_elsewhere
def test_what_is_written_to_aiders_cache_works_inside_and_is_then_dropped(project, wall):
    cache = ".aider.tags.cache.v4"
    put(project / cache / "old.val")
    writes = f"echo pickle | tee {cache}/old.val {cache}/cache.db moved/cache.db control.db"
    script = f"mkdir moved deep; {writes}; cat 0<> {cache}/cache.db; mv moved deep/{cache}"
    with Sandbox({**LIVE, "isolation": wall, "vm": {"emulate": True}}) as box:
        assert box.run(script, timeout=120).stdout == b"pickle\npickle\n"
        assert not (project / cache / "cache.db").exists()
    assert {each.name: each.read_text() for each in project.glob(f"**/{cache}/*")} == {"old.val": "original\n"}
    assert (project / "control.db").read_text() == "pickle\n"
    assert findings() == {}


def test_a_grant_of_a_guarded_path_lifts_that_guard_alone(project):
    put(project / ".envrc")
    put(project / ".vscode/tasks.json")
    output("echo changed > new; mv new .envrc; touch .vscode/new", "--write", ".envrc")
    assert (project / ".envrc").read_text() == "changed\n"
    assert not (project / ".vscode/new").exists()
    output("touch .vscode/new", "--write", ".vscode")
    assert (project / ".vscode/new").exists()


def test_the_policy_file_is_read_only_even_when_granted(project):
    put(project / "policies/agent.toml", "version = 1\n")
    script = "echo '#' >> policies/agent.toml || mv policies aside"
    assert shell(script, "-p", "policies/agent.toml", "--write", "policies/agent.toml").returncode != 0
    output(script)


@pytest.mark.parametrize("name", [".git", ".git/hooks", ".git/config"])
def test_git_files_can_be_moved_aside_and_back_but_not_changed_on_the_way(project, name):
    put(project / ".git/hooks/pre-commit")
    git(project, "config", "alias.up", "!dummy-upload")
    before = {each: (project / ".git" / each).read_text() for each in ("config", "hooks/pre-commit")}
    assert "held for review" not in shell(f"mv {name} aside; mv aside {name}").stderr
    assert {each: (project / ".git" / each).read_text() for each in before} == before
    edit = "find aside -type f \\( -name config -o -name pre-commit -o -name aside \\) -exec sed -i s/[do]/X/3g {} +"
    assert "held" in shell(f"mv {name} aside; {edit}; echo x > aside/pre-commit || true; mv aside {name}").stderr
    assert not [each for each in before if "X" in (project / ".git" / each).read_text()]


def test_what_a_guarded_link_leads_to_is_guarded_too(project):
    scripts = [put(project / f"scripts/{name}") for name in ("env.sh", "hook.sh", "tasks.json")]
    (project / "apps/.vscode").mkdir(parents=True)
    (project / "apps/.envrc").symlink_to("../scripts/env.sh")
    (project / "apps/.vscode/tasks.json").symlink_to("../../scripts/tasks.json")
    (project / ".git/hooks/pre-commit").symlink_to("../../scripts/hook.sh")
    output("for each in apps/.envrc scripts/hook.sh apps/.vscode/tasks.json scripts/other; do echo x > $each; done")
    assert [each.read_text() for each in scripts] == ["original\n"] * 3
    assert (project / "scripts/other").exists()
    output("mv scripts aside; echo x > aside/env.sh; ln -s aside scripts")
    assert not (project / "apps/.envrc").exists()


def test_a_hooks_path_and_an_included_config_in_the_work_tree_are_guarded(project):
    put(project / "shared.gitconfig", "")
    script = "mkdir -p tools/hooks; echo : > tools/hooks/$0; echo '[core] pager = dummy' >> shared.gitconfig"
    assert immure("run", "--", "sh", "-ec", script, "control").returncode == 0
    assert (project / "tools/hooks/control").exists()
    put(project / "shared.gitconfig", "")
    git(project, "config", "core.hooksPath", "tools/hooks")
    git(project, "config", "include.path", "../shared.gitconfig")
    assert immure("run", "--", "sh", "-ec", script, "pre-push").returncode == 0
    assert not (project / "tools/hooks/pre-push").exists()
    assert (project / "shared.gitconfig").read_text() == ""
    output("git worktree add -q tree; mkdir -p tree/tools/hooks; echo : > tree/tools/hooks/pre-push")
    assert not (project / "tree/tools/hooks/pre-push").exists()


@pytest.mark.parametrize(
    ("script", "name"),
    [
        ("echo true > .envrc", ".envrc"),
        ("ln -s nowhere .envrc", ".envrc"),
        ("mkdir .claude && touch .claude/settings.json", ".claude/settings.json"),
        ("echo '[core] pager = x' > .git/config.worktree", ".git/config.worktree"),
        ("echo . > .git/commondir", ".git/commondir"),
        (
            "git init -q --bare .git/modules/part; echo : > .git/modules/part/hooks/update",
            ".git/modules/part/hooks/update",
        ),
        ("mkdir .git/rebase-merge; echo x : > .git/rebase-merge/git-rebase-todo", ".git/rebase-merge/git-rebase-todo"),
    ],
)
def test_a_held_path_is_named_in_the_summary_the_report_and_the_record(project, tmp_path, script, name):
    done = shell(script, "--report", tmp_path / "report.json")
    assert done.returncode == 0, done.stderr
    assert str(project / name) in done.stderr
    assert not os.path.lexists(project / name)
    assert list(findings()) == [str(project / name)]
    notices = json.loads((tmp_path / "report.json").read_text())["notices"]
    assert str(project / name) in [notice["resource"] for notice in notices]


def test_a_file_that_is_granted_singly_follows_the_hosts_saves(project, tmp_path):
    read, written = put(tmp_path / "files/read"), put(tmp_path / "files/written")
    with Sandbox({"files": {"read": [read], "write": [written]}}) as box:
        for round_ in ("first", "second"):
            for path in (read, written):
                put(tmp_path / "files/draft", f"{round_}\n").rename(path)
            eventually(lambda: box.run(["cat", read, written]).text == f"{round_}\n" * 2)  # noqa: B023
        assert eventually(lambda: box.run(f"echo more >> {written}").exit_code == 0)
    assert written.read_text() == "second\nmore\n"
    box.undo()
    assert written.read_text() == "second\n"


@pytest.mark.parametrize("hidden", ["README", "private", "odd [name]*"])
def test_hiding_what_git_tracks_does_not_mislead_git(project, hidden):
    put(project / "private/deep/key", "dummy-key\n").chmod(0o755)
    put(project / "odd [name]*", "dummy-key\n")
    git(project, "add", "-A")
    git(project, "commit", "-qm", "Second")
    script = "git status --porcelain; echo x > new; git add -A; git commit -qm Third; git status --porcelain"
    assert output(script, "--hide", hidden) == ""
    assert git(project, "show", "--format=", "--name-status") == "A\tnew\n"
    assert git(project, "status", "--porcelain") == ""
    assert output(f"grep -rlE 'hello|dummy' '{hidden}' || true", "--hide", hidden) == ""


def test_an_absent_guarded_path_gets_no_placeholder(project):
    (project / ".git/hooks").rename(project.parent / "hooks")
    listing = "ls -A . .git"
    before = subprocess.run(listing, shell=True, capture_output=True, check=True).stdout
    with Sandbox({**LIVE, "files": {"hide": [".env", "secrets/key"]}}) as box:
        assert box.run(listing).stdout == before
        assert subprocess.run(listing, shell=True, capture_output=True, check=True).stdout == before


def test_a_writable_home_keeps_its_start_up_files_and_immures_state(project, home, monkeypatch):
    monkeypatch.delenv("IMMURE_HOME")
    names = {*IN_HOME, ".claude/settings.json"} - {".config/git"}  # That folder holds another of the names.
    for name in names:
        put(home / name, "# original\n")
    with Sandbox({"files": {"write": ["~"]}}) as box:
        assert box.run("echo new > ~/notes").exit_code == 0
        assert box.run("".join(f"echo >> ~/{name};" for name in names)).exit_code == 0
        assert box.run("ls -A ~/.local/state/immure").stdout == b""
        assert box.run("mv ~/.local ~/aside").exit_code != 0
    assert {(home / name).read_text() for name in names} == {"# original\n"}
    assert (home / "notes").read_text() == "new\n"
    assert os.listdir(home / ".local/state/immure/tasks")


def test_a_granted_link_works_by_both_names_and_shows_nothing_beside_it(project, tmp_path):
    put(tmp_path / "real/data/file")
    put(tmp_path / "real/beside")
    (tmp_path / "link").symlink_to("real/data")
    shown = output("cat ../link/file ../real/data/file; ls ../real", "--read", "../link")
    assert shown == "original\noriginal\ndata\n"


def test_a_link_in_the_workspace_does_not_lead_out(project, tmp_path):
    (project / "data").symlink_to(put(tmp_path / "private/key").parent)
    assert shell("cat data/key").returncode == 1
    refused = shell("cat data/key", "--read", "data")
    assert refused.returncode == 125
    assert f"grant {tmp_path}/private by its own name" in refused.stderr
    assert output("cat data/key", "--read", tmp_path / "private") == "original\n"


def test_a_single_file_can_be_granted(project, tmp_path):
    read, written = put(tmp_path / "files/read"), put(tmp_path / "files/written")
    put(tmp_path / "files/beside")
    script = f"cat {read} >> {written}; ls ../files; ! echo >> {read}"
    assert output(script, "--read", read, "--write", written) == "read\nwritten\n"
    assert (read.read_text(), written.read_text()) == ("original\n", "original\n" * 2)


def test_the_deepest_of_nested_grants_decides(project):
    (project / "a/b/c/d").mkdir(parents=True)
    script = "for each in . a a/b a/b/c a/b/c/d; do touch $each/new && echo $each; done; ! mv a aside"
    assert output(script, "--read", "a/b/c/d", "--write", "a/b/c", "--read", "a/b") == ".\na\na/b/c\n"


def test_reading_etc_shows_the_hosts_files_and_git_still_knows_the_user(project):
    assert shell("cat /etc/profile").returncode != 0
    shown = output("test -s /etc/profile; test ! -w /etc/profile; git config user.name", "--read", "/etc")
    assert shown == "Test User\n"


def test_a_grant_of_a_file_that_the_sandbox_has_its_own_of_shows_the_hosts(project):
    with open("/etc/hosts") as hosts:
        assert output("cat /etc/hosts", "--read", "/etc/hosts") == hosts.read() != output("cat /etc/hosts")


@pytest.mark.parametrize("flag", ["--read=/proc", "--write=/dev", "--read=/run", "--hide=/proc/cpuinfo"])
def test_the_sandboxs_own_folders_cannot_be_granted_or_hidden(project, flag):
    done = shell("true", flag)
    assert done.returncode == 125
    assert "a sandbox has its own /" in done.stderr


def test_hiding_a_link_hides_what_it_leads_to(project):
    put(project / "config/real")
    (project / "link").symlink_to("config/real")
    script = "cat link || cat config/real || { mv config aside && cat aside/real; }"
    assert output(script) == "original\n"
    assert shell(script, "--hide", "link").stdout == ""


def test_hiding_beats_a_deeper_grant(project):
    put(project / "private/deep/key")
    assert output("cat private/deep/key", "--read", "private/deep") == "original\n"
    assert output("ls -A private", "--read", "private/deep", "--hide", "private") == ""


def test_hiding_a_missing_path_is_allowed_but_a_list_in_one_flag_is_refused(project):
    (project / "dangling").symlink_to("nowhere")
    output("true", "--hide", "absent/file", "--hide", "dangling", "--hide", "README/beneath")
    done = shell("true", "--hide", "a.pem,b.pem")
    assert done.returncode == 125
    assert "give each on its own" in done.stderr


@pytest.mark.parametrize("name", ["two words", "a,b:c\\d 'e' [f]", "line\nbreak", "données", os.fsdecode(b"caf\xe9")])
def test_any_name_can_be_a_workspace_a_grant_or_hidden(tmp_path, name):
    folder, data = tmp_path / name, put(tmp_path / "data" / name)
    put(folder / name, "hidden\n")
    git(folder, "init", "-q")
    script = 'cat "$0"; cat "$1"; touch .envrc; git config branch.main.rebase true'
    done = immure("run", "--read", data, "--hide", name, "--", "sh", "-c", script, name, data, cwd=folder, text=False)
    assert (done.returncode, done.stdout) == (0, b"original\n"), done.stderr
    assert len(findings()) == 1
    assert git(folder, "config", "branch.main.rebase") == "true\n"


@pytest.mark.parametrize("closed", [".git", ".git/modules", "settings", "."])
def test_a_folder_that_an_earlier_command_closed_does_not_lift_a_guard_or_a_hide(project, closed):
    put(project / "settings/key", "dummy-token\n")
    git(project, "init", "-q", "--bare", ".git/modules/library")
    put(project / ".git/modules/library/config", "# original\n")
    policy = {"workspace": {"path": str(project)}, "files": {"hide": [str(project / "settings/key")]}}
    attempts = "cat settings/key; echo '[core] pager = x' >> .git/modules/library/config; echo : > .git/hooks/new"
    (project / closed).chmod(0)
    try:
        with Sandbox(policy) as box:
            assert os.geteuid() == 0, "only root can see past the folder's mode"
            assert box.run(f"chmod 700 {project / closed}; cd {project}; {attempts}").stdout == b""
    except PolicyError as error:
        assert f"chmod u+rx {project / closed}" in str(error.fix)
    finally:
        (project / closed).chmod(0o700)
    assert (project / ".git/modules/library/config").read_text() == "# original\n"
    assert not (project / ".git/hooks/new").exists()


def test_a_hooks_folder_that_an_included_file_names_is_guarded(project):
    put(project / "tools/hooks/pre-commit")
    put(project / "shared.gitconfig", "[core]\n\thooksPath = tools/hooks\n")
    output("touch tools/hooks/pre-push")
    git(project, "config", "include.path", "../shared.gitconfig")
    assert "held for review" in shell("echo : > tools/hooks/pre-push").stderr


def test_the_repositorys_hooks_folder_is_guarded_in_a_linked_worktree(project, tmp_path):
    linked = tmp_path / "linked"
    git(project, "worktree", "add", "-q", linked)
    put(linked / "tools/hooks/pre-commit")
    output("touch tools/hooks/pre-push", cwd=linked)
    git(project, "config", "core.hooksPath", "tools/hooks")
    assert "held for review" in shell("echo : > tools/hooks/pre-push", cwd=linked).stderr


def test_the_summary_names_a_deleted_setting_and_groups_held_files(project):
    (project / ".claude").mkdir()
    (project / ".claude/settings.json").write_text("{}")
    script = "rm .claude/settings.json; mkdir .husky; for n in 1 2 3 4 5 6; do echo x > .husky/hook$n; done"
    said = immure("run", "--", "sh", "-ec", script).stderr
    assert f"deleted the guarded file {project}/.claude/settings.json" in said
    assert f"{project}/.husky has 6 files held for review" in said
    assert "is run or trusted" not in said
