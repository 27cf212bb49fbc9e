"""Count repeated decisions instead of writing each, so that a loop cannot fill the disk."""

from collections.abc import Iterator

#: An allowed effect has a line of its own this many times. Then one line, written first, covers as many again.
OWN_LINES = 1000
#: Once a task has this many lines for allowed effects, every repeat is covered in that way.
ALL_OWN_LINES = 100_000
#: Past this many different ones, allowed effects and denials are counted by their coarse resource alone.
MOST_DISTINCT = {"allow": 100_000, "deny": 1000}

#: The operation, the resource, the decision and the rule.
Key = tuple[str, str, str, str]

OTHERS = "(others)"


class Tally:
    def __init__(self) -> None:
        self._counts: dict[Key, int] = {}
        self._covered: dict[Key, int] = {}
        self._distinct = {"allow": 0, "deny": 0}
        self._own_lines = 0

    def key(self, operation: str, resource: str, coarse: str, decision: str, rule: str) -> Key:
        for name, room in ((resource, 0), (coarse, 1000)):
            key = (operation, name, decision, rule)
            if key in self._counts or self._distinct[decision] < MOST_DISTINCT[decision] + room:
                return key
        return operation, OTHERS, decision, rule

    def line_due(self, key: Key) -> dict[str, int] | None:
        """The extra fields of the line that must be written before this one is counted; None if none is due."""
        count = self._counts.get(key, 0) + 1
        if key[2] == "deny":
            return {} if count == 1 else {"count": count} if str(count).rstrip("0") == "1" else None
        if count == 1 or (count <= OWN_LINES and self._own_lines < ALL_OWN_LINES):
            return {}
        return {"covers": count - 1} if count > self._covered.get(key, 0) else None

    def count(self, key: Key, line: dict[str, int] | None) -> None:
        self._distinct[key[2]] += key not in self._counts
        self._counts[key] = self._counts.get(key, 0) + 1
        self._own_lines += key[2] == "allow" and line == {}
        if line and "covers" in line:
            self._covered[key] = 2 * line["covers"]

    def totals(self) -> Iterator[tuple[Key, int]]:
        """Those that happened more often than they were written."""
        for key, count in self._counts.items():
            if key in self._covered or (key[2] == "deny" and count > 1):
                yield key, count
