"""Give each item a fresh sandbox, with as many at once as the nodes have room for."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from immure.cluster.remote import RemoteSandbox
from immure.errors import ImmureError

T = TypeVar("T")

#: It waits for room for the item at an index, and returns what starts the sandbox there.
Reserve = Callable[[int], Callable[[], RemoteSandbox]]


class ItemsFailed(ImmureError):
    """Part of a `map` failed. `results` has every item's result or exception, and `errors` the latter by index."""

    def __init__(
        self, message: str = "", *, results: Sequence[Any] = (), errors: dict[int, BaseException] | None = None
    ) -> None:
        super().__init__(message, fix="the others are in its `results`; or pass `return_exceptions=True`")
        self.results, self.errors = list(results), errors or {}


class Run(Generic[T]):
    def __init__(self, function: Callable[[RemoteSandbox, T], object], items: Sequence[T], concurrency: int) -> None:
        self._function, self._items, self._concurrency = function, items, concurrency
        self.results: list[Any] = [None] * len(items)
        self._errors: dict[int, BaseException] = {}
        self._open: dict[int, RemoteSandbox] = {}
        self._under_way = 0
        self._changed = threading.Condition()
        self._is_abandoned = False

    def perform(self, reserve: Reserve, *, progress: bool) -> None:
        with _bar(len(self._items), is_shown=progress and sys.stderr.isatty()) as self._advance:
            try:
                for index in range(len(self._items)):
                    self._wait_until_at_most(self._concurrency - 1)
                    self._begin(index, reserve)
                self._wait_until_at_most(0)
            except BaseException:
                self._abandon()
                raise

    def raise_failures(self) -> None:
        if errors := dict(sorted(self._errors.items())):
            index, first = next(iter(errors.items()))
            message = f"{len(errors)} of {len(self._items)} items failed; item {index} raised {first!r}"
            raise ItemsFailed(message, results=self.results, errors=errors) from first

    def _wait_until_at_most(self, count: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._under_way <= count)

    def _begin(self, index: int, reserve: Reserve) -> None:
        with self._changed:
            self._under_way += 1
        try:
            start = reserve(index)
        except ImmureError as error:
            self._finish(index, error)
        else:
            threading.Thread(target=self._work, args=(index, start), name="immure-map", daemon=True).start()

    def _work(self, index: int, start: Callable[[], RemoteSandbox]) -> None:
        try:
            with start() as box:
                self._open[index] = box
                if not self._is_abandoned:
                    self.results[index] = self._function(box, self._items[index])
        except BaseException as error:
            self._finish(index, error)
        else:
            self._finish(index, None)

    def _finish(self, index: int, error: BaseException | None) -> None:
        with self._changed:
            if error is not None:
                self.results[index] = self._errors[index] = error
            self._open.pop(index, None)
            self._under_way -= 1
            self._changed.notify_all()
            self._advance(len(self._errors))

    def _abandon(self) -> None:
        self._is_abandoned = True
        with contextlib.ExitStack() as stack:
            for box in list(self._open.values()):
                stack.callback(box.close)


@contextlib.contextmanager
def _bar(count: int, *, is_shown: bool) -> Iterator[Callable[[int], None]]:
    """Gives a function to call as each item ends, with the number that have failed so far."""
    if not is_shown:
        yield lambda _: None
        return
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn(), "{task.description}"
    # Standard output is the caller's, wherever it leads.
    with progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=sys.stdout.isatty()) as bar:
        line = bar.add_task("", total=count)
        yield lambda failed: bar.update(line, advance=1, description=f"[red]{failed} failed" if failed else "")
