"""Turn the upper folder of a sandbox's overlay into a layer, in place. Everything in that folder is hostile."""

import os
import stat
from collections.abc import Mapping

from immure import paths
from immure.images import attributes, layers, tree
from immure.images.attributes import Attributes
from immure.images.unpack import NewLayer

_OPAQUE = "user.overlay.opaque"
_KEPT_KINDS = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK, stat.S_IFIFO)


class Changes(NewLayer):
    def take(
        self, upper: str, helper: layers.IdHelper | None, owner: tuple[int, int], leave_out: Mapping[str, str | None]
    ) -> None:
        """Move `upper` into the layer. The arguments are those of `built.with_changes`."""
        table = f"{self._draft}/taken.json"
        (helper.take_attributes if helper else attributes.take)(upper, table)
        self._table = attributes.load(table)
        os.unlink(table)
        os.rename(upper, self._root)
        _remove_extended_attributes(self._root)
        for path, status in attributes.walk(self._root):
            self._count(path, status.st_size)
            if stat.S_ISDIR(status.st_mode):
                self._folder_times[path] = status.st_mtime
            if not helper:
                self._choose_owner(path, status, owner)
        self._leave_out(leave_out)
        self._clean("", is_opaque=False)

    def _choose_owner(self, path: str, status: os.stat_result, owner: tuple[int, int]) -> None:
        """A sandbox with one id cannot change owners, and sees the stored modes, so what it changed keeps its own."""
        kind = stat.S_IFMT(status.st_mode)
        mode = self._table[path].mode if path in self._table else stat.S_IMODE(status.st_mode)
        true = Attributes(*owner, mode)
        if self._below.kind(path) == kind:
            before = self._below.attributes(path)
            true = before if mode == attributes.stored_mode(kind, before.mode) else before._replace(mode=mode)
        attributes.note(self._table, path, kind, true)

    def _leave_out(self, made: Mapping[str, str | None]) -> None:
        """Remove what immure made in the sandbox, and each folder that is in the layer only to hold that."""
        own = tree.Tree([self._root])
        for path in sorted({above for each in made for above in paths.lineage(each)} - {"/"}, reverse=True):
            kind, real = own.kind(path), self._root + path
            if kind == stat.S_IFDIR:
                if not os.listdir(real) and (path in made or self._is_unchanged_folder(path)):
                    os.rmdir(real)
            elif kind and path in made and made[path] in (None, os.readlink(real) if kind == stat.S_IFLNK else None):
                os.unlink(real)

    def _is_unchanged_folder(self, path: str) -> bool:
        if self._below.kind(path) != stat.S_IFDIR:
            return True
        true = self._table.get(path) or (0, 0, stat.S_IMODE(os.lstat(self._root + path).st_mode))
        return true == self._below.attributes(path) and not _is_opaque(self._root + path)

    def _clean(self, folder: str, *, is_opaque: bool) -> None:
        """Leave only ordinary files and the whiteouts that hide something, with no extended attribute."""
        names = set(os.listdir(self._root + folder))
        for name in names:
            self._tick()
            real = self._root + (path := f"{folder}/{name}")
            if (kind := tree.kind_of(real)) not in _KEPT_KINDS:
                os.unlink(real)
                self._hide(path)
                continue
            if kind == stat.S_IFDIR:
                self._clean(path, is_opaque=is_opaque or _is_opaque(real))
            _remove_extended_attributes(real)
        for name in set(self._below.names(folder)) - names if is_opaque else ():
            self._hide(f"{folder}/{name}")


def _is_opaque(folder: str) -> bool:
    return _OPAQUE in os.listxattr(folder) and os.getxattr(folder, _OPAQUE) == b"y"


def _remove_extended_attributes(path: str) -> None:
    for name in os.listxattr(path, follow_symlinks=False):
        if name.startswith(("user.", "system.posix_acl_")) or name == "security.capability":
            os.removexattr(path, name, follow_symlinks=False)
