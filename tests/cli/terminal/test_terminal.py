"""`immure run` on a real terminal. A typed command is echoed, so each test waits for text that only its output has."""

import os
import shlex
import signal
from pathlib import Path

import pytest
from support import IMMURE, PYTHON, eventually, need, record
from support.processes import states_of
from support.terminal import Terminal

pytestmark = pytest.mark.usefixtures("project")

RUN = [*IMMURE, "run", "--"]
TYPED_RUN = shlex.join(RUN)
CTRL_C, CTRL_D, CTRL_Z = "\x03", "\x04", "\x1a"
BASH = ["--norc", "--noediting", "-i"]
TICKER = "import time\nwhile True: open('ticks', 'a').write('.'); time.sleep(0.01)"


@pytest.fixture
def inner():
    """An interactive bash inside the wall, at its prompt."""
    with Terminal([*IMMURE, "run", "--env", "PS1=inner> ", "--", need("bash"), *BASH]) as terminal:
        terminal.expect("inner> ")
        yield terminal


@pytest.fixture
def outer():
    """The user's own shell. Unlike bash, dash does not repair the terminal's modes after a job."""
    with Terminal([need("dash"), "-i"], env={"PS1": "outer> "}) as terminal:
        terminal.expect("outer> ")
        yield terminal


def ticks():
    return Path("ticks").stat().st_size if Path("ticks").exists() else 0


def test_exit_gives_the_shells_status_and_restores_the_terminal(inner):
    assert inner.is_raw()
    inner.type("exit 7\r")
    assert inner.wait() == 7
    assert inner.modes() == inner.first_modes


def test_ctrl_d_ends_the_shell(inner):
    inner.type(CTRL_D)
    assert inner.wait() == 0


def test_ctrl_c_ends_the_shells_job_and_not_the_shell(inner):
    inner.type("sleep 600\r")
    inner.await_sleep("sleep")
    inner.type(CTRL_C)
    inner.expect("inner> ")
    inner.type("echo status=$?\r")
    inner.expect("status=130")


def test_ctrl_z_and_fg_work_on_the_shells_job(inner):
    inner.type("sed -u s/a/b/\raaa\r")
    inner.expect("baa")
    inner.type(CTRL_Z)
    inner.expect(r"(?s)Stopped.*inner> ")
    inner.type("fg\r")
    inner.expect("sed -u")
    inner.type("cat\r")
    inner.expect("cbt")


def test_the_size_is_passed_in_and_follows_a_resize(inner):
    inner.type("stty size\r")
    inner.expect("24 80")
    inner.type("sh -c 'trap \"stty size; exit\" WINCH; echo $((6 * 7)); while :; do sleep 0.05; done'\r")
    inner.expect("42\r\n")
    inner.resize(50, 132)
    inner.expect("50 132")


def test_a_prompt_can_use_dev_tty_with_echo_off():
    with Terminal([*RUN, PYTHON, "-c", "import getpass; print(getpass.getpass().upper())"]) as terminal:
        terminal.expect("Password: ")
        terminal.type("dummy\r")
        assert terminal.expect(r"(?s)(.*)DUMMY")[1] == b"\r\n"


def test_ctrl_c_ends_a_plain_command_with_130():
    with Terminal([*RUN, "sh", "-c", "echo ready; exec sleep 600"]) as terminal:
        terminal.expect("ready")
        terminal.await_sleep("sleep")
        terminal.type(CTRL_C)
        assert terminal.wait() == 130
        assert terminal.modes() == terminal.first_modes


@pytest.mark.parametrize(
    ("options", "script", "status"), [([], "kill -9 $$", 137), (["--time", "3s"], "sleep 600", 124)]
)
def test_the_terminal_is_restored_after_a_program_that_dies_in_raw_mode(options, script, status):
    with Terminal([*IMMURE, "run", *options, "--", "sh", "-c", f"stty raw -echo; {script}"]) as terminal:
        assert terminal.wait() == status
        assert terminal.modes() == terminal.first_modes


def test_sigterm_reaches_a_command_on_a_terminal_and_the_terminal_is_restored():
    with Terminal([*RUN, "sh", "-c", "echo ready; exec sleep 600"]) as terminal:
        terminal.expect("ready")
        terminal.process.send_signal(signal.SIGTERM)
        assert terminal.wait() == 143
        assert terminal.modes() == terminal.first_modes


def test_closing_the_terminal_ends_the_task(inner):
    inner.await_sleep("bash")
    inner.hang_up()
    assert inner.wait() == 129
    assert record()[-1]["operation"] == "task.end"


def test_a_missing_program_on_a_terminal_is_127():
    with Terminal([*RUN, "no-such-program"]) as terminal:
        terminal.expect("no-such-program: command not found")
        assert terminal.wait() == 127


@pytest.mark.parametrize("rest", ["", " < /dev/null", " | cat"])
def test_ctrl_z_suspends_immure_with_its_sandbox_and_fg_resumes_both(outer, rest):
    Path("ticker.py").write_text(TICKER)
    outer.type(f"{TYPED_RUN} sh -c 'setsid {PYTHON} ticker.py & sleep 600'{rest}\r")
    eventually(ticks)
    outer.await_sleep("sleep")  # A shell cannot stop while it waits for a child of its own to begin.
    outer.type(CTRL_Z)
    outer.expect(r"(?s)Stopped.*outer> ")
    assert outer.modes() == outer.first_modes
    eventually(lambda: "T" in states_of("python3", outer.process.pid))
    stopped_at = ticks()
    outer.type("fg\r")
    eventually(lambda: ticks() > stopped_at + 5)
    assert outer.is_raw() == (rest == "")
    outer.type(CTRL_C)
    outer.expect("outer> ")
    eventually(lambda: record()[-1]["operation"] == "task.end")
    assert [each["exit_code"] for each in record() if each["operation"] == "command.end"] == [130]
    assert outer.modes() == outer.first_modes


@pytest.mark.parametrize("feed", ["", "echo input | "])
def test_a_command_cannot_suspend_immure_by_stopping_itself(outer, feed):
    outer.type(f"{feed}{TYPED_RUN} sh -c 'kill -STOP $$; echo $((6 * 7))'\r")
    outer.expect("42\r\n")


def test_a_job_sent_to_the_background_runs_on_and_leaves_the_keys_to_the_shell(outer):
    Path("ticker.py").write_text(TICKER)
    outer.type(f"{TYPED_RUN} {PYTHON} ticker.py\r")
    eventually(ticks)
    outer.type(CTRL_Z)
    outer.expect(r"(?s)Stopped.*outer> ")
    stopped_at = ticks()
    outer.type("bg\r")
    eventually(lambda: ticks() > stopped_at + 5)
    outer.type("echo $((6 * 7))\r")
    outer.expect("42\r\n")
    assert outer.modes() == outer.first_modes
    os.kill(record()[0]["pid"], signal.SIGTERM)
    eventually(lambda: record()[-1]["operation"] == "task.end")


def test_a_running_job_gets_the_keyboard_back_from_a_shell_that_does_not_signal_it():
    with Terminal([need("bash"), *BASH], env={"PS1": "outer> "}) as outer:
        outer.type(f"{TYPED_RUN} sed -u s/a/b/\r")
        eventually(outer.is_raw)
        outer.await_sleep("sed")
        outer.type(CTRL_Z)
        outer.expect(r"(?s)Stopped.*outer> ")
        outer.type("bg\r")
        outer.await_sleep("sed")
        outer.type("fg\r")
        eventually(outer.is_raw)
        outer.type("cat\r")
        outer.expect("cbt")


def test_a_job_started_in_the_background_gets_the_keys_after_fg(outer):
    outer.type(f"{TYPED_RUN} sh -c 'touch started; read word; echo got-$word' &\r")
    eventually(Path("started").exists)
    outer.type("fg\r")
    outer.expect(r"(?s)fg\r\n.*got-")
    outer.type("this\r")
    outer.expect("got-this")


def test_only_the_streams_that_are_terminals_outside_are_terminals_inside(outer):
    probe = "import os; print([os.isatty(n) for n in range(3)])"
    outer.type(f"{TYPED_RUN} {PYTHON} -c '{probe}' > out; echo | {TYPED_RUN} {PYTHON} -c '{probe}'\r")
    outer.expect(r"\[False, True, True\]\r\n")
    assert Path("out").read_bytes() == b"[True, False, True]\n"


def test_typed_lines_reach_a_command_in_a_pipeline(outer):
    outer.type(f"{TYPED_RUN} sh -c 'touch started; cat' | tr a-z A-Z\r")
    eventually(Path("started").exists)
    outer.type(f"quiet\r{CTRL_D}")
    outer.expect(r"(?s)QUIET.*outer> ")
