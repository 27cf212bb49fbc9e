"""Who may use the server. Only a key's digest is kept."""

import hashlib
import os
import re
import time
from typing import Annotated, Literal

import msgspec

from immure.errors import ImmureError
from immure.policy import Policy
from immure.record import state, store
from immure.text import did_you_mean

#: A tenant creates sandboxes, an operator answers for them, and a viewer only looks. No key has two roles.
Role = Literal["tenant", "operator", "viewer"]

FOLDER = "server-keys"
#: The names of the keys that last only as long as one server.
PASSING: dict[Role, str] = {"tenant": "default", "operator": "operator"}

_Positive = Annotated[float, msgspec.Meta(gt=0)]


class Quotas(msgspec.Struct, frozen=True):
    #: At once, paused ones included.
    sandboxes: Annotated[int, msgspec.Meta(ge=1)] = 256
    #: Bytes, for the sum of their memory limits.
    memory: _Positive | None = None
    #: Seconds, for the longest time-out that one may be given.
    timeout: _Positive = 86_400
    #: Requests a second. Twice as many may come at once.
    rate: _Positive = 1000


class Key(store.Filed, kw_only=True):
    """Its `id` is its name, which the record of each of its tasks gives."""

    role: Role
    digest: str
    created: float = 0
    revoked: float | None = None
    #: The path of a policy.
    ceiling: str | None = None
    quotas: Quotas = Quotas()


def digest_of(text: str) -> str:
    """A key is long and random, so a slow hash would add nothing."""
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()


def new_text(role: Role) -> str:
    """Some releases of the E2B SDKs refuse a key of any other shape."""
    return f"{'e2b' if role == 'tenant' else 'immure'}_{os.urandom(20).hex()}"


def add(name: str, role: Role, ceiling: str | None, quotas: Quotas) -> str:
    """Returns the key itself, which is never shown again."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,23}", name) or name in PASSING.values():
        rule = "up to 24 small letters, digits, dashes and underscores"
        raise ImmureError(f"a key cannot be named `{name}`", fix=f"use {rule}, and not `default` or `operator`")
    if ceiling and role != "tenant":
        raise ImmureError(f"a ceiling bounds sandboxes, and a key with the role `{role}` creates none")
    state.ensure(FOLDER)
    path, text = store.path_of(FOLDER, name), new_text(role)
    source = Policy.load(ceiling).source if ceiling else None
    key = Key(id=name, role=role, digest=digest_of(text), created=time.time(), ceiling=source, quotas=quotas)
    earlier = store.load(path, Key)
    store.write(path, msgspec.json.encode(key), durable=True, replace=bool(earlier and earlier.revoked))
    if store.load(path, Key) != key:
        raise ImmureError(f"there is a key named `{name}` already", fix="revoke it first, or choose another name")
    return text


def revoke(name: str) -> None:
    known = store.names(FOLDER)
    if name not in known or not (key := store.load(path := store.path_of(FOLDER, name), Key)):
        raise ImmureError(
            f"there is no key named `{name}`{did_you_mean(name, known)}", fix="see `immure serve keys list`"
        )
    key.revoked = key.revoked or time.time()
    store.write(path, msgspec.json.encode(key), durable=True)


def stored(damaged: list[ImmureError]) -> list[Key]:
    return list(store.load_all(FOLDER, Key, damaged))


class Keyring:
    """The keys that work now. One whose file is damaged does not."""

    def __init__(self, passing: list[Key]) -> None:
        self._passing = passing
        self._by_digest: dict[str, Key] = {}
        self._as_of: object = None

    def reload(self) -> None:
        as_of = _last_change()
        self._by_digest = {key.digest: key for key in (*stored([]), *self._passing) if not key.revoked}
        self._as_of = as_of  # Last, or a read that fails would leave a revoked key working.

    def find(self, digest: str) -> Key | None:
        return self.current().get(digest)

    def current(self) -> dict[str, Key]:
        if self._as_of != _last_change():
            self.reload()
        return self._by_digest


def _last_change() -> int:
    try:
        return os.stat(os.path.join(state.folder(), FOLDER)).st_mtime_ns
    except FileNotFoundError:
        return 0
