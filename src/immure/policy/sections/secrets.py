"""`[secrets]`: where each credential comes from. A policy names sources, and never holds a value.

A sandbox gets only a *placeholder*, a dummy value that is swapped for the secret in requests to granted hosts.

Each field's `Key` says how two policies compare on it: what a new one adds to an old one (`widens`), and what an inner
one has that an outer one lacks (`within`). See `immure.policy.keys`.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

import msgspec

from immure.policy import hosts, joins, keys
from immure.policy.keys import ROOT_ONLY, Finding, Key, NodeUse, Pair, PolicySection
from immure.policy.sections.login_values import AccountVariables, LoginName, LoopbackUrl, Parameters
from immure.policy.sections.network import NetworkGrant
from immure.policy.sections.placeholder import Placeholder
from immure.policy.values import Duration, HostPath, Table, VariableName
from immure.text import did_you_mean

#: A secret with this name is an AWS key, and signs requests instead of appearing in them.
AWS_SECRET = "AWS_SECRET_ACCESS_KEY"
AWS_KEY_ID, AWS_SESSION = "AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN"

_Word = Annotated[str, msgspec.Meta(pattern=r"^[!#-\[\]-~]{1,500}\Z")]
_Audience = Annotated[str, msgspec.Meta(pattern=r"^[^\x00-\x1f]{1,2000}\Z")]
_Header = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z][A-Za-z0-9_-]{0,99}\Z")]
Argv = tuple[Annotated[str, msgspec.Meta(pattern=r"^[^\x00]*\Z")], ...]

_LOGIN_NEEDS = ("authorization_url", "token_url", "client_id", "redirect_uri")

_AS_SOURCE = "`Secret` compares the source as a whole."
_AS_STORE = "`SECRETS` checks it among `Secret.stores`, which has the defaults too."
_STORE, _PATH = Key(_AS_SOURCE, portable=_AS_STORE), Key(_AS_SOURCE, portable=keys.node_path)
_CHANGED = keys.exact("the secret {subject} has another {field}", portable=_AS_STORE)
_USERNAME = Key(keys.Harmless("The secret is the credential, whatever name goes with it."), join=joins.require_equal)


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
        if kind.strip().lower() == "dotenv":
            raise ValueError(
                '"dotenv:PATH" gives the variable with a secret\'s own name; use "env:NAME" or "file:PATH"'
            )
        # The message does not quote the value, which may be the secret itself.
        raise ValueError('expected "env:NAME" or "file:PATH"; a policy never holds the value')

    @property
    def variable(self) -> str | None:
        return self[4:] if self.startswith("env:") else None

    @property
    def file(self) -> str | None:
        return self[5:] if self.startswith("file:") else None

    @property
    def dotenv(self) -> str | None:
        """The path of the `.env` file that has the value. Only a `StoredByName` can have one."""
        return self.removeprefix("dotenv:") if self.startswith("dotenv:") else None

    @property
    def index_credential(self) -> tuple[str, str, str] | None:
        """The format, key and place of a package index's credential. Only a `StoredByName` can have one."""
        if not self.startswith("index:"):
            return None
        form, key, place = self.removeprefix("index:").split(" ", 2)
        return form, key, place


class StoredByName(Stored):
    """A `Stored` that may also be `dotenv:PATH`, for a value that has a variable's name to look up in that file."""

    @classmethod
    def read(cls, value: object, base: str) -> Self:
        kind, _, place = value.partition(":") if isinstance(value, str) else ("", "", "")
        if kind.strip().lower() == "dotenv":
            return cls(f"dotenv:{HostPath.read(place.strip(), base)}")
        if kind.strip().lower() == "index":
            if not re.fullmatch(r"(url|netrc|npmrc|cargo) [^\s]+ (environment|/[^\x00\n]+)", place):
                raise ValueError('expected "index:FORMAT KEY PLACE", as in "index:netrc example.com /home/me/.netrc"')
            return cls(f"index:{place}")
        if kind.strip().lower() not in ("env", "file"):
            raise ValueError('expected "env:NAME", "file:PATH" or "dotenv:PATH"; a policy never holds the value')
        return super().read(value, base)


class Endpoint(str):
    """A URL that a credential may be sent to."""

    @classmethod
    def read(cls, value: object) -> Self:
        shape = r"(https?)://([^/?#@\s]+)(/[!-~]*)?"
        expected = "expected a URL such as https://example.com/path, without a user or password"
        if not (match := re.fullmatch(shape, value.strip()) if isinstance(value, str) else None):
            raise ValueError(expected)
        try:
            host = hosts.normalise(hosts.split_port(match[2])[0])
        except ValueError:  # A password with a slash in it looks like a host and a port.
            raise ValueError(expected) from None
        if match[1] == "http" and not hosts.is_loopback(host):
            raise ValueError("it must be https, unless it is on this machine's loopback")
        return cls(match[0])


class Resource(str):
    """The service that an OAuth token is for (RFC 8707)."""

    @classmethod
    def read(cls, value: object) -> Self:
        if not isinstance(value, str) or not re.fullmatch(r'[A-Za-z][A-Za-z0-9+.-]*:[!"$-~]{1,2000}', value.strip()):
            raise ValueError("expected an absolute URI with no `#` part, such as https://api.example.com/")
        return cls(value.strip())


class Source(PolicySection, frozen=True):
    """`stored` (a plain string), a `command`, an OAuth client with a `token_url`, a `login` or a `broker`."""

    stored: Annotated[StoredByName | None, _STORE] = None

    command: Annotated[Argv, Key(keys.new_host_command)] = ()
    #: A command to run when the task's use of the secret ends, with the secret on its standard input.
    revoke: Annotated[Argv, Key(keys.new_host_command)] = ()
    #: The folder in which `command` and `revoke` run. By default, the policy's.
    folder: Annotated[HostPath | None, _PATH] = None

    token_url: Endpoint | None = None
    revocation_url: Endpoint | None = None
    client_id: str | None = None
    client_secret: Annotated[Stored | None, _STORE] = None
    client_auth: Literal["basic", "post"] = "basic"
    scopes: tuple[_Word, ...] = ()
    #: The API that the token is for, as Auth0 and similar providers name it.
    audience: _Audience | None = None
    #: The APIs that the token is for, as RFC 8707 names them. One may be written without a list.
    resource: tuple[Resource, ...] = ()
    ca: Annotated[HostPath | None, _PATH] = None

    #: The name under which `immure login` keeps a person's tokens. A login has most of the keys above, too.
    login: Annotated[LoginName | None, Key(_AS_SOURCE, portable=keys.node_state)] = None
    authorization_url: Endpoint | None = None
    parameters: Parameters = msgspec.field(default_factory=Parameters)
    redirect_uri: LoopbackUrl | None = None
    #: The provider's page that shows a code to paste, for a machine with no browser.
    paste_redirect_uri: Endpoint | None = None
    #: The requests that the provider wants as JSON, and not as a form.
    json: tuple[Literal["code", "refresh", "revoke"], ...] = ()
    #: Whether the provider wants `state` again with the code.
    repeats_state: bool = False
    #: The keys that lead to the account's name in the provider's answer.
    account: tuple[str, ...] = ()
    variables: AccountVariables = msgspec.field(default_factory=AccountVariables)

    broker: Endpoint | None = None
    #: The broker's name for the secret, if it differs from the policy's.
    name: VariableName | None = None

    shorthand = "stored"
    compared_elsewhere = _AS_SOURCE

    @staticmethod
    def check_keys(table: dict[str, object]) -> None:
        kinds = {
            "stored": {"stored"},
            "command": {"command", "revoke", "folder"},
            "login": {
                *("login", *_LOGIN_NEEDS, "revocation_url", "scopes", "ca", "parameters", "paste_redirect_uri"),
                *("json", "repeats_state", "account", "variables"),
            },
            "token_url": {
                *("token_url", "revocation_url", "client_id", "client_secret", "client_auth", "ca"),
                *("scopes", "audience", "resource"),
            },
            "broker": {"broker", "name", "ca"},
        }
        kind = next((name for name in kinds if table.get(name)), None)
        if kind is None:
            raise ValueError(
                'expected "env:NAME", "file:PATH", "dotenv:PATH", '
                "or a table with `login`, `command`, `token_url` or `broker`"
            )
        if strays := sorted(table.keys() - kinds[kind]):
            raise ValueError(f"`{strays[0]}` does not go with `{kind}`")
        if kind == "token_url" and not (table.get("client_id") and table.get("client_secret")):
            raise ValueError("an OAuth client needs `client_id` and `client_secret`")
        if kind == "login" and (missing := [key for key in _LOGIN_NEEDS if not table.get(key)]):
            raise ValueError(f"a login needs `{missing[0]}`")
        if isinstance(table.get("resource"), str):
            table["resource"] = [table["resource"]]
        if kind == "command":
            table.setdefault("folder", ".")

    def __str__(self) -> str:
        """Name the source, with nothing that could be a secret's value."""
        if self.command:
            return f"the command {os.path.basename(self.command[0])}"
        if self.login:
            return f"the login {self.login}"
        if self.broker:
            return f"the broker at {self.broker.partition('?')[0]}"
        return str(self.stored or f"the OAuth client {self.client_id} at {(self.token_url or '').partition('?')[0]}")


def _source_widens(pair: "Pair[Secret]") -> Iterator[str | Finding]:
    if pair.new.source != pair.old.source:
        yield f"the secret {pair.subject} has another source"
        yield from pair.descend(*pair.values)


class Secret(PolicySection, frozen=True):
    source: Annotated[Source, Key(_source_widens, join=joins.require_equal)] = msgspec.field(name="from")
    ttl: Annotated[Duration | None, keys.ceiling("the secret {subject} lasts longer")] = None
    #: The one header in which the placeholder is swapped. By default, Authorization and the usual API-key headers.
    header: Annotated[_Header | None, _CHANGED] = None
    #: What git gives as its user name beside the secret.
    username: Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9_.@+-]{1,100}\Z"), _USERNAME] = "x-access-token"
    #: The other two parts of an AWS key. By default, the usual variables, from the key's `.env` file if it has one.
    access_key_id: Annotated[StoredByName | None, _CHANGED] = None
    session_token: Annotated[StoredByName | None, _CHANGED] = None
    placeholder: Placeholder = Placeholder()

    load_time_keys = ("optional",)
    report_order = ("source", "header", "access_key_id", "session_token")

    def usual_store(self, variable: str) -> Stored:
        """Return where a part of an AWS key comes from if the policy does not say."""
        stored = self.source.stored
        return stored if stored and stored.dotenv else Stored(f"env:{variable}")

    def stores(self, name: str) -> Iterator[Stored]:
        """Every variable and file that this secret is read from."""
        parts = [self.source.stored, self.source.client_secret, self.access_key_id, self.session_token]
        if name == AWS_SECRET and not self.access_key_id:
            parts += [self.usual_store(AWS_KEY_ID), self.usual_store(AWS_SESSION)]
        return (part for part in parts if part)


class Secrets(Table[Secret]):
    section = Secret
    most = 100
    read_name = VariableName.read


def _secrets_widen(pair: "Pair[Any]") -> Iterator[str | Finding]:
    for name, secret in pair.new.secrets.items():
        if name in pair.old.secrets:
            yield from pair.descend(secret, pair.old.secrets[name], f".{name}", name)
        else:
            yield f"it has the secret {name}, from {secret.source}"
            yield from pair.descend(secret.source, Source(), f".{name}.from")


def _secrets_on_node(secrets: Secrets, key: str) -> Iterator[NodeUse]:
    for name, secret in secrets.items():
        for store in secret.stores(name):
            yield from keys.node_path(store.file or store.dotenv, key)
            if store.variable:
                yield NodeUse("variable", f"{key}.{name}", store.variable)
            if store.index_credential:
                yield NodeUse("state", f"{key}.{name}")
    yield from (msgspec.structs.replace(use, key=key) for use in keys.node_uses(secrets, key))


def _other_secrets(pair: "Pair[Any]") -> list[Finding]:
    new, old = pair.values
    return [pair.defines("a secret", f".{name}") for name, secret in new.items() if old.get(name) != secret]


SECRETS = Key(_secrets_widen, ROOT_ONLY, portable=_secrets_on_node, root_only=_other_secrets)


def check_secrets(
    secrets: Mapping[str, Secret], grants: Sequence[NetworkGrant], passed: Sequence[str], given: Sequence[str]
) -> None:
    """Raise ValueError if a secret has no destination, or if its value would enter a sandbox.

    `passed` and `given` are the names in `env.pass` and `env.set`.
    """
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
        for variable in secret.placeholder.claims.names if secret.placeholder.claims else ():
            if variable not in secret.source.variables:
                raise ValueError(f"secrets.{name}.placeholder.claims: {variable} is not one of its login's `variables`")
        others = [*secret.source.variables, *((AWS_KEY_ID, AWS_SESSION) if name == AWS_SECRET else ())]
        for variable in (str(name), *others):
            if variable in (*passed, *given) or (variable in others and variable in secrets):
                raise ValueError(f"{variable} belongs to the secret {name}, so it cannot be passed, set or leased too")
