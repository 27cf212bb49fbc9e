"""The rule of automatic pruning, as the site and the user have set it."""

import os
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import msgspec

from immure import state
from immure.errors import PolicyError
from immure.policy import document, schema
from immure.policy.values import Duration

FORMAT_VERSION = 1
SITE_FILE = "/etc/immure/prune.toml"
DAY = 86400
#: The most that a stretch without any task adds to an age. A clock that has jumped ahead looks like such a stretch.
LONGEST_GAP = 7 * DAY


class _File(schema.Section, frozen=True):
    version: int = FORMAT_VERSION
    automatic: bool = True
    older_than: Duration | None = None
    keep: Annotated[int, msgspec.Meta(ge=0)] | None = None


class Rule(NamedTuple):
    older_than: float = 90 * DAY
    #: How many of the newest tasks stay, whatever their age.
    keep: int = 1000
    #: The file that turns automatic pruning off, if one does.
    off_in: str | None = None

    def __str__(self) -> str:
        age = f"{self.older_than / DAY:g} day{'' if self.older_than == DAY else 's'}"
        return f"tasks older than {age}, beyond the newest {self.keep:,}, and pulled images unused for as long"

    def cutoff(self, starts: Sequence[float], now: float) -> float:
        """Return the time before which a thing is old. `starts` has each task's start up to `now`, oldest first."""
        remaining, later = self.older_than, now
        for start in (*reversed(starts), 0):
            counted = min(later - start, LONGEST_GAP)
            if counted >= remaining:
                return later - remaining
            remaining, later = remaining - counted, start
        return 0


def users_file() -> str:
    """It is in the state folder, so that it holds for every process that could prune there."""
    return os.path.join(state.folder(), "prune.toml")


def load() -> Rule:
    """Read both files. Where both set a key, the value that keeps more counts."""
    files = {path: _read(path) for path in (SITE_FILE, users_file())}
    default = Rule()
    return Rule(
        max((each.older_than for each in files.values() if each.older_than), default=default.older_than),
        max((each.keep for each in files.values() if each.keep is not None), default=default.keep),
        next((path for path, each in files.items() if not each.automatic), None),
    )


def _read(path: str) -> _File:
    try:
        os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return _File()
    except OSError as error:
        raise PolicyError(f"cannot tell whether there is a {path}: {error.strerror}") from None
    data = document.parse(document.read_text(path, "pruning rule"), path)
    if (version := data.get("version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise PolicyError(f"{path}: version: this release reads version {FORMAT_VERSION}, not {version!r}")
    found = schema.convert(data, _File, base="/", origin=path)
    if found.older_than and found.older_than < DAY:  # "90" would be seconds, and "6m" minutes.
        raise PolicyError(f"{path}: older_than: it is less than a day", fix='write it in days, like "90d"')
    return found
