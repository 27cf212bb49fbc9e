"""`files.cache`: one cache for each project, which is limited and labelled as a kept home is."""

import hashlib
import os
import shutil
from pathlib import Path

import pytest
from support import immure, slow_elsewhere
from support.images import Image, busybox
from support.projects import write

from immure import PolicyError, Sandbox, Task

WRITE = "mkdir -p $PIP_CACHE_DIR; echo one > $PIP_CACHE_DIR/file; echo two > ~/.cargo/registry/file"
READ = "cat $PIP_CACHE_DIR/file ~/.cargo/registry/file"


def policy(folder=".", *, labels=(), home=None, **sections):
    files = {"cache": True, "settings": False, **({"home": home} if home else {})}
    return {
        "workspace": {"path": str(folder), "labels": list(labels)},
        "files": files,
        "vm": {"emulate": True},
        **sections,
    }


def output(command, *arguments, **options):
    with Sandbox(policy(*arguments, **options)) as box:
        return box.run(command).text


def caches():
    return list(Path(os.environ["IMMURE_HOME"]).glob("homes/cache+*"))


@pytest.fixture
def other(tmp_path):
    (folder := tmp_path / "other").mkdir()
    return folder


@slow_elsewhere
@pytest.mark.parametrize("kept", [None, "shared"])
def test_it_lasts_for_its_project_alone(home, project, other, wall, kept):
    output(WRITE, isolation=wall, home=kept)
    (cache,) = caches()
    assert output(f"{READ} {cache}/pip/file; {WRITE.replace('two', 'bad')}", other, isolation=wall, home=kept) == ""
    assert output(READ, isolation=wall, home=kept) == "one\ntwo\n"
    assert os.listdir(home) == [".gitconfig"]


def test_an_image_has_it_too(project, tmp_path):
    name = Image(busybox()).write(tmp_path / "layout")
    output(WRITE)
    assert output("cat $PIP_CACHE_DIR/file && echo new > $PIP_CACHE_DIR/file", image=name) == "one\n"
    assert output(READ) == "new\ntwo\n"


def test_cargos_locked_packages_are_copied_into_it(home, project):
    checksum, crate = hashlib.sha256(b"code").hexdigest(), ".cargo/registry/cache/own/word-1.0.0.crate"
    write(home, {crate: "code", ".cargo/registry/index/own/.cache/wo/rd/word": f'"{checksum}"'})
    write(project, {"Cargo.lock": f'name = "word"\nversion = "1.0.0"\nsource = "own"\nchecksum = "{checksum}"\n'})
    write(project, {"cargo": f"#!/bin/sh\ncat ~/{crate}\n"})
    (project / "cargo").chmod(0o755)
    assert output(["./cargo"], files={"cache": True}) == "code"


def test_a_new_folder_at_the_same_path_is_another_project(other):
    output(WRITE, other)
    shutil.rmtree(other)
    other.mkdir()
    assert output(READ, other) == ""


def test_a_child_has_it_only_in_the_same_project_and_if_its_parent_does(project):
    (project / "part").mkdir()
    with Task(policy()) as task:
        task.delegate(policy()).sandbox().run(WRITE)
        assert task.delegate(policy("part")).sandbox().run(READ).text == ""
        assert task.sandbox().run(READ).text == "one\ntwo\n"
    with Task(policy() | {"files": {}}) as task, pytest.raises(PolicyError, match=r"files\.cache"):
        task.delegate(policy())


def test_labels_stay_with_it_until_it_is_pruned(project, other):
    output(WRITE, labels=["private"])
    with Task(policy()) as same, Task(policy(other)) as apart:
        assert (same.labels, apart.labels) == ({"private"}, set())
        immure("prune", "--older-than", "0")
        assert caches()
    assert "removed the package cache" in immure("prune", "--older-than", "0").stderr
    with Task(policy()) as task:
        assert (task.labels, caches()) == (set(), [])


def test_labels_pass_between_it_and_a_kept_home(project, other):
    with Task(policy(home="shared")) as between, Task(policy()) as last:
        assert last.labels == set()
        with Task({"workspace": {"path": str(other), "labels": ["private"]}, "files": {"home": "shared"}}):
            assert between.labels == last.labels == {"private"}


def test_it_counts_towards_the_disk_limit_and_is_then_emptied(project):
    with Sandbox(policy(limits={"disk": "1M"})) as box:
        assert box.run("head -c 200K /dev/zero > ~/.cargo/registry/small").exit_code == 0
    assert caches()
    with Sandbox(policy(limits={"disk": "1M"})) as box:
        assert box.run("head -c 4M /dev/zero > ~/.cargo/registry/large; sleep 60").ended == "disk"
    assert not caches()
    assert [notice for notice in box.task.notices if "was emptied" in notice.message]


def test_radius_shows_it(project):
    (project / "policy.toml").write_text("[workspace]\n[files]\ncache = true\nsettings = false\n")
    assert "the project's package cache" in immure("radius", "-p", "policy.toml").stdout
