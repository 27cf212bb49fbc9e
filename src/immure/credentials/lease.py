"""One secret, leased to one task: fetching, renewing and revoking its value.

The sandbox never sees the value. It gets a *placeholder*, a dummy string that immure replaces with the value in
requests to the secret's destinations.
"""

import collections
import contextlib
import itertools
import math
import os
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from immure.credentials import inventory, sources
from immure.credentials.placeholders import Placeholders
from immure.credentials.revocations import REVOKE_SECONDS, Revocation
from immure.credentials.sources import Unavailable, Value
from immure.errors import ImmureError
from immure.policy.sections.secrets import AWS_KEY_ID, AWS_SECRET, AWS_SESSION, Secret, Source

if TYPE_CHECKING:
    from immure.attest.attester import Attester

#: A function that adds an entry to the task's record, given an operation, a resource and details.
Note = Callable[..., None]

REMEMBERED_VALUES = 16


class AwsKey(NamedTuple):
    key_id: Value
    session_token: Value | None
    placeholder_id: str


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
        kept_home: str | None = None,
    ) -> None:
        """`search_path` is the PATH for the source's commands. Tasks with one `kept_home` share their placeholders."""
        self._placeholders = Placeholders(name, kept_home)
        self._attester = attester
        self._ttl = float(secret.ttl or math.inf)
        self.id = f"lease-{os.urandom(5).hex()}"
        self.name, self.secret, self._task, self._note = name, secret, task, note
        self.destinations = destinations
        self.source = _with_full_paths(secret.source, search_path)
        self._search_path = search_path
        #: Why the lease is over: "expired", "revoked" or "ended". It is None until then.
        self.ended: str | None = None
        self.aws: AwsKey | None = None
        self.placeholder = ""
        #: What the sandbox may know of the secret's account, by the name of its variable.
        self.details: dict[str, str] = {}
        #: The values so far, with the present one last. A server can still echo the earlier ones.
        self.values: collections.deque[Value] = collections.deque(maxlen=REMEMBERED_VALUES)
        self._client_secret: Value | None = None
        self._good_until = self._renew_at = self._ends_at = math.inf
        self._lock = threading.RLock()
        self._issuer_lock = threading.Lock()
        self._has_ended = threading.Event()
        self._in_flight: dict[object, Callable[[], None]] = {}
        self._revocations: list[Revocation] = []
        self._numbers = itertools.count(1)
        self._listing: inventory.Listing | None = None
        self._uses, self._listed_at, self._last_use = 0, 0.0, 0.0

    def begin(self) -> None:
        """Fetch or mint the value. Raises if there is none."""
        if self.name == AWS_SECRET:
            self.aws = _aws_key(self.secret, self._placeholders)
        self._client_secret = sources.read(self.source.client_secret) if self.source.client_secret else None
        self._listing = inventory.Listing(
            inventory.InventoryItem(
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
        # A login's tokens may differ in length, and its placeholder must not.
        length = 0 if self.source.login else len(self.values[-1].reveal())
        self.placeholder = self._placeholders.token(self.secret.placeholder, length, self.details)
        if (ttl := self._ttl) < math.inf:
            self._ends_at = time.time() + ttl
            self._listing.update(expires=inventory.timestamp(self._ends_at))
            threading.Thread(target=self._expire, args=(ttl,), name="immure-lease", daemon=True).start()
        if self._renew_at < math.inf:
            threading.Thread(target=self._renew, name="immure-lease", daemon=True).start()

    def _obtain(self) -> None:
        source = self.source
        began = time.time()
        seconds = math.inf
        if source.stored:
            value = sources.read(source.stored, self.name)
        elif source.broker:
            value = self._from_broker()
        elif self._client_secret:
            from immure.credentials import oauth

            value, seconds = oauth.mint(source, self._client_secret)
        else:
            value = self._from_command()
        if source.revoke or source.revocation_url:
            # Add a minute, because the issuer began counting the lifetime later than we did, and its clock may be slow.
            expires = time.time() + seconds + 60 if seconds < math.inf else None
            name = f"{self.id}.{next(self._numbers)}"
            revocation = Revocation(name, self._task, source, value, expires, self._client_secret, self._search_path)
            self._revocations.append(revocation)
        with self._lock:
            self.values.append(value)
            self._good_until = began + seconds
            self._renew_at = began + max(seconds / 2, seconds - 300)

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
            # The output is unusable here, but may still be a live token, so revoke it.
            if source.revoke and (minted := output[: sources.MAX_LENGTH].strip()):
                with contextlib.suppress(Unavailable):
                    sources.run_revoke(source.revoke, folder, self._search_path, Value(minted), REVOKE_SECONDS)
            raise

    def echoed(self) -> list[Value]:
        """Return the secrets that are replaced with the placeholder if a server sends them back."""
        return list(self.values.copy())

    def held(self) -> list[Value]:
        """Return every secret that the lease has: its values, an OAuth client's secret, an AWS session token."""
        others = (self._client_secret, self.aws.session_token if self.aws else None)
        return [*self.echoed(), *(value for value in others if value is not None)]

    def _expire(self, ttl: float) -> None:
        deadline = time.monotonic() + ttl
        # Wake every second, in case the host was suspended meanwhile.
        while not self._has_ended.wait(min(deadline - time.monotonic(), 1)):
            if time.monotonic() >= deadline or time.time() >= self._ends_at:
                self.end("expired")

    def _renew(self) -> None:
        pause = 0.5
        while not self._has_ended.wait(min(max(self._renew_at - time.time(), 0.1), 5)):
            if time.time() < self._renew_at:
                continue
            try:
                with self._issuer_lock:  # Makes `end` wait for a token that is being fetched, and revoke it too.
                    if self.ended:
                        return
                    self._obtain()
                    self._revoke(only_expired=True)
                self._note("secret.renew", self.name, lease=self.id)
                pause = 0.5
            except ImmureError as error:
                self._note("secret.renew", self.name, lease=self.id, failed=error.message)
                self._renew_at = time.time() + pause
                pause = min(pause * 2, 60)

    def variables(self) -> dict[str, str]:
        key_id = {AWS_KEY_ID: self.aws.placeholder_id} if self.aws else {}
        return {self.name: self.placeholder, **key_id, **self.details}

    def freshen(self) -> None:
        """Bring the value up to date before a request is decided. This may wait for the issuer."""

    def refused(self, value: Value) -> None:
        """Take note that a destination did not accept this value. This may wait for the issuer."""

    @property
    def remedy(self) -> str | None:
        """What the user can do about `why_unusable`."""
        return None

    def why_unusable(self) -> str | None:
        now = time.time()
        if self.ended or now >= self._ends_at:
            return {"revoked": "was revoked", "ended": "ended with its task"}.get(self.ended or "", "has expired")
        return "has a token that expired and could not be renewed" if now >= self._good_until else None

    def take(self, user: object, cut: Callable[[], None]) -> Value | None:
        """Return the value for one request, or None if the lease is over.

        If the lease ends before `give_back(user)`, `cut` is called to abort the request.
        """
        with self._lock:
            if self.why_unusable():
                return None
            self._in_flight[user] = cut
            self._uses = self._uses + 1
            self._last_use = time.time()
            if self._last_use - self._listed_at >= 1:
                self._update_listing()
            return self.values[-1]

    def give_back(self, user: object) -> None:
        with self._lock:
            self._in_flight.pop(user, None)

    def _cut_requests(self) -> None:
        with self._lock:
            cuts = list(self._in_flight.values())
            self._in_flight.clear()
        for cut in cuts:
            cut()

    def _update_listing(self) -> None:
        if self._listing:
            self._listed_at = time.time()
            last_use = inventory.timestamp(self._last_use) if self._uses else None
            self._listing.update(state=self.ended or "active", uses=self._uses, last_use=last_use)

    def end(self, why: str) -> str | None:
        """Stop every use at once, then revoke at the issuer. Returns why that failed, or None."""
        with self._lock:
            is_first = not self.ended
            self.ended = self.ended or why
            self._update_listing()
        self._has_ended.set()
        self._cut_requests()
        if is_first:
            self._note("secret.end", self.name, lease=self.id, ended=why, uses=self._uses)
        with self._issuer_lock:
            if not self._revocations:
                return None
            failure = self._revoke(only_expired=False)
            self._note("secret.revoke", self.name, lease=self.id, **({"owed": failure} if failure else {}))
            return failure

    def _revoke(self, *, only_expired: bool) -> str | None:
        for revocation in reversed(self._revocations.copy()):  # Newest first, since it stays valid longest.
            if revocation.has_expired or not only_expired:
                try:
                    revocation.revoke()
                except Unavailable as error:
                    return error.message
                self._revocations.remove(revocation)
        return None

    def __repr__(self) -> str:
        return f"<Lease {self.id} of {self.name}>"


def _with_full_paths(source: Source, search_path: str) -> Source:
    sources.require_script(source.revoke, source.folder or "/")
    commands = {name: argv for name in ("command", "revoke") if (argv := getattr(source, name))}
    located = {name: tuple(sources.locate(argv, source.folder or "/", search_path)) for name, argv in commands.items()}
    return msgspec.structs.replace(source, **located)


def _aws_key(secret: Secret, placeholders: Placeholders) -> AwsKey:
    key_id = sources.read(secret.access_key_id or secret.usual_store(AWS_KEY_ID), AWS_KEY_ID)
    session = None
    usual = secret.usual_store(AWS_SESSION)
    if secret.session_token:
        session = sources.read(secret.session_token, AWS_SESSION)
    elif not secret.access_key_id and sources.is_set(usual, AWS_SESSION):
        session = sources.read(usual, AWS_SESSION)
    return AwsKey(key_id, session, placeholders.aws_key_id(len(key_id.reveal())))
