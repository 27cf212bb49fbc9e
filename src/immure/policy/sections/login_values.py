"""The values that only a login has, in `[secrets.NAME.from]`."""

import re
from collections.abc import Mapping
from typing import Self

from immure.policy.values import Table, VariableName

#: The state folder's subfolder that has a file for each login.
FOLDER = "logins"

_MAX_ENTRIES = 32
#: The parameters of an authorization request that immure sets itself.
_OWN_PARAMETERS = (
    *("response_type", "client_id", "redirect_uri", "scope", "state"),
    *("code_challenge", "code_challenge_method"),
)


class LoginName(str):
    @classmethod
    def read(cls, value: object) -> Self:
        if not isinstance(value, str) or not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,59}", value):
            raise ValueError("a login's name has up to 60 letters, digits, `_`, `.` and `-`")
        return cls(value)


class LoopbackUrl(str):
    """Where the browser brings a login's code. Without a port, any free one is used."""

    @classmethod
    def read(cls, value: object) -> Self:
        shape = r"http://(?:localhost|127\.0\.0\.1)(?::([1-9][0-9]{0,4}))?/[A-Za-z0-9_./-]{0,200}"
        match = re.fullmatch(shape, value.strip()) if isinstance(value, str) else None
        if not match or int(match[1] or 0) > 65535:
            raise ValueError("expected a URL on loopback, such as http://127.0.0.1/callback")
        return cls(match[0])


class Parameters(Table[str]):
    """Further query parameters for the provider's login page."""

    @classmethod
    def read(cls, value: object) -> Self:
        table = _small_table(value, '{ prompt = "consent" }')
        for name, text in table.items():
            if name in _OWN_PARAMETERS:
                raise ValueError(f"immure sets `{name}` itself")
            if not isinstance(text, str):
                raise ValueError(f"the value of `{name}` must be a string: put it in quotes")
        return cls({name: str(text) for name, text in table.items()})


class AccountVariables(Table[tuple[str, ...]]):
    """Variables for the sandbox, each with the keys that lead to its value in the provider's answer."""

    @classmethod
    def read(cls, value: object) -> Self:
        variables = {}
        for name, keys in _small_table(value, '{ EMAIL = ["id_token", "email"] }').items():
            if not (isinstance(keys, list | tuple) and keys and all(isinstance(key, str) for key in keys)):
                raise ValueError(f'`{name}` must be a list of keys, such as ["id_token", "email"]')
            variables[str(VariableName.read(name))] = tuple(keys)
        return cls(variables)


def _small_table(value: object, example: str) -> Mapping[str, object]:
    if not isinstance(value, Mapping) or len(value) > _MAX_ENTRIES:
        raise ValueError(f"expected a table such as {example}, with at most {_MAX_ENTRIES} entries")
    return value
