"""Copy the caller's settings for their tools into a sandbox's HOME, and tell the user what was copied or left out."""

import hashlib

from immure import state
from immure.runtime.feature import SandboxFeature
from immure.runtime.results import Notice
from immure.runtime.sandbox import SandboxRuntime
from immure.text import listed
from immure.walls.base import SandboxSpec
from immure.walls.plan import Scratch
from immure.walls.rootfs.settings import UserSettings
from immure.workspace.user_settings.reader import Omission

_MAX_NAMED = 4


class HomeSettings(SandboxFeature):
    """Puts the caller's settings into a sandbox's HOME. It must come after `Workspace`, which collects them."""

    def __init__(self, sandbox: SandboxRuntime, *, is_restored: bool) -> None:
        """With `is_restored`, the private HOME comes from a checkpoint, and is not filled again."""
        self._sandbox, self._is_restored = sandbox, is_restored
        self._settings = UserSettings()
        self._stuck: list[str] = []
        #: The text of each file that another feature has put in the private HOME, by its path there.
        self.more_files: dict[str, str] = {}

    def contribute(self, spec: SandboxSpec) -> SandboxSpec:
        self._settings = settings = spec.settings
        # Update a kept home before the wall is built: an old link may be where a mount must go.
        if spec.access.kept_home:
            from immure.workspace.user_settings import home

            self._stuck = home.update(spec.access.kept_home, settings.home_files, settings.home_links)
        return spec

    def attach(self) -> None:
        sandbox, settings = self._sandbox, self._settings
        has_private_home = any(isinstance(step, Scratch) and step.name == "home" for step in sandbox.plan.mounts)
        if (settings.home_files or settings.home_links) and has_private_home and not self._is_restored:
            from immure.workspace.user_settings import home

            home.fill(sandbox.init.handles["scratch"], settings.home_files, settings.home_links)
        for path in self._stuck:
            message = "has changed on the host, but the kept home has its own; remove that to get the host's"
            tell_of(sandbox, Omission(f"~/{path}", message))
        if (copied := [*settings.home_files, *settings.agent_files]) and state.first_time("settings"):
            names = listed([f"~/{path}" for path in copied], _MAX_NAMED)
            message = (
                f"come in without their secrets ({names}), and your shell's start-up files do not; "
                "`immure radius` lists them, and `--no-settings` leaves them out"
            )
            sandbox.task.tell(Notice("settings", "your tools' settings", message))

    def untouched(self, scratch: int) -> list[str]:
        """Return the paths of the settings in the private HOME that are still as they were copied in."""
        from immure.workspace.user_settings import home

        return [*home.unchanged(scratch, self._settings.home_files | self.more_files), *self._settings.home_links]


def tell_of(sandbox: SandboxRuntime, omission: Omission) -> None:
    """Record that a setting was left out. Tell the user too if it matters, and is new or marked for repeating."""
    notice = Notice("settings", omission.resource, omission.message)
    key = f"settings-{hashlib.sha256(ascii(str(notice)).encode()).hexdigest()[:16]}"
    sandbox.task.notify(notice, aloud=omission.matters and (omission.is_repeated or state.first_time(key)))
