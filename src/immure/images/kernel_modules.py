"""Choose the modules that the guest loads, and their order. A package has no modules.dep, so each file is asked."""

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
#: Of a 64-bit ELF file: where its section table is, the size and count of the rows, and the row of their names.
_ELF_HEADER = struct.Struct("<40xQ10xHHH")
#: A section's name, offset and size.
_ELF_SECTION = struct.Struct("<I20xQQ")


class _Missing(Exception):
    """Its argument is neither built in nor a file."""


def select(folder: str, origin: str, progress: Progress) -> dict[str, bytes]:
    """Each module's file name and uncompressed content, with its dependencies before it."""
    tree = _Tree(folder, progress)
    for name, purpose in REQUIRED.items():
        try:
            tree.add(name)
        except _Missing as missing:
            raise ImmureError(
                f"{origin} lacks the module {text.harmless(str(missing))}, which the guest needs for {purpose}",
                fix=f"give --from a kernel that has {', '.join(REQUIRED)}, built in or as modules",
            ) from None
    for name in WANTED:
        if not tree.try_add(name):
            progress.say(f"going without {name}: this kernel lacks it, or a module that it needs")
    return {f"{name}.ko": content for name, content in tree.chosen.items()}


class _Tree:
    def __init__(self, folder: str, progress: Progress) -> None:
        self.chosen: dict[str, bytes] = {}
        self._progress = progress
        self._files = _by_name(
            [f"{top}/{name}" for top, _, names in os.walk(folder) for name in names if os.path.isfile(f"{top}/{name}")]
        )
        self._built_in = set(_by_name(_optional(f"{folder}/modules.builtin").split()))
        aliases = re.findall(r"\.alias=([^\0]*)", _optional(f"{folder}/modules.builtin.modinfo"))
        self._built_in_aliases = set(map(_canonical, aliases))

    def add(self, name: str, askers: tuple[str, ...] = ()) -> None:
        if name in self._built_in or name in self.chosen or name in askers:
            return
        if name not in self._files:
            raise _Missing(name)
        content, facts = self._read(name)
        askers = (*askers, name)
        for needed in ",".join(facts.get("depends", [])).split(","):
            if needed:
                self.add(_canonical(needed), askers)
        self._add_soft(facts, "pre:", askers)
        self.chosen[name] = content
        self._add_soft(facts, "post:", askers)

    def try_add(self, name: str, askers: tuple[str, ...] = ()) -> bool:
        """With all that it needs, or nothing."""
        before = dict(self.chosen)
        try:
            self.add(name, askers)
        except _Missing:
            self.chosen = before
            return False
        return True

    def _add_soft(self, facts: dict[str, list[str]], when: str, askers: tuple[str, ...]) -> None:
        for line in facts.get("softdep", []):
            section = None
            for word in line.split():
                if word.endswith(":"):
                    section = word
                elif section == when and (provider := self._provider(_canonical(word))):
                    self.try_add(provider, askers)

    def _provider(self, alias: str) -> str | None:
        """The portable one where there is a choice: crc32c_intel, for one, does not load on every processor."""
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
        facts: dict[str, list[str]] = {}
        for line in section.decode(errors="replace").split("\0"):
            key, _, value = line.partition("=")
            facts.setdefault(key, []).append(value)
        return content, facts


def _canonical(name: str) -> str:
    return name.replace("-", "_")


def _by_name(paths: list[str]) -> dict[str, str]:
    """The last in order wins, so that updates/ overrides kernel/."""
    return {_canonical(match[1]): path for path in sorted(paths) if (match := _FILE.fullmatch(os.path.basename(path)))}


def _optional(path: str) -> str:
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
