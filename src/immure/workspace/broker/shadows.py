"""Keep a sandbox's shadows, and pass the workload's writes to them on to the host, or hold them for approval.

A "shadow" is the file that a workload sees in place of a credential file, or of a guarded file (one that the host runs
or trusts). A "cover" is the mount that shows a shadow at its path, and a "role" says why a path is guarded.

The file broker journals a path, and saves its original, before it asks for anything that changes it.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import msgspec

from immure import paths
from immure.inside.files.guards import GIT_ROLE
from immure.inside.files.host_writer import temporary_name
from immure.inside.files.journal import MOUNT_POINT
from immure.inside.files.rules import Root, Target
from immure.workspace import trees, versions
from immure.workspace.broker.decisions import GuardDecider, Situation, Verdict
from immure.workspace.grants import protection
from immure.workspace.versions import Version

if TYPE_CHECKING:
    from immure.workspace.broker.covers import CoversClient
    from immure.workspace.git.settings import Changes
    from immure.workspace.journal.held_layer import HeldLayer

#: The most shadows that a sandbox may have, since each takes a mount.
MAX_SHADOWS = 10_000
#: The most bytes of git configurations that are kept in memory, as `Shadow.seen`.
_MAX_SEEN = 64 << 20


class Shadow:
    """What the workload sees at one path."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.role: str | None = None
        #: The stamp of the host's file when this shadow was last synchronised with it.
        self.host: versions.Stamp = ()
        self.is_open = False
        #: Whether some of the shadow's content waits to reach the host: for a person's approval (held), or until the
        #: workload has ended (deferred).
        self.is_held = self.is_deferred = False
        #: For a git configuration: the text that the workload was shown, and the settings that are held.
        self.seen: bytes | None = None
        self.settings: Changes = {}


class ShadowStore:
    def __init__(self, folder: str, roots: list[Root], judge: GuardDecider, upper: Callable[[], "HeldLayer"]) -> None:
        """`roots` are the granted folders through which host paths are opened.

        `upper` gives the task's held changes.
        """
        self._folder, self._decider, self._held_layer = folder, judge, upper
        self._store = Root(folder, os.open(folder, os.O_PATH | os.O_DIRECTORY), is_live=False, is_file=False)
        self._roots = {root.path or "/": root for root in roots}
        #: The helper that mounts the shadows. None on a wall that has no mounts.
        self.covers: CoversClient | None = None
        self.all: dict[str, Shadow] = {}
        #: By path, the names in `folder` of the first and the latest host versions that the sandbox replaced or
        #: removed.
        self._earlier: dict[str, list[str]] = {}
        #: The stamp of each credential file when it was last found to need no shadow.
        self._needs_no_shadow: dict[str, versions.Stamp] = {}
        #: Not yet reported to the user: the paths that were shown with stand-ins, and the git remotes whose URLs were
        #: set.
        self.masked: list[str] = []
        self.remotes: dict[tuple[str, str], str] = {}

    def close(self) -> None:
        os.close(self._store.descriptor)

    @contextlib.contextmanager
    def _host(self, path: str) -> Iterator[Target]:
        if (top := paths.enclosing(path, self._roots)) is None or os.path.normpath(path) != path:
            raise OSError(errno.EACCES, "it is in no grant", path)
        with versions.open_target(self._roots[top], path) as target:
            yield target

    def _stored(self, name: str) -> Target:
        return Target(self._store, f"{self._folder}/{name}", self._store.descriptor, name)

    def _store_new(self, version: Version, source: Target | None = None) -> str:
        versions.create(stored := self._stored(temporary_name()), version, source)
        return stored.name

    def _delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self._store.descriptor)

    def _show(self, host: Target, name: str, role: str | None = None) -> Shadow:
        """Make a stored file what the workload sees at a path."""
        if (shadow := self.all.get(host.path)) is None and len(self.all) >= MAX_SHADOWS:
            self._delete(name)
            raise OSError(errno.ENOSPC, f"more than {MAX_SHADOWS:,} guarded files have changed", host.path)
        former = shadow.name if shadow else None
        shadow = self.all[host.path] = shadow or Shadow(name)
        shadow.name, shadow.role = name, role or shadow.role
        self._cover(host, shadow)
        if former and former != name:
            self._delete(former)
        return shadow

    def _cover(self, host: Target, shadow: Shadow) -> None:
        # Create no mount point for a `commondir` outside a worktree's git folder. It has no use there, and the host's
        # git stops working if it finds one that leads nowhere.
        is_stray = shadow.role == f"{GIT_ROLE}commondir" and host.path.split("/")[-3] != "worktrees"
        if self.covers and not (is_stray and host.status() is None):
            if host.status() is None:
                os.symlink(MOUNT_POINT, host.name, dir_fd=host.folder)
            self.covers.cover(host.path, f"{self._folder}/{shadow.name}")

    def _drop(self, path: str) -> None:
        if shadow := self.all.pop(path, None):
            self._delete(shadow.name)
            if shadow.is_held or shadow.is_deferred:
                self._held_layer().release(path)
        if self.covers:
            self.covers.uncover(path)

    def look(self, path: str) -> Shadow | None:
        """Return a path's shadow, after updating it with whatever the host has saved there."""
        if path not in self.all and path.casefold() in map(str.casefold, self.all):
            self._require_another_file(path)
        try:
            with self._host(path) as host:
                self._follow(host)
        except OSError as error:
            # What the supervisor may not read, the workload may not either.
            if error.errno not in (*trees.ABSENT, errno.EACCES):
                raise
        return self.all.get(path)

    def follow_host(self, path: str, known: Iterable[str]) -> None:
        """Update the shadow of a path that the host has saved. If `path` is empty, update all, and those `known`."""
        for each in [path] if path else [*known, *self.all]:
            self.look(each)

    def _require_another_file(self, path: str) -> None:
        """Refuse another spelling of a shadowed file's name. Some file systems take `.ENV` for `.env`."""
        for twin in (each for each in self.all if each.casefold() == path.casefold()):
            if paths.exists(path) and paths.stamp(path) == paths.stamp(twin):
                raise OSError(errno.EACCES, "it is another spelling of a file that has a shadow", path)

    def _follow(self, host: Target) -> None:
        path = host.path
        stamp = versions.stamp(host)
        shadow = self.all.get(host.path)
        if shadow is None and (self._decider.format_of(path) is None or self._needs_no_shadow.get(path, ()) == stamp):
            return
        if shadow and (shadow.is_open or shadow.host == stamp or (shadow.is_held and not shadow.settings)):
            return
        version = versions.read(host)
        if shadow and shadow.settings and version:
            self._apply_verdict(host, shadow, self._decide(host, shadow), installs=False)
            version = self._held_layer().read(path) or version
        view = version and self._decider.view(path, version, shadow.role if shadow else None)
        if view and (view is not version or (shadow and shadow.settings)):
            if view is not version and shadow is None:
                self.masked.append(path)
            if view is not version and not host.root.is_live:
                self._decider.keep_masked(path, shadow.role if shadow else None)
            shadow = self._show(host, self._store_new(view))
            shadow.host, shadow.seen = stamp, self._config_text_seen(path, shadow, view)
            return
        self._needs_no_shadow[path] = stamp
        if version is None and shadow and self.covers:  # An editor may be about to put it back.
            self._delete(self.all.pop(path).name)
            with contextlib.suppress(FileNotFoundError):
                self.covers.blank(path)
        else:
            self._drop(path)

    def _config_text_seen(self, path: str, shadow: Shadow, view: Version) -> bytes | None:
        if self._decider.format_of(path, shadow.role) != protection.GIT_FORMAT:
            return None
        is_room = sum(len(each.seen or b"") for each in self.all.values()) < _MAX_SEEN
        return view.content if is_room else None

    def open(self, path: str, role: str | None) -> Shadow:
        """Return a path's shadow for the workload to write, and make one if there is none."""
        shadow = self.look(path)
        with self._host(path) as host:
            if shadow is None:
                version = versions.read(host) or Version(b"", 0o600)
                is_whole = version.content is None and self._decider.format_of(path, role) is None
                view = version if is_whole else self._decider.view(path, version, role)
                stamp = versions.stamp(host)
                shadow = self._show(host, self._store_new(view, host), role)
                shadow.host, shadow.seen = stamp, self._config_text_seen(path, shadow, view)
            shadow.is_open = True
        return shadow

    def put(self, path: str, role: str | None, draft: str, origin: str | None) -> str | None:
        """Take the stored file `draft` as the workload's new version of a path.

        `origin`, if given, is the path from which the workload's file was copied. Returns a further path to guard, if
        any.
        """
        self.look(path)
        kind = self._decider.format_of(path, role)
        if origin and kind and kind == self._decider.format_of(origin) and origin in self.all:
            self._inherit(path, origin)
        with self._host(path) as host:
            if path not in self.all and kind in (None, protection.GIT_FORMAT):  # Most of these need no mount.
                shadow = Shadow(draft)
                shadow.role = role
                verdict = self._decide(host, shadow)
                if verdict.held is None and verdict.allowed and not self._is_secret(host, shadow, verdict.allowed):
                    self._install(host, shadow, verdict)
                    self._delete(draft)
                    return verdict.guarded
                self._show(host, draft, role).seen = shadow.seen
                return self._apply_verdict(host, self.all[path], verdict)
            self._show(host, draft, role)
        return self.judge(path, role)

    def _inherit(self, path: str, origin: str) -> None:
        """Carry a credential file's real secrets over to `path` when the file is renamed from `origin`."""
        with contextlib.suppress(OSError), self._host(origin) as source:
            for version in (*reversed(self._earlier_versions(origin)), versions.read(source)):
                self._remember(path, version)

    def judge(self, path: str, role: str | None, *, is_last: bool = False) -> str | None:
        """Pass a shadow on to the host, or hold it. Returns a further path to guard, if there is one."""
        if (shadow := self.all.get(path)) is None:
            return None
        shadow.is_open, shadow.role = False, role
        with self._host(path) as host:
            return self._apply_verdict(host, shadow, self._decide(host, shadow), is_last=is_last)

    def _earlier_versions(self, path: str) -> list[Version]:
        stored = (versions.read(self._stored(name)) for name in reversed(self._earlier.get(path, ())))
        return [version for version in stored if version]

    def _remember(self, path: str, version: Version | None) -> None:
        if version and version.content is not None:
            names = self._earlier.setdefault(path, [])
            if len(names) > 1:
                self._delete(names.pop())
            names.append(self._store_new(version))

    def _decide(self, host: Target, shadow: Shadow) -> Verdict:
        if (draft := versions.read(self._stored(shadow.name))) is None:
            raise OSError(errno.EIO, "its shadow has gone", host.path)
        earlier = self._earlier_versions(host.path)
        case = Situation(host.path, shadow.role, draft, versions.read(host), earlier, shadow.seen, shadow.settings)
        verdict = self._decider.decide(case)
        shadow.seen = self._config_text_seen(host.path, shadow, draft)
        if verdict.allowed is None and case.host is None and earlier:
            # git and editors remove a file before they write it. The host keeps its own until the new one is allowed.
            verdict = msgspec.structs.replace(verdict, allowed=earlier[0])
        if not host.root.is_live and verdict.allowed and verdict.allowed.content != draft.content:
            self._decider.keep_masked(host.path, shadow.role)
        return verdict

    def _is_secret(self, host: Target, shadow: Shadow, version: Version | None) -> bool:
        if version is None or version.content is None:
            return False
        return self._decider.masked(host.path, version, shadow.role) is not None

    def _apply_verdict(
        self, host: Target, shadow: Shadow, verdict: Verdict, *, installs: bool = True, is_last: bool = False
    ) -> str | None:
        was_waiting = shadow.is_held or shadow.is_deferred
        shadow.is_held, shadow.settings = verdict.held is not None, verdict.settings
        may_wait = installs and verdict.allowed is not None and not is_last
        shadow.is_deferred = may_wait and self._must_wait(host, shadow, verdict)
        is_replaced = installs and not shadow.is_deferred and self._install(host, shadow, verdict)
        if is_replaced and not is_last:
            self._cover(host, shadow)
        shadow.host = versions.stamp(host)
        if not host.root.is_live:
            return None
        if waiting := verdict.held or (verdict.allowed if shadow.is_deferred else None):
            self._held_layer().hold(host, waiting, self._stored(shadow.name))
        elif was_waiting:
            self._held_layer().release(host.path)
        return verdict.guarded

    def _must_wait(self, host: Target, shadow: Shadow, verdict: Verdict) -> bool:
        """Return whether a write to the host must wait until the workload has ended.

        A workload could open a new file after it gets its name and before it is covered. So real secrets are written
        only into a file that is covered already, or once nothing is running.
        """
        if self.covers is None or self._can_overwrite(host, verdict.allowed):
            return False
        draft = versions.read(self._stored(shadow.name))
        has_real_values = draft and verdict.allowed and draft.content != verdict.allowed.content
        if has_real_values and self._is_secret(host, shadow, verdict.allowed):
            return True
        status = host.status()
        return bool(status and status.st_nlink > 1 and self._is_secret(host, shadow, versions.read(host)))

    def deferred(self) -> Iterator[tuple[str, Version]]:
        """Yield the versions that a review workspace gets only once the workload has ended. Pause it first."""
        for path, shadow in list(self.all.items()):
            if shadow.is_deferred:
                with self._host(path) as host:
                    if not host.root.is_live and (version := self._decide(host, shadow).allowed):
                        yield path, version

    def finish(self) -> None:
        """Write the deferred versions that a killed broker has left out. The workload must have ended."""
        for path, version in self.deferred():
            with self._host(path) as host:
                versions.replace(host, version)

    def _can_overwrite(self, host: Target, version: Version | None) -> bool:
        status = host.status()
        is_own_file = status and stat.S_ISREG(status.st_mode) and (status.st_nlink == 1 or not host.root.is_live)
        return bool(is_own_file and version and version.content is not None and not version.is_link)

    def _install(self, host: Target, shadow: Shadow, verdict: Verdict) -> bool:
        """Write the allowed version to the host. Returns whether the file was replaced, which takes its cover off."""
        present = versions.read(host)
        version = verdict.allowed
        if version is None:
            return False
        for (section, name, key), values in verdict.passed.items():
            if (section, key) in (("remote", "url"), ("remote", "pushurl")) and values and len(self.remotes) < 20:
                self.remotes[host.path, name or ""] = ", ".join(values)
        can_overwrite = self._can_overwrite(host, version)
        if present and can_overwrite and present.content == version.content:
            versions.set_attributes(host, version)
            return False
        self._remember(host.path, present)
        _note_accepted(host.path, shadow.role, present)
        has_secrets = self._is_secret(host, shadow, present)
        if can_overwrite and self.covers and (has_secrets or self._is_secret(host, shadow, version)):
            if host.path in self.all:
                versions.overwrite(host, version)
                return False
        elif has_secrets:
            self._wipe(host)
        versions.replace(host, version, self._stored(shadow.name))
        return True

    def _wipe(self, host: Target) -> None:
        """Empty a file before it is unlinked.

        Unlinking removes its cover, so an `open` in progress could reach the file.
        """
        if self.covers and self._can_overwrite(host, Version(b"")):
            versions.overwrite(host, Version(b""))

    def remove(self, path: str, role: str | None) -> None:
        shadow = self.look(path) or Shadow("")
        with self._host(path) as host:
            present = versions.read(host)
            status = host.status()
            self._remember(path, present)
            _note_accepted(path, role, present)
            if self.covers and status and path in self.all and self._is_secret(host, shadow, present):
                if status.st_nlink > 1 and host.root.is_live:
                    raise OSError(errno.EBUSY, "it has secrets and several names", path)
                self._wipe(host)
            if status:
                os.unlink(host.name, dir_fd=host.folder)
        self._drop(path)

    def with_lost_secrets(self, credential_files: dict[str, str]) -> list[str]:
        """List the `credential_files` (path to format) that had a secret which no credential file has any more."""
        touched = [path for path in credential_files if self._earlier.get(path)]
        if not touched:
            return []
        from immure.workspace.secrets import stand_ins

        remaining = [self._host_content(path) for path in {*touched, *self.all} if self._decider.format_of(path)]
        found = []
        for path in touched:
            first = self._earlier_versions(path)[-1]
            kind = credential_files[path]
            if kind != protection.GIT_FORMAT and self._decider.view(path, first) is not first:
                secrets = stand_ins.values(first.content or b"", kind)
                if not all(any(secret in content for content in remaining) for secret in secrets):
                    found.append(path)
        return found

    def _host_content(self, path: str) -> bytes:
        with contextlib.suppress(OSError), self._host(path) as host:
            version = versions.read(host)
            return (version and version.content) or b""
        return b""

    def is_harmless(self, path: str, role: str) -> bool:
        with self._host(path) as host:
            version = versions.read(host)
        return bool(version and version.content is not None and self._decider.is_harmless(path, role, version.content))

    def moved(self, old: str, new: str, formats: dict[str, str]) -> None:
        """Follow a folder's rename, in the shadows and in `formats`, the sandbox's table of credential files."""

        def beneath(table: Iterable[str]) -> list[str]:
            return [path for path in table if path.startswith(f"{old}/")]

        if new.casefold().endswith("/.git"):
            from immure.workspace.git import config, repository, settings

            settings.note_remotes(config.by_key(repository.settings(new)))
        moving = (*beneath(self.all), *beneath(formats))
        known = {path: kind for path in moving if (kind := self._decider.format_of(path))}
        formats |= {new + path[len(old) :]: kind for path, kind in known.items()}
        if covered := {new + path[len(old) :]: kind for path, kind in known.items() if path in self.all}:
            protection.remember_moved(covered)
        for path in beneath(self._earlier):
            self._earlier[new + path[len(old) :]] = self._earlier.pop(path)
        for path in beneath(self.all):
            shadow = self.all[new + path[len(old) :]] = self.all.pop(path)
            if shadow.is_held or shadow.is_deferred:
                with self._host(new + path[len(old) :]) as host:
                    self._held_layer().move(path, host)
        if self.covers:
            self.covers.moved(old, new)


def _note_accepted(path: str, role: str | None, version: Version | None) -> None:
    """Remember a guarded file's version that the host is about to lose, since a later run may check it out again."""
    if role and not role.startswith(GIT_ROLE) and version and version.content is not None:
        from immure.workspace.git import provenance

        provenance.accept(path, version.content)
