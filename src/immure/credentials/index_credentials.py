"""Read the credentials that package managers keep in their settings.

A credential is named by a format, a key and a place, which is a file or the word `environment`. So a policy can say
where a credential is without holding it.
"""

import base64
import os
import re
import urllib.parse
from collections.abc import Callable
from typing import NamedTuple

from immure import paths
from immure.text import decode

ENVIRONMENT = "environment"

#: The variables in which pip, uv and npm take settings, in lower case.
_PREFIXES = ("pip_", "uv_", "npm_config_")
_URL_WITH_CREDENTIAL = re.compile(r"""(https?://)([^\s/"']+)@([^\s"',]+)""")
_REFERENCE = re.compile(r"\$\{(\w+)\??\}")
#: The passwords that services expect when the token is given as the user name.
_DUMMY_PASSWORDS = ("", "x", "X", "x-oauth-basic", "api_token")


class Credential(NamedTuple):
    secret: str
    #: The user name that goes with the secret.
    user: str = ""
    #: The variable that holds the whole secret, if the settings only refer to one.
    variable: str = ""
    #: The dummy password, if the secret is given as the user name.
    filler: str | None = None

    @classmethod
    def of_user(cls, user: str, password: str) -> "Credential":
        return cls(user, filler=password) if user and password in _DUMMY_PASSWORDS else cls(password, user)

    def pair(self, secret: str) -> tuple[str, str]:
        """Return the user name and the password, with this text in the secret's place."""
        return (self.user, secret) if self.filler is None else (secret, self.filler)

    def __repr__(self) -> str:
        return "<credential>"


def read(form: str, place: str) -> dict[str, Credential]:
    """Return the credentials in a place, by their keys. Raises ValueError if it is not in the format."""
    return {key: credential for key, credential in _FORMATS[form](place).items() if credential.secret.strip()}


def text_of(place: str) -> str:
    """Return a file's text, or nothing if it cannot be read. The environment reads as one `NAME=value` on each line."""
    if place == ENVIRONMENT:
        return "".join(f"{name}={value}\n" for name, value in os.environ.items() if name.lower().startswith(_PREFIXES))
    return decode(os.fsencode(paths.read_small(place) or ""), "replace")


def references(text: str) -> list[str]:
    """List the variables that a text refers to as `${NAME}`."""
    return _REFERENCE.findall(text)


def expanded(text: str) -> str:
    return _REFERENCE.sub(lambda reference: os.environ.get(reference[1], ""), text)


def npm_settings(place: str) -> dict[str, str]:
    """Return the settings of an `.npmrc`, or of npm's variables, as they are written."""
    settings = {}
    for line in text_of(place).splitlines():
        if place == ENVIRONMENT:
            if not line.lower().startswith("npm_config_"):
                continue
            line = line[len("npm_config_") :]
        if pair := re.fullmatch(r"""\s*([^\s#;=]+)\s*=\s*(?:"(.*)"|'(.*)'|([^#;]*?))\s*(?:[#;].*)?""", line):
            key = pair[1].strip("\"'")
            settings[key if key.startswith("//") else key.lower()] = pair[2] or pair[3] or pair[4] or ""
    return settings


def _in_urls(place: str) -> dict[str, Credential]:
    """The key is the URL, without its credential and any final slash."""
    lines = (line for line in text_of(place).splitlines() if not line.lstrip().startswith(("#", ";")))
    found = {}
    for scheme, credential, rest in _URL_WITH_CREDENTIAL.findall(expanded("\n".join(lines))):
        user, _, password = map(urllib.parse.unquote, credential.partition(":"))
        found[scheme + rest.rstrip("/")] = Credential.of_user(user, password)
    return found


def _in_netrc(place: str) -> dict[str, Credential]:
    """The key is the host. A `default` entry is left out, since it says nothing of where its password may go."""
    import io
    import netrc

    class Parsed(netrc.netrc):
        def __init__(self) -> None:
            self.hosts, self.macros = {}, {}
            self._parse(place, io.StringIO(text_of(place), newline=None), False)  # type: ignore[attr-defined]

    try:
        entries = Parsed().hosts
    except netrc.NetrcParseError:  # Its message may quote a password.
        raise ValueError("is not well formed") from None
    return {
        host.lower(): Credential.of_user(user, password)
        for host, (user, _, password) in entries.items()
        if host != "default"
    }


def _in_npmrc(place: str) -> dict[str, Credential]:
    """The key is npm's own, such as `//host/path/:_authToken`. A `username` and `_password` read as their `_auth`."""
    settings = {expanded(key): value for key, value in npm_settings(place).items() if key.startswith("//")}
    found: dict[str, Credential] = {}
    for key, value in settings.items():
        registry, _, name = key.rpartition(":")
        if name in ("_authToken", "_auth"):
            reference = _REFERENCE.fullmatch(value)
            found[key] = Credential(expanded(value), variable=reference[1] if reference else "")
        elif name == "_password" and (user := expanded(settings.get(f"{registry}:username", ""))):
            try:
                password = base64.b64decode(expanded(value) + "==")
            except ValueError:
                raise ValueError("has a `_password` that is not base64") from None
            found.setdefault(f"{registry}:_auth", Credential(base64.b64encode(f"{user}:".encode() + password).decode()))
    return found


def _in_cargo_credentials(place: str) -> dict[str, Credential]:
    """The key is the registry's name, as cargo's variables spell it."""
    import tomllib

    try:
        registries = tomllib.loads(text_of(place)).get("registries", {})
        tokens = {name.upper().replace("-", "_"): table.get("token") for name, table in registries.items()}
    except (ValueError, AttributeError):
        raise ValueError("is not well formed") from None
    return {name: Credential(token) for name, token in tokens.items() if isinstance(token, str)}


_FORMATS: dict[str, Callable[[str], dict[str, Credential]]] = {
    "url": _in_urls,
    "netrc": _in_netrc,
    "npmrc": _in_npmrc,
    "cargo": _in_cargo_credentials,
}
