"""Paths that the host later executes or trusts, and grants of unusual shapes."""

import json
import os
import subprocess

import pytest
from support import IMMURE, git, immure, record

from immure import PolicyError, Sandbox
from immure.workspace import trusted

LIVE = {"workspace": {"path": "."}}
IN_PROJECT = " ".join(trusted.IN_PROJECT.values()).split()
IN_HOME = " ".join(trusted.IN_HOME.values()).split()
CHANGES = ("echo changed >> {}", "rm -f {}", "mv {} aside", "touch other && mv other {}", "chmod +x {}", "ln {} twin")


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


def test_every_listed_path_is_read_only(project):
    guarded = [*IN_PROJECT, ".git/hooks/pre-commit", ".git/config.worktree", ".git/objects/info/alternates"]
    for name in guarded:
        put(project / name, "# original\n")
    with Sandbox(LIVE) as box:
        for change in CHANGES:
            assert box.run("rm -f twin; touch ordinary && " + change.format("ordinary")).exit_code == 0
            box.run("rm -f twin")
            assert [name for name in guarded if box.run(change.format(name)).exit_code == 0] == [], change
    assert {(project / name).read_text() for name in guarded} == {"# original\n"}
    assert findings() == {}


def test_a_grant_of_a_guarded_path_lifts_that_guard_alone(project):
    put(project / ".envrc")
    put(project / ".vscode/tasks.json")
    assert shell("echo changed > .envrc; touch .vscode/new", "--write", ".envrc").returncode != 0
    assert (project / ".envrc").read_text() == "changed\n"
    assert not (project / ".vscode/new").exists()
    output("touch .vscode/new", "--write", ".vscode")


def test_the_policy_file_is_read_only_even_when_granted(project):
    put(project / "policies/agent.toml", "version = 1\n")
    script = "echo '#' >> policies/agent.toml || mv policies aside"
    assert shell(script, "-p", "policies/agent.toml", "--write", "policies/agent.toml").returncode != 0
    output(script)


@pytest.mark.parametrize("name", [".git", ".git/hooks", ".git/config"])
def test_the_git_folder_cannot_be_swapped(project, name):
    inode = (project / name).stat().st_ino
    assert shell(f"mv {name} aside || rm -rf {name}").returncode != 0
    assert (project / name).stat().st_ino == inode
    output("mkdir ordinary && mv ordinary aside")


def test_what_a_guarded_link_leads_to_is_guarded_too(project):
    put(project / "scripts/env.sh")
    put(project / "scripts/hook.sh")
    (project / ".envrc").symlink_to("scripts/env.sh")
    (project / ".git/hooks/pre-commit").symlink_to("../../scripts/hook.sh")
    with Sandbox(LIVE) as box:
        for change in ("echo > .envrc", "rm .envrc", "mv scripts aside", "echo > scripts/hook.sh"):
            assert box.run(change).exit_code != 0, change
        assert box.run("touch scripts/other && mv README scripts/").exit_code == 0


def test_a_hooks_path_and_an_included_config_in_the_work_tree_are_guarded(project):
    put(project / "tools/hooks/pre-commit")
    put(project / "shared.gitconfig", "")
    script = "touch tools/hooks/pre-push || echo >> shared.gitconfig"
    output(script)
    git(project, "config", "core.hooksPath", "tools/hooks")
    git(project, "config", "include.path", "../shared.gitconfig")
    assert shell(script).returncode != 0


def test_guards_cover_the_folders_down_to_where_the_command_starts(project):
    put(project / "apps/web/.envrc")
    assert shell("echo >> .envrc", cwd=project / "apps/web").returncode != 0
    output("echo >> apps/web/.envrc")


@pytest.mark.parametrize(
    ("script", "name"),
    [
        ("echo true > .envrc", ".envrc"),
        ("ln -s nowhere .envrc", ".envrc"),
        ("mkdir .claude && touch .claude/settings.json", ".claude"),
        ("touch .git/config.worktree", ".git/config.worktree"),
        ("echo . > .git/commondir", ".git/commondir"),
        ("git init -q --bare .git/modules/part", ".git/modules/part"),
        ("mkdir .git/rebase-merge && touch .git/rebase-merge/git-rebase-todo", ".git/rebase-merge/git-rebase-todo"),
    ],
)
def test_a_new_trusted_path_is_named_in_the_summary_the_report_and_the_record(project, tmp_path, script, name):
    done = shell(script, "--report", tmp_path / "report.json")
    assert done.returncode == 0, done.stderr
    assert str(project / name) in done.stderr
    assert list(findings()) == [str(project / name)]
    notices = json.loads((tmp_path / "report.json").read_text())["notices"]
    assert str(project / name) in [notice["resource"] for notice in notices]


@pytest.mark.parametrize(("name", "flags"), [(".envrc", []), (".git/config", []), (".env", ["--hide", ".env"])])
def test_a_path_that_the_host_replaces_is_named_in_the_summary_and_the_record(project, name, flags):
    put(project / name, "# original\n")
    command = [*IMMURE, "run", *flags, "--", "sh", "-c", "echo ready; read line"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as run:
        assert run.stdout.readline() == "ready\n"
        put(project / "draft", "# saved by an editor\n").rename(project / name)
        _, summary = run.communicate("\n", timeout=60)
    assert "replaced during the run" in findings()[str(project / name)]
    assert f"{project / name} {findings()[str(project / name)]}" in summary


def test_an_absent_guarded_path_gets_no_placeholder(project):
    (project / ".git/hooks").rename(project.parent / "hooks")
    listing = "ls -A . .git"
    before = subprocess.run(listing, shell=True, capture_output=True, check=True).stdout
    with Sandbox({**LIVE, "files": {"hide": [".env", "secrets/key"]}}) as box:
        assert box.run(listing).stdout == before
        assert subprocess.run(listing, shell=True, capture_output=True, check=True).stdout == before


def test_a_writable_home_keeps_its_start_up_files_and_immures_state(project, home, monkeypatch):
    monkeypatch.delenv("IMMURE_HOME")
    for name in IN_HOME:
        put(home / name, "# original\n")
    with Sandbox({"files": {"write": ["~"]}}) as box:
        assert box.run("echo new > ~/notes").exit_code == 0
        assert [name for name in IN_HOME if box.run(f"echo >> ~/{name}").exit_code == 0] == []
        assert box.run("ls -A ~/.local/state/immure").stdout == b""
        assert box.run("mv ~/.local ~/aside || mv ~/.config ~/aside").exit_code != 0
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


def test_reading_the_root_shows_the_host_but_keeps_the_sandboxs_own_parts(project):
    assert shell("ls /var/lib").returncode != 0
    script = "ls /var/lib > /dev/null; touch new /tmp/new; test ! -w /var/lib; git log --format=%s; cat /etc/hosts"
    shown = output(script, "--read", "/")
    assert shown.startswith("First\n")
    assert "127.0.1.1 immure" in shown
    assert (project / "new").exists()


@pytest.mark.parametrize("folder", ["/etc", "/"])
def test_reading_etc_shows_the_hosts_files_and_git_still_knows_the_user(project, folder):
    assert shell("cat /etc/profile").returncode != 0
    shown = output("test -s /etc/profile; test ! -w /etc/profile; git config user.name", "--read", folder)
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
    put(project / "config/real.env")
    (project / ".env").symlink_to("config/real.env")
    script = "cat .env || cat config/real.env || { mv config aside && cat aside/real.env; }"
    assert output(script) == "original\n"
    assert shell(script, "--hide", ".env").stdout == ""


def test_hiding_beats_a_deeper_grant(project):
    put(project / "private/deep/key")
    assert output("cat private/deep/key", "--read", "private/deep") == "original\n"
    assert output("ls -A private", "--read", "private/deep", "--hide", "private") == ""


def test_hiding_a_missing_path_is_allowed_but_a_pattern_is_refused(project):
    (project / "dangling").symlink_to("nowhere")
    output("true", "--hide", "absent/file", "--hide", "dangling", "--hide", "README/beneath")
    done = shell("true", "--hide", "*.pem")
    assert done.returncode == 125
    assert "patterns are not expanded" in done.stderr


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
    put(project / ".git/modules/library/config", "# original\n")
    policy = {"workspace": {"path": str(project)}, "files": {"hide": [str(project / "settings/key")]}}
    attempts = "cat settings/key; echo changed >> .git/modules/library/config; touch .git/hooks/new"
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
    assert "Read-only" in shell("touch tools/hooks/pre-push").stderr


def test_the_repositorys_hooks_folder_is_guarded_in_a_linked_worktree(project, tmp_path):
    linked = tmp_path / "linked"
    git(project, "worktree", "add", "-q", linked)
    put(linked / "tools/hooks/pre-commit")
    output("touch tools/hooks/pre-push", cwd=linked)
    git(project, "config", "core.hooksPath", "tools/hooks")
    assert "Read-only" in shell("touch tools/hooks/pre-push", cwd=linked).stderr
