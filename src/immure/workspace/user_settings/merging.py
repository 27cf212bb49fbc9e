"""Merge the host's changes to a settings file into a copy that a workload has also changed."""

import re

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
