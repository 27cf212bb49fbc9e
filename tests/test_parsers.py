"""A quick and seeded form of `make fuzz`."""

import random

import pytest
from support.parsers import PARSERS


def mutated(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 4)):
        start, source = chance.randint(0, len(data)), chance.randint(0, len(data))
        pieces = (b"", chance.randbytes(1), data[source : source + 8], b"\xff" * 4, b"9" * 30, b"\n", b'"')
        data[start : start + chance.choice((0, 1, 1, 4, 1000))] = chance.choice(pieces)
    return bytes(data)


@pytest.mark.parametrize("name", PARSERS)
def test_damaged_input_gives_a_value_or_the_parsers_own_refusal(name):
    parser, chance = PARSERS[name], random.Random(0)
    for seed in parser.seeds:
        parser.check(seed)
    for _ in range(500):
        parser.check(mutated(chance.choice(parser.seeds), chance))
