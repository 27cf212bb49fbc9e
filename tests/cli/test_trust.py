"""A project's immure.toml is used only once the user has trusted its exact content."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support import IMMURE, git, immure
from support.profiles import call, write_profile
from support.terminal import Terminal

from immure import Policy
from immure.cli.project_policy import trusted_project_policy
from immure.errors import ImmureError, PolicyError

POLICY = """\
rules = ["rules.cedar"]
env.set = { FROM_PROJECT = "yes" }

[[network]]
host = "api.test"
secret = "TOKEN"
ca = "ca.pem"

[secrets.TOKEN]
from = { command = ["./token.sh"] }
optional = true
"""


@pytest.fixture
def file(project):
    (project / "rules.cedar").write_text("// No rules yet.\n")
    (project / "ca.pem").write_text("A certificate.\n")
    (project / "token.sh").write_text("echo dummy\n")
    (path := project / "immure.toml").write_text(POLICY)
    return path


@pytest.fixture
def simple(project):
    """A file with one visible effect, and an agent that runs its arguments in a shell."""
    write_profile("shell", '[program]\ncommand = ["sh", "-c"]')
    (path := project / "immure.toml").write_text('env.set = { FROM_PROJECT = "yes" }\n')
    return path


def states(capfd):
    return [json.loads(line)["state"] for line in call(capfd, "trust", "--list", "--json").out.splitlines()]


def test_trust_is_given_listed_and_withdrawn(file, project, capfd):
    (inner := project / "src").mkdir()
    assert "--yes" in call(capfd, "trust").err
    with pytest.raises(PolicyError, match="you have not trusted") as refusal:
        trusted_project_policy(str(inner))
    assert f"immure trust {file}" in refusal.value.fix
    assert call(capfd, "trust", "--yes", inner).status == 0
    assert (trusted_project_policy(str(inner)), states(capfd)) == (str(file), ["trusted"])
    file.unlink()
    with pytest.raises(PolicyError, match="is gone, and you had trusted it"):
        trusted_project_policy(str(inner))
    assert states(capfd) == ["gone"]
    assert call(capfd, "trust", "--withdraw").status == 0
    assert (trusted_project_policy(str(inner)), states(capfd)) == (None, [])


def test_a_file_above_the_project_is_not_its_own(project, capfd):
    (outer := project.parent / "immure.toml").write_text("")
    assert (trusted_project_policy(str(project)), capfd.readouterr().err) == (None, "")
    call(capfd, "trust", "--yes", outer)
    assert trusted_project_policy(str(project)) is None
    assert f"{outer} is not used" in capfd.readouterr().err


@pytest.mark.parametrize("name", ["immure.toml", "rules.cedar", "ca.pem", "token.sh"])
def test_a_change_to_it_or_to_what_it_pulls_in_ends_the_trust(file, project, capfd, name):
    call(capfd, "trust", "--yes")
    before = (project / name).read_text()
    (project / name).write_text(before + "\n")
    with pytest.raises(PolicyError, match=f"{name}.* has changed since|has changed since .*{name}"):
        trusted_project_policy(str(project))
    assert states(capfd) == ["changed"]
    (project / name).write_text(before)
    assert trusted_project_policy(str(project))


def test_a_named_path_that_becomes_a_link_ends_the_trust(project, home, capfd):
    (project / "immure.toml").write_text('secrets.T.from = "file:token"\nnetwork = [{ host = "a.test", secret = "T" }]')
    call(capfd, "trust", "--yes")
    (project / "token").write_text("dummy")
    assert trusted_project_policy(str(project))
    (project / "token").unlink()
    (project / "token").symlink_to(home / ".gitconfig")
    with pytest.raises(PolicyError, match=r"has changed since.*token"):
        trusted_project_policy(str(project))


def test_a_script_above_the_files_folder_is_covered_too(project, capfd):
    (inner := project / "web").mkdir()
    (inner / "immure.toml").write_text('approvals.notify = ["sh", "../tell.sh"]')
    (project / "tell.sh").write_text("true")
    call(capfd, "trust", "--yes", inner)
    assert trusted_project_policy(str(inner))
    (project / "tell.sh").write_text("false")
    with pytest.raises(PolicyError, match=r"has changed since.*tell\.sh"):
        trusted_project_policy(str(inner))


def test_the_account_has_what_comes_from_the_users_home(project, capfd):
    (project / "immure.toml").write_text(
        '[home]\ncopy = ["~/diary"]\ninstructions = ["~/a.md"]\nsettings."~/b.json".keys = ["*"]\n'
        'moved_by."~/diary" = "PLACE"\nfiles."~/c" = "text"\n'
    )
    copied, written = call(capfd, "trust").err.split("It gets copies of your files")[1].split("It writes")
    assert all(each in copied for each in ("~/diary", "~/a.md", "~/b.json", "$PLACE")) and "~/c" in written


def test_a_copy_elsewhere_is_not_trusted(file, project, tmp_path, capfd):
    call(capfd, "trust", "--yes")
    with pytest.raises(PolicyError, match="you have not trusted"):
        trusted_project_policy(str(shutil.copytree(project, tmp_path / "copy")))


def test_what_is_loaded_is_what_was_checked(file, project, capfd):
    call(capfd, "trust", "--yes")
    checked = trusted_project_policy(str(project))
    file.write_text('[[network]]\nhost = "*"')
    for profiles in ([], ["claude"]):
        hosts = [grant.host for grant in Policy.load(checked, profiles=profiles).network]
        assert ("api.test" in hosts, "*" in hosts) == (True, False)
    (project / "rules.cedar").write_text("// Other rules.\n")
    with pytest.raises(PolicyError, match=r"rules\.cedar changed while"):
        Policy.load(checked)


def test_the_account_has_what_only_another_environment_would_grant(file, project, capfd):
    more = '[[network]]\nurl_from = "HOOK"\nsecret = "CLOUD"\n[secrets.CLOUD]\nfrom = "env:CLOUD"\noptional = true'
    file.write_text(POLICY.replace('"yes"', '"\\u001b[2J"') + more)
    account = call(capfd, "trust").err
    for expected in ("$HOOK", "CLOUD  from env:CLOUD", "runs on the host, outside any wall", f"by {project}/ca.pem"):
        assert expected in account
    assert f"It can change and destroy\n  {project}" in account
    assert "FROM_PROJECT  \\x1b[2J" in account


def test_the_account_counts_a_profiles_rules_and_spells_out_the_files_own(project, capfd):
    write_profile("api", '[[network]]\nhost = "api.test"\nallow = ["GET /a", "GET /b", "GET /c", "GET /d"]')
    (project / "immure.toml").write_text('profiles = ["api"]\n[[network]]\nhost = "api.test"\nallow = ["delete /**"]')
    assert "api.test:80,443  DELETE /**, 4 kinds of request that a profile lists" in call(capfd, "trust").err


def test_a_broken_file_or_store_is_never_taken_for_trust(file, project, capfd):
    call(capfd, "trust", "--yes")
    [stored] = Path(os.environ["IMMURE_HOME"], "trusted").iterdir()
    stored.write_text(json.dumps({**json.loads(stored.read_text()), "format": 2}))
    with pytest.raises(ImmureError, match="unknown format 2"):
        trusted_project_policy(str(project))
    assert call(capfd, "trust", "--withdraw").status == 0
    file.write_text('profiles = ["no-such"]')
    assert (call(capfd, "trust", "--yes").status, states(capfd)) == (1, [])
    file.unlink()
    os.mkfifo(file)
    assert "not a regular file" in call(capfd, "trust", "--yes").err


@pytest.mark.suite("system")
@pytest.mark.parametrize(
    ("answer", "output", "trusted"),
    [
        ("y", "got:yes", ["trusted"]),
        pytest.param("n", r"got:\r", [], marks=pytest.mark.slow),
        pytest.param("", "nothing ran", [], marks=pytest.mark.slow),
    ],
)
def test_an_agent_asks_on_a_terminal(simple, capfd, answer, output, trusted):
    with Terminal([*IMMURE, "agent", "shell", "--", "echo got:$FROM_PROJECT"]) as terminal:
        terminal.expect(r"(?s)FROM_PROJECT  yes.*Trust it\? .*: ")
        terminal.type(f"{answer}\n")
        terminal.expect(output)
        assert terminal.wait() == (0 if answer else 125)
    assert states(capfd) == trusted


@pytest.mark.suite("system")
def test_an_agent_can_neither_change_the_file_nor_its_trust(simple, project, capfd):
    call(capfd, "trust", "--yes")
    before, state = simple.read_text(), os.environ["IMMURE_HOME"]
    script = (
        f"echo $FROM_PROJECT > control; echo '# more' >> immure.toml; rm -rf {state}/trusted; "
        "mkdir src; echo > src/immure.toml"
    )
    immure("agent", "shell", "--", script)
    assert (project / "control").read_text() == "yes\n"
    assert (simple.read_text(), (project / "src/immure.toml").exists(), states(capfd)) == (before, False, ["trusted"])


@pytest.mark.suite("system")
def test_an_agent_can_switch_to_a_branch_with_another_file_which_is_then_not_trusted(simple, project, capfd):
    git(project, "add", "-A")
    git(project, "commit", "-qm", "Add the policy")
    git(project, "branch", "earlier")
    earlier = simple.read_text()
    simple.write_text("")
    git(project, "commit", "-qam", "Empty the policy")
    call(capfd, "trust", "--yes")
    done = immure("agent", "shell", "--", "git switch -q earlier && git status --short")
    assert (done.returncode, done.stdout, simple.read_text(), states(capfd)) == (0, "", earlier, ["changed"])


@pytest.mark.slow
def test_a_file_that_is_named_stays_read_only_since_nothing_checks_it(simple, capfd):
    call(capfd, "trust", "--yes")
    assert immure("agent", "shell", "-p", "immure.toml", "--", "rm immure.toml").returncode and simple.exists()
    assert immure("agent", "shell", "--", "rm immure.toml").returncode == 0
    assert "is gone, and you had trusted it" in immure("agent", "shell", "--", "true").stderr


@pytest.mark.slow
def test_run_never_loads_it_and_a_headless_agent_says_how_to_trust_it(simple, capfd):
    refused = immure("agent", "shell", "--", "echo ran")
    assert (refused.returncode, refused.stdout, "immure trust" in refused.stderr) == (125, "", True)
    assert immure("agent", "shell", "-p", "/dev/null", "--", "echo got:$FROM_PROJECT").stdout == "got:\n"
    call(capfd, "trust", "--yes")
    assert immure("run", "--", "sh", "-c", "echo got:$FROM_PROJECT").stdout == "got:\n"
