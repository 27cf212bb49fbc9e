"""A grant of `/`. It is given in a root that the test makes, so that nothing of this machine's is searched or shown."""

import os

import pytest
from support.roots import Root

pytestmark = pytest.mark.suite("system")


@pytest.fixture
def root(tmp_path):
    root = Root(tmp_path / "root", "/opt/")
    for name in ("bin", "lib", "lib64"):
        if os.path.isdir(f"/usr/{name}"):
            root.bind(f"/usr/{name}", f"/usr/{name}")
            root.link(name, f"usr/{name}")
    root.variables["PATH"] = "/usr/bin"
    root.write("/etc/hosts", "127.0.0.1 outside\n")
    root.write("/var/lib/note", "shown\n")
    return root


def test_reading_the_root_shows_the_host_but_keeps_the_sandboxs_own_parts(root):
    assert root.immure("run", "--", "cat", "/var/lib/note").returncode == 1
    script = "cat /var/lib/note; test ! -w /var/lib; touch new /tmp/new; git config user.name; cat /etc/hosts"
    done = root.immure("run", "--read", "/", "--", "sh", "-ec", script)
    assert (done.returncode, done.stdout.splitlines()[:2]) == (0, ["shown", "Me"]), done.stderr
    assert "127.0.1.1 immure" in done.stdout
    assert (root.at("/home/me/project/new").exists(), root.at("/tmp/new").exists()) == (True, False)


def test_the_root_is_the_current_folder_only_when_it_is_granted(root):
    run = ("/bin/env", "--chdir=/", root.python, "-m", "immure", "run")
    refused, granted = root.run(*run, "--", "pwd"), root.run(*run, "--read", "/", "--", "pwd")
    assert (refused.returncode, "--workspace empty" in refused.stderr) == (125, True)
    assert (granted.returncode, granted.stdout) == (0, "/\n"), granted.stderr
