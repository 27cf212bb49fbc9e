"""What each key is using, against its quotas."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

from immure import text
from immure.server.keys import Key, Keyring, Role, digest_of
from immure.server.web import Refusal

#: A key's requests that may be open at once. Each running command has one.
MOST_OPEN = 2048
#: The bytes in their bodies, other than files.
MOST_HELD = 128 << 20
#: A key's sandboxes that start at once, and its files that are on their way. Others wait their turn.
MOST_STARTING, MOST_TRANSFERS = 4, 8

_DO_NOT_RETRY = {"Should-Retry": "false"}


class Account:
    def __init__(self, key: Key) -> None:
        self.key = key
        self.starting, self.transfers = asyncio.Semaphore(MOST_STARTING), asyncio.Semaphore(MOST_TRANSFERS)
        self.sandboxes = self._open = self._memory = self._held = 0
        self._allowance, self._as_of = 2 * key.quotas.rate + 1, time.monotonic()

    @contextlib.contextmanager
    def request(self) -> Iterator[None]:
        rate, now = self.key.quotas.rate, time.monotonic()
        self._allowance, self._as_of = min(self._allowance + (now - self._as_of) * rate, 2 * rate + 1), now
        if self._allowance < 1:
            raise Refusal(429, f"this key may make {rate:g} requests a second", {"Retry-After": "1"})
        if self._open >= MOST_OPEN:
            raise Refusal(429, f"this key may have {MOST_OPEN} requests open at once")
        self._allowance -= 1
        self._open += 1
        try:
            yield
        finally:
            self._open -= 1

    @contextlib.contextmanager
    def holding(self, count: int) -> Iterator[None]:
        """So many bytes of a request's body."""
        if self._held + count > MOST_HELD:
            raise Refusal(429, f"this key's open requests may have {text.size(MOST_HELD)} together")
        self._held += count
        try:
            yield
        finally:
            self._held -= count

    @contextlib.contextmanager
    def sandbox(self, memory: int) -> Iterator[None]:
        quotas = self.key.quotas
        if self.sandboxes >= quotas.sandboxes:
            raise Refusal(429, f"this key may have {quotas.sandboxes} sandboxes at once", _DO_NOT_RETRY)
        if quotas.memory and self._memory + memory > quotas.memory:
            most, used = text.size(quotas.memory), text.size(self._memory)
            problem = (
                f"this key's sandboxes may have {most} of memory; they have {used}, and this needs {text.size(memory)}"
            )
            raise Refusal(429, problem, _DO_NOT_RETRY)
        self.sandboxes, self._memory = self.sandboxes + 1, self._memory + memory
        try:
            yield
        finally:
            self.sandboxes, self._memory = self.sandboxes - 1, self._memory - memory

    def timeout(self, seconds: float) -> float:
        if not 0 <= seconds <= self.key.quotas.timeout:
            raise Refusal(400, f"with this key, a time-out is from 0 to {self.key.quotas.timeout:g} seconds")
        return seconds


class Accounts:
    def __init__(self, keyring: Keyring) -> None:
        self.keyring = keyring
        self._by_digest: dict[str, Account] = {}

    def of(self, key_text: str, *roles: Role) -> Account:
        return self.by_digest(digest_of(key_text), *roles)

    def by_digest(self, digest: str, *roles: Role) -> Account:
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
