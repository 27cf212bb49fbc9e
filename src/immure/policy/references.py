"""Fill in `${NAME}` in what a policy writes for a sandbox. `${NAME: -20}` is the last 20 characters, as in bash."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any


def filled_text(text: str, variables: Mapping[str, str]) -> str:
    """Raises KeyError if the text names a variable that is not set."""
    return re.sub(r"\$\{(\w+)(?:: -(\d{1,4}))?\}", lambda found: variables[found[1]][-int(found[2] or 0) :], text)


def filled(value: Any, variables: Mapping[str, str]) -> Any:
    """Return plain data with its keys and strings filled in, and without the entries that name an unset variable."""
    if isinstance(value, str):
        return filled_text(value, variables)
    if isinstance(value, Mapping):
        table = {}
        for key, each in value.items():
            with contextlib.suppress(KeyError):
                table[filled_text(key, variables)] = filled(each, variables)
        return table
    if isinstance(value, list | tuple):
        items = []
        for each in value:
            with contextlib.suppress(KeyError):
                items.append(filled(each, variables))
        return items
    return value
