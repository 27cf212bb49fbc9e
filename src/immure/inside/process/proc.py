"""/proc as the workload sees it. Landlock rules cannot name future processes, so init opens their files for it."""

from __future__ import annotations

import contextlib
import errno
import os

from immure.inside.core import descendants, linux
from immure.inside.core.calls import CONTINUE, Descriptor, refuse
from immure.inside.process.describing import answer_readlink
from immure.inside.process.view import process_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from immure.inside.core.calls import SystemCall
    from immure.inside.process.view import View

#: The /proc files that a process may read about the workload's other processes and their threads. `mem`, `environ` and
#: `maps` are left out, since some of those processes are forks of init.
_ABOUT_OTHERS = (
    *("task", "children", "stat", "statm", "status", "cmdline", "comm", "wchan", "cgroup", "io", "limits"),
    *("oom_score", "oom_score_adj", "smaps_rollup"),
)
_BENEATH = linux.RESOLVE_NO_SYMLINKS | linux.RESOLVE_BENEATH


class ProcFiles:
    def __init__(self, view: View, process_list: str) -> None:
        """`process_list` is the folder that is listed in place of /proc."""
        self._view = view
        self._list = linux.open_real_folder(process_list)

    def open(self, call: SystemCall, real: str, flags: int) -> int | Descriptor:
        """Open /proc, or a file about one of the workload's processes. Returns CONTINUE for anything else."""
        _, top, *names = real.rstrip("/").split("/")
        if top != "proc" or flags & (os.O_ACCMODE | os.O_CREAT | os.O_TRUNC):
            return CONTINUE
        if not names:
            return Descriptor(self._open_list(), closes_on_exec=bool(flags & os.O_CLOEXEC))
        if not names[0].isdigit():
            return CONTINUE
        entry = call.keep(os.open(f"/proc/{names[0]}", os.O_PATH))  # Before the checks, since the pid could be reused.
        if int(names[0]) == process_of(call.pid):
            call.listener.require_waiting(call)
        elif not _is_shown_to_others(names[1:]) or not descendants.is_descendant(int(names[0]), os.getpid()):
            return CONTINUE
        try:
            file = linux.openat2(entry, "/".join(names[1:]) or ".", flags & os.O_DIRECTORY, _BENEATH)
        except OSError as error:
            if error.errno == errno.ELOOP:  # It leads to an open file, which Landlock judges.
                return CONTINUE
            raise
        return Descriptor(file, closes_on_exec=bool(flags & os.O_CLOEXEC))

    def _open_list(self) -> int:
        """Open the folder that is listed in place of /proc, with an empty subfolder for each workload process."""
        folder = os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=self._list)
        living = {str(pid) for pid in descendants.descendants(os.getpid())}
        listed = set(os.listdir(folder))
        for name in living ^ listed:
            with contextlib.suppress(OSError):  # The workload can write there too.
                (os.mkdir if name in living else os.rmdir)(name, dir_fd=folder)
        return folder

    def open_file_named(self, call: SystemCall, real: str) -> str | None:
        """Return the host's path of what a link such as /proc/self/fd/1 or /proc/self/exe stands for."""
        names = real.split("/")
        if names[1] == "proc" and len(names) > 3 and names[2] == str(process_of(call.pid)) and os.path.islink(real):
            return os.readlink(real)
        return None

    def read_link(self, call: SystemCall, real: str) -> int:
        text = self.open_file_named(call, real)
        if text is None or (seen := self._view.from_host(text)) == text:
            return CONTINUE
        return answer_readlink(call, seen)

    def working_folder(self, call: SystemCall) -> int:
        """Answer `getcwd` in a folder that the workload knows by another name."""
        link = f"/proc/{call.pid}/cwd"
        try:
            real = os.readlink(link)
        except OSError:
            return CONTINUE
        if (seen := self._view.from_host(real)) == real or (real.endswith(" (deleted)") and not os.path.isdir(real)):
            return CONTINUE
        data = os.fsencode(seen) + b"\0"
        if len(data) > call.arguments[1]:
            raise refuse(errno.ERANGE)
        call.write(call.arguments[0], data)
        return len(data)


def _is_shown_to_others(names: list[str]) -> bool:
    if len(names) > 1 and names[0] == "task":
        names = names[2:]
    return not names or (len(names) == 1 and names[0] in _ABOUT_OTHERS)
