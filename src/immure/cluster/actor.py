"""The Ray actor on each node: it passes calls to a `Host`, and ends with its driver.

It is detached. Ray would kill any other as soon as its driver died, with no time to revoke a lease or seal a record.
"""

import asyncio
import concurrent.futures
import contextlib
import glob
import os
import pickle
import threading
import time
from typing import Any

import ray

from immure.cluster.capacity import Room
from immure.cluster.hosting import Host
from immure.errors import ImmureError

#: Seconds for the driver to make its first calls in, and for sandboxes to close in once it has gone.
_TETHER_WITHIN, _CLOSE_WITHIN = 120.0, 15.0
_LOOK_EVERY = 5.0
#: A start or an apply holds one for as long as its question waits.
_THREADS = 1024


class Node:
    def __init__(self, node: str, capacity: Room, drivers_node: str) -> None:
        self._place = node, capacity
        self._host: Host | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._calls: dict[int, asyncio.Task[object]] = {}
        self._cancelled_early: set[int] = set()
        self._is_tethered, self._is_orphaned = threading.Event(), threading.Event()
        threading.Thread(target=self._watch, args=(drivers_node,), name="immure-driver", daemon=True).start()

    async def never(self) -> None:
        await asyncio.Event().wait()

    async def tether(self, promises: list[Any]) -> None:
        """The driver owns the result of `never`, so waiting for that ends only when the driver does."""
        self._is_tethered.set()
        try:
            await promises[0]
        finally:
            self._is_orphaned.set()

    async def call(self, number: int, method: str, payload: bytes) -> bytes:
        """Exceptions go back as values, which Ray neither wraps nor retries."""
        if number in self._cancelled_early:
            self._cancelled_early.remove(number)
            return pickle.dumps((None, ImmureError("the call was interrupted")))
        self._calls[number] = asyncio.create_task(self._perform(method, payload))
        try:
            return pickle.dumps((await self._calls[number], None))
        except asyncio.CancelledError:
            return pickle.dumps((None, ImmureError("the call was interrupted")))
        except Exception as error:
            return _packed(error)
        finally:
            del self._calls[number]

    async def cancel(self, number: int) -> None:
        if number in self._calls:
            self._calls[number].cancel()
        else:  # Ray may deliver the two in either order.
            self._cancelled_early.add(number)

    async def _perform(self, method: str, payload: bytes) -> object:
        if self._host is None:
            self._loop = asyncio.get_running_loop()
            self._loop.set_default_executor(concurrent.futures.ThreadPoolExecutor(_THREADS))
            self._host = Host(*self._place, _rays_own_files())
        arguments, options = pickle.loads(payload)
        return await getattr(self._host, method)(*arguments, **options)

    def _watch(self, drivers_node: str) -> None:
        """In a thread, so that a loop that is stuck keeps nothing alive. Every sandbox dies with this process."""
        deadline = time.monotonic() + _TETHER_WITHIN
        try:
            while not self._is_orphaned.wait(_LOOK_EVERY):
                is_late = not self._is_tethered.is_set() and time.monotonic() > deadline
                # A machine that loses its power closes no connection.
                if is_late or not any(each["Alive"] for each in ray.nodes() if each["NodeID"] == drivers_node):
                    break
        finally:
            with contextlib.suppress(Exception):
                if self._host and self._loop:
                    asyncio.run_coroutine_threadsafe(self._host.shut(), self._loop).result(_CLOSE_WITHIN)
            os._exit(0)


def _packed(error: Exception) -> bytes:
    try:
        pickle.loads(packed := pickle.dumps((None, error)))
    except Exception:
        return pickle.dumps((None, ImmureError(f"the node failed with {type(error).__name__}: {error}")))
    return packed


def _rays_own_files() -> list[str]:
    """Whoever reads the token, or reaches a socket in a session's folder, can run code on every node."""
    session = ray._private.worker.global_worker.node.get_session_dir_path()
    sessions = glob.glob(os.path.join(glob.escape(os.path.dirname(session)), "session_[0-9]*"))
    named = [os.environ.get(name) for name in ("RAY_AUTH_TOKEN_PATH", "RAY_TLS_SERVER_KEY")]
    found = (session, *sessions, os.path.expanduser("~/.ray"), *named)
    return sorted({os.path.abspath(path) for path in found if path and os.path.exists(path)})
