"""Fill in the variables in what a policy writes for a sandbox.

As in bash, `${NAME}` is a variable's value, `${NAME: -20}` its last 20 characters, and `${NAME:+text}` that text. An
entry that names an unset variable is left out, and so is a table or a list that loses all of its entries.
"""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

_REFERENCE = r"\$\{(\w+)(?:: -(\d{1,4})|:\+([^{}]*))?\}"


def filled_text(text: str, variables: Mapping[str, str]) -> str:
    """Raises KeyError if the text names a variable that is not set."""

    def value_of(reference: re.Match[str]) -> str:
        name, length, instead = reference.groups()
        value = variables[name]
        return value[-int(length or 0) :] if instead is None else instead

    return re.sub(_REFERENCE, value_of, text)


def filled(entries: Any, variables: Mapping[str, str]) -> Any:
    """Return a table or a list with its keys and strings filled in."""
    if isinstance(entries, Mapping):
        table = {}
        for key, each in entries.items():
            with contextlib.suppress(KeyError):
                table[filled_text(key, variables)] = _filled_entry(each, variables)
        return table
    items = []
    for each in entries:
        with contextlib.suppress(KeyError):
            items.append(_filled_entry(each, variables))
    return items


def _filled_entry(value: Any, variables: Mapping[str, str]) -> Any:
    if isinstance(value, str):
        return filled_text(value, variables)
    if not isinstance(value, Mapping | list | tuple):
        return value
    result = filled(value, variables)
    if value and not result:
        raise KeyError("each of its entries names an unset variable")
    return result
