"""Compare real, absolute paths. Unlike in `immure.paths`, `/` does not count as a folder above any path here."""

from __future__ import annotations

from collections.abc import Container, Iterable


def enclosing(path: str, folders: Container[str]) -> str | None:
    """Return the deepest of `folders` that is or holds `path`."""
    while path:
        if path in folders:
            return path
        path = path.rpartition("/")[0]
    return None


def with_ancestors(paths: Iterable[str]) -> set[str]:
    """Return these paths, and every folder above them."""
    found: set[str] = set()
    for path in paths:
        while path and path not in found:
            found.add(path)
            path = path.rpartition("/")[0]
    return found
