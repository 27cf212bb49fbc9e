"""The first format of the cache of images, in which each image is one flat tree."""

import json
import os
import shutil

import pytest
from support.images import Image, file, layer

from immure import ImmureError
from immure.images import built, cache
from immure.images.formats import Settings
from immure.images.pull import use
from immure.policy.sections.image import ImageName
from released import output, rows

NAME = ImageName("localhost:5000/app:1")


@pytest.fixture
def flat(restore, tmp_path):
    restore("image")
    (folder,) = (tmp_path / "state/images/v1/trees").iterdir()
    return folder


def test_its_files_have_their_owners(flat):
    with use(NAME) as image:
        assert [image.root.attributes(path)[:2] for path in ("/app", "/app/greeting")] == [(0, 0), (1000, 1001)]
        assert image.highest_id == 1001


def test_owners_that_were_too_many_to_list_are_inherited(flat):
    facts = json.loads((flat / "facts.json").read_text())
    (flat / "facts.json").write_text(json.dumps(facts | {"owners": None, "owner_changes": [["L2FwcA==", 7, 8]]}))
    with use(NAME) as image:
        assert [image.root.attributes(path)[:2] for path in ("/etc", "/app/greeting")] == [(0, 0), (7, 8)]


def test_it_is_pruned_only_when_asked_and_unused(flat):
    cache.sweep(shutil.rmtree)
    with use(NAME):
        output("image", "prune")
    assert (flat / "root/app/greeting").exists()
    output("image", "prune")
    assert not flat.exists() and not rows("image", "list") and not os.listdir(flat.parents[2] / "v2/layers")


def test_nothing_is_built_on_it_since_it_lacks_set_id_bits(flat):
    with use(NAME) as image, pytest.raises(ImmureError, match="earlier release"):
        built.with_settings(image, Settings()).__enter__()


def test_a_pull_replaces_it_once_it_is_unused(flat, tmp_path):
    image = Image(layer(file("su", mode=0o4755)), Cmd=["su"])
    name = ImageName(image.write(tmp_path / "layout"))
    flat = flat.rename(flat.with_name(image.config["digest"].removeprefix("sha256:")))
    pinned = cache.Name(str(name), image.digest, image.config["digest"])
    with use(name, pinned=pinned) as old, use(name, pinned=pinned, complete=True) as new:
        assert (old.settings.cmd, new.settings.cmd, new.root.attributes("/su").mode) == (None, ["su"], 0o4755)
        cache.sweep(shutil.rmtree)
        assert old.root.kind("/app/greeting")
    cache.sweep(shutil.rmtree)
    assert not flat.exists() and len(rows("image", "list")) == 1
