"""What a site must not forget at a restart: its spending, what tasks have left running, and its emergency stop."""

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Iterator

import msgspec

from immure.errors import ImmureError
from immure.gate import Layer
from immure.record import state, store
from immure.tools import budgets

FOLDER = "devices"


class Kept(store.Filed, kw_only=True):
    #: When it was written, on both clocks, and in which boot.
    boot: str = ""
    monotonic: float = 0
    wall: float = 0
    spent: dict[str, budgets.Spent] = msgspec.field(default_factory=dict)
    #: For each thing, the seconds for which its last command could still take effect.
    unsettled: dict[str, float] = msgspec.field(default_factory=dict)
    #: For each action since its thing was safe, the session that last commanded it. A stop has the thing's own name.
    running: dict[str, str] = msgspec.field(default_factory=dict)


class Stop(store.Filed, kw_only=True):
    by: str
    reason: str
    time: float


def _folder(site: str) -> str:
    return os.path.join(state.folder(), FOLDER, site)


def _boot() -> str:
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
    return os.urandom(8).hex()


def _write(path: str, value: object, *, replace: bool = True) -> None:
    """It outlasts a power cut."""
    store.write(path, msgspec.json.encode(value, enc_hook=str), durable=True, replace=replace)
    folder = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


class Latch:
    """A file, so that it can be set and cleared whether or not the gateway runs."""

    def __init__(self, site: str) -> None:
        self._site, self._path = site, os.path.join(_folder(site), "stop.json")
        if not os.path.isdir(_folder(site)):
            problem = f"the site `{site}` has never been served from {state.folder()}"
            raise ImmureError(problem, fix="run this as the gateway's user, with its IMMURE_HOME")

    def why(self) -> str | None:
        """None unless it is set. A file that cannot be read counts as set."""
        try:
            stop = store.load(self._path, Stop)
        except ImmureError as error:
            return error.message
        return f"set by {stop.by}{': ' * bool(stop.reason)}{stop.reason}" if stop else None

    def set(self, by: str, reason: str) -> None:
        """The first cause stands. On a full disk, an empty file does as well."""
        try:
            _write(self._path, Stop(id=self._site, by=by, reason=reason, time=time.time()), replace=False)
        except (ImmureError, UnicodeError):
            os.close(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600))

    def clear(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path)


@contextlib.contextmanager
def sole_use(site: str) -> Iterator[None]:
    with open(os.path.join(state.ensure(FOLDER, site), "lock"), "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ImmureError(f"a gateway for the site `{site}` is running already") from None
        yield


class Ledger:
    def __init__(self, site: str, layer: Layer, lock: threading.RLock) -> None:
        """`layer` has the site's budgets, and `lock` is the one under which they are charged."""
        self._layer, self.lock, self._path = layer, lock, os.path.join(_folder(site), "ledger.json")
        self._boot, now = _boot(), time.monotonic()
        kept = store.load(self._path, Kept) or Kept(id=site)
        # Within one boot, no change of the clock can open a window early.
        passed = max(now - kept.monotonic if kept.boot == self._boot else time.time() - kept.wall, 0)
        self._site = site
        #: That of actions that the file no longer has, in case they come back.
        self._others = {tool: each.older_by(passed) for tool, each in kept.spent.items()}
        self._loaded_at = now
        budgets.restore(layer, self._others, now)
        #: On the monotonic clock. A reading from before then may not show the thing's last command.
        self.settles = {thing: now + seconds - passed for thing, seconds in kept.unsettled.items()}
        self.running = kept.running

    def save(self) -> None:
        with self.lock:
            now = time.monotonic()
            spent = {tool: each.older_by(now - self._loaded_at) for tool, each in self._others.items()}
            spent |= budgets.spending(self._layer, now)
            unsettled = {thing: until - now for thing, until in self.settles.items() if until > now}
            clocks = {"boot": self._boot, "monotonic": now, "wall": time.time()}
            _write(self._path, Kept(id=self._site, spent=spent, unsettled=unsettled, running=self.running, **clocks))  # type: ignore[arg-type]
