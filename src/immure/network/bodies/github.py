"""Work out which repositories a request to GitHub's GraphQL API reads and changes. There is no I/O here.

The API is one graph, in which any object leads to any other. So a field with subfields must be in a table below, or
else it is the action `github:other/FIELD`. A mutation names its objects by opaque ids, and an id's repository is known
only from GitHub's own answer to an earlier query.
"""

import contextlib
import re
import threading
from collections.abc import Iterator
from typing import Any

import msgspec

from immure.network.bodies import graphql
from immure.network.bodies.graphql import Field
from immure.policy.requests import Action
from immure.text import clipped

#: The repositories that an object belongs to, each as `owner/name`. There are two if a mutation named both.
Repositories = frozenset[str]
#: The keys that lead to a value in a response.
Path = tuple[str, ...]


def _words(*lines: str) -> frozenset[str]:
    return frozenset(" ".join(lines).split())


#: From a part of a repository, these fields lead to another part of the same one.
WITHIN = _words(
    "nodes edges node pageInfo",
    "pullRequest pullRequests issue issues issueOrPullRequest pullRequestTemplates issueTemplates",
    "comments comment commentEdge reviews latestReviews reviewThreads reviewRequests pullRequestReview",
    "files autoMergeRequest reactionGroups label labels milestone milestones",
    "commits commit mergeCommit potentialMergeCommit authors history",
    "defaultBranchRef baseRef ref refs target object tree entries compare branchProtectionRule",
    "statusCheckRollup contexts checkRunCountsByState statusContextCountsByState checkSuite workflowRun workflow",
    "release releases latestRelease releaseAssets",
)
#: These fields lead to a person, a team, a project or another repository, of which only `NAMES` may be read.
OUTSIDE = _words(
    "owner author editor mergedBy enabledBy user users assignees assignedActors assignableUsers suggestedActors",
    "requestedReviewer organization repository headRepository headRepositoryOwner headRef parent forks",
    "projectCards projectItems closingIssuesReferences primaryLanguage licenseInfo",
    "issueType subIssues subIssuesSummary blockedBy blocking",
)
#: What says who or what an outside object is, and the fields on the way to that.
NAMES = _words(
    "__typename id databaseId login name slug nameWithOwner url sshUrl number title optionId",
    "description isPrivate hasIssuesEnabled hasWikiEnabled viewerPermission",
    "state color total completed percentCompleted",
    "nodes totalCount pageInfo hasNextPage endCursor",
    "owner organization repository defaultBranchRef project column fieldValueByName",
)
#: A pull request's text can make this field lead to any issue that the token can see, so it shows no more than names.
_CHOSEN_BY_TEXT = {"closingIssuesReferences": NAMES - _words("title description state")}
#: Any other argument could look up an outside object of the workload's choosing.
_PAGING = _words("first last after before")
#: These fields of a query say nothing of anybody's data.
_ABOUT_THE_API = _words("__typename __type __schema rateLimit")
#: These values are credentials.
_CREDENTIALS = _words("tempCloneToken")
#: In a mutation's input, these ids are of people, or are the client's own.
_NOT_TARGETS = _words("clientMutationId assigneeIds actorIds userIds teamIds botIds")
#: These mutations can do the work of another, by setting `state`.
_CLOSING = {"updatePullRequest": "closePullRequest", "updateIssue": "closeIssue"}

_MAX_KNOWN, _MAX_INPUTS = 50_000, 5000


class KnownIds:
    """The repositories of the objects that GitHub has shown to one sandbox. The oldest are forgotten first."""

    def __init__(self) -> None:
        self._known: dict[str, Repositories] = {}
        self._lock = threading.Lock()

    def add(self, node_id: str, repositories: Repositories) -> None:
        with self._lock:
            self._known.pop(node_id, None)
            self._known[node_id] = repositories
            if len(self._known) > _MAX_KNOWN:
                del self._known[next(iter(self._known))]

    def repositories_of(self, node_id: object) -> Repositories:
        with self._lock:
            if isinstance(node_id, str) and node_id in self._known:
                return self._known[node_id]
        raise ValueError(
            f"the id {clipped(str(node_id), 80)} has not come from a query of a granted repository in this sandbox"
        )


class GithubRequest:
    """One request's `actions`. Making it raises ValueError if they cannot be told."""

    def __init__(self, body: bytes, known: KnownIds) -> None:
        self._known = known
        self._actions: dict[str, None] = {}
        #: The field that gives each path of the response, and the repositories of its object.
        self._sources: dict[Path, tuple[str, Repositories]] = {}
        self._inputs_left = _MAX_INPUTS
        operation = graphql.read(body)
        if operation.kind == "subscription":
            raise ValueError("it is a subscription")
        for field in operation.fields:
            if operation.kind == "mutation":
                self._mutation(field)
            else:
                self._query(field)
        self.actions = [Action("github", tuple(each.encode().split(b"/"))) for each in self._actions]

    def _query(self, field: Field) -> None:
        if field.name == "repository":
            parts = [field.arguments.get("owner"), field.arguments.get("name")]
            if not all(isinstance(part, str) and re.fullmatch(r"[\w.-]{1,100}", part, re.ASCII) for part in parts):
                raise ValueError("it names a repository by something that is not an owner and a name")
            self._within(field, (), frozenset(["{}/{}".format(*parts).lower()]))
        elif field.name == "node":
            self._within(field, (), self._known.repositories_of(field.arguments.get("id")))
        else:
            self._note_source(field, (), frozenset())
            if field.name == "viewer":
                self._actions["viewer"] = None
                self._outside(field, NAMES)
            elif field.name not in _ABOUT_THE_API:
                self._actions[f"other/{field.name}"] = None

    def _mutation(self, field: Field) -> None:
        repositories = frozenset[str]().union(*map(self._known.repositories_of, self._targets(field.arguments)))
        if not repositories:
            raise ValueError(f"its mutation {field.name} names nothing in a repository")
        names = [field.name]
        if field.name in _CLOSING and isinstance(given := field.arguments.get("input"), dict) and given.get("state"):
            names.append(_CLOSING[field.name])
        self._actions |= dict.fromkeys(f"{name}/{each}" for name in names for each in sorted(repositories))
        self._within(field, (), repositories)

    def _targets(self, arguments: dict[str, Any]) -> Iterator[object]:
        """Yield each id in a mutation's arguments, and each repository that is given by name, which is never known."""
        pending: list[tuple[str, Any]] = list(arguments.items())
        while pending:
            key, value = pending.pop()
            self._inputs_left -= 1
            if self._inputs_left < 0:
                raise ValueError(f"its mutations have more than {_MAX_INPUTS:,} values")
            if isinstance(value, dict):
                pending += value.items()
            elif isinstance(value, list):
                pending += [(key, each) for each in value]
            elif value is not None and key not in _NOT_TARGETS and re.search(r"(^id|Id)s?$|NameWithOwner$", key):
                yield value

    def _within(self, field: Field, above: Path, repositories: Repositories) -> None:
        self._actions |= dict.fromkeys(f"read/{each}" for each in sorted(repositories))
        path = self._note_source(field, above, repositories)
        for child in field.children:
            if child.name in WITHIN:
                self._within(child, path, repositories)
                continue
            self._note_source(child, path, frozenset() if child.children else repositories)
            if child.name in OUTSIDE:
                self._outside(child, _CHOSEN_BY_TEXT.get(child.name, NAMES))
            elif child.children or child.name in _CREDENTIALS:
                self._actions[f"other/{child.name}"] = None

    def _outside(self, field: Field, readable: frozenset[str]) -> None:
        for child in field.children:
            if child.name in readable and (child.arguments.keys() <= _PAGING or child.name == "fieldValueByName"):
                self._outside(child, readable)
            else:
                self._actions[f"other/{field.name}/{child.name}"] = None

    def _note_source(self, field: Field, above: Path, repositories: Repositories) -> Path:
        path = (*above, field.key)
        if self._sources.setdefault(path, (field.name, repositories)) != (field.name, repositories):
            raise ValueError(f"it uses the name `{field.key}` for two different fields")
        return path

    def learn(self, response: bytes | bytearray) -> bool:
        """Remember the ids that a response gives for parts of repositories. Returns False if it is not whole JSON."""
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            self._learn(msgspec.json.decode(response, type=dict[str, Any]).get("data"), ())
            return True
        return False

    def _learn(self, value: object, path: Path) -> None:
        if isinstance(value, list):
            for each in value:
                self._learn(each, path)
        elif isinstance(value, dict):
            for key in (key for key in value if (*path, key) in self._sources):
                self._learn(value[key], (*path, key))
        elif isinstance(value, str) and path and len(value) <= 200:
            name, repositories = self._sources[path]
            if name == "id" and repositories:
                self._known.add(value, repositories)
