from immure.gate import repeats
from immure.gate.repeats import OTHERS, RepeatCounter


def lines_for(counts, decision, resources, coarse=lambda _: "host"):
    """What the gate would write: each line's place among the events, its resource and its extra fields."""
    lines = []
    for place, resource in enumerate(resources, 1):
        key = counts.key("use", resource, coarse(resource), decision, "rule")
        if (line := counts.line_due(key)) is not None:
            lines.append((place, key[1], line))
        counts.count(key, line)
    return lines


def totals(counts):
    return {key[1]: count for key, count in counts.totals()}


def test_a_repeated_denial_is_written_at_each_power_of_ten():
    counts = RepeatCounter()
    assert lines_for(counts, "deny", ["a"] * 250) == [
        (1, "a", {}),
        (10, "a", {"count": 10}),
        (100, "a", {"count": 100}),
    ]
    assert totals(counts) == {"a": 250}


def test_every_allowed_effect_is_covered_by_a_line_written_before_it():
    counts = RepeatCounter()
    lines, covered = lines_for(counts, "allow", ["a"] * 20_000), 0
    for place, _, fields in lines:
        assert place == covered + 1
        covered += fields.get("covers", 1)
    assert covered >= 20_000
    assert len(lines) == repeats.OWN_LINES + 5
    assert totals(counts) == {"a": 20_000}


def test_what_was_written_every_time_has_no_total():
    counts = RepeatCounter()
    lines_for(counts, "allow", ["a"] * repeats.OWN_LINES)
    lines_for(counts, "deny", ["b"])
    assert totals(counts) == {}


def test_ever_new_denials_are_counted_by_their_coarse_name():
    counts, most = RepeatCounter(), repeats.MAX_DISTINCT["deny"]
    assert len(lines_for(counts, "deny", map(str, range(most + 5000)))) == most + 4
    assert totals(counts) == {"host": 5000}


def test_ever_new_coarse_names_are_counted_together():
    counts = RepeatCounter()
    assert len(lines_for(counts, "deny", map(str, range(10_000)), coarse=lambda name: f"host {name}")) < 2010
    assert totals(counts) == {OTHERS: 8000}


def test_a_flood_of_denials_does_not_blur_what_was_allowed():
    counts = RepeatCounter()
    lines_for(counts, "deny", map(str, range(5000)))
    assert lines_for(counts, "allow", ["a"]) == [(1, "a", {})]


def test_repeating_many_different_effects_does_not_multiply_the_lines(monkeypatch):
    monkeypatch.setattr(repeats, "ALL_OWN_LINES", 500)
    counts = RepeatCounter()
    lines = lines_for(counts, "allow", [name for name in map(str, range(50)) for _ in range(1000)])
    assert len(lines) <= 500 + 50 * 11
    assert totals(counts) == dict.fromkeys(map(str, range(50)), 1000)
