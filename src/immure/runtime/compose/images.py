"""Build and pull a project's images."""

from collections.abc import Callable

import msgspec

from immure.errors import ImmureError, PolicyError
from immure.images import cache
from immure.policy.model import Policy, PolicySource, as_policy
from immure.policy.sections.image import ImageName
from immure.runtime.compose.model import Build, Project
from immure.runtime.features.tree_image import TreeImage
from immure.runtime.task import TaskRuntime


def prepare(
    task: TaskRuntime, project: Project, build: PolicySource = None, log: Callable[[str], None] | None = None
) -> Project:
    """Return the project with an image in the place of each build, once all its images are in the cache.

    Builds run under the policy `build`, or else in the task itself, and tell `log` of their progress. What is built
    never takes the name that the file gives it, since that could be the name of an image that other tasks trust.
    """
    services = project.services
    builds = dict.fromkeys(each.build for each in services.values() if each.build)
    if builds and (task.parent or task.scope.ceilings or task.policy.image):
        problem = "a service with `build` has an image that no policy names, and this task may have only a named one"
        raise PolicyError(problem, fix="make it with `immure image build`, and name it in the policy and the file")
    policy = None if build is None else as_policy(build)
    built = {each: _build(task, each, policy, log) for each in builds}
    aliases = {each.image: built[each.build] for each in services.values() if each.build}
    prepared = {}
    for name, service in services.items():
        if not (image := built[service.build] if service.build else aliases.get(service.image, service.image)):
            raise PolicyError(f"service {name}: it needs an image or a build")
        if not service.may_pull and image == service.image and not _is_here(image):
            problem = f"service {name}: the image {image} is not on this machine, and the file says not to pull it"
            raise ImmureError(problem, fix=f"make it with `immure image build FOLDER -t {image}`")
        try:
            task.root.feature(TreeImage).get(task, image)
        except ImmureError as error:
            error.message = f"service {name}: {error.message}"
            raise
        prepared[name] = msgspec.structs.replace(service, image=image, build=None, may_pull=True)
    return msgspec.structs.replace(project, services=prepared)


def _is_here(image: ImageName) -> bool:
    return bool(cache.load_built_name(image, None) or cache.load_name(image))


def _build(task: TaskRuntime, wanted: Build, policy: Policy | None, log: Callable[[str], None] | None) -> ImageName:
    from immure.runtime.build import building

    request = building.BuildRequest(
        folder=wanted.context,
        file=wanted.file,
        text=wanted.text,
        target=wanted.target,
        args=dict(wanted.args),
        secrets=wanted.secrets,
        is_whole=wanted.is_whole,
        log=log,
    )
    return (building.build(request, policy) if policy else building.build_in(task, request)).name
