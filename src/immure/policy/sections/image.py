"""How a policy names an image, and the user and folder within one."""

import re
from typing import Self

import msgspec

from immure.policy.values import HostPath

_LOCAL = ("oci", "oci-archive", "docker-archive")
_WORD = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_REMOTE = (
    r"(?P<registry>(?:[A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9a-fA-F:]+\])(?::[0-9]{1,5})?)"
    rf"/(?P<repository>{_WORD}(?:/{_WORD})*)(?::(?P<tag>\w[\w.-]{{0,127}}))?(?:@(?P<digest>sha256:[0-9a-f]{{64}}))?"
)
_FORMS = "write it like registry.example.com/python:3.12, oci:FOLDER[:TAG] or docker-archive:FILE[:TAG]"


class Remote(msgspec.Struct, frozen=True):
    registry: str
    repository: str
    tag: str | None
    digest: str | None


class Local(msgspec.Struct, frozen=True):
    path: str
    #: The tag, or the digest of the manifest, that picks one of the images at that path.
    tag: str | None
    digest: str | None


class ImageName(str):
    """An image's name in its normal form, with its tag or an absolute path, so that equal names compare equal."""

    takes_base = True

    @classmethod
    def read(cls, value: object, base: str) -> Self:
        if not isinstance(value, str) or not 0 < len(value) <= 1000:
            raise ValueError(f"expected an image's name in quotes; {_FORMS}")
        kind, _, rest = (f"oci:{value}" if value.startswith(("/", ".", "~")) else value).partition(":")
        if kind in _LOCAL:
            local = _local(rest)
            if ":" in (path := HostPath.read(local.path, base)):
                raise ValueError(f"the path of an image cannot have a colon in it, and {path} has")
            if path.endswith("@sha256"):
                raise ValueError(f"the path {path} could not be told from a digest")
            return cls(_spelt(f"{kind}:{path}", local.tag, local.digest))
        remote = _remote(value)
        tag = remote.tag or (None if remote.digest else "latest")
        return cls(_spelt(f"{remote.registry}/{remote.repository}", tag, remote.digest))

    @property
    def place(self) -> Local | Remote:
        kind, _, rest = self.partition(":")
        return _local(rest) if kind in _LOCAL else _remote(self)

    @property
    def path(self) -> str | None:
        return place.path if isinstance(place := self.place, Local) else None


def _spelt(start: str, tag: str | None, digest: str | None) -> str:
    return start + (f":{tag}" if tag else "") + (f"@{digest}" if digest else "")


def _local(text: str) -> Local:
    rest, pinned, digits = text.partition("@sha256:")
    if pinned and not re.fullmatch("[0-9a-f]{64}", digits):
        raise ValueError("a digest is `sha256:` and 64 hexadecimal digits, in lower case")
    path, _, tag = rest.partition(":")
    return Local(path, tag or None, f"sha256:{digits}" if pinned else None)


def _remote(text: str) -> Remote:
    first, slash, _ = text.partition("/")
    if not slash or not (first == "localhost" or "." in first or ":" in first):
        raise ValueError(f"{text!r} names no registry, and there is no default one; {_FORMS}")
    if not (match := re.fullmatch(_REMOTE, text, re.ASCII)):
        raise ValueError(f"{text!r} is not an image's name; {_FORMS}")
    return Remote(match["registry"].lower(), match["repository"], match["tag"], match["digest"])


class ImagePath(str):
    """An absolute path inside an image."""

    @classmethod
    def read(cls, value: object) -> Self:
        if not isinstance(value, str) or not value.startswith("/") or not value.isprintable() or len(value) > 1000:
            raise ValueError('expected an absolute path inside the image, such as "/app"')
        return cls(value)


class ImageUser(str):
    """USER or USER:GROUP, each a name or a number."""

    @classmethod
    def read(cls, value: object) -> Self:
        text = str(value) if type(value) is int else value
        if not isinstance(text, str) or not re.fullmatch(r"\w[\w.$-]{0,63}(:\w[\w.$-]{0,63})?", text):
            raise ValueError('expected a user of the image, such as "root", "app:staff" or "1000:1000"')
        return cls(text)
