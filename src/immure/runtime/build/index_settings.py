"""The only settings of the caller's that a build gets: those that send a package manager to a granted host."""

import re

import msgspec

from immure.images.pull import NO_REGISTRY
from immure.policy import hosts
from immure.policy.sections.image import ImageName
from immure.runtime.task import TaskRuntime
from immure.walls.rootfs.settings import UserSettings


def collect(task: TaskRuntime) -> UserSettings:
    """Return each settings file and variable that names a granted host, without its secrets."""
    granted = {str(grant.host) for grant in task.policy.network}
    if not granted:
        return UserSettings()
    from immure.workspace.grants.layout import Layout

    if any(map(hosts.is_loopback, granted)):
        granted |= {hosts.LOCALHOST, "127.0.0.1"}

    def naming_a_grant(texts: dict[str, str]) -> dict[str, str]:
        return {name: text for name, text in texts.items() if granted & set(re.findall(r"[\w.-]+", text.lower()))}

    # Every image gets the same settings, so it does not matter which is named.
    policy = msgspec.structs.replace(task.policy, image=ImageName(f"{NO_REGISTRY}any:1"), workspace=None)
    layout = Layout(policy, None, task.programs, above=task.scope.layers[1:], is_tenants=bool(task.tenant))
    found = layout.take_user_settings()[0].concealed(task.conceal)
    return UserSettings(
        home_files=naming_a_grant(found.home_files),
        other_files=naming_a_grant(found.other_files),
        variables=naming_a_grant(found.variables),
    )
