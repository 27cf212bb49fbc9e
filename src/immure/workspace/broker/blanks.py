"""Hide files that git tracks without misleading git.

An ordinary mask would make `git add -A` fail on a file, and stage the deletion of a folder. So each tracked file is
shown as a "blank", a file of zeros, and a git filter supplies the staged content in its place. Git is told to ignore
the hidden paths that it does not track.
"""

import os
import re
import stat

from immure import paths
from immure.workspace.git import index as git_index
from immure.workspace.grants.layout import Layout

_FILTER = "immure-hidden"
_MAX_COUNT = 100_000


def prepare(layout: Layout, folder: str) -> dict[str, str]:
    """Make the blanks within `folder`, and tell the sandbox's git of them. Returns the blank for each hidden path."""
    top, found = layout.access.workspace, layout.repository
    within = [path for path in layout.hidden if top and path != top and paths.within(path, top) and paths.exists(path)]
    if not (top and found and within):
        return {}
    hidden = {os.path.relpath(path, top): path for path in within}
    tracked = git_index.tracked_beneath(git_index.read(found.git_folder), [os.fsencode(name) for name in hidden])
    blanks, lines = {}, []
    for encoded, mode in tracked[:_MAX_COUNT]:
        name = os.fsdecode(encoded)
        holder = paths.enclosing(f"/{name}", {f"/{each}" for each in hidden})
        if holder and os.path.normpath(name) == name and _make_blank(f"{top}/{name}", f"{folder}/blank/{name}", mode):
            blanks[hidden[holder[1:]]] = f"{folder}/blank{holder}"
            lines.append(f"{_pattern(encoded)} filter={_FILTER} -text\n")
    if lines:
        layout.add_git_attributes("".join(lines))
        layout.configure_git([("filter", _FILTER, "clean", "git cat-file blob :0:%f")])
    layout.add_git_excludes("".join(f"{_exclusion(name)}\n" for name in hidden if name.isprintable()))
    return blanks


def _make_blank(real: str, blank: str, staged_mode: int) -> bool:
    """Make the blank for one tracked name, with the real file's size, which git has in its index."""
    if os.path.realpath(os.path.dirname(real)) != os.path.dirname(real) or not paths.exists(real):
        return False
    if paths.exists(blank):  # A merge has staged it more than once.
        return True
    os.makedirs(os.path.dirname(blank), exist_ok=True)
    status = os.lstat(real)
    if stat.S_ISLNK(status.st_mode):
        os.symlink(os.readlink(real), blank)
    elif stat.S_ISDIR(status.st_mode):
        os.mkdir(blank)
    else:
        with open(blank, "xb") as file:
            file.truncate(status.st_size)
        os.chmod(blank, 0o555 if staged_mode & 0o100 else 0o444)
    return True


def _exclusion(name: str) -> str:
    """Return a line of an ignore file that matches this path alone."""
    return "/" + re.sub(r"[\\*?\[ ]", r"\\\g<0>", name)


def _pattern(name: bytes) -> str:
    """Return an attributes pattern that matches this path alone, quoted as git quotes names."""
    literal = b"/" + re.sub(rb"[\\*?\[]", rb"\\\g<0>", name)
    return '"' + "".join(chr(byte) if chr(byte).isalnum() and byte < 128 else f"\\{byte:03o}" for byte in literal) + '"'
