"""The host's side of `files.upload` and `files.download`. It runs in the caller's process, wherever the sandbox is."""

import contextlib
import functools
import logging
from collections.abc import Generator
from typing import Protocol

from immure.errors import ImmureError
from immure.inside.core import tree_stream
from immure.policy import Policy
from immure.runtime.download_target import DownloadTarget, Tally
from immure.runtime.launch import StrPath, as_text
from immure.runtime.results import Copied
from immure.steps import Steps, aside
from immure.text import escape_controls, listed


class Upload(Protocol):
    def write(self, block: bytes) -> Steps[None]:
        """Send the next bytes of a `tree_stream`. An empty block ends it, and waits until all is in place."""

    def close(self) -> None: ...


class Download(Protocol):
    def read(self) -> Steps[bytes]:
        """Return the next bytes of a `tree_stream`, or none at its end."""

    def close(self) -> None: ...


class TreeAccess(Protocol):
    """All that a transfer needs of a sandbox. The gate is behind these calls."""

    def open_upload(self, path: str) -> Steps[Upload]: ...

    def open_download(self, path: str) -> Steps[Download]: ...


def upload(files: TreeAccess, host_path: StrPath, path: StrPath) -> Steps[Copied]:
    source, target = _given(host_path, "host_path"), _given(path, "path")
    tally = Tally(source.rstrip("/"))
    blocks = _counted(tree_stream.pack(source), tally)
    with contextlib.closing(blocks), contextlib.closing((yield from files.open_upload(target))) as sending:
        try:
            while block := (yield from aside(lambda: next(blocks, b""))):
                yield from sending.write(block)
        except GeneratorExit:
            raise
        except BaseException:
            with contextlib.suppress(OSError, ImmureError):  # Wait for init to remove the file that it had begun.
                yield from sending.write(b"")
            raise
        yield from sending.write(b"")
    return _reported(tally, "they are not files, folders or links")


def download(
    files: TreeAccess, policy: Policy, path: StrPath, host_path: StrPath, *, limit: int, max_entries: int, guarded: bool
) -> Steps[Copied]:
    """Copy to the host. The files that `policy` was read from are guarded, besides the usual paths."""
    if not all(type(each) is int and each >= 0 for each in (limit, max_entries)):
        raise ValueError("`limit` is a number of bytes, and `max_entries` a number of files, folders and links")
    source = _given(path, "path")
    target = DownloadTarget(_given(host_path, "host_path"), limit, max_entries)
    try:
        with contextlib.closing((yield from files.open_download(source))) as receiving:
            while block := (yield from receiving.read()):
                yield from aside(functools.partial(target.stage, block))
        tally = yield from aside(lambda: target.install(policy, guarded=guarded))
    except GeneratorExit:
        target.close()
        raise
    except BaseException:
        yield from aside(target.close)
        raise
    yield from aside(target.close)
    return _reported(tally, "special files are never copied, and guarded paths only with `guarded=True`")


def _given(path: StrPath, name: str) -> str:
    if not (text := as_text(path)):
        raise ValueError(f"`{name}` is empty")
    return text


def _counted(blocks: Generator[bytes, None, None], tally: Tally) -> Generator[bytes, None, None]:
    parser = tree_stream.Parser()
    with contextlib.closing(blocks):
        for block in blocks:
            for item in parser.feed(block):
                if isinstance(item, bytes):
                    tally.size += len(item)
                elif item:
                    tally.count(item.path, is_skipped=item.is_special)
            yield block


def _reported(tally: Tally, why: str) -> Copied:
    if tally.skipped:
        logging.getLogger("immure").warning("immure: left out %s: %s", escape_controls(listed(tally.skipped, 5)), why)
    return Copied(tally.entries, tally.size, tuple(tally.skipped))
