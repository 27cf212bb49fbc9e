"""Find the project's repository on GitHub and the user's token, and grant that token for that repository alone."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from immure import paths, state
from immure.errors import PolicyError
from immure.policy import hosts
from immure.policy.discovery import github_rules
from immure.state import remotes
from immure.text import clipped

_OWNER_AND_NAME = r"(?P<owner>[\w-][\w.-]{0,99})/(?P<name>(?!\.+(?:\.git)?/?\Z)[\w.-]{1,100}?)(?:\.git)?/?"
_SPELLINGS = (
    rf"https://(?:[^/@]*@)?(?P<host>[\w.-]+(?::\d+)?)/{_OWNER_AND_NAME}",
    rf"(?:git\+)?(?:ssh|git)://(?:[^/@]*@)?(?P<host>[\w.-]+)(?::\d+)?/{_OWNER_AND_NAME}",
    rf"(?:[\w.-]+@)?(?P<host>[\w.-]+):/?{_OWNER_AND_NAME}",
)
_GITHUB = "github.com"
_NAME_IT = "name the repository, as in GH_REPO=OWNER/NAME"
_MAX_DEFAULT_BRANCHES = 10


class Repository(NamedTuple):
    #: In lower case, and with its port if that was written.
    host: str
    owner: str
    name: str

    def __str__(self) -> str:
        return "/".join(self).lower()


class _Remote(NamedTuple):
    repository: Repository
    is_from_a_task: bool
    default_branch: str | None


def discover(folder: str, is_preview: bool) -> dict[str, Any]:
    repositories, default_branches = _choose(os.path.realpath(folder), is_preview)
    origin, upstream = repositories["origin"], repositories.get("upstream")
    variable, source = _token(origin.host)
    host, port = hosts.split_port(origin.host)
    is_hosted = _is_hosted_by_github(origin.host)
    own, other = f"{origin.owner}/{origin.name}", upstream and f"{upstream.owner}/{upstream.name}"
    git = github_rules.for_git(own, other, default_branches)
    api = github_rules.for_api(own, other, *(("", "/graphql") if is_hosted else ("/api/v3", "/api/graphql")))
    rules = {host: git, f"api.{host}": api} if is_hosted else {host: {key: git[key] + api[key] for key in git}}
    return {
        "network": [{"host": name, "ports": [port or 443], "secret": variable, **each} for name, each in rules.items()],
        "secrets": {variable: {"from": source}},
        "env": {"set": {} if origin.host == _GITHUB else {"GH_HOST": origin.host}},
    }


def _choose(folder: str, is_preview: bool) -> tuple[dict[str, Repository], list[str]]:
    """Return the repositories of `origin` and perhaps `upstream`, and the default branches. No task chose any of them.

    A remote counts if it leads where it did last time, if it is new and no task wrote it, or if GH_REPO names it.
    """
    project = _project(folder)
    pins = remotes.pins_of(project)
    found, named = dict(_remotes(project)), _named_by_caller()
    if named and str(named) not in (str(each.repository) for each in found.values()):
        return {"origin": named}, []

    def is_trusted(name: str) -> bool:
        repository, last = str(found[name].repository), pins.repositories.get(name)
        return repository in (str(named), last) or not (last or found[name].is_from_a_task)

    if "origin" not in found:
        raise PolicyError(f"the github profile finds no remote `origin` on GitHub in {project}", fix=_NAME_IT)
    origin = found["origin"]
    if not is_trusted("origin"):
        last = pins.repositories.get("origin")
        why = f"it was {last} last time" if last else "a task has given a remote that URL"
        raise PolicyError(
            f"`origin` in {project} is {origin.repository}, but {why}, so your token is not lent",
            fix=f"if that is the repository you mean, run once with GH_REPO={origin.repository}",
        )
    chosen = {
        name: each.repository
        for name, each in found.items()
        if is_trusted(name) and each.repository.host == origin.repository.host
    }
    # A task can change which branch seems to be the default, so one that ever was stays so.
    branches = list(dict.fromkeys([*pins.default_branches, *filter(None, [origin.default_branch])]))
    now = msgspec.structs.replace(
        pins,
        repositories=pins.repositories | {name: str(each) for name, each in chosen.items()},
        default_branches=branches[:_MAX_DEFAULT_BRANCHES],
    )
    if now != pins and not is_preview:
        state.ensure()
        remotes.save(now)
    return chosen, branches


def _project(folder: str) -> str:
    """Return the nearest folder that has a repository, or had one. It is never HOME or above, unless `folder` is."""
    home = os.path.realpath(os.path.expanduser("~"))
    for candidate in paths.lineage(folder):
        if paths.within(home, candidate):
            break
        if os.path.lexists(f"{candidate}/.git") or remotes.pins_of(candidate).repositories:
            return candidate
    return folder


def _remotes(project: str) -> Iterator[tuple[str, _Remote]]:
    """Yield the project's remotes that are on GitHub. libgit2 reads them, and runs nothing that a repository names."""
    import pygit2

    try:
        git = pygit2.Repository(f"{project}/.git", pygit2.enums.RepositoryOpenFlag.NO_SEARCH)
    except pygit2.GitError:
        return
    if _is_redirected(project, os.path.realpath(git.path)):
        return
    for name in remotes.NAMES:
        with contextlib.suppress(KeyError, ValueError, pygit2.GitError):
            urls = [str(each) for each in git.config.get_multivar(f"remote.{name}.url")]
            # The second spelling has the user's `insteadOf` applied.
            if urls and (repository := _on_github(urls[0]) or _on_github(git.remotes[name].url or "")):
                head = git.references.get(f"refs/remotes/{name}/HEAD")
                target = head.target if head is not None and isinstance(head.target, str) else ""
                branch = target.removeprefix(f"refs/remotes/{name}/")[:200] or None
                yield name, _Remote(repository, any(map(remotes.was_written, urls)), branch)


def _is_redirected(project: str, git_folder: str) -> bool:
    """Return whether `.git` leads to another repository within the project, as a task could have made it do."""
    pointer = paths.read_small(f"{git_folder}/commondir") or "."
    common = os.path.realpath(os.path.join(git_folder, pointer.strip()))
    return common != f"{project}/.git" and paths.within(common, project)


def _on_github(url: str) -> Repository | None:
    for spelling in _SPELLINGS:
        if match := re.fullmatch(spelling, url, re.ASCII):
            host = re.sub(r"^(ssh|www)\.(?=github\.com\Z)", "", match["host"].lower().removesuffix(":443"))
            is_known = host == _GITHUB or host in _enterprise_hosts()
            return Repository(host, match["owner"], match["name"]) if is_known else None
    return None


def _named_by_caller() -> Repository | None:
    """Return the repository in GH_REPO, which is `[HOST/]OWNER/NAME` or a URL, as for `gh`."""
    if not (text := os.environ.get("GH_REPO", "").strip()):
        return None
    host = "" if text.count("/") > 1 else f"{os.environ.get('GH_HOST', '').strip() or _GITHUB}/"
    if repository := _on_github(text) or _on_github(f"https://{host}{text}"):
        return repository
    raise PolicyError(
        f"GH_REPO is not a repository on GitHub: {clipped(text.rpartition('@')[2], 200)}",
        fix="write it as OWNER/NAME; for GitHub Enterprise Server, set GH_HOST too",
    )


def _is_hosted_by_github(host: str) -> bool:
    return host == _GITHUB or host.endswith(".ghe.com")


def _enterprise_hosts() -> set[str]:
    """Return the hosts that the user has told `gh` of. A remote on any other is not GitHub's, and gets no token."""
    return {*_logins(), os.environ.get("GH_HOST", "").strip().lower()}


def _logins() -> set[str]:
    """Return the hosts at which `gh` has logged in. Its file lists them even if the tokens are in a keyring."""
    config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    text = paths.read_small(f"{os.environ.get('GH_CONFIG_DIR') or f'{config}/gh'}/hosts.yml") or ""
    return set(re.findall(r"^\ufeff?([\w.-]+(?::\d+)?):", text.lower(), re.MULTILINE))


def _token(host: str) -> tuple[str, object]:
    """Return the variable in which `gh` looks for a host's token, and the source of the user's."""
    kind = "TOKEN" if _is_hosted_by_github(host) else "ENTERPRISE_TOKEN"
    variables = (f"GH_{kind}", f"GITHUB_{kind}")
    for variable in variables:
        if os.environ.get(variable, "").strip():
            return variables[0], f"env:{variable}"
    if host in _logins() and shutil.which("gh"):
        return variables[0], {"command": ["gh", "auth", "token", "--hostname", host], "folder": "/"}
    raise PolicyError(f"there is no token for {host}", fix=f"set {variables[0]}, or log in with `gh auth login`")
