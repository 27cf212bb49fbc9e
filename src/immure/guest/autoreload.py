"""`%autoreload`: load the user's own modules again once their files have changed."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
import types

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
#: The modification time and size of each module's file, when it was loaded.
_versions: dict[str, tuple[int, int]] = {}
#: Every function and class that a module has had under each name. A cell may still hold any of them.
_earlier: dict[tuple[str, str], list[Any]] = {}


def note_versions() -> None:
    """Remember the files of the modules that are new."""
    for name, version in _current_versions():
        _versions.setdefault(name, version)


def _current_versions() -> Iterator[tuple[str, tuple[int, int]]]:
    for name, module in list(sys.modules.items()):
        path = (vars(module).get("__file__") if type(module) is types.ModuleType else None) or ""
        is_installed = path.startswith(_STANDARD_LIBRARY) or "-packages/" in path
        if path.endswith(".py") and name != "__main__" and not is_installed and os.path.exists(path):
            status = os.stat(path)
            yield name, (status.st_mtime_ns, status.st_size)


def reload_changed() -> None:
    for name, version in _current_versions():
        if _versions.setdefault(name, version) != version:
            _versions[name] = version
            try:
                _reload(sys.modules[name])
            except Exception as error:
                print(f"immure: cannot reload {name}: {type(error).__name__}: {error}", file=sys.stderr)


def _reload(module: Any) -> None:
    before = dict(vars(module))
    with contextlib.suppress(OSError, KeyError):  # Cached bytecode misses a change within the same second.
        os.remove(importlib.util.cache_from_source(before["__file__"]))
    importlib.reload(module)
    for name, old in before.items():
        if isinstance(old, (type, types.FunctionType)) and old.__module__ == module.__name__:
            _earlier.setdefault((module.__name__, name), []).append(old)
            for each in _earlier[module.__name__, name]:
                _update(each, vars(module).get(name))


def _update(old: Any, new: Any) -> None:
    """Give an old function or class the new one's behaviour, as far as Python allows."""
    if isinstance(old, type) and isinstance(new, type):
        for name, member in list(vars(new).items()):
            if isinstance(vars(old).get(name), types.FunctionType):
                _update(vars(old)[name], member)  # In place, so that its `super()` still means the old class.
            elif not isinstance(member, (types.MemberDescriptorType, types.GetSetDescriptorType)):
                with contextlib.suppress(AttributeError, TypeError):
                    setattr(old, name, member)
    elif isinstance(old, types.FunctionType) and isinstance(new, types.FunctionType):
        with contextlib.suppress(ValueError):
            old.__code__, old.__defaults__, old.__kwdefaults__ = new.__code__, new.__defaults__, new.__kwdefaults__
