"""Build the images of an evaluation, whose score would be wrong if one differed from Docker's."""

import contextlib
import os
from collections.abc import Iterator

import msgspec

from immure import paths
from immure.runtime.build.context_files import LEFT_OUT
from immure.runtime.build.reporting import BuildFailed
from immure.runtime.compose.model import Project, Service


def with_whole_builds(project: Project, secrets_in: str | None) -> Project:
    """Make each build fail rather than leave out a file. Contexts within `secrets_in` give their credential files."""

    def whole(service: Service) -> Service:
        if not (build := service.build):
            return service
        secrets = bool(secrets_in and paths.within(os.path.realpath(build.context), os.path.realpath(secrets_in)))
        return msgspec.structs.replace(service, build=msgspec.structs.replace(build, secrets=secrets, is_whole=True))

    return msgspec.structs.replace(project, services={name: whole(each) for name, each in project.services.items()})


@contextlib.contextmanager
def advising(*, policy: str, secrets: str) -> Iterator[None]:
    """Tell a framework's user where a failed build's `policy` is named, or how to let it copy `secrets`."""
    try:
        yield
    except BuildFailed as error:
        if error.exit_code is None and LEFT_OUT in error.message:
            error.fix = f"name it in .dockerignore, or, if it is a credential file of the task's own, {secrets}"
        else:
            error.fix = "; ".join(filter(None, [error.fix, f"a build has only the grants of the policy in {policy}"]))
        raise
