"""The Merkle tree of RFC 9162, section 2.1, in memory that grows with the logarithm of its size."""

from collections.abc import Iterable, Sequence
from hashlib import sha256

HASH_BYTES = 32

#: A run of leaves: the first, and the one after the last.
Span = tuple[int, int]


def leaf_hash(data: bytes) -> bytes:
    return sha256(b"\0" + data).digest()


def _node(left: bytes, right: bytes) -> bytes:
    return sha256(b"\1" + left + right).digest()


class Tree:
    """A Merkle tree that keeps only the roots of its perfect subtrees, one for each set bit of its size."""

    def __init__(self) -> None:
        self.size = 0
        self._peaks: list[bytes] = []

    def add(self, leaf: bytes) -> None:
        """Add a leaf. An interruption leaves it either wholly added or absent."""
        peaks, carries = self._peaks, self.size
        kept = len(peaks)
        while carries & 1:
            kept -= 1
            leaf = _node(peaks[kept], leaf)
            carries >>= 1
        peaks[kept:], self.size = (leaf,), self.size + 1

    def root(self) -> bytes:
        if not self._peaks:
            return sha256().digest()
        root = self._peaks[-1]
        for peak in reversed(self._peaks[:-1]):
            root = _node(peak, root)
        return root


def _middle(start: int, end: int) -> int:
    """Return where a span splits: after the largest power of two that is less than its length."""
    return start + (1 << (end - start - 1).bit_length() - 1)


def inclusion_spans(index: int, size: int) -> list[Span]:
    """List the subtrees whose roots prove one leaf, from its sibling upwards."""
    spans, start, end = [], 0, size
    while end - start > 1:
        middle = _middle(start, end)
        spans.append((middle, end) if index < middle else (start, middle))
        start, end = (start, middle) if index < middle else (middle, end)
    return spans[::-1]


def roots_of(spans: Sequence[Span], leaves: Iterable[bytes]) -> list[bytes]:
    """Return the root of each span, in one pass over the leaves. The spans do not overlap."""
    trees = {span: Tree() for span in spans}
    ahead = sorted(spans, reverse=True)
    for index, leaf in enumerate(leaves):
        if ahead and index == ahead[-1][1]:
            ahead.pop()
        if not ahead:
            break
        if index >= ahead[-1][0]:
            trees[ahead[-1]].add(leaf)
    return [trees[span].root() for span in spans]


def proves_inclusion(leaf: bytes, index: int, size: int, proof: Sequence[bytes], root: bytes) -> bool:
    if not 0 <= index < size or len(spans := inclusion_spans(index, size)) != len(proof):
        return False
    if any(len(each) != HASH_BYTES for each in (leaf, *proof)):
        return False
    for (start, _), sibling in zip(spans, proof, strict=True):
        leaf = _node(leaf, sibling) if start > index else _node(sibling, leaf)
    return leaf == root
