"""A real sshd, ssh-agent and gpg-agent of a test's own, with dummy keys."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

from support import eventually, git, need
from support.servers import Tcp


def run(*command, **options):
    return subprocess.run([*map(str, command)], check=True, capture_output=True, text=True, **options).stdout


def new_key(path, passphrase=""):
    """Make an SSH key, and return its public part."""
    run(need("ssh-keygen"), "-q", "-t", "ed25519", "-N", passphrase, "-C", "dummy", "-f", path)
    return Path(f"{path}.pub").read_text().strip()


@contextlib.contextmanager
def ssh_agent(monkeypatch, *keys):
    """Run an agent as the caller's, and move the private keys into it."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # A socket's path must be short.
        path = f"{folder}/agent"
        with subprocess.Popen([need("ssh-agent"), "-D", "-a", path], stdout=subprocess.DEVNULL) as agent:
            try:
                monkeypatch.setenv("SSH_AUTH_SOCK", path)
                eventually(lambda: subprocess.run([need("ssh-add"), "-l"], capture_output=True).returncode != 2)
                for key in keys:
                    run(need("ssh-add"), key)
                    os.remove(key)
                yield agent
            finally:
                agent.kill()


@contextlib.contextmanager
def gpg_key(monkeypatch, passphrase=""):
    """Make an OpenPGP key for the test's user, in a keyring whose agent has no passphrase. Gives its fingerprint."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("GNUPGHOME", folder)
        Path(folder, "gpg-agent.conf").write_text("s2k-count 65536\ndisable-scdaemon\n")
        try:
            secret = ("--batch", "--pinentry-mode=loopback", "--passphrase", passphrase)
            run(need("gpg"), *secret, "--quick-generate-key", "Test User <user@example.com>", "ed25519", "sign")
            if passphrase:
                run(need("gpgconf"), "--reload", "gpg-agent")
            yield run("gpg", "--with-colons", "--list-keys").split("fpr:")[1].strip(":").partition(":")[0]
        finally:
            run(need("gpgconf"), "--kill", "gpg-agent")


class GitServer(Tcp):
    """An sshd on loopback that accepts one key. Its repositories are in `folder`."""

    def __init__(self, folder, public_key):
        self.folder = folder
        folder.mkdir()
        self.host_key = new_key(folder / "host")
        (folder / "authorized").write_text(public_key)
        (folder / "commands").touch()
        # As an account of its own, sshd needs no privilege and reads no real HOME.
        (folder / "passwd").write_text(f"git:*NP*:1000:1000::{folder}:/bin/sh\n")
        logged = 'echo "$SSH_ORIGINAL_COMMAND${SSH_AUTH_SOCK:+ with an agent}" >>commands; eval "$SSH_ORIGINAL_COMMAND"'
        options = {
            "AuthorizedKeysFile": folder / "authorized",
            "StrictModes": "no",
            "PermitUserRC": "no",
            "AcceptEnv": "GIT_PROTOCOL",
            "KexAlgorithms": "curve25519-sha256",
            "ForceCommand": logged,
        }
        sshd = [need("sshd"), "-i", "-E", folder / "log", "-f", "/dev/null", "-h", folder / "host"]
        sshd += [f"-o{name}={value}" for name, value in options.items()]
        account = f'mount --bind {folder}/passwd /etc/passwd && exec unshare --map-user=1000 --map-group=1000 "$@"'
        command = [need("unshare"), "--map-root-user", "--mount", "sh", "-c", account, "sh", *sshd]
        super().__init__(lambda line: subprocess.run(command, stdin=line, stdout=line, timeout=200))

    def repository(self, name, copy_of):
        git(self.folder, "clone", "-q", "--bare", copy_of, name)
        return self.folder / name

    @property
    def commands(self):
        return (self.folder / "commands").read_text().splitlines()
