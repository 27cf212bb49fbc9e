"""Where immure keeps what outlasts a task."""

import os
import stat

from immure.errors import HostUnsupported

#: The folder of credential revocations that have yet to be carried out.
PENDING_REVOCATIONS = "owed"
#: The folder of the sockets on which running tasks listen.
RUNNING = "running"
#: The folder of each task's held changes and checkpoints.
HELD = "held"
#: The folder with an empty file, named TASK.SANDBOX.BYTES, for each ended sandbox whose original files are still kept
#: for an undo.
ORIGINALS = "originals"
#: The folder of what running sandboxes have written over their images, each as TASK.SANDBOX.
LAYERS = "layers"
#: The folder of what running sandboxes see in the place of guarded and credential files, each as TASK.SANDBOX.
SHADOWS = "shadows"
#: The folder of links to the private folders of process walls.
PRIVATE = "private"


def usual_folder() -> str:
    base = os.environ.get("XDG_STATE_HOME", "")
    return os.path.join(base if os.path.isabs(base) else os.path.expanduser("~/.local/state"), "immure")


def folder() -> str:
    return os.path.abspath(os.path.expanduser(os.environ.get("IMMURE_HOME") or usual_folder()))


def ensure(*parts: str) -> str:
    """Create the state folder and the subfolder `parts`, open only to their owner, and return the subfolder's path."""
    path = folder()
    try:
        _ensure_private(path)
        for part in parts:
            path = os.path.join(path, part)
            if not os.path.isdir(path):
                os.makedirs(path, 0o700, exist_ok=True)
    except OSError as error:
        raise HostUnsupported(
            f"cannot keep state in {path}: {error.strerror}", fix="set IMMURE_HOME to a folder of your own"
        ) from None
    return path


def _ensure_private(path: str) -> None:
    if not os.path.isdir(path):
        os.makedirs(path, 0o700, exist_ok=True)
    status = os.stat(path)
    if hasattr(os, "geteuid") and status.st_uid != os.geteuid():
        raise PermissionError(0, "it belongs to another user")
    if status.st_mode & stat.S_ISVTX:
        raise PermissionError(0, "it is a shared folder")
    if status.st_mode & 0o077:
        os.chmod(path, 0o700)


def has_any(name: str) -> bool:
    """Return whether the state folder's subfolder `name` has anything in it."""
    path = os.path.join(folder(), name)
    return os.access(path, os.F_OK) and bool(os.listdir(path))


def first_time(name: str) -> bool:
    """Return True only the first time that a name is given in this state folder."""
    try:
        os.close(os.open(os.path.join(ensure("announced"), name), os.O_CREAT | os.O_EXCL, 0o600))
    except FileExistsError:
        return False
    return True
