from urllib.parse import urljoin

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.invariants import check_target

from immure.network.http.targets import MAX_SEGMENTS, normalise

PIECES = b"/ / / a b . .. %2e %2E %2f %5c %25 %252e %252f %3b ; \\ ? % %20 2e".split()


@pytest.mark.parametrize(
    ("target", "sent"),
    [
        (b"/", b"/"),
        (b"/a/b?next=/../c", b"/a/b?next=/../c"),
        (b"/a/../b", b"/b"),
        (b"/a/%2e%2E/b", b"/b"),
        (b"/../../a/.", b"/a/"),
        (b"/.well-known/a..b", b"/.well-known/a..b"),
        (b"/@scope%2fname", b"/@scope%2fname"),
        (b"/caf%C3%A9/%E0%A4%85/%F0%9F%98%80", b"/caf%C3%A9/%E0%A4%85/%F0%9F%98%80"),
    ],
)
def test_only_dot_segments_are_changed(target, sent):
    assert normalise(target)[0] == sent


@pytest.mark.parametrize(
    "target",
    [
        *(b"", b"*", b"a", b"http://a.test/", b"/a b", b"/a#b", b"/a\r\n", b"/%", b"/%u002e", b"/a%00", b"/a%3fb"),
        *(b"/a/..%2fb", b"/a/..\\b", b"/a/..%5cb", b"/a/..;/b", b"/a/%252e%252e/b", b"/a/..%20/b", b"/a/..%252fb"),
        *(b"/a" * (MAX_SEGMENTS + 1), b"/" + b"a%2f" * MAX_SEGMENTS),
    ],
)
def test_a_path_that_servers_would_disagree_about_is_refused(target):
    with pytest.raises(ValueError):
        normalise(target)


@pytest.mark.parametrize("length", range(2, 7))
@pytest.mark.parametrize("character", b"./\\")
def test_an_overlong_encoding_is_refused(character, length):
    encoded = [0xFF00 >> length & 0xFF, *[0x80] * (length - 2), 0x80 | character & 0x3F]
    encoded[-2] |= character >> 6
    with pytest.raises(ValueError, match="disagree"):
        normalise(b"/a/" + b"".join(b"%%%02x" % byte for byte in encoded))


@pytest.mark.parametrize(
    ("target", "readings"),
    [
        (b"/%61", {(b"a",)}),
        (b"/a%2fb", {(b"a/b",), (b"a", b"b")}),
        (b"/a;v=1", {(b"a;v=1",), (b"a",)}),
        (b"//a", {(b"", b"a"), (b"a",)}),
        (b"/%2561", {(b"%61",), (b"a",)}),
    ],
)
def test_each_reading_is_given(target, readings):
    assert normalise(target)[1] == readings


@given(st.lists(st.sampled_from(["a", "b", ".", "..", "...", ".a"]), min_size=1, max_size=8))
def test_dot_segments_resolve_as_urllib_resolves_them(segments):
    path = "/" + "/".join(segments)
    assert "http://a.test" + normalise(path.encode())[0].decode() == urljoin("http://a.test", path)


@settings(max_examples=500)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map(b"".join) | st.binary())
def test_what_is_sent_cannot_climb(rest):
    check_target(b"/" + rest)
