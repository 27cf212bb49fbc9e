"""How a policy names an image, and the user and folder within one."""

import re
from typing import NamedTuple, Self

from immure.policy.values import HostPath

_LOCAL = ("oci", "oci-archive", "docker-archive")
_WORD = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_REMOTE = (
    r"(?P<registry>(?:[A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9a-fA-F:]+\])(?::[0-9]{1,5})?)"
    rf"/(?P<repository>{_WORD}(?:/{_WORD})*)(?::(?P<tag>\w[\w.-]{{0,127}}))?(?:@(?P<digest>sha256:[0-9a-f]{{64}}))?"
)
_FORMS = "write it like registry.example.com/python:3.12, oci:FOLDER[:TAG] or docker-archive:FILE[:TAG]"


class Remote(NamedTuple):
    registry: str
    repository: str
    tag: str | None
    digest: str | None


class Local(NamedTuple):
    path: str
    #: Which of its images: by tag, or by the digest of its manifest.
    tag: str | None
    digest: str | None


class ImageName(str):
    """In one spelling, so that equal names are equal: with its tag, or with an absolute path."""

    takes_base = True

    @classmethod
    def read(cls, value: object, base: str) -> Self:
        if not isinstance(value, str) or not 0 < len(value) <= 1000:
            raise ValueError(f"expected an image's name in quotes; {_FORMS}")
        kind, _, rest = (f"oci:{value}" if value.startswith(("/", ".", "~")) else value).partition(":")
        if kind in _LOCAL:
            path, tag, digest = _local(rest)
            if ":" in (path := HostPath.read(path, base)):
                raise ValueError(f"the path of an image cannot have a colon in it, and {path} has")
            if path.endswith("@sha256"):
                raise ValueError(f"the path {path} could not be told from a digest")
            return cls(_spelt(f"oci:{path}" if kind == "oci" else f"{kind}:{path}", tag, digest))
        registry, repository, tag, digest = _remote(value)
        return cls(_spelt(f"{registry}/{repository}", tag or (None if digest else "latest"), digest))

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
