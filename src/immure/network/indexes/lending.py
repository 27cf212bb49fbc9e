"""Find the credential that a tool would send to an index, and describe it as a secret."""

import base64
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from immure.credentials import index_credentials
from immure.credentials.index_credentials import ENVIRONMENT, Credential
from immure.network.indexes.index import Index
from immure.network.indexes.programs import NoAnswer, Trust


class Loan(NamedTuple):
    #: The secret's `from`.
    source: str
    credential: Credential
    #: How the Authorization header has it: "Basic" for a user and a password, or else the text that precedes it.
    scheme: str = "Basic"
    #: The variable from which the tool inside reads it, if it has one.
    variable: str = ""
    #: Further variables that the tool then needs.
    variables: tuple[tuple[str, str], ...] = ()

    @property
    def authorization(self) -> str:
        secret = self.credential.secret.strip()
        if self.scheme != "Basic":
            return self.scheme + secret
        return "Basic " + base64.b64encode(os.fsencode(":".join(self.credential.pair(secret)))).decode()


def loan_for(tool: str, index: Index, files: Sequence[str], trust: Trust) -> Loan | None:
    """Return the credential that the tool prefers for an index. `files` are its settings. Raises `NoAnswer`."""
    places = [ENVIRONMENT, *dict.fromkeys(reversed(files))]
    if tool == "cargo":
        return next(_of_cargo(index, files, trust), None)
    in_urls = [Loan(*found) for found in _stored("url", [index.url], places, trust)]
    if tool == "npm":
        return next(_of_npm(index, places, trust), None) or next(iter(in_urls), None)
    if named := next(_of_uv(index), None):
        return named
    if in_urls and in_urls[0].credential.filler != "":
        return in_urls[0]
    # A name without a password is a token only if `.netrc` has nothing for the host.
    netrc = os.path.abspath(os.path.expanduser(os.environ.get("NETRC") or "~/.netrc"))
    in_netrc = [Loan(*found) for found in _stored("netrc", [index.origin.host], [netrc], trust)]
    return next(iter(in_netrc + in_urls), None)


def _stored(form: str, keys: Sequence[str], places: Sequence[str], trust: Trust) -> Iterator[tuple[str, Credential]]:
    """Yield the source and the credential for each key that a trusted place has."""
    tables = {}
    for place in (place for place in places if place == ENVIRONMENT or trust.in_settings(place)):
        try:
            tables[place] = index_credentials.read(form, place)
        except ValueError as error:
            raise NoAnswer(f"gets no credential from {place}, which {error}") from None
    for key in keys:
        yield from ((f"index:{form} {key} {place}", table[key]) for place, table in tables.items() if key in table)


def _of_uv(index: Index) -> Iterator[Loan]:
    prefix = f"UV_INDEX_{re.sub('[^A-Z0-9]', '_', index.name.upper())}"
    user, password = f"{prefix}_USERNAME", f"{prefix}_PASSWORD"
    credential = Credential.of_user(os.environ.get(user, ""), os.environ.get(password, ""))
    if index.name and credential.secret:
        secret, other = (password, user) if credential.filler is None else (user, password)
        variables = ((other, os.environ[other]),) if os.environ.get(other) else ()
        yield Loan(f"env:{secret}", credential, variable=secret, variables=variables)


def _of_npm(index: Index, places: Sequence[str], trust: Trust) -> Iterator[Loan]:
    """npm takes the credential whose key is the longest start of the URL."""
    names = index.url.partition("://")[2].split("/")
    starts = ["//" + "/".join(names[:count]) for count in range(len(names), 0, -1)]
    keys = [f"{start}{slash}:{name}" for start in starts for slash in ("/", "") for name in ("_authToken", "_auth")]
    for source, credential in _stored("npmrc", keys, places, trust):
        scheme = "Bearer " if ":_authToken " in source else "Basic "
        # A line that only names a variable comes inside as it is, and so does a project's line that names the same one.
        if credential.variable and not source.endswith(f" {ENVIRONMENT}"):
            yield Loan(f"env:{credential.variable}", credential, scheme, credential.variable)
        else:
            yield Loan(source, credential, scheme)


def _of_cargo(index: Index, files: Sequence[str], trust: Trust) -> Iterator[Loan]:
    """The built-in registry has no name here, so its token, which only publishing needs, is never lent."""
    if not index.name:
        return
    token = f"CARGO_REGISTRIES_{index.name}_TOKEN"
    provider = ((f"CARGO_REGISTRIES_{index.name}_CREDENTIAL_PROVIDER", "cargo:token"),)
    if os.environ.get(token):
        yield Loan(f"env:{token}", Credential(os.environ[token]), "", token, provider)
    home = os.path.abspath(os.environ.get("CARGO_HOME") or f"{trust.home}/.cargo")
    for found in _stored("cargo", [index.name], [f"{home}/credentials", f"{home}/credentials.toml", *files], trust):
        yield Loan(*found, "", token, provider)
