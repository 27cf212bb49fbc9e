"""SQLite connections that make a fork wait until other threads have closed theirs.

SQLite takes its own locks without holding the GIL. A child that is forked while another thread holds one of them would
hang at its first use of SQLite.
"""

import contextlib
import os
import sqlite3
import threading
from collections.abc import Iterator
from typing import Any

_changed = threading.Condition()
#: The thread of each open connection.
_users: list[int] = []


@contextlib.contextmanager
def connect(path: str, **options: Any) -> Iterator[sqlite3.Connection]:
    """Open a connection for the duration of a `with` block."""
    with _changed:
        _users.append(threading.get_ident())
    try:
        with contextlib.closing(sqlite3.connect(path, **options)) as connection:
            yield connection
    finally:
        with _changed:
            _users.remove(threading.get_ident())
            _changed.notify_all()


def _await_other_threads() -> None:
    _changed.acquire()
    _changed.wait_for(lambda: set(_users) <= {threading.get_ident()})


def _forget_after_fork() -> None:
    global _changed
    _changed = threading.Condition()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_await_other_threads, after_in_parent=lambda: _changed.release(), after_in_child=_forget_after_fork
    )
