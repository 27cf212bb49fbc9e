"""What a sandbox keeps of its built template and of its installed packages, once it has been on disk."""

import base64
import json
import os
from pathlib import Path

import pytest
from support import SYSTEM_PATH, eventually, immure
from support.attesting import Swtpm
from support.images import Image, busybox
from support.indexes import Index
from support.registry import Registry
from support.serving import Box, toml

pytestmark = pytest.mark.slow

AS_ROOT = {"authorization": "Basic " + base64.b64encode(b"root:").decode()}


@pytest.fixture
def mirror():
    with Registry(Image(busybox(), Env=["PATH=/bin"])) as running:
        yield running


def build(server, name, command):
    made = server.api("POST", "/v3/templates", {"name": name, "memoryMB": 256}).json
    path = f"/templates/{made['templateID']}/builds/{made['buildID']}"
    steps = [{"type": "RUN", "args": [command, "root"]}]
    assert server.api("POST", f"/v2{path}", {"fromImage": "team/app:1", "steps": steps}).status == 202
    eventually(lambda: server.api("GET", f"{path}/status").json["status"] not in ("waiting", "building"), 60)
    assert (ended := server.api("GET", f"{path}/status").json)["status"] == "ready", ended


def test_owners_and_the_image_outlast_the_templates_deletion_and_pruning(serve, mirror):
    first = serve(IMMURE_REGISTRY_MIRROR=mirror.host)
    build(first, "made", "echo built > /built")
    box = first.create(templateID="made")
    box.run("echo mine > ~/mine")
    box.run("for f in /theirs /dev/shm/theirs; do echo x > $f; chmod 600 $f; done; chown 7:8 /theirs", **AS_ROOT)
    deep = "cd /dev/shm; for n in $(seq 210); do mkdir d; cd d; done"
    assert box.run(deep, **AS_ROOT).exit_code == 0
    listing = "cat /built; stat -c '%n %u %g %a' /theirs /dev/shm/theirs /home/user/mine"
    before = box.run(listing).output
    assert (before.count("\n"), first.api("DELETE", "/templates/made").status) == (4, 204)
    assert ("odd files" in first.stop(), first.process.returncode) == (True, 0)
    assert immure("image", "prune").returncode == 0
    assert immure("prune", "--older-than", "0").returncode == 0
    assert Box(serve(), box.described).run(listing).output == before


def test_a_woken_sandbox_attests_the_policy_that_it_began_with(serve, mirror, tmp_path):
    with Swtpm() as chip:
        ceiling = toml(tmp_path, "ceiling", more="[attestation]\nallow_emulator = true")
        server = serve("-p", ceiling, IMMURE_REGISTRY_MIRROR=mirror.host, TPM2TOOLS_TCTI=chip.address)
        build(server, "made", "true")
        plain, box = server.create(), server.create(templateID="made", memoryMB=128)
        assert server.api("POST", f"/sandboxes/{box.id}/pause", {"memory": False}).status == 204
        assert server.api("POST", f"/sandboxes/{box.id}/connect", {}).status == 201
        woken = max(os.listdir(Path(os.environ["IMMURE_HOME"], "tasks")))
        claims = [
            next(line for line in server.record(task) if "evidence" in line)["evidence"]["claims"]
            for task in (plain.id, box.id, woken)
        ]
    base, first, later = (json.loads(each)["policy"] for each in claims)
    assert base != first == later


def test_a_package_that_pip_installed_outlasts_a_restart(serve, tmp_path):
    with Index() as index:
        index.add_wheel(index)
        ceiling = toml(tmp_path, "ceiling", {"host": "localhost", "ports": [index.port], "private_addresses": True})
        first = serve("-p", ceiling, PATH=SYSTEM_PATH)
        box = first.create()
        said = box.ask("POST", "/execute", {"code": f"%pip install --index-url {index.base}/simple greeting"}).body
        assert b"Successfully installed" in said
    first.stop()
    box = Box(serve("-p", ceiling, PATH=SYSTEM_PATH), box.described)
    assert b"hello" in box.ask("POST", "/execute", {"code": "import greeting"}).body
