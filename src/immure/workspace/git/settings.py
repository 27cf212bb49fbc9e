"""Carry a workload's changes to a repository's configuration over to the host.

The workload is shown the file without its credentials, and writes a draft. `difference` finds what it changed, `split`
sorts the harmless changes from those to be held, and `merged` makes changes in the host's text.
"""

import functools
import time

from immure.state import remotes
from immure.workspace.git import config as gitconfig
from immure.workspace.git import redaction
from immure.workspace.git.config import Key
from immure.workspace.git.editing import Changes, merged
from immure.workspace.git.places import Surroundings
from immure.workspace.git.redaction import STAND_IN
from immure.workspace.git.setting_rules import ConfigFile

__all__ = ["Changes", "difference", "merged", "note_remotes", "split", "still_to_make"]

MAX_CHANGES = 2000
MAX_DRAFT_LENGTH = 1 << 20

_MAX_NAME_LENGTH = 4096
_MAX_VALUES = 1000
#: The most host values that are remembered for one redacted value, which may stand for several.
_MAX_ALIKE = 100
#: Judging a path means resolving it, which a maze of links can make slow. What is not judged in time is held.
_SECONDS_TO_JUDGE = 2.0


def difference(seen: str, draft: str, real: str) -> Changes:
    """Return what the workload changed between the text that it was shown and its draft.

    `real` is the host's text, from which hidden credentials are put back. Raises ValueError for text that git would
    refuse, and for a draft that is too long or changes too much.
    """
    if len(draft) > MAX_DRAFT_LENGTH:
        raise ValueError(f"it is longer than {MAX_DRAFT_LENGTH >> 20} MiB")
    settings = gitconfig.parse(draft)
    if any(len(setting.section) + len(setting.name or "") > _MAX_NAME_LENGTH for setting in settings):
        raise ValueError(f"a section's name is longer than {_MAX_NAME_LENGTH} characters")
    old, new = gitconfig.by_key(gitconfig.parse(seen)), gitconfig.by_key(settings)
    changes = {key: new.get(key, []) for key in (*new, *old) if old.get(key) != new.get(key)}
    if len(changes) > MAX_CHANGES:
        raise ValueError(f"more than {MAX_CHANGES} keys changed")
    for key, values in changes.items():
        if len(values) > _MAX_VALUES:
            raise ValueError(f"a key has more than {_MAX_VALUES} values")
        gitconfig.require_writable(key, values)
    return _Originals(real, changes).restore()


def still_to_make(real: str, changes: Changes) -> Changes:
    """Return the changes that the host's text does not have already."""
    present = gitconfig.by_key(gitconfig.parse(real))
    return {key: values for key, values in changes.items() if present.get(key, []) != values}


def split(changes: Changes, real: str, config_path: str, surroundings: Surroundings) -> tuple[Changes, Changes]:
    """Return the changes that are harmless, and those to be held.

    `real` is the host's text of the file whose real path is `config_path`. Raises ValueError if git would refuse it.
    """
    file = ConfigFile(config_path, gitconfig.by_key(gitconfig.parse(real)), surroundings)
    deadline = time.monotonic() + _SECONDS_TO_JUDGE
    harmless: Changes = {}
    held: Changes = {}
    for key, values in changes.items():
        if file.knows(key) and all(time.monotonic() < deadline and file.allows(key, value) for value in values):
            harmless[key] = values
        else:
            held[key] = values
    note_remotes(harmless)
    return harmless, held


def note_remotes(values: Changes) -> None:
    """Remember that a task has put these settings in place, so that no token is lent on the strength of their URLs."""
    for name in remotes.NAMES:
        for url in values.get(("remote", name, "url"), ()):
            remotes.note_written(url)


class _Originals:
    """Finds the host's names and values behind the redacted ones in a workload's changes.

    A value is restored only under the section and key name that it came from, where it will be redacted again.
    """

    def __init__(self, real: str, changes: Changes) -> None:
        self._real = gitconfig.by_key(gitconfig.parse(real))
        self._changes = changes
        self._shown_name = functools.cache(redaction.shown_name)
        #: The host's keys behind each key that is shown. Two URLs may differ only in their passwords.
        self._keys: dict[Key, list[Key]] = {}
        #: The host's name behind each section's name that is shown.
        self._names: dict[tuple[str, str | None], str | None] = {}
        #: Each of the host's values, with the key that it is shown under, by its section, key and shown value.
        self._values: dict[tuple[str, str, str | None], list[tuple[Key, str]]] = {}
        for key, values in self._real.items():
            section, name, leaf = key
            shown_key = (section, self._shown_name(name), leaf)
            self._keys.setdefault(shown_key, []).append(key)
            self._names.setdefault(shown_key[:2], name)
            for value in values:
                alike = self._values.setdefault((section, leaf, redaction.shown_value(key, value)), [])
                if len(alike) < _MAX_ALIKE:
                    alike.append((shown_key, value))

    def restore(self) -> Changes:
        restored: Changes = {}
        for key, shown_values in self._changes.items():
            section, name, leaf = key
            first, *others = self._keys.get(key) or [(section, self._names.get((section, name), name), leaf)]
            values = self._restore_values(key, shown_values)
            existing = self._real.get(first, [])
            if existing and any(STAND_IN in value and value not in existing for value in values):
                continue
            restored[first] = values
            for other in others:
                restored[other] = []
        return restored

    def _restore_values(self, key: Key, shown_values: list[str]) -> list[str]:
        originals = {shown: self._candidates(key, shown) for shown in set(shown_values)}
        return [originals[shown].pop(0) if originals[shown] else shown for shown in shown_values]

    def _candidates(self, key: Key, shown: str) -> list[str]:
        """Return the host's values that `shown` may stand for: the key's own, or else those of a key renamed to it."""
        found = self._values.get((key[0], key[2], shown), [])
        if all(value == shown for _, value in found):
            return []
        own = [value for source, value in found if source == key]
        moved = [value for source, value in found if self._changes.get(source) == []]
        if own or moved:
            return own or moved
        # A URL says which server its password is for. A bare stand-in does not, so it is never copied.
        return [] if shown == STAND_IN else [value for _, value in found]
