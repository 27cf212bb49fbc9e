"""A package index, and the server that a URL leads to."""

import urllib.parse
from typing import Literal, NamedTuple

import msgspec

from immure.policy import hosts

#: "python" is a simple index, and "links" is a single page of links to Python packages.
Kind = Literal["python", "links", "npm", "cargo"]


class Origin(NamedTuple):
    host: str
    port: int
    is_tls: bool

    @classmethod
    def of(cls, url: str) -> "Origin":
        """Raises ValueError unless this is an HTTP URL that names one host."""
        parts = urllib.parse.urlsplit(url)
        if parts.scheme not in ("http", "https"):
            raise ValueError("it is not an HTTP URL")
        is_tls = parts.scheme == "https"
        return cls(hosts.normalise(parts.hostname or ""), parts.port or (443 if is_tls else 80), is_tls)

    @property
    def granted_as(self) -> str:
        """The host of its grant. One entry must serve all three names of loopback."""
        return hosts.LOCALHOST if self.host in ("127.0.0.1", "::1") else self.host


class Index(msgspec.Struct, frozen=True):
    kind: Kind
    #: Its URL as a sandbox's settings have it, which is without a credential or a token. It has no final slash.
    url: str
    #: What uv or cargo calls it. Its credential is stored under that name.
    name: str = ""
    #: The file of authorities that the tool trusts for it.
    ca: str = ""

    @property
    def origin(self) -> Origin:
        return Origin.of(self.url)


class Answer(msgspec.Struct):
    """What one tool said."""

    indexes: list[Index] = []
    #: The settings files that the tool reads, whether or not they exist. A later one overrides an earlier one.
    files: list[str] = []
    #: What the user should know, each as the rest of a sentence that begins with the tool's name.
    problems: list[str] = []
