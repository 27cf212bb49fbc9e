"""The broker's handling of guarded files (see `guards`) and credential files (see `credentials`).

The workload never writes such a file directly. It writes a shadow: a private copy that it sees at the file's path. The
supervisor judges the shadow, deciding which changes reach the host. So the broker parses nothing, and never has a
secret in its memory.
"""

from __future__ import annotations

import errno
import os
import stat

from immure.inside.core.calls import refuse
from immure.inside.files import copying, credentials
from immure.inside.files.host_writer import HostWriter, change_in_place, temporary_name
from immure.inside.files.journal import MOUNT_POINT, link_text
from immure.inside.files.paths import enclosing
from immure.inside.files.rules import Refused, Root, Target, WriteRules

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from immure.inside.core.wire import Message
    from immure.inside.files.supervisor import SupervisorConnection
    from immure.inside.files.writers import Writer, Writers


class Shadows:
    def __init__(
        self, config: Message, folder: int, rules: WriteRules, writers: Writers, supervisor: SupervisorConnection
    ) -> None:
        """`folder` holds the shadows. Set `host` before any other call."""
        self._root = Root("", folder, is_live=False, is_file=False)
        self._rules, self._writers, self._supervisor = rules, writers, supervisor
        self.host: HostWriter
        #: The credential files that the supervisor found. Any other file gets a shadow only because of its name.
        self.paths: set[str] = set(config["shadowed"])
        self._folded = {path.casefold() for path in self.paths}
        #: Whether the supervisor has ever been asked to make a shadow.
        self.has_any = False
        self._projects, self._shown = set(config["projects"]), set(config["shown"])
        #: The shadows that the workload has open for writing.
        self.writers: list[Writer] = []

    def role(self, root: Root, path: str, *, is_link: bool = False) -> str | None:
        """Return a path's guard role, if any. A review workspace has none, since guards are checked at `apply`."""
        return self._rules.guards.role(path, self._rules.exists, is_link=is_link) if root.is_live else None

    def is_for_credentials(self, path: str) -> bool:
        """Return whether a path may have a shadow even if it is not guarded."""
        if path in self.paths or path.casefold() in self._folded:
            return True
        if credentials.format_of(path.rpartition("/")[2]) is None or path in self._shown:
            return False
        project = enclosing(path, self._projects)
        return project is not None and credentials.DEPENDENCY_FOLDERS.isdisjoint(path[len(project) :].split("/"))

    def applies(self, root: Root, path: str, *, is_link: bool = False) -> bool:
        return self.is_for_credentials(path) or self.role(root, path, is_link=is_link) is not None

    def _shadow(self, name: str) -> Target:
        return Target(self._root, f"/{name}", self._root.descriptor, name)

    def existing(self, path: str) -> Target | None:
        name = self._supervisor.ask({"kind": "findshadow", "path": path})["shadow"]
        return self._shadow(name) if name else None

    def visible(self, target: Target) -> tuple[Target, os.stat_result | None]:
        """Return what the workload sees at a name: its shadow, or else the host's file."""
        found = self.existing(target.path) or target
        status = found.status()
        return found, None if link_text(found, status) == MOUNT_POINT else status

    def _ask(self, target: Target, kind: str, *, is_link: bool = False, **details: object) -> Message:
        """Have the supervisor act on a path. It may change the host's file, whose original is therefore saved."""
        self._rules.require_writable(target.path)
        role = self.role(target.root, target.path, is_link=is_link)
        self.host.save_original(target)
        try:
            answer = self._supervisor.ask({"kind": kind, "path": target.path, "role": role, **details})
        finally:
            self.host.record_after(target)
        self.paths.add(target.path)
        self.has_any = True
        self._rules.guards.add(answer.get("guarded", ()))
        return answer

    def open(self, target: Target, flags: int, mode: int) -> int:
        """Open a guarded or credential file. A write opens its shadow. `mode` already has the umask applied."""
        visible, status = self.visible(target)
        if status is None:
            if not flags & os.O_CREAT:
                raise refuse(errno.ENOENT)
            require_entry_rights(target)
        elif flags & os.O_CREAT and flags & os.O_EXCL:
            raise refuse(errno.EEXIST)
        elif not stat.S_ISREG(status.st_mode):
            raise refuse(errno.ELOOP if stat.S_ISLNK(status.st_mode) else errno.EACCES)
        elif not flags & (os.O_ACCMODE | os.O_TRUNC):
            return visible.open(flags & ~os.O_CREAT)
        elif not os.access(visible.name, os.W_OK, dir_fd=visible.folder):
            raise refuse(errno.EACCES)
        shadow = self._shadow(self._ask(target, "open")["shadow"])
        file = shadow.open(flags & ~(os.O_CREAT | os.O_EXCL | os.O_DIRECT))
        try:
            writer = self._writers.follow(file, target.root, is_counted=False)  # The supervisor counts shadows.
            if status is None:
                os.chmod(file, mode)
        except OSError:
            os.close(file)
            raise
        if writer.shadow_of is None:
            self.writers.append(writer)
        writer.shadow_of = target.path
        return file

    def judge(self, target: Target, *, is_last: bool = False) -> None:
        """Have the supervisor judge a closed shadow. `is_last` says that the workload has ended."""
        self._ask(target, "judge", is_last=is_last)

    def alter(self, target: Target, change: Callable[[str], object]) -> None:
        _, status = self.visible(target)
        if status is None:
            raise refuse(errno.ENOENT)
        if stat.S_ISREG(status.st_mode):  # A link has no mode, and its times do not matter.
            try:
                change_in_place(self._shadow(self._ask(target, "open")["shadow"]), change)
            finally:
                self.judge(target)

    def remove(self, target: Target, status: os.stat_result) -> None:
        require_entry_rights(target)
        self._ask(target, "remove", is_link=stat.S_ISLNK(status.st_mode))
        self.paths.discard(target.path)

    def draft(self, source: Target, status: os.stat_result, path: str) -> Target:
        """Make a draft: a copy of a file or link that the workload cannot write. `put` or `discard` must follow."""
        if not (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
            raise Refused("files.guarded", path, "only files and links can have that name")
        draft = self._shadow(temporary_name())
        copying.duplicate_any(source, status, draft.folder, draft.name)
        return draft

    def link_draft(self, text: str) -> Target:
        draft = self._shadow(temporary_name())
        os.symlink(text, draft.name, dir_fd=draft.folder)
        return draft

    def discard(self, draft: Target) -> None:
        if draft.status():
            os.unlink(draft.name, dir_fd=draft.folder)

    def put(self, draft: Target, target: Target, origin: str | None = None) -> None:
        """Install a draft at `target`, as a shadow if that path needs one. `origin` is the path it was copied from."""
        status = os.lstat(draft.name, dir_fd=draft.folder)
        is_link = stat.S_ISLNK(status.st_mode)
        try:
            require_entry_rights(target)
            if self.applies(target.root, target.path, is_link=is_link):
                self._ask(target, "put", is_link=is_link, draft=draft.name, origin=origin)
                return
            self.host.replace(draft, status, target)
        except OSError:
            self.discard(draft)
            raise
        self.discard(draft)

    def is_harmless(self, source: Target, status: os.stat_result, role: str) -> bool:
        """Return whether a file may stay as it is if its folder becomes a git folder."""
        if not stat.S_ISREG(status.st_mode) or self._writers.is_open(status) or self.existing(source.path):
            return False
        return bool(self._supervisor.ask({"kind": "checkharmless", "path": source.path, "role": role})["is_harmless"])

    def moved(self, old: str, new: str) -> None:
        """Update the shadows' paths after a folder was renamed. The mounts beneath it have already moved with it."""
        beneath = {path for path in self.paths if path.startswith(f"{old}/")}
        if beneath or new.casefold().endswith("/.git"):  # Another repository may have taken a project's place.
            self.paths = (self.paths - beneath) | {new + path[len(old) :] for path in beneath}
            self._supervisor.ask({"kind": "moved", "path": old, "to": new})
        for writer in self.writers:
            if writer.shadow_of in beneath:
                writer.shadow_of = new + (writer.shadow_of or "")[len(old) :]


def require_entry_rights(target: Target) -> None:
    """Check that the workload may change a folder's entries, since the supervisor may have rights that it lacks."""
    if not os.access(".", os.W_OK | os.X_OK, dir_fd=target.folder):
        raise refuse(errno.EACCES)
