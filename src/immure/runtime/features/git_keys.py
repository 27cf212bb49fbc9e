"""Point a sandbox's git at stand-ins for ssh, ssh-keygen and gpg, and serve their calls with the caller's keys."""

import os
import re
import socket
import threading
from collections.abc import Iterator

import msgspec

from immure import guest
from immure.errors import Denied, PolicyError
from immure.guest import git_client
from immure.network.decisions import NetworkGate
from immure.network.git import signing, signing_key
from immure.network.git.client import Client, SignCall, SshCall
from immure.network.git.host import Host
from immure.network.git.ssh_command import SshCommand
from immure.network.git.ssh_sessions import SshSessions
from immure.network.task_network import SandboxNetwork
from immure.network.transport.connections import Connection
from immure.policy.sections.ssh import destination_of
from immure.runtime.sandbox import SandboxRuntime
from immure.walls.base import SandboxSpec
from immure.walls.rootfs.view import OWN_FOLDER
from immure.workspace.git import config as gitconfig
from immure.workspace.git.config import Setting
from immure.workspace.git.identity import SIGNING_SWITCHES
from immure.workspace.grants.layout import Layout

#: The most programs that run on the host at once for one sandbox. Further calls wait. git-lfs needs nine together.
MAX_AT_ONCE = 32

_FOLDER = f"{OWN_FOLDER}/git"
_STAND_IN = """#!/bin/sh
for python in /usr/bin/python3 python3; do
    command -v $python >/dev/null && exec $python -IS "${0%/*}/client.py" "${0##*/}" "$@"
done
echo "immure: git's use of your keys (--ssh, --sign) needs python3 in the sandbox" >&2
exit 255
"""
_SIGNERS = {
    "gpg.program": "gpg",
    "gpg.openpgp.program": "gpg",
    "gpg.x509.program": "gpg",
    "gpg.ssh.program": "ssh-keygen",
}


class GitKeys:
    """A part of a sandbox's `Network`, whose gate decides the calls and whose connections carry them."""

    def __init__(self, sandbox: SandboxRuntime, layout: Layout, network: SandboxNetwork) -> None:
        policy = sandbox.policy
        if sandbox.task.tenant:
            raise PolicyError("`ssh` and `sign` use this account's own keys, which a server lends to no client")
        self._sandbox, self._layout, self._network = sandbox, layout, network
        self._host = host = Host(layout)
        self._sessions = (
            SshSessions(network.gate, host, SshCommand(host)) if policy.ssh and network.has_way_out else None
        )
        self._key = signing_key.find(host) if policy.sign else None
        self._slots = threading.Semaphore(MAX_AT_ONCE)

    def contribute(self, spec: SandboxSpec, *, must_sign: bool) -> SandboxSpec:
        """Add the stand-ins, and git's settings for them. `must_sign` says that the user's settings require signing."""
        with open(os.path.join(os.path.dirname(guest.__file__), "git_client.py")) as file:
            files = {"client.py": file.read(), **dict.fromkeys(("ssh", "ssh-keygen", "gpg"), _STAND_IN)}
        settings, variables = [], {}
        if self._sessions:
            # The variable outranks a repository's own command, and the setting outlasts a cleared environment.
            variables["GIT_SSH_COMMAND"] = f"{_FOLDER}/ssh"
            settings += [_setting("core.sshcommand", f"{_FOLDER}/ssh"), *self._rewrites_to_ssh()]
        if self._key:
            settings += self._for_key(self._key, files)
        if self._key or must_sign:
            # The process wall corrects the paths in any file whose name ends like this.
            files["signing.gitconfig"] = gitconfig.render(self._requirement())
            settings += [Setting("includeif", each, "path", f"{_FOLDER}/signing.gitconfig") for each in self._scope()]
            variables |= self._overrides(spec)
        placed = {f"{_FOLDER}/{name}": text for name, text in files.items()}
        placed[spec.git_config] = spec.access.files[spec.git_config] + gitconfig.render(settings)
        network = msgspec.structs.replace(spec.network, variables=spec.network.variables | variables)
        return spec.with_files(placed).replace(network=network)

    def _rewrites_to_ssh(self) -> Iterator[Setting]:
        """Yield the user's rewrites from HTTPS to a granted host's SSH, which are otherwise left out."""
        granted = {grant.name for grant in self._sandbox.policy.ssh}
        for setting, _ in self._host.own if self._sandbox.policy.files.settings else ():
            to = destination_of(setting.name or "") if setting.section == "url" else None
            if to and to[0] in granted and re.fullmatch(r"https?://[^@]*", setting.value):
                yield setting

    def _for_key(self, key: signing_key.SigningKey, files: dict[str, str]) -> Iterator[Setting]:
        """Yield the settings with which git signs and verifies, and add the public files that they name."""
        yield from _stand_ins()
        yield _setting("gpg.format", key.format)
        if not self._sandbox.policy.files.settings:
            yield from (_setting("user.name", key.name), _setting("user.email", key.email or min(key.emails)))
        if not isinstance(key, signing_key.SshKey):
            files[git_client.PUBLIC_KEY] = key.public
            return
        yield _setting("user.signingkey", f"key::{key.public}")
        for name, text in {"allowedsignersfile": key.allowed_signers, "revocationfile": key.revoked}.items():
            if text:
                files[name] = text
                yield _setting(f"gpg.ssh.{name}", f"{_FOLDER}/{name}")

    def _requirement(self) -> Iterator[Setting]:
        """Yield the settings that make git ask for signatures. Without a key, each is refused by name."""
        yield from (setting for setting, _ in self._host.own if setting.dotted in SIGNING_SWITCHES)
        if self._key:
            yield from (_setting("commit.gpgsign", "true"), _setting("tag.forcesignannotated", "true"))
            return
        yield from _stand_ins()
        if gitconfig.last((setting for setting, _ in (*self._host.own, *self._host.local)), "gpg.format") == "ssh":
            yield from (_setting("gpg.format", "ssh"), _setting("user.signingkey", "outside"))

    def _scope(self) -> Iterator[str]:
        """Yield conditions for the repositories whose commits can leave the sandbox. A test's scratch one is not."""
        access = self._layout.access
        for folder in filter(access.writes, access.grants):
            pattern = re.sub(r"([*?[\\])", r"\\\1", folder).replace("\n", "?")
            yield from (f"gitdir:{pattern}", f"gitdir:{pattern.rstrip('/')}/")
        if not access.workspace:
            yield f"gitdir:**/{os.path.basename(access.folder)}/"
        # With this kind of condition, git refuses a remote that is defined in a conditionally included file.
        if not any(setting.key == "url" and len(origin) > 1 for setting, origin in self._host.local):
            yield from ("hasconfig:remote.*.url:*:*", "hasconfig:remote.*.url:*:*/**")

    def _overrides(self, spec: SandboxSpec) -> dict[str, str]:
        """Return variables that outrank the repository's settings, if those name a signing program of the host's."""
        is_named = any(setting.dotted in _SIGNERS for setting, _ in self._host.local)
        if not is_named or "GIT_CONFIG_COUNT" in (*spec.policy.env.set, *spec.policy.env.passed):
            return {}
        variables = {"GIT_CONFIG_COUNT": str(len(_SIGNERS))}
        for number, setting in enumerate(_stand_ins()):
            variables |= {f"GIT_CONFIG_KEY_{number}": setting.dotted, f"GIT_CONFIG_VALUE_{number}": setting.value}
        return variables

    def attach(self) -> None:
        self._network.serve(self._sandbox.init.lend_listener(git_client.ADDRESS), self._serve)

    def _serve(self, connection: Connection, sock: socket.socket) -> None:
        client, gate = Client(connection, sock), self._network.gate
        try:
            call = _read_call(client, gate)
            with self._slots:
                if client.is_gone():
                    return
                if not isinstance(call, SshCall):
                    signing.serve(gate, self._key, client, call)
                elif self._sessions:
                    self._sessions.serve(client, call)
                else:
                    client.send(git_client.DIRECT)
        except Denied as denied:
            client.refuse(denied)


def _read_call(client: Client, gate: NetworkGate) -> SshCall | SignCall:
    try:
        return client.read_call()
    except ValueError as error:
        raise gate.refusal("ssh.fetch", "a call for your keys", "ssh.malformed", str(error)) from None


def _stand_ins() -> list[Setting]:
    return [_setting(dotted, f"{_FOLDER}/{program}") for dotted, program in _SIGNERS.items()]


def _setting(dotted: str, value: str) -> Setting:
    section, *name, key = dotted.split(".")
    return Setting(section, name[0] if name else None, key, value)
