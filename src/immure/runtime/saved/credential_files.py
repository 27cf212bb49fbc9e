"""Save held credential files, such as a changed `.env`, without the host's secrets.

A workload sees stand-ins in such a file, but its held version has the real values, ready for an apply. So each value
that the host's files have is replaced with a marker, and is taken from those files again for a resumed sandbox. The
rest is encrypted, since it may hold other secrets.
"""

import contextlib
import hmac
import os
import re
from collections.abc import Iterator, Mapping

import msgspec

from immure.credentials.sealing import Seal
from immure.state import store
from immure.workspace import trees, versions
from immure.workspace.git import redaction
from immure.workspace.grants.protection import GIT_FORMAT
from immure.workspace.secrets import stand_ins
from immure.workspace.versions import Version

_MARK = f"{stand_ins.PREFIX}saved_".encode()
#: A shorter value would match ordinary text by chance.
_SHORTEST = 8


class CredentialFile(msgspec.Struct):
    #: Its real path.
    path: str
    mode: int
    modified: int


class CredentialFiles:
    """The credential files in the folder of one save."""

    def __init__(self, folder: str, seal: Seal, on_host: Mapping[str, str]) -> None:
        """`on_host` has the format of each of the host's credential files, by its path."""
        self._folder, self._seal = folder, seal
        self.saved: list[CredentialFile] = []
        self._markers: dict[bytes, bytes] = {}
        for path, kind in on_host.items():
            self._learn(path, kind)

    def _learn(self, path: str, kind: str) -> None:
        salt = os.path.basename(self._folder).encode()
        for secret in (each for each in _secrets_in(path, kind) if len(each) >= _SHORTEST):
            self._markers[secret] = _MARK + hmac.digest(salt, secret, "sha256")[:12].hex().encode()

    def _place(self, number: int) -> str:
        return f"{self._folder}/credentials-{number}"

    def save(self, path: str, kind: str, version: Version) -> None:
        self._learn(path, kind)  # The host may have got this file after the sandbox started.
        sealed = self._seal.close(_replaced(version.content or b"", self._markers), os.fsencode(path))
        store.write(self._place(len(self.saved)), sealed, durable=False)
        self.saved.append(CredentialFile(path, version.mode, version.modified))

    def load(self, number: int, file: CredentialFile) -> Version:
        """Return a saved file, with the secrets that the host still has."""
        with open(self._place(number), "rb") as sealed:
            content = self._seal.open(sealed.read(), os.fsencode(file.path))
        if content is None:
            raise OSError(0, "its saved copy has been altered", file.path)
        secrets = {marker: secret for secret, marker in self._markers.items()}
        return Version(_replaced(content, secrets), file.mode, modified=file.modified)


def lacks_a_secret(version: Version) -> bool:
    return _MARK in (version.content or b"")


def _secrets_in(path: str, kind: str) -> Iterator[bytes]:
    with contextlib.suppress(OSError), trees.open_target(path) as target:
        if not ((version := versions.read(target)) and version.content and not version.is_link):
            return
        if kind != GIT_FORMAT:
            yield from stand_ins.values(version.content, kind)
            return
        shown = os.fsencode(redaction.without_credentials(os.fsdecode(version.content))).splitlines()
        yield from (line.strip() for line in version.content.splitlines() if line not in shown)


def _replaced(content: bytes, table: Mapping[bytes, bytes]) -> bytes:
    longest_first = b"|".join(map(re.escape, sorted(table, key=len, reverse=True)))
    return re.sub(longest_first, lambda match: table[match[0]], content) if table else content
