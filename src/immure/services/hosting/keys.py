"""The server's API keys. Only a key's digest is stored."""

import hashlib
import os
import re
import time
from collections.abc import Iterable
from typing import Annotated, Literal

import msgspec

from immure import state
from immure.errors import ImmureError
from immure.policy import Policy
from immure.state import store
from immure.text import did_you_mean

#: A tenant creates sandboxes, an operator approves requests and stops tasks, and a viewer only looks. A key has one
#: role.
Role = Literal["tenant", "operator", "viewer"]

FOLDER = "server-keys"
#: The names of the keys that are not stored: those from the environment, and those that a server makes.
TEMPORARY_NAMES: dict[Role, str] = {"tenant": "default", "operator": "operator"}

_Positive = Annotated[float, msgspec.Meta(gt=0)]


class Quotas(msgspec.Struct, frozen=True):
    #: Sandboxes at once, paused ones included.
    sandboxes: Annotated[int, msgspec.Meta(ge=1)] = 256
    #: The sum of the sandboxes' memory limits, in bytes.
    memory: _Positive | None = None
    #: The longest time-out that a sandbox may be given, in seconds.
    timeout: _Positive = 86_400
    #: Requests a second. Twice as many may come at once.
    rate: _Positive = 1000
    #: The bytes of all that the key has saved.
    disk: _Positive = 64 << 30


class Key(store.Versioned, kw_only=True):
    """An API key. Its `id` is its name, which appears in the record of each of its tasks."""

    role: Role
    digest: str
    created: float = 0
    revoked: float | None = None
    #: The path of the policy that this key's sandboxes may not exceed.
    ceiling: str | None = None
    quotas: Quotas = Quotas()


def digest_of(text: str) -> str:
    """Hash a key. Keys are long and random, so a slow hash would add nothing."""
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()


def new_text(role: Role) -> str:
    """Make a random key, in the only shape that some releases of the E2B SDKs accept."""
    return f"{'e2b' if role == 'tenant' else 'immure'}_{os.urandom(20).hex()}"


def add(name: str, role: Role, ceiling: str | None, quotas: Quotas) -> str:
    """Store a new key and return its text, which is never shown again."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,23}", name) or name in TEMPORARY_NAMES.values():
        rule = "up to 24 small letters, digits, dashes and underscores"
        raise ImmureError(f"a key cannot be named `{name}`", fix=f"use {rule}, and not `default` or `operator`")
    if ceiling and role != "tenant":
        raise ImmureError(f"a ceiling bounds sandboxes, and a key with the role `{role}` creates none")
    state.ensure(FOLDER)
    path = store.path_of(FOLDER, name)
    text = new_text(role)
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


def is_revoked(name: str, digest: str) -> bool:
    """Return whether a key is gone for good: revoked, or replaced by another. A damaged or missing file is neither."""
    try:
        key = store.load(store.path_of(FOLDER, name), Key)
    except ImmureError:
        return False
    return key is not None and (key.revoked is not None or key.digest != digest)


def stored(damaged: list[ImmureError]) -> list[Key]:
    return list(store.load_all(FOLDER, Key, damaged))


class Keyring:
    """The keys that are valid now. A key whose file is damaged is not."""

    def __init__(self, temporary: list[Key], made: Iterable[str] = ()) -> None:
        """`made` has the text of each tenant's key that a server has made, which is stored with its sandboxes."""
        self._temporary = temporary
        self.made = {digest_of(text): text for text in made}
        self._by_digest: dict[str, Key] = {}
        self._as_of: object = None

    def reload(self) -> None:
        as_of = _last_change()
        self._by_digest = {key.digest: key for key in (*stored([]), *self._temporary) if not key.revoked}
        self._as_of = as_of  # Set last, or a failed read would leave a revoked key working.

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
