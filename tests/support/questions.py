"""Workloads that raise questions, for the tests that answer them on a terminal."""

import os
from pathlib import Path

from support import IMMURE

#: The line on which a question is answered. Its group is the number that a yes needs.
PROMPT = r"y(\d\d) = yes, t\d\d = yes for the rest of the task, n = no \[n\]:"


def asking_command(server, folder, script, more="", options=()):
    """`immure run` on a script in which `ask` makes a request that needs approval, and `await` waits for a file."""
    grant = f'host = "api.test"\nports = [{server.port}]\naddress = "127.0.0.1"\nask = ["* /**"]'
    (policy := folder / "policy.toml").write_text(f'[workspace]\npath = "project"\n[[network]]\n{grant}\n{more}')
    ask = f'ask() {{ curl -fs "$@" {server.url("api.test")} || echo refused; }}'
    wait = 'await() { until [ -e "$1" ]; do sleep 0.02; done; }'
    return [*IMMURE, "run", "-p", str(policy), *options, "--", "sh", "-c", f"{ask}; {wait}; {script}"]


def waiting():
    """The ids of the questions that are waiting."""
    return [path.stem for path in Path(os.environ["IMMURE_HOME"]).glob("questions/*.json")]
