"""`immure exec` on a real terminal. A typed command is echoed, so each test waits for text that only its output has."""

import os
import shlex

from support import IMMURE, eventually, need, slow_elsewhere
from support.machines import behind
from support.processes import states_of
from support.terminal import Terminal

from immure import Sandbox

EXEC = [*IMMURE, "exec", "last", "--"]
CTRL_Z = "\x1a"


@slow_elsewhere
def test_a_shell_has_this_terminals_kind_and_size_and_sends_it_no_forbidden_sequence(wall):
    with Sandbox(behind(wall)), Terminal([*EXEC, "env", "PS1=inner> ", "sh", "-i"], env={"TERM": "vt100"}) as terminal:
        terminal.expect("inner> ")
        assert terminal.is_raw()
        terminal.type("echo $TERM $(stty size)\r")
        terminal.expect("vt100 24 80")
        terminal.resize(50, 132)
        terminal.type(r"""until [ "$(stty size)" = "50 132" ]; do sleep 0.05; done; printf '\33]52;c;eA==\7'; exit 7""")
        terminal.type("\r")
        assert "\x1b]52" not in terminal.until("start the sandbox with --terminal-allow clipboard")
        assert (terminal.wait(), terminal.modes()) == (7, terminal.first_modes)


def test_ctrl_z_suspends_the_command_and_its_client_and_nothing_else():
    with Sandbox() as box, Terminal([need("dash"), "-i"], env={"PS1": "outer> "}) as terminal:
        other = box.spawn(["cat"])
        terminal.expect("outer> ")
        terminal.type(f"{shlex.join(EXEC)} sh -c 'echo $((6 * 7)); exec sed -u s/a/b/'\r")
        terminal.expect("42\r\n")
        eventually(lambda: states_of("sed", os.getpid()) == {"S"})
        terminal.type(CTRL_Z)
        terminal.expect("(?s)Stopped.*outer> ")
        assert (states_of("sed", os.getpid()), terminal.modes()) == ({"T"}, terminal.first_modes)
        other.close_stdin()
        assert other.wait(20).exit_code == 0
        terminal.type("fg\r")
        eventually(terminal.is_raw)
        terminal.type("cat\r")
        terminal.expect("cbt")


@slow_elsewhere
def test_a_background_job_outlasts_the_terminal_and_can_still_write(wall):
    job = "until [ -e go ]; do sleep 0.02; done; seq 30000 && touch wrote"
    with Sandbox(behind(wall)) as box:
        with Terminal([*EXEC, "sh", "-c", f"({job}) & seq 3000"]) as terminal:
            terminal.expect("\n3000\r")
            assert terminal.wait() == 0
        assert box.run("touch go; until [ -e wrote ]; do sleep 0.02; done", timeout=60).exit_code == 0
