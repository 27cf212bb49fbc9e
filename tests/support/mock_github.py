"""A mock of GitHub: `git http-backend`, and as much of the API as `gh` needs for pull requests."""

import base64
import json
import os
import subprocess
from pathlib import Path

import graphql

from support import git, need
from support.servers import Http

TOKEN = "ghp_dummy0123456789abcdefghijklmnopqrstu"


def succeeds(box, command):
    result = box.run(command, timeout=100)
    assert result.exit_code == 0 and not result.denials, (result.stderr, result.denials)
    return result.stdout.decode()


class Github(Http):
    """It serves these repositories to whoever has the token. `mutations` has the name and input of each one made."""

    def __init__(self, folder, repositories=("acme/app", "acme/other"), **options):
        self.folder, self.mutations, self.pulls = Path(folder), [], []
        for name in repositories:
            git(".", "init", "-q", "--bare", self.folder / f"{name}.git")
            git(self.folder / f"{name}.git", "config", "http.receivepack", "true")
        super().__init__(self._answer, **options)

    def refs(self, name="acme/app"):
        lines = git(self.folder / f"{name}.git", "for-each-ref", "--format=%(refname) %(objectname)").splitlines()
        return dict(line.split() for line in lines)

    def _answer(self, request):
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if (base64.b64decode(given).decode().partition(":")[2] if scheme == "Basic" else given) != TOKEN:
            return 401, {"WWW-Authenticate": 'Basic realm="GitHub"'}, b""
        if request.target.endswith("/graphql"):
            return 200, {"Content-Type": "application/json"}, self._graphql(json.loads(request.body))
        if "/repos/" in request.target:
            return 200, {"Content-Type": "application/json"}, b"{}"
        return self._git(request)

    def _git(self, request):
        path, _, query = request.target.partition("?")
        variables = {
            **{f"HTTP_{name.upper().replace('-', '_')}": value for name, value in request.headers.items()},
            "GIT_PROJECT_ROOT": str(self.folder),
            "GIT_HTTP_EXPORT_ALL": "1",
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "REQUEST_METHOD": request.method,
            "CONTENT_TYPE": request.headers.get("content-type", ""),
        }
        command = [need("git"), "http-backend"]
        output = subprocess.run(command, input=request.body, env=os.environ | variables, capture_output=True).stdout
        head, _, body = output.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        return int(headers.pop("Status", "200")[:3]), headers, body

    def _graphql(self, request):
        definitions = graphql.parse(request["query"]).definitions
        fragments = {each.name.value: each for each in definitions if each.kind == "fragment_definition"}

        def resolve(value, node):
            """Select from plain data. A function takes its field's arguments, and what is missing is null."""
            if isinstance(value, list):
                return [resolve(each, node) for each in value]
            if value is None or not node.selection_set:
                return value
            result = {}
            for each in node.selection_set.selections:
                if each.kind != "field":
                    result |= resolve(value, fragments[each.name.value] if each.kind == "fragment_spread" else each)
                    continue
                if callable(found := value.get(each.name.value)):
                    given = request.get("variables")
                    pairs = ((one.name.value, one.value) for one in each.arguments or ())
                    found = found(**{name: graphql.value_from_ast_untyped(it, given) for name, it in pairs})
                result[(each.alias or each.name).value] = resolve(found, each)
            return result

        operation = next(each for each in definitions if each.kind == "operation_definition")
        return json.dumps({"data": resolve(self._root(), operation)}).encode()

    def _root(self):
        def mutation(name):
            def make(input):
                self.mutations.append((name, input))
                if name == "createPullRequest":
                    self.pulls.append(self._pull(input))
                return {"pullRequest": self.pulls[-1], "commentEdge": {"node": {"url": "https://github.test/c"}}}

            return make

        names = ("createPullRequest", "updatePullRequest", "closePullRequest", "mergePullRequest", "addComment")
        return {
            "viewer": {"login": "me", "email": "me@private.test"},
            "repository": self._repository,
            "node": lambda id: next(each for each in self.pulls if each["id"] == id),
            **{name: mutation(name) for name in names},
        }

    def _repository(self, owner, name):
        return {
            "id": f"R_{owner}/{name}",
            "name": name,
            "owner": {"login": owner},
            "viewerPermission": "WRITE",
            "hasIssuesEnabled": True,
            "defaultBranchRef": {"name": "main"},
            "labels": {"nodes": [{"id": f"L_{owner}/{name}", "name": "bug"}]},
            "label": {"id": f"L_{owner}/{name}", "name": "bug"},
            "pullRequests": lambda **_: {"nodes": self.pulls, "totalCount": len(self.pulls)},
            "pullRequest": lambda number: self.pulls[number - 1],
        }

    def _pull(self, given):
        number, repository = len(self.pulls) + 1, given["repositoryId"].removeprefix("R_")
        checks = [{"__typename": "StatusContext", "context": "ci", "state": "SUCCESS"}]
        commit = {"oid": "0" * 40, "statusCheckRollup": {"contexts": {"nodes": checks}}}
        return {
            **given,
            "id": f"PR_{number}",
            "number": number,
            "state": "OPEN",
            "mergeStateStatus": "CLEAN",
            "url": f"https://github.com/{repository}/pull/{number}",
            "commits": {"nodes": [{"commit": commit}]},
        }
