"""`[secrets]`: where each credential comes from. A policy names sources, and never holds a value."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Literal, Self

import msgspec

from immure.policy import hosts
from immure.policy.network import NetworkGrant
from immure.policy.schema import Section
from immure.policy.values import Duration, HostPath, Table, VariableName
from immure.text import did_you_mean

#: A secret with this name is an AWS key, and signs requests instead of appearing in them.
AWS_SECRET = "AWS_SECRET_ACCESS_KEY"
AWS_KEY_ID, AWS_SESSION = "AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN"

_Word = Annotated[str, msgspec.Meta(pattern=r"^[!#-\[\]-~]{1,500}\Z")]
Argv = tuple[Annotated[str, msgspec.Meta(pattern=r"^[^\x00]*\Z")], ...]


class Stored(str):
    """`env:NAME`, or `file:PATH` with an absolute path."""

    takes_base = True

    @classmethod
    def read(cls, value: object, base: str) -> Self:
        kind, _, place = value.partition(":") if isinstance(value, str) else ("", "", "")
        if kind.strip().lower() == "env":
            try:
                return cls(f"env:{VariableName.read(place.strip())}")
            except ValueError:  # Its message would repeat what may be the secret itself.
                raise ValueError("expected a variable's name after `env:`, with no `$` and no value") from None
        if kind.strip().lower() == "file":
            return cls(f"file:{HostPath.read(place.strip(), base)}")
        # Not repeated: it may be the secret itself.
        raise ValueError('expected "env:NAME" or "file:PATH"; a policy never holds the value')

    @property
    def variable(self) -> str | None:
        return self[4:] if self.startswith("env:") else None

    @property
    def file(self) -> str | None:
        return self[5:] if self.startswith("file:") else None


class Endpoint(str):
    """A URL that a credential may be sent to."""

    @classmethod
    def read(cls, value: object) -> Self:
        shape = r"(https?)://([^/?#@\s]+)(/[!-~]*)?"
        expected = "expected a URL such as https://login.example.com/token, without a user or password"
        if not (match := re.fullmatch(shape, value.strip()) if isinstance(value, str) else None):
            raise ValueError(expected)
        try:
            host = hosts.normalise(hosts.split_port(match[2])[0])
        except ValueError:  # A password with a slash in it looks like a host and a port.
            raise ValueError(expected) from None
        if match[1] == "http" and not hosts.is_loopback(host):
            raise ValueError("it must be https, unless it is on this machine's loopback")
        return cls(match[0])


class Source(Section, frozen=True):
    """`stored` (written as a plain string), a `command`, an OAuth client with a `token_url`, or a `broker`."""

    stored: Stored | None = None

    command: Argv = ()
    #: Run when the lease ends, with the secret on its standard input.
    revoke: Argv = ()
    #: Where both run: by default, the policy's folder.
    folder: HostPath | None = None

    token_url: Endpoint | None = None
    revocation_url: Endpoint | None = None
    client_id: str | None = None
    client_secret: Stored | None = None
    client_auth: Literal["basic", "post"] = "basic"
    scopes: tuple[_Word, ...] = ()
    ca: HostPath | None = None

    broker: Endpoint | None = None
    #: What the broker calls it, where that differs.
    name: VariableName | None = None

    shorthand = "stored"

    @staticmethod
    def check_keys(table: dict[str, object]) -> None:
        kinds = {
            "stored": {"stored"},
            "command": {"command", "revoke", "folder"},
            "token_url": {"token_url", "revocation_url", "client_id", "client_secret", "client_auth", "scopes", "ca"},
            "broker": {"broker", "name", "ca"},
        }
        kind = next((name for name in kinds if table.get(name)), None)
        if kind is None:
            raise ValueError('expected "env:NAME", "file:PATH", or a table with `command`, `token_url` or `broker`')
        if strays := sorted(table.keys() - kinds[kind]):
            raise ValueError(f"`{strays[0]}` does not go with `{kind}`")
        if kind == "token_url" and not (table.get("client_id") and table.get("client_secret")):
            raise ValueError("an OAuth client needs `client_id` and `client_secret`")
        if kind == "command":
            table.setdefault("folder", ".")

    def __str__(self) -> str:
        """It names the source, and nothing that could be a value."""
        if self.command:
            return f"the command {os.path.basename(self.command[0])}"
        if self.broker:
            return f"the broker at {self.broker.partition('?')[0]}"
        return str(self.stored or f"the OAuth client {self.client_id} at {(self.token_url or '').partition('?')[0]}")


class Secret(Section, frozen=True):
    source: Source = msgspec.field(name="from")
    ttl: Duration | None = None
    #: The one header in which the placeholder is swapped. By default, Authorization and the usual API-key headers.
    header: Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z][A-Za-z0-9_-]{0,99}\Z")] | None = None
    #: What git gives as its user name beside the secret.
    username: Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9_.@+-]{1,100}\Z")] = "x-access-token"
    #: The other two parts of an AWS key. By default, the caller's usual variables.
    access_key_id: Stored | None = None
    session_token: Stored | None = None

    def stores(self, name: str) -> Iterator[Stored]:
        """Every variable and file that this secret is read from."""
        parts = [self.source.stored, self.source.client_secret, self.access_key_id, self.session_token]
        if name == AWS_SECRET and not self.access_key_id:
            parts += [Stored(f"env:{AWS_KEY_ID}"), Stored(f"env:{AWS_SESSION}")]
        return (part for part in parts if part)


class Secrets(Table[Secret]):
    section, most, read_name = Secret, 100, VariableName.read


def check_secrets(
    secrets: Mapping[str, Secret], grants: Sequence[NetworkGrant], passed: Sequence[str], given: Sequence[str]
) -> None:
    """Raises ValueError where a secret has nowhere to go, or would go inside. `given` are `env.set`'s names."""
    for number, grant in enumerate(grants):
        for name in map(str, grant.secret):
            if name not in secrets:
                raise ValueError(f"network[{number}].secret: there is no [secrets.{name}]{did_you_mean(name, secrets)}")
            if grant.host == "*":
                raise ValueError(f"network[{number}].secret: `*` would send {name} to any host; name its host")
    for name, secret in secrets.items():
        if not any(name in grant.secret for grant in grants):
            raise ValueError(f'secrets.{name}: it has no destination; add `secret = "{name}"` to a [[network]] entry')
        if name != AWS_SECRET and (secret.access_key_id or secret.session_token):
            raise ValueError(f"secrets.{name}: `access_key_id` and `session_token` belong to [secrets.{AWS_SECRET}]")
        for store in secret.stores(name):
            if store.variable in passed:
                raise ValueError(
                    f"env.pass: {store.variable} is where the secret {name} comes from, so it cannot go inside"
                )
        for variable in (str(name), *((AWS_KEY_ID, AWS_SESSION) if name == AWS_SECRET else ())):
            if variable in (*passed, *given) or (variable != name and variable in secrets):
                raise ValueError(f"{variable} belongs to the secret {name}, so it cannot be passed, set or leased too")
