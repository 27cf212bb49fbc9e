"""Decide what a workload may see of a file, and how much of the version that it writes may reach the host.

A "guarded" file is one that the host runs or trusts, such as a git hook. A "stand-in" is the dummy value that the
workload sees in place of a secret. A "draft" is the workload's version, and a "held" change waits for a person's
approval.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from immure import paths
from immure.caching import cached_property
from immure.inside.files.guards import CACHES, GIT_ROLE
from immure.workspace.git import index as git_index
from immure.workspace.git import repository
from immure.workspace.git.config import Key
from immure.workspace.grants.protection import GIT_FORMAT, Protection
from immure.workspace.versions import Version

if TYPE_CHECKING:
    from immure.workspace.git.control_files import Surroundings
    from immure.workspace.git.history import History
    from immure.workspace.git.settings import Changes

#: What the workload sees of a credential file that is too long to mask, or is a pipe.
UNREAD = b"# immure_stand_in_for_the_whole_file\n"

_CONFIG_ROLES = (f"{GIT_ROLE}config", f"{GIT_ROLE}config.worktree")
_LINK_MODE, _FILE_MODE, _PROGRAM_MODE = 0o120000, 0o100644, 0o100755


class Situation(NamedTuple):
    """A version of a file that the workload wrote, and everything that it is judged against."""

    path: str
    #: Why the path is guarded, if it is.
    role: str | None
    draft: Version
    host: Version | None
    #: The host's earlier versions, which this sandbox has replaced or removed, the latest first.
    earlier: Sequence[Version]
    #: For a git configuration: the text that the workload was shown, and the settings that are held already.
    seen: bytes | None
    settings: "Changes"


class Verdict(msgspec.Struct, frozen=True):
    #: What the host gets now. None leaves it as it is.
    allowed: Version | None
    #: What the host gets if a person approves, where that is more than `allowed`.
    held: Version | None = None
    #: For a git configuration: the settings that are held, and those that have just been allowed.
    settings: dict[Key, list[str]] = {}
    passed: dict[Key, list[str]] = {}
    #: A further path to guard, to which an allowed link leads.
    guarded: str | None = None


class GuardDecider:
    def __init__(
        self,
        protection: Protection,
        placeholders: Mapping[str, Mapping[str, str]],
        places: tuple[Callable[[str], bool], Callable[[str], bool], Sequence[str]],
        may_configure: Callable[[str, "Changes"], bool],
    ) -> None:
        """`placeholders` gives the placeholder of each secret, by the file that the secret comes from.

        `places` are the arguments of `control_files.Surroundings`. `may_configure` asks the gate whether harmless git
        settings may be written.
        """
        self._protection, self._placeholders, self._places = protection, placeholders, places
        self._may_configure = may_configure
        #: Set before the first write.
        self.history: History | None = None
        #: When the sandbox started, in nanoseconds.
        self.began = 0

    @cached_property
    def _surroundings(self) -> "Surroundings":
        from immure.workspace.git.control_files import Surroundings

        return Surroundings(*self._places)

    def format_of(self, path: str, role: str | None = None) -> str | None:
        return GIT_FORMAT if role in _CONFIG_ROLES else self._protection.format_of(path)

    def keep_masked(self, path: str, role: str | None) -> None:
        """Note that a file has secrets which the workload has not seen, for any sandbox that takes the file over."""
        if kind := self.format_of(path, role):
            self._protection.credentials.setdefault(path, kind)

    def masked(self, path: str, version: Version, role: str | None = None) -> bytes | None:
        """Return a file's content with stand-ins for its secrets, or None if it has none."""
        kind = self.format_of(path, role)
        content = version.content
        if kind is None or version.is_link or path in self._protection.shown:
            return None
        if content is None:
            return UNREAD
        if kind == GIT_FORMAT:
            from immure.workspace.git import redaction

            masked = os.fsencode(redaction.without_credentials(os.fsdecode(content)))
        else:
            from immure.workspace.secrets import stand_ins

            masked = stand_ins.mask(content, kind, self._placeholders.get(path, {}))
        return None if masked == content else masked

    def view(self, path: str, version: Version, role: str | None = None) -> Version:
        """Return the version that the workload sees.

        A file whose content is staged is not masked, as git would show it.
        """
        masked = self.masked(path, version, role)
        if masked is None or (version.content and path not in self._placeholders and _is_staged(path, version.content)):
            return version
        return version._replace(content=masked)

    def decide(self, case: Situation) -> Verdict:
        if case.role and case.role.partition("/")[0] in CACHES.split():
            return Verdict(None)
        kind = self.format_of(case.path, case.role)
        if case.draft.content is None or case.draft.is_link or kind is None:
            return self._decide_guarded(case, case.draft)
        if kind == GIT_FORMAT:
            return self._decide_git_config(case)
        wanted = self._with_secrets(case, kind)
        return Verdict(None, case.draft) if wanted is None else self._decide_guarded(case, wanted)

    def _with_secrets(self, case: Situation, kind: str) -> Version | None:
        """Replace a draft's stand-ins with the host's values. Return None if one would be lost or exposed."""
        from immure.workspace.secrets import stand_ins

        content = case.draft.content or b""
        if UNREAD.strip() in content:
            return None
        lent = self._placeholders.get(case.path, {})
        for real in (case.host, *case.earlier):
            has_stand_ins = any(sign.encode() in content for sign in (stand_ins.PREFIX, *lent.values()))
            if real and real.content and not real.is_link and has_stand_ins:
                if (restored := stand_ins.restore(content, real.content, kind, lent)) is None:
                    return None
                content = restored
        return case.draft._replace(content=content)

    def _decide_git_config(self, case: Situation) -> Verdict:
        from immure.workspace.git import settings

        for earlier in case.earlier if case.host is None else ():
            if case.draft.is_like(self.view(case.path, earlier, case.role)):
                return Verdict(earlier)
        host = case.host if case.host and not case.host.is_link else None
        if host and host.content is None:
            return Verdict(None, case.draft)
        real = os.fsdecode(host.content or b"") if host else ""
        seen = case.seen if case.seen is not None else host and self.view(case.path, host, case.role).content
        try:
            drafted = os.fsdecode(case.draft.content or b"")
            changes = case.settings | settings.difference(os.fsdecode(seen or b""), drafted, real)
            changes = settings.still_to_make(real, changes)
            passed, held = self._split(case, changes, real)
            allowed = settings.merged(real, passed)
            wanted = settings.merged(allowed, held)
        except ValueError:
            return self._decide_guarded(case, case.draft, is_config=True)
        mode = case.draft.mode & (host.mode | 0o644 if host else 0o664)
        return Verdict(
            Version(os.fsencode(allowed), mode) if passed or not held else None,
            Version(os.fsencode(wanted), mode) if held else None,
            held,
            passed if host else {},
        )

    def _split(self, case: Situation, changes: "Changes", real: str) -> tuple["Changes", "Changes"]:
        from immure.workspace.git import settings

        if case.role is None:
            return changes, {}
        if case.role not in _CONFIG_ROLES:  # An included file may be any repository's.
            return {}, changes
        passed, held = settings.split(changes, real, case.path, self._surroundings)
        if passed and real and not self._may_configure(case.path, passed):
            return {}, changes
        return passed, held

    def _decide_guarded(self, case: Situation, wanted: Version, *, is_config: bool = False) -> Verdict:
        if any(wanted.is_like(known) for known in (case.host, *case.earlier)):
            return Verdict(wanted)
        if case.role is None:
            loses_secrets = is_config and case.host and self.masked(case.path, case.host, case.role) is not None
            return Verdict(None, wanted) if loses_secrets else Verdict(wanted)
        if wanted.content is None or (wanted.mode & 0o002 and not wanted.is_link):
            return Verdict(None, wanted)
        if case.role.startswith(GIT_ROLE):
            is_harmless = not wanted.is_link and self.is_harmless(case.path, case.role, wanted.content)
            return Verdict(wanted) if is_harmless else Verdict(None, wanted)
        if not self._is_committed(case.path, wanted):
            return Verdict(None, wanted)
        if not wanted.is_link:
            return Verdict(wanted)
        # A link is only as safe as its target, which the workload may have written first.
        target = os.path.join(os.path.dirname(case.path), os.fsdecode(wanted.content))
        return Verdict(wanted, guarded=os.path.normpath(target)) if self._is_old(target) else Verdict(None, wanted)

    def is_harmless(self, path: str, role: str, content: bytes) -> bool:
        """Return whether a file in a git folder may have this content, whoever wrote it."""
        from immure.workspace.git import control_files, settings

        if not role.startswith(GIT_ROLE):
            return False
        if role not in _CONFIG_ROLES:
            return control_files.is_harmless(path, role.removeprefix(GIT_ROLE), content, self._surroundings)
        try:
            changes = settings.difference("", os.fsdecode(content), "")
            return not settings.split(changes, "", path, self._surroundings)[1]
        except ValueError:
            return False

    def _is_committed(self, path: str, version: Version) -> bool:
        """Return whether a commit from before the run has this version, at that path in the nearest work tree.

        A commit that an earlier task brought in counts only for content that the host has had there since.
        """
        top = _work_tree_of(path)
        if self.history is None or top is None or version.content is None:
            return False
        mode = _LINK_MODE if version.is_link else _PROGRAM_MODE if version.mode & 0o111 else _FILE_MODE
        from immure.workspace.git import provenance

        is_accepted = provenance.is_accepted(path, version.content)
        return self.history.has(os.path.relpath(path, top), version.content, mode, counts_tasks=is_accepted)

    def _is_old(self, target: str) -> bool:
        """Return whether a path is a file that has not changed since the sandbox started, or is not there yet."""
        if os.path.realpath(target) != os.path.normpath(target):
            return False
        stamp = paths.stamp(target)
        return stamp is None or (not os.path.isdir(target) and stamp[1] < self.began)


def _work_tree_of(path: str) -> str | None:
    return next((each for each in paths.lineage(os.path.dirname(path)) if paths.exists(f"{each}/.git")), None)


def _is_staged(path: str, content: bytes) -> bool:
    if (top := _work_tree_of(path)) is None:
        return False
    git_folder = repository.pointed_to(top) or f"{top}/.git"
    return git_index.contains(git_index.read(git_folder), os.fsencode(os.path.relpath(path, top)), content)
