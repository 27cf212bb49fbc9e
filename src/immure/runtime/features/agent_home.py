"""Fill a sandbox's HOME as the policy's `[home]` says."""

import json
import os

from immure import paths
from immure.policy.references import filled
from immure.runtime import explanations
from immure.runtime.feature import SandboxFeature
from immure.runtime.features.user_settings import HomeSettings, tell_of
from immure.runtime.sandbox import SandboxRuntime
from immure.walls.base import SandboxSpec
from immure.walls.plan import Plan, Scratch
from immure.workspace.user_settings.agent_home import Document, HomeWriter, Settings
from immure.workspace.user_settings.home import update
from immure.workspace.user_settings.reader import Omission


class AgentHome(SandboxFeature):
    """It must come after `Workspace`, which collects the user's files."""

    def __init__(self, sandbox: SandboxRuntime, *, is_restored: bool) -> None:
        """With `is_restored`, the private HOME comes from a checkpoint, and is not filled again."""
        self._sandbox, self._is_restored = sandbox, is_restored
        self._omissions: list[Omission] = []

    def contribute(self, spec: SandboxSpec) -> SandboxSpec:
        self._spec = spec
        return spec.with_amendment(self._update_kept_home)

    def _update_kept_home(self, plan: Plan) -> Plan:
        """Write once the variables are known, and before the wall is built: deleting a mount point undoes its mount."""
        if kept_home := self._spec.access.kept_home:
            with HomeWriter(kept_home) as writer, writer.remembering(kept_home):
                writer.write(self._documents(plan), self._settings(plan))
            self._omissions += writer.omissions
            if links := self._spec.settings.home_links:  # A link may take the place of copies that have just gone.
                update(kept_home, self._spec.settings.home_files, links)
        return plan

    def attach(self) -> None:
        sandbox, plan = self._sandbox, self._sandbox.plan
        has_private_home = any(isinstance(step, Scratch) and step.name == "home" for step in plan.mounts)
        if has_private_home and not self._is_restored:
            with HomeWriter("home", sandbox.init.handles["scratch"]) as writer:
                writer.write(self._documents(plan), self._settings(plan))
            self._omissions += writer.omissions
            sandbox.feature(HomeSettings).more_files |= writer.written
        elif not (has_private_home or self._spec.access.kept_home):
            message = "needs a HOME of the sandbox's own, and not an image's or a granted one; `--home NAME` gives one"
            self._omissions.append(Omission("the policy's [home]", message, is_repeated=True))
        for omission in dict.fromkeys(self._omissions):
            tell_of(sandbox, omission)

    def _documents(self, plan: Plan) -> dict[str, Document]:
        home, users = self._spec.policy.home, self._spec.settings
        documents = {
            path: Document(text, path in users.executables)
            for path, text in users.agent_files.items()
            if not home.settings_at(f"~/{path}")
        }
        note = explanations.note(self._spec.policy)
        first_in_folder: dict[str, str] = {}
        for path in (each[2:] for each in home.instructions):
            is_first = first_in_folder.setdefault(os.path.dirname(path), path) == path
            if (own := users.agent_files.get(path, "").rstrip()) or is_first:
                documents[path] = Document(f"{own}\n\n{note}" if own else note, is_restored=True)
        for path, text in home.files.items():
            documents[path[2:]] = Document(text, text.startswith("#!"), is_restored=True)
        return {path: each for path, each in documents.items() if not self._is_the_hosts(path, plan)}

    def _settings(self, plan: Plan) -> dict[str, Settings]:
        spec = self._spec
        places = {"PWD": plan.folder, "PROJECT": spec.access.workspace or plan.folder}
        variables = plan.environment | places | {"TASK": self._sandbox.task.record.task}
        home, users = spec.policy.home, spec.settings.agent_files
        return {
            path: Settings(
                json.loads(users.get(path, "{}")),
                filled(file.defaults, variables),
                filled(file.set, variables),
            )
            for path in (*(each[2:] for each in home.settings if "*" not in each), *users)
            if (file := home.settings_at(f"~/{path}"))
            and not self._is_the_hosts(path, plan)
            and (file.needs is None or file.needs in variables)
        }

    def _is_the_hosts(self, path: str, plan: Plan) -> bool:
        """Return whether the sandbox sees the host's own file at a path within HOME, as under `--read ~/.claude`."""
        inside = os.path.join(plan.environment.get("HOME", "/"), path)
        spec = self._spec
        return bool(paths.enclosing(inside, spec.access.grants) or paths.enclosing(path, spec.settings.home_links))
