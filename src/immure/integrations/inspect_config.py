"""What the config of an Inspect sandbox means: a policy, or a Docker environment that runs under the caller's."""

import inspect
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from inspect_ai.util import (
    ComposeConfig,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentSpec,
    is_compose_yaml,
    is_dockerfile,
)
from pydantic import BaseModel, ConfigDict

from immure import ImmureError, Policy, PolicyError, Task, paths
from immure.integrations.building import advising, with_whole_builds
from immure.runtime.compose.images import prepare
from immure.runtime.compose.loading import load
from immure.runtime.compose.model import Project

#: These name the policy files for the samples that name none, and for the steps of their Dockerfiles.
RUN_POLICY, BUILD_POLICY = "IMMURE_INSPECT_POLICY", "IMMURE_INSPECT_BUILD_POLICY"
#: This names the folder whose credential files are the tasks' own. Beside a task, `.env` usually has the caller's keys.
COPY_SECRETS = "IMMURE_INSPECT_COPY_SECRETS"
#: Inspect's Docker provider uses the first of these that lies beside a task.
_DOCKER_FILES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile")
_METADATA = "SAMPLE_METADATA_"


class PolicyConfig(BaseModel):
    """A policy's data, as Inspect logs it. It is checked on use, so that a log can be read on any machine."""

    model_config = ConfigDict(extra="allow", frozen=True)

    def __hash__(self) -> int:
        return hash(json.dumps(self.model_dump(mode="json"), sort_keys=True))


def sandbox_spec(policy: Policy | Mapping[str, Any] | str | os.PathLike[str]) -> SandboxEnvironmentSpec:
    """Make the `sandbox=` of an Inspect task or sample. Relative paths start at the current folder."""
    if isinstance(policy, str | os.PathLike):
        policy = Policy.load(policy)
    elif not isinstance(policy, Policy):
        policy = Policy.from_dict(policy)
    if not policy.source:
        return SandboxEnvironmentSpec("immure", PolicyConfig(**policy.to_dict()))
    # Pass the file's path, because only a policy that was loaded from a file keeps that file read-only in the sandbox.
    if Policy.load(policy.source) != policy:
        raise PolicyError(f"{policy.source} no longer holds this policy", fix="load it again, or pass `to_dict()`")
    return SandboxEnvironmentSpec("immure", str(policy.source))


def is_docker(config: SandboxEnvironmentConfigType | None) -> bool:
    """Whether a config is a Dockerfile or a compose file. No policy is written in YAML, whatever the file's name."""
    if isinstance(config, str):
        return bool(is_dockerfile(config) or is_compose_yaml(config)) or config.endswith((".yaml", ".yml"))
    return isinstance(config, ComposeConfig)


def _named_by(variable: str) -> Policy:
    return Policy.load(path) if (path := os.environ.get(variable)) else Policy()


def policy_of(config: SandboxEnvironmentConfigType | None) -> Policy:
    """Return a sample's policy. It lacks the caller's settings: a score must not depend on who runs the evaluation."""
    if config is None or is_docker(config):
        policy = _named_by(RUN_POLICY)
    elif isinstance(config, str):
        policy = Policy.load(config)
    elif isinstance(config, PolicyConfig):
        policy = Policy.from_dict(config.model_dump())
    else:
        raise PolicyError(
            f"an immure sandbox takes a policy, a Dockerfile or a compose file, not a {type(config).__name__}",
            fix="name such a file, or use `sandbox_spec(policy)`",
        )
    return policy.without_settings()


def uses_metadata(config: SandboxEnvironmentConfigType) -> bool:
    """Whether a Docker config is a compose file that may differ between samples."""
    if not isinstance(config, str) or is_dockerfile(config) or not os.path.isfile(config):
        return False
    return _METADATA.encode() in Path(config).read_bytes()


def services_of(config: SandboxEnvironmentConfigType, metadata: Mapping[str, object]) -> Project:
    """Read a Docker config, and build or pull its images. This blocks."""
    env = {_METADATA + key.replace(" ", "_").upper(): str(value) for key, value in metadata.items()}
    if isinstance(config, ComposeConfig):
        return _prepared(config.model_dump(mode="json", by_alias=True, exclude_none=True), os.getcwd(), {})
    folder, name = os.path.split(os.path.abspath(config))
    if not is_dockerfile(config):
        return _prepared(os.path.join(folder, name), _package_around(folder), env)
    build = {"context": ".", "dockerfile": name.replace("$", "$$")}
    service = {"build": build, "command": "tail -f /dev/null", "network_mode": "none"}  # As Inspect writes it.
    return _prepared({"services": {"default": service}}, folder, {})


def _package_around(folder: str) -> str | None:
    """Return the evaluation's Python package. Its compose files may build from any part of it, or include one."""
    return next((each for each in paths.lineage(folder) if os.path.isfile(f"{each}/__init__.py")), None)


def _prepared(source: str | dict[str, Any], folder: str | None, env: dict[str, str]) -> Project:
    policy = policy_of(None)
    project = with_whole_builds(load(source, policy, env=env, folder=folder), os.environ.get(COPY_SECRETS))
    with Task(policy) as task, advising(policy=f"${BUILD_POLICY}", secrets=f"set {COPY_SECRETS} to the task's folder"):
        return prepare(task._runtime, project, _named_by(BUILD_POLICY).without_settings())


def _asked_from(**variables: tuple[str, ...]) -> dict[str, Any]:
    """Return the listed variables of the nearest caller that is one of the named functions. Raise if there is none.

    Inspect asks a provider two questions without saying which task they are about, and acts wrongly on a fixed answer.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name not in variables:
        frame = frame.f_back
    if not frame or not frame.f_locals.keys() >= set(variables[frame.f_code.co_name]):
        raise ImmureError(
            "this version of Inspect chooses a sandbox's configuration in a way that immure does not know",
            fix="upgrade immure, or install inspect-ai 0.3.299",
        )
    return {name: frame.f_locals[name] for name in variables[frame.f_code.co_name]}


def files_to_look_for() -> list[str]:
    """List the task's own Docker file, or else the usual names: Inspect would prefer one that lies beside the task."""
    named = _asked_from(resolve_task_sandbox=("task",))["task"].sandbox
    if not named or not is_docker(named.config):
        return list(_DOCKER_FILES)
    return [named.config] if isinstance(named.config, str) else []


def refuse_to_lose_a_config() -> None:
    """Raise if Inspect is about to drop a sample's Docker config, or to put it in the place of the task's policy."""
    asked = _asked_from(
        resolve_sandbox=("task_sandbox", "sample"), resolve_task_sandbox=(), deserialize_sandbox_specific_config=()
    )
    if not (asked and asked["sample"].sandbox and is_docker(own := asked["sample"].sandbox.config)):
        return
    if isinstance(own, str) and not (is_dockerfile(own) or is_compose_yaml(own)):
        problem = f"Inspect would run a sample without {own}, since it does not take that for a compose file"
        raise PolicyError(problem, fix="give the file a name that ends in `compose.yaml`")
    if (config := asked["task_sandbox"].config) is not None and not is_docker(config):
        raise PolicyError(
            "a sample has its own Docker environment, and Inspect would use that in the place of the policy",
            fix=f"use `--sandbox immure`, and name the policy's file in {RUN_POLICY}",
        )
