"""The micro-VM wall under KVM, in a guest whose processor is emulated. `make test-guest-kvm` runs these."""

import os
from pathlib import Path

import pytest
from support import machines

from immure import Sandbox
from immure.images import kernel
from immure.walls.microvm import snapshots


@pytest.fixture(autouse=True)
def _kvm(give_guest, monkeypatch):
    """The KVM is real, but hundreds of times slower than on hardware."""
    monkeypatch.setattr(snapshots, "KVM_TIMEOUT", 900)
    monkeypatch.setattr(snapshots, "TIMEOUT", 900)


def test_a_guest_boots_is_restored_and_works_on_the_project(project, tmp_path):
    (secret := tmp_path / "secret").write_text("dummy")
    policy = {"isolation": "microvm", "workspace": {}, "limits": {"memory": "256M", "cpus": 1}}
    for word in ("booted", "restored"):
        with Sandbox(policy) as box:
            arguments = Path(f"/proc/{machines.qemus()[-1]}/cmdline").read_text().split("\0")
            assert arguments[arguments.index("-accel") + 1] == "kvm"
            assert not any("emulated" in notice.message for notice in box.notices)
            assert box.run(f"cat README && echo {word} >made").text == "hello\n"
            assert box.run(["cat", str(secret)]).exit_code == 1
        assert (project / "made").read_text() == f"{word}\n"
    assert len([name for name in os.listdir(f"{kernel.folder()}/snapshots") if "." not in name]) == 1
