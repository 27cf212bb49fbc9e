"""Explain how to install an optional dependency that is missing."""

import contextlib
from collections.abc import Iterator

from immure.errors import ImmureError


@contextlib.contextmanager
def required(extra: str, feature: str) -> Iterator[None]:
    """Turn a failed import in the block into an error that says which extra `feature` needs."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "another package").partition(".")[0]
        fix = f"install immure with its extra `{extra}`: `pip install 'immure[{extra}]'`"
        raise ImmureError(f"{feature} needs {package}", fix=fix) from None
