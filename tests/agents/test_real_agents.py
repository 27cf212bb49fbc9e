"""The real coding agents under `immure agent`, against a mock model, on a host with only loopback."""

import re
import shutil

import pytest
from support import IMMURE, SYSTEM_PATH, git, immure, record
from support.agents import KEY, VARIABLES, need_agent, use_agent
from support.island import on_an_island
from support.mock_model import MockModel, Shell, Write
from support.servers import Authority
from support.terminal import Terminal

#: For each agent: its arguments for a headless run that may use tools, and for one that resumes. A prompt follows.
HEADLESS = {
    "claude": ("--allowedTools Bash,Write -p", "--allowedTools Bash,Write --continue -p"),
    "codex": ("exec", "exec resume --last"),
    "gemini": ("--yolo -p", "--yolo --resume latest -p"),
    "opencode": ("run", "run --continue"),
    "aider": ("--yes-always --auto-test --message", "--yes-always --auto-test --restore-chat-history --message"),
}
USUAL_HOSTS = {
    "claude": "api.anthropic.com",
    "codex": "api.openai.com",
    "gemini": "generativelanguage.googleapis.com",
    "opencode": "api.anthropic.com",
    "aider": "api.openai.com",
}


def at_the_usual_host(agent, tmp_path, monkeypatch):
    """Return a mock model that passes for the agent's usual host, and the options that lead there."""
    use_agent(agent, monkeypatch)
    monkeypatch.setenv(VARIABLES[agent][0], KEY)
    host, authority = USUAL_HOSTS[agent], Authority(tmp_path)
    policy = tmp_path / "mock.toml"
    policy.write_text(
        f'network = [{{ host = "{host}", ports = [443], address = "127.0.0.1", ca = "{authority.path}" }}]'
    )
    return MockModel(tls=authority.context(host), port=443), ["-p", policy]


def script_a_turn(model, agent, project, name):
    """Have the model write the file NAME.txt, and then run a command that saves the key as NAME.key."""
    command = f"printenv {VARIABLES[agent][0]} > {name}.key"
    if agent == "aider":  # It has no tools: it takes edits from the reply, and then runs the project's tests.
        (project / "test.sh").write_text(command)
        model.script(final=f"{name}.txt\n```\n<<<<<<< SEARCH\n=======\nhello\n>>>>>>> REPLACE\n```\n")
    else:
        model.script(Write(project / f"{name}.txt", "hello\n"), Shell(command), final=f"Finished-{name}")


def assert_turn_was_taken(model, project, name):
    assert (project / f"{name}.txt").read_text() == "hello\n"
    assert (project / f"{name}.key").read_text().strip() not in ("", KEY)
    assert model.keys == {KEY}


def assert_no_advice(output):
    assert not re.search(r"immure: denied|fix:|held for review|terminal-allow", output), output
    assert [entry for entry in record() if entry.get("decision") == "deny" and entry["rule"] != "network.quiet"] == []


def work(agent, model, project, name, options=()):
    """Take one headless turn. That named "second" resumes the conversation."""
    model.requests.clear()
    script_a_turn(model, agent, project, name)
    arguments = HEADLESS[agent][name == "second"].split()
    tests = ["--test-cmd", "sh test.sh"] if agent == "aider" else []
    done = immure("agent", agent, *options, "--", *tests, *arguments, f"Do the {name} job")
    assert done.returncode == 0, done.stdout + done.stderr
    assert_turn_was_taken(model, project, name)
    assert_no_advice(done.stderr)


def work_twice(agent, project, monkeypatch, *options):
    with MockModel() as model:
        use_agent(agent, monkeypatch, model)
        work(agent, model, project, "first", options)
        work(agent, model, project, "second", options)
    assert model.has_heard("Do the first job")
    assert not list(project.glob(".aider.tags.cache.*/*"))
    changed = re.findall(r"^\+\+\+ b/(.*)", immure("diff", "last").stdout, re.MULTILINE)
    assert changed == ["second.key", "second.txt"]
    assert immure("undo", "last").returncode == 0
    assert sorted(path.name for path in project.glob("*.txt")) == ["first.txt"]
    assert not (project / "second.key").exists()


@on_an_island
def test_claude_edits_and_runs_a_command_and_resumes(project, monkeypatch):
    work_twice("claude", project, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["codex", "gemini", "opencode", "aider"])
@on_an_island
def test_each_other_agent_does_too(agent, project, monkeypatch):
    work_twice(agent, project, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("agent", HEADLESS)
@on_an_island
def test_each_agent_works_behind_the_process_wall(agent, project, monkeypatch):
    work_twice(agent, project, monkeypatch, "--isolation", "process")


@pytest.mark.slow
@pytest.mark.parametrize("agent", HEADLESS)
@on_an_island
def test_each_agent_reaches_its_usual_host_though_the_project_has_a_key_too(agent, project, tmp_path, monkeypatch):
    (project / ".env").write_text(f"{VARIABLES[agent][0]}=sk-the-projects-own-0123456789\n")
    model, options = at_the_usual_host(agent, tmp_path, monkeypatch)
    with model:
        work(agent, model, project, "first", options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "first", "second", "farewell"),
    [
        ("claude", "--permission-mode default --allowedTools=Bash,Write", "--continue", "/exit"),
        ("codex", "", "resume --last", "/quit"),
    ],
    ids=["claude", "codex"],
)
@on_an_island
def test_on_a_terminal_no_question_comes_before_the_work(
    agent, first, second, farewell, project, tmp_path, monkeypatch
):
    model, options = at_the_usual_host(agent, tmp_path, monkeypatch)
    with model:
        for name, arguments in (("first", first), ("second", f"{first} {second}")):
            model.requests.clear()
            script_a_turn(model, agent, project, name)
            command = [*IMMURE, "agent", agent, *options, "--", *arguments.split(), f"Do the {name} job"]
            with Terminal(["sh", "-c", '"$@"; echo "status $?."', "sh", *command], env={"TERM": "xterm"}) as terminal:
                terminal.expect(f"Finished-{name}", patience=90)
                terminal.type(f"\x1b[200~{farewell}\x1b[201~")
                terminal.expect(farewell)
                terminal.type("\r")
                assert_no_advice(terminal.expect(r"(?s)\A.*status 0\.", patience=60)[0].decode(errors="replace"))
            assert_turn_was_taken(model, project, name)
    assert model.has_heard("Do the first job")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "path", "text"),
    [
        ("claude", ".claude/settings.json", '{"sandbox": {"enabled": true, "failIfUnavailable": true}}'),
        ("codex", ".codex/config.toml", 'sandbox_mode = "workspace-write"'),
        ("gemini", ".gemini/settings.json", '{"tools": {"sandbox": "docker"}}'),
    ],
    ids=["claude", "codex", "gemini"],
)
@on_an_island
def test_a_project_that_asks_for_the_agents_own_sandbox_still_works(agent, path, text, project, monkeypatch):
    (project / path).parent.mkdir()
    (project / path).write_text(text)
    with MockModel() as model:
        use_agent(agent, monkeypatch, model)
        work(agent, model, project, "first")


@pytest.mark.slow
@on_an_island
def test_opencode_installs_nothing_in_a_projects_own_folder_and_leaves_npm_alone(project, monkeypatch):
    (project / ".opencode/command").mkdir(parents=True)
    with MockModel() as model:
        use_agent("opencode", monkeypatch, model)
        model.script(Shell("npm config get @opencode-ai:registry > registry"))
        done = immure("agent", "opencode", "--", "run", "Look")
    assert_no_advice(done.stderr)
    assert (project / "registry").read_text() == "undefined\n"


@pytest.mark.slow
@on_an_island
def test_claude_commits_in_a_worktree_of_its_own(project, monkeypatch):
    with MockModel() as model:
        use_agent("claude", monkeypatch, model)
        model.script(Shell("touch new && git add new && git commit -m Second"))
        done = immure("agent", "claude", "--", "--worktree", "side", *HEADLESS["claude"][0].split(), "Commit")
    assert_no_advice(done.stderr)
    assert git(project, "log", "--format=%s", "worktree-side") == "Second\nFirst\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "built", "installed", "program"),
    [
        ("claude", "@anthropic-ai/claude-code/bin", ".local/share/claude/versions", "claude.exe"),
        ("codex", "@openai/codex-linux-*/vendor/*", ".codex/packages/standalone/releases/1", "bin/codex"),
    ],
    ids=["claude", "codex"],
)
@on_an_island
def test_a_copy_from_the_agents_own_installer_works(agent, built, installed, program, project, home, monkeypatch):
    shutil.copytree(next(need_agent(agent).parents[1].glob(built)), home / installed)
    (home / ".local/bin").mkdir(parents=True)
    (home / ".local/bin" / agent).symlink_to(home / installed / program)
    with MockModel() as model:
        use_agent(agent, monkeypatch, model)
        monkeypatch.setenv("PATH", f"{home}/.local/bin:{SYSTEM_PATH}")
        work(agent, model, project, "first")
        work(agent, model, project, "second")
