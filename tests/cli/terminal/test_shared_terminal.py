"""`immure run` in pipelines and in the background, where other programs use the same terminal."""

import itertools
import os
import shlex
from pathlib import Path

import pytest
from support import IMMURE, PYTHON, eventually, need, record
from support.machines import as_toml
from support.processes import finish
from support.terminal import Terminal

pytestmark = pytest.mark.usefixtures("project")

RUN = shlex.join([*IMMURE, "run", "--"])
CTRL_C, CTRL_D, CTRL_Z = "\x03", "\x04", "\x1a"
ASK = f"""{PYTHON} -c 'import getpass; open("heard", "w").write(getpass.getpass())'"""
AWAIT = "until [ -e go ]; do sleep 0.02; done"
REDIRECTIONS = [
    "".join(parts) for parts in itertools.product(("{}", "echo data | {}"), ("", " | cat", " 2>&1 >&3 | cat"))
] + ["{} 2>&1 | cat", "echo data | {} 2>&1 | cat", "{} < /dev/null > out 2> err"]


def shell(script, **options):
    return Terminal([need("dash"), "-c", f"exec 3>&1; {script}"], **options)


@pytest.fixture
def outer():
    with Terminal([need("dash"), "-i"], env={"PS1": "outer> ", "TERM": "xterm"}) as terminal:
        terminal.expect("outer> ")
        yield terminal


@pytest.mark.parametrize(
    ("redirection", "wall"), [*((each, "container") for each in REDIRECTIONS), ("echo data | {} | cat", "process")]
)
def test_a_password_is_heard_and_not_shown(redirection, wall):
    command = f"{shlex.join([*IMMURE, 'run', '--isolation', wall, '--'])} {ASK}"
    with shell(f"{redirection.format(command)}; echo done") as terminal:
        terminal.expect("Password: ")
        terminal.type("dummy-pX\x7fw\r")
        assert "dummy" not in terminal.until("done")
        assert (Path("heard").read_text(), terminal.modes()) == ("dummy-pw", terminal.first_modes)


@pytest.mark.slow
def test_a_password_is_heard_and_not_shown_in_a_micro_vm(give_guest):
    Path("policy.toml").write_text(as_toml("microvm"))
    script = "exec < /dev/tty; stty -echo; echo word: > /dev/tty; read word; echo length ${#word}"
    command = shlex.join([*IMMURE, "run", "-p", "policy.toml", "--", "sh", "-c", script])
    with shell(f"echo data | {command} | cat") as terminal:
        terminal.expect("word:", patience=120)
        terminal.type("dummy\r")
        assert "dummy" not in terminal.until("length 5")
        assert (terminal.wait(), terminal.modes()) == (0, terminal.first_modes)


@pytest.mark.parametrize("read", ["read word", "read -t 600 word"], ids=["blocking", "polling"])
def test_a_line_from_dev_tty_is_shown_once_and_standard_input_stays_apart(read):
    script = f"echo ready > /dev/tty; {read} < /dev/tty; echo heard $word and $(cat) > /dev/tty"
    with shell(f"echo data | {RUN} {need('bash')} -c '{script}' | cat") as terminal:
        terminal.expect("ready\r\n")
        terminal.type("typed\r")
        assert terminal.until("heard typed and data\r\n") == "typed\r\n"


def test_a_line_stays_unseen_if_the_caller_turned_the_echo_off():
    with shell(f"stty -echo; {RUN} sh -c 'echo ready; read word; echo length ${{#word}}' | cat") as terminal:
        terminal.expect("ready\r\n")
        terminal.type("dummy\r")
        assert terminal.until("length 5") == ""


def test_what_is_typed_ahead_is_left_for_the_shell():
    with shell(f"echo | {RUN} sh -c 'echo ready; {AWAIT}; sleep 0.5'; read word; echo shell got $word") as terminal:
        terminal.expect("ready")
        terminal.type("ahead\r")
        Path("go").touch()
        terminal.expect("shell got ahead")


def test_a_pager_inside_takes_keys_and_can_be_suspended(outer):
    outer.type(f"seq 1000 1999 | {RUN} {need('less')}\r")
    outer.expect("1022")
    outer.type(" ")
    outer.expect("1045\r\n:")
    outer.await_sleep("less")
    outer.type(CTRL_Z)
    outer.expect(r"(?s)Stopped.*outer> ")
    assert outer.modes() == outer.first_modes
    outer.type("fg\r")
    outer.expect("1045")
    outer.await_sleep("less")
    outer.type("G")
    outer.expect(r"1999\r\n")
    outer.type("q")
    outer.expect("outer> ")
    assert outer.modes() == outer.first_modes


def test_a_pager_outside_gets_every_key_while_the_command_runs(outer):
    outer.type(f"{RUN} sh -c 'seq 1000 1999; {AWAIT}' | {need('less')}\r")
    for page in range(1, 9):
        outer.expect(str(999 + 23 * page))
        outer.type(" ")
    Path("go").touch()
    outer.type("q")
    outer.expect("outer> ")
    assert outer.modes() == outer.first_modes


def test_a_password_inside_and_then_a_pager_outside_each_get_their_keys(outer):
    Path("script").write_text(f"{ASK}; seq 1000 1999; {AWAIT}")
    outer.type(f"{RUN} sh script | {need('less')}\r")
    outer.expect("Password: ")
    outer.type("dummy\r")
    assert "dummy" not in outer.until("1022")
    outer.type(" ")
    outer.expect("1045")
    Path("go").touch()
    outer.type("q")
    outer.expect("outer> ")
    assert (Path("heard").read_text(), outer.modes()) == ("dummy", outer.first_modes)


def test_a_password_for_a_later_program_of_the_pipeline_does_not_reach_the_command():
    listen = "echo ready; exec cat /dev/tty > overheard"
    with shell(f"{RUN} sh -c '{listen}' | (read ready; {ASK}; echo done)") as terminal:
        terminal.expect("Password: ")
        terminal.type("dummy\r")
        terminal.expect("done")
        terminal.type(f"public\r{CTRL_D}")
        assert terminal.wait() == 0
    assert (Path("heard").read_text(), Path("overheard").read_text()) == ("dummy", "public\n")


def test_ctrl_c_at_a_password_prompt_ends_the_whole_pipeline(outer):
    outer.type(f"{RUN} {ASK} | sleep 600\r")
    outer.expect("Password: ")
    outer.await_sleep("python3")
    outer.type(CTRL_C)
    outer.expect("outer> ")
    assert (record()[-1]["operation"], outer.modes()) == ("task.end", outer.first_modes)


def test_ctrl_c_ends_the_job_of_a_shell_whose_output_is_piped():
    with shell(f"{RUN} env 'PS1=inner> ' dash -i | cat") as terminal:
        terminal.expect("inner> ")
        terminal.type("sh -c 'echo $((6 * 7)); exec sleep 600'\r")
        terminal.expect("42\r\n")
        terminal.await_sleep("sleep")
        eventually(terminal.is_raw)
        terminal.type(CTRL_C)
        terminal.expect("inner> ")
        terminal.type("echo status=$?\r")
        terminal.expect("status=130")


def test_a_prompt_in_the_background_leaves_the_terminal_alone_until_fg(outer):
    outer.type(f"{RUN} {ASK} &\r")
    outer.expect("Password: ")
    outer.type("echo $((6 * 7))\r")
    outer.expect("42\r\nouter> ")
    assert outer.modes() == outer.first_modes
    outer.type("fg\r")
    eventually(lambda: outer.modes() != outer.first_modes)
    outer.type("dummy\r")
    assert "dummy" not in outer.until("outer> ")
    assert Path("heard").read_text() == "dummy"


def test_without_a_controlling_terminal_there_is_no_dev_tty():
    probe = f"{RUN} sh -c 'true < /dev/tty && echo there || echo absent' < /dev/null 2> /dev/null"
    with shell(f"{probe} | cat; setsid -w {probe} | cat") as terminal:
        terminal.expect("there\r\nabsent\r\n")


COPY = r"printf 'a\033]52;c;RFVN'; sleep 0.1; printf 'TVk=\007\033[1mb'"
SENT, DRAWN = "a\x1b]52;c;RFVNTVk=\a\x1b[1mb", "a\x1b[1mb"


@pytest.fixture
def announced():
    """Get a first run's notices out of the way. Without a cgroup, it warns of weaker limits."""
    assert finish(*IMMURE, "run", "--", "true").returncode == 0


@pytest.mark.parametrize(
    ("inside", "outside"), [("", ""), ("", "< /dev/null"), (">&2", "| cat"), ("> /dev/tty", "< /dev/null 2>&1 | cat")]
)
def test_the_clipboard_is_written_only_if_granted_and_the_user_is_told_once(announced, inside, outside):
    Path("script").write_text(f"({COPY}; {COPY}) {inside}")
    granted = shlex.join([*IMMURE, "run", "--terminal-allow", "clipboard", "--"])
    with shell(f"{RUN} sh script {outside}; echo next; {granted} sh script {outside}; echo done") as terminal:
        notice = "immure: the terminal was not sent writes to the clipboard; to allow, add --terminal-allow clipboard"
        assert terminal.until("next\r\n") == f"{DRAWN * 2}{notice}\r\n"
        assert terminal.until("done") == SENT * 2


def test_a_second_terminal_is_filtered_too_and_a_file_or_a_pipe_is_not(announced):
    Path("script").write_text(f"{COPY}; ({COPY}) >&2")
    master, slave = os.openpty()
    with open(master, "rb", 0) as second, open(slave, "rb", 0):
        with shell(f"{RUN} sh script > {os.ttyname(slave)} 2> file; {RUN} sh script | cat > piped") as terminal:
            assert terminal.wait() == 0
        assert second.read(1000).decode() == DRAWN
    assert Path("file").read_text().startswith(SENT)
    assert Path("piped").read_text() == SENT


def test_a_query_is_answered_when_output_is_piped():
    script = r"stty raw -echo; printf '\033[6n' > /dev/tty; head -c 6 | tail -c 4; stty sane"
    Path("script").write_text(script)
    with shell(f"{RUN} sh script | cat") as terminal:
        terminal.expect(r"\x1b\[6n")
        terminal.type("\x1b[7;9R")
        assert terminal.until("7;9R") == ""


def test_nothing_that_vim_sends_is_withheld():
    with shell(f"{RUN} {need('vim')} -u DEFAULTS -n note; echo done", env={"TERM": "xterm-256color"}) as terminal:
        terminal.expect("note")
        terminal.type("iwritten\x1b:wq\r")
        assert "was not sent" not in terminal.until("done")
    assert Path("note").read_text() == "written\n"
