"""Questions under programs that own the screen, in a real terminal emulator."""

import shlex
from pathlib import Path

import pytest
from support import PYTHON, eventually, immure, need
from support.questions import PROMPT, asking_command, waiting
from support.servers import Http
from support.tmux import Tmux

from immure.cli.terminal.screen_state import MAX_RECORDED

pytestmark = [pytest.mark.usefixtures("project"), pytest.mark.suite("system")]

CTRL_C, CTRL_Z, END = "\x03", "\x1a", "\x1b[F"
EARLIER = "".join(f"earlier line {number}\r\n" for number in range(30))
#: Whatever could hide, garble or displace a question, or change how its keys arrive.
HOSTILE = (
    "\x1b[2;3H\x1b[1;32mgreen \x1b[38;5;99;44mand 日本語\x1b[39m"
    "\x1b]10;#102030\a\x1b]11;#102030\a\x1b[5;7r\x1b[?6h\x1b[2;9H"
    "\x1b[?7l\x1b[4h\x1b[?25l\x1b[?1h\x1b=\x1b[?1000h\x1b[?1003;1006h\x1b[?2004h"
    "\x1b[>4;2m\x1b[>31u\x1b)0\x0e\x1b[8m\x1b[?2026h"
)
#: Each is what a program draws before a question, what it draws meanwhile, and immure's options.
DRAWINGS = {
    "main screen": (EARLIER + HOSTILE, "lqk\r\n\n\nmqj", ()),
    "alternate screen": (f"{EARLIER}\x1b[?1049h\x1b[H\x1b[2J{HOSTILE}", "lqk\r\n\n\nmqj", ()),
    "alternate screen, not cleared": ("one\r\ntwo\r\n\x1b[?1049h\x1b[33mthree\x1b7\r\n\a", "\x1b8four", ()),
    "alternate screen, left": (f"{EARLIER}\x1b[31mred\x1b[?1049h\x1b[0;4mother", "\x1b[?1049l again", ()),
    "saved cursor": ("one\x1b[35m\x1b7\x1b[0m\r\ntwo", " three\x1b8 four", ()),
    "last column": ("x" * 80, "next line", ()),
    "cut sequence": ("one \x1b[3", "1mtwo", ()),
    "cut sequence, unfiltered": ("\x1b[?1049hone \x1b[3", "1mtwo", ("--terminal-allow", "all")),
    "cut character, unfiltered": ("one \udce6\udc97", "\udca5", ("--terminal-allow", "all")),
}
QUICK = ("alternate screen",)


@pytest.fixture
def server():
    with Http() as server:
        yield server


@pytest.fixture
def run(server, tmp_path):
    def run(script, more="", options=(), **window):
        return Tmux(asking_command(server, tmp_path, script, more, options), **window)

    return run


def approve(tmux):
    tmux.type(f"y{tmux.expect(PROMPT)[1]}\r")


def drawn_unconfined(*files):
    """What the terminal is like after these files, with no immure and no question."""
    # The terminal answers the query only once it has dealt with everything before it.
    script = f"stty raw -echo; cat {' '.join(files)}; printf '\\033[5n'; head -c 4 > /dev/null; touch control"
    with Tmux(["sh", "-c", f"{script}; sleep 600"]) as tmux:
        eventually(Path("control").exists)
        return tmux.snapshot()


@pytest.mark.parametrize(
    "name", [each if each in QUICK else pytest.param(each, marks=pytest.mark.slow) for each in DRAWINGS]
)
def test_a_question_is_plain_to_read_and_leaves_no_trace(run, server, name):
    immure("run", "--", "true")  # A first run may have notices, which the control's screen would lack.
    before, during, options = DRAWINGS[name]
    Path("before").write_bytes(before.encode(errors="surrogateescape"))
    Path("during").write_bytes(during.encode(errors="surrogateescape"))
    script = "stty raw -echo; cat before; ask -o /dev/null & await shown; cat during; touch drawn; sleep 600"
    with run(script, options=options) as tmux:
        number = tmux.expect(PROMPT)[1]
        Path("shown").touch()
        eventually(Path("drawn").exists)
        lines, modes = tmux.snapshot()
        assert lines[0].startswith("\x1b[7m immure: approval needed")
        assert f"what     network.request GET api.test:{server.port}/" in lines
        assert not any("\x1b" in line or "\x0e" in line for line in lines[2:])
        assert (modes["pane_fg"], modes["pane_bg"], modes["cursor_flag"]) == ("default", "default", "1")
        assert modes["mouse_all_flag"] == "0"
        tmux.type(f"y{number}\r")
        tmux.expect_snapshot(drawn_unconfined("before", "during"))
        eventually(lambda: server.requests)


@pytest.mark.slow
def test_vim_is_as_it_was_and_gets_what_was_typed_at_it(run, server):
    Path("note.py").write_text("def greet():\n    return 'hello'\n")
    with run(f"(await go; ask > /dev/null) & {need('vim')} -u DEFAULTS -i NONE -n note.py") as tmux:
        tmux.expect("greet")
        tmux.type("Go# sa")
        tmux.expect("(?s)# sa.*INSERT")
        Path("go").touch()
        tmux.expect(PROMPT)
        tmux.type("y yes\r")
        tmux.expect("kept for the program: 6")
        assert server.connections == 0
        approve(tmux)
        tmux.expect("(?s)def greet.*# say yes.*INSERT")
        assert "immure" not in tmux.text()
        eventually(lambda: server.requests)


@pytest.mark.slow
def test_less_is_as_it_was_after_a_question_that_is_answered_elsewhere(run):
    with run(f"(await go; ask > /dev/null) & seq 1000 1999 | {need('less')}") as tmux:
        tmux.expect("1022\n:")
        tmux.type(" ")
        tmux.expect("1045\n:")
        before = tmux.snapshot()
        Path("go").touch()
        tmux.expect(PROMPT)
        assert immure("approve", *waiting()).returncode == 0
        tmux.expect_snapshot(before)
        tmux.type(" ")
        tmux.expect("1068\n:")


#: Like most full-screen programs, it redraws only if its size has really changed.
PAINTER = """
import os, sys, time
os.write(1, b"\\x1b[?1049h" + b"\\x1b[Hbusy" * int(sys.argv[1]))
known = None
while True:
    if known != (known := os.get_terminal_size()):
        os.write(1, b"\\x1b[Hpainted for %d by %d\\x1b[K" % (known.lines, known.columns))
    time.sleep(0.01)
"""


@pytest.mark.slow
def test_a_program_that_has_drawn_too_much_to_record_is_made_to_redraw(run):
    Path("painter.py").write_text(PAINTER)
    with run(f"stty raw; (await go; ask > /dev/null) & {PYTHON} painter.py {MAX_RECORDED // 5}") as tmux:
        tmux.expect("painted for 24 by 80")
        before = tmux.snapshot()
        Path("go").touch()
        approve(tmux)
        tmux.expect_snapshot(before)


@pytest.mark.slow
def test_a_long_question_is_paged_follows_a_resize_and_cannot_be_approved_unread(run, server):
    Path("painter.py").write_text(PAINTER)
    script = f"stty raw; (await go; ask -d '{'x' * 3000} THE-END' > /dev/null) & {PYTHON} painter.py 1"
    with run(script, size=(10, 50)) as tmux:
        tmux.expect("painted for 10 by 50")
        Path("go").touch()
        tmux.expect("(?s)^ immure: approval needed.*lines 1-5 of.*Read to the end")
        tmux.type(" ")
        tmux.expect("lines 6-10 of")
        tmux.resize(20, 70)
        tmux.expect("(?s)^ immure: approval needed.*lines 6-20 of.*Read to the end")
        tmux.type(END)
        tmux.expect("THE-END")
        approve(tmux)
        tmux.expect("painted for 20 by 70")
        eventually(lambda: server.requests)


@pytest.mark.slow
@pytest.mark.parametrize("keys", ["none\r", CTRL_C])
def test_a_flood_of_questions_is_refused_at_once(run, server, keys):
    flood = "for n in $(seq 12); do ask -d $n >> said & done; wait"
    with run(f"stty raw -echo; {flood}; echo all over; head -c 1 > heard; echo thanks; sleep 600") as tmux:
        tmux.expect(f"(?s)11 more waiting.*{PROMPT}")
        tmux.type(keys)
        tmux.expect("all over")
        tmux.type("k")
        tmux.expect("thanks")
    assert (Path("said").read_text(), server.connections) == ("refused\n" * 12, 0)
    assert Path("heard").read_text() == (CTRL_C if keys == CTRL_C else "k")


@pytest.mark.slow
def test_an_answer_to_a_question_that_the_workload_drew_approves_no_real_one(run, server):
    with run("stty raw -echo; ask & cat > heard") as tmux:
        real = int(tmux.expect(PROMPT)[1])
        tmux.type(f"y{real + 1}\r")
        tmux.expect("not this question's number")
        assert server.connections == 0
        approve(tmux)
        tmux.expect("hello")
    assert Path("heard").read_text() == ""


@pytest.mark.slow
def test_endless_queries_neither_answer_a_question_nor_keep_it_away(run, server):
    queries = r"while printf '\033[6n\033[c\033[>q\033[5n'; do sleep 0.02; done"
    with run(f"stty raw -echo; ({queries}) & (await heard; ask) & cat > heard") as tmux:
        tmux.expect(PROMPT)
        assert ("kept" in tmux.text(), server.connections) == (False, 0)
        approve(tmux)
        tmux.expect("hello")
        eventually(Path("heard").read_bytes)


@pytest.mark.slow
@pytest.mark.parametrize("rest", ["", " | cat"])
def test_ctrl_z_gives_the_shell_its_screen_and_fg_brings_the_question_back(server, tmp_path, rest):
    Path("job").write_text("exec " + shlex.join(asking_command(server, tmp_path, "ask")))
    with Tmux(["env", "PS1=outer> ", need("dash"), "-i"]) as tmux:
        tmux.expect("outer>")
        tmux.type(f"sh job{rest}\r")
        tmux.expect(PROMPT)
        tmux.type(CTRL_Z)
        tmux.expect(r"(?s)sh job.*Stopped.*outer>")
        assert tmux.modes()["alternate_on"] == "0"
        tmux.type("printf '\\033[H\\033[2J'; echo $((6 * 7))\r")
        tmux.expect("^42\nouter>")
        tmux.type("fg\r")
        approve(tmux)
        tmux.expect(r"hello\nouter>")
