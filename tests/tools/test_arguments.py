import enum
import math
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import pytest
from support.gating import echo, refusal


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


#: A check, values that pass it, and values that fail it.
CHECKS = {
    "range": (
        {"min": 1, "max": 100},
        [1, 100, 99.5, Decimal("100.00"), Fraction(3, 2), [1, 100], (2, [3]), []],
        [0, 100.0000001, Decimal("100.00000000000000000001"), "50", True, None, [1, 101], {"a": 1}, 1j],
    ),
    "finite": ({"min": 0}, [0, 1e308], [math.nan, math.inf, Decimal("NaN"), Decimal("1e-999999999"), -1e-300]),
    "tenths": ({"max": 0.3}, [0.3, Decimal("0.3")], [0.1 + 0.2]),
    "integer": ({"type": "integer"}, [3, -3], [3.5, True, "3"]),
    "boolean": ({"type": "boolean"}, [True, False], [0, "true", None]),
    "string": ({"type": "string"}, ["", Path("a")], [1, b"a", None, {"a": "b"}]),
    "choices": ({"choices": ["red", 1]}, ["red", Colour.RED, 1.0, {"red"}], ["Red", Colour.BLUE, True, "1", None]),
    "flag": ({"choices": [False]}, [False], [0, "", None]),
    "pattern": ({"pattern": "[a-z]+|x1"}, ["abc", "x1"], ["abc\n", "abc1", "1abc", "", 1, "a" * 10_001]),
    "long-pattern": ({"pattern": "a*", "max_length": 20_000}, ["a" * 20_000], ["a" * 20_001]),
    "length": ({"max_length": 2}, ["", "\u00e9\u00e9", ["ab", "cd"]], ["abc", ["ab", "cde"], 1]),
    "items": (
        {"max_items": 2},
        [[1, 2], "one long item", {"a": 1}],
        [[1, 2, 3], [[1, 2], [3]], [[], [], []], dict.fromkeys("abc"), range(3)],
    ),
    "optional": ({"min": 1, "optional": True}, [None, 1], [0, [None], ""]),
}


@pytest.mark.parametrize("name", CHECKS)
def test_a_check_passes_only_what_it_describes(granting, name):
    check, good, bad = CHECKS[name]
    tool = echo(granting(put={"args": {"value": check}}), "put")
    assert [tool(value=each)["value"] for each in good] == good
    assert [each for each in bad if refusal(tool, value=each) != "tools.args.value"] == []


def test_nobody_is_asked_about_an_argument_that_fails(granting):
    asked = []
    task = granting(approver=lambda each: asked.append(each) or True, put={"ask": True, "args": {"n": {"max": 1}}})
    assert [refusal(echo(task, "put"), n=n) for n in (2, 1)] == ["tools.args.n", None]
    assert [each.arguments for each in asked] == [{"n": 1}]


@pytest.fixture
def folder(tmp_path):
    for name in ("docs/sub", "docs-private"):
        (tmp_path / name).mkdir(parents=True)
    for name, target in {"in": "sub", "out": "../docs-private", "loop": "loop", "dangling": "../new"}.items():
        (tmp_path / "docs" / name).symlink_to(target)
    return tmp_path / "docs"


def test_the_function_gets_the_real_path_beneath_the_folder(granting, folder):
    tool, real = echo(granting(put={"args": {"path": {"beneath": folder}}}), "put"), folder / "sub/a"
    for spelling in ("sub/a", "in/a", "../docs/sub/./a", str(real)):
        assert tool(path=spelling)["path"] == str(real)
    assert tool(path=[Path("in/a"), "~"])["path"] == [real, f"{folder}/~"]


def test_no_spelling_leads_out_of_the_folder(granting, folder):
    tool = echo(granting(put={"args": {"path": {"beneath": folder}}}), "put")
    assert refusal(tool, path="a") is None
    ways = ["..", f"{folder}-private/a", "out/a", "out/..", "dangling", "loop/../out/a", "", "a\0", b"a", 0, ["a", "/"]]
    assert [way for way in ways if refusal(tool, path=way) != "tools.args.path"] == []


def test_a_link_that_is_planted_while_a_person_thinks_is_noticed(granting, folder):
    def approver(question):
        if question.arguments["path"].endswith("swapped"):
            (folder / "swapped").symlink_to("../docs-private")
        return True

    tool = echo(granting(approver=approver, put={"ask": True, "args": {"path": {"beneath": folder}}}), "put")
    assert [refusal(tool, path=each) for each in ("kept", "swapped")] == [None, "tools.args.path"]


def test_hidden_files_and_the_state_folder_are_beneath_nothing(granting, folder, monkeypatch):
    monkeypatch.setenv("IMMURE_HOME", str(folder / "state"))
    task = granting(files={"hide": [folder / "sub"]}, put={"args": {"path": {"beneath": folder}}})
    found = [refusal(echo(task, "put"), path=each) for each in ("a", "in/a", "state/tasks")]
    assert found == [None, "tools.args.path", "tools.args.path"]


@pytest.mark.parametrize("is_swapped", [False, True])
def test_the_folder_is_where_it_was_at_the_start(granting, folder, is_swapped):
    tool = echo(granting(put={"args": {"path": {"beneath": folder / "in"}}}), "put")
    (folder / "sub").rmdir()
    if is_swapped:  # As a command can do, if the folder lies in its workspace.
        (folder / "sub").symlink_to("../docs-private")
    else:
        (folder / "sub").mkdir()
    assert refusal(tool, path="a") == ("tools.args.path" if is_swapped else None)
