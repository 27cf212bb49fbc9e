"""Configure git to send a granted secret's placeholder as its password, and to use HTTPS for SSH remotes."""

import re
from collections.abc import Iterator, Mapping, Sequence

from immure.credentials.lease import Lease
from immure.policy import hosts
from immure.policy.sections.network import NetworkGrant

#: One git setting, as (section, subsection, key, value).
Setting = tuple[str, str, str, str]

_SSH_REMOTE = re.compile(r"(?:git\+)?ssh://(?:[\w.-]+@)?([\w.-]+)(?::\d+)?/|(?:[\w.-]+@)?([\w.-]+):(?!//)/?")
#: Hosts that serve only SSH, for networks that block its usual port, and where their repositories are over HTTPS.
_HTTPS_HOSTS = {"ssh.github.com": "github.com", "altssh.gitlab.com": "gitlab.com"}


def settings(grants: Sequence[NetworkGrant], leases: Mapping[str, Lease], remotes: Sequence[str]) -> Iterator[Setting]:
    """Yield git's credential helpers and URL rewrites. `remotes` are the URLs in the workspace's repository."""
    rewritten: set[str] = set()
    for grant in sorted(grants, key=lambda grant: (-grant.host.specificity, 443 not in grant.ports)):
        usable = [leases[name] for name in grant.secret if name in leases and _suits_git(leases[name])]
        if not usable or not grant.ports:
            continue
        answer = f"echo username={usable[0].secret.username}; echo password={usable[0].placeholder}"
        prefixes = _ssh_prefixes(grant, remotes)
        for host in dict.fromkeys((str(grant.host), *prefixes.values())):
            for port in grant.ports:
                for scheme in ("https", "http"):
                    yield "credential", _origin(scheme, host, port), "helper", f"!f() {{ {answer}; }}; f"
        port = 443 if 443 in grant.ports else max(grant.ports)
        for prefix in prefixes.keys() - rewritten:
            yield "url", f"{_origin('http' if port == 80 else 'https', prefixes[prefix], port)}/", "insteadOf", prefix
        rewritten.update(prefixes)


def _suits_git(lease: Lease) -> bool:
    return not lease.aws and (lease.secret.header or "authorization").lower() == "authorization"


def _origin(scheme: str, host: str, port: int) -> str:
    return f"{scheme}://{hosts.with_port(host, port)}".removesuffix(":443" if scheme == "https" else ":80")


def _ssh_prefixes(grant: NetworkGrant, remotes: Sequence[str]) -> dict[str, str]:
    """Return the host for each prefix of an SSH remote that leads to this grant."""
    host = str(grant.host)
    prefixes = {} if "*" in host or ":" in host else {f"git@{host}:": host, f"ssh://git@{host}/": host}
    for remote in remotes:
        if match := _SSH_REMOTE.match(remote):
            named = (match[1] or match[2]).lower().removesuffix(".")
            if grant.host.covers(named := _HTTPS_HOSTS.get(named, named)):
                prefixes[match[0]] = named
    return prefixes
