"""A login's file in the state folder. Every task shares it, and changes it only under its lock."""

import contextlib
import json
import math
import os
import time
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from immure import state
from immure.credentials import inventory
from immure.credentials.logins import provider
from immure.credentials.logins.provider import Refused, Tokens
from immure.credentials.sealing import Seal
from immure.credentials.sources import Unavailable, Value
from immure.errors import ImmureError
from immure.policy import schema
from immure.policy.sections.login_values import FOLDER
from immure.policy.sections.secrets import Source
from immure.state import locks, store

_PURPOSE = b"immure login 1"


class LoginFile(store.Versioned, kw_only=True):
    #: The `from` table with which it was made.
    source: dict[str, Any]
    created: str
    account: str
    #: "refreshing" is written before a refresh is asked for. "owed" is logged out, and not yet revoked at the provider.
    state: Literal["active", "refreshing", "revoked", "owed"] = "active"
    #: Why the state is "revoked".
    reason: str = ""
    #: A nonce, and the `Tokens` as JSON under AES-256-GCM.
    sealed: bytes = b""


class Ended(Unavailable):
    """There is no such login, or it can never work again."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(reason, fix=f"run `immure login {name}` on the host")


class StoredLogin:
    def __init__(self, name: str) -> None:
        self.name, self._path = str(name), store.path_of(FOLDER, name)

    def create(self, client: Source, tokens: Tokens) -> None:
        """Keep a new login, in the place of any earlier one with this name."""
        account = tokens.detail(client.account) if client.account else ""
        file = LoginFile(id=self.name, source=schema.to_plain(client), created=inventory.timestamp(), account=account)
        with self._locked():
            self._save(file, tokens)

    def content(self) -> bytes:
        """Return the file's bytes, by which to tell that it has changed."""
        try:
            with open(self._path, "rb") as file:
                return file.read()
        except FileNotFoundError:
            return b""
        except OSError as error:
            raise Unavailable(f"cannot read {self._path}: {error.strerror}") from None

    def is_logged_out(self) -> bool:
        file = store.load(self._path, LoginFile)
        return file is None or file.state == "owed"

    def read(self, client: Source) -> Tokens:
        """Return the tokens, if the login is in force and was made for this client."""
        return self._unseal(self._load_for(client))

    def refresh(self, client: Source, stale: Tokens) -> Tokens:
        """Return the tokens that follow `stale`. The provider is asked only if no other task has replaced those."""
        with self._locked():
            file = self._load_for(client)
            tokens = self._unseal(file)
            if tokens.obtained != stale.obtained:
                return tokens
            if "refresh_token" not in tokens.values:
                raise self._end(file, "its token has run out, and its provider gave no refresh token")
            # A provider may take a refresh token only once, so do not spend it if its successor could not be saved.
            store.save(self._path, msgspec.structs.replace(file, state="refreshing"), durable=True)
            try:
                tokens = provider.refresh(client, tokens)
            except Refused as refusal:
                if refusal.is_dead:
                    was_cut = file.state == "refreshing"
                    cause = "the answer to its last renewal was lost" if was_cut else "it was revoked or has run out"
                    raise self._end(file, f"{cause}: {refusal.message}") from None
                store.save(self._path, file, durable=False)
                raise
            self._save(msgspec.structs.replace(file, state="active"), tokens)
            return tokens

    def log_out(self) -> str | None:
        """End the login for every task, revoke it and remove it. Returns why it was not revoked, if it never can be.

        Raises `Unavailable` if trying again later could revoke it. It stays out of use meanwhile.
        """
        with self._locked():
            try:
                file = store.load(self._path, LoginFile)
                tokens = self._unseal(file) if file and file.state != "revoked" else None
            except ImmureError as error:
                os.unlink(self._path)
                return error.message
            problem = self._revoke(file, tokens) if file and tokens else None
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._path)
            return problem

    def _revoke(self, file: LoginFile, tokens: Tokens) -> str | None:
        client = schema.convert(file.source, Source, base="/", origin=self._path)
        if not client.revocation_url:
            return "it has no `revocation_url`"
        store.save(self._path, msgspec.structs.replace(file, state="owed"), durable=True)
        try:
            provider.revoke(client, tokens)
        except Refused as refusal:
            if refusal.may_pass:
                raise
            return refusal.message
        return None

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        deadline = time.monotonic() + 2 * provider.SECONDS

        def give_up_if_late() -> None:
            if time.monotonic() > deadline:
                raise Unavailable("another task is renewing it, and may be suspended", fix="resume or end that task")

        with locks.holding(
            os.path.join(state.ensure(FOLDER), f"{self.name}.lock"), create=True, on_wait=give_up_if_late
        ):
            yield

    def _load_for(self, client: Source) -> LoginFile:
        file = store.load(self._path, LoginFile)
        if file is None or file.state == "owed":
            raise Ended(self.name, "you are not logged in")
        if file.state == "revoked":
            raise Ended(self.name, file.reason)
        if (file.source.get("token_url"), file.source.get("client_id")) != (client.token_url, client.client_id):
            raise Ended(self.name, "it was made with another `token_url` or `client_id`")
        if not set(file.source.get("scopes", ())) <= set(client.scopes):
            raise Ended(self.name, "it was made with more `scopes` than this policy has")
        return file

    def _end(self, file: LoginFile, reason: str) -> Ended:
        store.save(self._path, msgspec.structs.replace(file, state="revoked", reason=reason, sealed=b""), durable=True)
        return Ended(self.name, reason)

    def _save(self, file: LoginFile, tokens: Tokens) -> None:
        values = {kind: value.reveal().decode() for kind, value in tokens.values.items()}
        content = {
            **tokens._asdict(),
            "values": values,
            "expires": tokens.expires if tokens.expires < math.inf else None,
        }
        sealed = Seal(_PURPOSE).close(json.dumps(content).encode(), self._context(file))
        store.save(self._path, msgspec.structs.replace(file, sealed=sealed), durable=True)

    def _unseal(self, file: LoginFile) -> Tokens:
        content = Seal(_PURPOSE).open(file.sealed, self._context(file))
        if content is None:
            raise Ended(self.name, "it cannot be unsealed: its file or the sealing key has changed")
        data = json.loads(content)
        values = {kind: Value(text.encode()) for kind, text in data["values"].items()}
        return Tokens(values, data["obtained"], data["expires"] or math.inf, data["details"])

    def _context(self, file: LoginFile) -> bytes:
        """Return the data that is authenticated with the tokens, so that an edited file cannot send them elsewhere."""
        return msgspec.json.encode([self.name, file.source], order="sorted")


def listed(damaged: list[ImmureError]) -> Iterator[inventory.InventoryItem]:
    """Yield an inventory item for each login. Unreadable files are added to `damaged`."""
    for file in store.load_all(FOLDER, LoginFile, damaged):
        account = f"{file.account} at " if file.account else ""
        yield inventory.InventoryItem(
            id=f"login-{file.id}",
            kind="login",
            name=file.id,
            source=account + str(file.source.get("token_url", "")).partition("?")[0],
            algorithm="bearer token",
            created=file.created,
            state="active" if file.state == "refreshing" else file.state,
        )
