"""What a build may take from its context: no more than a sandbox would see of that folder."""

import functools
import os
import stat
import tarfile
from collections.abc import Iterable, Iterator

from immure import paths
from immure.caching import cached_property
from immure.errors import ImmureError
from immure.images.built import TAR_TYPES, Entry
from immure.images.dockerfile import context
from immure.images.dockerfile.plan import Copy
from immure.runtime.build.copying import Source
from immure.runtime.results import Notice
from immure.runtime.task import TaskRuntime
from immure.text import escape_controls, listed

_ADVICE = "name it in .dockerignore, or add --copy-secrets (in Python, `secrets=True`) to copy a credential file"
#: What the error says of a file that a step needs, and may not have.
LEFT_OUT = "is hidden from sandboxes, or has secrets"


class ContextFiles:
    def __init__(self, task: TaskRuntime, folder: str, dockerfile: str, *, secrets: bool, is_whole: bool) -> None:
        """With `secrets`, credential files such as `.env` are copied too. Hidden paths never are."""
        self._task, self._top, self._secrets = task, os.path.realpath(folder), secrets
        self._context = context.Context(
            folder, dockerfile=dockerfile, leave_out=self._leave_out, tick=task.require_running
        )
        self._is_whole = is_whole
        self._left_out: dict[str, None] = {}

    def close(self) -> None:
        self._context.__exit__()

    @cached_property
    def _withheld(self) -> set[str]:
        from immure.runtime import withheld

        named = withheld.PolicyPaths.of(self._task.scope.policies, self._task.scope.ceilings)
        return withheld.find(self._top, named, with_credentials=not self._secrets)

    def _leave_out(self, path: str) -> bool:
        if is_withheld := bool(paths.enclosing(os.path.join(self._top, path), self._withheld)):
            self._left_out[path] = None
        return is_withheld

    def select(self, step: Copy) -> tuple[list[Source], str]:
        """Return a step's sources, and the digest of their content."""
        self._left_out = {}
        try:
            selection = self._context.select(step)
        except ImmureError:
            for path in (path for path in self._left_out if path in _plain(step.paths)):
                raise ImmureError(f"{path} {LEFT_OUT}", fix=_ADVICE) from None
            raise
        if self._left_out:
            names = escape_controls(listed(list(self._left_out), 5))
            if self._is_whole:
                raise ImmureError(f"{names} {LEFT_OUT}", fix=_ADVICE)
            message = f"leaves out what is hidden or has secrets ({names}); {_ADVICE}"
            self._task.notify(Notice("withheld", f"{step.origin}:", message))
        sources = [
            Source(each.name, each.is_folder, functools.partial(self._entries, each), step.unpacks)
            for each in selection.sources
        ]
        return sources, selection.digest

    def _entries(self, source: context.Source) -> Iterator[Entry]:
        for entry in source.entries[1:] if source.is_folder else source.entries:
            member = tarfile.TarInfo(entry.path)
            member.mode, member.mtime = stat.S_IMODE(entry.status.st_mode), entry.status.st_mtime
            if stat.S_ISREG(entry.status.st_mode):
                member.size = entry.status.st_size
                with self._context.open(entry) as content:
                    yield member, content
            else:
                member.type, member.linkname = TAR_TYPES[stat.S_IFMT(entry.status.st_mode)], entry.link or ""
                yield member, None


def _plain(patterns: Iterable[str]) -> set[str]:
    return {os.path.normpath(f"/{pattern}").lstrip("/") for pattern in patterns}
