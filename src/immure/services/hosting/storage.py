"""Keep the facts of saved sandboxes on disk. Their files are in saved states (`runtime/saved`).

Each is in server-sandboxes/RUN/ID.json, encrypted, since it has a token and variables. A server holds the lock of its
folder RUN for as long as it lives, and takes over from folders that are not locked. So no sandbox has two servers.
"""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterator

import msgspec

from immure import state
from immure.caching import cached_property
from immure.credentials.sealing import Seal
from immure.errors import ImmureError
from immure.runtime.housekeeping import remove_tree
from immure.runtime.saved import folders
from immure.services import web
from immure.services.hosting import keys
from immure.services.hosting.hosted import Facts
from immure.state import locks, saved, store

FOLDER = "server-sandboxes"


class _File(store.Versioned):
    #: The encrypted `Facts`, in hexadecimal.
    sealed: str


class Storage:
    """One server's share of the folder. Every method blocks."""

    def __init__(self) -> None:
        self._lock = contextlib.ExitStack()
        self._folder = ""
        #: Why each sandbox that has no server could not be taken over, by its file's name.
        self.problems: dict[str, str] = {}

    def open(self) -> None:
        saved.clear_remains(remove_tree)
        with locks.holding(state.ensure(FOLDER)):
            self._folder = state.ensure(FOLDER, os.urandom(6).hex())
            self._lock.enter_context(locks.holding(self._folder))

    def close(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            os.rmdir(self._folder)

    @cached_property
    def _seal(self) -> Seal:
        return Seal(b"immure server sandbox")

    def write(self, facts: Facts, folder: str | None = None) -> None:
        sealed = self._seal.close(web.encoded(facts), facts.id.encode())
        path = f"{folder or self._folder}/{facts.id}.json"
        store.save(path, _File(id=facts.id, sealed=sealed.hex()), durable=True)

    def remove(self, facts: Facts, folder: str | None = None) -> None:
        """Remove a sandbox's files, and then its facts, which are how a later server would find the files."""
        if os.path.lexists(saved.path_of(facts.saved_as, saved.MANIFEST)):
            folders.remove(facts.saved_as)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{folder or self._folder}/{facts.id}.json")

    def made_keys(self) -> list[str]:
        """Return the keys that earlier servers made and that still have sandboxes, the latest first."""
        found = sorted((facts for _, facts in self._unattended()), key=lambda each: each.started, reverse=True)
        return list(dict.fromkeys(facts.made_key for facts in found if facts.made_key))

    def take_over(self, is_known: Callable[[str], bool]) -> list[tuple[Facts, int]]:
        """Take the sandboxes that have no server and whose key's digest is known, each with its size on disk."""
        taken = []
        for folder, facts in self._unattended():
            with self._noting_problems(f"{facts.id}.json"):
                files = saved.load(facts.saved_as)
                if files is None or keys.is_revoked(facts.key, facts.digest) or _is_overdue(facts):
                    self.remove(facts, folder)
                    continue
                if facts.standing == "stale" or (facts.standing == "current" and facts.ends <= time.time()):
                    # Its client must not go on unawares with older files, nor lose them for the server's absence.
                    facts.standing, facts.ends = "paused", time.time() + facts.options.retention
                    with contextlib.suppress(ImmureError):  # On a full disk, the next server decides the same.
                        self.write(facts, folder)
                if not is_known(facts.digest):
                    raise ImmureError(f"this server lacks the key `{facts.key}` that made it")
                os.rename(f"{folder}/{facts.id}.json", f"{self._folder}/{facts.id}.json")
                taken.append((facts, files.size))
        return taken

    def _unattended(self) -> Iterator[tuple[str, Facts]]:
        """Yield the folder and the facts of each sandbox whose server has gone."""
        self.problems = {}
        with locks.holding(top := state.ensure(FOLDER)):
            for folder in (f"{top}/{name}" for name in os.listdir(top)):
                with contextlib.suppress(OSError), locks.holding(folder, wait=False):
                    for name in os.listdir(folder):
                        facts = None
                        with self._noting_problems(name):
                            facts = self._read(f"{folder}/{name}")
                        if facts:
                            yield folder, facts
                    os.rmdir(folder)

    def _read(self, path: str) -> Facts | None:
        if os.path.basename(path).startswith("."):  # The draft of a write that was cut short.
            os.unlink(path)
            return None
        if (file := store.load(path, _File)) is None:
            return None
        with contextlib.suppress(ValueError):
            if content := self._seal.open(bytes.fromhex(file.sealed), file.id.encode()):
                return msgspec.convert(json.loads(content), Facts)
        raise ImmureError(f"{path} is damaged, or was not written with this state folder's key")

    @contextlib.contextmanager
    def _noting_problems(self, name: str) -> Iterator[None]:
        try:
            yield
        except (ImmureError, OSError) as error:
            self.problems[name] = web.as_refusal(error).message


def _is_overdue(facts: Facts) -> bool:
    return facts.standing == "paused" and facts.ends <= time.time()
