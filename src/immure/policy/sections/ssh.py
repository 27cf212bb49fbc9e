"""`[[ssh]]` and `sign`: git's use of the caller's SSH and signing keys. `policy.keys` explains `Key`."""

import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, Self

from immure.policy import hosts, joins, keys
from immure.policy.joins import Data
from immure.policy.keys import Finding, Key, Pair, PolicySection
from immure.policy.requests import RequestRule
from immure.policy.sections.labels import AcceptedLabels, GivenLabels
from immure.policy.sections.network import Port
from immure.policy.values import Label

USUAL_PORT = 22
#: In a denial's fix, this joins `--allow` and `--ssh` where either may be what the user wants.
OR_FOR_GIT = ", or for git over SSH, "

_PAIRED = "Entries are paired by their host and port, and one without a partner is a finding."
#: The values of `push`, from the narrowest to the widest.
PUSHES = ("deny", "ask", "allow")
_URL = r"(?:git\+)?ssh://(?:[^/@]+@)?([\w.-]+|\[[\da-fA-F:]+\])(?::(\d{1,5}))?/|(?:[^/@:]+@)?([\w.-]+):(?!//)"


class SshHost(str):
    """A name, an address, or an alias from the caller's SSH configuration. Its case is kept, as aliases need."""

    @classmethod
    def read(cls, value: object) -> Self:
        if not isinstance(value, str):
            raise ValueError("expected a host name in quotes")
        if "*" in value:
            raise ValueError("name one host; your keys are not lent to a pattern")
        name = hosts.HostPattern.read(value)
        return cls(value.strip() if value.strip().lower() == name else name)


class RepositoryPattern(str):
    """A repository's path on its host. `*` stands for any text within a segment, and `**` for any segments."""

    @classmethod
    def read(cls, value: object) -> Self:
        name = repository_name(value) if isinstance(value, str) else ""
        try:
            RequestRule.read(f"* /{name}")
        except ValueError:
            name = ""
        if not name or ":" in name:
            raise ValueError('expected the path of a repository without its host, such as "acme/app" or "acme/*"')
        return cls(name)

    def matches(self, name: str) -> bool:
        return RequestRule(f"* /{self}").matches("*", name.encode().split(b"/"))

    def covers(self, other: Self) -> bool:
        return RequestRule(f"* /{self}").covers(RequestRule(f"* /{other}"))


def repository_name(path: str) -> str:
    """Return a repository's path without the slashes around it and `.git`, which servers take as optional."""
    return path.strip("/").removesuffix(".git")


def _compare_repositories(pair: "Pair[SshGrant]") -> Iterator[Finding]:
    new, old = pair.values
    if old is None or (new is None and pair.comparison.question == "within"):  # The outer list is enforced too.
        return
    for pattern in [RepositoryPattern("**")] if new is None else new:
        if not any(each.covers(pattern) for each in old):
            yield pair.new_entry("", f"{pair.subject}: git can now reach {pattern}", f"does not list {pattern}")


def _pushes_more(new: str, old: str) -> bool:
    return PUSHES.index(new) > PUSHES.index(old)


def _narrower_push(earlier: str, later: str, key: str) -> str:
    return min(earlier, later, key=PUSHES.index)


_PUSH = Key(keys.when(_pushes_more, "{subject}: `push` is now `{new}`"), keys.LAYERED, _narrower_push)


class SshGrant(PolicySection, frozen=True):
    host: Annotated[SshHost, Key(_PAIRED)]
    #: By default, the port that the caller's SSH configuration gives the host.
    port: Annotated[Port | None, Key(_PAIRED)] = None
    #: By default, every repository that the caller's keys can reach there.
    repositories: Annotated[tuple[RepositoryPattern, ...] | None, Key(_compare_repositories)] = None
    push: Annotated[Literal["allow", "ask", "deny"], _PUSH] = "allow"
    labels: GivenLabels = ()
    accepts: AcceptedLabels = ()

    shorthand = "host"

    @staticmethod
    def check_keys(table: dict[str, object]) -> None:
        if isinstance(table.get("push"), bool):
            raise ValueError('`push` is "allow", "ask" or "deny"')
        if isinstance(text := table.get("host"), str) and not {"/", "@"}.intersection(text):
            table["host"], port = hosts.split_port(text.strip())
            if port and table.setdefault("port", port) != port:
                raise ValueError("`host` and `port` name different ports")

    @property
    def name(self) -> str:
        """The host in its normal form."""
        return self.host.lower()

    @property
    def destination(self) -> str:
        return hosts.with_port(self.host, self.port) if self.port else str(self.host)

    @property
    def identity(self) -> tuple[str, int]:
        """What no two entries of one policy have in common."""
        return self.name, self.port or USUAL_PORT

    def covers(self, repository: str) -> bool:
        return self.repositories is None or any(each.matches(repository) for each in self.repositories)


def check_ssh(grants: Iterable[SshGrant]) -> None:
    """Raise ValueError if two entries are for the same host and port."""
    claimed: dict[tuple[str, int], int] = {}
    for number, grant in enumerate(grants):
        if (first := claimed.setdefault(grant.identity, number)) != number:
            raise ValueError(f"ssh[{first}] and ssh[{number}] both grant {grant.destination}; merge them")


def labels_of(policies: Iterable[Any], name: str) -> frozenset[Label]:
    """Return the labels that some policies give a host. Its other ports and protocols may serve the same data."""
    labels: set[Label] = set()
    for policy in policies:
        labels.update(label for grant in policy.ssh if grant.name == name for label in grant.labels)
        labels.update(label for grant in policy.network if grant.host.covers(name) for label in grant.labels)
    return frozenset(labels)


def push_rules(policies: Iterable[Any]) -> list[RequestRule]:
    """Return the `git:` rules in some policies' `ask` lists, which ask about pushes over SSH too.

    They do so at any host and for any repository, since SSH reaches one repository by many aliases and paths.
    """
    return [rule for policy in policies for grant in policy.network for rule in grant.ask or () if rule.reader == "git"]


def destination_of(url: str) -> tuple[str, int | None] | None:
    """Return the host of a git URL for SSH, in lower case, and its port if it has one. Other URLs give None."""
    if not (match := re.match(_URL, url)):
        return None
    return (match[1] or match[3]).lower().strip("[]").removesuffix("."), int(match[2]) if match[2] else None


def ssh_flag(host: str, port: int | None) -> str:
    return hosts.as_flag("--ssh", host, port) if port and port != USUAL_PORT else f"--ssh {host}"


def _compare_grants(pair: Pair[Any]) -> Iterator[Finding]:
    old = {each.identity: each for each in pair.old.ssh}
    if pair.comparison.question == "widens" and any(each.push == "allow" for each in pair.new.ssh):
        asked, was_asked = ({rule.split()[2] for rule in push_rules([each])} for each in (pair.new, pair.old))
        if old and (lost := sorted(was_asked - asked)):
            yield Finding(pair.key, f"a push over SSH no longer asks about {', '.join(lost)}")
    for number, grant in enumerate(pair.new.ssh):
        partner = old.get(grant.identity)
        # An entry without a port may mean another than 22. Beneath an outer policy, the gate sees to that.
        if partner and (partner.port == grant.port or pair.comparison.question == "within"):
            yield from pair.descend(grant, partner, f"[{number}]", f"{grant.destination} over SSH")
        else:
            widens = f"git can now use your SSH keys at {grant.destination}"
            yield pair.new_entry(f"[{number}]", widens, f"does not grant SSH to {grant.destination}")


def _identity(entry: Data) -> object:
    return entry["host"].lower(), entry.get("port", USUAL_PORT)


# Each node of a cluster would use the keys of its own account.
SSH = Key(_compare_grants, join=joins.entries(_identity, SshGrant.join), portable=keys.node_state)
SIGN = Key(
    keys.when(keys.turned_on, "it can now sign commits and tags with your key"),
    keys.when(keys.turned_on, "{outer} does not sign"),
    joins.greatest,
    keys.node_state,
)
