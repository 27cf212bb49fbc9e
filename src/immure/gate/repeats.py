"""Count repeated decisions instead of writing each, so that a loop cannot fill the disk."""

from collections.abc import Iterator

#: An allowed request gets its own line in the record this many times. After that, one line is written in advance to
#: cover as many repeats as there have been so far.
OWN_LINES = 1000
#: Once a task has this many lines for allowed requests, all repeats are covered in batches, as above.
ALL_OWN_LINES = 100_000
#: Past this many distinct keys, decisions are counted under the resource's broader name, `Request.coarse`.
MAX_DISTINCT = {"allow": 100_000, "deny": 1000}

#: The operation, the resource, the decision and the rule.
Key = tuple[str, str, str, str]

OTHERS = "(others)"


class RepeatCounter:
    """Counts equal decisions, and says which of them get a line in the record."""

    def __init__(self) -> None:
        self._counts: dict[Key, int] = {}
        self._covered: dict[Key, int] = {}
        self._distinct = {"allow": 0, "deny": 0}
        self._own_lines = 0

    def key(self, operation: str, resource: str, coarse: str, decision: str, rule: str) -> Key:
        """Return the key to count a decision under. With too many distinct keys, it uses `coarse` and then `OTHERS`."""
        for name, room in ((resource, 0), (coarse, 1000)):
            key = (operation, name, decision, rule)
            if key in self._counts or self._distinct[decision] < MAX_DISTINCT[decision] + room:
                return key
        return operation, OTHERS, decision, rule

    def line_due(self, key: Key) -> dict[str, int] | None:
        """Return the extra fields of the line to write before this repeat is counted, or None if none is due."""
        count = self._counts.get(key, 0) + 1
        if key[2] == "deny":
            if count == 1:
                return {}
            is_power_of_ten = str(count).rstrip("0") == "1"
            return {"count": count} if is_power_of_ten else None
        if count == 1 or (count <= OWN_LINES and self._own_lines < ALL_OWN_LINES):
            return {}
        return {"covers": count - 1} if count > self._covered.get(key, 0) else None

    def count(self, key: Key, line: dict[str, int] | None) -> None:
        if key not in self._counts:
            self._distinct[key[2]] += 1
        self._counts[key] = self._counts.get(key, 0) + 1
        if key[2] == "allow" and line == {}:
            self._own_lines += 1
        if line and "covers" in line:
            self._covered[key] = 2 * line["covers"]

    def totals(self) -> Iterator[tuple[Key, int]]:
        """Yield the count of each decision that was made more often than it was written."""
        for key, count in self._counts.items():
            if key in self._covered or (key[2] == "deny" and count > 1):
                yield key, count
