"""Redirect each system call that takes a path to the file that the path means in the workload's view (see `view`).

Landlock refuses the workload the host's /tmp, other processes' /proc entries and the host's terminals. So leaving a
call to the kernel is safe, even if its path changes after init has read it.
"""

from __future__ import annotations

import errno
import os
import stat
import struct
import weakref

from immure.inside.core.calls import CONTINUE, Descriptor, refuse
from immure.inside.process import describing, kernel
from immure.inside.process.path_calls import ENTRY, OPENING, PATH_CALLS, open_flags, read_path
from immure.inside.process.private_files import PrivateFiles
from immure.inside.process.proc import ProcFiles
from immure.inside.process.terminals import Terminals

TYPE_CHECKING = False
if TYPE_CHECKING:
    from immure.inside.core.calls import Handler, Listener, SystemCall
    from immure.inside.core.wire import Message
    from immure.inside.process.path_calls import PathArgument
    from immure.inside.process.tracing import Tracer
    from immure.inside.process.view import View

_MAX_ARGUMENTS = 1 << 18
_PAGE = 4096


class Redirects:
    def __init__(self, plan: Message, view: View, tracer: Tracer, handlers: dict[str, Handler]) -> None:
        """`handlers` are init's other handlers, such as the file broker's. They get each call with host paths."""
        self._view, self._tracer, self._others = view, tracer, handlers
        self._numbers = {name: int(number) for number, name in plan["calls"].items()}
        #: The commands that have made their first `execve`. That one is not reported, as the supervisor recorded it.
        self._started: weakref.WeakSet[Listener] = weakref.WeakSet()
        self.private = PrivateFiles()
        self._proc = ProcFiles(view, plan["process_list"])
        self._terminals = Terminals(self._tracer)

    def handlers(self) -> dict[str, Handler]:
        return {
            **dict.fromkeys(PATH_CALLS, self._handle),
            **dict.fromkeys(("execve", "execveat"), self._execute),
            "getcwd": self._proc.working_folder,
        }

    def _as_usual(self, call: SystemCall) -> int | Descriptor | None:
        handler = self._others.get(call.name)
        return handler(call) if handler else CONTINUE

    def _handle(self, call: SystemCall) -> int | Descriptor | None:
        if self._tracer.is_substitute(call, self._numbers[call.name]):
            return CONTINUE  # The other handlers have already left it to the kernel.
        paths, differs = [], False
        for argument in PATH_CALLS[call.name]:
            real, this_differs = self._locate(call, argument)
            paths.append(real)
            differs = differs or this_differs
        if paths[0].startswith(("/proc", "/dev/")) and (result := self._special(call, paths[0])) != CONTINUE:
            return result
        return self._redirect(call, paths) if differs else self._as_usual(call)

    def _locate(self, call: SystemCall, argument: PathArgument) -> tuple[str, bool]:
        """Return a path argument's host path, and whether the kernel alone would find a different file.

        The path is "" if it needs no translation.
        """
        folder, path, follows = read_path(call, argument)
        if not path or self._view.is_plain(call.pid, folder, path, follows=follows):
            return "", False
        is_entry = argument[2] == ENTRY or (call.name in OPENING and open_flags(call)[0] & os.O_CREAT)
        stem = path.rstrip("/") if is_entry else path
        if is_entry and stem.rpartition("/")[2] in ("", ".", ".."):
            real, differs = self._view.resolve(call.pid, folder, path, follows=True)
            return real and f"{real}/.", differs
        real, differs = self._view.resolve(call.pid, folder, stem, follows=follows)
        return f"{real}/" if real and path[-1] == "/" else real, differs

    def _special(self, call: SystemCall, real: str) -> int | Descriptor | None:
        """Answer a call about a process or a terminal of the workload's own."""
        if call.name in ("readlink", "readlinkat"):
            return self._proc.read_link(call, real)
        if call.name not in OPENING or (flags := open_flags(call)[0]) & os.O_PATH:
            return CONTINUE
        result = self._terminals.open(call, self._proc.open_file_named(call, real) or real, flags)
        return self._proc.open(call, real, flags) if result == CONTINUE else result

    def _redirect(self, call: SystemCall, paths: list[str]) -> int | Descriptor | None:
        located = {index: real for (_, index, _), real in zip(PATH_CALLS[call.name], paths, strict=True) if real}
        is_private = all(map(self._view.is_private, paths))
        # seccomp cannot pass an O_PATH descriptor.
        is_open = call.name in OPENING and not open_flags(call)[0] & os.O_PATH
        if is_private and is_open:
            return self.private.open(call, paths[0])
        if (result := self._with_paths(call, located)) != CONTINUE:
            return result
        if is_private and (result := self.private.change(call, paths)) != CONTINUE:
            return result
        if call.name in describing.CALLS and not paths[0].startswith("/proc"):  # init may see more of /proc.
            return describing.describe(call, paths[0])
        if is_open:
            _require_no_wait(paths[0], open_flags(call)[0])
        self._substitute(call, located)
        return None

    def _with_paths(self, call: SystemCall, located: dict[int, str]) -> int | Descriptor | None:
        changed = call.with_paths(located)
        try:
            return self._as_usual(changed)
        finally:
            changed.release()

    def _substitute(self, call: SystemCall, located: dict[int, str]) -> None:
        """Have the caller make its call again, with the host's paths."""
        texts = {index: os.fsencode(real) + b"\0" for index, real in located.items()}
        data = b"".join(texts.values())

        def prepare(address: int) -> tuple[bytes, list[int]]:
            arguments = call.arguments.copy()
            for index, text in texts.items():
                arguments[index], address = address, address + len(text)
            return data, arguments

        self._tracer.substitute(call, lambda: self._tracer.run_with(self._numbers[call.name], len(data), prepare))

    def _execute(self, call: SystemCall) -> int | Descriptor | None:
        if self._tracer.is_substitute(call, self._numbers[call.name]):
            return CONTINUE
        is_first = call.listener not in self._started
        self._started.add(call.listener)
        (argument,) = PATH_CALLS[call.name]
        index, (folder, path, follows) = argument[1], read_path(call, argument)
        if not path or not follows:
            return self._handle(call)
        if (found := self._view.program(call.pid, folder, path)) is None:
            return CONTINUE if is_first else self._as_usual(call)
        program, words = found
        os.stat(program)  # A search of PATH fails here, without the cost of a substitution.
        if not is_first:  # The file broker only reports it.
            self._with_paths(call, {index: self._view.to_host(words[-1]) if words else program})
        if words:
            self._substitute_interpreter(call, program, words, *call.arguments[index + 1 : index + 3])
        else:
            self._substitute(call, {index: program})
        return None

    def _substitute_interpreter(self, call: SystemCall, program: str, words: list[str], argv: int, envp: int) -> None:
        """Have the caller execute a script's interpreter, with `words` in place of the first argument."""
        rest = _pointers(call, argv)[1:]
        texts = [os.fsencode(each) + b"\0" for each in (program, *words)]
        table_size = 8 * (len(words) + len(rest) + 1)

        def prepare(address: int) -> tuple[bytes, list[int]]:
            starts = [address + table_size + sum(map(len, texts[:count])) for count in range(len(texts))]
            table = struct.pack(f"{table_size // 8}Q", *starts[1:], *rest, 0)
            return table + b"".join(texts), [starts[0], address, envp]

        size = table_size + sum(map(len, texts))
        self._tracer.substitute(call, lambda: self._tracer.run_with(kernel.NUMBERS["execve"], size, prepare))


def _require_no_wait(real: str, flags: int) -> None:
    """Refuse to substitute an open of a named pipe, since init would wait with the caller for the other end."""
    if not flags & os.O_NONBLOCK and os.path.lexists(real) and stat.S_ISFIFO(os.lstat(real).st_mode):
        raise refuse(errno.EACCES)


def _pointers(call: SystemCall, address: int) -> list[int]:
    """Read an array of pointers that ends with a null one."""
    found: list[int] = []
    while address:
        for (pointer,) in struct.iter_unpack("Q", call.read(address, max((_PAGE - address % _PAGE) & ~7, 8))):
            if not pointer:
                return found
            found.append(pointer)
            address += 8
        if len(found) > _MAX_ARGUMENTS:
            raise refuse(errno.E2BIG)
    return found
