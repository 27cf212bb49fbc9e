"""What is put aside for a question and brought back, of the things that tmux cannot show."""

import pytest

from immure.cli.terminal.screen_state import ScreenState

pytestmark = pytest.mark.suite("quick")

ALTERNATE, ST = "\x1b[?1049h", "\x1b\\"


def after(*pieces):
    """What comes before a question and after it, once a program has written these."""
    state = ScreenState()
    for piece in pieces:
        state.feed(piece.encode())
    return state.put_aside(covers=True).decode(), state.bring_back(covers=True).decode()


@pytest.mark.parametrize(
    "once",
    ["\a", "\x1b[6n", "\x1b[c", "\x1b]11;?\a", "\x1b]52;c;QQ==\a", "\x1b[22t", "\x1b[>1u", f"\x1bP$qm{ST}", "\x1b[3J"],
)
def test_only_what_draws_is_done_again(once):
    assert "onetwo" in after(f"{ALTERNATE}one{once}two")[1]


def test_the_recording_begins_again_when_the_screen_is_cleared():
    restoring = after(f"{ALTERNATE}old\x1b[31m\x1b[H\x1b[2Jnew")[1]
    assert ("old" in restoring, "\x1b[31m\x1b[H\x1b[2Jnew" in restoring) == (False, True)


def test_only_the_colours_that_the_program_still_has_changed_are_reset():
    aside, back = after("\x1b]4;1;red;2;?;3;blue\a\x1b]10;white;black\a\x1b]12;?\a\x1b]104;3\a\x1b]110\a")
    assert aside == f"{ALTERNATE}\x1b]104;1\a\x1b]111\a"
    assert back.startswith("\x1b]4;1;red\a\x1b]11;black\a\x1b[")


def test_styles_that_are_never_reset_do_not_pile_up():
    back = after("\x1b[1m", *(f"\x1b[38;2;{n % 256};{n // 256};0mx" for n in range(2000)))[1]
    assert back.endswith("\x1b[1m\x1b[38;2;207;7;0m")


@pytest.mark.parametrize(
    ("sent", "undoing", "redoing"),
    [
        ("\x1b[>31u", "\x1b[>0u", "\x1b[<u"),
        ("\x1b[?9001h", "\x1b[?9001l", "\x1b[?9001h"),
        ("\x1b[?1002h\x1b[?1002s\x1b[?1002l\x1b[?1002r", "\x1b[?1002l", "\x1b[?1002h"),
        ("\x1b]8;;https://example.com\a", f"\x1b]8;;{ST}", "\x1b]8;;https://example.com\a"),
        ("\x1b[?69h\x1b[5;9s", ALTERNATE, "\x1b[?69h\x1b[5;9s\x1b[?1049l"),
        (f"\x1b_Ga=T,z=9;AAAA{ST}", "\x1b_Ga=d", "\x1b[?1049l"),
        (f"\x1bPtmux;\x1b\x1b_Ga=T;AAAA\x1b{ST}{ST}", "\x1bPtmux;\x1b\x1b_Ga=d", "\x1b[?1049l"),
    ],
)
def test_what_could_spoil_a_question_is_undone_and_redone(sent, undoing, redoing):
    aside, back = after(sent)
    assert (undoing in aside, redoing in back) == (True, True)
