"""Every sandbox that the server keeps, from its start to its time-out."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Coroutine
from typing import NamedTuple, TypeVar

from immure.api.lifetime import Lifetime, StopOrder
from immure.api.lineage import Tenant
from immure.api.session import Session
from immure.policy import Policy
from immure.server import egress
from immure.server.accounts import Account, Accounts
from immure.server.hosted import Hosted, Terms
from immure.server.web import Refusal

T = TypeVar("T")

_ROUND, _ROUNDS_TO_RELOAD = 0.2, 5


class Order(NamedTuple):
    policy: Policy
    tenant: Tenant
    wishes: egress.Wishes
    terms: Terms


class Fleet:
    def __init__(self, accounts: Accounts) -> None:
        self._accounts = accounts
        self.live: dict[str, Hosted] = {}
        self._shares: dict[Hosted, contextlib.ExitStack] = {}
        self._opening: dict[Lifetime, Account] = {}
        self._starts: dict[object, asyncio.Task[Hosted]] = {}
        self._chores: set[asyncio.Task[object]] = set()
        self.is_closing = False
        self.started, self.seconds_starting = 0, 0.0

    async def start(self, account: Account, order: Order, ticket: str | None) -> Hosted:
        """A client that repeats a `ticket` gets the same sandbox, for as long as that lasts."""
        name = account, ticket or object()
        if name not in self._starts:  # A chore, so that no cancellation leaves a sandbox without an owner.
            self._starts[name] = self._chore(self._start(account, order, name))
        return await asyncio.shield(self._starts[name])

    async def _start(self, account: Account, order: Order, name: object) -> Hosted:
        with contextlib.ExitStack() as share:
            share.callback(self._starts.pop, name)
            share.enter_context(account.sandbox(order.policy.limits.memory or 0))
            async with account.starting:
                if self.is_closing:
                    raise Refusal(503, "the server is shutting down")
                began = time.monotonic()
                session = await asyncio.to_thread(self._open, account, order)
            self.started, self.seconds_starting = self.started + 1, self.seconds_starting + time.monotonic() - began
            hosted = Hosted(session, account, order.terms)
            self.live[hosted.id], self._shares[hosted] = hosted, share.pop_all()
            return hosted

    def _open(self, account: Account, order: Order) -> Session:
        """In a thread."""
        task = Lifetime(order.policy, tenant=order.tenant)
        self._opening[task] = account
        try:
            egress.restrict(task, order.wishes)
            (session := Session.open(task)).cell.never_wait()
            return session
        except BaseException:
            task.close()
            raise
        finally:
            del self._opening[task]

    def _stop_unwanted_starts(self) -> None:
        """One may be waiting for a person or a registry."""
        for task, account in self._opening.copy().items():
            if not task.stopped and (self.is_closing or not self._accounts.is_valid(account)):
                task.order_stop(StopOrder("stopped", "the server's shutdown, or the revocation of its key"))
                task.abandon()

    def find(self, name: str) -> Hosted | None:
        if hosted := self.live.get(name):
            self._look_after(hosted)
        return self.live.get(name)

    def of(self, account: Account) -> list[Hosted]:
        return [each for each in self.live.values() if each.account is account and each.is_alive]

    def end(self, hosted: Hosted, why: str) -> asyncio.Future[None]:
        """It is gone at once. The future is done when nothing of it runs and its record is sealed."""
        del self.live[hosted.id]
        if hosted.is_alive:
            hosted.task.note("sandbox.release", hosted.task.policy.isolation, why=why)
        return asyncio.shield(self._chore(self._close(hosted)))

    async def _close(self, hosted: Hosted) -> None:
        with self._shares.pop(hosted):
            try:
                await asyncio.to_thread(hosted.task.close)
            except Exception:
                logging.getLogger("immure").exception("immure: task %s did not close cleanly", hosted.id)
            await hosted.let_go()

    def _chore(self, work: Coroutine[object, None, T]) -> asyncio.Task[T]:
        self._chores.add(task := asyncio.create_task(work))
        task.add_done_callback(self._chores.discard)
        return task

    def _look_after(self, hosted: Hosted) -> None:
        if hosted.is_alive and not self._accounts.is_valid(hosted.account):
            hosted.task.order_stop(StopOrder("stopped", f"the revocation of the key `{hosted.account.key.id}`"))
            self.end(hosted, "its key was revoked")
        else:
            self._end_if_due(hosted)

    def _end_if_due(self, hosted: Hosted) -> None:
        if not hosted.is_alive:
            self.end(hosted, "it has ended")
        elif time.monotonic() < hosted.deadline:
            return
        elif hosted.terms.pauses_at_timeout and not hosted.is_paused:
            self._chore(hosted.pause(keeps_processes=hosted.terms.keeps_processes_at_timeout))
        else:
            self.end(hosted, "its time-out")

    async def keep(self) -> None:
        """For as long as the server runs."""
        for count in itertools.count():
            await asyncio.sleep(_ROUND)
            try:
                if count % _ROUNDS_TO_RELOAD == 0:  # Two changes can leave their folder with one time.
                    self._accounts.keyring.reload()
                for hosted in list(self.live.values()):
                    self._look_after(hosted)
                self._stop_unwanted_starts()
            except OSError as error:
                logging.getLogger("immure").warning("immure: cannot read the keys: %s", error.strerror)
                for hosted in list(self.live.values()):  # It may be descriptors that are short, and this frees some.
                    self._end_if_due(hosted)

    async def close(self) -> None:
        self.is_closing = True
        while self.live or self._chores:
            for hosted in list(self.live.values()):
                self.end(hosted, "the server's shutdown")
            await asyncio.gather(*self._chores, return_exceptions=True)
