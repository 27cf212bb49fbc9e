"""Take the secrets out of the values of settings. A URL keeps its host, so that a tool still asks the right server."""

import os
import re

from immure.workspace.git.redaction import STAND_IN
from immure.workspace.secrets import values

# A list of URLs may have commas or bars between them, and so may a password.
_URL = re.compile(r"([a-z][a-z0-9+.-]{1,20}://)((?:(?![,|][a-z][a-z0-9+.-]{1,20}://)[^\s\"'])*)", re.IGNORECASE)
# People leave `/` and `@` in passwords unescaped, and a path may have an `@` of its own.
_LOGIN = re.compile(r"[^/:\[]*:(?!\d*/).*@|[^/]*@")
_HOST = re.compile(r"([\w.-]*|\[[0-9a-fA-F:.]+\])(?::\d+)?(?=[/?#,|]|\Z)")
#: Where a registry takes a token as a part of the path: anaconda.org and its like, packagecloud, Cloudsmith, Gemfury.
_TOKEN_IN_PATH = re.compile(
    r"(/(?:t|token|priv)/|^dl\.cloudsmith\.io/(?!public/|basic/)|^[\w.-]+\.fury\.io/(?=[^/]+/[^/]))[^/]+"
)
#: A conda channel with a token may be written without a scheme.
_TOKEN_IN_CHANNEL = re.compile(r"(?<![^\s,])(?:[\w.:-]+/)?t/[^/\s]+/")
_REFERENCE = re.compile(r"\$\{[^}]*\}?|\$[A-Z_]\w*")
#: A compiler's macro, a JVM's property or a Go linker's variable, which can be given any text.
_DEFINITION = re.compile(
    r"""(?<![\w-])-(?:D ?|X[ =])['"]?[\w./-]+=(?!(?:\d{1,6}|true|false|UTF-?8)(?!\S))(?:"[^"]*"|'[^']*'|\S)*"""
)
#: These look like tokens: a commit for asdf, a version with its hash for Corepack, and a public key for Go.
_PUBLIC = re.compile(r"ref:[0-9a-f]{7,40}|\d+\.\d+\.\d+[\w.-]*\+sha\d+\.[0-9a-f]+|[\w.-]+\+[0-9a-f]{8}\+[\w+/=]{44}")


def has_secret(text: str) -> bool:
    """Return whether a text seems to hold a secret. An existing path never counts, however random it looks."""
    text = re.sub(r"(?<![\w/.+])/[\w./@+-]+", lambda path: "/" if os.path.exists(path[0]) else path[0], text)
    data = _PUBLIC.sub("", text).encode(errors="replace")
    return any(values.in_text(data, 0, len(data)))


class Scrubber:
    """Scrubs values, and notes what the user may need to be told."""

    def __init__(self) -> None:
        #: The hosts whose login or token was taken out.
        self.logins: set[str] = set()
        #: The paths on the host that the values name.
        self.paths: set[str] = set()
        self.has_cut_options = False

    def value(self, text: str) -> str | None:
        """Return a value without its secrets, or None if it cannot be told apart from them."""
        text, definitions = _DEFINITION.subn("", re.sub(r"(?m)(?:^|[ \t])[#;].*", "", text))
        self.has_cut_options |= bool(definitions)
        rest = _URL.sub(" ", text)
        if has_secret(rest) or _REFERENCE.search(rest) or _TOKEN_IN_CHANNEL.search(rest):
            return None
        try:
            scrubbed = _URL.sub(self._url, text).rstrip()
        except ValueError:
            return None
        self.paths.update(re.findall(r"""(?:^|[\s"']|file://)(/[^\s"',|]+)""", scrubbed))
        return scrubbed

    def _url(self, url: re.Match[str]) -> str:
        scheme, whole = url.groups()
        login = _LOGIN.match(whole)
        place = whole[login.end() :] if login else whole
        host = _HOST.match(place)
        if not host or re.match(r"[\w-]*:\d+/.*@", place.removeprefix("localhost:")):
            raise ValueError("its host may be the start of a login that has a space, a quote or a slash in it")
        path = _TOKEN_IN_PATH.sub(rf"\1{STAND_IN}", re.split(r"[?#;]", place)[0])[host.end() :]
        path = re.sub(r"[^/,|]+", _without_token, _REFERENCE.sub(STAND_IN, path))
        # SSH needs the user's name, which is no secret there.
        user = login[0] if login and "ssh" in scheme and re.fullmatch(r"[\w.-]{1,20}@", login[0]) else ""
        if (kept := user + host[0] + path) != whole:
            self.logins.add(host[1].lower())
        return scheme + kept


def _without_token(segment: re.Match[str]) -> str:
    text = segment[0]
    is_mixed = all(re.search(kind, text) for kind in ("[a-z]", "[A-Z]", "[0-9]"))
    is_token = len(text) >= 15 and (is_mixed or values.is_token(text.encode(errors="replace")))
    return STAND_IN if is_token else text
