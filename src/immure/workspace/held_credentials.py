"""Carry held credential files, such as a renamed `.env`, from one sandbox to another that starts from its changes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from immure import paths
from immure.workspace import versions
from immure.workspace.grants.layout import Layout
from immure.workspace.held import Held
from immure.workspace.journal.held_layer import HeldLayer
from immure.workspace.versions import Version


class HeldCredentials(NamedTuple):
    #: The format of each file that may have secrets which the workload has not seen, by its real path. A search of
    #: the real folder misses those that are only among the held changes.
    masked: Mapping[str, str]
    #: The real path and the content of each file that a copy of the held changes lacks.
    files: Sequence[tuple[str, Version]] = ()

    def restore(self, held: Held, layout: Layout) -> None:
        """Complete a new sandbox's copy of the held changes, and have it show stand-ins for their secrets."""
        protection, layer = layout.protection, HeldLayer(held)
        for path, kind in dict(self.masked).items():
            is_masked = path not in protection.shown and not paths.enclosing(path, protection.hidden)
            if is_masked and layout.access.holds(path):
                protection.credentials.setdefault(path, kind)
        for path, version in self.files:
            with layer.place(path) as place:
                if place:
                    versions.replace(place, version)
