"""Write waiting code once, and run it in a thread, in the background or on an event loop.

A `Steps` generator yields what it waits for and is sent the descriptors that became ready. An exception that
interrupts the wait (Ctrl-C, a cancelled await) is thrown into it, and it may go on waiting in order to clean up.
"""

import collections
import contextlib
import heapq
import itertools
import math
import os
import select
import sys
import threading
import time
from collections.abc import Callable, Collection, Generator, Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from immure.errors import name_shortage

if TYPE_CHECKING:
    import socket

T = TypeVar("T")


class Wait(NamedTuple):
    read: Collection[int] = ()
    write: Collection[int] = ()
    until: float = math.inf


Steps = Generator[Wait, Collection[int], T]

_LONGEST_NAP = 3600.0
_driver = threading.local()


def _seconds_until(until: float) -> float:
    return min(max(until - time.monotonic(), 0), _LONGEST_NAP)


def _events(wait: Wait) -> dict[int, int]:
    events = dict.fromkeys(wait.read, select.POLLIN)
    for descriptor in wait.write:
        events[descriptor] = events.get(descriptor, 0) | select.POLLOUT
    return events


def ready_now(wait: Wait) -> list[int]:
    """Block for one wait."""
    poll = select.poll()
    for descriptor, events in _events(wait).items():
        poll.register(descriptor, events)
    return [each for each, _ in poll.poll(None if wait.until == math.inf else _seconds_until(wait.until) * 1000)]


def block_on(steps: Steps[T]) -> T:
    """Run to the end in this thread."""
    was_blocking, _driver.blocks = is_blocking(), True
    try:
        wait = next(steps)
        while True:
            try:
                ready = ready_now(wait)
            except BaseException as interruption:
                wait = steps.throw(interruption)
            else:
                wait = steps.send(ready)
    except StopIteration as finished:
        result: T = finished.value
        return result
    except OSError as error:
        name_shortage(error)
        raise
    finally:
        _driver.blocks = was_blocking
        steps.close()  # Ctrl-C can land between two waits, and its traceback would keep the steps alive.


def is_blocking() -> bool:
    """Whether a wait by the steps that call this would hold up their thread, and so any event loop in it."""
    return getattr(_driver, "blocks", False)


async def await_on(steps: Steps[T]) -> T:
    """Run to the end on the current asyncio loop."""
    try:
        wait = next(steps)
        while True:
            try:
                await _sleep_through(wait)
            except GeneratorExit:
                steps.close()
                raise
            except BaseException as interruption:
                wait = steps.throw(interruption)
            else:
                wait = steps.send(ready_now(wait._replace(until=0)))
    except StopIteration as finished:
        result: T = finished.value
        return result
    except OSError as error:
        name_shortage(error)
        raise


async def _sleep_through(wait: Wait) -> None:
    import asyncio

    loop = asyncio.get_running_loop()
    woken = asyncio.Event()
    timer = loop.call_later(_seconds_until(wait.until), woken.set)
    for descriptor in wait.read:
        loop.add_reader(descriptor, woken.set)
    for descriptor in wait.write:
        loop.add_writer(descriptor, woken.set)
    try:
        await woken.wait()
    finally:
        timer.cancel()
        for descriptor in wait.read:
            loop.remove_reader(descriptor)
        for descriptor in wait.write:
            loop.remove_writer(descriptor)


class Bell:
    """Wakes any number of `Steps`, from any thread."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._listeners: set[int] = set()

    def ring(self) -> None:
        with self._lock:
            for listener in self._listeners:
                os.eventfd_write(listener, 1)

    @contextlib.contextmanager
    def listening(self) -> Iterator[int]:
        """A descriptor that is readable after a ring, until `hush`."""
        listener = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        with self._lock:
            self._listeners.add(listener)
        try:
            yield listener
        finally:
            with self._lock:
                self._listeners.remove(listener)
            os.close(listener)

    @staticmethod
    def hush(listener: int) -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(listener)


def accepting(
    listener: "socket.socket", bell: Bell, is_over: Callable[[], bool], take: "Callable[[socket.socket], None]"
) -> Steps[None]:
    """Give `take` each connection, until the bell rings and it is over. It owns the listener."""
    listener.setblocking(False)
    with listener, bell.listening() as rung:
        while not is_over():
            yield Wait((listener.fileno(), rung))
            try:
                take(listener.accept()[0])
            except (BlockingIOError, ConnectionError):
                continue
            except (OSError, RuntimeError):  # Out of descriptors or threads: the next waits in the kernel's queue.
                yield Wait((rung,), until=time.monotonic() + 0.1)


class _Background:
    """The one thread that runs every sandbox's timers, watchers and unattended output."""

    def __init__(self) -> None:
        self._poll = select.epoll()
        self._door = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._poll.register(self._door, select.POLLIN)
        self._arrivals: collections.deque[tuple[Steps[None], Wait]] = collections.deque()
        self._waits: dict[Steps[None], Wait] = {}
        self._owners: dict[int, Steps[None]] = {}
        self._timers: list[tuple[float, int, Steps[None]]] = []
        self._order = itertools.count()
        threading.Thread(target=self._serve, name="immure", daemon=True).start()

    def add(self, steps: Steps[None], wait: Wait) -> None:
        self._arrivals.append((steps, wait))
        os.eventfd_write(self._door, 1)

    def _serve(self) -> None:
        while True:
            due: dict[Steps[None], list[int]] = {}
            for descriptor, _ in self._poll.poll(_seconds_until(self._timers[0][0]) if self._timers else -1):
                if descriptor == self._door:
                    os.eventfd_read(self._door)
                else:
                    due.setdefault(self._owners[descriptor], []).append(descriptor)
            now = time.monotonic()
            while self._timers and self._timers[0][0] <= now:
                until, _, steps = heapq.heappop(self._timers)
                if steps in self._waits and self._waits[steps].until == until:
                    due.setdefault(steps, [])
            for steps, ready in due.items():
                self._advance(steps, ready)
            while self._arrivals:
                steps, first = self._arrivals.popleft()
                self._advance(steps, [], first)

    def _advance(self, steps: Steps[None], ready: list[int], first: Wait | None = None) -> None:
        before = self._waits.pop(steps, Wait())
        for descriptor in _events(before):
            if self._owners.pop(descriptor, None):
                self._poll.unregister(descriptor)
        try:
            wait = self._waits[steps] = first or steps.send(ready)
            for descriptor, events in _events(wait).items():
                self._poll.register(descriptor, events)
                self._owners[descriptor] = steps
        except StopIteration:
            return
        except Exception:  # One sandbox's fault must not stop the others' limits.
            sys.excepthook(*sys.exc_info())
            return
        if wait.until != math.inf and (wait.until != before.until or not ready):
            heapq.heappush(self._timers, (wait.until, next(self._order), steps))
        if len(self._timers) > 2 * len(self._waits) + 64:
            self._timers = [timer for timer in self._timers if timer[2] in self._waits]
            heapq.heapify(self._timers)


_background: _Background | None = None
_starting = threading.Lock()
_inherited: list[object] = []


def in_background(steps: Steps[None]) -> None:
    """Run to the end on immure's own thread. The steps must own the descriptors that they wait for.

    Up to their first wait they run here, so that the caller hears if they cannot begin.
    """
    global _background
    with _starting:
        _background = _background or _Background()
    if wait := next(steps, None):
        _background.add(steps, wait)


def _forget_after_fork() -> None:
    global _background, _starting
    _inherited.append(_background)  # Collecting it would run the parent's clean-up in this process.
    _background, _starting = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
