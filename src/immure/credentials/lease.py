"""One secret, lent to one task."""

import collections
import contextlib
import itertools
import math
import os
import secrets
import string
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from immure.credentials import inventory, sources
from immure.credentials.debts import REVOKE_SECONDS, Owing
from immure.credentials.sources import Unavailable, Value
from immure.errors import ImmureError
from immure.policy.secrets import AWS_KEY_ID, AWS_SECRET, AWS_SESSION, Secret, Source, Stored

if TYPE_CHECKING:
    from immure.attest.attester import Attester

#: Records an outcome: an operation, a resource and details.
Note = Callable[..., None]

_PREFIX, _SHORTEST = "immure_", 24
_REMEMBERED = 16


class AwsKey(NamedTuple):
    key_id: Value
    session_token: Value | None
    placeholder_id: str


def _placeholder(length: int, prefix: str = _PREFIX, alphabet: str = string.ascii_letters + string.digits) -> str:
    return prefix + "".join(secrets.choice(alphabet) for _ in range(length - len(prefix)))


class Lease:
    def __init__(
        self,
        name: str,
        secret: Secret,
        task: str,
        destinations: tuple[str, ...],
        note: Note,
        search_path: str = os.defpath,
        attester: "Attester | None" = None,
    ) -> None:
        """`search_path` is the PATH for the source's commands."""
        self._attester, self._ttl = attester, float(secret.ttl or math.inf)
        self.id = f"lease-{os.urandom(5).hex()}"
        self.name, self.secret, self._task, self._note = name, secret, task, note
        self.destinations = destinations
        self.source, self._search_path = _located(secret.source, search_path), search_path
        #: Why it is over, once it is.
        self.ended: str | None = None
        self.aws: AwsKey | None = None
        self.placeholder = ""
        #: The present value last. Earlier ones can still be echoed.
        self.values: collections.deque[Value] = collections.deque(maxlen=_REMEMBERED)
        self._client: Value | None = None
        self._good_until = self._renew_at = self._ends_at = math.inf
        self._lock = threading.RLock()
        self._settling = threading.Lock()
        self._woken = threading.Event()
        self._in_flight: dict[object, Callable[[], None]] = {}
        self._debts: list[Owing] = []
        self._numbers = itertools.count(1)
        self._listing: inventory.Listing | None = None
        self._uses, self._listed_at, self._last_use = 0, 0.0, 0.0

    def begin(self) -> None:
        """Fetch or mint the value. Raises if there is none."""
        if self.name == AWS_SECRET:
            self.aws = _aws_key(self.secret)
        self._client = sources.read(self.source.client_secret) if self.source.client_secret else None
        self._listing = inventory.Listing(
            inventory.Item(
                id=self.id,
                kind="lease",
                name=self.name,
                task=self._task,
                source=str(self.source),
                destinations=self.destinations,
                algorithm="AWS4-HMAC-SHA256" if self.aws else "bearer token",
                created=inventory.timestamp(),
            )
        )
        self._obtain()
        # As long as the value, so that an echo of it can be replaced without disturbing any length around it.
        self.placeholder = _placeholder(max(len(self.values[-1].reveal()), _SHORTEST))
        if (ttl := self._ttl) < math.inf:
            self._ends_at = time.time() + ttl
            self._listing.update(expires=inventory.timestamp(self._ends_at))
            threading.Thread(target=self._expire, args=(ttl,), name="immure-lease", daemon=True).start()
        if self._renew_at < math.inf:
            threading.Thread(target=self._keep_fresh, name="immure-lease", daemon=True).start()

    def _obtain(self) -> None:
        source, began, seconds = self.source, time.time(), math.inf
        if source.stored:
            value = sources.read(source.stored)
        elif source.broker:
            value = self._from_broker()
        elif self._client:
            from immure.credentials import oauth

            value, seconds = oauth.mint(source, self._client)
        else:
            value = self._from_command()
        if source.revoke or source.revocation_url:
            # A margin, because the issuer's clock started later than ours and may run behind.
            lapses = time.time() + seconds + 60 if seconds < math.inf else None
            name = f"{self.id}.{next(self._numbers)}"
            self._debts.append(Owing(name, self._task, source, value, lapses, self._client, self._search_path))
        with self._lock:
            self.values.append(value)
            self._good_until, self._renew_at = began + seconds, began + max(seconds / 2, seconds - 300)

    def _from_broker(self) -> Value:
        from immure.credentials import brokered

        if self._attester is None:
            raise Unavailable(f"{self.source} needs evidence, and this task has none")
        value, seconds = brokered.fetch(self.source, self.name, self._task, self._attester)
        self._ttl = min(self._ttl, seconds)
        return value

    def _from_command(self) -> Value:
        source, folder = self.source, self.source.folder or "/"
        output = sources.run(source.command, folder, self._search_path)
        try:
            return sources.checked(output, f"the output of {source}")
        except Unavailable:
            if source.revoke and (minted := output[: sources.LONGEST].strip()):  # Unusable here, but perhaps alive.
                with contextlib.suppress(Unavailable):
                    sources.hand_back(source.revoke, folder, self._search_path, Value(minted), REVOKE_SECONDS)
            raise

    def held(self) -> list[Value]:
        """Every secret that it has: its values, an OAuth client's secret, an AWS session token."""
        others = (self._client, self.aws.session_token if self.aws else None)
        return [*self.values.copy(), *filter(None, others)]

    def _expire(self, ttl: float) -> None:
        deadline = time.monotonic() + ttl
        while not self._woken.wait(min(deadline - time.monotonic(), 1)):  # Often, to notice a host that slept.
            if time.monotonic() >= deadline or time.time() >= self._ends_at:
                self.end("expired")

    def _keep_fresh(self) -> None:
        pause = 0.5
        while not self._woken.wait(min(max(self._renew_at - time.time(), 0.1), 5)):
            if time.time() < self._renew_at:
                continue
            try:
                with self._settling:  # So that the end waits for a token that is on its way, and revokes it too.
                    if self.ended:
                        return
                    self._obtain()
                    self._pay(only_lapsed=True)
                self._note("secret.renew", self.name, lease=self.id)
                pause = 0.5
            except ImmureError as error:
                self._note("secret.renew", self.name, lease=self.id, failed=error.message)
                self._renew_at, pause = time.time() + pause, min(pause * 2, 60)

    def variables(self) -> dict[str, str]:
        return {self.name: self.placeholder, **({AWS_KEY_ID: self.aws.placeholder_id} if self.aws else {})}

    def why_unusable(self) -> str | None:
        now = time.time()
        if self.ended or now >= self._ends_at:
            return {"revoked": "was revoked", "ended": "ended with its task"}.get(self.ended or "", "has expired")
        return "has a token that expired and could not be renewed" if now >= self._good_until else None

    def take(self, user: object, cut: Callable[[], None]) -> Value | None:
        """The value, for one request; None if the lease is over. Until `give_back`, its end calls `cut`."""
        with self._lock:
            if self.why_unusable():
                return None
            self._in_flight[user] = cut
            self._uses, self._last_use = self._uses + 1, time.time()
            if self._last_use - self._listed_at >= 1:
                self._list()
            return self.values[-1]

    def give_back(self, user: object) -> None:
        with self._lock:
            self._in_flight.pop(user, None)

    def _list(self) -> None:
        if self._listing:
            self._listed_at = time.time()
            last_use = inventory.timestamp(self._last_use) if self._uses else None
            self._listing.update(state=self.ended or "active", uses=self._uses, last_use=last_use)

    def end(self, why: str) -> str | None:
        """Stop every use at once, then revoke at the issuer. Returns why that is still owed, if it is."""
        with self._lock:
            is_first, self.ended = not self.ended, self.ended or why
            cuts = list(self._in_flight.values())
            self._in_flight.clear()
            self._list()
        self._woken.set()
        for cut in cuts:
            cut()
        if is_first:
            self._note("secret.end", self.name, lease=self.id, ended=why, uses=self._uses)
        with self._settling:
            if not self._debts:
                return None
            failure = self._pay(only_lapsed=False)
            self._note("secret.revoke", self.name, lease=self.id, **({"owed": failure} if failure else {}))
            return failure

    def _pay(self, *, only_lapsed: bool) -> str | None:
        for debt in reversed(self._debts.copy()):  # The newest has the longest to live.
            if debt.has_lapsed or not only_lapsed:
                try:
                    debt.pay()
                except Unavailable as error:
                    return error.message
                self._debts.remove(debt)
        return None

    def __repr__(self) -> str:
        return f"<Lease {self.id} of {self.name}>"


def _located(source: Source, search_path: str) -> Source:
    sources.require_script(source.revoke, source.folder or "/")
    commands = {name: argv for name in ("command", "revoke") if (argv := getattr(source, name))}
    located = {name: tuple(sources.locate(argv, source.folder or "/", search_path)) for name, argv in commands.items()}
    return msgspec.structs.replace(source, **located)


def _aws_key(secret: Secret) -> AwsKey:
    key_id = sources.read(secret.access_key_id or Stored(f"env:{AWS_KEY_ID}"))
    usual = Stored(f"env:{AWS_SESSION}") if not secret.access_key_id and os.environ.get(AWS_SESSION) else None
    session = sources.read(store) if (store := secret.session_token or usual) else None
    length = max(len(key_id.reveal()), 20)
    return AwsKey(key_id, session, _placeholder(length, "IMMU", string.ascii_uppercase + "234567"))
