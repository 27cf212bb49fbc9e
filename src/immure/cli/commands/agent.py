"""`immure agent`: run a coding agent as `immure run` would, under its profile and with a home for this project."""

import argparse
import hashlib
import os
import re
import shutil

import msgspec

from immure.cli import current_folder
from immure.cli.commands.run import run
from immure.cli.flags import policy_from
from immure.cli.project_policy import trusted_project_policy
from immure.errors import ImmureError, PolicyError
from immure.policy import Policy, loading, profiles, program
from immure.policy.program import Program
from immure.policy.values import HomeName
from immure.text import clipped, did_you_mean
from immure.walls.diagnosis import require_linux

#: With one of these an agent only describes itself, and so needs no key.
_ONLY_PRINTING = {"--help", "-h", "--version"}


def main(options: argparse.Namespace) -> int:
    require_linux()
    name, arguments = options.name, options.arguments
    if (folder := current_folder()) is None:
        raise PolicyError("the current folder no longer exists")
    how = _program_of(name)
    _refuse_prompt_as_policy(name, options.policy)
    if not options.policy and (project_file := trusted_project_policy(folder)):
        options.policy.append(project_file)
    options.profile.insert(0, name)
    policy = _for_agent(policy_from(options), name, folder)
    if not policy.image:
        _require_installed(how, policy)
    if not (_ONLY_PRINTING.intersection(arguments) or set(arguments[:1]).intersection(how.keyless)):
        _require_key(name, how, policy)
    return run(policy, [*how.command, *arguments], options)


def _program_of(name: str) -> Program:
    known = profiles.available()
    if name in known and (found := program.read(loading.documents_of(name))).command:
        return found
    if name in known:
        raise PolicyError(
            f"the profile {name} starts no agent, since it has no `command` under [program]",
            fix=f"add it to an agent, as in `immure agent claude --profile {name}`",
        )
    agents = [
        each for each in profiles.in_folder(profiles.BUILT_IN) if program.read(loading.documents_of(each)).command
    ]
    raise PolicyError(
        f"there is no agent `{clipped(name, 80)}`{did_you_mean(name, known)}",
        fix=f"choose {', '.join(agents)}, or write a profile for it in {profiles.users_folder()}",
    )


def _refuse_prompt_as_policy(name: str, paths: list[str]) -> None:
    """Explain `immure agent claude -p PROMPT`, in which `-p` is immure's own option."""
    for path in paths:
        if not path.endswith(".toml") and not os.path.lexists(os.path.expanduser(path)):
            raise PolicyError(
                f"-p names a policy file here, and there is no file `{clipped(path, 80)}`",
                fix=f"put the agent's own arguments after `--`, as in `immure agent {name} -- -p PROMPT`",
            )


def _for_agent(policy: Policy, name: str, folder: str) -> Policy:
    """Give a policy the agent's name and its kept home, unless the user has chosen others."""
    replace = msgspec.structs.replace
    if policy.agent in (Policy().agent, *(each.profile for each in policy.added_up)):
        policy = replace(policy, agent=name)
    return replace(policy, files=replace(policy.files, home=policy.files.home or _home_name(name, policy, folder)))


def _home_name(name: str, policy: Policy, folder: str) -> HomeName:
    """Name the home after the agent and the project's real path. A git remote would not do: a workload can set that.

    A run with an empty workspace has a home apart, since the usual one has the project's text in its history.
    """
    from immure.walls.rootfs import user
    from immure.workspace.git.repository import top_level
    from immure.workspace.grants.resolution import workspace_path

    home = os.path.realpath(user.current().home)
    workspace = workspace_path(policy, home)
    project = os.path.realpath(workspace or top_level(folder, home))
    digest = hashlib.sha256(ascii((name, project, workspace is None)).encode()).hexdigest()
    label = re.sub(r"[^A-Za-z0-9_.-]+", "_", f"{name}-{os.path.basename(project)}")
    return HomeName(f"{label[:43]}-{digest[:16]}")


def _require_installed(how: Program, policy: Policy) -> None:
    if not shutil.which(how.command[0], path=policy.env.set.get("PATH")):
        raise ImmureError(
            f"`{how.command[0]}` is not on your PATH, and immure runs your own copy of it",
            fix=f"install it: {how.install}" if how.install else "install it, or add its folder to PATH",
        )


def _require_key(name: str, how: Program, policy: Policy) -> None:
    passed = [each for each in policy.env.passed if os.environ.get(each)]
    if how.keys and {*policy.secrets, *policy.env.set, *passed}.isdisjoint(how.keys):
        otherwise = f"; or {how.without_key}" if how.without_key else ""
        raise ImmureError(
            f"{name} has no key for its model",
            fix=f"export {how.keys[0]}, which immure lends without showing it{otherwise}",
        )
