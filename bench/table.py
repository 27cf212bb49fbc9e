"""Results as Markdown."""

from collections.abc import Iterable, Mapping, Sequence

from bench.timing import Contender


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join(f"| {' | '.join(_cell(text) for text in line)} |" for line in lines)


def comparison(title: str, ours: Contender, others: Mapping[Contender, float | None]) -> str:
    """`others` gives, for each, the highest ratio of immure's median to its own that meets the target, if any."""
    rows = [(ours.name, *times(ours), "", ""), *(_row(ours, other, target) for other, target in others.items())]
    table = markdown(("", "median, ms", "p90, ms", "first row / this", "target"), rows)
    return f"### {title}\n\n{len(ours.seconds)} rounds.\n\n{table}"


def _row(ours: Contender, other: Contender, target: float | None) -> tuple[str, ...]:
    if other.absent_because:
        return other.name, f"not measured: {other.absent_because}", "", "", _verdict(target, "unknown")
    ratio = ours.median / other.median
    return other.name, *times(other), f"{ratio:.2f}", _verdict(target, "met" if ratio <= (target or 0) else "MISSED")


def _verdict(target: float | None, outcome: str) -> str:
    return "" if target is None else f"at most {target:g}: {outcome}"


def times(contender: Contender) -> tuple[str, str]:
    return f"{contender.median * 1000:.2f}", f"{contender.p90 * 1000:.2f}"


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")
