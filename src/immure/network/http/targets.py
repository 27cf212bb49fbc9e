"""Normalise a request's path, and list its *readings*: the ways in which servers might decode and split it."""

import re

from immure.policy.requests import unescape

MAX_SEGMENTS = 256

_TARGET = re.compile(rb"/[\x21\x22\x24-\x7e\x80-\xff]*")
_PLAIN = re.compile(rb"(?:/(?!\.)[\w.~:@,=+-]+)*/?")
_ENDS_A_PATH = re.compile(rb"[\x00-\x1f\x7f?#]")
#: The first bytes of an overlong UTF-8 encoding, which spells an ASCII character in two to six bytes.
_OVERLONG = re.compile(rb"[\xc0\xc1]|\xe0[\x80\x81]|[\xf0\xf8\xfc]\x80")

Segments = tuple[bytes, ...]


def normalise(target: bytes) -> tuple[bytes, set[Segments]]:
    """Return the target to send, with dot segments resolved, and every reading of its path to be checked.

    Raises ValueError if the target is malformed, or if some server could resolve it outside its apparent folder.
    """
    path, mark, query = target.partition(b"?")
    if not _TARGET.fullmatch(target) or path.count(b"/") > MAX_SEGMENTS:
        raise ValueError(f"it is not a path of at most {MAX_SEGMENTS} segments, without spaces or a fragment")
    if _PLAIN.fullmatch(path):
        return target, {tuple(path.split(b"/")[1:])}
    if re.search(rb"%(?![0-9A-Fa-f]{2})", path):
        raise ValueError("it has a `%` that is not an escape")
    kept = _without_dots(path.split(b"/")[1:])
    readings = {tuple(map(unescape, kept))}
    # Apply each transformation that some server makes. A chain of proxies may combine several of them.
    for _ in range(2):
        for change in (_split, _without_parameters, _collapsed, _decoded_again):
            readings |= {change(reading) for reading in readings}
    for reading in readings:
        if len(reading) > MAX_SEGMENTS or any(map(_is_ambiguous, reading)):
            raise ValueError("servers would disagree about where it leads")
    return b"/" + b"/".join(kept) + mark + query, readings


def _without_dots(segments: list[bytes]) -> list[bytes]:
    kept: list[bytes] = []
    for segment in segments:
        if unescape(segment) == b"..":
            del kept[-1:]
        elif unescape(segment) != b".":
            kept.append(segment)
    return [*kept, b""] if unescape(segments[-1]) in (b".", b"..") else kept


def _split(segments: Segments) -> Segments:
    return tuple(part for segment in segments for part in re.split(rb"[/\\]", segment))


def _without_parameters(segments: Segments) -> Segments:
    return tuple(segment.partition(b";")[0] for segment in segments)


def _collapsed(segments: Segments) -> Segments:
    return (*(segment for segment in segments[:-1] if segment), segments[-1])


def _decoded_again(segments: Segments) -> Segments:
    return tuple(map(unescape, segments))


def _is_ambiguous(segment: bytes) -> bool:
    """Return whether a segment hides dots, a character that ends a path early, or an overlong encoding of ASCII."""
    is_dots = segment.rstrip(b" ") in (b".", b"..")
    return is_dots or bool(_ENDS_A_PATH.search(segment) or _OVERLONG.search(segment))
