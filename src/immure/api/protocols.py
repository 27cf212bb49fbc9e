"""The interface shared by the blocking, asyncio and cluster sandboxes. The asyncio methods return awaitables."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import TYPE_CHECKING, Protocol, Self, TypeAlias, TypeVar

if TYPE_CHECKING:
    from immure.runtime.code import CodeResult
    from immure.runtime.launch import Command, StrPath, User
    from immure.runtime.operations import Paths, Variables
    from immure.runtime.pipes import Data
    from immure.runtime.results import Notice, Result
    from immure.workspace.changes import Applied, Change

T = TypeVar("T")
#: The type that a sandbox's `checkpoint` returns, and its `rollback` and `fork` accept.
C = TypeVar("C")

Returns: TypeAlias = T | Awaitable[T]


class AnySandbox(Protocol[C]):
    """Any kind of sandbox. `immure.Sandbox` documents each member."""

    @property
    def task(self) -> object: ...

    @property
    def files(self) -> object: ...

    @property
    def notices(self) -> tuple[Notice, ...]: ...

    def run(
        self,
        command: Command,
        *,
        timeout: float | None = None,
        stdin: Data | None = b"",
        env: Variables = None,
        cwd: StrPath | None = ".",
        check: bool = False,
        user: User = None,
    ) -> Returns[Result]: ...

    def spawn(
        self,
        command: Command,
        *,
        timeout: float | None = None,
        env: Variables = None,
        cwd: StrPath | None = ".",
        pty: bool = False,
        size: tuple[int, int] | None = None,
        user: User = None,
    ) -> Returns[object]: ...

    def run_code(self, code: str, *, language: str = "python", timeout: float | None = None) -> Returns[CodeResult]: ...

    def checkpoint(self) -> Returns[C]: ...

    def rollback(self, checkpoint: C) -> Returns[None]: ...

    def fork(self, checkpoint: C | None = None) -> Returns[Self]: ...

    def changes(self, paths: Paths = None) -> Returns[list[Change]]: ...

    def diff(self, paths: Paths = None, *, raw: bool = False) -> Returns[str]: ...

    def apply(
        self, paths: Paths = None, *, guarded: bool = False, overwrite: bool = False, branch: str | None = None
    ) -> Returns[Applied]: ...

    def undo(self, paths: Paths = None, *, overwrite: bool = False) -> Returns[tuple[Change, ...]]: ...

    def discard(self) -> Returns[None]: ...

    def close(self) -> Returns[None]: ...
