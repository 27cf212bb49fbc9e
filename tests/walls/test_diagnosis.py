import errno
import sys

import pytest

from immure import HostUnsupported
from immure.walls import diagnosis

APPARMOR = {"/proc/sys/kernel/apparmor_restrict_unprivileged_userns": "1"}


@pytest.mark.parametrize(
    ("host", "code", "cause", "fix"),
    [
        (APPARMOR, errno.EPERM, "AppArmor", "immure doctor --fix`, which gives a profile"),
        ({"/proc/self/status": "Seccomp:\t2"}, errno.EPERM, "Docker", "--security-opt seccomp="),
        ({"/proc/sys/kernel/osrelease": "4.4.0-19041-Microsoft"}, errno.EINVAL, "WSL1", "wsl --set-version"),
        ({"/proc/sys/user/max_user_namespaces": "0"}, errno.ENOSPC, "switched off", "max_user_namespaces=16384"),
        ({"/proc/sys/kernel/unprivileged_userns_clone": "0"}, errno.EPERM, "root alone", "userns_clone=1"),
        (APPARMOR, errno.ENOSPC, "used up", "close other sandboxes"),
        (APPARMOR, errno.EAGAIN, "out of processes", "ulimit -u"),
        ({"/proc/sys/kernel/osrelease": "6.6.36-microsoft-standard-WSL2"}, errno.EPERM, "chroot", "CONFIG_USER_NS"),
    ],
)
def test_each_way_of_blocking_user_namespaces_has_its_own_fix(host, code, cause, fix):
    error = diagnosis.explain("namespaces", code, "clone: refused", host.get)
    assert error.message.startswith("cannot apply the namespaces layer: clone: refused; ")
    assert cause in error.message and fix in error.fix


@pytest.mark.parametrize(
    "marker",
    [{"/.dockerenv": ""}, {"/run/.containerenv": ""}, {"/proc/self/attr/current": "docker-default (enforce)"}],
)
@pytest.mark.parametrize(
    ("layer", "code", "detail"),
    [("namespaces", errno.EPERM, "clone: refused"), ("mounts", errno.EACCES, "mount: refused")],
)
def test_a_container_is_told_its_own_options_and_not_the_hosts_setting(marker, layer, code, detail):
    fix = diagnosis.explain(layer, code, detail, (APPARMOR | marker).get).fix
    assert all(f"--security-opt {option}=" in fix for option in ("seccomp", "apparmor", "systempaths"))
    assert "sysctl" not in fix and diagnosis.APPARMOR_FIX not in fix
    assert diagnosis.APPARMOR_FIX in diagnosis.explain(layer, code, detail, APPARMOR.get).fix


def test_under_a_filter_on_ubuntu_the_step_that_failed_tells_which_is_the_cause():
    host = APPARMOR | {"/proc/self/status": "Seccomp:\t2"}
    assert "seccomp filter" in diagnosis.explain("namespaces", errno.EPERM, "clone: refused", host.get).message
    assert "AppArmor keeps" in diagnosis.explain("network", errno.EPERM, "refused", host.get).message


@pytest.mark.parametrize("layer", ["network", "mounts"])
def test_apparmor_is_blamed_when_it_gives_a_namespace_with_no_capabilities(layer):
    assert "AppArmor" in diagnosis.explain(layer, errno.EPERM, "refused", APPARMOR.get).message
    assert "AppArmor" not in diagnosis.explain(layer, errno.EPERM, "refused", {}.get).message


def test_apparmor_is_not_blamed_for_one_unreadable_path():
    assert "AppArmor" not in diagnosis.explain("mounts", errno.EACCES, "/data: refused", APPARMOR.get).message


def test_a_masked_proc_names_the_container_option():
    assert "systempaths=unconfined" in diagnosis.explain("mounts", errno.EPERM, "/proc: mount: refused", {}.get).fix


def test_another_system_is_told_how_to_get_linux(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(HostUnsupported, match=r"(?s)darwin.*virtual machine"):
        patch.setattr(sys, "platform", "darwin")
        diagnosis.require_linux()
