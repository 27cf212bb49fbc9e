"""The credential files of a project show stand-ins, and keep their real values whatever is written to them."""

import os

import pytest
from support import eventually, git, immure, slow_elsewhere
from support.machines import behind
from support.reviewing import do, outside
from support.servers import Http

from immure import PolicyError, Sandbox, Task

ENV = "PORT=3000\nDATABASE_URL=postgres://app:dummy-secret@db.test/app\nAPI_TOKEN=dummy-secret-token\n"
FILES = {
    ".env": ENV,
    "apps/api/.env.local": ENV,
    ".npmrc": "registry=https://registry.example.com/\n//registry.example.com/:_authToken=dummy-secret\n",
    "deploy.pem": "-----BEGIN PRIVATE KEY-----\ndummy-secret\n-----END PRIVATE KEY-----\n",
    "infra/terraform.tfstate": '{"version": 4, "resources": [{"password": "dummy-secret"}]}',
}


@pytest.fixture
def secrets(project):
    for name, text in FILES.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text)
    outside("git init -q nested; git -C nested remote add origin https://me:dummy-secret@git.test/a.git")
    return project


@pytest.fixture
def live(secrets, wall):
    return lambda mode="live", **more: Sandbox({**behind(wall), "workspace": {"path": secrets, "mode": mode}, **more})


@pytest.mark.parametrize("mode", ["live", "readonly"])
def test_no_secret_can_be_read_and_the_rest_stays(live, mode):
    with live(mode) as box:
        assert box.run("grep -r dummy-secret .").text == ""
        assert do(box, "cat 0<> .env" if mode == "live" else "cat .env").startswith(
            "PORT=3000\nDATABASE_URL=postgres://app:immure_stand_in_"
        )
        assert b"dummy-secret" not in box.files.read(".env")
        assert do(box, "git -C nested remote get-url origin") == "https://git.test/a.git\n"
    with live(mode, files={"read": [".env"]}) as box:
        assert box.run("grep -rl dummy-secret .").text == "./.env\n"


def test_the_files_are_named_once(secrets):
    first, second = (immure("run", "--", "true").stderr for _ in range(2))
    assert all(name in first for name in (*FILES, "nested/.git/config", "--secret NAME=HOST"))
    assert "stand-in" not in second


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("echo NEW=1 >> .env", ENV + "NEW=1\n"),
        ("sed -i s/3000/4000/ .env", ENV.replace("3000", "4000")),
        ("cp .env saved; echo A=1 > .env; cat saved >> .env", f"A=1\n{ENV}"),
        ("cp .env saved; rm .env; mv saved .env", ENV),
        ("mv .env .env.bak; mv .env.bak .env", ENV),
        ("git stash -qu; test ! -e .env; git stash pop -q", ENV),
        ("sed -i 's/^API_TOKEN=.*/API_TOKEN=typed/' .env", ENV.replace("dummy-secret-token", "typed")),
        ("sed -i s/API_TOKEN=/PORT=/ .env", ENV),
    ],
)
@slow_elsewhere
def test_a_write_never_replaces_a_real_value_with_its_stand_in(live, secrets, script, expected):
    with live() as box:
        do(box, script)
        assert box.run("grep -r dummy-secret .").text == ""
    assert (secrets / ".env").read_text() == expected


@pytest.mark.parametrize(
    "script",
    [
        "mv .env notes",
        "ln .env notes",
        "git add -f .env; git commit -qm Tracked",
        "mkdir node_modules; mv apps node_modules",
        "mv nested/.git nested/x; rm -r nested/x/HEAD nested/x/refs",
        "chmod 100 apps/api",
    ],
)
def test_one_run_cannot_prepare_a_secret_for_the_next(secrets, script):
    assert immure("run", "--", "sh", "-ec", script).returncode == 0
    done = immure("run", "--", "sh", "-c", "cat apps/api/.env.local; chmod -R u+rwX .; grep -r dummy-secret .")
    assert "dummy-secret" not in done.stdout
    outside("chmod -R u+rwX .")


@slow_elsewhere
def test_it_follows_the_hosts_saves(live, secrets):
    with live() as box:
        for script in ("sed -i s/3000/4001/ .env", "echo 'X=4002' >> .env", "rm .env; sleep 0.2; echo X=4003 > .env"):
            outside(f"{script}; echo SECOND_TOKEN=dummy-secret >> .env; cp .env .env.new")
            eventually(lambda: box.run("cat .env .env.new").text.count("SECOND_TOKEN=immure_stand_in") >= 2)
            eventually(lambda: script.partition("400")[2][0] in box.run("grep -o '400[123]' .env").text)  # noqa: B023
            eventually(lambda: box.run("grep -r dummy-secret .").text == "")


@slow_elsewhere
def test_a_credential_file_that_the_host_adds_at_any_depth_gets_stand_ins(live, secrets):
    with live() as box:
        outside("mkdir -p new/deep/er; cd new/deep/er; echo API_TOKEN=dummy-secret | tee .env > notes")
        eventually(lambda: "immure_stand_in" in box.run("cat new/deep/er/.env").text)
        assert "dummy-secret" in box.run("cat new/deep/er/notes").text


@slow_elsewhere
def test_a_key_that_the_run_makes_is_its_own_to_read(live, secrets):
    with live() as box:
        assert do(box, "echo TOKEN=made-inside > .env.test; cat .env.test") == "TOKEN=made-inside\n"
    assert (secrets / ".env.test").read_text() == "TOKEN=made-inside\n"


def test_a_tracked_file_and_a_packages_own_are_shown_as_they_are(secrets):
    outside("git add -f deploy.pem; mkdir -p node_modules/x; cp .env node_modules/x/.env")
    shown = immure("run", "--", "sh", "-c", "grep -rl dummy-secret . | sort").stdout
    assert shown == "./deploy.pem\n./node_modules/x/.env\n"


def test_another_name_for_the_file_has_stand_ins_too(secrets):
    os.link(secrets / ".env", secrets / "backup")
    assert "immure_stand_in" in immure("run", "--", "cat", "backup").stdout


def test_in_review_an_edit_is_held_with_the_real_values(secrets):
    with Sandbox({"workspace": {"mode": "review"}}) as box:
        assert "dummy-secret" not in do(box, "sed -i s/3000/4000/ .env; mv apps services; cat .env services/api/.env*")
    assert (secrets / ".env").read_text() == ENV
    box.apply()
    assert (secrets / ".env").read_text() == ENV.replace("3000", "4000")
    assert (secrets / "services/api/.env.local").read_text() == ENV


def test_a_child_cannot_lift_its_parents_stand_ins_or_guards(secrets):
    (secrets / ".vscode").mkdir()
    with Task({"workspace": {"path": secrets}}) as task:
        for files in ({"read": [secrets / ".env"]}, {"write": [secrets / ".vscode"]}):
            with pytest.raises(PolicyError, match="the policy above it has"):
                task.delegate({"files": files})
        child = task.delegate({"files": {"read": [secrets / "apps"]}}).sandbox()
        assert "immure_stand_in" in do(child, f"cat {secrets}/apps/api/.env.local")


def test_a_secret_in_dotenv_works_at_its_host_by_its_stand_in(secrets):
    with Http() as server:
        script = f'. ./.env; curl -s -H "Authorization: Bearer $API_TOKEN" http://localhost:{server.port}/; cat .env'
        done = immure("run", "--secret", f"API_TOKEN=localhost:{server.port}", "--", "sh", "-c", script)
    assert [request.headers["authorization"] for request in server.requests] == ["Bearer dummy-secret-token"], done
    assert "dummy-secret" not in done.stdout + done.stderr + git(secrets, "status")


@pytest.mark.parametrize(
    ("script", "is_lost"),
    [
        ("mv .env env.off", True),
        ("cp .env .env.bak; echo PORT=1 > .env", True),
        ("mv .env .env.off", False),
        ("echo MORE=1 >> .env", False),
    ],
)
def test_the_summary_says_when_a_real_secret_has_gone(project, script, is_lost):
    (project / ".env").write_text(ENV)
    assert (".env lost real secrets" in immure("run", "--", "sh", "-ec", script).stderr) == is_lost
    assert ".env" in immure("log", "last", "--files").stdout
    assert immure("undo", "last").returncode == 0
    assert (project / ".env").read_text() == ENV
    assert ".env" in immure("log", "last", "--files").stdout


def test_an_edit_that_would_lose_a_secret_needs_the_separate_yes(project):
    (project / ".env").write_text(ENV)
    immure("run", "--", "sed", "-i", "s/API_TOKEN=/OTHER=/", ".env")
    immure("apply", "last")
    assert (project / ".env").read_text() == ENV
    assert immure("apply", "last", "--guarded").returncode == 0
    assert "OTHER=immure_stand_in" in (project / ".env").read_text()


def test_staged_guesses_do_not_show_a_file(project):
    (project / ".env").write_text("DB_PASSWORD=dummy\n")
    immure("run", "--", "sh", "-ec", "echo DB_PASSWORD=dummy > guess; git add guess")
    assert "dummy" not in immure("run", "--", "cat", ".env").stdout
    git(project, "add", ".env")
    assert "dummy" in immure("run", "--", "cat", ".env").stdout


def test_hiding_an_untracked_file_does_not_break_git_add(project):
    for name in ("my notes", "shown"):
        (project / name).write_text("text\n")
    done = immure("run", "--hide", "my notes", "--", "sh", "-ec", "git add -A; git status --short")
    assert (done.returncode, done.stdout) == (0, "A  shown\n"), done.stderr
