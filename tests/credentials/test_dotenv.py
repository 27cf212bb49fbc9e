import pytest

from immure.policy.dotenv import dotenv_value


@pytest.mark.parametrize(
    ("content", "value"),
    [
        (b"A=dummy", b"dummy"),
        (b"\xef\xbb\xbfexport A = dummy \r\n", b"dummy"),
        (b"A=old\nA=dummy#1 # A note.\n# A=newer\nAB=other\n", b"dummy#1"),
        (b'A="dummy #\\"\\n" # A note.', b'dummy #"\n'),
        (b"A='dummy\\n\ntwo'", b"dummy\\n\ntwo"),
        (b"A=${B}", b"${B}"),
        (b"A= # A note.\nB=1", b""),
        (b'B="one\nA=two\n"', None),
        (b"# A=dummy", None),
    ],
)
def test_a_value_is_read_as_dotenv_loaders_read_it(content, value):
    assert dotenv_value(content, "A") == value
