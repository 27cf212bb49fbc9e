"""Replace a credential file's secrets with stand-ins, and put the secrets back into what a workload writes.

A stand-in is a dummy value such as `immure_stand_in_API_KEY`. A secret that the policy lends to the task is shown as
its placeholder instead: the text that the supervisor swaps for the real value in outgoing requests. `real` is the
host's content of a file, and a `draft` is what the workload wrote.
"""

import bisect
import collections
import re
from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import NamedTuple

from immure.workspace.secrets.formats import find_secrets
from immure.workspace.secrets.spans import Range, Span
from immure.workspace.secrets.values import STAND_IN_MARK

PREFIX = "immure_stand_in_"

_STAND_IN = re.compile(PREFIX.encode() + rb"\w*+")
_NO_PLACEHOLDERS: Mapping[str, str] = MappingProxyType({})
#: A stand-in has at most this many characters from the end of its key.
_MAX_LABEL_LENGTH = 40


class _Secret(NamedTuple):
    """A secret of the host's file."""

    span: Span
    value: bytes
    stand_in: bytes


class _Placed(NamedTuple):
    """A secret, and where its stand-in or its value is in another version of the file."""

    start: int
    end: int
    secret: _Secret


def mask(content: bytes, file_format: str, placeholders: Mapping[str, str] = _NO_PLACEHOLDERS) -> bytes:
    """Return a file's content with a stand-in for each secret, and every other byte as it was.

    `placeholders` maps the name of each lent secret to the text that stands for its last assignment.
    """
    return _masked(content, _secrets(content, find_secrets(content, file_format, placeholders), placeholders))


def values(content: bytes, file_format: str) -> list[bytes]:
    """Return the secrets in a file's content."""
    spans = find_secrets(content, file_format, _NO_PLACEHOLDERS)
    return [content[span.start : span.end] for span in _hidden(content, spans)]


def restore(
    draft: bytes, real: bytes, file_format: str, placeholders: Mapping[str, str] = _NO_PLACEHOLDERS
) -> bytes | None:
    """Return what a workload wrote, with the secrets of the real file in place of their stand-ins.

    The result is None if a stand-in would take the place of a real value, or if a real value would be visible when the
    result is masked. That is judged by where the values lie, since a search for them would confirm a workload's guess.
    """
    real_spans = find_secrets(real, file_format, placeholders)
    secrets = _secrets(real, real_spans, placeholders)
    if draft == _masked(real, secrets):
        return real
    if not secrets:
        return draft
    places = _locate(draft, find_secrets(draft, file_format, placeholders), secrets)
    if sum(len(each.secret.value) for each in places) > len(draft) + len(real):
        return None  # Many copies of a short placeholder for a long value would fill the memory.
    result, restored = _put_back(draft, places)
    spans = find_secrets(result, file_format, placeholders)
    if not _are_hidden_alike(restored, _hidden(result, spans)):
        return None
    if placeholders and not _are_hidden_unless_lent(restored, real, result, file_format):
        return None
    kept = {each.secret for each in restored}
    lost = [secret for secret in secrets if secret not in kept and not STAND_IN_MARK.search(secret.value)]
    if _has_moved(lost, real, result):
        return None
    new_stand_ins = _stand_ins_by_key(result, spans, placeholders) - _stand_ins_by_key(real, real_spans, placeholders)
    return None if _takes_a_place([span for span, _ in new_stand_ins], secrets, lost) else result


def _hidden(content: bytes, spans: list[Span]) -> list[Span]:
    """Leave out the stand-ins that were once saved as literal text, which would otherwise renumber the others."""
    return [span for span in spans if not _STAND_IN.fullmatch(content, span.start, span.end)]


def _secrets(content: bytes, spans: list[Span], placeholders: Mapping[str, str]) -> list[_Secret]:
    in_force = {span.name: span for span in spans if span.name in placeholders and not span.is_comment}
    occurrences: collections.Counter[str] = collections.Counter()
    secrets = []
    for span in _hidden(content, spans):
        if in_force.get(span.name) is span:
            stand_in = placeholders[span.name]
        else:
            label = re.sub(r"[^A-Za-z0-9]+", "_", span.name[-_MAX_LABEL_LENGTH:]).strip("_") or "text"
            occurrences[label] += 1
            stand_in = _stand_in(label, occurrences[label], span.end - span.start)
        secrets.append(_Secret(span, content[span.start : span.end], stand_in.encode()))
    return secrets


def _stand_in(label: str, occurrence: int, length: int) -> str:
    """Make a stand-in. No label has two underscores in a row or one at its end, so no two stand-ins are the same."""
    text = f"{PREFIX}{label}" if occurrence == 1 else f"{PREFIX}{label}__{occurrence}"
    return text.ljust(length, "_")


def _masked(content: bytes, secrets: list[_Secret]) -> bytes:
    pieces, position = [], 0
    for span, _, stand_in in secrets:
        pieces += [content[position : span.start], b'"%s"' % stand_in if span.is_number else stand_in]
        position = span.end
    return b"".join([*pieces, content[position:]])


def _locate(draft: bytes, spans: list[Span], secrets: list[_Secret]) -> list[_Placed]:
    """Find the stand-ins that are under their own keys.

    A line that the workload commented out or uncommented keeps its secret, unless the original line is also there.
    """
    by_stand_in = {secret.stand_in: secret for secret in secrets}
    alike, toggled = [], []
    for span in spans:
        for start, end in _candidates(draft, span, by_stand_in):
            secret = by_stand_in.get(draft[start:end])
            if secret is None or not _has_same_key(span, secret.span):
                continue
            if secret.span.is_number and draft[start - 1 : start] == draft[end : end + 1] == b'"':
                start, end = start - 1, end + 1
            if span.is_comment == secret.span.is_comment:
                alike.append(_Placed(start, end, secret))
            else:
                toggled.append(_Placed(start, end, secret))
    in_place = {each.secret for each in alike}
    return sorted(alike + [each for each in toggled if each.secret not in in_place], key=lambda each: each.start)


def _candidates(draft: bytes, span: Span, known: Mapping[bytes, _Secret]) -> Iterator[Range]:
    if draft[span.start : span.end] in known:
        yield span.start, span.end
    else:
        for match in _STAND_IN.finditer(draft, span.start, span.end):
            yield match.span()


def _has_same_key(first: Span, second: Span) -> bool:
    """Compare two keys. Indentation says nothing in a comment, so a comment's scope is not compared."""
    if first.is_comment or second.is_comment:
        return first.name == second.name
    return first.key == second.key


def _put_back(draft: bytes, places: Iterable[_Placed]) -> tuple[bytes, list[_Placed]]:
    """Return the draft with values for stand-ins, and where those values are in it."""
    result = bytearray()
    restored = []
    position = 0
    for start, end, secret in places:
        result += draft[position:start]
        restored.append(_Placed(len(result), len(result) + len(secret.value), secret))
        result += secret.value
        position = end
    return bytes(result + draft[position:]), restored


def _are_hidden_alike(restored: list[_Placed], hidden: list[Span]) -> bool:
    """Tell whether each restored value is again exactly one secret, under its own key."""
    by_range = {(span.start, span.end): span for span in hidden}
    for start, end, secret in restored:
        span = by_range.get((start, end))
        if span is None or not _has_same_key(span, secret.span):
            return False
    return True


def _are_hidden_unless_lent(restored: list[_Placed], real: bytes, result: bytes, file_format: str) -> bool:
    """Tell whether a later task, which is lent nothing, would see no more of the restored values than it would now."""
    before = _hidden(real, find_secrets(real, file_format))
    after = _hidden(result, find_secrets(result, file_format))
    for start, _, secret in restored:
        shift = start - secret.span.start
        for first, last in _overlaps(before, secret.span.start, secret.span.end):
            moved = (first + shift, last + shift)
            if list(_overlaps(after, *moved)) != [moved]:
                return False
    return True


def _overlaps(spans: list[Span], start: int, end: int) -> Iterator[Range]:
    """Yield the parts of a range that sorted spans cover."""
    index = bisect.bisect_right(spans, start, key=lambda span: span.end)
    while index < len(spans) and spans[index].start < end:
        yield max(start, spans[index].start), min(end, spans[index].end)
        index += 1


def _has_moved(lost: list[_Secret], real: bytes, result: bytes) -> bool:
    """Tell whether a value is gone while its stand-in is still there, as after its key was renamed."""
    leftovers = set(_STAND_IN.findall(result)) - set(_STAND_IN.findall(real))
    for secret in lost:
        is_placeholder = not _STAND_IN.fullmatch(secret.stand_in)
        if secret.stand_in in leftovers or (is_placeholder and secret.stand_in in result):
            return True
    return False


def _stand_ins_by_key(content: bytes, spans: list[Span], placeholders: Mapping[str, str]) -> set[tuple[Span, bytes]]:
    """Return the values that contain a stand-in or a placeholder, each with its key but without its position."""
    texts = {text.encode() for text in placeholders.values()}
    found = set()
    for span in spans:
        value = content[span.start : span.end]
        if STAND_IN_MARK.search(value) or value in texts:
            found.add((span._replace(start=0, end=0), value))
    return found


def _takes_a_place(stand_ins: list[Span], secrets: list[_Secret], lost: list[_Secret]) -> bool:
    """Tell whether a stand-in is under a key that lost its value, or would override a value that is still there."""
    emptied = {secret.span.key for secret in lost}
    assigned = {secret.span.key for secret in secrets if secret.span.name and not secret.span.is_comment}
    return any(span.key in emptied or (span.key in assigned and not span.is_comment) for span in stand_ins)
