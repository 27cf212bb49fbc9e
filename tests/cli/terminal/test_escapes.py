"""The filter between a workload's output and the user's terminal."""

import random
import re
import subprocess

import pytest
from support import need

from immure.cli.terminal import escapes
from immure.cli.terminal.escapes import EscapeFilter

ST = "\x1b\\"

DRAWING = [
    "plain text\r\n\twith é, Ý, 日本語, 🎉\b\a",
    *("\x1b[1;38;2;10;20;30m", "\x1b[4:3m", "\x1b[12;40H", "\x1b[2J\x1b[3J\x1b[K", "\x1b7\x1b8\x1bM", "\x1b(0q\x1b(B"),
    *("\x1b[?1049h", "\x1b[?1006;1000h", "\x1b[?2004h", "\x1b[?2026h", "\x1b[?25l", "\x1b[5 q", "\x1b[2;20r"),
    *("\x1b[>1u", "\x1b[<u", "\x1b[?u", "\x1b[>4;2m", "\x1b="),
    *("\x1b[6n", "\x1b[c", "\x1b[>c", "\x1b[>q", "\x1b[?2026$p", "\x1b[14t", "\x1b[18t", "\x1b[?996n"),
    *("\x1b]11;?\a", f"\x1b]4;1;?;2;?{ST}", "\x1b]12;#ff0000\a", "\x1b]104\a", f"\x1bP$qm{ST}", f"\x1bP+q5463{ST}"),
    *("\x1b]0;✳ a title\a", f"\x1bktitle{ST}", "\x1b[22;0;0t", "\x1b]9;4;1;50\a", "\x1b]133;D;0\a"),
    f"\x1b]8;id=1;https://example.com/a?b=c;d{ST}link\x1b]8;;{ST}",
    *(f'\x1bP0;1q"1;1;2;2#0;2;0;0;0#0~~-{ST}', f"\x1b_Ga=T,f=100,t=d,m=1;AAAA{ST}", f"\x1b_Gm=0;AAAA{ST}"),
    "\x1b]1337;File=name=YQ==;size=3;inline=1;width=50%:AAAA\a",
    f"\x1bPtmux;\x1b\x1b_Ga=T;AAAA\x1b\x1b\\{ST}",
]

ACTING = {
    "clipboard": [
        *("\x1b]52;c;RFVNTVk=\a", f"\x1b]52;;RFVNTVk={ST}", "\x1b]1337;Copy=:RFVNTVk=\a", f"\x1b]5522;type=write{ST}"),
        f"\x1bPtmux;\x1b\x1b]52;c;RFVNTVk=\a{ST}",
    ],
    "clipboard-read": ["\x1b]52;c;?\a", f"\x1b]5522;type=read;dGV4dA=={ST}"],
    "notifications": ["\x1b]9;3 tests passed\a", "\x1b]777;notify;a;b\a", f"\x1b]99;;done{ST}"],
    "all": [
        *("\x1b[21t", "\x1b[20t", "\x1b[8;1;1t", "\x1b[2t", "\x1b[5i", "\x1b[?5i", "\x1b[2h", "\x1b[1;1;1;1;1;1*y"),
        *("\x1b[?3h", "\x1b[?38h", "\x1b[?5522h", '\x1b[61"p', "\x1b%@", "\x1b G", "\x1bZ", "\x05", "\x9b", "\x9d"),
        *("\x1b]052;c;?\a", "\x1b]5\n2;c;?\a", "\x1b]52;c;QQ==;?\a", f"\x1b]5522;type=write:type=read{ST}"),
        *("\x1b]9;7;calc\a", "\x1b]50;?\a", "\x1b]7;file:///tmp\a", "\x1b]633;E;id\a", "\x1b]2;a\x9c\x9d52;c;?\a"),
        *("\x1b]8;;file:///tmp/a.desktop\a", "\x1b]8;;ssh://example.com\a", f"\x1b]5113;ac=send{ST}"),
        *("\x1b]1337;File=name=YQ==:AAAA\a", "\x1b]1337;File=inline=1;inline=0:AAAA\a", "\x1b]1337;SetProfile=a\a"),
        *(f"\x1b_Ga=T,t=f;L2V0Yw=={ST}", f"\x1b_Gt=d,t=t;L2V0Yw=={ST}", f"\x1b_Gt=s;YQ=={ST}"),
        *(f'\x1bP@kitty-cmd{{"cmd":"ls"}}{ST}', f"\x1bP1000p{ST}", f"\x1bP0;1|17/6964{ST}", f"\x1bP$q;id\n{ST}"),
        *(f"\x1b^private{ST}", f"\x1bXstring{ST}", f"\x1bPtmux;\x1b\x1b[21t{ST}"),
    ],
}
ACTS = [(grant, sequence) for grant, sequences in ACTING.items() for sequence in sequences]


def filtered(text, granted=(), piece=None):
    """What passes, and the grants that the rest needs."""
    data, escape_filter = text.encode(errors="surrogateescape"), EscapeFilter(granted)
    piece = piece or len(data) or 1
    passed = b"".join(escape_filter.feed(data[start : start + piece]) for start in range(0, len(data), piece))
    return passed.decode(), {effect.grant for effect in escape_filter.withheld}


@pytest.mark.parametrize("piece", [None, 1, 3])
def test_what_draws_passes_unchanged_however_it_is_split(piece):
    for sequence in DRAWING:
        assert filtered(f"a{sequence}b", piece=piece) == (f"a{sequence}b", set())


@pytest.mark.parametrize("piece", [None, 1, 3])
def test_what_acts_passes_only_with_its_own_grant(piece):
    for grant, sequence in ACTS:
        others = set(ACTING) - {grant, "all"}
        assert filtered(f"a{sequence}b", others, piece) == ("ab", {grant}), repr(sequence)
        assert filtered(f"a{sequence}b", [grant], piece) == (f"a{sequence}b", set())


@pytest.mark.parametrize(
    ("sent", "passed"),
    [
        ("\x1b\x1b[5i]52;c;?\a", "]52;c;?\a"),
        ("\x1b\x00]52;c;?\a", "]52;c;?\a"),
        ("\x1b[2\n1t", "[2\n1t"),
        ("\x1b]0;title\x1b]52;c;?\a", ""),
        ("\x1b]52;c;?\x18after", "after"),
        (f"\x1bP\x1b]52;c;?\a{ST}", ""),
        ("\udc9d52;c;?\udc9c", "\ufffd52;c;?\ufffd"),
        ("\udcc2\x1b[5i\udc9b21t", "\ufffd\ufffd21t"),
        ("\udcc0\udc9b[21t", "\ufffd\ufffd[21t"),
        ("**\x18B00000000000000", "**B00000000000000"),
        ("\x1b[?1000;38;1006h", "\x1b[?1000;1006h"),
        ("\x1b]Rtext", "text"),
    ],
)
def test_a_malformed_or_disguised_sequence_leaves_only_text(sent, passed):
    assert filtered(sent)[0] == filtered(sent, piece=1)[0] == passed


def test_a_probe_for_an_optional_feature_is_withheld_without_a_notice():
    for probe in ("7501;?", "7501;state=working:app=codex", "99;i=opentui:p=?;", "1337;Capabilities"):
        assert filtered(f"a\x1b]{probe}\ab") == ("ab", set())


def test_in_an_eight_bit_encoding_no_byte_of_a_character_is_a_control():
    assert EscapeFilter((), "latin-1").feed(b"caf\xe9 \xc3\x9d52;c;?\a") == b"caf\xe9 \xc352;c;?\a"


def test_a_string_without_end_is_not_kept(monkeypatch):
    monkeypatch.setattr(escapes, "MAX_STRING_LENGTH", 100)
    assert filtered(f"\x1bPq{'~' * 90}{ST}after", piece=7)[1] == set()
    assert filtered(f"\x1bPq{'~' * 900}{ST}after", piece=7) == ("after", {"all"})


def test_no_mixture_of_fragments_adds_up_to_an_action():
    fragments = ["\x1b", "\x1b", "]", "[", "P", "\\", "\a", "\x18", "\n", "52;c;?", "21t", "tmux;", "0;", "q", "\x9d"]
    chance = random.Random(1)
    for _ in range(5000):
        sent = "".join(chance.choices(fragments, k=10))
        passed = filtered(sent)[0]
        assert passed == filtered(sent, piece=1)[0] == filtered(passed)[0], repr(sent)
        assert not re.search(r"\x9d|\x1b[\x00-\x1a]*(\]52|\[21t)", passed), repr(sent)


@pytest.mark.parametrize("terminal", ["xterm-256color", "tmux-256color", "screen", "linux", "vt100"])
def test_what_terminfo_gives_for_drawing_passes(terminal):
    names = "clear smcup rmcup civis cnorm cvvis smkx rmkx sgr0 bold sitm smacs rmacs enacs flash sc rc ri el ed smir"
    for name in (*names.split(), "cup 3 4", "setaf 100", "csr 1 9", "il 2", "dch 2", "indn 2", "rin 2", "ech 2"):
        sequence = subprocess.run([need("tput"), "-T", terminal, *name.split()], capture_output=True).stdout.decode()
        assert filtered(sequence) == (sequence.replace("\0", ""), set()), name
