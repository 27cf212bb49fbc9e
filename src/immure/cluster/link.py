"""The driver's end of one node's actor. No call is ever sent twice, and a link that has failed stays failed."""

import concurrent.futures
import contextlib
import itertools
import os
import pickle
import threading
import time
from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from immure import __version__
from immure.cluster.actor import Node
from immure.cluster.capacity import Room, total
from immure.cluster.questions import Inbox
from immure.errors import HostUnsupported, ImmureError, SandboxGone
from immure.record.signing import PublicKey

_LOOK_AGAIN = 0.5
_START_WITHIN, _SEAL_WITHIN = 100.0, 5.0
# A call that had to queue might be the very one that ends those before it.
_CALLS_AT_ONCE = 1_000_000

Reply = concurrent.futures.Future[bytes]


def new_key() -> str:
    return os.urandom(8).hex()


class Link:
    def __init__(self, node: str, address: str, capacity: Room, on_change: Callable[[], None]) -> None:
        self.node, self.address, self.capacity = node, address, capacity
        #: What the node signs with, as it said when its actor started.
        self.keys: list[PublicKey] = []
        #: What this driver's sandboxes have reserved, by key, and what all other drivers' have.
        self.claims: dict[str, Room] = {}
        self.others = Room()
        self.tasks: list[str] = []
        #: Completes "the node ...".
        self.lost: str | None = None
        self.born = time.monotonic()
        self.inbox = Inbox(lambda question, approval: self.send("answer", question, approval))
        self._on_change, self._numbers, self._pid = on_change, itertools.count(), os.getpid()
        self._sending = threading.RLock()
        self._actor: Any = None
        self._thread = threading.Thread(target=self._serve, name="immure-node", daemon=True)
        self._thread.start()

    @property
    def is_ready(self) -> bool:
        return bool(self.keys) and not self.lost

    @property
    def used(self) -> Room:
        return total([self.others, *self.claims.values()])

    def free(self, *keys: str) -> None:
        for key in keys:
            self.claims.pop(key, None)
        self._on_change()

    def call(self, method: str, /, *arguments: object, **options: object) -> Any:
        """An interruption cancels it on the node, and is raised once that has taken effect."""
        number = next(self._numbers)
        future = None
        try:
            future = self._begin(number, method, arguments, options)
            reply = self._reply(future)
        except SandboxGone:
            raise
        except BaseException:
            with contextlib.suppress(SandboxGone):
                self._submit("cancel", number)
                if future:
                    self._reply(future)
            raise
        return _unpacked(reply)

    def call_uncancelled(self, method: str, /, *arguments: object, **options: object) -> Any:
        """An interruption leaves it running."""
        return _unpacked(self._reply(self._begin(next(self._numbers), method, arguments, options)))

    def send(self, method: str, /, *arguments: object) -> None:
        """For what no longer matters if the node has gone."""
        with contextlib.suppress(SandboxGone):
            self._begin(next(self._numbers), method, arguments, {})

    def lose(self, how: str) -> None:
        with self._sending:
            self.lost = self.lost or how
        self._on_change()

    def join(self) -> None:
        self._thread.join()

    def _begin(self, number: int, method: str, arguments: object, options: object) -> Reply:
        return self._submit("call", number, method, pickle.dumps((arguments, options)))[1]

    def _submit(self, name: str, *arguments: object) -> tuple[object, Reply]:
        self._require_alive()  # Before the lock, which a fork may have copied while it was held.
        with self._sending:
            self._require_alive()
            reference = getattr(self._actor, name).remote(*arguments)
            return reference, reference.future()

    def _require_alive(self) -> None:
        if os.getpid() != self._pid:
            raise SandboxGone("the cluster belongs to the process that this one was forked from")
        if not self.lost and not ray.is_initialized():  # Any call would now make Ray start a head.
            self.lose("was left when this process disconnected from Ray")
        if self.lost:
            raise SandboxGone(f"the sandbox has ended: its node {self.address} {self.lost}")

    def _reply(self, future: Reply, deadline: float = float("inf")) -> bytes:
        while not concurrent.futures.wait([future], _LOOK_AGAIN).done:
            if time.monotonic() > deadline:
                self.lose("did not answer in time")
            self._require_alive()
        if error := future.exception():
            said = str(error).strip().rpartition("\n")[2]
            self.lose(f"was lost ({type(error).__name__}: {said})")
            self._require_alive()
        return future.result()

    def _serve(self) -> None:
        try:
            self._start()
            while True:
                letters, self.others = self.call_uncancelled("news")
                for letter in letters:
                    self.inbox.deliver(*letter)
                self._on_change()
        except Exception as error:
            self.lose(f"cannot be used: {error}")
        finally:
            self.inbox.withdraw_all()
            if self._actor is not None and ray.is_initialized():
                # It may only have been out of reach, and what was reported as gone must not run on.
                with contextlib.suppress(ray.exceptions.RayError):
                    sealing = self._actor.call.remote(next(self._numbers), "shut", pickle.dumps(((), {})))
                    ray.wait([sealing], timeout=_SEAL_WITHIN)
                    ray.kill(self._actor)

    def _start(self) -> None:
        self._require_alive()
        self._actor = ray.remote(
            num_cpus=0,
            max_restarts=0,
            max_task_retries=0,
            max_concurrency=_CALLS_AT_ONCE,
            lifetime="detached",
            enable_task_events=False,
            scheduling_strategy=NodeAffinitySchedulingStrategy(self.node, soft=False),
        )(Node).remote(self.node, self.capacity, ray.get_runtime_context().get_node_id())
        self._promise, _ = self._submit("never")
        self._submit("tether", [self._promise])
        hello = self._begin(next(self._numbers), "hello", (), {})
        version, keys, self.others = _unpacked(self._reply(hello, self.born + _START_WITHIN))
        if version != __version__:
            raise HostUnsupported(f"it has immure {version}, and the driver has {__version__}")
        self.keys = [PublicKey.read(key) for key in keys]
        if not self.keys:
            raise ImmureError("it has no key to sign records with")
        self._on_change()


def _unpacked(reply: bytes) -> Any:
    value, error = pickle.loads(reply)
    if error is not None:
        raise error
    return value
