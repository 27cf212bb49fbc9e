"""Decide which of the host's files a compose file may use. The file is untrusted, so it can grant itself nothing."""

import os
import shlex
from collections.abc import Sequence

from immure import paths
from immure.caching import cached_property
from immure.gate import Layer
from immure.policy import Policy
from immure.runtime.compose.document import Node
from immure.tools.guarded_folder import holds_secrets
from immure.walls.rootfs import user
from immure.workspace.grants.layout import Layout


class HostFiles:
    def __init__(self, policy: Policy, above: Sequence[Layer], own_folders: Sequence[str] = ()) -> None:
        """`own_folders` hold the project's build contexts and further compose files, which need no grant there."""
        self._policy, self._above = policy, above
        home = os.path.realpath(user.current().home)
        self._own = [folder for folder in map(os.path.realpath, own_folders) if not paths.within(home, folder)]

    @cached_property
    def _layout(self) -> Layout:
        return Layout(self._policy, above=self._above)

    def is_granted(self, real: str) -> bool:
        layout = self._layout
        hidden = {*layout.hidden, *layout.access.hidden}
        return bool(paths.enclosing(real, layout.access.grants)) and not paths.enclosing(real, hidden)

    def is_readable(self, real: str) -> bool:
        """Return whether a sandbox could read this very file, with no stand-ins for its secrets."""
        masked = self._layout.protection.credentials
        return self.is_granted(real) and not (real in masked and holds_secrets(real, masked[real]))

    def readable(self, node: Node) -> str:
        """Return the real path of the file that a node names, if the policy lets a sandbox read it."""
        if not self.is_readable(real := real_path(node)):
            raise node.error(f"{real} is not granted, or has secrets that are kept outside", grant_advice(real))
        return real

    def of_project(self, node: Node, folder: str | None = None) -> str:
        """Return the real path that a node names, if that is within the project's own folders or a grant."""
        real = real_path(node, folder)
        if not (node.source.is_trusted or paths.enclosing(real, self._own) or self.is_readable(real)):
            raise node.error(f"{real} is outside the compose file's folder, and is not granted", grant_advice(real))
        return real


def real_path(node: Node, folder: str | None = None) -> str:
    try:
        return os.path.realpath(os.path.join(folder or node.source.folder, os.path.expanduser(node.text())))
    except UnicodeEncodeError:
        raise node.error("this path cannot be written in your locale's encoding", "set LC_ALL=C.UTF-8") from None


def grant_advice(path: str) -> str:
    return f"if the services may have it, add `--read {shlex.quote(path)}`, or put it in `files.read`"
