"""Build the command line of the caller's own ssh, with their configuration and with options that it cannot change."""

import contextlib
import getopt
import glob
import os
import pwd
import re
import shlex
import tempfile
from collections.abc import Iterator

from immure import paths, state
from immure.errors import PolicyError
from immure.network.git.host import Host
from immure.walls.rootfs import private_files

#: Each option, and the reason for it. They go into a file, since ssh passes only that on to a jump host's ssh.
FIXED_OPTIONS = (
    ("BatchMode yes", "There is no terminal to ask on."),
    ("StrictHostKeyChecking yes", "A workload's connection must not be the one that makes a key trusted."),
    ("NoHostAuthenticationForLocalhost no", "That holds on loopback too."),
    ("UpdateHostKeys no", "known_hosts is only read."),
    ("AddKeysToAgent no", "The agent is only used."),
    ("ForwardAgent no", "A hook on the server could use the keys for any host."),
    ("GSSAPIDelegateCredentials no", "Or the user's Kerberos ticket."),
    ("ForwardX11 no", "Or the user's desktop."),
    ("ClearAllForwardings yes", "No port is opened at either end."),
    ("Tunnel no", "Nor a network."),
    ("PermitLocalCommand no", "Nothing else runs here."),
    ("RemoteCommand none", "Nothing else runs there."),
    ("RequestTTY no", "With a terminal, the workload's input could hold ssh's own commands."),
    ("EscapeChar none", "Likewise."),
    ("ControlMaster no", "No connection outlasts its use."),
    ("ControlPath none", "A shared connection has had none of these options."),
    ("ServerAliveInterval 30", "A dead server ends the connection."),
    ("LogLevel ERROR", "The workload reads ssh's messages, and more of them would describe the user's keys."),
)
#: The options that name something which ssh runs or trusts.
_TRUSTED = (
    *("proxycommand", "knownhostscommand", "match", "pkcs11provider", "securitykeyprovider"),
    *("userknownhostsfile", "globalknownhostsfile", "revokedhostkeys"),
)
_SYSTEM_CONFIG = "/etc/ssh/ssh_config"
_DEEPEST_INCLUDE = 16


class SshCommand:
    def __init__(self, host: Host) -> None:
        """Raises `PolicyError` if the sandbox could change what ssh does."""
        self._host = host
        self._program = host.program("ssh")
        # ssh itself goes by the account's home, whatever HOME says.
        self._home = host.home if paths.exists(f"{host.home}/.ssh") else _accounts_home(host.home)
        self._configs = [f"{self._home}/.ssh/config"]
        if paths.exists(_SYSTEM_CONFIG) and os.stat(_SYSTEM_CONFIG).st_uid in (0, os.getuid()):  # Or ssh refuses it.
            self._configs.append(_SYSTEM_CONFIG)
        self._known_hosts = [f"{self._home}/.ssh/known_hosts", f"{self._home}/.ssh/known_hosts2"]
        self._options = list(self._users_options())
        for path in self._known_hosts:
            host.require_fixed(path, "ssh's check of host keys")
        for path in self._configs:
            self._check_file(path, os.path.dirname(path), 0)
        self._ports: dict[str, int] = {}

    def _users_options(self) -> Iterator[str]:
        """Yield the options of the ssh command that the user gives git, which usually choose a key."""
        host, variable = self._host, os.environ.get("GIT_SSH_COMMAND")
        local = None if variable else host.setting("core.sshcommand", host.local)
        command = variable or local or host.setting("core.sshcommand", host.own) or "ssh"
        try:
            program, *words = shlex.split(re.sub(r"\$HOME\b|\$\{HOME\}", lambda _: host.home, command))
            pairs, rest = getopt.getopt(words, "46CTaqvxF:J:i:l:o:p:")
            is_plain = os.path.basename(program) == "ssh" and not rest and not re.search(r"[$`]", "".join(words))
        except (ValueError, getopt.GetoptError):
            is_plain = False
        if not is_plain or (local and not all(_chooses_a_key(*pair) for pair in pairs)):
            raise PolicyError(
                f"{'GIT_SSH_COMMAND' if variable else '`core.sshCommand`'} does more than immure can repeat safely",
                fix="move what it does to ~/.ssh/config; `ssh -i KEY -o IdentitiesOnly=yes` is fine as it is",
            )
        for flag, value in pairs:
            if flag == "-F":
                self._configs = [] if value in ("none", os.devnull) else [os.path.join("/", host.expand(value))]
            elif flag == "-o":
                self._check_line(value, "/", 0)
            if value and flag != "-F":
                yield from (flag, host.expand(value))

    def _check_file(self, path: str, folder: str, depth: int) -> None:
        self._host.require_fixed(path, "your SSH configuration")
        for line in (paths.read_small(path) or "").splitlines() if depth < _DEEPEST_INCLUDE else ():
            self._check_line(line, folder, depth)

    def _check_line(self, line: str, folder: str, depth: int) -> None:
        keyword, value, *_ = (*re.split(r"[\s=]+", line.strip(), maxsplit=1), "")
        value = re.sub(r"\$\{HOME\}|%d|(?<![^\s\"'])~(?=/)", lambda _: self._home, value)
        if keyword.lower() == "include":
            for quoted, bare in re.findall(r'"([^"]*)"|(\S+)', value):
                pattern = os.path.join(folder, quoted or bare)
                for path in {pattern, *glob.glob(pattern)}:
                    self._check_file(path, folder, depth + 1)
        elif keyword.lower() in _TRUSTED:
            for path in private_files.named_paths(value, self._home):
                self._host.require_fixed(path, f"ssh's `{keyword}`")

    @contextlib.contextmanager
    def line(self, *arguments: str) -> Iterator[list[str]]:
        """Give ssh's command line, which is valid within the block. The first value that ssh reads is the one used."""
        fixed = [option for option, _ in FIXED_OPTIONS]
        known_hosts = " ".join(f'"{path}"' for path in self._known_hosts).replace("%", "%%")
        lines = [*fixed, *(f'Include "{path}"' for path in self._configs), f"UserKnownHostsFile {known_hosts}"]
        with tempfile.NamedTemporaryFile(dir=state.ensure("git")) as config:
            config.write(os.fsencode("".join(f"{line}\n" for line in lines)))
            config.flush()
            yield [self._program, "-F", config.name, *(f"-o{option}" for option in fixed), *arguments]

    def session(self, name: str, port: int, user: str, command: str) -> contextlib.AbstractContextManager[list[str]]:
        login = ("-l", user) if user else ()
        return self.line("-p", str(port), *login, *self._options, "-oSendEnv=GIT_PROTOCOL", "--", name, command)

    def port_of(self, name: str) -> int:
        """Return the port that the configuration gives a host. Raises ChildProcessError if ssh refuses that."""
        if name not in self._ports:
            with self.line(*self._options, "-G", "--", name) as argv:
                found = re.search(rb"(?m)^port (\d+)$", self._host.output(argv))
            if not found:
                raise ChildProcessError("ssh is not OpenSSH's")
            self._ports[name] = int(found[1])
        return self._ports[name]


def _chooses_a_key(flag: str, value: str) -> bool:
    """Return whether an option is one that a repository may set. Others could name a program to run."""
    is_only = flag == "-o" and re.fullmatch(r"(?i)identitiesonly[ =]\w+", value) is not None
    return flag == "-i" or is_only or (flag == "-F" and value in ("none", os.devnull))


def _accounts_home(otherwise: str) -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_dir
    except KeyError:
        return otherwise
