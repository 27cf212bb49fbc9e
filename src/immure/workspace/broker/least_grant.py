"""Suggest the narrowest grant that would allow a refused write.

A grant that would expose a key, or make a guarded path writable, is never suggested.
"""

import functools
import itertools
import os
import shlex
import time

from immure import paths
from immure.inside.files import credentials
from immure.walls.rootfs import user as users
from immure.workspace.grants.layout import Layout

#: Folders of HOME that hold the files of every program.
_SHARED = ("", "/.config", "/.local", "/.local/share", "/.local/state", "/.cache")
_MAX_FOLDERS_SEARCHED, _SECONDS_REMEMBERED = 200, 5
_OUTSIDE = "do it outside"


def fix_for_write(
    path: str, layout: Layout, *, opens: bool, within: str | None = None, policy_file: str | None = None
) -> str:
    """Return the advice for a refused write.

    `opens` means that the call only opens the file, and `within` is the read-only grant that contains the path, if any.
    """
    if credentials.is_for_keys(path):
        return f"{_OUTSIDE}, since that path is for keys"
    nearest = next(each for each in paths.lineage(path) if each in (within, "/") or os.path.isdir(each))
    wanted = path if opens and os.path.isfile(path) else nearest
    # An install writes a virtual environment's `bin` as well as its packages.
    environment = next((each for each in paths.lineage(nearest) if paths.exists(f"{each}/pyvenv.cfg")), None)
    if environment and paths.within(environment, within or "/") and not _shows_too_much(environment):
        wanted = environment
    making = ""
    if not within and os.path.isdir(wanted) and _shows_too_much(wanted):
        if os.path.lexists(path):
            return f"a grant of {wanted} would show too much, so grant a folder beneath it, or {_OUTSIDE}"
        wanted = os.path.join(nearest, os.path.relpath(path, nearest).partition("/")[0])
        making = f"run `{'touch' if opens and wanted == path else 'mkdir'} {shlex.quote(wanted)}`, and add "
    if layout.protection.is_guarded(["/"], wanted) or (wanted not in (environment, within) and _touches_path(wanted)):
        return f"{_OUTSIDE}, since this machine runs or trusts that path"
    fix = f"{making}--write {shlex.quote(wanted)}"
    if within and policy_file:  # A command-line flag cannot loosen a grant that is in a policy file.
        return f"{fix} (in place of any `--read` of it; if the grant is in {policy_file}, list it under `write` there)"
    return f"{fix} (in place of its `--read`)" if wanted == within else fix


def _touches_path(place: str) -> bool:
    """Return whether a place is, holds or lies in a folder on the caller's PATH, where any command could be planted."""
    folders = {os.path.realpath(each) for each in os.get_exec_path() if os.path.isabs(each)}
    return any(paths.within(place, folder) or paths.within(folder, place) for folder in folders)


def _shows_too_much(folder: str) -> bool:
    home = os.path.realpath(users.current().home)
    is_the_systems = folder.count("/") == 1 or os.path.dirname(folder) == "/var"
    is_shared = paths.within(home, folder) or folder in (home + each for each in _SHARED)
    return is_the_systems or is_shared or _holds_keys(folder, time.monotonic() // _SECONDS_REMEMBERED)


@functools.lru_cache(maxsize=64)
def _holds_keys(top: str, _as_of: float) -> bool:
    """Search the first few folders of a tree for keys.

    This is cached, as one command can be refused thousands of times.
    """
    for _, folders, files in itertools.islice(os.walk(top), _MAX_FOLDERS_SEARCHED):
        if any(map(credentials.format_of, files)) or not credentials.KEY_FOLDERS.isdisjoint(folders):
            return True
        folders[:] = [name for name in folders if name not in credentials.DEPENDENCY_FOLDERS]
    return False
