import base64
import json
from hashlib import sha256
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from immure.record import merkle

CASES = Path(__file__).parents[3] / "shared" / "data" / "merkle"


def published(name):
    if not (path := CASES / f"{name}.jsonl").exists():
        pytest.skip(f"needs the published Merkle cases in ../shared/data/merkle/{path.name}")
    return [json.loads(line) for line in path.read_text().splitlines()]


def raw(text):
    return base64.b64decode(text or "")


def test_all_98_published_cases_get_their_verdict():
    verdicts = []
    for case in published("inclusion"):
        place, proof = (case["leafIdx"], case["treeSize"]), [*map(raw, case["proof"] or ())]
        verdicts.append((case, merkle.proves_inclusion(raw(case["leafHash"]), *place, proof, raw(case["root"]))))
    assert len(verdicts) == 98
    assert [case for case, is_accepted in verdicts if is_accepted == case["wantErr"]] == []


def split(lines):
    return max(2**power for power in range(20) if 2**power < len(lines))


def naive_root(lines):
    if len(lines) < 2:
        return sha256(b"\0" + lines[0] if lines else b"").digest()
    return sha256(b"\1" + naive_root(lines[: split(lines)]) + naive_root(lines[split(lines) :])).digest()


def naive_path(index, lines):
    if len(lines) == 1:
        return []
    if index < (k := split(lines)):
        return [*naive_path(index, lines[:k]), naive_root(lines[k:])]
    return [*naive_path(index - k, lines[k:]), naive_root(lines[:k])]


def numbered(count):
    return [b"%d" % number for number in range(count)]


def spoilt(proof):
    yield [*proof, bytes(32)]
    for place in range(len(proof)):
        yield [*proof[:place], *proof[place + 1 :]]
        yield [*proof[:place], sha256(proof[place]).digest(), *proof[place + 1 :]]


places = st.integers(1, 300).flatmap(lambda size: st.tuples(st.integers(0, size - 1), st.just(size)))


@given(st.lists(st.binary(max_size=70), max_size=40))
def test_the_root_is_the_recursive_one_after_every_leaf(lines):
    tree = merkle.Tree()
    assert tree.root() == naive_root([])
    for count, line in enumerate(lines, 1):
        tree.add(merkle.leaf_hash(line))
        assert (tree.size, tree.root()) == (count, naive_root(lines[:count]))


@given(places)
def test_an_inclusion_proof_is_the_recursive_one_and_proves_nothing_else(place):
    (index, size), lines = place, numbered(place[1])
    leaf, root = merkle.leaf_hash(lines[index]), naive_root(lines)
    proof = merkle.roots_of(merkle.inclusion_spans(index, size), map(merkle.leaf_hash, lines))
    assert proof == naive_path(index, lines)
    assert [other for other in range(-1, size + 1) if merkle.proves_inclusion(leaf, other, size, proof, root)] == [
        index
    ]
    assert not merkle.proves_inclusion(merkle.leaf_hash(b"other"), index, size, proof, root)
    assert not any(merkle.proves_inclusion(leaf, index, size, each, root) for each in spoilt(proof))
