import re

from hypothesis import given
from hypothesis import strategies as st

from immure.runtime.capture import Backlog, Capture, abridged

MARK = r"\n\[immure: (\d+) bytes left out\]\n"


def captured(data, limit, step):
    heard = bytearray()
    capture = Capture(limit, lambda _, piece: heard.extend(piece))
    for start in range(0, len(data), step):
        capture.add("stdout", data[start : start + step])
    kept, _ = capture.finish()
    assert (heard, capture.truncated) == (kept, len(data) > limit)
    return kept


def assert_abridges(kept, whole):
    start, count, end = (each.encode() for each in re.split(MARK, kept))
    assert start and end and whole.startswith(start) and whole.endswith(end)
    assert len(start) + int(count) + len(end) == len(whole)


@given(st.text("ab é€\U0001f600", min_size=20), st.integers(1, 60), st.integers(90, 300), st.integers(1, 1000))
def test_the_start_and_the_end_are_kept_with_an_exact_count_and_no_split_character(text, repeats, limit, step):
    data = (text * repeats).encode()
    kept = captured(data, limit, step)
    if len(data) <= limit:
        assert kept == data
    else:
        assert limit - 8 <= len(kept) <= limit
        assert_abridges(kept.decode(), data)


@given(st.binary(max_size=400), st.integers(0, 100), st.integers(1, 300))
def test_no_output_passes_any_limit(data, limit, step):
    assert len(captured(data, limit, step)) <= limit


@given(st.integers(60, 1100))
def test_a_second_cut_counts_what_the_first_left_out(most):
    data = ("é" * 3000 + "a" * 3000).encode()
    text = abridged(captured(data, 1000, 64).decode(), most)
    assert len(text) <= most
    if text.count("left out") == 1:
        assert_abridges(text, data)
    else:  # The first mark lies in what the second cut kept.
        assert len(re.sub(MARK, "", text).encode()) + sum(map(int, re.findall(MARK, text))) == len(data)


def test_a_backlog_keeps_the_order_and_marks_each_stream_that_lost_something():
    backlog = Backlog(1 << 20)
    pieces = [(("stdout", "stderr")[number % 2], bytes([number]) * (1 << 16)) for number in range(100)]
    for piece in pieces:
        backlog.add(*piece)
        backlog.trim()
    taken = []
    while backlog.size:
        taken.append(backlog.take())
    mark = b"\n[immure: %d bytes left out]\n" % (42 << 16)
    assert taken == [*pieces[:8], ("stderr", mark), ("stdout", mark), *pieces[-8:]]
