"""Container walls that are built before they are asked for. Each serves one sandbox, and has run nothing before."""

import collections
import contextlib
import os
import select
import threading
import time
from collections.abc import Iterator

import msgspec

from immure import steps
from immure.errors import ImmureError
from immure.walls import launcher, paths
from immure.walls.container import Cell, leave_room_above
from immure.walls.limits import Settled
from immure.walls.plan import Bind, Mask, Plan, Redirect, Step

MOST = 256

# Building at once would take a core from the first command of the sandbox that has just started.
_DELAY = 0.01

#: All that a wall is built from. The variables and the time limit are told to init later.
_Kind = tuple[Plan, Settled]


class _Witness:
    """Says whether a wall that is built from now on would still be built the same."""

    def __init__(self, mounts: tuple[Step, ...], held: contextlib.ExitStack) -> None:
        binds = [step for step in mounts if isinstance(step, Bind)]
        covers = [step.target for step in mounts if isinstance(step, Mask | Redirect)]
        covers += [path for step in binds for path in (*step.pinned, *[step.target] * (not step.create))]
        self._table = select.poll()
        self._table.register(self._open("/proc/self/mountinfo", os.O_RDONLY, held), select.POLLPRI)
        # A mount goes with the name that it covers, even if that very file is then linked back.
        self._names = {path: self._open(path, os.O_PATH, held) for path in covers if not paths.within(path, "/proc")}
        self._files = {path: _identity(path) for path in (*self._names, *(step.source for step in binds))}

    def _open(self, path: str, flags: int, held: contextlib.ExitStack) -> int:
        held.callback(os.close, file := os.open(path, flags | os.O_NOFOLLOW))
        return file

    def holds(self) -> bool:
        return (
            not self._table.poll(0)
            and all(_identity(path) == known for path, known in self._files.items())
            and all(os.readlink(f"/proc/self/fd/{file}") == path for path, file in self._names.items())
        )


def _identity(path: str) -> tuple[int, int]:
    status = os.lstat(path)
    return status.st_dev, status.st_ino


class _Spare(Cell):
    def __init__(self, kind: _Kind) -> None:
        with contextlib.ExitStack() as held:
            self._witness = _Witness(kind[0].mounts, held)  # Before the clone copies the host's mounts.
            super().__init__()
            self.plan, self.limits = self.kind = kind
            held.callback(self.release)
            held.callback(self.end, "stopped")
            self._begin_confining()
            self.handles = self._await_ready()
            leave_room_above(max(self.handles.values()))
            self.held = held.pop_all()

    def is_sound(self, made_by: launcher.Launcher) -> bool:
        with contextlib.suppress(OSError):
            is_alive = not steps.ready_now(steps.Wait([self.handles["init"]], until=0))
            return self._launcher is made_by and is_alive and self._witness.holds()
        return False

    def discard(self) -> None:
        self.held.close()


class _Stock:
    """It follows the starts: each one orders a spare like itself, and the oldest make room."""

    def __init__(self) -> None:
        self.count = 0
        self.spares: list[_Spare] = []
        self._seen: collections.deque[_Kind] = collections.deque(maxlen=16)
        self._orders: collections.deque[tuple[float, _Kind]] = collections.deque(maxlen=MOST)
        self._lock, self._building = threading.Lock(), threading.Lock()
        self._is_served = False

    def take(self, kind: _Kind, made_by: launcher.Launcher) -> _Spare | None:
        while True:
            with self._lock:
                if (spare := next((each for each in self.spares if each.kind == kind), None)) is None:
                    return None
                self.spares.remove(spare)
            if spare.is_sound(made_by):
                return spare
            spare.discard()

    def order(self, kind: _Kind) -> None:
        """Not for the first of a kind: many plans have something of their own, and never come again."""
        with self._lock, contextlib.suppress(RuntimeError):
            if kind not in self._seen:
                self._seen.append(kind)
                return
            missing = max(self.count - len(self.spares) - len(self._orders), not self._orders)
            self._orders.extend([(time.monotonic() + _DELAY, kind)] * missing)
            if not self._is_served:
                threading.Thread(target=self._serve, name="immure-spares", daemon=True).start()
                self._is_served = True

    def _serve(self) -> None:
        while True:
            with self._lock:
                self._is_served = bool(self._orders)
                if not self._is_served:
                    return
                due, kind = self._orders[0]
            time.sleep(max(due - time.monotonic(), 0))
            with self._building:
                spare = None
                with contextlib.suppress(ImmureError, OSError):  # The start that wants it will say what is wrong.
                    spare = _Spare(kind) if self.count else None
                with self._lock:
                    self._orders.popleft()
                    self.spares += filter(None, [spare])
                self._trim()

    def grow(self, count: int) -> None:
        with self._building:
            self.count += count
            self._trim()

    def _trim(self) -> None:
        with self._lock:
            cut = max(len(self.spares) - self.count, 0)
            surplus, self.spares = self.spares[:cut], self.spares[cut:]
        for spare in surplus:
            spare.discard()


_stock = _Stock()


class PreparedCell(Cell):
    """It takes a spare's init where one fits its plan exactly, and otherwise starts as any other."""

    def __init__(self) -> None:
        super().__init__(is_warm=True)

    def find_init(self) -> None:
        """After `draw`."""
        self._kind = msgspec.structs.replace(self.plan, environment={}, seconds=None), self.limits
        # Building a wall writes to a kept home and to held changes, which only their own task may do.
        spare = None if self._kept else _stock.take(self._kind, self._launcher)
        if spare is None:
            # Of no other launcher: the limits were settled for this one's cgroups.
            unused, self._control = self._control, self._ask_for_init(self._launcher)
            leave_room_above(self._control.fileno())
            unused.close()
            return
        with spare.held:
            self._control, spare._control = spare._control, self._control
            self.handles, self._group, spare.handles, spare._group = spare.handles, spare._group, {}, None

    def described(self) -> dict[str, object]:
        return {"prepared": True} if self.handles else {}

    def confine(self) -> None:
        if self.handles:
            self.ask({"op": "settle", "environment": self.plan.environment, "seconds": self.plan.seconds}).close()
            self._watch()
        else:
            super().confine()
        if not self._kept:
            _stock.order(self._kind)


@contextlib.contextmanager
def keeping(count: int) -> Iterator[None]:
    stock = _stock
    stock.grow(count)
    try:
        yield
    finally:
        if stock is _stock:
            stock.grow(-count)


def are_kept() -> bool:
    return bool(_stock.count)


def _forget_after_fork() -> None:
    global _stock
    for spare in _stock.spares:  # `container` has disowned them already, so this ends nothing.
        spare.discard()
    _stock = _Stock()


os.register_at_fork(after_in_child=_forget_after_fork)
