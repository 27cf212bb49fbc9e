"""The blocking API. Every object is safe to use from threads."""

from __future__ import annotations

import signal as signals
from collections.abc import Iterator
from typing import TYPE_CHECKING, Self

from immure.api.handles import MAX_READ, TaskHandle, operations_of
from immure.api.result import Chunk, FileInfo, Notice, Result
from immure.policy import PolicySource
from immure.steps import block_on

if TYPE_CHECKING:
    from immure.api.cells import CodeResult
    from immure.api.job import Command, StrPath
    from immure.api.marks import Checkpoint
    from immure.api.operations import Operations, Paths, Variables
    from immure.api.pipes import Data
    from immure.api.remembering import Memory
    from immure.api.running import Spawned
    from immure.api.things import Devices
    from immure.gate.questions import Approver
    from immure.workspace.review import Applied, Change


class Task(TaskHandle):
    """One agent, one purpose, one policy and one lifetime. Its sandboxes end with it."""

    def sandbox(self) -> Sandbox:
        box = Sandbox.__new__(Sandbox)
        box._start(self, owns_task=False)
        return box

    @property
    def memory(self) -> Memory:
        """What it may remember from earlier tasks, and leave for later ones."""
        from immure.api.remembering import Memory

        return Memory(self._lifetime, self)

    @property
    def devices(self) -> Devices:
        """The things that its `[[devices]]` grant, by name."""
        from immure.api.things import Devices, Thing

        return Devices(self._lifetime, self, Thing)

    def close(self) -> None:
        self._lifetime.close()

    def stop(self, *, quarantine: bool = False) -> None:
        """As `immure stop`: close it, and record that it was stopped."""
        self._order_stop(quarantine=quarantine)
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Sandbox:
    """A wall that keeps its files and background jobs between commands.

    `policy` is a `Policy`, a path or a dict. By default the workspace is empty and there is no network.
    """

    def __init__(self, policy: PolicySource = None, *, approver: Approver | None = None) -> None:
        task = Task(policy, approver=approver)
        try:
            self._start(task, owns_task=True)
        except BaseException:
            task.close()
            raise

    def _start(self, task: Task, *, owns_task: bool) -> None:
        self._take(task, operations_of(task._lifetime), owns_task=owns_task)

    def _take(self, task: Task, operations: Operations, *, owns_task: bool) -> None:
        self.task = task
        self._owns_task = owns_task
        self._operations = operations
        self.files = Files(self._operations, task)

    @property
    def notices(self) -> tuple[Notice, ...]:
        return self.task.notices

    def run(
        self,
        command: Command,
        *,
        timeout: float | None = None,
        stdin: Data | None = b"",
        env: Variables = None,
        cwd: StrPath | None = ".",
    ) -> Result:
        """Run a command to its end. A str goes to /bin/sh. A time-out kills all that the command started."""
        return block_on(self._operations.run(command, timeout, stdin, env, cwd))

    def spawn(
        self, command: Command, *, timeout: float | None = None, env: Variables = None, cwd: StrPath | None = "."
    ) -> Process:
        """Start a command and return at once."""
        return Process(block_on(self._operations.spawn(command, timeout, env, cwd)), self.task)

    def run_code(self, code: str, *, timeout: float | None = None) -> CodeResult:
        """Run Python, with the variables of earlier cells. A time-out interrupts the cell and keeps them."""
        return block_on(self._operations.run_code(code, timeout))

    def checkpoint(self) -> Checkpoint:
        """Copy its private files and its held changes, for `rollback` or `fork`."""
        return self._operations.checkpoint()

    def rollback(self, checkpoint: Checkpoint) -> None:
        """End every process, and put the files back as they were."""
        self._operations.rollback(checkpoint)

    def fork(self, checkpoint: Checkpoint | None = None) -> Sandbox:
        """Another sandbox of the same task, with a copy of these files: as they are, or as they were."""
        twin = Sandbox.__new__(Sandbox)
        twin._take(self.task, self._operations.fork(checkpoint), owns_task=False)
        return twin

    def changes(self, paths: Paths = None) -> list[Change]:
        """What a review workspace holds. This and the next four also work once the sandbox has ended."""
        return self._operations.changes(paths)

    def diff(self, paths: Paths = None, *, raw: bool = False) -> str:
        """As git would show it. Unless it is `raw`, control characters are spelt out."""
        return self._operations.diff(paths, raw=raw)

    def apply(self, paths: Paths = None, *, guarded: bool = False, overwrite: bool = False) -> Applied:
        """Make the held changes in the real folder. In an open sandbox, this first ends every process.

        Guarded paths need `guarded`, or an approval. Raises `Conflict` if a file has also changed outside.
        """
        return self._operations.apply(paths, guarded=guarded, overwrite=overwrite)

    def undo(self, *, overwrite: bool = False) -> tuple[Change, ...]:
        """Take back the latest apply. Its changes are held again."""
        return self._operations.undo(overwrite=overwrite)

    def discard(self) -> None:
        """Drop the held changes."""
        self._operations.discard()

    def close(self) -> None:
        """End every process, discard the private files, and check the guarded paths."""
        if self._owns_task:
            self.task.close()
        else:
            self._operations.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Sandbox of task {self.task.id}>"


class Process:
    """A command that is running in a sandbox."""

    def __init__(self, spawned: Spawned, task: Task) -> None:
        self._spawned = spawned
        self._task = task  # A task ends when nothing refers to it.

    def stream(self) -> Iterator[Chunk]:
        """Output that has not been streamed yet, until the command ends. A slow reader slows the command."""
        with self._spawned.reading():
            while (chunk := block_on(self._spawned.next_chunk())) is not None:
                yield chunk

    def write(self, data: Data) -> None:
        """Send to its input. Raises BrokenPipeError once that is closed."""
        block_on(self._spawned.write(data))

    def close_stdin(self) -> None:
        block_on(self._spawned.write(b"", then_close=True))

    def signal(self, number: int = signals.SIGTERM) -> None:
        """Signal its process group."""
        self._spawned.signal(number)

    def kill(self) -> None:
        """End it and all that it started."""
        self._spawned.kill()

    def poll(self) -> Result | None:
        return self._spawned.poll()

    def wait(self, timeout: float | None = None) -> Result:
        """Raises TimeoutError if it is still running after `timeout` seconds, and leaves it running."""
        return block_on(self._spawned.wait(timeout))


class Files:
    """A sandbox's files, with a command's own rights. Paths are relative to the workspace; failures are OSErrors."""

    def __init__(self, operations: Operations, task: Task) -> None:
        self._operations = operations
        self._task = task  # A task ends when nothing refers to it.

    def read(self, path: StrPath, *, limit: int = MAX_READ) -> bytes:
        return block_on(self._operations.read(path, limit))

    def write(self, path: StrPath, data: Data, *, mode: int | None = None) -> None:
        """Create or replace a file, and any missing folders above it."""
        block_on(self._operations.write(path, data, mode))

    def stat(self, path: StrPath) -> FileInfo:
        return block_on(self._operations.stat(path))

    def exists(self, path: StrPath) -> bool:
        return block_on(self._operations.exists(path))

    def remove(self, path: StrPath, *, recursive: bool = False) -> None:
        block_on(self._operations.remove(path, recursive=recursive))

    def list(self, path: StrPath = ".") -> list[FileInfo]:
        return block_on(self._operations.list_folder(path))
