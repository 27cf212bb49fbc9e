"""Find the system's own programs and libraries, which the supervisor runs outside the wall.

PATH alone is not trusted, since it may lead to a folder that a workload can write.
"""

import os

#: Only Nix itself writes here, and never changes what it has written.
NIX_STORE = "/nix/store"

_FOLDERS = (
    "/run/wrappers/bin",  # NixOS's set-user-id programs. Those of the same name in its store lack that bit.
    "/usr/bin",
    "/bin",
    "/usr/local/bin",
    "/run/current-system/sw/bin",  # NixOS's other programs.
    "/nix/var/nix/profiles/default/bin",  # Nix on another system.
)
#: The PATH entries that are trusted to lead into the Nix store. A link anywhere else could have been made by a
#: workload, and lead to a package that the workload chose.
_NIX_PATHS = (NIX_STORE, "/nix/var/nix/profiles", "/etc/profiles", "~/.nix-profile", "~/.local/state/nix")
#: The PATH to give a system program that runs other programs.
SEARCH_PATH = ":".join((*_FOLDERS, "/usr/sbin", "/sbin"))
_TIMEOUT = 30


def find(name: str) -> str | None:
    """Return a program's path in one of the system's folders, or else in a folder of the Nix store that is on PATH."""
    for folder in _FOLDERS:
        if os.access(f"{folder}/{name}", os.X_OK):
            return f"{folder}/{name}"
    prefixes = tuple(f"{os.path.expanduser(each)}/" for each in _NIX_PATHS)
    entries = (each for each in map(os.path.normpath, os.get_exec_path()) if each.startswith("/"))
    for folder in (os.path.realpath(each) for each in entries if each.startswith(prefixes)):
        if folder.startswith(f"{NIX_STORE}/") and os.access(f"{folder}/{name}", os.X_OK):
            return f"{folder}/{name}"
    return None


def library_of(program: str, library: str) -> str | None:
    """Return the path of a shared library that one of the system's programs is linked to, as `ldd` would."""
    import subprocess

    if (path := find(program)) is None:
        return None
    try:
        # With this variable, the loader lists the libraries and does not run the program.
        variables = {"LD_TRACE_LOADED_OBJECTS": "1"}
        listing = subprocess.run([path, "--version"], env=variables, input=b"", capture_output=True, timeout=_TIMEOUT)
    except (OSError, subprocess.TimeoutExpired):
        return None
    for line in os.fsdecode(listing.stdout).splitlines():
        name, _, place = line.strip().partition(" => ")
        if name == library and place.startswith("/"):
            return place.rpartition(" (")[0]
    return None
