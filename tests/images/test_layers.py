"""Images share their layers, and none can change another's."""

import json
import os
import random
import shutil
import stat
import subprocess
from pathlib import Path

import pytest
from support import immure, need
from support.images import Image, digest, file, folder, hard_link, layer, symlink

from immure import ImmureError
from immure.images import attributes, cache, layers, unpack
from immure.images.pull import use
from immure.policy.sections.image import ImageName

BASE = layer(folder("etc", mode=0o750, gid=4), file("etc/conf", "base"), file("big", bytes(1 << 20)))


def opened(name, **options):
    return use(ImageName.read(name, "/"), **options)


def stored():
    return os.listdir(layers.path_of("v2/layers"))


def listed():
    return [json.loads(line) for line in immure("image", "list", "--json").stdout.splitlines()]


def test_a_shared_layer_is_read_and_stored_once(tmp_path, pull):
    first, second = (Image(BASE, layer(file("own", tag))) for tag in "ab")
    pull(first.write(tmp_path / "a"))
    del second.blobs[second.layers[0]["digest"]]
    name = second.write(tmp_path / "b")
    assert [(pull(name) / path).read_text() for path in ("own", "etc/conf")] == ["b", "base"]
    assert len(stored()) == 3
    assert [(each["own_size"] < 1 << 16, each["shared_size"] >= 1 << 20) for each in listed()] == [(True, True)] * 2

    assert immure("image", "remove", f"oci:{tmp_path}/a:1").returncode == 0
    assert len(stored()) == 2
    assert [(each["own_size"] == each["size"], list(each["names"])) for each in listed()] == [(True, [name])]
    cache.prune(0, shutil.rmtree)
    assert not stored()
    with pytest.raises(ImmureError, match="No such file"):
        pull(name)


def test_pruning_counts_a_shared_layer_once(tmp_path, pull):
    for tag in "abc":
        pull(Image(BASE, layer(file("own", tag))).write(tmp_path, tag))
    assert not cache.prune(3 << 19, shutil.rmtree)
    assert [freed >= 1 << 20 for _, freed, _ in cache.prune(1 << 19, shutil.rmtree)] == [False, False, True]


def test_a_layer_changes_nothing_in_the_one_beneath(tmp_path):
    def state(root):
        return [(path, status.st_ctime_ns, status.st_nlink) for path, status in attributes.walk(root)]

    above = layer(hard_link("again", "big"), file("etc/conf", "new", uid=7, mode=0o4700), file(".wh.gone"))
    with opened(Image(BASE).write(tmp_path, "base")) as base:
        before = state(base.root.folders[0])
        with opened(Image(BASE, above).write(tmp_path, "child")) as child:
            assert child.root.folders[1:] == base.root.folders
            assert [child.root.attributes(path) for path in ("/etc", "/etc/conf")] == [(0, 4, 0o750), (7, 0, 0o4700)]
            assert os.path.samefile(child.root.locate("/again"), child.root.locate("/big"))
        assert state(base.root.folders[0]) == before
        assert base.root.attributes("/etc/conf") == (0, 0, 0o644)


def test_no_source_can_plant_content_under_the_key_of_a_layer(tmp_path, pull):
    forged = Image(layer(file("etc/conf", "planted")), diff_ids=[digest(BASE)], Env=["OTHER=1"])
    with pytest.raises(ImmureError, match="should have the digest"):
        pull(forged.write(tmp_path, "forged"))
    assert not stored()
    assert (pull(Image(BASE).write(tmp_path, "true")) / "etc/conf").read_text() == "base"


def test_a_layer_is_not_reused_over_another_base(tmp_path, pull):
    top = layer(file("etc/new"))
    assert (pull(Image(layer(symlink("etc", "away")), top).write(tmp_path, "a")) / "away/new").exists()
    assert (pull(Image(BASE, top).write(tmp_path, "b")) / "etc/new").exists()


def test_layers_that_are_already_held_count_towards_the_limits(tmp_path, pull, monkeypatch):
    pull(Image(BASE).write(tmp_path, "base"))
    monkeypatch.setattr(unpack, "MAX_BYTES", 3 << 19)
    with pytest.raises(ImmureError, match="size limit"):
        pull(Image(BASE, layer(file("more", bytes(1 << 20)))).write(tmp_path, "large"))
    assert pull(Image(BASE, layer(file("more"))).write(tmp_path, "small"))


def test_pruning_during_a_pull_spares_its_layers(tmp_path, pull):
    name = Image(BASE, layer(file("own"))).write(tmp_path)
    root = pull(name, tick=lambda: cache.prune(0, shutil.rmtree))
    assert sorted(os.listdir(root)) == ["big", "etc", "own"]


def test_a_lost_layer_is_fetched_again(tmp_path, pull):
    name = Image(BASE, layer(file("own"))).write(tmp_path)
    with opened(name) as image:
        Path(image.root.folders[1]).with_name(layers.FACTS).write_text("")
    assert (pull(name) / "etc/conf").read_text() == "base"


def test_an_image_with_no_layers_is_empty(tmp_path, pull):
    assert os.listdir(pull(Image().write(tmp_path))) == []


def random_layers(seed):
    """Layers that keep removing and replacing the same few paths."""
    choose, made = random.Random(seed), []
    for number in range(8):
        entries = [folder("t")]

        def fill(top, depth, entries=entries, number=number):
            if choose.random() < 0.2:
                entries.append(file(f"{top}/.wh..wh..opq"))
            for name in choose.sample("abcd", 3):
                kind = choose.choice(["whiteout", "file", "link", *["folder"] * 3 * (depth < 3)])
                path = f"{top}/{name}"
                if kind == "folder":
                    entries.append(folder(path))
                    fill(path, depth + 1)
                else:
                    others = {"whiteout": file(f"{top}/.wh.{name}"), "link": symlink(path, "/nowhere")}
                    entries.append(others.get(kind) or file(path, str(number)))

        fill("t", 0)
        made.append(layer(*entries))
    return made


@pytest.mark.suite("system")
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_the_kernel_and_the_reader_show_what_umoci_unpacks(tmp_path, shell, sandbox, seed):
    image = Image(*random_layers(seed), shell, compress=bytes)
    image.config["mediaType"] = "application/vnd.oci.image.config.v1+json"
    described = [each | {"mediaType": "application/vnd.oci.image.layer.v1.tar"} for each in image.layers]
    image.top = image.add({"schemaVersion": 2, "config": image.config, "layers": described}, image.top["mediaType"])
    name = image.write(tmp_path / "layout")
    (tmp_path / "layout/oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    subprocess.run([need("umoci"), "raw", "unpack", "--rootless", "--image", "layout:1", "flat"], check=True)
    expected = {path: stat.S_IFMT(status.st_mode) for path, status in attributes.walk(str(tmp_path / "flat"), "/t")}
    with opened(name) as used:
        assert {path: used.root.kind(path) for path in used.root.walk("/t") if path != "/t"} == expected
    shown = sandbox(name).run("find /t -mindepth 1 -exec stat -c '%n %f' {} +")
    assert {path: stat.S_IFMT(int(mode, 16)) for path, mode in map(str.split, shown.text.splitlines())} == expected
    assert not shown.stderr


@pytest.mark.suite("system")
def test_a_shared_file_has_one_link_so_gzip_takes_it(named, sandbox):
    for name in (named(file("a")), named(file("b"))):
        assert sandbox(name).run("stat -c %h /etc/motd").text == "1\n"


@pytest.mark.slow
@pytest.mark.suite("system")
def test_the_most_layers_can_be_mounted(tmp_path, shell, sandbox):
    name = Image(shell, *(layer(file(f"n/{number}")) for number in range(255)), compress=bytes).write(tmp_path / "many")
    assert sandbox(name).run("ls /n | wc -l").text == "255\n"
