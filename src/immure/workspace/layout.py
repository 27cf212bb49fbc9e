"""One sandbox's share of the host's files: settled before it starts, and checked after it ends."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from immure.errors import PolicyError
from immure.gate import Allow, Denial, Gate, Layer, Request
from immure.inside import linux
from immure.policy import Policy
from immure.record import state
from immure.text import clipped
from immure.walls import paths, view
from immure.walls import user as users
from immure.workspace import bounds, gitconfig, gitlinks, gitsync, grants, imports, repository
from immure.workspace.guards import Guards
from immure.workspace.identity import UserConfig
from immure.workspace.trusted import Survey

if TYPE_CHECKING:
    from immure.workspace.held import Notes
    from immure.workspace.unmounted import Unguarded

_HARMLESS = Allow("git.harmless", "only branch upstreams and new remotes")


class Finding(NamedTuple):
    kind: Literal["guard", "git", "installation"]
    resource: str
    message: str


class Layout:
    def __init__(
        self,
        policy: Policy,
        start: str | None = None,
        programs: Sequence[str] = (),
        above: Sequence[Layer] = (),
        *,
        is_bound: bool = False,
        is_tenants: bool = False,
    ) -> None:
        """`start` is where commands should start, if it lies in the workspace. The host executes `programs`.

        `above` are the layers that bound it, the nearest first. With `is_bound`, it only bounds another.
        A tenant is not the caller, and has a user's name and home of its own.
        """
        user = users.current()
        self._home = self._home_inside = os.path.realpath(user.home)
        self.findings: list[Finding] = []
        #: On the process wall, the guards that are only watched.
        self.unguarded: Unguarded | None = None
        self.access = access = grants.resolve(policy, grants.workspace_path(policy, self._home))
        named = set(access.grants)
        self._root = access.folder if access.folder in access.grants else None
        found = _with_repository(access, self.findings)
        if self._root and policy.workspace and policy.workspace.mode == "review":
            outside = [found.common] if found and not paths.within(found.common, self._root) else []
            access.held = tuple(path for path in (self._root, *outside) if access.writes(path))
        self._hidden = hidden = grants.hide(policy, access)
        for path in grants.protect(policy, access, programs):
            self._note("installation", path, "is read-only inside because immure itself runs from it")
        if self._root and start and paths.within(start, self._root):
            access.folder = start
        if is_tenants:
            access.is_tenants, self._home_inside = True, users.TENANTS_HOME
            access.folder = access.folder if self._root else users.TENANTS_HOME
        self._keep_home(policy)
        if any(access.grants.values()):
            imports.shield(access.writes)

        remotes = [each.value for each in repository.settings(found.common) if each.key == "url"] if found else []
        config = UserConfig(user.home, found.git_folder if found else None, remotes)
        #: The URLs of the repository's remotes.
        self.remotes = remotes
        self._index = f"{found.git_folder}/index" if found else None
        self._etc = view.OWN_ETC if paths.enclosing("/etc", access.grants) else "/etc"
        access.files.update(config.files(self._etc, is_personal=not is_tenants))
        self._hooks_path = gitconfig.last(config.settings, "core.hookspath")
        self.guards = self._guard(named, hidden, self._hooks_path)
        is_live = self._root and access.writes(self._root) and not access.held
        self._nested = gitlinks.Watch(self._root, found) if self._root and found and is_live else None
        if found:
            self._copy_config(f"{found.common}/config", named)
        if self._root and _is_closed(f"{found.common}/config" if found else f"{self._root}/.git"):
            access.rests_on_modes = True
        try:
            self._keep_within(above, policy, programs)
            if policy.isolation == "process" and not is_bound:
                from immure.workspace import unmounted

                fixed = [*programs, *(each.resource for each in self.findings if each.kind == "installation")]
                self.unguarded = unmounted.Unguarded(
                    access, (policy, *(layer.policy for layer in above)), hidden, fixed
                )
        except BaseException:
            self.guards.close()
            raise

    def _keep_within(self, above: Sequence[Layer], policy: Policy, programs: Sequence[str]) -> None:
        if not above:
            return
        nearest, origin = above[0].policy, policy.source or "policy"
        if above[0].is_ceiling:
            whose = "the" if self.access.is_tenants else "the site's"
            for ceiling in (layer.policy for layer in above):
                outer = self._allowed_by(bounds.present_part(ceiling))
                bounds.confine(self.access, outer, origin, f"{whose} ceiling, {ceiling.source},")
        else:
            layout = Layout(nearest, None, programs, above[1:], is_bound=True)
            layout.guards.close()
            outer = layout.access
            bounds.confine(self.access, outer, origin, "the policy above it")
            self.access.distrusted = (*outer.distrusted, *filter(outer.grants.get, outer.grants))

    def _allowed_by(self, ceiling: Policy) -> view.Access:
        """Without guards, which it is for each task's own policy to lift."""
        try:
            workspace = grants.workspace_path(ceiling, self._home)
        except PolicyError:  # There is no current project for it to grant.
            workspace = None
        access = grants.resolve(ceiling, workspace)
        _with_repository(access, [])
        if access.workspace and ceiling.workspace and ceiling.workspace.mode == "review":
            access.held = (access.workspace,)
        access.folder = view.EMPTY_WORKSPACE
        grants.hide(ceiling, access)
        grants.protect(ceiling, access, ())
        return access

    def notes(self, began: int) -> "Notes":
        """What is kept beside held changes."""
        from immure.workspace.held import Notes

        access, roots = self.access, list(self.access.held)
        fixed = [path for path, writable in access.grants.items() if not writable]
        return Notes(
            roots=roots,
            began=began,
            index=self._index,
            home=self._home,
            hooks_path=self._hooks_path,
            surveyed=sorted({*roots, *(path for path in paths.lineage(access.folder) if paths.enclosing(path, roots))}),
            protected=sorted(
                path for path in {*self._hidden, *access.hidden, *fixed, *access.copies} if paths.enclosing(path, roots)
            ),
        )

    def configure_git(self, settings: Iterable[tuple[str, str, str, str]]) -> None:
        """Add to the sandbox's system-wide git configuration."""
        self.access.files[f"{self._etc}/gitconfig"] += gitconfig.render(gitconfig.Setting(*each) for each in settings)

    def _note(self, kind: Literal["guard", "git", "installation"], resource: str, message: str) -> None:
        self.findings.append(Finding(kind, resource, message))

    def _keep_home(self, policy: Policy) -> None:
        if policy.files.home:
            if holder := paths.enclosing(self._home_inside, self.access.grants):
                raise PolicyError(f"the kept home `{policy.files.home}` and the grant of {holder} both want to be HOME")
            self.access.kept_home = os.path.realpath(state.ensure("homes", policy.files.home))

    def _guard(self, named: set[str], hidden: list[str], hooks_path: str | None) -> Guards:
        access = self.access
        # What is held needs no mount to guard it: that is done when it is applied.
        unguarded = view.Access(grants=dict(access.grants), hidden={*access.hidden, *access.held})
        folders = {path for path, writable in access.grants.items() if writable}
        folders.update(path for path in paths.lineage(access.folder) if unguarded.writes(path))
        guards = Guards(lambda: Survey(unguarded.writes, self._home, hooks_path).look(sorted(folders)), hidden)
        if guards.at_start.closed:
            guards.close()
            raise grants.closed_error(min(guards.at_start.closed), "guard the files that this machine runs or trusts")
        # A grant that names a guarded path itself is the way to lift its guard.
        access.grants.update(dict.fromkeys(guards.at_start.read_only - named, False))
        access.pinned.update(guards.at_start.pinned)
        return guards

    def _copy_config(self, path: str, named: set[str]) -> None:
        text = paths.read_small(path)
        if text is None or path in named or os.path.islink(path) or paths.enclosing(path, self.access.hidden):
            return
        try:
            copy = gitsync.without_credentials(text)
        except ValueError:  # git will refuse it too. It stays read-only.
            return
        if path in self.guards.at_start.read_only:
            del self.access.grants[path]
        elif copy == text:
            return
        self.access.copies[path] = copy

    def finish(self, scratch: int | None, gate: Gate) -> list[Finding]:
        """Once nothing is running: what the user should know. `scratch` holds the private copies."""
        try:
            suspects = self._nested.findings(self.access.writes, self.guards.is_original) if self._nested else {}
            suspects |= self.unguarded.findings() if self.unguarded else {}
            findings = [Finding("guard", path, why) for path, why in (suspects | self.guards.findings()).items()]
            for path in self.access.copies:
                if scratch is not None and path in self.guards.at_start.read_only:
                    findings += self._carry_back(path, scratch, gate)
                elif scratch is not None and self.access.holds(path) and self._was_edited(path, scratch):
                    why = "has credentials, so it was a private copy inside, and the changes to that are not held"
                    findings.append(Finding("git", path, why))
            return findings
        finally:
            self.guards.close()

    def _was_edited(self, path: str, scratch: int) -> bool:
        try:
            return _read_copy(scratch, self.access.copy_name(path)) != self.access.copies[path]
        except (OSError, ValueError):
            return True

    def _carry_back(self, path: str, scratch: int, gate: Gate) -> Iterator[Finding]:
        try:
            after = _read_copy(scratch, self.access.copy_name(path))
            if after == self.access.copies[path]:
                return
            changes = gitsync.compare(self.access.copies[path], after, self._is_safe_remote)
            if changes.refused:
                keys = clipped(", ".join(changes.refused), 400)
                yield Finding("git", path, f"does not get these changes, which lasted only for the run: {keys}")
            if changes.harmless:
                keys = ", ".join(gitconfig.Setting(*key, "").dotted for key in changes.harmless)
                verdict = gate.decide(Request("git.config", path, {"keys": keys}, arguments={"keys": keys}), _HARMLESS)
                if isinstance(verdict, Denial):
                    raise ValueError(verdict.reason)
                gitsync.carry(path, changes.harmless, lambda status: self.guards.is_original(path, status))
                for (_, name, key), values in changes.harmless.items():
                    if key == "url":
                        yield Finding("git", path, f"has a new remote, {name}: {', '.join(values)}")
        except (OSError, ValueError) as error:
            reason = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
            yield Finding("git", path, f"does not get the changes that were made inside: {reason}")

    def _is_safe_remote(self, folder: str) -> bool:
        """Pushing to a folder runs its hooks, so it must be one whose hooks the workload could not write."""
        traced = paths.trace_if_there(folder)
        is_plain = "%" not in folder and ".." not in folder.split("/")
        if traced is None or not is_plain or any(map(self.access.writes, traced.links)):
            return False
        # git tries `folder/.git`, then `folder`, and if neither is a repository, `folder.git`.
        git_folder = f"{traced.real}/.git" if paths.exists(f"{traced.real}/.git") else traced.real
        if git_folder in self.guards.at_start.git_folders:
            return all(self.guards.is_original(f"{git_folder}/{name}") for name in ("hooks", "config"))
        return repository.is_git_folder(git_folder) and not any(map(self.access.writes, paths.lineage(git_folder)))


def _with_repository(access: view.Access, findings: list[Finding]) -> repository.Repository | None:
    """A linked worktree or a submodule keeps its git folder elsewhere, so the workspace's grant extends there."""
    if (root := access.folder) not in access.grants:
        return None
    found = repository.at(root)
    if found and not paths.enclosing(found.common, access.grants):
        access.grants[found.common] = access.grants[root]
    elif not found and (target := repository.pointed_to(root)) and not paths.enclosing(target, access.grants):
        message = f"points to {target}, which does not name this folder as its work tree, so it is not granted"
        findings.append(Finding("git", f"{root}/.git", message))
    return found


def _is_closed(path: str) -> bool:
    return not os.access(path, os.R_OK) and (paths.exists(path) or paths.is_out_of_reach(path))


def _read_copy(scratch: int, name: str) -> str:
    confined = linux.RESOLVE_NO_SYMLINKS | linux.RESOLVE_BENEATH
    file = linux.openat2(scratch, f"{view.COPIES}/{name}", os.O_RDONLY | os.O_NONBLOCK, confined)
    try:
        text = paths.read_open(file)
    finally:
        os.close(file)
    if text is None:
        raise ValueError("the copy is no longer a small regular file")
    return text
