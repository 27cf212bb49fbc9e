"""Fill a sandbox's HOME as the policy's `[home]` says."""

import contextlib
import json
import os

from immure import paths
from immure.policy.references import filled
from immure.runtime import explanations
from immure.runtime.feature import SandboxFeature
from immure.runtime.features.user_settings import HomeSettings, tell_of
from immure.runtime.sandbox import SandboxRuntime
from immure.walls.base import SandboxSpec
from immure.walls.plan import Scratch
from immure.workspace.user_settings.agent_home import Document, HomeWriter, Settings
from immure.workspace.user_settings.reader import Omission


class AgentHome(SandboxFeature):
    """It must come after `Workspace`, which collects the user's files."""

    def __init__(self, sandbox: SandboxRuntime, *, is_restored: bool) -> None:
        """With `is_restored`, the private HOME comes from a checkpoint, and is not filled again."""
        self._sandbox, self._is_restored = sandbox, is_restored

    def contribute(self, spec: SandboxSpec) -> SandboxSpec:
        self._spec = spec
        return spec

    def attach(self) -> None:
        sandbox, kept_home = self._sandbox, self._spec.access.kept_home
        has_private_home = any(isinstance(step, Scratch) and step.name == "home" for step in sandbox.plan.mounts)
        if not (kept_home or has_private_home):
            message = "needs a HOME of the sandbox's own, and not an image's or a granted one; `--home NAME` gives one"
            tell_of(sandbox, Omission("the policy's [home]", message, is_repeated=True))
        if not kept_home and (self._is_restored or not has_private_home):
            return
        with contextlib.ExitStack() as opened:
            folder = os.open(
                kept_home or "home",
                os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW,
                dir_fd=None if kept_home else sandbox.init.handles["scratch"],
            )
            opened.callback(os.close, folder)
            writer = HomeWriter(folder)
            if kept_home:
                opened.enter_context(writer.remembering(kept_home))
            writer.write(self._documents(), self._settings())
        sandbox.feature(HomeSettings).more_files |= {} if kept_home else writer.written
        for omission in dict.fromkeys(writer.omissions):
            tell_of(sandbox, omission)

    def _documents(self) -> dict[str, Document]:
        home, users = self._spec.policy.home, self._spec.settings
        documents = {
            path: Document(text, path in users.executables)
            for path, text in users.agent_files.items()
            if f"~/{path}" not in home.settings
        }
        note = explanations.note(self._spec.policy)
        first_in_folder: dict[str, str] = {}
        for path in (each[2:] for each in home.instructions):
            is_first = first_in_folder.setdefault(os.path.dirname(path), path) == path
            if (own := users.agent_files.get(path, "").rstrip()) or is_first:
                documents[path] = Document(f"{own}\n\n{note}" if own else note, is_restored=True)
        for path, text in home.files.items():
            documents[path[2:]] = Document(text, text.startswith("#!"), is_restored=True)
        return {path: each for path, each in documents.items() if not self._is_the_hosts(path)}

    def _settings(self) -> dict[str, Settings]:
        sandbox, spec = self._sandbox, self._spec
        places = {"PWD": sandbox.folder, "PROJECT": spec.access.workspace or sandbox.folder}
        variables = sandbox.plan.environment | places | {"TASK": sandbox.task.record.task}
        return {
            path[2:]: Settings(
                json.loads(spec.settings.agent_files.get(path[2:], "{}")),
                filled(file.defaults, variables),
                filled(file.set, variables),
            )
            for path, file in spec.policy.home.settings.items()
            if not self._is_the_hosts(path[2:]) and (file.needs is None or file.needs in variables)
        }

    def _is_the_hosts(self, path: str) -> bool:
        """Return whether the sandbox sees the host's own file at a path within HOME, as under `--read ~/.claude`."""
        inside = os.path.join(self._sandbox.plan.environment.get("HOME", "/"), path)
        spec = self._spec
        return bool(paths.enclosing(inside, spec.access.grants) or paths.enclosing(path, spec.settings.home_links))
