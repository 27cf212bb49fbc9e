"""Keep immure's own late imports away from folders that a workload can write.

A script's folder comes first on the import path and is often the workspace. immure loads libraries only when it needs
them, so a planted `ssl.py` or `logging.py` would otherwise run in the supervisor.
"""

import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import FrameType, ModuleType

from immure import paths
from immure.walls.launcher import IMPORT_ROOT

_exposed: set[str] = set()


def shield(writes: Callable[[str], bool]) -> None:
    """Never again let immure import from a folder that `writes` accepts, since a planted file outlasts its sandbox."""
    found = {folder for folder in map(_real, sys.path) if writes(folder)}
    found = found and found - {os.path.realpath(IMPORT_ROOT)}
    _exposed.update(found)
    if found and _FINDER not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _FINDER)


def _real(entry: str) -> str:
    try:
        return os.path.realpath(entry)
    except OSError:  # The entry is relative, and the current folder has been deleted.
        return "/"


def _is_for_immure(frame: FrameType | None) -> bool:
    """Check whether immure's code, and not the caller's own, asked for an import."""
    while frame:
        if str(frame.f_globals.get("__name__")).startswith("immure.") and frame.f_globals is not globals():
            return True
        if paths.enclosing(frame.f_code.co_filename, _exposed) and "site-packages" not in frame.f_code.co_filename:
            return False
        frame = frame.f_back
    return False


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if path is not None or not _is_for_immure(sys._getframe()):
            return None
        spec = PathFinder.find_spec(name, [entry for entry in sys.path if _real(entry) not in _exposed])
        if spec is None:  # Returning None would let the usual search go on.
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return spec


_FINDER = _Finder()
