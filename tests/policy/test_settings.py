"""The user's default wall."""

from pathlib import Path

import pytest
from support import immure, on_the_hosts_kernel, record

from immure import Policy, PolicyError, Sandbox, Task
from immure.attest import digests
from immure.policy import settings
from immure.runtime import delegation

PROCESS = 'version = 1\nisolation = "process"\n'


@pytest.fixture
def file(home):
    (path := home / ".config/immure/settings.toml").parent.mkdir(parents=True)
    path.write_text(PROCESS)
    return path


def wall_of(policy):
    with Task(policy) as task:
        return task.policy.isolation


def test_it_is_the_wall_of_the_api_and_the_command_line_and_the_record_says_why(file, project):
    with Sandbox() as box:
        assert box.run("true").exit_code == 0
        assert box.task.delegate(Policy()).policy.isolation == "process"
    assert immure("run", "--", "true").returncode == 0
    for entries in (record(box.task.id), record()):
        assert (entries[0]["policy"]["isolation"], entries[0]["isolation_from"]) == ("process", str(file))
    file.unlink()
    assert wall_of(None) == "container"


@pytest.mark.parametrize(
    "policy",
    [
        {"isolation": "container"},
        {"min_isolation": "container"},
        {"image": "a.test/b"},
        {"python": {"preload": ["os"]}},
    ],
)
def test_it_yields_to_a_policy_that_wants_the_container_wall(file, policy):
    read = Policy.from_dict(policy)
    assert {wall_of(each) for each in (policy, read, read.to_dict())} == {"container"}
    assert "isolation_from" not in record()[0]


def test_it_yields_to_a_wall_that_is_named_in_any_other_way(file, tmp_path):
    (tmp_path / "named").write_text('isolation = "container"')
    (tmp_path / "empty").touch()
    assert wall_of(Policy(isolation="container")) == "container"
    assert wall_of(Policy.load(tmp_path / "named", tmp_path / "empty")) == "container"
    assert wall_of(Policy.load(tmp_path / "empty", tmp_path / "empty")) == "process"
    assert '"isolation": "container"' in immure("radius", "--json", tmp_path / "named").stdout
    with Task({"isolation": "container", "min_isolation": "process"}) as task:
        assert task.delegate(Policy()).policy.isolation == "container"


@pytest.mark.parametrize("has_setting", [True, False])
def test_a_flag_names_the_container_wall_over_a_policy_or_the_setting(file, tmp_path, has_setting):
    (tmp_path / "policy.toml").write_text("" if has_setting else 'isolation = "process"')
    if not has_setting:
        file.unlink()
    done = immure("radius", "--json", tmp_path / "policy.toml", "--isolation", "container")
    assert '"isolation": "container"' in done.stdout


@pytest.mark.parametrize(("ceiling", "wall"), [("", "container"), ('min_isolation = "process"', "process")])
def test_it_yields_to_a_ceiling(file, tmp_path, monkeypatch, ceiling, wall):
    monkeypatch.setattr(delegation, "CEILING", str(path := tmp_path / "ceiling.toml"))
    assert delegation.with_default_wall(Policy(), Policy(min_isolation="process")).isolation == "process"
    assert delegation.with_default_wall(Policy(), Policy()).isolation == "container"
    path.write_text(ceiling)
    assert wall_of(None) == wall


def test_it_does_not_change_the_digest_of_a_policy_that_names_its_wall(file):
    assert digests.of_policy(Policy(isolation="container"), ()) == digests.of_policy(Policy(), ())


@pytest.mark.parametrize("text", ["isolation = process", 'isolation = "none"', 'wall = "process"', "version = 2"])
def test_a_damaged_file_stops_only_a_task_that_depends_on_it(file, text):
    file.write_text(text)
    with pytest.raises(PolicyError, match=r"(?s)settings\.toml.*doctor --revert"):
        Task()
    assert wall_of({"isolation": "container"}) == "container"


@pytest.mark.parametrize("granted", ["the folder above", "the folder itself", "a link's target"])
@on_the_hosts_kernel
def test_a_workload_cannot_write_it(wall, tmp_path, monkeypatch, granted):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(base := tmp_path / "settings"))
    path, other = Path(settings.path()), tmp_path / "other"
    for folder in (base if granted == "the folder above" else path.parent, other):
        folder.mkdir(parents=True)
    if granted == "a link's target":
        path.symlink_to(other / "kept.toml")
    grants = [other, {"the folder itself": path.parent}.get(granted, base)]
    target = other / "kept.toml" if granted == "a link's target" else path
    with Sandbox({"isolation": wall, "files": {"write": grants}}) as box:
        box.run(f"mkdir -p {path.parent}; echo 'isolation = \"process\"' | tee {target} {other}/control")
    assert (other / "control").exists() and not path.exists()


def test_the_current_folder_cannot_supply_it(file, home, monkeypatch):
    assert settings.load().isolation == "process"
    monkeypatch.chdir(home)
    monkeypatch.setenv("HOME", ".")
    assert settings.load().isolation == "container"
