"""Find the passwords in lists of logins: `.netrc`, `.pgpass` and `.git-credentials`."""

import re
from collections.abc import Iterator

from immure.policy import dotenv
from immure.workspace.secrets import values
from immure.workspace.secrets.spans import Span, trimmed

_LINE = re.compile(rb"\S[^\r\n]*+")
_NETRC_WORD = re.compile(rb'"(?:[^"\\\r\n]|\\.)*+"(?!\S)|"[^\r\n]*+|\S++')
_NETRC_KEYWORDS = (b"machine", b"login", b"user", b"password", b"account", b"port", b"protocol")
_PGPASS_ADDRESS = re.compile(rb"(?:(?:[^:\\]|\\.)*+:){4}")
_GIT_LOGIN = re.compile(rb"[\w+.-]++://(?:(?P<user>[^:]*+):(?=[^@]))?(?P<password>.+)@(?P<host>[^@]*+)")


def in_netrc(content: bytes) -> Iterator[Span]:
    """Yield each password and account, and each word that is not valid `.netrc` syntax."""
    keyword, machine = b"", b""
    for line in _LINE.finditer(content, dotenv.start_of_text(content)):
        is_comment = line[0].startswith(b"#") and not keyword
        if is_comment:
            yield from _in_comment(content, *line.span())
        for word in _NETRC_WORD.finditer(content, *line.span()):
            if keyword in (b"password", b"account"):
                yield Span(*word.span(), keyword.decode(), hash(machine), is_comment)
            elif keyword:
                for start, end in values.in_text(content, *word.span()):
                    yield Span(start, end, keyword.decode(), is_comment=is_comment)
                if keyword == b"machine" and not is_comment:
                    machine = b"" if values.has_secret(word[0]) else word[0]
            elif not is_comment and word[0] not in (*_NETRC_KEYWORDS, b"default"):
                yield Span(*word.span())
            keyword = word[0].lstrip(b"#") if not keyword and word[0].lstrip(b"#") in _NETRC_KEYWORDS else b""
        if is_comment:
            keyword = b""


def in_pgpass(content: bytes) -> Iterator[Span]:
    """Yield what follows the host, the port, the database and the user on each line."""
    for line in _LINE.finditer(content, dotenv.start_of_text(content)):
        is_comment = line[0].startswith(b"#")
        if address := _PGPASS_ADDRESS.match(content, *line.span()):
            yield Span(address.end(), line.end(), "password", hash(address[0].lstrip(b"# ")), is_comment)
        elif is_comment:
            yield from _in_comment(content, *line.span())
        else:
            yield Span(*trimmed(content, *line.span()))


def in_urls(content: bytes) -> Iterator[Span]:
    """Yield the password of the URL on each line. A user is a secret too if it is alone or looks like a token."""
    for line in _LINE.finditer(content, dotenv.start_of_text(content)):
        start, end = trimmed(content, *line.span())
        if login := _GIT_LOGIN.fullmatch(content, start, end):
            scope = hash(login["host"])
            yield Span(*login.span("password"), "password", scope)
            if login["user"] and (values.is_token(login["user"]) or login["password"] == b"x-oauth-basic"):
                yield Span(*login.span("user"), "user", scope)
        else:
            yield Span(start, end)


def _in_comment(content: bytes, start: int, end: int) -> Iterator[Span]:
    for first, last in values.in_text(content, start, end):
        yield Span(first, last, is_comment=True)
