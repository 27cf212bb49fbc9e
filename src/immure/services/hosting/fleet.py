"""Every sandbox that the server keeps, from its start to its time-out."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Coroutine
from typing import NamedTuple, TypeVar

from immure.policy import Policy
from immure.runtime.delegation import Tenant
from immure.runtime.features.registry import start_sandbox, start_task
from immure.runtime.sandbox import SandboxRuntime
from immure.runtime.task import StopOrder, TaskRuntime
from immure.services.hosting import network_options
from immure.services.hosting.accounts import Account, Accounts
from immure.services.hosting.hosted import HostedSandbox, SandboxOptions
from immure.services.web import Refusal

T = TypeVar("T")

_CHECK_INTERVAL, _CHECKS_PER_RELOAD = 0.2, 5


class StartRequest(NamedTuple):
    policy: Policy
    tenant: Tenant
    network: network_options.NetworkOptions
    options: SandboxOptions


class Fleet:
    def __init__(self, accounts: Accounts) -> None:
        self._accounts = accounts
        self.live: dict[str, HostedSandbox] = {}
        self._reservations: dict[HostedSandbox, contextlib.ExitStack] = {}
        self._opening: dict[TaskRuntime, Account] = {}
        self._starts: dict[object, asyncio.Task[HostedSandbox]] = {}
        self._tasks: set[asyncio.Task[object]] = set()
        self.is_closing = False
        self.started, self.seconds_starting = 0, 0.0

    async def start(self, account: Account, wanted: StartRequest, retry_key: str | None) -> HostedSandbox:
        """Start a sandbox. A client that repeats a `retry_key` gets the same one, for as long as it lasts."""
        name = account, retry_key or object()
        if name not in self._starts:  # In the background, so that no cancellation leaves a sandbox without an owner.
            self._starts[name] = self._in_background(self._start(account, wanted, name))
        return await asyncio.shield(self._starts[name])

    async def _start(self, account: Account, wanted: StartRequest, name: object) -> HostedSandbox:
        with contextlib.ExitStack() as reservation:
            reservation.callback(self._starts.pop, name)
            reservation.enter_context(account.sandboxes.using())
            reservation.enter_context(account.memory.using(wanted.policy.limits.memory or 0))
            async with account.starting:
                if self.is_closing:
                    raise Refusal(503, "the server is shutting down")
                began = time.monotonic()
                sandbox = await asyncio.to_thread(self._open, account, wanted)
            self.started, self.seconds_starting = self.started + 1, self.seconds_starting + time.monotonic() - began
            hosted = HostedSandbox(sandbox, account, wanted.options)
            self.live[hosted.id], self._reservations[hosted] = hosted, reservation.pop_all()
            return hosted

    def _open(self, account: Account, wanted: StartRequest) -> SandboxRuntime:
        """Start the task and its sandbox. This blocks, so it runs in a thread."""
        task = start_task(wanted.policy, tenant=wanted.tenant)
        self._opening[task] = account
        try:
            network_options.restrict(task, wanted.network)
            sandbox = start_sandbox(task)
            sandbox.init.never_wait()
            return sandbox
        except BaseException:
            task.close()
            raise
        finally:
            del self._opening[task]

    def _stop_unwanted_starts(self) -> None:
        """Stop the starts that no longer matter, since one may be waiting for a person or a registry."""
        for task, account in self._opening.copy().items():
            if not task.stopped and (self.is_closing or not self._accounts.is_valid(account)):
                task.order_stop(StopOrder("stopped", "the server's shutdown, or the revocation of its key"))
                task.abandon()

    def find(self, name: str) -> HostedSandbox | None:
        if hosted := self.live.get(name):
            self._check(hosted)
        return self.live.get(name)

    def of(self, account: Account) -> list[HostedSandbox]:
        return [each for each in self.live.values() if each.account is account and each.is_alive]

    def end(self, hosted: HostedSandbox, why: str) -> asyncio.Future[None]:
        """Remove a sandbox at once. The future is done when nothing of it runs and its record is sealed."""
        del self.live[hosted.id]
        if hosted.is_alive:
            hosted.task.note("sandbox.release", hosted.task.policy.isolation, why=why)
        return asyncio.shield(self._in_background(self._close(hosted)))

    async def _close(self, hosted: HostedSandbox) -> None:
        with self._reservations.pop(hosted):
            try:
                await asyncio.to_thread(hosted.task.close)
            except Exception:
                logging.getLogger("immure").exception("immure: task %s did not close cleanly", hosted.id)
            await hosted.release()

    def _in_background(self, work: Coroutine[object, None, T]) -> asyncio.Task[T]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def _check(self, hosted: HostedSandbox) -> None:
        if hosted.is_alive and not self._accounts.is_valid(hosted.account):
            hosted.task.order_stop(StopOrder("stopped", f"the revocation of the key `{hosted.account.key.id}`"))
            self.end(hosted, "its key was revoked")
        else:
            self._end_if_due(hosted)

    def _end_if_due(self, hosted: HostedSandbox) -> None:
        if not hosted.is_alive:
            self.end(hosted, "it has ended")
        elif time.monotonic() < hosted.deadline:
            return
        elif hosted.options.pauses_at_timeout and not hosted.is_paused:
            self._in_background(hosted.pause(keeps_processes=hosted.options.keeps_processes_at_timeout))
        else:
            self.end(hosted, "its time-out")

    async def maintain(self) -> None:
        """End the sandboxes that time out or lose their key, for as long as the server runs."""
        for count in itertools.count():
            await asyncio.sleep(_CHECK_INTERVAL)
            try:
                if count % _CHECKS_PER_RELOAD == 0:  # Two changes to the keys can share one folder timestamp.
                    self._accounts.keyring.reload()
                for hosted in list(self.live.values()):
                    self._check(hosted)
                self._stop_unwanted_starts()
            except OSError as error:
                logging.getLogger("immure").warning("immure: cannot read the keys: %s", error.strerror)
                for hosted in list(self.live.values()):  # Descriptors may be short, and this frees some.
                    self._end_if_due(hosted)

    async def close(self) -> None:
        self.is_closing = True
        while self.live or self._tasks:
            for hosted in list(self.live.values()):
                self.end(hosted, "the server's shutdown")
            await asyncio.gather(*self._tasks, return_exceptions=True)
