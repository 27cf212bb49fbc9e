import re
from pathlib import Path


def listed_exceptions(heading):
    """The outside tests that a section of the manual says do not pass."""
    manual = (Path(__file__).parents[2] / "docs" / "integrations.md").read_text()
    return set(re.findall(r"`(test_\w+)`", manual.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]))
