"""Variables and wildcards. The parser's library, a port of Docker's own code, is the reference where it is quick."""

import random

import pytest
from e2b_dockerfile_utils import PatternMatcher, ShellLex

from immure.images.dockerfile.ignore import IgnoreRules
from immure.images.dockerfile.plan import DockerfileError
from immure.images.dockerfile.words import Expander

VARIABLES = {"A": "ab/a.b", "E": "", "S": "b 'a'"}


def expand(word, **variables):
    return Expander("\\").word(word, VARIABLES | variables)


def is_ignored(rules, path):
    verdict, is_pruned = rules.top, False
    for name in path.split("/"):
        is_pruned |= verdict.hides_all_beneath
        verdict = rules.judge(verdict, name)
    return is_pruned or verdict.is_ignored


@pytest.mark.parametrize(
    ("word", "value"),
    [
        ("""$A-${A}'$A'"$A"\\$A$""", "ab/a.b-ab/a.b$Aab/a.b$A$"),
        ("${E:-x},${E-x},${U-x},${E:+x},${E+x},${U+x}", "x,,x,,x,"),
        ("${A#*a},${A##*a},${A%a*},${A%%a*}", "b/a.b,.b,ab/,"),
        ("${A/a/_},${A//a/_},${A//*/_},${A/\\//_}", "_b/a.b,_b/_.b,_,ab_a.b"),
    ],
)
def test_expansion(word, value):
    assert expand(word) == value


def test_expansion_agrees_with_the_reference():
    chance, reference = random.Random(1), ShellLex("\\", env=VARIABLES, skip_unset_env=False)
    plain = [*"ab.*? '\"\\", "$A", "$S", "$U", "$", "$1"]
    operators = [":-", "-", ":+", "+", ":?", "#", "##", "%", "%%", "/a", "//b"]

    def word(depth):
        if depth and chance.random() < 0.6:
            operator = chance.choice(operators)
            inner = word(depth - 1) + (f"/{word(0)}" if "/" in operator else "")
            return f"{word(0)}${{{chance.choice('AAESU')}{operator}{inner}}}"
        return "".join(chance.choices(plain, k=chance.randrange(3)))

    compared = 0
    for text in (word(2) for _ in range(3000)):
        try:
            expected = reference.process_word(text)
        except ValueError:
            continue
        assert expand(text) == expected, text
        compared += 1
    assert compared > 1000


def test_ignoring_agrees_with_the_reference():
    chance = random.Random(1)
    pieces = ["a", "b", ".", "/", "/", "*", "**", "**/", "?", "[ab]", "[^a]", "[a-c]", "\\*"]
    outcomes = []
    for _ in range(800):
        lines = [chance.choice(["", "", "!"]) + "".join(chance.choices(pieces, k=chance.randint(1, 4))) for _ in "1234"]
        rules, reference = IgnoreRules("\n".join(lines)), PatternMatcher(lines)
        for _ in range(8):
            path = "/".join(chance.choices(["a", "b", "ab", "a.b", "c", "*"], k=chance.randint(1, 4)))
            outcomes.append(reference.matches(path))
            assert is_ignored(rules, path) == outcomes[-1], (lines, path)
    assert 1000 < sum(outcomes) < len(outcomes) - 1000


def test_a_pattern_that_would_make_a_regular_expression_backtrack_is_answered():
    pattern = "*a" * 40 + "b"
    assert expand(f"${{V##{pattern}}}", V="a" * 200) == "a" * 200
    assert [is_ignored(IgnoreRules(pattern), "a" * 200 + end) for end in "ab"] == [False, True]


@pytest.mark.parametrize("pattern", ["[a", "[]", "a\\", "!"])
def test_a_malformed_pattern_is_refused_by_its_line(pattern):
    with pytest.raises(DockerfileError, match=r"\.dockerignore: line 3"):
        IgnoreRules(f"# [\nfine\n{pattern}")
