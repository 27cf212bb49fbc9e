"""`immure agent`, with a shell in the place of an agent. tests/agents has the real ones."""

import json
import os
import shutil

import pytest
from support import git, immure, record
from support.profiles import call, write_profile
from support.servers import Http

from immure import Policy, PolicyError, cli

SHELL = '[program]\ncommand = ["sh", "-c"]\n'
WITH_A_KEY = f"""{SHELL}keys = ["MODEL_KEY"]
without_key = "ask Ada for one"
keyless = ["true"]

[[network]]
url_from = "MODEL_URL"
secret = "MODEL_KEY"

[secrets.MODEL_KEY]
from = "env:MODEL_KEY"
optional = true
"""


@pytest.fixture
def started(monkeypatch, capfd):
    """A function that returns the policy and the command which `immure agent` would run."""
    calls = []
    monkeypatch.setattr("immure.cli.commands.agent.run", lambda policy, command, _: calls.append((policy, command)))

    def start(*arguments):
        done = call(capfd, "agent", *arguments)
        assert done.status == 0, done.err
        return calls.pop()

    write_profile("shell", SHELL)
    return start


def test_a_profile_of_the_users_own_starts_with_its_key_lent_and_keeps_its_home(project, monkeypatch):
    write_profile("mine", WITH_A_KEY)
    script = 'curl -sH "x-api-key: $MODEL_KEY" "$MODEL_URL"; echo "$MODEL_KEY" "$@" >> ~/seen; cat ~/seen; exit 7'
    with Http(b"") as model:
        monkeypatch.setenv("MODEL_KEY", "the-real-key")
        monkeypatch.setenv("MODEL_URL", model.url("127.0.0.1"))
        runs = [immure("agent", "mine", "--time", "1m", "--", script, "sh", "--time", "--") for _ in range(2)]
    assert [each.returncode for each in runs] == [7, 7]
    assert [each.headers["x-api-key"] for each in model.requests] == ["the-real-key"] * 2
    assert runs[0].stdout.endswith(" --time --\n")
    assert runs[1].stdout == runs[0].stdout * 2
    assert "the-real-key" not in runs[1].stdout
    assert record()[0]["policy"]["agent"] == "mine"


@pytest.mark.slow
def test_it_ends_as_run_does(project, tmp_path):
    write_profile("shell", SHELL)
    options = ["--workspace", "review", "--report", tmp_path / "report.json"]
    done = immure("agent", "shell", *options, "--", "echo new > README; getent hosts absent.test")
    assert "fix: --allow absent.test" in done.stderr
    assert "changes are held for review: 1 modified" in done.stderr
    assert json.loads((tmp_path / "report.json").read_text())["exit_code"] == done.returncode == 2


def test_a_home_belongs_to_one_agent_and_one_project(project, tmp_path, started, monkeypatch):
    def home_in(folder, *arguments):
        monkeypatch.chdir(folder)
        return started(*arguments or ["shell"])[0].files.home

    write_profile("other", SHELL)
    (project / "sub").mkdir()
    (tmp_path / "link").symlink_to(project)
    git(project, "worktree", "add", tmp_path / "tree")
    twin = shutil.copytree(project, tmp_path / "elsewhere/project")
    (odd := tmp_path / os.fsdecode(b"an odd name \xff" * 10)).mkdir()
    usual = home_in(project)
    assert usual.startswith("shell-project-")
    assert home_in(project / "sub") == home_in(tmp_path / "link") == usual
    assert home_in(project, "shell", "--workspace", "review") == usual
    others = [home_in(twin), home_in(tmp_path / "tree"), home_in(odd), home_in(project, "other")]
    others.append(home_in(project, "shell", "--workspace", "empty"))
    assert len({usual, *others}) == 6
    assert all(Policy.from_dict({"files": {"home": str(name)}}) for name in others)
    assert home_in(project, "shell", "--home", "chosen") == "chosen"


def test_another_agents_profile_adds_grants_and_does_not_take_over(project, started):
    policy, command = started("shell", "--profile", "gemini", "--", "true")
    assert (policy.agent, command) == ("shell", ["sh", "-c", "true"])
    assert [grant.host for grant in policy.network] == ["generativelanguage.googleapis.com"]


def test_a_profile_can_build_on_a_built_in_agent(project, started, monkeypatch, capfd):
    write_profile("mine", 'profiles = ["gemini"]\nprogram.command = ["echo", "--fast"]')
    assert "export GEMINI_API_KEY" in call(capfd, "agent", "mine").err
    monkeypatch.setenv("GEMINI_API_KEY", "dummy")
    assert started("mine", "--", "hello")[1] == ["echo", "--fast", "hello"]


@pytest.mark.parametrize(
    ("agent", "variables", "hosts"),
    [
        ("claude", {"ANTHROPIC_API_KEY": "k"}, {"api.anthropic.com": ["ANTHROPIC_API_KEY"]}),
        ("codex", {"OPENAI_API_KEY": "k", "OPENAI_BASE_URL": "https://a.test/v1"}, {"a.test": ["OPENAI_API_KEY"]}),
        ("opencode", {"OPENROUTER_API_KEY": "k", "OPENAI_API_KEY": ""}, {"openrouter.ai": ["OPENROUTER_API_KEY"]}),
        ("aider", {"OLLAMA_API_BASE": "http://127.0.0.1:11434"}, {"127.0.0.1": []}),
    ],
)
def test_an_agent_gets_only_the_hosts_that_it_needs(agent, variables, hosts, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert {grant.host: list(grant.secret) for grant in Policy.load(profiles=[agent]).network} == hosts


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["cluade"], "did you mean `claude`?\n  fix: choose aider, claude, codex, gemini, opencode, or write"),
        (["../x"], "there is no agent `../x`"),
        (["grants"], "fix: add it to an agent, as in `immure agent claude --profile grants`"),
        (
            ["absent"],
            "`no-such-agent` is not on your PATH, and immure runs your own copy of it\n  fix: install it: a b",
        ),
        (["mine"], "mine has no key for its model\n  fix: export MODEL_KEY, which immure lends without showing it; or"),
        (["mine", "-p", "Fix the tests"], "`immure agent mine -- -p PROMPT`"),
    ],
)
def test_what_cannot_start_says_what_to_do(arguments, said, project, capfd):
    write_profile("grants", "")
    write_profile("absent", 'program = { command = ["no-such-agent"], install = "a b" }')
    write_profile("mine", WITH_A_KEY)
    done = call(capfd, "agent", *arguments)
    assert done.status == 125
    assert said in done.err


@pytest.mark.parametrize("stray", ["--resume", "a prompt"])
def test_the_agents_own_arguments_need_the_dashes(stray, capfd):
    with pytest.raises(SystemExit, match="125"):
        cli.main(["agent", "claude", stray])
    assert "the agent's own arguments go after `--`" in capfd.readouterr().err


@pytest.mark.parametrize("arguments", [["--", "--version"], ["--", "true"], ["--env", "MODEL_KEY=local"]])
def test_some_starts_need_no_secret(arguments, project, started):
    write_profile("mine", WITH_A_KEY)
    assert not started("mine", *arguments)[0].secrets


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ('program = "sh"', "program: expected a table"),
        ('program.command = "sh"', "program.command: expected a list"),
        ('program.command = [""]', "the program's name is empty"),
        ('program.comand = ["sh"]', "did you mean `command`"),
    ],
)
def test_a_malformed_program_is_refused(table, said):
    write_profile("mine", table)
    with pytest.raises(PolicyError, match=said):
        Policy.load(profiles=["mine"])


@pytest.mark.slow
def test_a_quiet_host_is_refused_and_recorded_and_named_only_after_a_failure(project):
    write_profile("shell", f'quiet_hosts = ["*.quiet.test"]\n{SHELL}')
    look_ups = "getent hosts a.quiet.test || getent hosts loud.test"
    good = immure("agent", "shell", "--", f"{look_ups} || true")
    rules = {entry["resource"]: entry["rule"] for entry in record() if entry.get("decision") == "deny"}
    assert rules == {"a.quiet.test": "network.quiet", "loud.test": "network.unlisted"}
    assert ("quiet.test" in good.stderr, "--allow loud.test" in good.stderr) == (False, True)
    assert 'host = "a.quiet.test"' not in immure("suggest", "last").stdout
    assert "--allow a.quiet.test" in immure("agent", "shell", "--", look_ups).stderr


@pytest.mark.slow
def test_nobody_is_asked_about_a_quiet_host_and_a_grant_still_opens_it(project):
    write_profile("shell", f'quiet_hosts = ["*.quiet.test"]\n{SHELL}')
    script = "for each in a.quiet.test b.quiet.test loud.test; do getent hosts $each; done"
    done = immure("agent", "shell", "--ask-hosts", "--allow", "b.quiet.test", "--", script)
    assert set(done.stdout.split()[1::2]) == {"b.quiet.test", "loud.test"}


@pytest.mark.slow
def test_an_agents_own_litter_is_neither_held_nor_listed(project):
    write_profile("shell", SHELL)
    script = "mkdir .opencode .aider.tags.cache.v4; touch .aider.tags.cache.v4/cache.db; cd .opencode"
    done = immure("agent", "shell", "--", f"{script}; echo x > .gitignore; echo x > plugin.js")
    assert "changes are held for review: .opencode/plugin.js\n" in done.stderr
    assert os.listdir(project / ".opencode") == [".gitignore"]
    assert "cache.db" not in immure("diff", "last", "--all").stdout
