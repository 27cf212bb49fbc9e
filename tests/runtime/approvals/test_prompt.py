"""Questions on a real terminal, which the person shares with the workload."""

import os
import shlex
import signal
import sys
from pathlib import Path

import pytest
from support import IMMURE, eventually, immure, record
from support.servers import Http
from support.terminal import Terminal

pytestmark = pytest.mark.usefixtures("project")

PROMPT = r"n = no \[n\]: "
CTRL_C, CTRL_D = "\x03", "\x04"

PROGRAM = """
from immure import Denied, Task
with Task({"tools": {"pay": {"operation": "write", "ask": True}}}) as task:
    pay = task.tool(lambda to: "paid " + to, name="pay")
    for to in ("bob", "carol", "dave"):
        try:
            print(pay(to))
        except (Denied, KeyboardInterrupt) as error:
            print("got", type(error).__name__)
    print("name?", flush=True)
    print("hello,", input())
"""


@pytest.fixture
def server():
    with Http() as server:
        yield server


@pytest.fixture
def command(server, tmp_path):
    """`immure run` on a script in which `ask` makes a request that needs approval."""

    def command(script, more=""):
        grant = f'host = "api.test"\nports = [{server.port}]\naddress = "127.0.0.1"\nask = ["* /**"]'
        (policy := tmp_path / "policy.toml").write_text(f'[workspace]\npath = "project"\n[[network]]\n{grant}\n{more}')
        ask = f'ask() {{ curl -fs "$@" {server.url("api.test")} || echo refused; }}'
        wait = 'await() { until [ -e "$1" ]; do sleep 0.02; done; }'
        return [*IMMURE, "run", "-p", str(policy), "--", "sh", "-c", f"{ask}; {wait}; {script}"]

    return command


def until(terminal, pattern):
    """All that is shown before it."""
    return terminal.expect(f"(?s)(.*?){pattern}")[1].decode()


def reply(terminal, keys):
    shown = until(terminal, PROMPT)
    terminal.type(keys)
    return shown


def waiting():
    return [path.stem for path in Path(os.environ["IMMURE_HOME"]).glob("questions/*.json")]


def test_a_question_rings_shows_itself_and_gives_the_terminal_back(command, server):
    with Terminal(command("ask -d amount=5; read word; echo heard $word")) as terminal:
        shown = until(terminal, PROMPT)
        for part in ("\a", f"POST api.test:{server.port}/", "amount=5", "* /**"):
            assert part in shown
        assert (terminal.modes(), server.connections) == (terminal.first_modes, 0)
        terminal.type("y\n")
        terminal.expect("hello")
        assert terminal.is_raw()
        terminal.type("later\n")
        assert terminal.expect(r"heard (\w+)\r")[1] == b"later"
        assert (terminal.wait(), terminal.modes()) == (0, terminal.first_modes)
    (entry,) = (each for each in record() if "approved_by" in each)
    assert entry["approved_by"].endswith(f"(uid {os.geteuid()}), on the terminal")


def test_only_a_clear_yes_approves_and_t_covers_the_rest_of_the_task(command, server):
    with Terminal(command("for n in 1 2 3 4 5 6; do ask; done")) as terminal:
        for keys in ("\n", "n\n", "yy\n", CTRL_D):
            reply(terminal, keys)
            terminal.expect("refused")
        assert server.connections == 0
        reply(terminal, "t\n")
        assert (terminal.wait(), len(server.requests)) == (0, 2)


def test_the_workload_cannot_answer(command, server):
    inject = "import fcntl, termios; [fcntl.ioctl(0, termios.TIOCSTI, each) for each in (b'y', b'\\n')]"
    attempts = f'echo y; echo y > /dev/tty; echo y > /proc/self/fd/0; python3 -c "{inject}"; touch tried'
    with Terminal(command(f"ask & await shown; {attempts}; wait; ask")) as terminal:
        terminal.expect(PROMPT)
        Path("shown").touch()
        eventually(Path("tried").exists)
        terminal.type("n\n")
        terminal.expect("refused")
        assert server.connections == 0
        reply(terminal, "y\n")
        terminal.expect("hello")


def test_the_workload_cannot_draw_over_a_question_or_hear_its_answer(command):
    script = "ask & await shown; echo forged; touch drawn; read word; echo heard $word"
    with Terminal(command(script)) as terminal:
        terminal.expect(PROMPT)
        Path("shown").touch()
        eventually(Path("drawn").exists)
        terminal.type("yes\n")
        assert until(terminal, "forged") == "yes\r\n"
        terminal.expect("hello")
        terminal.type("mine\n")
        assert terminal.expect(r"heard (\w+)\r")[1] == b"mine"


def test_what_was_typed_before_the_question_does_not_answer_it(command, server):
    with Terminal(["sh", "-c", shlex.join(command("echo ready; await typed; ask; ask")) + " < /dev/null"]) as terminal:
        terminal.expect("ready")
        terminal.type("y\n")
        terminal.expect("y\r\n")
        Path("typed").touch()
        reply(terminal, "n\n")
        terminal.expect("refused")
        assert server.connections == 0
        reply(terminal, "y\n")
        terminal.expect("hello")


@pytest.mark.parametrize("pipeline", ["{} | cat", "echo data | {} 2>&1 | cat", "{} 2> errors"])
def test_in_a_pipeline_a_question_and_the_command_each_get_their_own_answer(command, server, pipeline):
    script = "ask; stty -echo < /dev/tty; echo word: > /dev/tty; read word < /dev/tty; echo heard ${#word}"
    with Terminal(["sh", "-c", pipeline.format(shlex.join(command(script)))]) as terminal:
        reply(terminal, "y\n")
        terminal.expect("word:")
        terminal.type("dummy\n")
        assert "dummy" not in until(terminal, "heard 5")
        assert (terminal.wait(), terminal.modes(), len(server.requests)) == (0, terminal.first_modes, 1)


def test_a_request_that_follows_a_key_is_asked_about_and_not_denied(command):
    with Terminal(command("echo ready; read word; ask")) as terminal:
        terminal.expect("ready")
        terminal.type("go\n")
        assert terminal.expect(f"refused|{PROMPT}")[0] != b"refused"
        terminal.type("y\n")
        terminal.expect("hello")


def test_no_question_is_shown_while_the_workload_reads_keys(command, server):
    script = "stty raw -echo; ask & key=$(head -c 2); echo heard $key; stty sane; wait"
    with Terminal(command(script, "[approvals]")) as terminal:
        terminal.expect("\a")
        assert immure("approvals").stdout
        terminal.type("y\n")
        assert "approval needed" not in until(terminal, "heard y")
        assert server.connections == 0
        reply(terminal, "y\n")
        terminal.expect("hello")


def test_with_the_terminal_in_use_and_no_approvals_section_the_answer_is_no(command):
    with Terminal(command("stty raw; ask; stty sane; ask")) as terminal:
        assert "approval needed" not in until(terminal, "refused")
        reply(terminal, "y\n")
        terminal.expect("hello")


def test_control_and_direction_characters_are_spelt_out(command):
    body = r"\033[2J\033]0;title\007\rAllow?\n\342\200\256txt.exe\302\233\377"
    with Terminal(command(f"printf '{body}' > body; ask --data-binary @body")) as terminal:
        shown = reply(terminal, "n\n").partition("approval needed")[2]
        assert r"\u001b[2J\u001b]0;title\u0007\rAllow?\n\u202etxt.exe\x9b\udcff" in shown
        assert shown.replace("\r\n", "").replace("\a", "", 1).isprintable()


def test_a_long_value_must_be_shown_whole_before_it_can_be_approved(command, server):
    with Terminal(command(f"ask -d {'x' * 3000}THE-END")) as terminal:
        assert "THE-END" not in reply(terminal, "y\n")
        assert "THE-END" in until(terminal, PROMPT)
        assert server.connections == 0
        terminal.type("y\n")
        terminal.expect("hello")


def test_questions_take_turns_and_an_answer_is_for_one_of_them(command, server):
    with Terminal(command("ask -d one & ask -d two; wait")) as terminal:
        first = reply(terminal, "y\ny\n")
        second = reply(terminal, "n\n")
        assert terminal.wait() == 0
    (request,) = server.requests
    assert f'"{request.body.decode()}"' in first
    assert f'"{request.body.decode()}"' not in second


@pytest.mark.parametrize("end", ["Ctrl-C", "SIGTERM"])
def test_ending_the_run_at_a_question_approves_nothing_and_restores_the_terminal(command, server, end):
    with Terminal(command("ask")) as terminal:
        terminal.expect(PROMPT)
        if end == "Ctrl-C":
            terminal.type(f"y{CTRL_C}")
        else:
            terminal.process.send_signal(signal.SIGTERM)
        assert terminal.wait() == (130 if end == "Ctrl-C" else 143)
        assert (terminal.modes(), server.connections, waiting()) == (terminal.first_modes, 0, [])


def test_a_question_answered_elsewhere_takes_what_was_half_typed_with_it(command):
    with Terminal(command("ask; read word; echo heard $word")) as terminal:
        reply(terminal, "ye")
        assert immure("approve", *waiting()).returncode == 0
        terminal.expect("no longer waiting")
        terminal.expect("hello")
        terminal.type("mine\n")
        assert terminal.expect(r"heard (\w+)\r")[1] == b"mine"


def test_a_question_that_expires_gives_the_terminal_back(command, server):
    with Terminal(command("ask", '[approvals]\nwait = "1s"')) as terminal:
        terminal.expect("refused")
        terminal.expect("nobody answered in time")
        assert (terminal.wait(), terminal.modes(), server.connections) == (0, terminal.first_modes, 0)


def test_a_python_program_asks_on_its_terminal_and_has_it_back_afterwards():
    with Terminal([sys.executable, "-c", PROGRAM]) as terminal:
        assert '"bob"' in reply(terminal, "y\n")
        terminal.expect("paid bob")
        reply(terminal, "n\n")
        terminal.expect("got Denied")
        reply(terminal, CTRL_C)
        terminal.expect("got KeyboardInterrupt")
        terminal.expect(r"name\?")
        terminal.type("erin\n")
        terminal.expect("hello, erin")
        assert (terminal.wait(), terminal.modes()) == (0, terminal.first_modes)


def test_the_relay_does_not_wait_for_keys_that_a_question_has_just_taken():
    program = """if True:
        import os, time
        from immure.cli.terminal import relay
        def question_takes_the_keys(_):
            relay.in_foreground = lambda _: True
            return os.read(0, 100)
        relay.in_foreground = question_takes_the_keys
        relay.InputRelay(os.pipe()[1], None)
        print("first?", flush=True)
        time.sleep(1)
        relay.screen.may_relay.clear()
        print("second?", flush=True)
        time.sleep(1)
        os.set_blocking(0, False)
        print("heard", os.read(0, 100).decode())
    """
    with Terminal([sys.executable, "-c", program]) as terminal:
        for question, keys in (("first", "n\n"), ("second", "y\n")):
            terminal.expect(question)
            terminal.type(keys)
        terminal.expect("heard y", patience=10)
