"""Judge from the name of a variable or a setting whether its value is a secret."""

import enum
import functools
import re


class Secrecy(enum.IntEnum):
    """How much of a value is hidden. Each level hides at least what the one before it does."""

    #: Only what looks like a secret in itself is hidden, such as a token or the password in a URL.
    ORDINARY = 0
    #: The value is hidden unless it is evidently harmless.
    SECRET = 1
    #: A number or a URL is hidden too, since a person may have chosen one as a password.
    PASSWORD = 2
    #: Any value is hidden.
    ALWAYS = 3


# These are matched against a name's words, in lower case and joined by spaces.
_PASSWORD = re.compile(r"pass ?(?:word|wd|phrase|code)|(?:pass|pwd)\b|\b(?:pw|pin|otp)\b")
_SECRET = re.compile(
    r"secret|token(?!iz)|credential|(?:keys?|auths?|salt)\b"
    r"|\b(?:authorization|bearer|cookie|creds?|dsn|hmac|jwt|licen[cs]e|mnemonic|pat|pepper|private|psk|sas|seed"
    r"|sig|signature|sk|totp|webhook)\b"
)
#: A name that ends with one of these words is a setting about a secret, as `TOKEN_EXPIRY` and `AUTH_PROVIDER` are.
_DESCRIPTIVE = re.compile(
    r"\b(?:alg|algorithm|audience|backend|days|dir|directory|domain|driver|email|enabled|expiration|expire|expires"
    r"|expires in|expiry|file|format|host|hostname|issuer|length|lifetime|method|minutes|mode|name|path|port|prefix"
    r"|provider|region|scheme|scopes?|seconds|size|strategy|timeout|ttl|type|user|username|version)$"
)
#: A name that ends with one of these words refers to a resource in Terraform's state.
_IDENTIFIER = re.compile(r"\b(?:arns?|etag|fingerprint|ids?|lineage|md5|self link|sha1|sha256)$")
_WORD = re.compile(r"[A-Z]?[a-z]+[0-9]*|[A-Z]+(?![a-z])[0-9]*")
#: A longer name is judged by its end, which keeps the cost of a name bounded.
_MAX_LENGTH = 200


def secrecy_of(name: str, inherited: Secrecy = Secrecy.ORDINARY) -> Secrecy:
    """Return the secrecy of a name's value. `inherited` is that of the section or the object that holds the name."""
    if inherited is Secrecy.ALWAYS:
        return inherited
    own = _own_secrecy(name[-_MAX_LENGTH:])
    return Secrecy.ORDINARY if own is None else max(own, inherited)


def is_identifier(name: str) -> bool:
    """Tell whether a name is that of an id, an ARN or a checksum."""
    return _IDENTIFIER.search(_words(name[-_MAX_LENGTH:])) is not None


@functools.lru_cache(maxsize=1024)
def _own_secrecy(name: str) -> Secrecy | None:
    """Return None for a name that describes something, and so is no secret even in a section of secrets."""
    words = _words(name)
    if _DESCRIPTIVE.search(words):
        return None
    words = re.sub(r"[0-9]", "", words)
    if _PASSWORD.search(words):
        return Secrecy.SECRET if words.endswith((" url", " uri")) else Secrecy.PASSWORD
    return Secrecy.SECRET if _SECRET.search(words) else Secrecy.ORDINARY


def _words(name: str) -> str:
    return " ".join(_WORD.findall(name)).lower()
