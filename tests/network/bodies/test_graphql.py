"""What requests to GitHub's GraphQL API are taken to do."""

import json

import pytest

from immure.network.bodies.github import GithubRequest, KnownIds

APP, OTHER = 'repository(owner: "Acme", name: "app")', 'repository(owner: "acme", name: "other")'
READ = "github:read/acme/app"


def request(query, known=None, **variables):
    return GithubRequest(json.dumps({"query": query, "variables": variables}).encode(), known or KnownIds())


def actions(query, known=None, **variables):
    return {str(action) for action in request(query, known, **variables).actions}


@pytest.fixture
def known():
    ids = KnownIds()
    query = f"{{ a: {APP} {{ id pullRequests {{ nodes {{ key: id }} }} }} b: {OTHER} {{ id }} }}"
    data = {"a": {"id": "R1", "pullRequests": {"nodes": [{"key": "PR1"}]}}, "b": {"id": "R2"}}
    assert request(query, ids).learn(json.dumps({"data": data}).encode())
    return ids


@pytest.mark.parametrize(
    ("query", "beyond"),
    [
        (f"{{ {APP} {{ parent {{ name owner {{ login }} }} issues {{ nodes {{ title }} }} }} }}", None),
        (f"{{ {APP} {{ parent {{ sshUrl }} issue(number: 1) {{ subIssues {{ nodes {{ title state }} }} }} }} }}", None),
        (
            f"{{ {APP} {{ pullRequest {{ closingIssuesReferences {{ nodes {{ url title }} }} }} }} }}",
            "other/nodes/title",
        ),
        (f"{{ {APP} {{ id }} viewer: {OTHER} {{ id }} }}", "read/acme/other"),
        (
            f"{{ {APP} {{ id }} ...f }} fragment f on Query {{ ... {{ b: {OTHER} @skip(if: true) {{ id }} }} }}",
            "read/acme/other",
        ),
        (
            f'query($n: String = "other") {{ {APP} {{ id }} b: repository(owner: "acme", name: $n) {{ id }} }}',
            "read/acme/other",
        ),
        (f"{{ {APP} {{ owner {{ login: repositories {{ nodes {{ name }} }} }} }} }}", "other/owner/repositories"),
        (f'{{ {APP} {{ owner {{ repository(name: "other") {{ description }} }} }} }}', "other/owner/repository"),
        (f"{{ {APP} {{ parent {{ issues {{ nodes {{ title }} }} }} }} }}", "other/parent/issues"),
        (f"{{ {APP} {{ issue(number: 1) {{ timelineItems {{ totalCount }} }} }} }}", "other/timelineItems"),
        (f"{{ {APP} {{ issue(number: 1) {{ author {{ ... on User {{ email }} }} }} }} }}", "other/author/email"),
        (f"{{ {APP} {{ name: tempCloneToken }} }}", "other/tempCloneToken"),
        (f'{{ {APP} {{ id }} search(query: "a") {{ issueCount }} }}', "other/search"),
        (f'{{ {APP} {{ id }} nodes(ids: ["R2"]) {{ id }} }}', "other/nodes"),
        (f'{{ {APP} {{ id }} node(id: "R2") {{ id }} }}', "read/acme/other"),
    ],
)
def test_each_way_out_of_a_repository_is_an_action_of_its_own(query, beyond, known):
    assert actions(query, known) == {READ, *([f"github:{beyond}"] if beyond else [])}


def test_a_mutation_acts_on_the_repository_of_each_id(known):
    def mutate(name, /, **given):
        found = actions(f"mutation($i: X) {{ addComment: {name}(input: $i) {{ clientMutationId }} }}", known, i=given)
        return {each.removeprefix("github:") for each in found if not each.startswith("github:read/")}

    assert mutate("createPullRequest", repositoryId="R1", title="R2") == {"createPullRequest/acme/app"}
    assert mutate("createPullRequest", repositoryId="R1", headRepositoryId="R2") > {"createPullRequest/acme/other"}
    assert mutate("updatePullRequest", pullRequestId="PR1", assigneeIds=["U1"]) == {"updatePullRequest/acme/app"}
    assert "closePullRequest/acme/app" in mutate("updatePullRequest", pullRequestId="PR1", state="CLOSED")
    for given in ({"labelIds": ["L9"]}, {"subjectId": 5}, {"branch": {"repositoryNameWithOwner": "a/b"}}):
        with pytest.raises(ValueError, match="has not come from a query"):
            mutate("updatePullRequest", pullRequestId="PR1", **given)
    with pytest.raises(ValueError, match="names nothing"):
        mutate("createRepository", name="loot")


def test_only_a_true_id_of_a_repositorys_own_part_is_learnt():
    ids = KnownIds()
    query = f"{{ viewer {{ id }} {APP} {{ id: description real: id parent {{ id }} }} }}"
    data = {"viewer": {"id": "X"}, "repository": {"id": "X", "real": "R1", "parent": {"id": "X"}}}
    request(query, ids).learn(json.dumps({"data": data}).encode())
    assert ids.repositories_of("R1") == {"acme/app"}
    with pytest.raises(ValueError, match="has not come"):
        ids.repositories_of("X")


@pytest.mark.parametrize(
    ("body", "told"),
    [
        ('{"query": "{viewer{login}}", "query": "{viewer{email}}"}', "twice"),
        ('[{"query": "{viewer{login}}"}]', "one object"),
        ('{"query": "{viewer{login}}", "id": "stored"}', "one object"),
        ('{"query": "{viewer{login}}", "variables": "{}"}', "an object"),
        ("[" * 100_000, "too large"),
        *(
            (json.dumps({"query": query}), told)
            for query, told in (
                ("query a {viewer{login}} query b {viewer{email}}", "exactly one"),
                ('{repository(owner: "acme", name: "app", name: "other") {id}}', "twice"),
                ("{...f} fragment f on Query {__typename} fragment f on Query {viewer{email}}", "twice"),
                ("{...f} fragment f on Query {...f ...f}", "too deep"),
                ("{...f}", "does not define"),
                ("{__typename #\rviewer{email}\n}", "control character"),
                ('{repository(owner: "acme", name: "app/../other") {id}}', "not an owner and a name"),
                (f"{{ {APP} {{ ... on A {{ x: id }} ... on B {{ x: description }} }} }}", "two different fields"),
                ("subscription {viewer{login}}", "subscription"),
                ("{a" * 3000 + "}" * 3000, "too large"),
            )
        ),
    ],
    ids=range(15),
)
def test_what_could_be_read_in_two_ways_is_refused(body, told):
    with pytest.raises(ValueError, match=told):
        GithubRequest(body.encode(), KnownIds())
