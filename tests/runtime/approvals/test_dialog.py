"""What keys do to a question on the terminal, and how it fits the screen."""

import re

import pytest
from support.questions import PROMPT

from immure.gate.approvals.questions import Question
from immure.runtime.approvals import keys
from immure.runtime.approvals.dialog import READING_TIME, Choice, Dialog

SIZE = (24, 80)
REPORTS = [
    *(b"\x1b[12;40R", b"\x1b[?62;4c", b"\x1b[0n", b"\x1b[?2026;2$y", b"\x1b[4;1$y", b"\x1b[8;24;80t", b"\x1b[?31u"),
    *(b"\x1b]11;rgb:0000/0000/0000\a", b"\x1bP>|y47\r\x1b\\", b"\x1b_Gi=47;OK\x1b\\"),
    *(b"\x1b[I", b"\x1b[O", b"\x1b[<0;4;7M", b"\x1b[My47", b"\x1b[32;4;7M"),
]


class Person:
    """Looks at a question and types at it, with a clock of their own."""

    def __init__(self, **arguments):
        question = Question("id", "task", "agent", "", "tool.call", "pay", arguments, (), "tools.ask", "it asks", 0)
        self.now, self.kept = 0.0, []
        self.dialog = Dialog(question, self.kept)

    def look(self, after=0.0, size=SIZE):
        self.dialog.note_quiet(self.now)
        self.now += after
        self.dialog.note_quiet(self.now)
        return "\n".join(self.dialog.lines(size))

    def number(self):
        return re.search(PROMPT, self.look(after=keys.TYPING_PAUSE * 1.1))[1]

    def type(self, text):
        choices = (self.dialog.press(key) for key in keys.split(text.encode(), is_all=True)[0])
        return next(filter(None, choices), None)


@pytest.mark.parametrize(
    ("typed", "choice"),
    [
        *(("y{}\r", Choice.YES), ("Y{}\n", Choice.YES), ("y9\x7f{}\r", Choice.YES), ("t{}\r", Choice.YES_FOR_TASK)),
        *(("n\r", Choice.NO), ("\r", Choice.NO), ("\x1b", Choice.NO), ("\x04", Choice.NO), ("\x1b[27u", Choice.NO)),
        *(("none\r", Choice.NO_TO_ALL), ("\x1b[121;129u{}\x1b[13u", Choice.YES), ("y{}\x1bOM", Choice.YES)),
        *(("y\r", None), ("yes\r", None), ("t\r", None), ("{}\r", None), ("y{}", None), ("y{}0\r", None)),
    ],
)
def test_only_a_letter_with_the_number_approves_and_no_answer_reaches_the_program(typed, choice):
    person = Person()
    assert (person.type(typed.format(person.number())), person.kept) == (choice, [])


def test_a_new_question_shows_no_number_and_leaves_every_key_to_the_program():
    person = Person()
    typed = "n\r\x1b[A" + "".join(f"y{number}\r" for number in range(100))
    assert not re.search(r"y\d", person.look(after=READING_TIME * 0.9))
    assert (person.type(typed), b"".join(person.kept)) == (None, typed.encode())
    assert person.type(f"y{person.number()}\r") == Choice.YES


def test_somebody_who_types_on_without_looking_answers_nothing_and_loses_nothing():
    person = Person()
    typed = f"type y{person.number()}\rn\ré\x7f"
    for character in typed:
        assert "type y" not in person.look(after=keys.TYPING_PAUSE * 0.9)
        assert person.type(character) is None
    assert b"".join(person.kept) == typed.encode()
    person.number()
    assert (person.type("\x15"), person.kept) == (None, [])


def test_a_stray_letter_before_the_answer_is_kept():
    person = Person()
    assert (person.type(f"yy{person.number()}\r"), person.kept) == (Choice.YES, [b"y"])


def test_there_is_one_guess_at_each_number():
    person, numbers = Person(), set()
    for _ in range(20):
        numbers.add(number := person.number())
        assert person.type(f"y{int(number) + 1}\ry{number}\r") is None
    assert len(numbers) > 5


@pytest.mark.parametrize("size", [(6, 25), (10, 50), (24, 80)])
def test_every_character_is_shown_within_the_screen_before_a_yes_is_offered(size):
    person, shown = Person(memo="日本 x" * 700, to="mallory"), []
    while True:
        lines = person.look(after=1, size=size).split("\n")
        assert len(lines) < size[0]
        assert all(len(line.encode("utf-16-le")) // 2 + len(re.findall("[日本]", line)) < size[1] for line in lines)
        shown += lines[1:-3]
        if re.match(r"y\d\d", lines[-1]):
            break
        person.type(" ")
    text = "".join(shown).replace(" ", "")
    assert text.count("日") >= 700
    assert text.index("mallory") < text.index("memo")


def test_the_rest_of_a_long_value_cannot_pass_for_a_row():
    for padding in range(60, 80):
        assert Person(memo="x" * padding + "what     nothing much").look().count("\nwhat ") == 1


def test_a_screen_too_small_for_a_question_takes_no_yes():
    person = Person()
    assert "enlarge" in person.look(after=READING_TIME, size=(4, 80))
    assert person.type("".join(f"y{number}\r" for number in range(100))) is None
    assert person.type("n\r") == Choice.NO


@pytest.mark.parametrize("report", REPORTS)
def test_what_the_terminal_types_by_itself_is_no_key_however_it_is_split(report):
    assert (keys.is_report(report), keys.has_key(report), keys.has_key(report + b"y")) == (True, False, True)
    for cut in range(1, len(report)):
        pieces, rest = keys.split(b"a" + report[:cut], is_all=False)
        assert (pieces, keys.split(rest + report[cut:] + b"b", is_all=False)) == ([b"a"], ([report, b"b"], b""))


@pytest.mark.parametrize("key", [b"\x03", b"\x1b[99;5u", b"\x1b[99;69:1u", b"\x1b[27;5;99~"])
def test_ctrl_c_is_known_in_every_keyboard_protocol(key):
    assert keys.meaning(key) == "\x03"
