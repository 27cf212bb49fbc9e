"""Find the key with which the caller's own git signs, and sign with it outside the wall.

A repository's settings may choose the key and its format, since a task's changes to those never reach the host
unasked. They may not choose a program, for a repository can come from a stranger; nor a name, which a task can change.
"""

import os
import re
import shlex
import tempfile
from collections.abc import Callable

from immure import paths, state
from immure.errors import PolicyError
from immure.network.git.host import Host

_PUBLIC_KEY = re.compile(r"(?<!\S)(?:sk-)?(?:ssh|ecdsa)-[\w@.-]+ AAAA[\w+/=]+")
_SET_A_KEY = "set `gpg.format` and `user.signingKey` with `git config --global`, and try `git commit -S` outside"


class SigningKey:
    """The caller's key, and whose name it may sign in."""

    #: As in `gpg.format`.
    format: str
    #: What the record calls the key.
    label: str
    #: The public key, in the form that checks a signature.
    public: str

    def __init__(self, host: Host) -> None:
        self._host = host
        self._chosen = host.setting("user.signingkey", [*host.own, *host.local])
        #: The committer's name and address, by the user's own settings.
        self.name, self.email = self._own("name"), self._own("email") or os.environ.get("EMAIL", "")
        #: The addresses that may be the committer's: the user's own, and those that the key is known by.
        self.emails = {self.email} - {""}
        local = {setting.dotted: setting.value for setting, _ in host.local}
        self.name = self.name or local.get("user.name", "")
        self._email_here = local.get("user.email", self.email)

    def _own(self, field: str) -> str:
        settings = (self._host.setting(f"{section}.{field}", self._host.own) for section in ("committer", "user"))
        return os.environ.get(f"GIT_COMMITTER_{field.upper()}") or next(filter(None, settings), "")

    def is_owner(self, name: str, email: str) -> bool:
        return _as_git_writes(name) == _as_git_writes(self.name) and email.lower() in map(str.lower, self.emails)

    def sign(self, payload: bytes, is_abandoned: Callable[[], bool]) -> bytes:
        """Return a signature. Raises ChildProcessError if the key cannot be used."""
        with tempfile.TemporaryDirectory(dir=state.ensure("git")) as folder:
            with open(path := f"{folder}/object", "wb") as file:
                file.write(payload)
            return self._sign_file(path, is_abandoned)

    def _sign_file(self, path: str, is_abandoned: Callable[[], bool]) -> bytes:
        raise NotImplementedError


class SshKey(SigningKey):
    format = "ssh"

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._program = host.program(host.setting("gpg.ssh.program", host.own) or "ssh-keygen")
        chosen = self._chosen or self._default_key()
        self._path = None
        if not (chosen.startswith("key::") or _PUBLIC_KEY.match(chosen)):
            self._path = path = host.expand(chosen)
            if not (path.startswith("/") and os.path.isfile(path)):
                raise PolicyError(f"--sign: your signing key, {path}, is not a file with a full path", fix=_SET_A_KEY)
            for each in (path, f"{path}.pub"):
                host.require_fixed(each, "your signing key")
            chosen = self._public_part(path)
        if not (found := _PUBLIC_KEY.search(chosen.removeprefix("key::"))):
            raise PolicyError("--sign: git's `user.signingKey` is not an SSH key", fix=_SET_A_KEY)
        self.public = found[0]
        self.label = _fingerprint(self.public)
        #: The user's list of who signs with which key. If they keep none, it has just this key.
        self.allowed_signers = self._users_file("gpg.ssh.allowedsignersfile")
        self.revoked = self._users_file("gpg.ssh.revocationfile")
        lines = [line for line in self.allowed_signers.splitlines() if self.public in line]
        self.emails.update(email for line in lines if line[0] != "#" for email in line.split()[0].strip('"').split(","))
        if not self.allowed_signers:
            self.allowed_signers = f'{self.email} namespaces="git" {self.public}\n'

    def _default_key(self) -> str:
        if not (command := shlex.split(self._host.setting("gpg.ssh.defaultkeycommand", self._host.own) or "")):
            raise PolicyError("--sign: git has no SSH key to sign with", fix=_SET_A_KEY)
        return os.fsdecode(self._host.output([self._host.program(command[0]), *command[1:]]))

    def _public_part(self, path: str) -> str:
        for each in (f"{path}.pub", path):
            if _PUBLIC_KEY.match(text := paths.read_small(each) or ""):
                return text
        return os.fsdecode(self._host.output([self._host.program("ssh-keygen"), "-y", "-P", "", "-f", path]))

    def _users_file(self, dotted: str) -> str:
        """Return the content of a file that the user's own settings name. A repository could name any private file."""
        if not (path := self._host.expand(self._host.setting(dotted, self._host.own) or "")).startswith("/"):
            return ""
        self._host.require_fixed(path, f"git's `{dotted}`")
        return paths.read_small(path) or ""

    def _sign_file(self, path: str, is_abandoned: Callable[[], bool]) -> bytes:
        if self._path is None:
            with open(f"{path}.pub", "w") as file:
                file.write(self.public)
        key = self._path or f"{path}.pub"
        self._host.output([self._program, "-Y", "sign", "-n", "git", "-f", key, path], is_abandoned)
        if not (signature := paths.read_small(f"{path}.sig")):
            raise ChildProcessError(f"{os.path.basename(self._program)} made no signature")
        return os.fsencode(signature)


class OpenPgpKey(SigningKey):
    format = "openpgp"

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        named = (host.setting(dotted, host.own) for dotted in ("gpg.openpgp.program", "gpg.program"))
        self._gpg = [host.program(next(filter(None, named), "gpg")), "--batch", "--no-tty"]
        folder = os.path.join("/", os.environ.get("GNUPGHOME") or f"{host.home}/.gnupg")
        for name in ("gpg.conf", "gpg-agent.conf", "common.conf", "pubring.kbx"):
            host.require_fixed(f"{folder}/{name}", "gpg")
        self._key_id = chosen = self._chosen or f"{self.name} <{self._email_here}>"
        listing = os.fsdecode(host.output([*self._gpg, "--with-colons", "--list-secret-keys", "--", chosen]))
        # Each key's rows begin with `sec`. The second field is `r` or `e` if that row is revoked or has expired.
        if not (usable := re.search(r"(?ms)^sec:[^re].*?^fpr:+(\w+):(.*?)(?=^sec:|\Z)", listing)):
            raise PolicyError(f"--sign: gpg has no usable key for {chosen}", fix=_SET_A_KEY)
        self.label = usable[1]
        self.emails.update(re.findall(r"(?m)^uid:[^re].*<([^<>]+)>", usable[2]))
        export = ["--armor", "--export-options", "export-minimal", "--export", self.label]
        self.public = os.fsdecode(host.output([*self._gpg, *export]))

    def _sign_file(self, path: str, is_abandoned: Callable[[], bool]) -> bytes:
        with open(path, "rb") as file:  # As git does it, since that is all that a wrapper of gpg's may understand.
            return self._host.output([*self._gpg, "-bsau", self._key_id], is_abandoned, file)


def find(host: Host) -> SigningKey:
    """Return the caller's key. Raises `PolicyError` if they have none that can be used."""
    name = host.setting("gpg.format", [*host.own, *host.local]) or "openpgp"
    if name not in ("ssh", "openpgp"):
        raise PolicyError(f"--sign: git's `gpg.format` is {name}, and only ssh and openpgp work", fix=_SET_A_KEY)
    try:
        key = SshKey(host) if name == "ssh" else OpenPgpKey(host)
    except (ChildProcessError, ValueError) as error:
        raise PolicyError(f"--sign: cannot find your signing key: {error}", fix=_SET_A_KEY) from None
    if not (key.name and key.emails):
        fix = "set `user.name` and `user.email` with `git config --global`"
        raise PolicyError("--sign: only your own commits are signed, and your git settings do not name you", fix=fix)
    return key


def _as_git_writes(name: str) -> str:
    """Return a name without the punctuation that git, in one version or another, drops from its ends."""
    return name.strip(" .,:;\"\\'")


def _fingerprint(public: str) -> str:
    import base64
    import hashlib

    digest = hashlib.sha256(base64.b64decode(public.split()[1])).digest()
    return f"SHA256:{base64.b64encode(digest).decode().rstrip('=')}"
