"""Profiles add up as policy files do, and nothing that a task controls can choose or change one."""

import json
import pickle
import tomllib

import pytest
from support.profiles import call, write_profile

from immure import Policy, Sandbox, Task
from immure.errors import PolicyError
from immure.policy import discovery, profiles
from immure.runtime import delegation


def grant(host):
    return f'[[network]]\nhost = "{host}"\n'


def hosts_of(policy):
    return [each.host for each in policy.network]


def names_of(policy):
    return [each.profile for each in policy.added_up]


@pytest.fixture
def ceiling(tmp_path, monkeypatch):
    monkeypatch.setattr(delegation, "CEILING", str(path := tmp_path / "ceiling.toml"))
    return path


@pytest.fixture
def discovered(monkeypatch):
    """Stands in for the host's tools, and lists the folders that it was asked about."""
    folders = []

    def discover(name, folder):
        folders.append(folder)
        return {"network": [{"host": "index.test"}]}

    monkeypatch.setattr(discovery, "discover", discover)
    return folders


def test_a_profile_is_the_same_as_its_file_by_every_way_of_naming_it(tmp_path):
    profile = write_profile("docs", grant("docs.test") + 'allow = ["GET /**"]\n[limits]\ntime = "1h"\ncpus = 2')
    own = grant("docs.test") + '[limits]\ntime = "1m"'
    (plain := tmp_path / "plain.toml").write_text(own)
    (naming := tmp_path / "naming.toml").write_text('profiles = ["docs"]\n' + own)
    expected = Policy.load(profile, plain).to_dict()
    assert (expected["limits"], expected["network"][0]["allow"]) == ({"time": 60, "cpus": 2}, ["GET /**"])
    assert Policy.load(plain, profiles=["docs"]).to_dict() == Policy.load(naming).to_dict() == expected
    data = {"profiles": ["docs"], "network": [{"host": "docs.test"}], "limits": {"time": "1m"}}
    assert Policy.from_dict(data).to_dict() == expected
    assert Policy.load(naming).source == str(naming)


def test_plain_data_and_pickles_need_no_profile_to_be_read_back():
    path = write_profile("docs", grant("docs.test"))
    policy = Policy.load(profiles=["docs"])
    path.unlink()
    assert Policy.from_dict(policy.to_dict()).network == policy.network != ()
    assert pickle.loads(pickle.dumps(policy)) == policy


def test_a_profile_that_is_named_twice_counts_once_where_it_is_first_named():
    write_profile("base", '[limits]\ntime = "1h"')
    write_profile("short", 'profiles = ["base"]\n[limits]\ntime = "1m"')
    write_profile("other", 'profiles = ["base"]')
    policy = Policy.load(profiles=["short", "other", "base", "short"])
    assert (names_of(policy), policy.limits.time) == (["base", "short", "other"], 60)


def test_circles_and_long_chains_are_refused():
    write_profile("a", 'profiles = ["b"]')
    write_profile("b", 'profiles = ["a"]')
    with pytest.raises(PolicyError, match="a -> b -> a"):
        Policy.load(profiles=["a"])
    for number in range(20):
        write_profile(f"p{number}", f'profiles = ["p{number + 1}"]')
    with pytest.raises(PolicyError, match="nested more than 16 deep"):
        Policy.load(profiles=["p0"])


def test_a_users_profile_replaces_a_built_in_one_or_extends_it_by_naming_it():
    built_in = hosts_of(Policy.load(profiles=["claude"]))
    write_profile("claude", grant("mine.test"))
    assert hosts_of(Policy.load(profiles=["claude"])) == ["mine.test"]
    write_profile("claude", 'profiles = ["claude"]\n' + grant("mine.test"))
    assert hosts_of(Policy.load(profiles=["claude"])) == [*built_in, "mine.test"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"profiles": ["claud"]}, "no profile `claud`; did you mean `claude`"),
        ({"profiles": ["../profiles/claude"]}, "no profile"),
        ({"profiles": ["a\0"]}, "no profile"),
        ({"profiles": "claude"}, "profiles: expected a list of names"),
        ({"profiles": [1]}, "profiles: expected a list of names"),
        ({"profiles": ["claude"] * 1001}, "at most 1000"),
        ({"profile": ["claude"]}, "did you mean `profiles`"),
        ({"discover": ["package-index"]}, "did you mean `package-indexes`"),
        ({"profiles": [], "mcp": 3}, "mcp: "),
    ],
)
def test_mistakes_are_named(data, message):
    with pytest.raises(PolicyError, match=message):
        Policy.from_dict(data)


def test_a_profile_has_its_own_paths_errors_and_lock_file(project):
    path = write_profile("notes", 'files.read = ["notes"]\n[mcp.notes]\ncommand = ["serve"]')
    policy = Policy.from_dict({"profiles": ["notes"]})
    assert policy.files.read[0].path == str(path.parent / "notes")
    assert policy.lock_files == {str(path.with_suffix(".lock")): ("notes",)}
    path.write_text("limits.tim = 1")
    with pytest.raises(PolicyError, match=f"^{path}: limits.tim: "):
        Policy.from_dict({"profiles": ["notes"]})


def test_discovery_runs_once_for_the_workspace(project, tmp_path, discovered):
    write_profile("a", 'discover = ["package-indexes"]')
    policy = Policy.from_dict({"profiles": ["a"], "discover": ["package-indexes"]})
    Policy.from_dict({"profiles": ["a"], "workspace": {"path": tmp_path}})
    assert discovered == [str(project), str(tmp_path)]
    assert (hosts_of(policy), policy.resolved) == (["index.test"], ("package-indexes found index.test",))


@pytest.mark.parametrize(
    "text",
    [
        'profiles = ["claude"]',
        'discover = ["package-indexes"]',
        '[[network]]\nurl_from = "URL"',
        '[secrets.TOKEN]\nfrom = "env:TOKEN"\noptional = true',
    ],
)
def test_a_child_cannot_make_the_host_look_at_itself(text, tmp_path, discovered):
    (path := tmp_path / "child.toml").write_text(text)
    with Task({"network": [{"host": "*"}]}) as task:
        task.delegate({"network": [{"host": "index.test"}]}).close()
        for attempt in (task.delegate, task.narrow):
            for source in (path, tomllib.loads(text)):
                with pytest.raises(PolicyError, match="only a root task's policy can use"):
                    attempt(source)
    assert discovered == []


def test_a_ceiling_bounds_a_profile_and_says_which(ceiling):
    write_profile("docs", grant("docs.test"))
    ceiling.write_text(grant("other.test"))
    with pytest.raises(PolicyError, match=r"the site's ceiling.*does not grant docs\.test") as refusal:
        Task({"profiles": ["docs"]})
    assert "a profile (docs)" in refusal.value.fix
    ceiling.write_text(grant("docs.test"))
    Task({"profiles": ["docs"]}).close()


def test_a_user_cannot_raise_a_ceiling_that_names_a_profile(ceiling, monkeypatch, discovered):
    ceiling.write_text('profiles = ["claude"]')
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
    assert delegation.ceilings_over(Policy.load(profiles=["claude"]))
    write_profile("claude", grant("mine.test"))
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "https://mine.test")
    with pytest.raises(PolicyError, match=r"does not grant mine\.test"):
        delegation.ceilings_over(Policy.from_dict({"network": [{"host": "mine.test", "ports": [443]}]}))
    write_profile("own", "")
    for text, message in {'profiles = ["own"]': "no built-in", 'discover = ["package-indexes"]': "a ceiling"}.items():
        ceiling.write_text(text)
        with pytest.raises(PolicyError, match=message):
            delegation.ceilings_over(Policy())
    assert discovered == []


def test_a_task_cannot_change_or_add_a_profile_even_through_a_link(project, home):
    own = write_profile("own", "[env.set]\nFROM_PROFILE = 'yes'")
    (project / "linked.toml").write_text("")
    (own.parent / "linked.toml").symlink_to(project / "linked.toml")
    targets = [own, own.parent / "new.toml", project / "linked.toml", home / ".config/control"]
    with Sandbox({"profiles": ["own"], "workspace": {}, "files": {"write": [home / ".config"]}}) as box:
        box.run("; ".join(f'echo "# $FROM_PROFILE" >> {each}' for each in targets))
    assert [each.exists() and "# yes" in each.read_text() for each in targets] == [False, False, False, True]


def test_radius_names_the_profiles_and_what_they_resolved_to(project, capfd, monkeypatch):
    path = write_profile("model", grant("usual.test") + 'url_from = "URL"')
    monkeypatch.setenv("URL", "https://other.test:8443/v1")
    radius = json.loads(call(capfd, "radius", "--profile", "model", "--allow", "more.test", "--json").out)
    assert radius["profiles"] == [{"name": "model", "path": str(path), "is_built_in": False}]
    assert [each["host"] for each in radius["network"]] == ["other.test", "more.test"]
    assert "\n  URL gives other.test:8443, in place of usual.test\n" in call(capfd, "radius", "--profile", "model").out
    (project / "old.toml").write_text("")
    (project / "new.toml").write_text('profiles = ["model"]')
    wider = call(capfd, "radius", "new.toml", "--against", "old.toml")
    assert (wider.status, "other.test:8443 can now be reached" in wider.out) == (1, True)


def test_the_command_lists_each_profile_even_if_one_is_broken(capfd):
    write_profile("mine", "# Our wiki.\u202e\n" + grant("wiki.test"))
    write_profile("broken", "[[")
    done = call(capfd, "profiles", "--json")
    listed = {each["name"]: each for each in map(json.loads, done.out.splitlines())}
    assert listed.keys() == {"mine", *profiles.in_folder(profiles.BUILT_IN)}
    assert all(each["summary"] for each in listed.values())
    assert (done.status, "broken.toml: not valid TOML" in done.err) == (1, True)
    assert "Our wiki.\\u202e" in call(capfd, "profiles").out


def test_a_printed_profile_loads_as_a_file(capfd, tmp_path):
    (copy := tmp_path / "copy.toml").write_text(call(capfd, "profiles", "claude").out)
    assert Policy.load(copy).to_dict() == Policy.load(profiles=["claude"]).to_dict()
    assert json.loads(call(capfd, "profiles", "claude", "--json").out)["toml"] == copy.read_text()
