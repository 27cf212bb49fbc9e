"""Merge the host's changes to a settings file into a copy that a workload has also changed."""

import re
from typing import Any

from immure.workspace.user_settings import formats

#: For each format whose parser drops comments, how a line of comment begins.
_COMMENTS = {"ini": ("#", ";"), "toml": ("#",), "yaml": ("#",)}
#: What else a parser may drop: a comment after a value, and Maven's comments and attributes.
_AFTER_A_VALUE = r"(?m)^[ \t]*+[^#\n]++#"
_LOST = {"toml": _AFTER_A_VALUE, "yaml": _AFTER_A_VALUE, "maven": r"<!|<(?!settings)\w[^<>=]*+="}


def merged(kind: str, old: str, new: str, present: str) -> str:
    """Return `present` with the changes from `old` to `new`. Where both changed one key, `present` wins.

    Raises ValueError if that would lose any part of `present`.
    """
    if kind not in formats.FORMATS or (kind in _LOST and re.search(_LOST[kind], present)):
        raise ValueError("it cannot be merged")
    tables = [formats.load(kind, text) if text else {} for text in (old, new, present)]
    comments = [line for line in present.splitlines() if line.lstrip().startswith(_COMMENTS.get(kind, ()))]
    try:
        return "".join(f"{line}\n" for line in comments) + formats.dump(kind, _merged_table(*tables))
    except (TypeError, RecursionError):
        raise ValueError("it cannot be written again") from None


def with_hosts_changes(old: Any, new: Any, present: Any) -> Any:
    """Return a value of an agent's settings with the changes from `old` to `new`. The host wins, and None is absent."""
    if old == new:
        return new if present is None else present
    if isinstance(present, dict) and isinstance(old or {}, dict) and isinstance(new or {}, dict):
        old, new = old or {}, new or {}
        changed = {key: with_hosts_changes(old.get(key), new.get(key), present.get(key)) for key in (*old, *new)}
        gone = {key for key, value in changed.items() if value is None or (value == {} and key not in new)}
        return {key: value for key, value in (present | changed).items() if key not in gone}
    if isinstance(present, list) and isinstance(old or [], list) and isinstance(new or [], list):
        added = [each for each in present if each not in (old or []) and each not in (new or [])]
        return [*(new or []), *added] if added else new
    return new


def overlaid(under: Any, over: Any, *, adds_lists: bool) -> Any:
    """Return `under` with the values of `over`. With `adds_lists`, a list of `over` goes before what was there."""
    if isinstance(under, dict) and isinstance(over, dict):
        return under | {key: overlaid(under.get(key), value, adds_lists=adds_lists) for key, value in over.items()}
    if adds_lists and isinstance(over, list) and isinstance(under, list | str):
        return [*over, *(each for each in (under if isinstance(under, list) else [under]) if each not in over)]
    return over


def _merged_table(old: formats.Table, new: formats.Table, present: formats.Table) -> formats.Table:
    result = {}
    for key in dict.fromkeys([*present, *new]):
        before = old.get(key)
        after = new.get(key)
        own = present.get(key)
        if own == before:
            own = after
        elif isinstance(own, dict) and isinstance(before or {}, dict) and isinstance(after or {}, dict):
            own = _merged_table(before or {}, after or {}, own)
        if own is not None:
            result[key] = own
    return result
