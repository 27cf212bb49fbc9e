import math

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from immure import Policy, PolicyError
from immure.policy.values import Duration, HostPath, Size

GAPS = st.sampled_from(["", " ", "\u00a0"])
CASES = st.sampled_from([str.lower, str.upper, str])


@given(st.integers(1, 1 << 20), st.integers(1, 4), st.sampled_from(["", "B", "i", "iB"]), GAPS, CASES)
def test_every_spelling_of_a_unit_is_a_power_of_1024(count, power, ending, gap, case):
    assert Size.read(case(f" {count}{gap}{' KMGT'[power]}{ending} ")) == count * 1024**power


@given(st.integers(1, 1 << 60))
def test_a_number_of_bytes_is_exact(count):
    assert Size.read(count) == Size.read(f"{count} bytes") == count


@given(st.integers(0, 999), st.integers(0, 59), st.integers(1, 59), GAPS, CASES)
def test_the_parts_of_a_duration_add_up(hours, minutes, seconds, gap, case):
    text = case(f"{hours}{gap}h{gap}{minutes}{gap}min{gap}{seconds}{gap}s")
    assert Duration.read(text) == hours * 3600 + minutes * 60 + seconds


@given(st.floats(1e-9, 1e8))
@example(1e-7)
def test_a_number_of_seconds_is_exact(seconds):
    assert Duration.read(seconds) == seconds


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (Size, "1.5G", 3 << 29),
        (Size, ".5k", 512),
        (Size, "1_000", 1000),
        (Size, 2e9, 2 * 10**9),
        (Duration, "90", 90),
        (Duration, "1.5 hours", 5400),
        (Duration, "250ms", 0.25),
        (Duration, "2d", 172_800),
    ],
)
def test_fractions_and_bare_numbers_are_read(kind, text, value):
    assert kind.read(text) == value


@pytest.mark.parametrize(
    "value", ["", "0", 0, -1, "-1m", "1,5m", "1 000m", "m", "1.2.3m", True, math.inf, math.nan, []]
)
@pytest.mark.parametrize("kind", [Size, Duration])
def test_what_is_not_a_positive_amount_is_refused(kind, value):
    with pytest.raises(ValueError, match=kind.__name__.lower()):
        kind.read(value)


@pytest.mark.parametrize(
    ("kind", "text"), [(Duration, "1h30"), (Duration, "1:30"), (Duration, "1 month"), (Size, "50%"), (Size, "1G512M")]
)
def test_an_ambiguous_amount_is_refused_with_an_example(kind, text):
    with pytest.raises(ValueError, match="write it like"):
        kind.read(text)


@given(
    st.sampled_from(["output", "time"]),
    st.text("0123456789._ kmgthsib-e\u0663") | st.text() | st.integers() | st.floats() | st.booleans(),
)
def test_any_value_is_refused_or_becomes_a_positive_limit_that_is_read_back(key, value):
    try:
        policy = Policy.from_dict({"limits": {key: value}})
    except PolicyError as error:
        assert f"limits.{key}" in error.message
    else:
        assert 0 < getattr(policy.limits, key) < math.inf
        assert Policy.from_dict(policy.to_dict()) == policy


def test_dot_dot_after_a_link_is_left_for_the_kernel(tmp_path):
    (tmp_path / "deep/er").mkdir(parents=True)
    (tmp_path / "link").symlink_to("deep/er")
    assert HostPath.read("deep/../x", str(tmp_path)) == f"{tmp_path}/x"
    assert HostPath.read("link/../x", str(tmp_path)) == f"{tmp_path}/link/../x"
