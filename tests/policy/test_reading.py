import codecs
from pathlib import Path

import pytest
from support import immure

from immure import Policy, PolicyError

SAMPLE = '''\
version = 1
agent = "release-bot"
purpose = """
Fix the café's test
and stop"""

[workspace]
path = "."
mode = "readonly"

[files]
read = ["~/reference", { path = "data" }]
write = ["../build"]
hide = [".env"]
home = "coding"

[env]
pass = ["EDITOR"]
set = { CI = "1" }

[limits]
memory = "2G"  # A comment.
cpus = 2
processes = 512
time = "1h30m"
'''


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "policy.toml").write_bytes(content.encode() if isinstance(content, str) else content)
        return Policy.load(tmp_path / "policy.toml")

    return load


def test_values_are_read_and_paths_are_relative_to_the_file(load, tmp_path, home):
    assert load(SAMPLE).to_dict() == {
        "version": 1,
        "agent": "release-bot",
        "purpose": "Fix the café's test\nand stop",
        "workspace": {"path": str(tmp_path), "mode": "readonly"},
        "files": {
            "read": [{"path": f"{home}/reference"}, {"path": f"{tmp_path}/data"}],
            "write": [{"path": f"{tmp_path.parent}/build"}],
            "hide": [f"{tmp_path}/.env"],
            "home": "coding",
        },
        "env": {"pass": ["EDITOR"], "set": {"CI": "1"}},
        "limits": {"memory": 2 << 30, "cpus": 2, "processes": 512, "time": 5400},
    }


def test_an_empty_file_grants_nothing(load):
    assert load("").to_dict() == {"version": 1}


def test_to_dict_is_read_back_from_any_folder(load):
    data = load(SAMPLE).to_dict()
    assert Policy.from_dict(data, base="/elsewhere").to_dict() == data


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\r\r\n"], ids=ascii)
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (b"", "utf-16-le"),
    ],
)
def test_a_bom_and_any_line_ends_read_as_the_clean_file(load, mark, encoding, line_end):
    assert load(mark + SAMPLE.replace("\n", line_end).encode(encoding)) == load(SAMPLE)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ('[limits]\nmemroy = "1G"', "limits.memroy: unknown key; did you mean `memory`?"),
        ("[limit]", "did you mean `limits`?"),
        ("[Files]", "did you mean `files`?"),
        ('memory = "1G"', "did you mean `memory` under [limits]?"),
        ('[files]\nread = [{ pth = "a" }]', "files.read[0].pth: unknown key; did you mean `path`?"),
        ('[workspace]\nmode = "raedonly"', "did you mean `readonly`?"),
        ('source = "/etc/other.toml"', "source: unknown key"),
        ('[files]\nread = "a"', "files.read: expected a list, got a string"),
        ('[limits]\nprocesses = "many"', "limits.processes: expected a whole number, got a string"),
        ("[limits]\ncpus = true", "limits.cpus: expected a number"),
        ("[limits]\ncpus = nan", "limits.cpus"),
        ("[limits]\nprocesses = 0", "limits.processes"),
        ("[limits]\nmemory = 512", "give a unit"),
        ("[limits]\ntime = 01:30:00", "limits.time: expected a duration"),
        ("limits = 5", "limits: expected a table"),
        ("[env]\nset = { CI = 1 }", "`CI` must be a string"),
        ('[files]\nhome = "../other"', "files.home"),
        ('[files]\nhide = [""]', "files.hide[0]"),
        ('[files]\nread = ["a"]\nwrite = ["./a"]', "both `read` and `write`"),
        ("version = 2", "upgrade immure"),
        ("[limits]\nmemory = 2G", "go in quotes"),
        ("agent = \u201cbot\u201d", "curly quotes"),
        ('```toml\nagent = "bot"\n```', "Markdown code fence"),
        ("agent: bot", "`key = value`"),
        ('agent = "a"\nagent = "b"', "not valid TOML"),
        (b'\nagent = "caf\xe9"', "line 2 is not valid UTF-8"),
        pytest.param("a = " + "[" * 5000, "nested too deeply", id="nesting"),
        pytest.param("#" * (2 << 20), "at most 1 MiB", id="size"),
    ],
)
def test_a_mistake_is_refused_with_the_file_and_the_cause(load, tmp_path, content, said):
    with pytest.raises(PolicyError) as raised:
        load(content)
    assert str(raised.value).startswith(f"{tmp_path}/policy.toml: ")
    assert said in str(raised.value)


@pytest.mark.parametrize("text", ["a\0b", "\ud800"], ids=ascii)
def test_text_that_the_kernel_cannot_take_is_refused(text):
    for data in ({"files": {"read": [text]}}, {"env": {"set": {"A": text}}}):
        with pytest.raises(PolicyError, match="valid characters"):
            Policy.from_dict(data)


def test_a_value_that_was_meant_to_be_passed_is_not_repeated(load):
    with pytest.raises(PolicyError, match="TOKEN") as raised:
        load('[env]\npass = ["TOKEN=dummy-secret"]')
    assert "dummy-secret" not in str(raised.value)


@pytest.mark.parametrize("wrong", ["policies/polcy.toml", "polices/policy.toml"])
def test_a_wrong_path_is_refused_with_the_nearest_one(project, wrong):
    Path("policies").mkdir()
    Path("policies/policy.toml").touch()
    done = immure("run", "-p", wrong, "--", "touch", "ran")
    assert (done.returncode, Path("ran").exists()) == (125, False)
    assert f"{wrong}: " in done.stderr
    assert "did you mean `policies/policy.toml`?" in done.stderr


def test_a_policy_cannot_be_changed(load):
    policy = load(SAMPLE)
    for holder, name in ((policy, "agent"), (policy.limits, "memory"), (policy.files.read[0], "path")):
        with pytest.raises(AttributeError):
            setattr(holder, name, None)
    with pytest.raises(TypeError):
        policy.env.set["CI"] = "2"
    with pytest.raises(TypeError):
        policy.env.set.update(CI="2")
    assert {policy} == {load(SAMPLE)}


def test_a_policy_shares_nothing_with_its_source_or_its_dict():
    data = {"env": {"set": {"A": "1"}, "pass": ["B"]}}
    policy = Policy.from_dict(data)
    for each in (data, policy.to_dict()):
        each["env"]["set"]["A"] = "2"
        each["env"]["pass"].append("C")
    assert (policy.env.set, policy.env.passed) == ({"A": "1"}, ("B",))
