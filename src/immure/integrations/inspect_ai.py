"""The sandbox provider "immure" for Inspect AI, which finds it by entry point. Each sample is a task of its own."""

import asyncio
import contextlib
import errno
import json
import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any, Literal, overload

from inspect_ai.util import (
    ComposeConfig,
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxEnvironmentSpec,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    is_compose_yaml,
    is_dockerfile,
    sandboxenv,
)
from pydantic import BaseModel, ConfigDict

from immure import AsyncSandbox, Denied, Policy, PolicyError, Result, SandboxGone
from immure.integrations.remarks import with_remarks
from immure.runtime.capture import abridged

__all__ = ["ImmureSandboxEnvironment", "sandbox_spec"]

#: Inspect's Docker provider uses the first of these that lies beside a task.
_DOCKER_FILES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile")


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


def _policy_of(config: SandboxEnvironmentConfigType | None) -> Policy:
    if config is None:
        return Policy()
    is_docker = isinstance(config, str) and (is_dockerfile(config) or is_compose_yaml(config))
    if is_docker or isinstance(config, ComposeConfig):
        raise PolicyError(
            f"the task's environment is in {config if is_docker else 'a compose configuration'}, and immure can "
            "neither build an image nor start services, so its samples would run on other programs than it means",
            fix="build the image yourself, name it as `image` in a policy, and use that in the file's place, as in "
            "`--sandbox immure:policy.toml`",
        )
    if isinstance(config, str):
        return Policy.load(config)
    if isinstance(config, PolicyConfig):
        return Policy.from_dict(config.model_dump())
    raise PolicyError(
        f"the config of an immure sandbox is a policy, not a {type(config).__name__}",
        fix="name a policy file, or use `sandbox_spec(policy)`",
    )


@contextlib.contextmanager
def _as_inspect_errors() -> Iterator[None]:
    """Convert errors to those that Inspect shows to the model. Any other error would end the sample."""
    try:
        yield
    except Denied as denied:
        raise PermissionError(errno.EACCES, denied.reason, denied.resource) from denied
    except SandboxGone as gone:
        raise SandboxUnavailableError(gone.message) from gone


def _require_whole_output(result: Result) -> None:
    limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
    longest = max(len(result.stdout), len(result.stderr))
    if longest > limit or result.truncated:
        named = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR if longest > limit else f"{longest} bytes"
        streams = result.text, result.stderr.decode(errors="replace")
        raise OutputLimitExceededError(named, "".join(abridged(each, limit) for each in streams))


def _could_not_be_executed(program: str, result: Result) -> bool:
    """Whether immure could not execute the program. A shell's own status 126 is an ordinary result."""
    return result.exit_code == 126 and result.stderr == os.fsencode(f"immure: {program}: Permission denied\n")


@sandboxenv(name="immure")
class ImmureSandboxEnvironment(SandboxEnvironment):
    """One sample's sandbox. To get its `AsyncSandbox`, use `sandbox().as_type(ImmureSandboxEnvironment).box`."""

    def __init__(self, box: AsyncSandbox) -> None:
        super().__init__()
        self.box = box
        self._identity: list[str] = []

    @classmethod
    def config_files(cls) -> list[str]:
        """List Docker's files so that they can be refused. Inspect passes them only to a provider that lists them."""
        return list(_DOCKER_FILES)

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return PolicyConfig(**config)

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        """Check the policy, so that a bad one fails once, before any sample."""
        _policy_of(config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        policy = _policy_of(config).without_settings()  # A score must not depend on who runs the evaluation.
        box = await asyncio.to_thread(AsyncSandbox, policy)  # Fetching secrets blocks.
        return {"default": cls(await box.__aenter__())}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await environment.as_type(cls).box.close()

    @classmethod
    async def task_cleanup(cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool) -> None:
        """Report that `--no-sandbox-cleanup` was ignored. Inspect tells a provider of that flag only here."""
        if not cleanup:
            logging.getLogger(__name__).error(
                "immure cannot honour --no-sandbox-cleanup: no sandbox outlasts its process, and the samples' private "
                "files are gone. To keep files, give the policy a workspace or a `files.write` grant."
            )

    def default_polling_interval(self) -> float:
        return 0.2

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        with _as_inspect_errors():
            await self._require_user(user)
            result = await self.box.run(cmd, timeout=timeout, stdin=input or b"", env=env, cwd=cwd or ".")
        errors = with_remarks(result.stderr.decode(errors="replace"), result)
        if result.ended == "time":
            output = abridged(result.text + errors, SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE)
            raise SandboxTimeoutError(f"{cmd[0]} timed out", output, reason="command")
        _require_whole_output(result)
        if _could_not_be_executed(cmd[0], result):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        return ExecResult(result.exit_code == 0, result.exit_code, result.text, errors)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        with _as_inspect_errors():
            await self._require_user(user)
            try:
                await self.box.files.write(file, contents)
            except OSError as error:
                if error.errno == errno.EROFS:
                    raise PermissionError(errno.EACCES, error.strerror, file) from error
                raise

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        with _as_inspect_errors():
            await self._require_user(user)
            try:
                content = await self.box.files.read(file, limit=SandboxEnvironmentLimits.MAX_READ_FILE_SIZE)
            except OSError as error:
                if error.errno == errno.EFBIG:
                    raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None) from error
                raise
        return content.decode() if text else content

    async def _require_user(self, user: str | None) -> None:
        """Refuse any user but the sandbox's only one, who may be given by name or number."""
        if user is None:
            return
        self._identity = self._identity or (await self.box.run("id -u; id -un", timeout=60)).text.split()
        if user not in self._identity:
            raise SandboxUserUnsupportedError(f"an immure sandbox has one user, and cannot act as {user!r}")
