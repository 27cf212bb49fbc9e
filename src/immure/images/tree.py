"""Read an image's files as an overlay of its layers shows them, following links as if it were the root file system.

Each layer is a folder. A whiteout, which is a character device, hides the same path in the layers below. No layer has
an opaque folder: it has a whiteout for each name instead.
"""

import errno
import os
import stat
from collections.abc import Iterator, Sequence

from immure.images import attributes
from immure.images.attributes import Attributes

WHITEOUT = stat.S_IFCHR

_MAX_LINKS = 40
_MAX_TABLE_BYTES = 4 << 20


class Tree:
    """A stack of layers. Paths are absolute and plain, and no method follows a link: `resolve` them first."""

    def __init__(self, folders: Sequence[str]) -> None:
        #: The root of each layer, topmost first.
        self.folders = tuple(folders)
        #: For each folder that has been looked at, the layers that contribute to it.
        self._stacks: dict[str, tuple[str, ...]] = {}
        self._tables: dict[str, attributes.Table] = {}

    def kind(self, path: str) -> int | None:
        """Return a path's type, such as `stat.S_IFDIR`, or None if the image lacks it."""
        return self._find(path)[1]

    def locate(self, path: str) -> str:
        """Return where the host has the file that shows at a path."""
        return self._layer_of(path) + path

    def attributes(self, path: str) -> Attributes:
        """Return a path's true owners and mode, which are not those of the host's file."""
        if (layer := self._layer_of(path)) not in self._tables:
            self._tables[layer] = attributes.load(f"{os.path.dirname(layer)}/{attributes.TABLE}")
        return self._tables[layer].get(path) or Attributes(0, 0, stat.S_IMODE(os.lstat(layer + path).st_mode))

    def names(self, folder: str) -> list[str]:
        """List a folder in order. Anything else has no names."""
        folder = folder.rstrip("/")
        listed = {name for layer in self._stack(folder) for name in os.listdir(layer + folder)}
        return sorted(name for name in listed if self.kind(f"{folder}/{name}"))

    def walk(self, path: str) -> Iterator[str]:
        """Yield a path and everything beneath it, each folder before its contents."""
        yield path
        for name in self.names(path):
            yield from self.walk(f"{path.rstrip('/')}/{name}")

    def forget(self, folder: str | None = None) -> None:
        """Drop what is remembered of one folder, or of all, after a change to the topmost layer."""
        if folder is None:
            self._stacks.clear()
        else:
            self._stacks.pop(folder, None)

    def _layer_of(self, path: str) -> str:
        layer, kind = self._find(path)
        if kind is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return layer

    def _find(self, path: str) -> tuple[str, int | None]:
        for layer in self._stack(path.rpartition("/")[0]):
            if kind := kind_of(layer + path):
                return layer, None if kind == WHITEOUT else kind
        return "", None

    def _stack(self, folder: str) -> tuple[str, ...]:
        if known := self._stacks.get(folder):
            return known
        stack, reached = self.folders, ""
        for name in folder.split("/")[1:]:
            reached = f"{reached}/{name}"
            if name in ("", ".", "..") or not (stack := self._stacks.get(reached) or _merged(stack, reached)):
                return ()
            self._stacks[reached] = stack
        return stack


def _merged(layers: Sequence[str], folder: str) -> tuple[str, ...]:
    """Return the layers that have a folder, down to the first that has something else in its place."""
    found = []
    for layer in layers:
        if (kind := kind_of(layer + folder)) == stat.S_IFDIR:
            found.append(layer)
        elif kind:
            break
    return tuple(found)


def resolve(root: Tree, path: str) -> str:
    """Resolve a path to an absolute one within `root` that has no link and no `..` in it. It need not exist.

    Nothing else may be changing the tree.
    """
    real = ""
    pending = path.split("/")[::-1]
    followed = 0
    while pending:
        name = pending.pop()
        if name == "..":
            real = real.rpartition("/")[0]
        elif name in ("", "."):
            continue
        elif root.kind(f"{real}/{name}") != stat.S_IFLNK:
            real = f"{real}/{name}"
        elif followed == _MAX_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
        else:
            followed += 1
            text = os.readlink(root.locate(f"{real}/{name}"))
            real = "" if text.startswith("/") else real
            pending += text.split("/")[::-1]
    return real or "/"


def kind_of(path: str) -> int | None:
    try:
        return stat.S_IFMT(os.lstat(path).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return None


def has_folder(root: Tree, path: str) -> bool:
    return root.kind(resolve(root, path)) == stat.S_IFDIR


def table(root: Tree, path: str) -> list[list[str]]:
    """Read the rows of a file such as /etc/passwd, or none if it is not a plain file."""
    if root.kind(real := resolve(root, path)) != stat.S_IFREG:
        return []
    with open(root.locate(real), "rb") as file:
        text = file.read(_MAX_TABLE_BYTES).decode(errors="replace")
    return [line.split(":") for line in text.split("\n") if "\0" not in line]
