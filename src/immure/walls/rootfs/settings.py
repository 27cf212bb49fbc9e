"""What a sandbox gets of the caller's own set-up, as plain data. `workspace/user_settings` collects it."""

from collections.abc import Callable

import msgspec

from immure.walls.plan import Mask, MountStep
from immure.walls.rootfs.toolchains import Toolchains


class UserSettings(msgspec.Struct, frozen=True, kw_only=True):
    """The caller's settings, without their secrets."""

    #: The text of each file that HOME starts with, by its path within HOME.
    home_files: dict[str, str] = {}
    #: The same for the user's files that `[home]` lists, and which of those are executable.
    agent_files: dict[str, str] = {}
    executables: frozenset[str] = frozenset()
    #: When the sandbox's HOME is at another path than the caller's: links from it to what is shown of the caller's
    #: HOME.
    home_links: dict[str, str] = {}
    #: The text of each file that lies elsewhere, by its path.
    other_files: dict[str, str] = {}
    #: By real path, the text that is shown in place of a host file whose existence the wall does not hide.
    stand_ins: dict[str, str] = {}
    variables: dict[str, str] = {}
    #: The host files that all this was read from.
    sources: tuple[str, ...] = ()
    #: The toolchains on PATH, with the programs that the settings name. None means those on PATH alone.
    toolchains: Toolchains | None = None

    def origins(self) -> list[str]:
        """List where the settings came from: each file by its path, and each variable as `$NAME`."""
        return [*self.sources, *(f"${name}" for name in sorted(self.variables))]

    def concealed(self, conceal: Callable[[str], str]) -> "UserSettings":
        """Return a copy in which every text has been through `conceal`, which knows the secrets that a task holds."""
        names = ("home_files", "agent_files", "other_files", "stand_ins", "variables")
        texts = {name: {key: conceal(text) for key, text in getattr(self, name).items()} for name in names}
        return msgspec.structs.replace(self, **texts)

    def in_masks(self, steps: tuple[MountStep, ...]) -> tuple[MountStep, ...]:
        """Return the steps, with each masked settings file showing its stand-in text.

        A path that a policy hides gets none.
        """
        global _latest
        latest = _latest
        if latest[0] is not steps or latest[1] != self.stand_ins:
            latest = _latest = steps, self.stand_ins, tuple(map(self._with_stand_in, steps))
        return latest[2]

    def _with_stand_in(self, step: MountStep) -> MountStep:
        if isinstance(step, Mask) and step.stand_in is not None and step.target in self.stand_ins:
            return Mask(step.target, self.stand_ins[step.target])
        return step


# The last result of `in_masks`. Later stages cache by the identity of the tuple, so the same one must be returned.
_latest: tuple[tuple[MountStep, ...], dict[str, str], tuple[MountStep, ...]] = ((), {}, ())
