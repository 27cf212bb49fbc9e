"""`image`, `workdir` and `user` in a policy. Nothing here is pulled."""

import json

import pytest
from support import immure

from immure import Policy, PolicyError, Task
from immure.runtime import delegation

IMAGE, OTHER = "registry.test/app:1", "registry.test/app:2"
DIGEST = "sha256:" + "ab" * 32


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("Registry.Example.com/a/b-c", "registry.example.com/a/b-c:latest"),
        (f"localhost:5000/app@{DIGEST}", f"localhost:5000/app@{DIGEST}"),
        ("[::1]:5000/app:1.2", "[::1]:5000/app:1.2"),
        ("./layout:1", "oci:/base/layout:1"),
        ("docker-archive:app.tar:example.com/app:1", "docker-archive:/base/app.tar:example.com/app:1"),
    ],
)
def test_a_name_has_one_spelling(written, read):
    policy = Policy.from_dict({"image": written, "user": 1000, "workdir": "/app"}, base="/base")
    assert policy.image == read
    assert Policy.from_dict(policy.to_dict()) == policy


@pytest.mark.parametrize(
    ("policy", "problem"),
    [
        ({"image": "Python:3.12"}, "lower case"),
        ({"image": "registry.test:99999/app"}, "a port is a number"),
        ({"image": "0x7f.1/app"}, "four decimal numbers"),
        ({"image": "https://registry.test/app"}, "not an image's name"),
        ({"image": "registry.test/../app"}, "not an image's name"),
        ({"image": "registry.test/app@sha256:12"}, "not an image's name"),
        ({"image": IMAGE, "workdir": "app"}, "absolute path"),
        ({"image": IMAGE, "user": "a b"}, "expected a user"),
        ({"user": "root"}, "need `image`"),
        ({"workdir": "/app"}, "need `image`"),
        ({"image": IMAGE, "isolation": "process"}, "process"),
        ({"image": IMAGE, "python": {"preload": ["json"]}}, "preload"),
    ],
)
def test_what_cannot_be_enforced_is_refused(policy, problem):
    with pytest.raises(PolicyError, match=problem):
        Policy.from_dict(policy)


def test_a_child_has_its_parents_image_and_no_other():
    with Task({"image": IMAGE, "user": "app"}) as task:
        for same in ({}, Policy(), {"image": IMAGE}, {"workdir": "/srv"}):
            policy = task.delegate(same).policy
            assert (policy.image, policy.user) == (IMAGE, "app")
        with pytest.raises(PolicyError, match="does not have this image"):
            task.delegate({"image": OTHER})
    with Task({}) as task, pytest.raises(PolicyError, match="does not have this image"):
        task.delegate({"image": IMAGE})


def test_a_ceiling_allows_only_its_own_image(tmp_path, monkeypatch):
    (tmp_path / "ceiling.toml").write_text(f'image = "{IMAGE}"')
    monkeypatch.setattr(delegation, "CEILING", str(tmp_path / "ceiling.toml"))
    Task({"image": IMAGE}).close()
    with pytest.raises(PolicyError, match="does not have this image"):
        Task({"image": OTHER})


def test_radius_names_the_image_in_the_place_of_the_hosts_programs(tmp_path):
    (tmp_path / "old.toml").write_text(f'image = "{IMAGE}"')
    radius = json.loads(immure("radius", "--image", IMAGE, "--json").stdout)
    assert (radius["image"], radius["files"]["system"], radius["files"]["write"]) == (IMAGE, [], [])
    assert "not pinned by a digest" in immure("radius", "old.toml").stdout
    assert immure("radius", "old.toml", "--against", "old.toml").returncode == 0
    wider = immure("radius", "old.toml", "--image", OTHER, "--against", "old.toml")
    assert wider.returncode == 1 and f"it has the image {OTHER}" in wider.stdout
