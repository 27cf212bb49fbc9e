"""git inside a sandbox, and what it leaves in the host's repository."""

import os
import signal
import subprocess

import pytest
from support import IMMURE, git, immure, record

COMMIT = "echo new > added && git add -A && git commit -qm Inside"


def shell(script, *flags, **options):
    return immure("run", *flags, "--", "sh", "-ec", script, **options)


def output(script, *flags, **options):
    done = shell(script, *flags, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def names(folder):
    return sorted(str(path) for path in folder.rglob("*"))


def trusted_files(folder):
    common = folder / git(folder, "rev-parse", "--git-common-dir").strip()
    return {path: path.read_bytes() for path in (common / "config", *(common / "hooks").iterdir())}


@pytest.fixture
def clone(project, tmp_path):
    git(tmp_path, "clone", "-q", project, "clone")
    return tmp_path / "clone"


@pytest.fixture
def worktree(project, tmp_path):
    git(project, "worktree", "add", "-q", tmp_path / "linked")
    return tmp_path / "linked"


@pytest.fixture
def submodule(project, clone):
    git(project, "-c", "protocol.file.allow=always", "submodule", "add", "-q", clone, "libs/part")
    git(project, "commit", "-qm", "Add a submodule")
    return project / "libs/part"


@pytest.fixture
def bare(tmp_path):
    git(tmp_path, "init", "-q", "--bare", "remote.git")
    return tmp_path / "remote.git"


@pytest.mark.parametrize("ending", ["exit", "SIGKILL"])
def test_git_status_is_the_same_before_during_and_after_a_run(project, ending):
    (project / ".envrc").write_text("true\n")
    (project / ".env").write_text("DUMMY=1\n")
    (project / "README").write_text("edited\n")

    def state():
        return git(project, "status", "--porcelain", "--ignored"), names(project)

    before = state()
    script = "git status --porcelain --ignored; echo ready; read line"
    command = [*IMMURE, "run", "--hide", ".env", "--hide", "absent", "--", "sh", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run:
        inside = ""
        while (line := run.stdout.readline()) not in ("ready\n", ""):
            inside += line
        assert inside.replace("!! .env\n", "") == before[0].replace("?? .env\n", "")
        assert state() == before
        if ending == "SIGKILL":
            run.kill()
        run.communicate("\n", timeout=60)
    assert run.returncode == (-signal.SIGKILL if ending == "SIGKILL" else 0)
    assert state() == before


@pytest.mark.parametrize("layout", ["clone", "worktree", "submodule"])
def test_a_commit_is_made_under_the_users_name_and_changes_no_hook_or_config(layout, request):
    folder = request.getfixturevalue(layout)
    before = trusted_files(folder)
    done = shell(COMMIT, cwd=folder)
    assert done.returncode == 0, done.stderr
    assert git(folder, "log", "-1", "--format=%s, %an <%ae>") == "Inside, Test User <user@example.com>\n"
    assert git(folder, "status", "--porcelain") == ""
    assert trusted_files(folder) == before
    assert not [entry for entry in record() if entry["operation"] in ("notice.guard", "notice.git")]


@pytest.mark.parametrize("layout", ["clone", "worktree", "submodule"])
def test_a_hook_is_held_in_any_layout_unless_it_is_granted(layout, request):
    folder = request.getfixturevalue(layout)
    hooks = folder / git(folder, "rev-parse", "--git-path", "hooks").strip()
    assert "held for review" in shell(f"echo : > {hooks}/pre-push", cwd=folder).stderr
    assert not os.path.lexists(hooks / "pre-push")
    output(f"echo : > {hooks}/pre-push", "--write", hooks, cwd=folder)
    assert (hooks / "pre-push").exists()


def test_a_submodule_can_be_committed_to_from_its_superproject(project, submodule):
    output(f"(cd libs/part && {COMMIT}) && git commit -qam Bump")
    assert git(submodule, "log", "-1", "--format=%s") == "Inside\n"
    assert git(project, "status", "--porcelain") == ""


def test_a_linked_worktree_does_not_see_the_main_ones_files(project, worktree):
    assert shell(f"cat {project}/README", cwd=worktree).returncode != 0
    assert output(f"cat {project}/README", "--read", project, cwd=worktree) == "hello\n"


def test_pruning_inside_keeps_a_worktree_that_is_out_of_sight(project, worktree):
    shell("git worktree prune")
    assert git(worktree, "log", "--format=%s") == "First\n"


def test_branching_stashing_rebasing_and_packing_work(project):
    output(
        f"git switch -qc topic; {COMMIT}; echo more >> README; git stash -q; git switch -q main; git stash pop -q; "
        "git commit -qam Second; git rebase -q main topic; git branch -m topic renamed; git tag v1; git gc -q"
    )
    assert git(project, "log", "--format=%s", "renamed") == "Inside\nSecond\nFirst\n"
    git(project, "fsck")


def test_remote_add_and_push_u_reach_the_hosts_config(project, bare):
    done = shell(f"git remote add origin {bare} && git push -qu origin main", "--write", bare)
    assert done.returncode == 0, done.stderr
    assert git(bare, "log", "--format=%s", "main") == "First\n"
    assert git(project, "remote", "get-url", "origin") == f"{bare}\n"
    assert git(project, "rev-parse", "--abbrev-ref", "@{upstream}") == "origin/main\n"
    assert f"now has the remote origin at {bare}" in done.stderr
    assert {entry["decision"] for entry in record() if entry["operation"] == "git.config"} == {"allow"}


def test_a_remote_in_the_project_is_kept_and_its_hooks_are_held(project):
    script = "git init -q --bare own.git; echo : > own.git/hooks/update; git remote add own $PWD/own.git"
    done = shell(f"{script}; git push -qu own main")
    assert git(project / "own.git", "log", "--format=%s", "main") == "First\n", done.stderr
    assert git(project, "remote") == "own\n"
    assert not os.path.lexists(project / "own.git/hooks/update")


def test_a_remote_in_a_folder_whose_hooks_nobody_guards_is_held(project, bare):
    kept = f"{os.environ['IMMURE_HOME']}/homes/kept"
    done = shell(f"git remote add odd {kept}/own.git; git remote add plain {bare}", "--home", "kept")
    assert "remote.odd.url" in done.stderr
    assert git(project, "config", "--get-regexp", "url") == f"remote.plain.url {bare}\n"


def test_a_key_that_names_a_command_is_held_and_works_inside(project):
    before = (project / ".git/config").read_bytes()
    done = shell("git config core.pager dummy-pager && git config core.pager")
    assert done.stdout == "dummy-pager\n"
    assert (project / ".git/config").read_bytes() == before
    assert "core.pager" in done.stderr
    output("echo '[core] pager = dummy-pager' >> .git/config", "--write", ".git/config")
    assert git(project, "config", "core.pager") == "dummy-pager\n"


@pytest.mark.parametrize("mode", ["live", "readonly"])
def test_a_password_in_a_remotes_url_is_not_shown_and_not_lost(project, mode):
    git(project, "remote", "add", "origin", "https://me:dummy-password@git.test/a.git")
    shown = output("git config branch.main.remote origin || true; cat .git/config", "--workspace", mode)
    assert "https://git.test/a.git" in shown
    assert "dummy-password" not in shown
    assert "dummy-password" in git(project, "remote", "get-url", "origin")


@pytest.mark.parametrize("pointer", ["file", "link", "another's worktree"])
def test_a_rewritten_git_file_does_not_gain_another_repository(project, worktree, tmp_path, pointer):
    folder = tmp_path / "plain"
    folder.mkdir()
    rewrite = {
        "file": f"echo 'gitdir: {project}/.git' > .git",
        "link": f"ln -s {project}/.git .git",
        "another's worktree": f"echo 'gitdir: {project}/.git/worktrees/linked' > .git",
    }
    assert "held for review: .git" in shell(rewrite[pointer], cwd=folder).stderr
    assert immure("apply", "last", "--guarded").returncode == 0
    done = shell("git log --format=%s", cwd=folder)
    assert done.stdout == ""
    assert "is not granted" in done.stderr
    assert output("git log --format=%s", "--read", project / ".git", cwd=folder) == "First\n"


def test_a_forged_worktree_folder_does_not_gain_another_repository(project, tmp_path):
    forged = tmp_path / "plain/worktrees/forged"
    forged.mkdir(parents=True)
    folder = tmp_path / "plain"
    (folder / ".git").write_text(f"gitdir: {forged}\n")
    (forged / "HEAD").write_text("ref: refs/heads/main\n")
    (forged / "gitdir").write_text(f"{folder}/.git\n")
    (forged / "commondir").write_text(f"{project}/.git\n")
    assert git(folder, "log", "--format=%s") == "First\n"
    assert shell(f"git log --format=%s || cat {project}/.git/HEAD", cwd=folder).stdout == ""


def test_a_worktrees_git_file_cannot_be_rewritten(worktree):
    before = (worktree / ".git").read_text()
    for script in ("echo 'gitdir: /' > .git", "rm .git; echo 'gitdir: /' > .git", "mv .git aside; ln -s / .git"):
        assert "held for review: .git" in shell(script, cwd=worktree).stderr
    assert (worktree / ".git").read_text() == before


@pytest.mark.parametrize(
    ("heading", "email"),
    [
        ("include", "work@example.com"),
        ('includeIf "gitdir:{project}/"', "work@example.com"),
        ('includeIf "gitdir:project/.git"', "work@example.com"),
        ('includeIf "gitdir:**/project/"', "work@example.com"),
        ('includeIf "gitdir:{project}/**/.git"', "work@example.com"),
        ('includeIf "gitdir:/*/.git"', "user@example.com"),
        ('includeIf "gitdir/i:PROJECT/"', "work@example.com"),
        ('includeIf "gitdir:~/elsewhere/"', "user@example.com"),
        ('includeIf "hasconfig:remote.*.url:https://work.test/**"', "work@example.com"),
        ('includeIf "hasconfig:remote.*.url:https://other.test/**"', "user@example.com"),
        ('includeIf "onbranch:main"', "work@example.com"),
        ('includeIf "onbranch:release/"', "user@example.com"),
    ],
)
def test_the_identity_follows_includes_as_it_does_outside(project, home, heading, email):
    git(project, "remote", "add", "origin", "https://work.test/team/a.git")
    (home / "work.inc").write_text("[user]\n\temail = work@example.com\n")
    with (home / ".gitconfig").open("a") as config:
        config.write(f"[{heading.format(project=project)}]\n\tpath = ~/work.inc\n")
    assert output("git config user.email") == git(project, "config", "user.email") == f"{email}\n"


def test_helpers_and_tokens_stay_outside(project, home):
    with (home / ".gitconfig").open("a") as config:
        config.write(
            "[credential]\nhelper = dummy-helper\n[github]\ntoken = dummy-token\n"
            "[alias]\nst = status\nup = !dummy-upload\n"
        )
    shown = output(f"{COMMIT}; git config --list")
    assert "alias.st=status" in shown
    assert "dummy" not in shown
    assert "dummy-token" in output("git config --list", "--read", home / ".gitconfig")


@pytest.mark.parametrize("place", [".config/git/ignore", "my ignores"])
def test_the_global_ignore_file_applies(project, home, place):
    (project / "notes.private").touch()
    assert output("git status --porcelain") == "?? notes.private\n"
    os.makedirs((home / place).parent, exist_ok=True)
    (home / place).write_text("*.private\n")
    if place == "my ignores":
        git(project, "config", "--global", "core.excludesFile", f"~/{place}")
    assert output("git status --porcelain") == ""
