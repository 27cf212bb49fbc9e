"""A question under the real full-screen agents, in a real terminal emulator, on a host with only loopback."""

import re
import sys

import pytest
from support import IMMURE, eventually
from support.agents import use_agent
from support.island import on_an_island
from support.mock_model import MockModel, Shell
from support.questions import PROMPT
from support.servers import Http
from support.tmux import Tmux

CLAUDE = ["claude", "--permission-mode", "default", "--allowedTools=Bash"]
#: Each agent, with the arguments that start it on a job and let it run commands unasked, and the screen that it uses.
AGENTS = {
    "claude": (CLAUDE, "alternate"),
    "claude-inline": ([*CLAUDE, '--settings={"tui": "default"}'], "main"),
    "codex": (["codex"], "alternate"),
    "codex-inline": (["codex", "--no-alt-screen"], "main"),
    "opencode": (["opencode", "--prompt"], "alternate"),
}
#: The command line as it is late in a session, when too much has been drawn to record.
IMMURE_LATE = [
    sys.executable,
    "-c",
    "import runpy, immure.cli.terminal.screen_state as state; state.MAX_RECORDED = 0\n"
    "runpy.run_module('immure', run_name='__main__')",
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "when"),
    [*((each, "early") for each in AGENTS), *((each, "late") for each in ("claude", "codex", "opencode"))],
)
@on_an_island
def test_a_question_reaches_a_user_who_is_typing_at_an_agent(name, when, project, tmp_path, monkeypatch):
    (agent, *arguments), screen = AGENTS[name]
    with MockModel() as model, Http() as server:
        use_agent(agent, monkeypatch, model)
        grant = f'host = "api.test"\nports = [{server.port}]\naddress = "127.0.0.1"\nask = ["* /**"]'
        (policy := tmp_path / "policy.toml").write_text(f"[[network]]\n{grant}")
        wait = "touch began; until [ -e go ]; do sleep 0.05; done"
        model.script(Shell(f"{wait}; curl -s {server.url('api.test')} > got"), final="Finished-job")
        command = [
            *(IMMURE_LATE if when == "late" else IMMURE),
            "agent",
            agent,
            "-p",
            policy,
            "--",
            *arguments,
            "Do the job",
        ]
        with Tmux(command, size=(40, 100)) as tmux:
            eventually((project / "began").exists, patience=120)
            tmux.type("and then sa")
            tmux.expect("and then sa")
            assert tmux.modes()["alternate_on"] == str(int(screen == "alternate"))
            (project / "go").touch()
            tmux.expect(PROMPT)
            tmux.type("y yes")
            number = tmux.expect(f"(?s)kept for the program: 5.*{PROMPT}")[1]
            assert server.connections == 0
            tmux.type(f"y{number}\r")
            tmux.expect("(?s)Do the job.*Finished-job.*and then say yes")
            assert not re.search("approval needed|Allow net|= yes", tmux.text())
            eventually(lambda: (project / "got").read_text() == "hello\n")
