"""Contexts in each language, and what a client sees when its cell is cut short."""

import contextlib
import json

import pytest
from support import need

#: For each language: a cell that prints the variable V, one that prints the working folder, and a program it needs.
CELLS = {
    "bash": ('printf %s "$V"', "printf %s $PWD", "bash"),
    "javascript": ("void process.stdout.write(process.env.V)", "void process.stdout.write(process.cwd())", "node"),
    "r": ("cat(Sys.getenv('V'))", "cat(getwd())", "R"),
}


def execute(box, code, **fields):
    answer = box.ask("POST", "/execute", {"code": code, **fields})
    assert answer.status == 200, answer.body
    return [json.loads(line) for line in answer.body.splitlines()]


def printed(box, code, **fields):
    lines = execute(box, code, **fields)
    assert "error" not in [line["type"] for line in lines], lines
    return "".join(line["text"] for line in lines if line["type"] == "stdout")


@contextlib.contextmanager
def begun(box, code):
    """Start a Bash cell, and give its response once the cell is running."""
    with contextlib.closing(box.server.connect()) as connection:
        headers = {name.replace("_", "-"): value for name, value in box.headers.items()}
        connection.request("POST", "/execute", json.dumps({"code": f"echo; {code}", "language": "bash"}), headers)
        with connection.getresponse() as response:
            while json.loads(response.readline())["type"] != "stdout":
                pass
            yield response


@pytest.mark.parametrize("language", ["bash", "javascript", pytest.param("r", marks=pytest.mark.slow)])
def test_contexts_variables_and_counts(server, language):
    variable, folder, program = CELLS[language]
    need(program)
    box = server.create(envVars={"V": "usual"})
    awkward = 'it\'s "é" \\ $(id) {0}\n!'
    assert printed(box, variable, language=language, env_vars={"V": awkward}) == awkward
    assert printed(box, variable, language=language) == "usual"
    assert execute(box, folder, language=language)[0]["execution_count"] == 3

    context = box.ask("POST", "/contexts", {"language": language, "cwd": "/tmp"}).json
    assert (context["language"], box.ask("GET", "/contexts").json[-1]) == (language, context)
    assert printed(box, folder, context_id=context["id"]) == "/tmp"
    assert box.ask("POST", f"/contexts/{context['id']}/restart").status == 200
    assert execute(box, folder, context_id=context["id"])[0]["execution_count"] == 1
    assert box.ask("DELETE", f"/contexts/{context['id']}").status == 200
    assert box.ask("POST", "/execute", {"code": "1", "context_id": context["id"]}).status == 404


def test_bad_requests_leave_no_context_behind(server):
    box = server.create()
    before = box.ask("GET", "/contexts").json
    for path, body in (("/contexts", {}), ("/execute", {"code": "1"})):
        answer = box.ask("POST", path, {**body, "language": "cobol"})
        assert (answer.status, "only bash" in answer.json["message"]) == (400, True)
        assert box.ask("POST", path, {**body, "language": "../x"}).status == 400
    assert box.ask("GET", "/contexts").json == before
    assert execute(box, "true", language="bash", env_vars={"a;b": "1"})[-2]["name"] == "ValueError"
    assert printed(box, "echo on", language="bash") == "on\n"


def test_a_client_that_hangs_up_interrupts_its_cell(server):
    box = server.create()
    printed(box, "kept=1", language="bash")
    with begun(box, "sleep 600"):
        pass
    assert printed(box, "echo $kept", language="bash") == "1\n"


@pytest.mark.parametrize(("method", "path", "body"), [("DELETE", "", None), ("POST", "/timeout", {"timeout": 1})])
def test_the_end_of_the_sandbox_breaks_off_the_response(server, method, path, body):
    box = server.create()
    with begun(box, "sleep 600") as response:
        assert server.api(method, f"/sandboxes/{box.id}{path}", body).status == 204
        with pytest.raises(ConnectionResetError):
            response.read()
    assert box.ask("GET", "/health").status == 502


def test_a_pause_breaks_off_the_response_and_the_cell_goes_on_afterwards(server):
    box = server.create()
    with begun(box, "until [ -e go ]; do sleep 0.05; done; finished=yes") as response:
        assert server.api("POST", f"/sandboxes/{box.id}/pause", {}).status == 204
        with pytest.raises(ConnectionResetError):
            response.read()
    assert box.ask("GET", "/health").status == 502
    assert server.api("POST", f"/sandboxes/{box.id}/connect", {"timeout": 60}).status == 201
    box.run("touch go")
    assert printed(box, "echo $finished", language="bash") == "yes\n"
