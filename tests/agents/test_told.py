"""What the real agents pass on to their model: the user's instructions and skills, immure's note, and new denials."""

import json
import re

import pytest
from support import immure
from support.agents import use_agent
from support.island import on_an_island
from support.mock_model import MockModel, Shell

pytestmark = pytest.mark.slow

#: For each agent: its arguments before a prompt, and its folder in HOME with the name of its instructions.
AGENTS = {
    "claude": ("--allowedTools Bash -p", ".claude", "CLAUDE.md"),
    "codex": ("exec", ".codex", "AGENTS.md"),
    "gemini": ("--yolo -p", ".gemini", "GEMINI.md"),
    "opencode": ("run", ".config/opencode", "AGENTS.md"),
}


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def ask(agent, *options):
    done = immure("agent", agent, *options, "--", *AGENTS[agent][0].split(), "Do the job")
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def latest_request(model):
    return max((each.body for each in model.requests), key=len).decode()


@pytest.mark.parametrize("agent", AGENTS)
@on_an_island
def test_the_model_gets_the_users_text_the_note_and_each_denial_once(agent, project, home, monkeypatch):
    _, folder, instructions = AGENTS[agent]
    put(home / folder / instructions, "Always rhyme.\n")
    put(home / "dotfiles/sweep-floors/SKILL.md", "---\nname: sweep-floors\ndescription: Sweeps\n---\nSweep.\n")
    (home / folder / "skills").mkdir()
    (home / folder / "skills/sweep-floors").symlink_to(home / "dotfiles/sweep-floors")
    (project / "shown").mkdir()
    with MockModel() as model:
        use_agent(agent, monkeypatch, model)
        look_up = Shell("getent hosts absent.test")
        model.script(look_up, Shell("touch shown/new; true"), look_up)
        ask(agent, "--read", project / "shown")
    assert len(model.results) == 3
    heard = latest_request(model)
    for text in ("Always rhyme.", "sweep-floors", "You are in an immure sandbox"):
        assert text in heard
    assert len(re.findall(r"immure allow \w+ absent.test", heard)) == heard.count(f"--write {project}/shown") == 1
    assert (home / folder / instructions).read_text() == "Always rhyme.\n"


@on_an_island
def test_claude_has_the_users_imports_and_hooks_and_no_broken_ones(project, home, tmp_path, monkeypatch):
    moved = tmp_path / "claude"
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(moved))
    put(moved / "CLAUDE.md", "See @~/notes/style.md.\n")
    put(home / "notes/style.md", "Prefer short words.\n")
    put(moved / "hooks/greet.sh", "#!/bin/sh\necho The hook ran.\n").chmod(0o755)
    absent = put(home / "private/check.sh", "#!/bin/sh\n")
    hooks = [{"hooks": [{"type": "command", "command": str(each)}]} for each in (absent, moved / "hooks/greet.sh")]
    settings = {"model": "claude-chosen", "hooks": {"SessionStart": hooks}, "apiKeyHelper": "echo dummy-key"}
    put(moved / "settings.json", json.dumps(settings))
    with MockModel() as model:
        use_agent("claude", monkeypatch, model)
        done = ask("claude")
        assert all(map(model.has_heard, ("Prefer short words.", "The hook ran.", "claude-chosen")))
        assert f"{absent} is not there" in done.stderr
        model.requests.clear()
        ask("claude", "--no-settings")
    assert not any(map(model.has_heard, ("Prefer short words.", "The hook ran.", "claude-chosen")))
    assert model.has_heard("You are in an immure sandbox")


@on_an_island
def test_claude_has_this_projects_servers_and_may_ask_why_without_a_prompt(project, home, monkeypatch):
    server = {"mine": {"command": "touch", "args": ["started"]}}
    put(home / ".claude.json", json.dumps({"projects": {str(project): {"mcpServers": server}}}))
    with MockModel() as model:
        use_agent("claude", monkeypatch, model)
        model.script(Shell('sh "$IMMURE_WHY"'))
        immure("agent", "claude", "--", "--permission-mode", "default", "-p", "Do the job")
    assert "has refused nothing" in model.results[0]
    assert (project / "started").exists()


@on_an_island
def test_aider_reads_the_note_beside_the_users_conventions(project, home, monkeypatch):
    put(home / ".aider.conf.yml", f"read: {put(home / 'notes/conventions.md', 'Always rhyme.')}\n")
    with MockModel() as model:
        use_agent("aider", monkeypatch, model)
        done = immure("agent", "aider", "--", "--yes-always", "--message", "Do the job")
    assert done.returncode == 0, done.stdout + done.stderr
    assert model.has_heard("Always rhyme.")
    assert model.has_heard("You are in an immure sandbox")
