"""Draft a project's immure.toml from the names of its files and from its git remote, running nothing of its own."""

import json
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from immure import paths
from immure.errors import ImmureError
from immure.policy import Policy, discovery, hosts
from immure.text import escape_controls
from immure.workspace.git import config as gitconfig
from immure.workspace.git import repository

#: The files that show a language whose packages the `packages` profile can fetch.
_WITH_PROFILE = {
    "Python": "uv.lock poetry.lock Pipfile.lock pdm.lock pyproject.toml requirements.txt setup.py Pipfile",
    "JavaScript": "package-lock.json pnpm-lock.yaml yarn.lock bun.lock bun.lockb package.json",
    "Rust": "Cargo.lock Cargo.toml",
}
_WITHOUT_PROFILE = {
    "Go": "go.sum go.mod",
    "Java": "pom.xml build.gradle build.gradle.kts",
    "Ruby": "Gemfile.lock Gemfile",
    "PHP": "composer.lock composer.json",
}
_AGENTS = {
    "claude": "CLAUDE.md .claude",
    "codex": "AGENTS.md .codex",
    "gemini": "GEMINI.md .gemini",
    "opencode": "opencode.json opencode.jsonc .opencode",
    "aider": ".aider.conf.yml .aiderignore",
}
_MAX_FOLDERS = 200
_URL = r"(?P<scheme>[a-z+]+)://(?:[^/]*@)?(?P<host>[^/]+)/.*"
_SCP_STYLE = r"(?:[^/]*@)?(?P<host>[^/:]+):.*"

_EXAMPLES = """\
# [files]
# hide = ["private"]        # Secrets in .env files and the like already show as stand-ins.
# read = ["~/reference"]

# Any other host. After a run, `immure suggest last` prints the entries that it lacked.
# [[network]]
# host = "docs.example.com"
# allow = ["GET /**"]
"""


class Remote(NamedTuple):
    host: str
    port: int | None
    is_ssh: bool


def draft(project: str) -> str:
    """Return the text of a policy for the project at this real path."""
    at_top = _names_in(project)
    folders = [f"{project}/{name}" for name in sorted(at_top) if not name.startswith(".")]
    nearby = at_top.union(*map(_names_in, [*filter(os.path.isdir, folders)][:_MAX_FOLDERS]))
    remote = _remote(project)
    is_on_github = bool(remote and (remote.host == "github.com" or not _why_no_github(project)))
    agents = list(_found(_AGENTS, at_top)) or ["claude"]
    lines = [
        "# What an agent may do in this project, besides changing its files and reaching its own model.",
        "# Read it, run `immure trust`, and then " + " or ".join(f"`immure agent {name}`" for name in agents) + ".",
        "version = 1",
        "",
        *_profiles(project, _found(_WITH_PROFILE, nearby), is_on_github),
        "# sign = true  # Sign commits with your key, which stays outside.",
        *_advice(_found(_WITHOUT_PROFILE, nearby), None if is_on_github else remote),
        "",
    ]
    return "\n".join([*lines, _EXAMPLES])


def _profiles(project: str, languages: dict[str, str], is_on_github: bool) -> list[str]:
    wanted = {}
    if languages:
        found = ", ".join(f"{language} ({file})" for language, file in languages.items())
        wanted["packages"] = f"Install, and never publish, for {found}."
    if is_on_github:
        wanted["github"] = "Fetch, push to a branch and open pull requests, in this repository alone."
    entries = []
    for name, purpose in wanted.items():
        problem = _why_no_github(project) if name == "github" else None
        entries.append(f'    # "{name}",  # Left out for now: {problem}' if problem else f'    "{name}",  # {purpose}')
    listing = ["profiles = [", *entries, "]"] if entries else ["profiles = []"]
    return ["# `immure profiles` lists the others.", *listing]


def _why_no_github(project: str) -> str | None:
    """Return, on one line, why a policy with the profile `github` would not load here."""
    try:
        with discovery.preview():
            Policy.from_dict({"profiles": ["github"], "workspace": {"path": project}})
    except ImmureError as error:
        return escape_controls("; ".join(filter(None, (error.message, error.fix))))
    return None


def _advice(languages: dict[str, str], remote: Remote | None) -> Iterator[str]:
    if languages:
        yield ""
        yield f"# No profile fetches packages for {' or '.join(languages)}. Grant your index under [[network]], below."
    if remote:
        yield ""
        if remote.is_ssh:
            yield "# Fetch and push through your own ssh-agent, with no key inside."
            yield f"# ssh = [{json.dumps(hosts.with_port(remote.host, remote.port) if remote.port else remote.host)}]"
        else:
            yield "# Fetch from the git remote, and never push."
            yield "# [[network]]"
            yield f"# host = {json.dumps(remote.host)}"
            yield f"# ports = [{remote.port or 443}]"
            yield '# allow = ["GET /**", "POST /**/git-upload-pack"]'


def _names_in(folder: str) -> set[str]:
    try:
        return set(os.listdir(folder))
    except OSError:
        return set()


def _found(table: dict[str, str], names: set[str]) -> dict[str, str]:
    """Return each key of a table that one of these files points to, with the first such file."""
    first = {key: next((file for file in files.split() if file in names), None) for key, files in table.items()}
    return {key: file for key, file in first.items() if file}


def _remote(project: str) -> Remote | None:
    """Return the host of `origin`, or else of the first remote. The rest of its URL may hold a password."""
    found = repository.at(project)
    settings = gitconfig.parse_leniently(found and paths.read_small(f"{found.common}/config"))
    urls = {each.name: each.value for each in settings if (each.section, each.key) == ("remote", "url")}
    url = urls.get("origin") or next(iter(urls.values()), "")
    if not (match := re.fullmatch(_URL if "://" in url else _SCP_STYLE, url[:2000])):
        return None
    try:
        host, port = hosts.split_port(match["host"])
        return Remote(hosts.normalise(host), port, is_ssh="ssh" in match.groupdict().get("scheme", "ssh"))
    except ValueError:
        return None
