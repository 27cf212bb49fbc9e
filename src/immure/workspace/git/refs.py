"""Read a repository's refs from their files, as they are or as some changes would leave them."""

import os
import re
from collections.abc import Mapping

from immure import paths

PACKED = "packed-refs"

_MAX_PACKED_LENGTH, _MAX_LOOSE_LENGTH = 64 << 20, 4096
_ID = re.compile(r"[0-9a-f]{64}|[0-9a-f]{40}")
_PACKED_LINE = re.compile(rf"^({_ID.pattern}) (refs/\S+)$", re.MULTILINE)
#: What `git check-ref-format` refuses.
_FORBIDDEN = re.compile(r"[\x00-\x20\x7f~^:?*\[\\]|\.\.|@\{|//|/\.|\.lock(/|$)|[./]$")


def is_valid(name: str) -> bool:
    """Return whether git accepts a full ref name, such as `refs/heads/main`."""
    return name.startswith("refs/") and not _FORBIDDEN.search(name) and len(os.fsencode(name)) < 250


def loose_names(common: str) -> list[str]:
    """Return the name of each ref that has a file of its own."""
    found = (f"{folder}/{name}" for folder, _, names in os.walk(f"{common}/refs") for name in names)
    return [path[len(common) + 1 :] for path in found]


class Refs:
    """The refs and HEADs of one repository."""

    def __init__(self, common: str, replaced: Mapping[str, str | None] | None = None) -> None:
        """`replaced` maps a path in the git folder to the file to read instead, or to None if it counts as deleted."""
        self._common, self._replaced = common, replaced or {}
        packed = self._text(PACKED, _MAX_PACKED_LENGTH)
        #: The id at each packed ref, even where a file of its own overrides that.
        self.packed: dict[str, str] = {name: commit for commit, name in _PACKED_LINE.findall(packed)}
        #: The id at each ref.
        self.ids = dict(self.packed)
        for name in {*loose_names(common), *self._replaced}:
            if is_valid(name) and _ID.fullmatch(text := self._text(name, _MAX_LOOSE_LENGTH).strip()):
                self.ids[name] = text

    def _text(self, name: str, most: int) -> str:
        path = self._replaced.get(name, f"{self._common}/{name}")
        return (paths.read_small(path, most) or "") if path and not os.path.islink(path) else ""

    def stashes(self) -> list[str]:
        """Return the id of each stash. All but the latest are only in a reflog."""
        lines = (line.split(" ", 2) for line in self._text("logs/refs/stash", _MAX_PACKED_LENGTH).splitlines())
        return [fields[1] for fields in lines if len(fields) > 1 and _ID.fullmatch(fields[1])]

    def clash(self, name: str) -> str | None:
        """Return a ref that keeps a new one from having this name, as `a` does for `a/b` and `a/b` for `a`."""
        return next((each for each in self.ids if each.startswith(f"{name}/") or name.startswith(f"{each}/")), None)

    def branch(self, checkout: str) -> str | None:
        """Return the ref that is checked out. `checkout` is empty for the main work tree, or `worktrees/NAME/`."""
        text = self._text(f"{checkout}HEAD", _MAX_LOOSE_LENGTH)
        return text.removeprefix("ref:").strip() if text.startswith("ref:") else None

    def head(self, checkout: str) -> str | None:
        """Return the id of the commit that is checked out."""
        text = self._text(f"{checkout}HEAD", _MAX_LOOSE_LENGTH).strip()
        return text if _ID.fullmatch(text) else self.ids.get(self.branch(checkout) or "")
