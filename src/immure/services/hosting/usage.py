"""Sample what each hosted sandbox uses, and keep the last hour of it. An idle sandbox is not measured again."""

import asyncio
import logging
import math
import os
import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from immure.services.hosting.accounts import Account
from immure.services.hosting.fleet import Fleet
from immure.services.hosting.hosted import HostedSandbox
from immure.walls.limits.meter import Metering

#: The seconds between two samples, and the seconds for which they are kept.
INTERVAL, KEPT = 5, 3600


class Figures(NamedTuple):
    """One sample, in bytes. `cpu_percent` is of all the sandbox's cores, since the sample before."""

    cores: int
    cpu_percent: float
    memory: int
    memory_limit: int
    cache: int
    disk: int
    disk_limit: int


class _Span(msgspec.Struct):
    first: int
    last: int
    figures: Figures


class History:
    """A sandbox's samples, by their Unix times. Equal ones in a row take the room of one."""

    def __init__(self) -> None:
        self._spans: deque[_Span] = deque(maxlen=KEPT // INTERVAL)

    @property
    def latest(self) -> tuple[int, Figures] | None:
        return (self._spans[-1].last, self._spans[-1].figures) if self._spans else None

    def add(self, now: int, figures: Figures) -> None:
        """Add a sample, at the start of its interval. It replaces none, so one that comes too soon is dropped."""
        now -= now % INTERVAL
        span = self._spans[-1] if self._spans else None
        if span and now == span.last:
            return
        if span and span.figures == figures and now == span.last + INTERVAL:
            span.last = now
        else:
            self._spans.append(_Span(now, now, figures))

    def between(self, start: int, end: float) -> Iterator[tuple[int, Figures]]:
        """Yield the samples of the intervals that overlap a range."""
        newest = self._spans[-1].last if self._spans else 0
        start = max(start - start % INTERVAL, newest - KEPT + INTERVAL)
        for span in self._spans:
            for moment in range(max(span.first, start), int(min(span.last, end)) + 1, INTERVAL):
                yield moment, span.figures


class _Sampler:
    def __init__(self) -> None:
        self.history = History()
        self._lock = asyncio.Lock()
        #: When the wall that was last measured started, when it was measured, and its CPU time then.
        self._started = self._read_at = self._cpu_seconds = 0.0

    async def update(self, hosted: HostedSandbox) -> None:
        """Take this interval's sample, unless it has been taken."""
        async with self._lock:
            now, latest = int(time.time()), self.history.latest
            if hosted.is_paused or not hosted.loaded or (latest and 0 <= now - latest[0] < INTERVAL):
                return
            meter = hosted.sandbox.meter
            if latest and meter.started == self._started and meter.is_idle:
                self._read_at = time.monotonic()
                self.history.add(now, latest[1]._replace(cpu_percent=0.0))
            elif figures := await self._measure(hosted, meter):
                self.history.add(now, figures)

    async def _measure(self, hosted: HostedSandbox, meter: Metering) -> Figures | None:
        limits = hosted.sandbox.limits
        if not (used := await asyncio.to_thread(meter.consumption)):
            return None
        if meter.started != self._started:
            self._started, self._read_at, self._cpu_seconds = meter.started, meter.started, 0.0
        cores = math.ceil(limits.cpus.amount) if limits.cpus else os.cpu_count() or 1
        share = (used.cpu_seconds - self._cpu_seconds) / ((now := time.monotonic()) - self._read_at) / cores
        self._read_at, self._cpu_seconds = now, used.cpu_seconds
        percent = round(100 * min(max(share, 0.0), 1.0), 2)
        memory_limit, disk_limit = int(limits.memory.amount), int(limits.disk.amount)
        return Figures(cores, percent, used.memory, memory_limit, used.cache, used.disk, disk_limit)


class Usage:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._samplers: dict[str, _Sampler] = {}

    async def history(self, hosted: HostedSandbox) -> History:
        """Return a sandbox's history, up to the present."""
        sampler = self._samplers.get(hosted.id) or self._samplers.setdefault(hosted.id, _Sampler())
        await sampler.update(hosted)
        return sampler.history

    async def maintain(self) -> None:
        """Sample for as long as the server runs. A key whose sandboxes are slow to measure delays no other."""
        rounds: dict[Account, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                await asyncio.sleep(INTERVAL - time.time() % INTERVAL)
                live = self._fleet.live
                self._samplers = {name: sampler for name, sampler in self._samplers.items() if name in live}
                rounds = {account: task for account, task in rounds.items() if not task.done()}
                for account in {hosted.account for hosted in live.values()} - rounds.keys():
                    rounds[account] = group.create_task(self._sample(account))

    async def _sample(self, account: Account) -> None:
        for hosted in self._fleet.of(account):
            try:
                await self.history(hosted)
            except OSError:
                continue  # Descriptors are short, or it has just ended. The history gets a gap.
            except Exception:  # One sandbox's figures are not worth every tenant's server.
                logging.getLogger("immure").exception("immure: sandbox %s cannot be measured", hosted.id)
