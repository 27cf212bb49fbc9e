"""The launcher's root-owned copy, beneath a temporary prefix. `make test-apparmor` tries it under AppArmor itself."""

import os
import shutil
import stat
import struct
import subprocess
from pathlib import Path

import pytest
from support import need
from support.processes import finish
from support.this_host import need_namespaces

from immure import Sandbox
from immure.inside.core import wire
from immure.walls import apparmor, diagnosis, launcher

USER = os.geteuid()
UBUNTU = {"/proc/sys/kernel/apparmor_restrict_unprivileged_userns": "1"}


@pytest.fixture
def prefix(tmp_path, monkeypatch):
    """A root folder whose `apparmor_parser` only notes what it is given."""
    if finish(need("python3"), "-c", "import tomllib").returncode:
        pytest.skip("needs the system's Python to be 3.11 or later")
    (parser := tmp_path / "usr/sbin/apparmor_parser").parent.mkdir(parents=True)
    (tmp_path / "usr").chmod(0o755)
    parser.write_text(f'#!/bin/sh\n{{ echo "$1"; cat; }} >>{tmp_path}/parsed\n')
    parser.chmod(0o755)
    monkeypatch.setattr(apparmor, "PREFIX", str(tmp_path))
    return tmp_path


def as_root(action):
    return finish(*apparmor.root_command(action), umask=0)


def test_the_profile_is_for_a_copy_that_only_its_user_can_run_and_only_root_can_change(prefix):
    assert apparmor.find_launcher() is None
    assert as_root("install").returncode == 0
    profile, folder = Path(apparmor.profile_path(USER)).read_text(), Path(apparmor.folder(USER))
    assert f" {folder}/*/launcher " in profile and "python" not in profile
    assert (prefix / "parsed").read_text() == f"--replace\n{profile}"
    assert [str(each) for each in folder.glob("*/launcher")] == [apparmor.find_launcher()]
    assert not any(each.stat().st_mode & 0o022 for each in folder.rglob("*"))
    entries = list(struct.iter_unpack("<HHI", os.getxattr(folder, "system.posix_acl_access")[4:]))
    assert stat.S_IMODE(folder.stat().st_mode) == 0o750
    assert (0x02, 5, USER) in entries and (0x04, 0, 0xFFFFFFFF) in entries

    assert as_root("remove").returncode == 0
    assert (prefix / "parsed").read_text().endswith(f"--remove\n{profile}")
    assert not folder.parent.exists() and not os.path.exists(apparmor.profile_path(USER))


def test_the_copy_runs_both_programs_until_immure_changes(prefix, project, monkeypatch):
    need_namespaces()  # No profile is really loaded for this copy.
    assert as_root("install").returncode == 0
    monkeypatch.setattr(launcher, "_current", None)
    try:
        with Sandbox({"workspace": {}}) as box:
            assert box.run("echo made > file").exit_code == 0
        assert apparmor.find_launcher() in Path(f"/proc/{launcher.current().pid}/cmdline").read_text()
    finally:
        launcher.current().stop()
    assert (project / "file").read_text() == "made\n"

    ours, theirs = wire.pair()
    with ours, theirs, subprocess.Popen(launcher.command_for("", "subordinate-ids")[0], stdin=theirs.fileno()):
        theirs.close()
        with ours:
            assert wire.read_trusted(ours)[0] == {"value": None}

    upgraded = shutil.copytree(apparmor._PACKAGE, prefix / "upgraded", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(apparmor, "_PACKAGE", str(upgraded))
    assert apparmor.find_launcher()
    with open(upgraded / "inside/core/init.py", "a") as file:
        file.write("# A later version.\n")
    assert apparmor.find_launcher() is None
    assert "immure has changed" in diagnosis.explain("network", 1, "refused", UBUNTU.get).message


@pytest.mark.parametrize("fault", ["others than root can change it", "apparmor_parser --replace failed"])
def test_nothing_is_installed_if_it_would_be_unsafe_or_the_profile_does_not_load(prefix, fault):
    if "others" in fault:
        (prefix / "usr").chmod(0o775)
    else:
        (prefix / "usr/sbin/apparmor_parser").write_text("#!/bin/sh\nexit 1\n")
    done = as_root("install")
    assert done.returncode == 1 and fault in done.stderr
    assert not apparmor.is_installed() and not os.path.exists(apparmor.profile_path(USER))


def test_root_copies_nothing_that_appeared_after_the_command_was_shown(prefix, monkeypatch):
    package = shutil.copytree(apparmor._PACKAGE, prefix / "package", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(apparmor, "__file__", str(package / "walls/apparmor.py"))
    shown = apparmor.root_command("install")
    (prefix / "private").write_text("dummy")
    (link := package / "inside/private.py").symlink_to(prefix / "private")
    assert "have changed" in finish(*shown).stderr
    assert not apparmor.is_installed() and not (prefix / "parsed").exists()
    link.unlink()
    assert finish(*shown).returncode == 0
