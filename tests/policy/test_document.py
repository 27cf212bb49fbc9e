"""A small TOML file cannot make the parser take gigabytes."""

import tomllib
import tracemalloc

import pytest

from immure import Policy, PolicyError
from immure.policy import document
from immure.services.broker import rules
from immure.services.devices import plan

DEEP = ".".join("a" * 3000)
COSTLY = {
    "key": f"{DEEP} = 1",
    "table": f"[{DEEP}]",
    "list of tables": f"[[{DEEP}]]",
    "inline table": f"x = {{ {DEEP} = 1 }}",
    "quoted parts": " . ".join(['"a=,#"', "'b['"] * 1500) + " = 1",
    "after quotes in a string": f'x = {{ y = """a\\""""", {DEEP} = 1 }}',
    "after a backslash in a literal": f"x = {{ y = 'a\\', {DEEP} = 1 }}",
    "after quotes in a comment": f'# """\n{DEEP} = 1',
    "many keys": "".join(f"k{number}.a.a.a.a.a.a.a.a.a.a = 1\n" for number in range(6000)),
}


@pytest.mark.parametrize("read", [Policy.load, rules.load, plan.load], ids=["policy", "broker", "site"])
@pytest.mark.parametrize("text", COSTLY.values(), ids=COSTLY)
def test_a_costly_file_is_refused_before_it_is_parsed(tmp_path, text, read):
    (tmp_path / "file.toml").write_text(text)
    tracemalloc.start()
    try:
        with pytest.raises(PolicyError, match=r"dotted parts|tables and lists"):
            read(str(tmp_path / "file.toml"))
        assert tracemalloc.get_traced_memory()[1] < 5 << 20
    finally:
        tracemalloc.stop()


def test_dots_in_strings_comments_and_numbers_do_not_count(tmp_path):
    numbers = ", ".join(["1.5"] * 100)
    text = f'# {DEEP}\n"{DEEP}" = \'{DEEP}\'\nb = """\n"" {DEEP}\n"""\nc = \'\'\'\n\'{DEEP}\'\'\'\nd = [{numbers}]\n'
    (tmp_path / "file.toml").write_text(text)
    assert document.read(str(tmp_path / "file.toml")) == tomllib.loads(text)


def test_the_error_gives_the_line(tmp_path):
    (tmp_path / "file.toml").write_text(f'purpose = """\none\ntwo"""\n{DEEP} = 1\n')
    with pytest.raises(PolicyError, match="line 4"):
        Policy.load(tmp_path / "file.toml")
