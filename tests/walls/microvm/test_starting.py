"""How a guest is chosen, restored and confined."""

import json
import os
import signal
import socket
import time
from pathlib import Path

import pytest
from support import immure, record
from support.leaks import require_no_leak
from support.machines import EMULATED, qemus

from immure import Denied, HostUnsupported, Policy, PolicyError, Sandbox, SandboxGone, Task
from immure.images import kernel
from immure.walls.microvm import qemu, snapshots


def described(box):
    return next(entry["vm"] for entry in record(box.task.id) if "vm" in entry)


def filters(process):
    return int((process / "status").read_text().partition("Seccomp_filters:")[2].split()[0])


@pytest.fixture
def own_snapshots(give_guest):
    """For a test that damages them."""
    (folder := Path(kernel.folder(), "snapshots")).unlink()
    return folder


def test_it_has_a_kernel_of_its_own_and_the_record_says_that_it_was_emulated(sandbox):
    box = sandbox()
    release, boot = box.run("uname -r; cat /proc/sys/kernel/random/boot_id").text.split()
    assert boot != Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    vm = described(box)
    assert (vm["emulated"], vm["release"], vm["kernel"]) == (True, release, kernel.current().digest)
    assert [notice.resource for notice in box.notices if "emulated" in notice.message] == ["the micro-VM"]


def test_restored_guests_share_no_random_state_and_know_the_time(sandbox):
    script = "cat /proc/sys/kernel/random/boot_id; head -c 16 /dev/urandom | od -An -tx8; grep stack /proc/self/maps"
    first = sandbox()
    time.sleep(3)  # A clock that stood still in the snapshot would be at least this late.
    second = sandbox()
    assert described(first) == described(second)
    assert set(first.run(script).text.splitlines()).isdisjoint(second.run(script).text.splitlines())
    before = time.time()
    assert before - 2 <= float(second.run(["date", "+%s.%N"]).text) <= time.time() + 2


def test_qemu_is_confined_and_holds_nothing_of_the_task(sandbox, tmp_path, monkeypatch):
    monkeypatch.setenv("PASSED", "dummy-value")
    (tmp_path / "file").write_text("dummy")
    box = sandbox(workspace={"path": "."}, env={"pass": ["PASSED"]})
    assert box.run("cat file; echo $PASSED").text == "dummydummy-value\n"
    (process,) = (Path(f"/proc/{pid}") for pid in qemus())
    arguments = (process / "cmdline").read_text().split("\0")
    assert arguments[arguments.index("-sandbox") + 1].count("=deny") == 4
    assert "-nodefaults" in arguments and not any("net" in each for each in arguments[1:])
    assert filters(process) == filters(Path("/proc/self")) + 2  # The container's, and its own.
    assert "dummy-value" not in (process / "environ").read_text()
    assert (process / "root/guest/kernel").exists()
    assert not any((process / f"root{path}").exists() for path in (tmp_path / "file", os.environ["IMMURE_HOME"]))
    for name in ("user", "mnt", "pid", "net"):
        assert (process / "ns" / name).readlink() != Path("/proc/self/ns", name).readlink()


def test_when_qemu_dies_the_sandbox_is_gone(sandbox):
    box = sandbox()
    waiting = box.spawn(["sleep", "60"])
    os.kill(*qemus(), signal.SIGKILL)
    with pytest.raises(SandboxGone):
        waiting.wait(60)


@pytest.mark.slow
def test_a_guest_that_hangs_cannot_outlast_a_timeout(sandbox):
    box = sandbox()
    os.kill(*qemus(), signal.SIGSTOP)
    assert box.run("true", timeout=0.5).ended == "time"
    box.close()
    assert qemus() == []


@pytest.mark.slow
def test_nothing_is_left_of_a_closed_one(give_guest):
    def use():
        with Sandbox(EMULATED) as box:
            box.run("true")

    require_no_leak(use)


@pytest.mark.parametrize(("device", "reason"), [("/nonexistent", "is missing"), ("/dev/null", "did not boot")])
def test_without_kvm_it_is_an_error_unless_emulation_is_accepted(sandbox, monkeypatch, device, reason):
    monkeypatch.setattr(qemu, "KVM_DEVICE", device)
    Path(kernel.folder(), "kvm-failed").unlink()
    with pytest.raises(HostUnsupported, match=f"KVM does not work here: .*{reason}") as refusal:
        sandbox(vm={})
    assert "emulate = true" in refusal.value.fix
    assert "sandbox.failed" in [entry["operation"] for entry in record()] and qemus() == []
    assert described(sandbox())["emulated"]


def test_a_kvm_that_never_answers_is_given_up_and_not_tried_again_under_emulation(sandbox, monkeypatch):
    tried, arguments = [], qemu.arguments

    def never_starting(hardware, *, boots):
        tried.append(hardware.is_emulated)
        return arguments(hardware._replace(is_emulated=True), boots=boots) + ["-S"] * (not hardware.is_emulated)

    monkeypatch.setattr(qemu, "KVM_DEVICE", "/dev/null")
    monkeypatch.setattr(qemu, "arguments", never_starting)
    monkeypatch.setattr(snapshots, "KVM_TIMEOUT", 0.5)
    with pytest.raises(HostUnsupported, match="gave no sign"):
        sandbox(vm={})
    assert False in tried
    tried.clear()
    sandbox()
    assert False not in tried


def test_without_a_guest_the_error_says_how_to_make_one():
    done = immure("run", "--isolation", "microvm", "--", "touch", "started")
    assert done.returncode == 125 and not Path("started").exists()
    assert "immure image guest" in done.stderr or "qemu-system-x86" in done.stderr


def test_a_qemu_that_a_workload_could_have_planted_is_not_used(give_guest, tmp_path, monkeypatch):
    real = qemu.program()
    (planted := tmp_path / "qemu-system-x86_64").write_text("#!/bin/sh\n")
    planted.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:.")
    assert qemu.program() == real


@pytest.mark.slow
def test_a_damaged_snapshot_is_an_error_once_and_is_then_made_anew(sandbox, own_snapshots):
    sandbox()
    (saved,) = own_snapshots.iterdir()
    os.truncate(saved, saved.stat().st_size // 2)
    with pytest.raises(HostUnsupported, match="cannot restore the guest"):
        sandbox()
    (own_snapshots / "left.new").touch()
    assert sandbox().run("echo works").text == "works\n"
    assert list(own_snapshots.iterdir()) == [saved]


def test_doctor_says_whether_kvm_works(give_guest, monkeypatch):
    from immure.cli import probes

    monkeypatch.setattr(qemu, "KVM_DEVICE", "/dev/null")
    (check,) = probes._micro_vm()
    assert (check.status, "KVM does not work" in check.detail) == ("weaker", True)


def test_what_a_guest_cannot_have_is_refused(sandbox, tmp_path):
    with pytest.raises(PolicyError, match="preload"):
        sandbox(python={"preload": ["json"]})
    with socket.socket(socket.AF_UNIX) as listener, pytest.raises(PolicyError, match="is a socket of the host's"):
        listener.bind(str(tmp_path / "s"))
        sandbox(files={"write": [str(tmp_path / "s")]})


def test_a_child_keeps_the_wall_and_cannot_turn_on_emulation():
    with Task({"isolation": "microvm"}) as strict, Task(EMULATED) as lenient:
        assert strict.delegate({}).policy.isolation == strict.delegate().policy.isolation == "microvm"
        assert lenient.delegate({}).policy.vm.emulate
        assert not lenient.delegate({"vm": {"emulate": False}}).policy.vm.emulate
        for weaker, key in (({"vm": {"emulate": True}}, "vm.emulate"), ({"isolation": "container"}, "isolation")):
            with pytest.raises(PolicyError, match=key):
                strict.delegate(weaker)


def test_radius_tells_of_emulation(tmp_path):
    (tmp_path / "old.toml").write_text('isolation = "microvm"\n')
    (tmp_path / "new.toml").write_text('isolation = "microvm"\n[vm]\nemulate = true\n')
    assert Policy.from_dict(Policy.load("new.toml").to_dict()).vm.emulate
    assert json.loads(immure("radius", "-p", "new.toml", "--json").stdout)["may_be_emulated"]
    assert "may now be emulated" in immure("radius", "-p", "new.toml", "--against", "old.toml").stdout
    assert "emulated" not in immure("radius", "-p", "old.toml", "--against", "new.toml").stdout


@pytest.mark.slow
def test_a_time_limit_that_passes_during_the_start_is_named_and_spoils_no_snapshot(sandbox, own_snapshots):
    for limit in ("1s", "0.3s"):  # Within the boot, and then within the restore.
        with pytest.raises((Denied, SandboxGone), match="time"):
            sandbox(limits={"time": limit}).run("true")
    assert len(list(own_snapshots.iterdir())) == 1
