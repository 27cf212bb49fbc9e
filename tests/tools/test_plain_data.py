"""A person who approves a call sees exactly the values that the function will get."""

from decimal import Decimal
from fractions import Fraction

import pytest
from support.gating import echo, entries


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (1234567890123456789, "1234567890123456789"),
        (0.1 + 0.2, "0.30000000000000004"),
        (Decimal("19.99"), "19.99"),
        (Decimal("1234567890123456789.01"), '"1234567890123456789.01"'),
        (Fraction(1, 3), '"1/3"'),
        ({"b": 1, "2": 2, "1": 3}, '{"b": 1, "2": 2, "1": 3}'),
        ("a\u200b\u3164\ufe0f\U000e0100b", r'"a\u200b\u3164\ufe0f\U000e0100b"'),
        (r"a\u200b", r'"a\\u200b"'),
    ],
)
def test_a_question_has_every_digit_and_character(granting, value, shown):
    asked = []
    task = granting(approver=lambda question: asked.append(question) or True, pay={"ask": True})
    assert echo(task, "pay")(value=value) == {"value": value}
    assert str(asked[0]).splitlines()[-1] == f"  value = {shown}"
    assert entries(task, "write")[-1]["arguments"] == asked[0].arguments
