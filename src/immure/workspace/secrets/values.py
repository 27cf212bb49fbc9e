"""Find the secrets in one value, or in free text. Every search here takes linear time."""

import re
from collections.abc import Iterator

from immure.workspace.secrets.names import Secrecy, secrecy_of
from immure.workspace.secrets.spans import Range, trimmed

#: This matches a part of any stand-in, and of any placeholder of a lent secret.
STAND_IN_MARK = re.compile(rb"immure_stand_in|immure_[a-z0-9]{16}", re.IGNORECASE)

_BOOLEAN = re.compile(rb"true|false|yes|no|on|off|null|none|nil|~|0|1|\[\]|\{\}|", re.IGNORECASE)
_REFERENCE = re.compile(rb"(?:Bearer )?(?:\$\{\w++\}|\$[A-Z]++_[A-Z0-9_]++|\$\([a-z][\w-]*+ [^\r\n]*\))")
_SMALL_NUMBER = re.compile(rb"-?[0-9]{1,6}(?:\.[0-9]{1,3})?(?:ms|[smhd])?")
_PATH = re.compile(
    rb"(?:\.{1,2}|~|\$\{?[A-Z_]++\}?|/[a-z][\w.-]*+)/[\w./-]++|[A-Z]:\\[\w.\\ -]++"
    rb"|[\w./-]+\.(?:json|pem|key|crt|p8|p12|pfx|jks|txt|ya?ml)"
)
_URL = re.compile(rb"[A-Za-z][\w+.:-]{0,40}://\S*+")

_RUN = re.compile(rb"[\w+/.~-]{15,}+={0,2}")
_SEGMENT = re.compile(rb"[\w+.~-]{15,}+")
_PIECE = re.compile(rb"[A-Za-z0-9]{15,}+")
_UUID = re.compile(rb"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_ISSUER_PREFIX = re.compile(
    rb"sk-|[sr]k_(?:live|test)_|whsec_|gh[opsur]_|github_pat_|glpat-|xox[a-z]-|A[KS]IA|AIza|ya29\.|eyJ|pypi-Ag|hvs\."
)

_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----")
_NAMED = re.compile(rb"""(?<![\w.-])([\w.-]++)(?:\\?["'][ \t]*+[=:]|[ \t]*+=|:[ \t](?=\S++[ \t]*+(?:[\r\n]|\Z)))""")
_OPTION = re.compile(rb"(?<!\S)(--[\w-]++|Bearer(?= \S{8})|Basic(?= \S*[0-9=]))[ \t](?!-)")
_NAMED_VALUE = re.compile(rb"""[ \t]*+(?:\\"([^"]*)\\"|"((?:[^"\\]|\\.)*+)"|'([^']*+)'|["']?([^\s;"']*+))""")
_QUERY_VALUE = re.compile(rb"""([^\s&;"']*+)""")
_LOGIN = re.compile(rb"(?<!\S)(?!mailto:)[\w.-]++:(?!//)(\S+)@[A-Za-z]")
_WORD = re.compile(rb"\S++")
_AUTHORITY = re.compile(rb"[^/?#]*+")
_PORT_AND_PATH = re.compile(rb"[0-9]{1,5}/")


def in_value(content: bytes, start: int, end: int, secrecy: Secrecy) -> Iterator[Range]:
    """Yield the secrets in a value: all of it if its name calls for that, and otherwise those that it contains."""
    if secrecy is Secrecy.ORDINARY or _is_harmless(content[start:end], secrecy):
        yield from in_text(content, start, end)
    else:
        yield start, end


def in_text(content: bytes, start: int, end: int) -> Iterator[Range]:
    """Yield what looks like a secret in text whose syntax is unknown. The ranges may overlap."""
    text = content[start:end]
    if len(text) < 4:
        return
    for search in (private_keys, _named_values, _tokens_and_urls, _logins):
        for first, last in search(text):
            if first < last:
                yield start + first, start + last


def has_secret(text: bytes) -> bool:
    """Tell whether a name contains what looks like a secret, or is too long to be a name."""
    return len(text) > 1000 or any(in_text(text, 0, len(text)))


def private_keys(text: bytes) -> Iterator[Range]:
    """Yield the body of each PEM block that has a private key. A block that never ends takes the rest of the text."""
    position = 0
    while header := _PRIVATE_KEY.search(text, position):
        position = text.find(b"-----END ", header.end())
        if position < 0:
            position = len(text)
        yield trimmed(text, header.end(), position)


def is_token(run: bytes) -> bool:
    """Tell whether a run of characters looks generated, as opposed to made of words."""
    if STAND_IN_MARK.search(run) or _UUID.search(run) or (len(run) >= 20 and _ISSUER_PREFIX.match(run)):
        return True
    for piece in _PIECE.findall(run):
        digits = len(re.findall(rb"[0-9]", piece))
        if len(piece) >= 32 or 3 <= digits < len(piece) or _has_random_case(piece):
            return True
    return len(run) >= 20 and _has_random_case(run)


def _has_random_case(run: bytes) -> bool:
    """Tell whether capitals are more frequent and more scattered than they are in camel case."""
    capitals = len(re.findall(rb"[A-Z]", run))
    return capitals > 0.28 * len(run) and len(re.findall(rb"[a-z][0-9]*+[A-Z]", run)) >= 3


def _is_harmless(value: bytes, secrecy: Secrecy) -> bool:
    if secrecy is Secrecy.ALWAYS:
        return False
    if _BOOLEAN.fullmatch(value) or _REFERENCE.fullmatch(value):
        return True
    if _PATH.fullmatch(value) and not is_token(value):
        return True
    return secrecy is Secrecy.SECRET and bool(_SMALL_NUMBER.fullmatch(value) or _URL.fullmatch(value))


def _named_values(text: bytes) -> Iterator[Range]:
    """Yield the values with secret names in a query, a connection string, a command line or embedded JSON."""
    for pattern in (_NAMED, _OPTION):
        position = 0
        while named := pattern.search(text, position):
            position = named.end()
            secrecy = Secrecy.SECRET if named[1] == b"Basic" else secrecy_of(named[1].decode())
            if secrecy is Secrecy.ORDINARY:
                continue
            is_in_query = text.endswith((b"?", b"&"), 0, named.start())
            if value := (_QUERY_VALUE if is_in_query else _NAMED_VALUE).match(text, position):
                start, end = value.span(value.lastindex or 0)
                position = value.end()
                if not _is_harmless(text[start:end], secrecy):
                    yield start, end


def _logins(text: bytes) -> Iterator[Range]:
    """Yield the password of each `user:password@host` that has no scheme before it."""
    for login in _LOGIN.finditer(text):
        if b"://" not in login[1] and not _REFERENCE.fullmatch(login[1]):
            yield login.span(1)


def _tokens_and_urls(text: bytes) -> Iterator[Range]:
    for word in _WORD.finditer(text):
        before, *urls = word[0].split(b"://")
        position = word.start() + len(before)
        yield from _tokens(_SEGMENT if before.startswith(b"arn:") else _RUN, text, word.start(), position)
        for url in urls:
            start = position + len(b"://")
            position = start + len(url)
            yield from _in_url(text, start, position)


def _in_url(text: bytes, start: int, end: int) -> Iterator[Range]:
    """Yield the secrets in what follows a URL's scheme. People leave `/`, `#` and `@` in passwords unescaped."""
    host = start
    at = text.rfind(b"@", start, end)
    if at >= 0:
        colon = text.find(b":", start, at)
        user_end = colon if colon >= 0 else at
        is_path = b"/" in text[start:user_end] or (colon >= 0 and _PORT_AND_PATH.match(text, colon + 1))
        if not is_path:
            host = at + 1
            if is_token(text[start:user_end]) or (colon < 0 and at - start >= 20):
                yield start, user_end
            if colon >= 0 and not _REFERENCE.fullmatch(text, colon + 1, at):
                yield colon + 1, at
    authority = _AUTHORITY.match(text, host, end)
    path = authority.end() if authority else host
    if STAND_IN_MARK.search(text, host, path) or text.find(b";", host, path) >= 0:
        path = host
    query = text.find(b"?", path, end)
    if query < 0:
        query = end
    yield from _tokens(_SEGMENT, text, path, query)
    yield from _tokens(_RUN, text, query, end)


def _tokens(pattern: re.Pattern[bytes], text: bytes, start: int, end: int) -> Iterator[Range]:
    for run in pattern.finditer(text, start, end):
        if is_token(run[0]):
            yield run.span()
