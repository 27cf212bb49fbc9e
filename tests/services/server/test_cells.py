"""Python cells on the server: results in order with output, and `%pip`."""

import json
import os
import sys
from pathlib import Path

import pytest
from support import PYTHON, SYSTEM_PATH, need
from support.indexes import Index
from support.serving import toml

from immure import Sandbox

INSTALL = "%pip install --index-url {}/simple greeting"


def execute(box, code):
    """Return the lines of a cell's answer that say what it did."""
    lines = map(json.loads, box.ask("POST", "/execute", {"code": code}).body.splitlines())
    return [line for line in lines if line["type"] in ("stdout", "stderr", "result", "error")]


def printed(box, code):
    return "".join(line.get("text") or line["value"] for line in execute(box, code))


@pytest.fixture
def index():
    with Index() as index:
        index.add_wheel(index)
        index.grant = {"host": "localhost", "ports": [index.port], "private_addresses": True}
        yield index


def test_results_come_in_order_with_output(server):
    lines = execute(server.create(), "for n in range(50): print(n, end=''); display(n)\n'last'")
    expected = [(kind, str(n)) for n in range(50) for kind in ("stdout", "result")]
    assert [(line["type"], line["text"]) for line in lines] == [*expected, ("result", "last")]
    assert [line["text"] for line in lines if line.get("is_main_result")] == ["last"]


def test_a_cell_gives_at_most_a_thousand_results_however_it_sends_them(server):
    box = server.create()
    lines = execute(box, "display(*range(1500))")
    assert [line["text"] for line in lines if line["type"] == "result"] == list(map(str, range(1000)))
    forged = json.dumps({"results": [{"text/plain": "x"}], "is_partial": True}).encode() + b"\n"
    lines = execute(box, f"import os\nfor _ in range(1500): os.write(100, {forged}); os.read(100, 1)")
    assert ([line["type"] for line in lines].count("result"), lines[-1]["name"]) == (1000, "Crashed")


@pytest.mark.slow
def test_pip_installs_in_the_default_template_and_the_package_outlasts_a_pause(serve, index, tmp_path):
    box = serve("-p", toml(tmp_path, "ceiling", index.grant), PATH=SYSTEM_PATH).create()
    assert "No module named" in printed(box, "import greeting")
    assert "Successfully installed" in printed(box, INSTALL.format(index.base))
    assert printed(box, "import greeting") == "hello\n"
    assert box.server.api("POST", f"/sandboxes/{box.id}/pause").status == 204
    assert box.server.api("POST", f"/sandboxes/{box.id}/connect", {"timeout": 60}).status in (200, 201)
    other = box.ask("POST", "/contexts/default/restart")
    assert (other.status, printed(box, "import greeting")) == (200, "hello\n")
    assert box.run("python3 -m greeting").output == "hello\n"


@pytest.mark.parametrize(("granted", "expected"), [("data", "1"), (".local", ""), (".local/lib", ""), ("tools", "")])
def test_pip_keeps_its_guard_wherever_it_could_write_the_hosts_packages(granted, expected):
    (folder := Path.home() / granted).mkdir(parents=True)
    path = f"{SYSTEM_PATH}:{Path.home()}/tools/bin"
    with Sandbox({"files": {"write": [str(folder)]}, "env": {"set": {"PATH": path}}}) as box:
        assert box.run_code("printf %s $PIP_BREAK_SYSTEM_PACKAGES", language="bash").stdout == expected


@pytest.mark.slow
@pytest.mark.parametrize("access", ["read", "write"])
def test_pip_installs_beside_the_hosts_own_user_packages(index, access):
    with Sandbox({"python": {"executable": PYTHON}}) as box:
        if box.run_code("import os; os.stat(os.path.dirname(os.__file__) + '/EXTERNALLY-MANAGED')").error:
            pytest.skip("needs an externally managed Python")
    (own := Path.home() / ".local/lib").mkdir(parents=True)
    with Sandbox({"python": {"executable": PYTHON}, "files": {access: [str(own)]}, "network": [index.grant]}) as box:
        installed = box.run_code(INSTALL.format(index.base), timeout=120)
        assert box.run_code("import greeting").stdout == "hello\n", installed
    assert list(own.iterdir()) == []


@pytest.mark.slow
def test_pip_without_a_grant_says_what_to_grant(server):
    error = execute(server.create(), INSTALL.format("https://index.test"))[-1]
    assert (error["name"], 'profiles = ["packages"]' in error["value"]) == ("PipError", True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["read-only", "preloaded", "without pip", "uv alone"])
def test_pip_installs_for_any_python(index, kind):
    python = {"preloaded": {"preload": ["json"]}, "without pip": {"executable": "env/bin/python"}}.get(kind, {})
    with Sandbox({"python": python, "network": [index.grant]}) as box:
        box.run([PYTHON, "-m", "venv", "--without-pip", "env"])
        if kind == "uv alone":
            box.run_code(f"import os; os.environ['PATH'] += ':{os.path.dirname(sys.executable)}'")
            need(f"{os.path.dirname(sys.executable)}/uv")
            box.run_code("import glob, sys; glob.glob = lambda _: []; sys.modules['pip'] = None")
        installed = box.run_code(INSTALL.format(index.base).replace("%", "!"), timeout=120)
        assert box.run_code("import greeting").stdout == "hello\n", installed
        box.run_code("import os; os._exit(0)")
        assert box.run_code("import greeting").stdout == "hello\n"
