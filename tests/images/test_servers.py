"""Debian's own sudo, sshd and ping work in an image, for a user who is not root."""

import os
import subprocess
from pathlib import Path

import pytest
from support import images, need

from immure import Sandbox

pytestmark = pytest.mark.slow

PACKAGES = "sudo,openssh-server,iputils-ping,procps,python3-minimal"
SET_UP = "useradd -m allowed && useradd -m other && echo 'allowed ALL=(ALL) NOPASSWD:ALL' > /etc/sudoers.d/allowed"
ON_PORT_53 = """python3 -c '
import socket
datagrams = socket.socket(type=socket.SOCK_DGRAM)
datagrams.bind(("", 53))
stream = socket.create_server(("", 53))
print(socket.gethostbyname("site.test"))'"""


@pytest.fixture(scope="module")
def debian(tmp_path_factory):
    if os.geteuid():
        pytest.skip("needs root, for mmdebstrap")
    sources = [path for path in Path("/etc/apt").rglob("*") if path.suffix in (".list", ".sources")]
    command = [need("unshare"), "--mount", need("mmdebstrap"), "--variant=apt", f"--include={PACKAGES}", "", "-"]
    files = subprocess.run([*command, *sources], stdout=subprocess.PIPE, check=True, timeout=1200).stdout
    return images.Image(files, compress=bytes).write(tmp_path_factory.mktemp("debian"))


def said(box, script, user):
    result = box.run(script, user=user, timeout=60)
    assert result.exit_code == 0, result
    return result.text.split()


def test_sudo_sshd_ping_and_port_53(debian):
    with Sandbox({"image": debian, "network": [{"host": "site.test", "address": "127.0.0.1"}]}) as box:
        said(box, SET_UP, "root")
        assert said(box, "sudo id -un; sudo -u other id -un", "allowed") == ["root", "other"]
        assert b"password is required" in box.run("sudo -n true", user="other").stderr

        assert box.run("sudo -b sleep 1000; sudo sleep 1000", user="allowed", timeout=2).ended == "time"
        assert box.run("pgrep -x sleep").exit_code == 1

        keys = "ssh-keygen -q -N '' -t ed25519 -f ~/.ssh/id_ed25519 && cp ~/.ssh/id_ed25519.pub ~/.ssh/authorized_keys"
        said(box, f"{keys} && sudo mkdir -p /run/sshd && sudo /usr/sbin/sshd", "allowed")
        login = "ssh -tt -o StrictHostKeyChecking=no -o ConnectionAttempts=30 localhost 'id -un; sudo id -un'"
        assert said(box, login, "allowed") == ["allowed", "root"]

        said(box, "ping -c 1 127.0.0.1", "other")
        assert said(box, ON_PORT_53, "other")[0].startswith("198.18.")
