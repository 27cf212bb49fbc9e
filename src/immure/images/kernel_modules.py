"""Choose the kernel modules that the guest loads, and their order.

A package has no modules.dep, so dependencies are read from each module's own file.
"""

import os
import re
import struct

from immure import text
from immure.errors import ImmureError
from immure.images import kernel_files
from immure.images.progress import Progress

REQUIRED = {
    "virtio_mmio": "the machine's devices",
    "virtio_console": "the channel to the supervisor",
    "fuse": "the host's files",
}
WANTED = ("nf_tables", "nft_tproxy")

_FILE = re.compile(r"([\w-]+)\.ko(?:\.(?:xz|gz|zst))?", re.ASCII)
#: From a 64-bit ELF header: the section table's offset, entry size and entry count, and the name table's index.
_ELF_HEADER = struct.Struct("<40xQ10xHHH")
#: A section's name, offset and size.
_ELF_SECTION = struct.Struct("<I20xQQ")


class _MissingModule(Exception):
    """The named module is neither built in nor a file."""


def select(folder: str, origin: str, progress: Progress) -> dict[str, bytes]:
    """Return each needed module's file name and uncompressed content, with its dependencies before it."""
    tree = _ModuleTree(folder, progress)
    for name, purpose in REQUIRED.items():
        try:
            tree.add(name)
        except _MissingModule as missing:
            raise ImmureError(
                f"{origin} lacks the module {text.escape_controls(str(missing))}, which the guest needs for {purpose}",
                fix=f"give --from a kernel that has {', '.join(REQUIRED)}, built in or as modules",
            ) from None
    for name in WANTED:
        if not tree.try_add(name):
            progress.say(f"going without {name}: this kernel lacks it, or a module that it needs")
    return {f"{name}.ko": content for name, content in tree.chosen.items()}


class _ModuleTree:
    def __init__(self, folder: str, progress: Progress) -> None:
        self.chosen: dict[str, bytes] = {}
        self._progress = progress
        self._files = _by_name(
            [f"{top}/{name}" for top, _, names in os.walk(folder) for name in names if os.path.isfile(f"{top}/{name}")]
        )
        self._built_in = set(_by_name(_read_if_present(f"{folder}/modules.builtin").split()))
        aliases = re.findall(r"\.alias=([^\0]*)", _read_if_present(f"{folder}/modules.builtin.modinfo"))
        self._built_in_aliases = set(map(_canonical, aliases))

    def add(self, name: str, dependents: tuple[str, ...] = ()) -> None:
        if name in self._built_in or name in self.chosen or name in dependents:
            return
        if name not in self._files:
            raise _MissingModule(name)
        content, modinfo = self._read(name)
        dependents = (*dependents, name)
        for needed in ",".join(modinfo.get("depends", [])).split(","):
            if needed:
                self.add(_canonical(needed), dependents)
        self._add_soft(modinfo, "pre:", dependents)
        self.chosen[name] = content
        self._add_soft(modinfo, "post:", dependents)

    def try_add(self, name: str, dependents: tuple[str, ...] = ()) -> bool:
        """Add a module with all its dependencies, or add nothing and return False."""
        before = dict(self.chosen)
        try:
            self.add(name, dependents)
        except _MissingModule:
            self.chosen = before
            return False
        return True

    def _add_soft(self, modinfo: dict[str, list[str]], when: str, dependents: tuple[str, ...]) -> None:
        for line in modinfo.get("softdep", []):
            section = None
            for word in line.split():
                if word.endswith(":"):
                    section = word
                elif section == when and (provider := self._provider(_canonical(word))):
                    self.try_add(provider, dependents)

    def _provider(self, alias: str) -> str | None:
        """Find a module for an alias, preferring a portable one: crc32c_intel does not load on every processor."""
        for name in (alias, f"{alias}_generic"):
            if name in self._built_in or name in self._files:
                return name
        if alias not in self._built_in_aliases:
            for name in sorted(self._files, key=lambda name: "/kernel/arch/" in self._files[name]):
                if alias in map(_canonical, self._read(name)[1].get("alias", [])):
                    return name
        return None

    def _read(self, name: str) -> tuple[bytes, dict[str, list[str]]]:
        self._progress.tick()
        content = kernel_files.read_module(self._files[name])
        try:
            section = _modinfo(content)
        except (ValueError, IndexError, OverflowError, struct.error):
            file = os.path.basename(self._files[name])
            raise ImmureError(f"{file} is not a module of a 64-bit kernel", fix=kernel_files.SOURCES) from None
        modinfo: dict[str, list[str]] = {}
        for line in section.decode(errors="replace").split("\0"):
            key, _, value = line.partition("=")
            modinfo.setdefault(key, []).append(value)
        return content, modinfo


def _canonical(name: str) -> str:
    return name.replace("-", "_")


def _by_name(paths: list[str]) -> dict[str, str]:
    """Map module names to paths. The last in order wins, so that updates/ overrides kernel/."""
    return {_canonical(match[1]): path for path in sorted(paths) if (match := _FILE.fullmatch(os.path.basename(path)))}


def _read_if_present(path: str) -> str:
    if not os.path.isfile(path):
        return ""
    with open(path, encoding="utf-8", errors="replace") as file:
        return file.read()


def _modinfo(module: bytes) -> bytes:
    if not module.startswith(b"\x7fELF\x02\x01"):
        raise ValueError
    table, row_size, rows, names_row = _ELF_HEADER.unpack_from(module)
    sections = [_ELF_SECTION.unpack_from(module, table + row * row_size) for row in range(rows)]
    for name, offset, size in sections:
        if module.startswith(b".modinfo\0", sections[names_row][1] + name):
            return module[offset : offset + size]
    raise ValueError
