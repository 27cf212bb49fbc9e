"""`discover`: the parts of a policy that are worked out from the host when the policy is loaded."""

import contextlib
import contextvars
import importlib
from collections.abc import Iterator
from typing import Any

#: For each name, the module of this package whose `discover(folder, is_preview)` returns a project's policy data.
MODULES = {
    "package-indexes": "package_indexes",
    "github-repository": "github_repository",
}
#: The key under which that data may also have a list of sentences, which `Policy.resolved` then has.
NOTES = "notes"

_is_preview = contextvars.ContextVar("is_preview", default=False)


@contextlib.contextmanager
def preview() -> Iterator[None]:
    """Load policies only to show them: discovery then contacts no host and stores nothing."""
    token = _is_preview.set(True)
    try:
        yield
    finally:
        _is_preview.reset(token)


def discover(name: str, folder: str) -> dict[str, Any]:
    module = importlib.import_module(f"{__name__}.{MODULES[name]}")
    data: dict[str, Any] = module.discover(folder, _is_preview.get())
    return data
