"""What programs from the Nix store need beside the store itself, which every sandbox sees."""

import os
from collections.abc import Mapping

from immure import paths
from immure.system_programs import NIX_STORE

#: NixOS's links into the store.
SYSTEM_LINKS = {
    "/etc/static": "the files in /etc, such as the bundle of authorities, are links through it",
    "/etc/zoneinfo": "TZ is looked up there",
    "/etc/terminfo": "TERM is looked up there",
    "/run/current-system": "login shells, scripts and the variables below name it",
}

#: The beginnings of the names of variables that are passed in. Not all of `NIX_`: NIX_CONFIG can hold tokens.
SETTINGS = {
    "where the C library has its data": ("LOCALE_ARCHIVE", "TZDIR"),
    "nix-ld, which loads programs from wheels and npm; also the linker's flags": ("NIX_LD",),
    "the compiler's and the linker's wrappers": ("NIX_CC", "NIX_CFLAGS_", "NIX_BINTOOLS", "NIX_HARDENING_ENABLE"),
    "pkg-config's wrapper": ("NIX_PKG_CONFIG_",),
    "scripts ask whether they are in `nix develop`": ("IN_NIX_SHELL", "NIX_STORE"),
}
#: Search paths that `nix develop` sets. Of each, the folders in the store are passed in.
SEARCH_PATHS = (
    *("PKG_CONFIG_PATH", "CMAKE_INCLUDE_PATH", "CMAKE_LIBRARY_PATH", "CMAKE_PREFIX_PATH", "NIXPKGS_CMAKE_PREFIX_PATH"),
    *("ACLOCAL_PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "NODE_PATH", "PERL5LIB", "TERMINFO_DIRS", "XDG_DATA_DIRS"),
)


def system_links() -> list[str]:
    """Return those of `SYSTEM_LINKS` that lead into the store. On other systems they may be something else."""
    return [path for path in SYSTEM_LINKS if paths.exists(NIX_STORE) and _in_store(path)]


def variables(caller: Mapping[str, str]) -> dict[str, str]:
    """Return the caller's variables that programs from the store need."""
    if not paths.exists(NIX_STORE):
        return {}
    beginnings = tuple(each for group in SETTINGS.values() for each in group)
    passed = {name: value for name, value in caller.items() if name.startswith(beginnings)}
    for name in SEARCH_PATHS:
        if folders := [os.path.realpath(each) for each in caller.get(name, "").split(":") if _in_store(each)]:
            passed[name] = ":".join(folders)
    return passed


def _in_store(path: str) -> bool:
    traced = paths.trace_if_there(path) if path.startswith("/") else None
    return traced is not None and paths.within(traced.real, NIX_STORE)
