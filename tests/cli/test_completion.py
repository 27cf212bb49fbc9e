"""`immure completion`, in real shells."""

import os
import shlex

import pytest
from support import IMMURE, need
from support.profiles import call, write_profile
from support.terminal import Terminal

from immure import Task

#: For each shell, its arguments and the line that the manual gives for its start-up file.
SHELLS = {
    "bash": (["--norc"], 'eval "$(immure completion bash)"'),
    "zsh": (["-f"], 'autoload -U compinit && compinit -u; eval "$(immure completion zsh)"'),
    "fish": (["--no-config"], "immure completion fish | source"),
}


def test_the_names_are_plain_words_of_the_right_kind(capfd):
    write_profile("own-agent", '[program]\ncommand = ["sh"]')
    write_profile("broken", "[[")
    write_profile("$(id)", "")
    agents, named = (call(capfd, "completion", "--names", kind).out.split() for kind in ("agents", "profiles"))
    assert agents == ["aider", "claude", "codex", "gemini", "opencode", "own-agent"]
    assert {*agents, "broken"} <= set(named)
    assert "$(id)" not in named


@pytest.mark.suite("system")
@pytest.mark.parametrize("shell", ["bash", *(pytest.param(each, marks=pytest.mark.slow) for each in ("zsh", "fish"))])
def test_the_tab_key_completes(shell, project, tmp_path, monkeypatch):
    # This `immure` answers the script's own calls, and otherwise shows the line that the shell ran.
    (shim := tmp_path / "immure").write_text(
        f'#!/bin/sh\n[ "$1" = completion ] && exec {shlex.join(IMMURE)} "$@"\necho "ran<$*>"\n'
    )
    shim.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    write_profile("wiki", "")
    with Task() as task:
        pass
    expected = {
        "appl": "apply",
        "run --prof": "run --profile",
        "run --profile wi": "run --profile wiki",
        "run --workspace rev": "run --workspace review",
        "radius -p READ": "radius -p README",
        "agent cla": "agent claude",
        "image pu": "image pull",
        f"diff {task.id[:-2]}": f"diff {task.id}",
    }
    arguments, start_up = SHELLS[shell]
    with Terminal([need(shell), *arguments], size=(24, 200), env={"TERM": "xterm"}) as terminal:
        terminal.type(f"{start_up}; immure ready\n")
        terminal.expect("ran<ready>")
        for typed, line in expected.items():
            terminal.type(f"immure {typed}\t\n")
            assert terminal.expect("ran<(.*?)>")[1].decode() == line
