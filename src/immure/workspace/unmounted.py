"""A wall without mounts cannot take anything out of a writable folder. What was asked for is then refused (G11)."""

import os
import stat
import time
from collections.abc import Collection, Iterable, Iterator

from immure.errors import HostUnsupported
from immure.policy import Policy
from immure.walls import paths
from immure.walls.view import Access

_FIX = "use `--isolation container`"
_MOST_CHECKED = 200_000
#: CLOCK_REALTIME_COARSE, from which files get their times. It lags by up to one tick.
_FILE_CLOCK = 5


def _refuse(what: str, fix: str) -> HostUnsupported:
    return HostUnsupported(f"the process wall cannot {what}", fix=f"{fix}, or {_FIX}")


class Unguarded:
    """The default guards, which are then only watched: a change is reported at the end."""

    def __init__(self, access: Access, policies: Iterable[Policy], hidden: list[str], fixed: Collection[str]) -> None:
        """It takes them out of `access`. `fixed` is what the host runs for the task, and `hidden` need not exist."""
        policies = list(policies)
        if access.held:
            raise _refuse("hold changes for review", "use `--workspace live`")
        if policies[0].python.preload:
            raise _refuse("preload modules", "leave out `preload`")
        writable = [path for path, writes in access.grants.items() if writes]
        asked = {os.path.realpath(path) for policy in policies for path in policy.files.hide}
        for path in sorted({*hidden, *access.hidden}):
            if holder := paths.enclosing(path, writable):
                raise _refuse(f"hide {path} within {holder}, which is writable", "move it out")
            if path in asked and paths.enclosing(path, access.grants) and not os.path.isfile(path):
                raise _refuse(f"hide the names in {path}, within a granted folder", "hide files one by one")
        named = {os.path.realpath(grant.path) for policy in policies for grant in policy.files.read}
        named.update(map(os.path.realpath, fixed), filter(None, [access.workspace]))
        within = (path for path, writes in access.grants.items() if not writes and paths.enclosing(path, writable))
        self._watched = list(within)
        for path in sorted(named.intersection(self._watched)):
            raise _refuse(f"keep {path} read-only within {paths.enclosing(path, writable)}", "move it out")
        #: Those that a container would replace by a copy without credentials.
        self.exposed = [path for path, text in access.copies.items() if text != paths.read_small(path)]
        self._watched += [path for path in access.copies if paths.enclosing(path, writable)]
        for path in self._watched:
            access.grants.pop(path, None)
        access.copies.clear()
        self._stamps = {path: paths.stamp(path) for path in self._watched}
        self._began = time.time_ns()
        while self._watched and 0 <= self._began - time.clock_gettime_ns(_FILE_CLOCK) < 50_000_000:
            time.sleep(0.0005)  # Or a change made at once would seem older than the start.

    def __bool__(self) -> bool:
        return bool(self._watched)

    def findings(self) -> dict[str, str]:
        """By change times, which no workload can set. Call it once nothing is running."""
        why = "was changed during the run, and programs on this machine run or trust it: check it first"
        return {changed: why for path in self._watched for changed in list(self._changed(path))[:20]}

    def _changed(self, top: str) -> Iterator[str]:
        if not os.path.isdir(top) or os.path.islink(top):
            yield from [top] * (paths.stamp(top) != self._stamps[top])
            return
        # A folder that is moved in brings files with old times, so it is named where none of its files is.
        waiting, folders = [top], set[str]()
        for count, path in enumerate(waiting):
            try:
                status = os.lstat(path)
                waiting += [f"{path}/{name}" for name in os.listdir(path)] if stat.S_ISDIR(status.st_mode) else []
            except OSError:
                yield path
                continue
            if count > _MOST_CHECKED:
                yield path
                return
            if status.st_ctime_ns > self._began and stat.S_ISDIR(status.st_mode):
                folders.add(path)
            elif status.st_ctime_ns > self._began:
                folders.discard(os.path.dirname(path))
                yield path
        yield from sorted(folders)
