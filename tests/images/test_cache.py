"""The shared cache, and `immure image`."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import IMMURE, immure
from support.images import Image, file, layer

from immure import SandboxGone, Task
from immure.images import cache


def listed():
    return [json.loads(line) for line in immure("image", "list", "--json").stdout.splitlines()]


def test_concurrent_pulls_unpack_once(tmp_path):
    image = Image(layer(*(file(f"files/{number}", "x") for number in range(3000))))
    command = [*IMMURE, "image", "pull", image.write(tmp_path / "layout")]
    pulls = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for _ in range(4)]
    said = [each.communicate(timeout=120) for each in pulls]
    assert [out for out, _ in said] == [f"{image.digest}\n"] * 4
    assert sum("layer 1 of 1" in errors for _, errors in said) == 1
    assert [each["names"] for each in listed()] == [{command[-1]: image.digest}]


def test_pruning_to_a_size_takes_the_longest_unused(tmp_path, pull):
    names = [Image(layer(file(tag, tag * (1 << 20)))).write(tmp_path, tag) for tag in "abc"]
    for name in (*names, names[0]):
        pull(name)
    assert immure("image", "prune", "--size", "2.5M").returncode == 0
    assert [name for each in listed() for name in each["names"]] == [names[2], names[0]]
    assert names[0] in immure("image", "list").stdout


def test_an_image_is_not_pruned_from_under_its_task(named):
    with Task({"image": named()}) as task:
        with task.sandbox() as box:
            assert "it is in use" in immure("image", "prune").stderr
            assert box.run("cat /etc/motd").text == "from the image\n"
        assert [kept_for for *_, kept_for in cache.prune(0, shutil.rmtree)] == ["it is in use"]
    assert "removed" in immure("image", "prune").stderr
    assert not listed()


@pytest.mark.parametrize("step", ["layers.keep", "cache.add", "cache.save_name"])
def test_what_a_killed_pull_left_is_never_used_and_is_pruned(tmp_path, pull, step):
    name = Image(layer(file("whole"))).write(tmp_path)
    program = (
        "import os, sys; from immure.images import cache, layers, pull\n"
        f"{step} = lambda *_, **__: os.kill(os.getpid(), 9)\n"
        "pull.use(pull.ImageName(sys.argv[1])).__enter__()"
    )
    assert subprocess.run([sys.executable, "-c", program, name]).returncode == -signal.SIGKILL
    stored = Path(os.environ["IMMURE_HOME"], "images/v2/layers")
    assert os.listdir(stored)
    assert os.listdir(pull(name)) == ["whole"]
    cache.sweep(shutil.rmtree)
    assert list(stored.iterdir()) == [pull(name).parent]


def test_a_pull_that_is_called_off_leaves_nothing(tmp_path, pull):
    def tick():
        raise SandboxGone("stopped")

    name = Image(layer(file("whole"))).write(tmp_path)
    with pytest.raises(SandboxGone):
        pull(name, tick=tick)
    assert not list(Path(os.environ["IMMURE_HOME"]).glob("images/v2/[il]*/*"))
    assert pull(name)


def test_a_failed_pull_says_why_and_runs_nothing(tmp_path):
    pulled, ran = immure("image", "pull", "./absent"), immure("run", "--image", "./absent", "--", "echo", "ran")
    assert (pulled.returncode, ran.returncode, ran.stdout) == (1, 125, "")
    assert "cannot use the image" in pulled.stderr and "cannot use the image" in ran.stderr


def test_nothing_is_imported_or_stored_without_an_image(named):
    program = (
        "import json, sys, immure\n"
        "with immure.Sandbox(json.loads(sys.argv[1])) as box: box.run('true')\n"
        "print('immure.images' in sys.modules)"
    )
    for policy in ({}, {"image": named()}):
        said = subprocess.run([sys.executable, "-c", program, json.dumps(policy)], capture_output=True, text=True)
        assert said.stdout == f"{bool(policy)}\n"
        assert Path(os.environ["IMMURE_HOME"], "images").exists() == bool(policy)
