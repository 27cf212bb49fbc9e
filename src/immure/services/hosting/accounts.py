"""Track what each API key is using, and enforce its quotas."""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import Iterator, Mapping

from immure import text
from immure.services.hosting.keys import Key, Keyring, Role
from immure.services.web import Refusal

#: A key's requests that may be open at once. Each running command has one.
MAX_OPEN = 2048
#: The total bytes in the bodies of a key's open requests, other than files.
MAX_BUFFERED = 128 << 20
#: The most sandbox starts, saves and file transfers that a key may have in progress. Others wait their turn.
MAX_STARTING, MAX_SAVING, MAX_TRANSFERS = 4, 4, 8

_DO_NOT_RETRY = {"Should-Retry": "false"}


class Quota:
    """A bound on how much of something may be in use at once."""

    def __init__(self, limit: float, message: str, headers: Mapping[str, str] | None = None) -> None:
        """`message` explains a refusal. It may contain `{used}` and `{wanted}`, which are filled in as byte sizes."""
        self._limit, self._message, self._headers = limit, message, headers
        self._used = 0

    @contextlib.contextmanager
    def using(self, amount: int = 1, *, must: bool = False) -> Iterator[None]:
        """With `must`, the amount is counted even beyond the limit."""
        if self._used + amount > self._limit and not must:
            raise Refusal(
                429, self._message.format(used=text.size(self._used), wanted=text.size(amount)), self._headers
            )
        self._used += amount
        try:
            yield
        finally:
            self._used -= amount


class DiskQuota:
    """The bytes that a key keeps on disk, by the name of each thing that takes them. It is thread-safe."""

    def __init__(self, limit: float) -> None:
        self._limit, self._lock = limit, threading.Lock()
        self._sizes: dict[str, int] = {}
        self.used = 0

    @property
    def room(self) -> int:
        return max(int(self._limit) - self.used, 0)

    def size_of(self, name: str) -> int | None:
        return self._sizes.get(name)

    def charge(self, name: str, size: int | None, *, must: bool = False) -> None:
        """Set a thing's size, or with None forget it. Growth beyond the limit is refused, unless it `must` be."""
        with self._lock:
            growth = (size or 0) - self._sizes.get(name, 0)
            if growth > self.room and not must:
                raise self._refusal(f"and this needs {text.size(growth)} more")
            self.used += growth
            if size is None:
                self._sizes.pop(name, None)
            else:
                self._sizes[name] = size

    def require_room(self) -> None:
        if not self.room:
            raise self._refusal("so remove something first")

    def _refusal(self, rest: str) -> Refusal:
        message = f"this key may have {text.size(self._limit)} saved on disk; it has {text.size(self.used)}, {rest}"
        return Refusal(429, message, _DO_NOT_RETRY)


class Account:
    def __init__(self, key: Key) -> None:
        self.key = key
        self.starting, self.transfers = asyncio.Semaphore(MAX_STARTING), asyncio.Semaphore(MAX_TRANSFERS)
        self.saving, self.disk = asyncio.Semaphore(MAX_SAVING), DiskQuota(key.quotas.disk)
        count, memory = key.quotas.sandboxes, key.quotas.memory
        self.sandboxes = Quota(count, f"this key may have {count} sandboxes at once", _DO_NOT_RETRY)
        no_memory = f"this key's sandboxes may have {text.size(memory or 0)} of memory"
        self.memory = Quota(
            memory or math.inf, no_memory + "; they have {used}, and this needs {wanted}", _DO_NOT_RETRY
        )
        self.body_bytes = Quota(MAX_BUFFERED, f"this key's open requests may have {text.size(MAX_BUFFERED)} together")
        self._requests = Quota(MAX_OPEN, f"this key may have {MAX_OPEN} requests open at once")
        self._tokens = 2 * key.quotas.rate + 1
        self._refilled_at = time.monotonic()

    @contextlib.contextmanager
    def request(self) -> Iterator[None]:
        """Count an open request, and charge it to the token bucket that limits the key's rate."""
        rate = self.key.quotas.rate
        now = time.monotonic()
        self._tokens = min(self._tokens + (now - self._refilled_at) * rate, 2 * rate + 1)
        self._refilled_at = now
        if self._tokens < 1:
            raise Refusal(429, f"this key may make {rate:g} requests a second", {"Retry-After": "1"})
        with self._requests.using():
            self._tokens -= 1
            yield

    def checked_timeout(self, seconds: float) -> float:
        if not 0 <= seconds <= self.key.quotas.timeout:
            raise Refusal(400, f"with this key, a time-out is from 0 to {self.key.quotas.timeout:g} seconds")
        return seconds


class Accounts:
    def __init__(self, keyring: Keyring) -> None:
        self.keyring = keyring
        self._by_digest: dict[str, Account] = {}

    def authenticate(self, digest: str, *roles: Role) -> Account:
        if (key := self.keyring.find(digest)) is None:
            raise Refusal(401, "the key is missing, unknown or revoked", {"WWW-Authenticate": "Bearer"})
        if key.role not in roles:
            raise Refusal(403, f"this needs a key with the role `{roles[0]}`, and `{key.id}` has the role `{key.role}`")
        if digest not in self._by_digest:
            self._by_digest[digest] = Account(key)
        return self._by_digest[digest]

    def is_valid(self, account: Account) -> bool:
        return self.keyring.find(account.key.digest) is not None

    def all(self, role: Role) -> list[Account]:
        return [each for each in self._by_digest.values() if each.key.role == role and self.is_valid(each)]
