"""Work out where a tool reads its settings on the host, and where it will look for them inside."""

import functools
import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from immure import paths
from immure.walls.rootfs import private_files, toolchains
from immure.workspace.user_settings.tools import Tool

#: The suffixes of the files that tools load from a settings folder, such as `conf.d`.
_LOADED = (".toml", ".gradle", ".gradle.kts")


class Place(NamedTuple):
    tool: Tool
    on_host: str
    inside: str
    #: The environment variable that must be set to `inside` for the tool to find the file, if any.
    variable: str = ""
    #: The folder above the project that has the file, unless it also holds HOME. It is untrusted: it may be a download.
    project_parent: str | None = None


def existing(tools: tuple[Tool, ...], caller: Mapping[str, str], home: str, project: str | None) -> Iterator[Place]:
    """Yield the place of each settings file that the host has, also in the folders above the project."""
    for place in _possible(tools, tuple(caller.items()), home, project):
        if place.on_host.endswith("*"):
            names = (entry.name for entry in private_files.entries(place.on_host[:-2]) if entry.name.endswith(_LOADED))
            yield from (Place(place.tool, place.on_host[:-1] + name, place.inside[:-1] + name) for name in names)
        elif paths.exists(place.on_host):
            yield place


@functools.lru_cache(maxsize=8)
def _possible(
    tools: tuple[Tool, ...], variables: tuple[tuple[str, str], ...], home: str, project: str | None
) -> list[Place]:
    caller = {name: value for name, value in variables if value.startswith("/")}
    folders = [folder.rstrip("/") for folder in paths.lineage(os.path.dirname(project))] if project else []
    places = []
    for tool in tools:
        for folder in folders:
            parent = None if paths.within(home, folder or "/") else folder
            places += [Place(tool, f"{folder}/{name}", f"{folder}/{name}", "", parent) for name in tool.above.split()]
        for number, usual in enumerate(tool.files.split()):
            on_host = _moved(tool, usual, number, caller) or toolchains.expand(usual, caller, home)
            places.append(Place(tool, on_host, home + usual[1:] if usual.startswith("~") else usual))
            if tool.name == "Corepack":  # COREPACK_HOME is passed in, for the programs that it holds.
                places.append(Place(tool, on_host, on_host))
        named = (name for name in tool.named_by.split() if name in caller)
        places += [Place(tool, caller[name], os.path.normpath(caller[name]), name) for name in named]
    return list(dict.fromkeys(places))


def _moved(tool: Tool, usual: str, number: int, caller: Mapping[str, str]) -> str | None:
    """Return where a variable has moved a tool's first file. An entry like `NAME/` moves all of its files."""
    for entry in tool.moved_by.split():
        variable, slash, rest = entry.partition("/")
        if variable in caller and slash and not rest:
            return f"{caller[variable]}/{usual.split('/', 2)[2]}"
        if variable in caller and number == 0:
            return caller[variable] + slash + rest
    return None
