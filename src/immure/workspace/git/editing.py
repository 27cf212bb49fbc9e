"""Change the text of a configuration file the way that `git config` does, and leave the rest of it alone."""

from dataclasses import dataclass, field

from immure.workspace.git import config as gitconfig
from immure.workspace.git.config import Comment, Heading, Key, Setting

#: The new values of each key that changes. An empty list removes the key.
Changes = dict[Key, list[str]]

_SectionName = tuple[str, str | None]

#: git ignores the case of a key. These are the keys that its own commands write with capitals.
_KEYS_WITH_CAPITALS = "worktreeConfig sparseCheckout sparseCheckoutCone tagOpt alternateLocation alternateErrorStrategy"
_SPELLINGS = {key.lower(): key for key in _KEYS_WITH_CAPITALS.split()}


@dataclass
class _Entry:
    """A heading or a setting, with the white space and the comment that share its line."""

    text: str
    key: str = ""
    value: str = ""
    #: The blank lines and the comments that follow. They are kept if the entry is removed.
    after: str = ""


@dataclass
class _Section:
    name: _SectionName
    heading: _Entry
    entries: list[_Entry] = field(default_factory=list)
    #: Whether a comment stands in the section or just before it. git keeps such a section when it is emptied.
    has_comment: bool = False
    has_lost_a_setting: bool = False


def merged(text: str, changes: Changes) -> str:
    """Return the host's text with the changes made. Every new line is rendered here, from its key and its value.

    Raises ValueError if git would refuse the text, or could not store one of the changes.
    """
    for key, values in changes.items():
        gitconfig.require_writable(key, values)
    before = gitconfig.by_key(gitconfig.parse(text))
    document = _Document(text)
    remaining = dict(changes)
    for old, new in _renames(before, changes).items():
        document.rename(old, new)
        for key in [key for key in remaining if key[:2] == old]:
            del remaining[key]
    for key, values in remaining.items():
        document.assign(key, values)
    result = document.render()
    expected = {key: values for key, values in (before | changes).items() if values}
    if gitconfig.by_key(gitconfig.parse(result)) != expected:
        raise ValueError("the file is laid out in a way that would change the meaning of the new settings")
    return result


def _renames(before: Changes, changes: Changes) -> dict[_SectionName, _SectionName]:
    """Pair each section that loses all of its keys with a new one of its kind that gains the same keys."""
    old_keys = _keys_by_section(before)
    new_keys = _keys_by_section({key: values for key, values in changes.items() if values})
    arrivals = {(name[0], frozenset(keys)): name for name, keys in new_keys.items() if name not in old_keys}
    renames = {}
    for name, keys in old_keys.items():
        is_removed = name not in new_keys and all(changes.get((*name, key)) == [] for key in keys)
        if is_removed and (new_name := arrivals.pop((name[0], frozenset(keys)), None)):
            renames[name] = new_name
    return renames


def _keys_by_section(values: Changes) -> dict[_SectionName, set[str]]:
    keys: dict[_SectionName, set[str]] = {}
    for section, name, key in values:
        keys.setdefault((section, name), set()).add(key)
    return keys


class _Document:
    """A file cut into sections and entries, which together hold every character of it."""

    def __init__(self, text: str) -> None:
        self._sections = [_Section(("", None), _Entry(""))]
        self._by_name: dict[_SectionName, list[_Section]] = {}
        self._by_key: dict[Key, list[tuple[_Section, _Entry]]] = {}
        previous, offset, follows_comment = self._sections[0].heading, 0, False
        for item in gitconfig.items(text):
            if isinstance(item, Comment):
                self._sections[-1].has_comment = follows_comment = True
                continue
            start, end = item.span
            gap = text[offset:start].rstrip(" \t")
            _end_entry(previous, gap)
            previous = _Entry(text[offset + len(gap) : end])
            if isinstance(item, Setting):
                previous.key, previous.value = item.key, item.value
                self._sections[-1].entries.append(previous)
                self._by_key.setdefault(item[:3], []).append((self._sections[-1], previous))
            else:
                self._add(_Section((item.section, item.name), previous, has_comment=follows_comment))
            offset, follows_comment = end, False
        _end_entry(previous, text[offset:])

    def _add(self, section: _Section) -> None:
        self._sections.append(section)
        self._by_name.setdefault(section.name, []).append(section)

    def rename(self, old: _SectionName, new: _SectionName) -> None:
        for section in self._by_name.pop(old, []):
            section.name = new
            section.heading.text = _heading_line(new)
            self._by_name.setdefault(new, []).append(section)
            for entry in section.entries:
                self._by_key.setdefault((*new, entry.key), []).append((section, entry))

    def assign(self, key: Key, values: list[str]) -> None:
        """Give a key these values. The lines that already hold the first or the last of them are kept."""
        name, leaf = key[:2], key[2]
        found = self._by_key.get(key, [])
        old = [entry.value for _, entry in found]
        start = _common_length(old, values)
        # Replace at least one old line, if any is left. It marks where to insert values that do not go at the end.
        kept_at_end = _common_length(old[start + 1 :][::-1], values[start:][::-1])
        replaced = found[start : len(old) - kept_at_end]
        added = values[start : len(values) - kept_at_end]
        spelling = _SPELLINGS.get(leaf, leaf)
        lines = "".join(f"\t{gitconfig.render_assignment(spelling, value)}\n" for value in added)
        for section, entry in replaced:
            entry.text, section.has_lost_a_setting = "", True
        if replaced:
            replaced[-1][1].text = lines
        elif lines:
            self._append(name, lines)

    def _append(self, name: _SectionName, lines: str) -> None:
        if name not in self._by_name:
            self._add(_Section(name, _Entry(_heading_line(name))))
        section = self._by_name[name][-1]
        last = section.entries[-1] if section.entries else section.heading
        section.entries.append(_Entry(lines, after=last.after))
        last.after = ""

    def render(self) -> str:
        pieces: list[str] = []
        for section in self._sections:
            is_emptied = section.has_lost_a_setting and not any(entry.text for entry in section.entries)
            if is_emptied and not section.has_comment:
                continue
            for entry in (section.heading, *section.entries):
                if entry.text and pieces and not pieces[-1].endswith(("\n", "\ufeff")) and _begins_a_line(entry):
                    pieces.append("\n")
                pieces += [text for text in (entry.text, entry.after) if text]
        return "".join(pieces)


def _begins_a_line(entry: _Entry) -> bool:
    """Return whether an entry needs a line of its own. Only a setting that follows its heading can do without."""
    return not entry.key or entry.text.startswith("\t")


def _end_entry(entry: _Entry, gap: str) -> None:
    """Split the gap before the next entry. The rest of this line goes in `text`, and the remainder in `after`."""
    if entry.text:
        rest_of_line, newline, gap = gap.partition("\n")
        entry.text += rest_of_line + newline
    entry.after = gap


def _heading_line(name: _SectionName) -> str:
    return gitconfig.render_heading(Heading(*name)) + "\n"


def _common_length(first: list[str], second: list[str]) -> int:
    """Return how many values two lists share at their start."""
    for position, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return position
    return min(len(first), len(second))
