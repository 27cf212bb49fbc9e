"""Turn the upper folder of a sandbox's overlay into a layer, in place. Everything in that folder is hostile."""

import os
import stat
from collections.abc import Mapping

from immure import paths
from immure.images import attributes, layers, tree
from immure.images.attributes import Attributes
from immure.images.formats import BadImage
from immure.images.unpack import NewLayer

_OPAQUE = "user.overlay.opaque"
_KEPT_KINDS = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK, stat.S_IFIFO)
#: The package manager's caches and logs, which every installation changes, and which keep their owners.
_HOUSEKEEPING = ("/var/cache", "/var/log", "/var/lib/apt")


class Changes(NewLayer):
    def take(self, upper: str, helper: layers.IdHelper | None, leave_out: Mapping[str, str | None]) -> None:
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
                self._choose_owner(path, status)
        self._leave_out(leave_out)
        if not helper:
            self._refuse_uncertain()
        self._clean("", is_opaque=False)

    def _choose_owner(self, path: str, status: os.stat_result) -> None:
        """A sandbox with one id cannot change owners, and sees the stored modes, so what it changed keeps its own."""
        kind = stat.S_IFMT(status.st_mode)
        mode = self._table[path].mode if path in self._table else stat.S_IMODE(status.st_mode)
        true = Attributes(0, 0, mode)
        if self._below.kind(path) == kind:
            before = self._below.attributes(path)
            true = before if mode == attributes.stored_mode(kind, before.mode) else before._replace(mode=mode)
        attributes.note(self._table, path, kind, true)

    def _refuse_uncertain(self) -> None:
        """Refuse a change to, or a copy of, a file whose true owners or mode a sandbox with one id could not see.

        Nothing tells whether the command meant to keep them, as `mv` does, or to change them, as `chown root` does.
        """
        disguised = self._disguised()
        originals = {}
        for path in disguised:
            shape, time = _likeness(self._below.locate(path))
            # Some programs copy only the whole seconds of a time.
            originals[shape, time] = originals[shape, time - time % 10**9] = path
        for path, status in attributes.walk(self._root):
            self._tick()
            if paths.enclosing(path, _HOUSEKEEPING) or (kind := stat.S_IFMT(status.st_mode)) not in _KEPT_KINDS:
                continue
            if before := disguised.get(path):
                has_new_mode = self._table.get(path) != before
                original = path if before.user or before.group or not has_new_mode else None
            else:
                is_holder = kind == stat.S_IFDIR == self._below.kind(path)
                original = None if is_holder else originals.get(_likeness(self._root + path))
            if original:
                raise BadImage(
                    f"the step changed or copied {original}, whose owners or mode a sandbox with one id cannot keep",
                    fix="build with subordinate ids and no writable folder, or set them after the last RUN, with COPY",
                )

    def _disguised(self) -> attributes.Table:
        """Return the true attributes of what only looked like root's ordinary file or folder."""
        below, found = self._below, {}
        for layer in below.folders:
            for path, true in attributes.load(f"{os.path.dirname(layer)}/{attributes.TABLE}").items():
                kind = below.kind(path)
                # Some systems' own folders, such as /usr/bin, are read-only, and nearly every step writes there.
                is_roots_folder = kind == stat.S_IFDIR and not (true.user or true.group or true.mode & stat.S_ISGID)
                if kind and not is_roots_folder and below.locate(path) == layer + path:
                    found[path] = true
        return found

    def _leave_out(self, made: Mapping[str, str | None]) -> None:
        """Remove what immure made in the sandbox, and each folder that is in the layer only to hold that."""
        own = tree.Tree([self._root])
        for path in sorted({above for each in made for above in paths.lineage(each)} - {"/"}, reverse=True):
            kind, real = own.kind(path), self._root + path
            if kind == stat.S_IFDIR:
                if not os.listdir(real) and (path in made or self._is_unchanged_folder(path)):
                    os.rmdir(real)
            elif kind and path in made and ((text := made[path]) is None or _has_text(real, kind, text)):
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


def _has_text(path: str, kind: int, text: str) -> bool:
    if kind != stat.S_IFREG:
        return kind == stat.S_IFLNK and os.readlink(path) == text
    with open(path, "rb") as file:
        return file.read(len(expected := os.fsencode(text)) + 1) == expected


def _likeness(path: str) -> tuple[object, int]:
    """Return what a file or a folder has in common with a copy from `mv` or `cp -p`: a size or names, and a time."""
    status = os.lstat(path)
    shape = tuple(sorted(os.listdir(path))) if stat.S_ISDIR(status.st_mode) else status.st_size
    return shape, status.st_mtime_ns


def _is_opaque(folder: str) -> bool:
    return _OPAQUE in os.listxattr(folder) and os.getxattr(folder, _OPAQUE) == b"y"


def _remove_extended_attributes(path: str) -> None:
    for name in os.listxattr(path, follow_symlinks=False):
        if name.startswith(("user.", "system.posix_acl_")) or name == "security.capability":
            os.removexattr(path, name, follow_symlinks=False)
