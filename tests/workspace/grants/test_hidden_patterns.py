"""`files.hide` with git's patterns: what matches, what a workload can do about it, and what is refused."""

import subprocess

import pytest
from support import eventually, git, immure, need
from support.machines import behind

from immure import HostUnsupported, Policy, PolicyError, Sandbox, Task
from immure.radius.widening import widenings
from immure.runtime import delegation
from immure.workspace.grants.layout import Layout

pytestmark = pytest.mark.usefixtures("project")

TREE = [
    *(".env", ".env.local", ".env.example", "a/.env", "a/b/c/.env", "node_modules/x/.env", "top.pem", "a/public.pem"),
    *(
        "config/db.yml",
        "config/deep/db.yml",
        "a/config/db.yml",
        "keys/1",
        "keys/old/2",
        "a/keys",
        "k1",
        "k2",
        "kx",
        "k*",
    ),
]
PATTERNS = [
    *(["**/.env"], ["*.pem"], [".env*"], ["config/*.yml"], ["**/config/*.yml"], ["config/**/*.yml"], ["keys/**"]),
    *(["**/keys/"], ["**/keys"], ["*/.env"], ["a/**/.env"], ["k?"], ["k[0-9]"], ["k[!1]"], ["k[^1]"], ["k[[:digit:]]"]),
    *([r"k\*"], ["**/**/db.yml"], ["**.pem"], ["**/config"], ["*.pem", "!public.pem"], ["keys/*", "!keys/1"]),
    *([".env*", "!.env.*", "*.local"], ["keys/*", "!keys/old/2"]),
]


def plant(top, *names):
    for name in names:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text("DUMMY\n")


def hiding(*entries, mode="live", **keys):
    return {"workspace": {"mode": mode}, "files": {"hide": list(entries)}, **keys}


def readable(box, *names):
    return [name for name in names if b"DUMMY" in box.run(["cat", str(name)]).stdout]


@pytest.mark.parametrize("lines", PATTERNS, ids=" ".join)
def test_a_pattern_matches_what_it_does_in_git(project, lines):
    plant(project, *TREE)
    (project / ".git/info/exclude").write_text("\n".join(lines))
    ignored = subprocess.run(
        [need("git"), "check-ignore", "-z", "--stdin"], input="\0".join(TREE), text=True, capture_output=True
    )
    policy = Policy.from_dict(Policy.from_dict(hiding(*lines)).to_dict(), base="/")
    hidden = [path for path in Layout(policy).hidden if "*" not in path or path.endswith("/k*")]
    found = {name for name in TREE if any(f"{project}/{name}/".startswith(f"{path}/") for path in hidden)}
    assert found == set(ignored.stdout.split("\0")[:-1]) != set()
    assert not [path for path in hidden if "/.git/" in path]


@pytest.mark.parametrize("mode", ["live", "review", "readonly"])
def test_matches_cannot_be_read_and_the_rest_can(project, mode):
    plant(project, "a/b/x.secret", "a/b/x.txt")
    (project / "twin").hardlink_to(project / "a/b/x.secret")
    names = ["a/b/x.secret", "twin", "a/b/x.txt"]
    with Sandbox(hiding(mode=mode)) as box:
        assert readable(box, *names) == names
    with Sandbox(hiding("*.secret", mode=mode)) as box:
        assert readable(box, *names) == ["a/b/x.txt"]


@pytest.mark.parametrize("wall", ["container", pytest.param("microvm", marks=pytest.mark.slow)])
def test_what_the_host_makes_later_is_hidden_too(project, wall):
    plant(project, "old/other")
    with Sandbox(hiding("**/.env", "*.secret", **behind(wall))) as box:
        later = ["x.secret", "old/.env", "new/deep/y.secret"]
        plant(project, *later, "new/deep/y.txt")
        eventually(lambda: not readable(box, *later))
        assert readable(box, "new/deep/y.txt")
        plant(project, "draft")
        (project / "draft").rename(project / "x.secret")
        (project / "new").rename(project / "renamed")
        eventually(lambda: not readable(box, "x.secret", "renamed/deep/y.secret"))


def test_a_later_match_is_found_where_no_folder_can_be_watched(project):
    for number in range(4200):
        (project / f"d{number}").mkdir()
    plant(project, "d0/a/b/other")
    with Sandbox(hiding("*.secret")) as box:
        plant(project, "d0/a/b/x.secret")
        eventually(lambda: not readable(box, "d0/a/b/x.secret"))
        assert readable(box, "d0/a/b/other")


@pytest.mark.parametrize("mode", ["live", "review"])
def test_a_workload_can_neither_make_a_match_nor_move_one_out_of_its_pattern(project, mode):
    plant(project, "config/plain.txt", "other/plain.txt")
    with Sandbox(hiding("config/*.yml", "**/.env", mode=mode)) as box:
        plant(project, "config/db.yml")
        for script in (
            "mv config moved",
            "ln config/db.yml x",
            "mv config/db.yml x",
            "echo >other/.env",
            "ln -s x .env",
        ):
            assert box.run(script).exit_code != 0, script
        assert box.run("mv other moved && echo >moved/x.yml && mv config/plain.txt . && rm -r moved").exit_code == 0
    assert (project / "config/db.yml").read_text() == "DUMMY\n"


def test_git_inside_is_not_misled_by_a_tracked_match(project):
    plant(project, "a/x.secret")
    git(project, "add", "-A")
    git(project, "commit", "-qm", "Second")
    plant(project, "b/y.secret")
    done = immure("run", "--hide", "*.secret", "--", "sh", "-c", "git add -A && git status --short")
    assert (done.returncode, done.stdout) == (0, "")


def test_a_pattern_for_any_depth_holds_in_every_grant_wherever_its_file_is(project, tmp_path):
    plant(tmp_path, "project/x.secret", "data/deep/y.secret", "data/y.txt", "z.secret")
    (tmp_path / "policies").mkdir()
    (file := tmp_path / "policies/p.toml").write_text(
        '[workspace]\n[files]\nread = ["../data", "../z.secret"]\nhide = ["*.secret", "proj*"]'
    )
    with Sandbox(file) as box:
        assert readable(box, "x.secret", "../data/deep/y.secret", "../z.secret", "../data/y.txt") == ["../data/y.txt"]


def test_a_parents_and_a_ceilings_patterns_bind_a_task_that_has_none(project, tmp_path, monkeypatch):
    plant(project, "a/x.secret", "a/x.key2", "a/x.txt")
    (tmp_path / "ceiling.toml").write_text('[workspace]\n[files]\nhide = ["*.key2"]')
    monkeypatch.setattr(delegation, "CEILING", str(tmp_path / "ceiling.toml"))
    with Task(hiding("*.secret")) as task, task.delegate(hiding("*.no", "!*.secret")).sandbox() as box:
        assert readable(box, "a/x.secret", "a/x.key2", "a/x.txt") == ["a/x.txt"]
        assert box.run("echo > y.key2").exit_code != 0


def test_a_name_with_brackets_is_still_a_path(project, monkeypatch):
    plant(project, "app[1]/[id]/page", "app[1]/other")
    monkeypatch.chdir(project / "app[1]")
    done = immure("run", "--hide", "[id]/page", "--", "cat", "[id]/page", "other")
    assert done.stdout == "DUMMY\n"
    assert done.returncode == 1


def test_the_process_wall_refuses_a_pattern():
    with pytest.raises(HostUnsupported, match=r"cannot hide what matches \*\*/\*\.pem"):
        Sandbox(hiding("*.pem", isolation="process"))


MISSES = {
    "$PWD/.env": "variables are not expanded",
    "${HOME}/*.pem": "variables are not expanded",
    ".env,.npmrc": "one entry is one path",
    "*.{pem,key}": "one entry is one path",
    ".env ": "white space",
    "**/.env\r": "white space",
    "'.env'": "quotes of its own",
    "keys\\1": "separated by `/`",
    ".*\\.env": "stray backslash",
    "~nobody-here/.env": "a user that exists",
    "k[12": "not closed",
    "k[9-0]": "write the range as 0-9",
    "k[[:digits:]]": "no class of characters",
    "*/../.env": "cannot follow a wildcard",
    "/*.pem": "write './*.pem'",
    "!.env": "no pattern comes before it",
    ".ENV": "/.env does",
    ".evn": "/.env does",
    "key": "/keys does",
    "cnofig/*.yml": "/config does",
    "/keys": "/project/keys does",
    "/proc/*/environ": "has its own /proc",
}


@pytest.mark.parametrize(("entry", "said"), MISSES.items(), ids=map(repr, MISSES))
def test_an_entry_that_would_miss_its_mark_is_refused(project, entry, said):
    plant(project, *TREE)
    with pytest.raises(PolicyError) as refused:
        Layout(Policy.from_dict(hiding(entry)))
    assert said in str(refused.value)


def test_a_path_that_may_come_later_or_has_an_odd_name_is_accepted(project):
    plant(project, ".venv/x", "key1", "a,b $c ")
    assert len(Layout(Policy.from_dict(hiding(".env", "key2", "a,b $c ", "~/.aws", "later/*.pem"))).hidden) == 3


def test_a_path_that_was_meant_from_the_project_and_not_from_the_policy_is_refused(project, tmp_path):
    plant(project, "private/x")
    (tmp_path / "policies").mkdir()
    (tmp_path / "policies/p.toml").write_text('files.hide = ["private"]')
    done = immure("run", "-p", tmp_path / "policies/p.toml", "--", "cat", "private/x")
    assert (done.returncode, done.stdout) == (125, "")
    assert f"write {project}/private" in done.stderr


def test_a_pattern_that_the_shell_has_expanded_is_refused(project):
    plant(project, "a.pem", "b.pem")
    done = immure("run", "--hide", "a.pem", "b.pem", "--", "cat", "b.pem")
    assert done.returncode == 125
    assert "put a pattern in quotes" in done.stderr


@pytest.mark.parametrize(
    "policy",
    [
        {"files": {"read": ["*.lock"]}},
        {"files": {"write": ["$HOME/out"]}},
        {"tools": {"save": {"operation": "write", "args": {"path": {"beneath": "out/**"}}}}},
    ],
)
def test_a_pattern_or_a_variable_in_a_grant_is_refused(policy):
    with pytest.raises(PolicyError, match=r"only `files.hide` takes patterns|variables are not expanded"):
        Policy.from_dict(policy)


def test_radius_lists_a_pattern_and_counts_its_loss_as_wider(project):
    plant(project, "a/x.pem")
    shown = immure("radius", "--hide", "*.pem", "--hide", "!public.pem").stdout
    assert f"not {project}/a/x.pem" in shown
    assert "not **/*.pem (except **/public.pem)" in shown
    whole, partial = Policy.from_dict(hiding("*.key")), Policy.from_dict(hiding("*.key", "!a.key"))
    assert widenings(partial, whole) == ["what matches **/*.key is no longer hidden"]
    assert widenings(whole, partial) == []


def test_a_bare_name_that_exists_only_further_down_is_refused(project):
    (project / "apps").mkdir()
    (project / "apps/notes").write_text("private")
    with pytest.raises(PolicyError, match="apps/notes does"):
        Sandbox({"workspace": {"path": "."}, "files": {"hide": ["notes"]}})
