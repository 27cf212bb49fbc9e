"""Find the paths that start to match one of the policy's hidden patterns while a sandbox runs."""

from __future__ import annotations

import collections
import contextlib
import os
import time

from immure.inside.core import linux
from immure.inside.files.patterns import Patterns

TYPE_CHECKING = False
if TYPE_CHECKING:
    from immure.inside.core.wire import Message

#: The mask of a watch on a folder for the names that appear in it.
NEW_NAMES = linux.IN_CREATE | linux.IN_MOVED_TO | linux.IN_ONLYDIR | linux.IN_DONT_FOLLOW
#: The user's other programs share the limit on inotify watches, and a workload can make any number of folders.
_MAX_WATCHES = 4096
#: This many folders are listed in one turn, so that the caller's other work never waits for a whole search.
_BATCH = 50
#: If some folder has no watch, searches repeat: at least this many seconds apart, using at most this share of the time.
_SEARCH_EVERY, _SEARCH_SHARE = 0.25, 0.1


class PatternWatch:
    def __init__(self, config: Message) -> None:
        """`config` has the `patterns`, the granted folders to search (`tops`), and those to leave out (`skipped`)."""
        self._patterns = Patterns(config["patterns"])
        self._tops: list[str] = [top for top in config["tops"] if self._patterns.may_match_in(top)]
        self._skipped = {*config["skipped"], *self._tops}
        #: The folders that are still to be listed. The shallowest come first, and so get the watches.
        self._waiting = collections.deque(self._tops)
        self._watches: dict[int, str] = {}
        #: Whether every folder has a watch. If not, searches are repeated.
        self._is_complete = True
        self._next_search, self._time_spent = 0.0, 0.0
        try:
            #: The inotify descriptor, readable when a name appears in a watched folder. -1 if inotify is unavailable.
            self.descriptor = linux.inotify_init()
        except OSError:
            self.descriptor, self._is_complete = -1, False

    def timeout(self) -> float | None:
        """Return the seconds until `search` is due, or None if it is not due until an inotify event arrives."""
        if self._waiting:
            return 0
        return None if self._is_complete else max(self._next_search - time.monotonic(), 0)

    def search_all(self) -> list[str]:
        found = []
        while self._waiting:
            found += self.search()
        return found

    def search(self) -> list[str]:
        """Go on with the search if it is due. Returns the paths that match."""
        began = time.monotonic()
        found = []
        if self.timeout() != 0:
            return []
        if not self._waiting:
            self._waiting.extend(self._tops)
        for _ in range(min(_BATCH, len(self._waiting))):
            folder = self._waiting.popleft()
            self._watch(folder)  # Watch before listing, so that no new name is missed.
            with contextlib.suppress(OSError):  # The folder has gone, or the workload cannot read it either.
                matches, folders = self._patterns.look_in(folder)
                found += matches
                self._waiting.extend(each for each in folders if each not in self._skipped)
        self._time_spent += time.monotonic() - began
        if not self._waiting:
            self._next_search = time.monotonic() + max(_SEARCH_EVERY, self._time_spent / _SEARCH_SHARE)
            self._time_spent = 0
        return found

    def _watch(self, folder: str) -> None:
        if self.descriptor < 0 or len(self._watches) >= _MAX_WATCHES:
            self._is_complete = False
            return
        try:
            self._watches[linux.inotify_add_watch(self.descriptor, folder, NEW_NAMES)] = folder
        except (FileNotFoundError, NotADirectoryError):
            return
        except OSError:
            self._is_complete = False

    def read_events(self) -> list[str]:
        """Return the new names that match. New folders wait for `search`."""
        found = []
        for watch, mask, name in linux.inotify_read(self.descriptor):
            if mask & linux.IN_Q_OVERFLOW:
                self._waiting.extend(self._tops)
            elif mask & linux.IN_IGNORED:
                self._watches.pop(watch, None)
            elif watch in self._watches:
                path = os.path.join(self._watches[watch], name)
                if self._patterns.hides(path, os.path.isdir):
                    found.append(path)
                elif mask & linux.IN_ISDIR and path not in self._skipped and self._patterns.may_match_in(path):
                    self._waiting.appendleft(path)
        return found
