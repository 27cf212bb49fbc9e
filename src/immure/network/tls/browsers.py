"""Make Chromium trust the task's certificate authority.

No environment variable can do that. But Chromium's TLS library, NSS, loads the modules listed in `pkcs11.txt` under
HOME. An entry in that list adds the task's certificate database, read-only, and leaves any existing database alone.
"""

import contextlib
import os
import re
import stat

import msgspec

from immure import paths
from immure.network.tls import trust
from immure.walls.plan import Bind, File, Folder, MountStep, Overlay, Plan, Scratch

#: Chromium uses the first of these that exists.
_FOLDERS = (".pki/nssdb", ".local/share/pki/nssdb")
_LIST = "pkcs11.txt"
_OUR_ENTRY = re.compile(r"library=libsoftokn3\.so\nname=immure .*\nparameters=configdir='sql:(.*?)' .*\n\n?")
_MAX_LIST_LENGTH = 64 << 10


def with_trust(plan: Plan, kept_home: str | None) -> Plan:
    """Add `pkcs11.txt` to a sandbox's plan. If HOME is a host folder, write the file there now instead."""
    database = trust.beside_bundle(plan.environment, trust.NSS_FOLDER)
    home = plan.environment.get("HOME", "/")
    if plan.process:
        home = plan.process.replaced.get(os.path.realpath(home), home)
    if on_host := kept_home or (home if home in plan.written_in_place else None):
        register(on_host, database)
        return plan
    place = _place_in(plan, home)
    if place is None:
        return plan
    steps: list[MountStep] = [*plan.mounts, File(place, _entry(database))]
    if plan.image and _in_image(plan.image, os.path.dirname(place))[1] != stat.S_IFDIR:
        # NSS makes its own database beside the list, as whichever of the image's users runs it.
        steps.append(Scratch(os.path.dirname(place), "nssdb", 0o1777))
    return msgspec.structs.replace(plan, mounts=tuple(sorted(steps, key=lambda step: step.target)))


def _place_in(plan: Plan, home: str) -> str | None:
    """Return the path for `pkcs11.txt`, or None if it would not be in a folder that is private to the sandbox."""
    place = os.path.normpath(f"{home}/{_FOLDERS[0]}/{_LIST}")
    if plan.image:
        place, _ = _in_image(plan.image, place)
    above = [step for step in plan.mounts if paths.within(place, step.target)]
    mounts = [step for step in above if isinstance(step, Bind | Scratch)]
    is_own = isinstance(mounts[-1], Scratch) if mounts else bool(plan.image)
    return place if is_own and all(isinstance(step, Bind | Scratch | Folder) for step in above) else None


def _in_image(image: Overlay, path: str) -> tuple[str, int | None]:
    """Return the path to which an image's links lead, and the kind of what is there."""
    from immure.images import tree

    root = tree.Tree([image.real, *image.below])
    real = tree.resolve(root, path)
    return real, root.kind(real)


def _entry(database: str) -> str:
    parameters = f"configdir='sql:{database}' flags=readOnly,noKeyDB,noModDB tokenDescription='immure'"
    return f"library=libsoftokn3.so\nname=immure {database}\nparameters={parameters}\n\n"


def register(home: str, database: str) -> None:
    """Add the entry to a HOME's list, and drop those whose sandbox has gone. No link beneath HOME is followed.

    A workload can spoil its own HOME, and its browser then only fails to trust the task.
    """

    def if_still_there(entry: re.Match[str]) -> str:
        return entry[0] if entry[1] != database and os.path.isdir(entry[1]) else ""

    with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
        folder = os.open(home, os.O_PATH | os.O_DIRECTORY)
        opened.callback(os.close, folder)
        for name in next((each for each in _FOLDERS if os.path.isdir(f"{home}/{each}")), _FOLDERS[0]).split("/"):
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, 0o700, dir_fd=folder)
            folder = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
            opened.callback(os.close, folder)
        file = os.open(_LIST, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=folder)
        opened.callback(os.close, file)
        listed = paths.read_open(file, _MAX_LIST_LENGTH)
        if listed is not None and _entry(database) not in listed and os.fstat(file).st_nlink == 1:
            others = _OUR_ENTRY.sub(if_still_there, listed).strip()
            content = os.fsencode((f"{others}\n\n" if others else "") + _entry(database))
            os.ftruncate(file, os.pwrite(file, content, 0))
