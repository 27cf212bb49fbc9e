"""Host names and addresses. Every spelling of one has a single normal form, and only that is ever compared."""

import functools
import re
import shlex
import socket
from typing import Self

LOCALHOST = "localhost"

_LABEL = re.compile(r"[a-z0-9_](?:[a-z0-9_-]{0,61}[a-z0-9_])?")
# Resolvers read a name that ends like this as an IPv4 address: 2130706433, 0x7f.1, 017700000001.
_NUMERIC = re.compile(r"[0-9]+|0x[0-9a-f]*")


def as_address(text: str) -> str | None:
    """The normal form of an address literal, or None if it is not one."""
    bare = text[1:-1] if text.startswith("[") and text.endswith("]") and ":" in text else text
    family = socket.AF_INET6 if ":" in bare else socket.AF_INET
    try:
        packed = socket.inet_pton(family, bare)
    except (OSError, ValueError):
        return None
    if packed.startswith(bytes(10) + b"\xff\xff"):
        return socket.inet_ntop(socket.AF_INET, packed[12:])
    return socket.inet_ntop(family, packed)


@functools.lru_cache(maxsize=256)
def normalise(text: str) -> str:
    """Return a host in lower-case ASCII, with no final dot. Raises ValueError if it is no name or address."""
    if len(text) > 1000:
        raise ValueError("it is too long for a host name")
    if address := as_address(text):
        return address
    name = (text.lower() if text.isascii() else _to_ascii(text)).removesuffix(".")
    labels = name.split(".")
    if len(name) > 253 or not all(map(_LABEL.fullmatch, labels)):
        raise ValueError("it is not a host name")
    if _NUMERIC.fullmatch(labels[-1]):
        raise ValueError("write an address as four decimal numbers")
    return name


def _to_ascii(text: str) -> str:
    import idna

    try:
        mapped = idna.uts46_remap(text, std3_rules=False)
        return ".".join(label if label.isascii() else idna.alabel(label).decode() for label in mapped.split("."))
    except UnicodeError:
        raise ValueError("it is not a valid international host name") from None


def is_loopback(host: str) -> bool:
    return host in (LOCALHOST, "::1") or (host.startswith("127.") and as_address(host) is not None)


def is_beneath_localhost(host: str) -> bool:
    """Whether a name or a pattern is such as `app.localhost`, which always means loopback (RFC 6761)."""
    return host.endswith(f".{LOCALHOST}")


def is_local(host: str) -> bool:
    return is_loopback(host) or is_beneath_localhost(host)


@functools.lru_cache(maxsize=64)
def split_port(text: str) -> tuple[str, int | None]:
    """Split `host`, `host:port`, `[v6]:port` or a bare IPv6 address. The host is not normalised."""
    host, colon, port = text.rpartition(":")
    if not colon or as_address(text):
        return text, None
    if not re.fullmatch(r"[0-9]{1,5}", port) or not 0 < int(port) < 65536:
        raise ValueError("a port is a number from 1 to 65535")
    return host, int(port)


def with_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def as_flag(flag: str, host: str, port: int) -> str:
    """Return a command-line flag with its `host:port`, quoted so that a shell does not glob an IPv6 address."""
    return f"{flag} {shlex.quote(with_port(host, port))}"


def while_running(advice: str, task: str) -> str:
    """Reword a fix or a notice for a task that is still running, which needs no restart to be allowed a host."""
    return re.sub(r"(^|to allow, )(?:add )?--allow (?=\S)", rf"\g<1>immure allow {task} ", advice)


class HostPattern(str):
    """A name, an address, `*.name` for everything beneath a name, or `*` for every public host."""

    @classmethod
    def read(cls, value: object) -> Self:
        if not isinstance(value, str):
            raise ValueError("expected a host name in quotes")
        text = value.strip()
        if "/" in text or "@" in text:  # The message does not quote the value: a URL may hold a password.
            raise ValueError("give the host alone, with no scheme, user, path or address range")
        if text == "*":
            return cls(text)
        name = text.removeprefix("*.")
        try:
            host = normalise(name)
        except ValueError as error:
            hint = ""
            if ":" in name:
                hint = "; a port goes in `ports`"
            elif "*" in name:
                hint = "; `*` can only be the whole first label"
            raise ValueError(f"{text[:100]!r}: {error}{hint}") from None
        if name != text and as_address(host):
            raise ValueError(f"{text!r}: an address has nothing beneath it")
        return cls(host if name == text else f"*.{host}")

    def covers(self, host: str) -> bool:
        """Whether this pattern matches a normalised host or, if `host` is a pattern, every host that it matches."""
        if self == "*":
            return not is_local(host)
        return host.endswith(self[1:]) if self.startswith("*.") else host == self

    @property
    def specificity(self) -> float:
        return len(self) if self.startswith("*") else float("inf")


class Address(str):
    @classmethod
    def read(cls, value: object) -> Self:
        address = as_address(value.strip()) if isinstance(value, str) else None
        if address is None:
            raise ValueError(f'{value!r} is not an address such as "192.0.2.7" or "2001:db8::7"')
        return cls(address)
