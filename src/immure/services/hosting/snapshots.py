"""Tenants' snapshots and forks. A snapshot is a saved state (`runtime/saved`), and a fork starts from a brief one.

The state's metadata has a `Snapshot`, and the facts of the sandbox, which are encrypted since they have its variables.
"""

import asyncio
import contextlib
import functools
import json
import os
import time
from collections import Counter
from collections.abc import AsyncIterator, Collection

import msgspec

from immure.caching import cached_property
from immure.credentials.sealing import Seal
from immure.errors import ImmureError, SandboxGone
from immure.runtime.features.workspace import Workspace
from immure.runtime.sandbox import SandboxRuntime
from immure.runtime.saved import folders, saving
from immure.services import web
from immure.services.hosting import keys, opening
from immure.services.hosting.accounts import Account, Accounts
from immure.services.hosting.families import Families
from immure.services.hosting.fleet import Fleet
from immure.services.hosting.hosted import Facts, HostedSandbox, needs_resuming
from immure.services.hosting.library import DEFAULT_TAG
from immure.services.hosting.opening import StartRequest
from immure.services.hosting.pausing import log
from immure.services.hosting.templates import owner_of
from immure.services.web import Refusal
from immure.state import saved
from immure.steps import await_on

MAX_SNAPSHOTS = 1000
_SNAPSHOT, _FORK = "snapshot-", "fork-"
_INTERVAL = 1.0


class Snapshot(msgspec.Struct, kw_only=True):
    """It is stored, so a new field needs a default."""

    #: The name of its saved state, which no other snapshot ever has.
    state: str
    #: The name that its client chose, or else a random one.
    name: str
    tag: str
    is_named: bool
    #: The `owner_of` its key, and that key's name and digest.
    owner: str
    key: str
    digest: str
    sandbox: str
    family: str
    created: float

    @property
    def id(self) -> str:
        return f"{self.name}:{self.tag}"


class Snapshots:
    def __init__(self, accounts: Accounts, fleet: Fleet) -> None:
        self._accounts, self._fleet, self._families = accounts, fleet, Families()
        #: By the owner and then by the state's name: every snapshot that clients can find.
        self._listed: dict[str, dict[str, Snapshot]] = {}
        #: By the state's name: every snapshot that is on disk or is being made, and how many starts are using it.
        self._kept: dict[str, Snapshot] = {}
        self._users: Counter[str] = Counter()

    def open(self) -> None:
        """Take up the snapshots that earlier servers made, once the fleet is open."""
        self._fleet.pauser.opener.preparers.append(self._families.join)
        for name in saved.names_in():
            with contextlib.suppress(ImmureError):
                if name.startswith(_FORK) and (state := saved.load(name)) and "snapshot" in state.metadata:
                    folders.remove(name)  # A server was killed in the middle of a fork.
        self._take_up(_scan(())[1])

    @cached_property
    def _seal(self) -> Seal:
        return Seal(b"immure server snapshot")

    def of(self, account: Account) -> list[Snapshot]:
        return list(self._listed.get(owner_of(account.key), {}).values())

    def named(self, account: Account, reference: str) -> list[Snapshot]:
        """Return the snapshot NAME:TAG, or those of all tags for NAME."""
        return [each for each in self.of(account) if reference in (each.name, each.id)]

    def find(self, account: Account, reference: str) -> Snapshot | None:
        """Return the snapshot NAME:TAG, or that of the default tag for NAME."""
        found = self.named(account, reference if ":" in reference else f"{reference}:{DEFAULT_TAG}")
        return max(found, key=lambda each: each.created, default=None)

    async def make(self, hosted: HostedSandbox, name: str | None, tag: str) -> Snapshot:
        """Take a snapshot. It replaces any of the same name and tag, once it is whole."""
        account = hosted.account
        owned = sum(each.owner == owner_of(account.key) for each in self._kept.values())
        if owned >= MAX_SNAPSHOTS and not (name and self.named(account, f"{name}:{tag}")):
            raise Refusal(403, f"a key may have {MAX_SNAPSHOTS} snapshots; delete some")
        snapshot = await self._take(hosted, _SNAPSHOT, name, tag)
        self._listed.setdefault(snapshot.owner, {})[snapshot.state] = snapshot
        await self.remove(sorted(self.named(account, snapshot.id), key=lambda each: each.created)[:-1])
        return snapshot

    @contextlib.asynccontextmanager
    async def forking(self, hosted: HostedSandbox) -> AsyncIterator[StartRequest]:
        """Provide a request from which any number of forks of a sandbox can be started within the block."""
        snapshot = await self._take(hosted, _FORK, None, DEFAULT_TAG)
        try:
            yield await self._request(hosted.account, snapshot)
        finally:
            await self.remove([snapshot])

    @contextlib.asynccontextmanager
    async def using(self, account: Account, snapshot: Snapshot) -> AsyncIterator[StartRequest]:
        """Provide a request to start a sandbox from a snapshot, whose files stay for the block."""
        self._users[snapshot.state] += 1
        try:
            yield await self._request(account, snapshot)
        finally:
            self._users -= Counter([snapshot.state])
            if snapshot.state not in self._listed[snapshot.owner]:
                await self.remove([snapshot])

    async def _take(self, hosted: HostedSandbox, prefix: str, name: str | None, tag: str) -> Snapshot:
        key, unique = hosted.account.key, os.urandom(10).hex()
        snapshot = self._kept[prefix + unique] = Snapshot(
            state=prefix + unique,
            name=name or unique,
            tag=tag,
            is_named=bool(name),
            owner=owner_of(key),
            key=key.id,
            digest=key.digest,
            sandbox=hosted.id,
            family=hosted.options.family or hosted.id,
            created=time.time(),
        )
        try:
            await self._fleet.change(hosted, functools.partial(self._save, hosted, snapshot))
        except Exception as error:
            await self.remove([snapshot])
            if isinstance(error, SandboxGone):
                raise Refusal(404, error.message) from None
            raise
        return snapshot

    async def _save(self, hosted: HostedSandbox, snapshot: Snapshot) -> None:
        pauser = self._fleet.pauser
        if hosted.is_paused:
            raise needs_resuming()
        hosted.account.disk.require_room()
        if hosted.is_frozen or not hosted.loaded:
            await pauser.run(hosted)
        _require_own_files(hosted.sandbox)
        if snapshot.state.startswith(_FORK):
            await await_on(hosted.sandbox.permit_wall("sandbox.fork", checkpoint=snapshot.state))
        if not hosted.options.family:
            await asyncio.to_thread(self._families.found, hosted.task, snapshot.family)
            hosted.options.family = snapshot.family
        if hosted.is_stored:
            await pauser.write_facts(hosted)
        async with hosted.account.saving:
            snapshot.created = time.time()
            await asyncio.to_thread(self._write, hosted, snapshot)

    def _write(self, hosted: HostedSandbox, snapshot: Snapshot) -> None:
        facts = msgspec.structs.replace(opening.updated(hosted.facts, hosted.task), token="", made_key=None)
        sealed = self._seal.close(web.encoded(facts), snapshot.state.encode()).hex()
        saving.save(
            hosted.sandbox,
            snapshot.state,
            by="a fork" if snapshot.state.startswith(_FORK) else f"the snapshot `{snapshot.id}`",
            metadata={"snapshot": msgspec.to_builtins(snapshot), "facts": sealed},
            admit=lambda size: hosted.account.disk.charge(snapshot.state, size + len(sealed)),
        )

    async def _request(self, account: Account, snapshot: Snapshot) -> StartRequest:
        facts = await asyncio.to_thread(self._read_facts, snapshot)
        if facts.expires and snapshot.state.startswith(_SNAPSHOT):  # Its time limit does not run while it is stored.
            facts.expires += time.time() - snapshot.created
        return self._fleet.pauser.request_for(account, facts, snapshot.state)

    def _read_facts(self, snapshot: Snapshot) -> Facts:
        if (state := saved.load(snapshot.state)) is None:
            raise Refusal(404, f"the snapshot `{snapshot.id}` has been removed")
        with contextlib.suppress(ValueError, KeyError, TypeError):
            if content := self._seal.open(bytes.fromhex(state.metadata["facts"]), snapshot.state.encode()):
                return msgspec.convert(json.loads(content), Facts)
        raise saved.damaged(snapshot.state, "it has been altered, or was not saved with this state folder's key")

    async def remove(self, snapshots: Collection[Snapshot]) -> None:
        """Remove snapshots at once. The files of one that a sandbox is starting from stay until it has started."""
        for snapshot in snapshots:
            self._listed.get(snapshot.owner, {}).pop(snapshot.state, None)
        for snapshot in snapshots:
            if snapshot.state in self._kept and not self._users[snapshot.state]:
                try:
                    await asyncio.to_thread(_remove_files, snapshot.state)
                finally:  # If it is still on disk, the next scan takes it up again.
                    self._kept.pop(snapshot.state, None)
                    self._charge(snapshot, None)

    def _charge(self, snapshot: Snapshot, size: int | None) -> None:
        for account in self._accounts_of(snapshot.owner):
            account.disk.charge(snapshot.state, size, must=True)

    def _accounts_of(self, owner: str) -> list[Account]:
        tenants = [key for key in self._accounts.keyring.current().values() if key.role == "tenant"]
        return [self._accounts.authenticate(key.digest, "tenant") for key in tenants if owner_of(key) == owner]

    def _take_up(self, found: list[tuple[Snapshot, int]]) -> None:
        for snapshot, size in found:
            if snapshot.state not in self._kept:
                self._kept[snapshot.state] = self._listed.setdefault(snapshot.owner, {})[snapshot.state] = snapshot
                self._charge(snapshot, size)

    async def maintain(self) -> None:
        """Follow what other servers and the operator change on disk, and remove the snapshots of revoked keys."""
        while True:
            await asyncio.sleep(_INTERVAL)
            try:
                if not self._fleet.is_closing:
                    await self._maintain_once()
            except (ImmureError, OSError) as error:
                log.warning("immure: snapshots: %s", error)

    async def _maintain_once(self) -> None:
        listed = [each for owned in self._listed.values() for each in owned.values()]
        present, found = await asyncio.to_thread(_scan, set(self._kept))
        self._take_up(found)
        valid = self._accounts.keyring.current()
        lapsed = {(each.key, each.digest) for each in listed if each.digest not in valid}
        revoked = {digest for name, digest in lapsed if keys.is_revoked(name, digest)}
        await self.remove([each for each in listed if each.state not in present or each.digest in revoked])
        needed = {each.family for each in self._kept.values()}
        needed.update(each.options.family for each in self._fleet.live.values())
        await asyncio.to_thread(self._families.maintain, needed)


def _require_own_files(sandbox: SandboxRuntime) -> None:
    """Refuse a sandbox whose home or workspace would be shared with its copies, and not copied."""
    access = sandbox.feature(Workspace).layout.access
    if access.kept_home:
        raise web.unsupported("a snapshot or a fork of a sandbox whose template has a kept home")
    if (folder := access.workspace) and folder in access.grants and access.writes(folder) and not access.holds(folder):
        raise web.unsupported("a snapshot or a fork of a sandbox whose template has a live workspace")


def _scan(known: Collection[str]) -> tuple[set[str], list[tuple[Snapshot, int]]]:
    """Return the names of the snapshots' states, and each snapshot that is not `known`, with its size."""
    present = {name for name in saved.names_in() if name.startswith(_SNAPSHOT)}
    found = []
    for name in present.difference(known):
        with contextlib.suppress(ImmureError, KeyError, msgspec.ValidationError):  # `immure saved` tells of damage.
            state = saved.load(name)
            if state and (snapshot := msgspec.convert(state.metadata["snapshot"], Snapshot)).state == name:
                found.append((snapshot, state.size + len(state.metadata["facts"])))
    return present, found


def _remove_files(name: str) -> None:
    try:
        folders.remove(name)
    except ImmureError:
        if os.path.lexists(saved.path_of(name, saved.MANIFEST)):
            raise
