"""How a policy names an image, and the user and folder within one."""

import re
from typing import Self

import msgspec

from immure.errors import ImmureError
from immure.policy import hosts
from immure.policy.values import HostPath

_LOCAL = ("oci", "oci-archive", "docker-archive")
_WORD = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_REGISTRY = r"(?:[A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9a-fA-F:]+\])(?::[0-9]{1,5})?"
_IN_A_REGISTRY = (
    rf"(?P<repository>{_WORD}(?:/{_WORD})*)(?::(?P<tag>\w[\w.-]{{0,127}}))?(?:@(?P<digest>sha256:[0-9a-f]{{64}}))?"
)
_FORMS = "write it like python:3.12, registry.example.com/app:1, oci:FOLDER[:TAG] or docker-archive:FILE[:TAG]"

#: The registry of a name that states none.
DOCKER_HUB = "docker.io"
_DOCKER_HUB_ALIASES = ("index.docker.io", "registry-1.docker.io", "registry.hub.docker.com")


class Remote(msgspec.Struct, frozen=True):
    registry: str
    repository: str
    tag: str | None
    digest: str | None
    #: Whether the name may lead only to public addresses.
    is_untrusted: bool = False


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
        return cls(_in_full(value))

    @property
    def place(self) -> Local | Remote:
        kind, _, rest = self.partition(":")
        return _local(rest) if kind in _LOCAL else _remote(self)

    @property
    def path(self) -> str | None:
        return place.path if isinstance(place := self.place, Local) else None

    @property
    def familiar(self) -> str:
        """The name as Docker shows it, such as `python:3.12`."""
        for prefix in (f"{DOCKER_HUB}/library/", f"{DOCKER_HUB}/"):
            short = self.removeprefix(prefix)
            if short != self and not _is_local(short) and _in_full(short) == self:
                return short
        return str(self)

    def pinned_to(self, digest: str) -> Self:
        return type(self)(f"{self.partition('@sha256:')[0]}@{digest}")


class UntrustedName(ImageName):
    """A name from a Dockerfile or a compose file. It leads to no host path, and to no private address."""

    @classmethod
    def read(cls, value: object, base: str = "") -> Self:
        if not isinstance(value, str) or not 0 < len(value) <= 1000:
            raise ValueError("expected an image's name, such as python:3.12")
        if _is_local(value):
            raise ValueError(f"{value!r} is a path on the host, and only an image's name is allowed here")
        return cls(_in_full(value))

    @property
    def place(self) -> Remote:
        return msgspec.structs.replace(_remote(self), is_untrusted=True)


def read_name(text: str, base: str = "/") -> ImageName:
    """Read a name that a caller gives outside a policy. A relative path starts at `base`."""
    try:
        return ImageName.read(text, base)
    except ValueError as error:
        raise ImmureError(str(error)) from None


def normalise_registry(text: str) -> str:
    """Return the one spelling of a registry's HOST[:PORT]. Raises ValueError if it is not one."""
    if not re.fullmatch(_REGISTRY, text):
        raise ValueError("expected a registry's HOST or HOST:PORT")
    host, port = hosts.split_port(text)
    host = hosts.normalise(host)
    # Without a port or a dot, a host would be read as the first part of a name on Docker Hub.
    if port and (port != 443 or hosts.is_local(host) or "." not in host):
        return hosts.with_port(host, port)
    if ":" in host:
        return f"[{host}]"
    if "." not in host and host != hosts.LOCALHOST:
        return f"{host}:443"
    return DOCKER_HUB if host in _DOCKER_HUB_ALIASES else host


def _is_local(text: str) -> bool:
    return text.startswith(("/", ".", "~")) or text.partition(":")[0] in _LOCAL


def _in_full(text: str) -> str:
    remote = _remote(text)
    tag = remote.tag or (None if remote.digest else "latest")
    return _spelt(f"{remote.registry}/{remote.repository}", tag, remote.digest)


def _spelt(start: str, tag: str | None, digest: str | None) -> str:
    return start + (f":{tag}" if tag else "") + (f"@{digest}" if digest else "")


def _local(text: str) -> Local:
    rest, pinned, digits = text.partition("@sha256:")
    if pinned and not re.fullmatch("[0-9a-f]{64}", digits):
        raise ValueError("a digest is `sha256:` and 64 hexadecimal digits, in lower case")
    path, _, tag = rest.partition(":")
    return Local(path, tag or None, f"sha256:{digits}" if pinned else None)


def _remote(text: str) -> Remote:
    first, slash, rest = text.partition("/")
    if not (slash and (first == hosts.LOCALHOST or "." in first or ":" in first or first != first.lower())):
        first, rest = DOCKER_HUB, text
    if not (match := re.fullmatch(_IN_A_REGISTRY, rest, re.ASCII)):
        is_capitalised = re.fullmatch(_IN_A_REGISTRY, rest.lower(), re.ASCII)
        raise ValueError(f"{text!r} is not an image's name; {'write it in lower case' if is_capitalised else _FORMS}")
    try:
        registry = normalise_registry(first)
    except ValueError as error:
        raise ValueError(f"{text!r} is not an image's name: {error}") from None
    repository = match["repository"]
    if registry == DOCKER_HUB and "/" not in repository:
        repository = f"library/{repository}"
    return Remote(registry, repository, match["tag"], match["digest"])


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
