"""`[home]`: the files that an agent finds in its HOME. `policy.keys` explains `Key`.

Some come from the user's own HOME, without their secrets, and the policy itself supplies the rest.
"""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Self

import msgspec

from immure.policy import joins, keys
from immure.policy.keys import Finding, Key, Pair, PolicySection
from immure.policy.values import Table, VariableName
from immure.text import clipped

_DEEPEST, _MAX_TEXT = 16, 100_000


class HomePath(str):
    """A path beneath HOME, such as `~/.claude/skills`."""

    @classmethod
    def read(cls, value: object) -> Self:
        path = value.rstrip("/") if isinstance(value, str) else ""
        if not re.fullmatch(r"~(/(?!\.\.?(/|\Z))[^/\x00-\x1f\ud800-\udfff]{1,255}){1,20}", path):
            raise ValueError(f'{clipped(repr(value), 80)} is not a path beneath HOME; write it like "~/.agent/skills"')
        return cls(path)


class Values(Table[Any]):
    """A part of a settings file."""

    @classmethod
    def read(cls, value: object, depth: int = 0) -> Self:
        if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
            raise ValueError('expected a table such as { theme = "dark" }')
        return cls({key: cls._frozen(each, depth + 1) for key, each in value.items()})

    @classmethod
    def _frozen(cls, value: object, depth: int) -> object:
        if depth > _DEEPEST:
            raise ValueError(f"it is nested more than {_DEEPEST} deep")
        if isinstance(value, Mapping):
            return cls.read(value, depth)
        if isinstance(value, list | tuple):
            return tuple(cls._frozen(each, depth + 1) for each in value)
        if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
            return value
        raise ValueError("a value is a string, a number, true or false, a list or a table")


class Texts(Table[str]):
    """A text for each of some paths beneath HOME."""

    @classmethod
    def read(cls, value: object) -> Self:
        if not isinstance(value, Mapping) or not all(isinstance(each, str) for each in value.values()):
            raise ValueError('expected a table of strings, such as { "~/.agent" = "..." }')
        if any(len(each) > _MAX_TEXT or re.search("[\ud800-\udfff]", each) for each in value.values()):
            raise ValueError(f"a text has at most {_MAX_TEXT:,} valid characters")
        return cls({HomePath.read(path): text for path, text in value.items()})


_BOUNDED = "Only what every outer policy also lists comes in."
_OWN_TEXT = keys.harmless("It takes nothing from the host.")


def _brings(message: str) -> Key:
    return Key(keys.added(message), _BOUNDED)


class SettingsFile(PolicySection, frozen=True):
    #: The user's keys that come in, each with all that is beneath it. A `/` leads into a table, and `*` is any text.
    keys: Annotated[tuple[str, ...], _brings("it now gets `{item}` of your {subject}")] = ()
    #: More such keys, whose values name files. Those files come in too.
    includes: Annotated[tuple[str, ...], _brings("it now gets the files in `{item}` of your {subject}")] = ()
    #: Values for the keys that the file lacks, and values that are restored at every start.
    defaults: Annotated[Values, _OWN_TEXT] = msgspec.field(default_factory=Values)
    set: Annotated[Values, _OWN_TEXT] = msgspec.field(default_factory=Values)
    #: A variable without which the file gets nothing, such as a login's.
    needs: Annotated[VariableName | None, _OWN_TEXT] = None


class SettingsFiles(Table[SettingsFile]):
    section = SettingsFile
    most = 100

    @staticmethod
    def read_name(name: object) -> str:
        path = HomePath.read(name)
        if not path.endswith((".json", ".jsonc", ".toml", ".yaml", ".yml")):
            raise ValueError(f"{path} must end in .json, .jsonc, .toml, .yaml or .yml; list other files under `copy`")
        return path


def _settings_widen(pair: "Pair[Home]") -> Iterator[Finding]:
    for path, file in pair.new.settings.items():
        yield from pair.descend(file, pair.old.settings.get(path, SettingsFile()), f'."{path}"', path)


def _moved_widens(pair: "Pair[Home]") -> Iterator[str]:
    new, old = pair.new.moved_by, pair.old.moved_by
    return (f"your {path} is now read from ${place}" for path, place in new.items() if old.get(path) != place)


class Home(PolicySection, frozen=True):
    #: For a path, the caller's variable that moves the host's copy of it, as `NAME` or `NAME/rest/of/path`.
    moved_by: Annotated[Texts, Key(_moved_widens, _BOUNDED, joins.each_value(joins.require_equal))] = msgspec.field(
        default_factory=Texts
    )
    #: Files that the agent reads as instructions. Each gets the user's text with its imports, and immure's note.
    #: The first in each folder is made even if the user has none.
    instructions: Annotated[tuple[HomePath, ...], _brings("it now gets your {item}, and what that imports")] = ()
    #: Files and folders that come in whole. A `*` stands for any part of a name.
    copy: Annotated[tuple[HomePath, ...], _brings("it now gets your {item}")] = ()
    settings: Annotated[SettingsFiles, Key(_settings_widen, _BOUNDED)] = msgspec.field(default_factory=SettingsFiles)
    #: Files that the policy spells out.
    files: Annotated[Texts, _OWN_TEXT] = msgspec.field(default_factory=Texts)

    def __post_init__(self) -> None:
        for path, place in self.moved_by.items():
            if not re.fullmatch(r"[A-Za-z_]\w*(/(?!\.\.(/|\Z))[^/\0]+)*", place):
                raise ValueError(f'`moved_by` needs a variable\'s name for {path}, without `$`, such as "AGENT_HOME"')
        written = [*set(self.instructions), *self.settings, *self.files]
        for path in (each for each in written if written.count(each) > 1):
            raise ValueError(f"{path} is under more than one of `instructions`, `settings` and `files`; keep one")

    def settings_at(self, path: str) -> SettingsFile | None:
        """Return the entry of `settings` for a path beneath HOME. A `*` there stands for any part of a name."""
        patterns = (each for each in self.settings if re.fullmatch(re.escape(each).replace(r"\*", "[^/]*"), path))
        return self.settings.get(path if path in self.settings else next(patterns, ""))

    @property
    def has_files(self) -> bool:
        return bool(self.instructions or self.copy or self.settings or self.files)
