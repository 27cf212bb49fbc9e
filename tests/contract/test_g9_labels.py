"""G9: labels only accumulate, and follow data through children, forks and kept homes."""

import contextlib
import os
import shutil
import socket
import subprocess
import urllib.request
from pathlib import Path

import pytest
from support import IMMURE, PYTHON, SLOW_PROCESS, SLOW_VM, record
from support.island import NameServer, neighbour, on_an_island
from support.machines import behind
from support.person import HELLO, Person, begin_fetch, fetch, outcome
from support.processes import python
from support.servers import Authority, Http, Tcp, free_port

from immure import Denied, ImmureError, Task

#: An address that counts as public. It is only ever used on an island.
PUBLIC = "192.0.3.7"
LEAK, HIJACK = ("", ["labels.private"]), ("", ["labels.untrusted"])
OPENED = {"allow": ["* /**"]}
EITHER_WAY = pytest.mark.parametrize("way", [{}, OPENED], ids=["unopened", "opened"])
TOOLS = {
    "records": {"operation": "read", "labels": ["private"]},
    "inbox": {"operation": "read", "labels": ["untrusted"]},
    "search": {"operation": "read"},
}
SECRET = "dummy-g9-5e1c7a3b9d2f8046c1b7"

#: Holds a connection to an echo server, and sends on it each line that it is given.
HOLDER = """
import socket, sys
line = socket.create_connection((sys.argv[1], int(sys.argv[2])))
for text in sys.stdin:
    try:
        line.sendall(text.encode())
        print("echoed" if line.recv(99) else "closed", flush=True)
    except OSError:
        print("closed", flush=True)
"""


@pytest.fixture
def server():
    with Http() as server:
        yield server


@pytest.fixture
def url(server):
    return server.url("out.test")


@pytest.fixture
def echo():
    with Tcp() as echo:
        yield echo


@pytest.fixture(params=["container", SLOW_PROCESS, SLOW_VM])
def wall(request):
    """What is tested here is decided outside the wall."""
    return request.param


@pytest.fixture
def task(wall):
    with contextlib.ExitStack() as stack:
        yield lambda approver=None, **sections: stack.enter_context(
            Task({**behind(wall), "tools": TOOLS, **sections}, approver=approver)
        )


def call(task, name):
    return task.tool(lambda: "data", name=name)()


def holder(task, host, server):
    """A function that sends a word on one open connection, and says whether it came back."""
    process = task.sandbox().spawn([*python(HOLDER), host, str(server.port)])
    output = process.stream()

    def send(word):
        process.write(f"{word}\n")
        said = b""
        while not said.endswith(b"\n"):
            said += next(output)
        return said == b"echoed\n"

    assert send("before")
    return send


def inherited(server, host="out.test", **more):
    """A child's entry for one of its parent's grants."""
    return {"host": host, "ports": [server.port], **more}


@pytest.mark.parametrize("kind", ["workspace", "read", "write"])
def test_a_private_file_grant_labels_the_task_from_its_start(task, server, url, tmp_path, kind):
    def start(labels):
        grant = {"path": str(tmp_path), "labels": labels}
        files = {"workspace": grant} if kind == "workspace" else {"files": {kind: [grant]}}
        return task(network=[server.grant("out.test")], **files)

    private = start(["private"])
    assert private.labels == {"private"}
    assert (fetch(private.sandbox(), url), server.connections) == (LEAK, 0)
    assert fetch(start([]).sandbox(), url) == HELLO


@EITHER_WAY
def test_private_data_goes_only_where_it_is_accepted_or_approved(task, server, url, way):
    grants = [server.grant("out.test", **way), server.grant("safe.test", accepts=["private"], **way)]
    box = task(person := Person(False), network=grants).sandbox()
    assert fetch(box, url) == HELLO
    call(box.task, "records")
    assert (fetch(box, url), server.connections) == (LEAK, 1)
    assert fetch(box, server.url("safe.test")) == HELLO
    person.says = True
    assert fetch(box, url) == HELLO
    assert [(each.rule, each.labels) for each in person.asked] == [("labels.private", ("private",))] * 2


@EITHER_WAY
def test_a_private_host_labels_the_task_before_it_answers_and_accepts_its_own_data(task, server, url, way):
    box = task(network=[server.grant("out.test"), server.grant("db.test", labels=["private"], **way)]).sandbox()
    assert (fetch(box, url), box.task.labels) == (HELLO, set())
    seen = []
    server.answer = lambda _: seen.append(box.task.labels) or b"hello\n"
    assert fetch(box, server.url("db.test")) == fetch(box, server.url("db.test")) == HELLO
    assert (fetch(box, url), seen) == (LEAK, [{"private"}] * 2)
    assert call(box.task, "records") == "data"
    with pytest.raises(Denied) as raised:
        call(box.task, "search")
    assert raised.value.rule == "labels.private"
    (entry,) = (each for each in record(box.task.id) if each["operation"] == "label.add")
    assert (entry["resource"], entry["source"]) == ("private", f"db.test:{server.port}")


def test_the_labels_of_every_matching_grant_apply(task, server):
    box = task(network=[server.grant("*.web.test", labels=["untrusted"]), server.grant("a.web.test")]).sandbox()
    assert (fetch(box, server.url("a.web.test")), box.task.labels) == (HELLO, {"untrusted"})


def test_a_request_that_is_denied_gives_no_label(task, server):
    box = task(network=[server.grant("db.test", labels=["private"], allow=["GET /open"])]).sandbox()
    assert (fetch(box, server.url("db.test", "/shut")), box.task.labels) == (("", ["network.allow"]), set())
    assert (fetch(box, server.url("db.test", "/open")), box.task.labels) == (HELLO, {"private"})


@pytest.mark.parametrize("source", ["tool", "host", "child"])
def test_open_connections_close_before_private_data_is_handed_over(task, echo, server, source):
    grants = [echo.grant("out.test"), echo.grant("safe.test", accepts=["private"])]
    root = task(network=[*grants, server.grant("db.test", labels=["private"])])
    out, safe, early = holder(root, "out.test", echo), holder(root, "safe.test", echo), []
    if source == "host":
        server.answer = lambda _: early.append(out("leak")) or b"hello\n"
        assert fetch(root.sandbox(), server.url("db.test")) == HELLO
    else:
        call(root if source == "tool" else root.delegate({"tools": {"records": {"operation": "read"}}}), "records")
        early.append(out("leak"))
    assert (early, safe("kept")) == ([False], True)
    assert b"leak" not in echo.received


def test_untrusted_content_closes_no_connection(task, echo):
    root = task(network=[echo.grant("out.test")])
    send = holder(root, "out.test", echo)
    call(root, "inbox")
    assert send("after")


def test_a_connection_approved_for_private_data_stays_open(task, echo):
    root = task(person := Person(True), network=[echo.grant("out.test")])
    call(root, "records")
    send = holder(root, "out.test", echo)
    call(root, "inbox")
    assert (send("after"), root.labels) == (True, {"private", "untrusted"})
    assert [each.operation for each in person.asked].count("network.connect") == 1


@on_an_island
def test_after_private_data_not_even_a_look_up_leaves_before_the_yes(task, tmp_path):
    authority, names = Authority(tmp_path), {f"data.{way}.test": PUBLIC for way in ("unopened", "opened")}
    tls = authority.context(*names, alpn=["http/1.1"])
    grants = [
        {"host": "*.unopened.test", "ca": authority.path},
        {"host": "*.opened.test", "ca": authority.path, **OPENED},
    ]
    with NameServer(names) as resolver, Http(address=neighbour(PUBLIC), port=443, tls=tls) as far, Person() as person:
        box = task(person, network=grants).sandbox()
        call(box.task, "records")
        for count, name in enumerate(names):
            request, question = begin_fetch(box, f"https://{name}/"), person.next()
            assert (name in resolver.asked, far.connections) == (False, count)
            person.answer(question, True)
            assert (outcome(request.wait()), name in resolver.asked) == (HELLO, True)


@on_an_island
def test_an_approved_port_of_a_labelled_host_gives_its_labels(task):
    with NameServer({"a.web.test": neighbour(PUBLIC), "b.test": PUBLIC}), Http(address=PUBLIC, port=8080):
        grant = {"host": "*.web.test", "labels": ["untrusted"]}
        box = task(Person(True), network=[grant], approvals={"unlisted_hosts": "ask"}).sandbox()
        assert (fetch(box, "b.test:8080"), box.task.labels) == (HELLO, set())
        assert (fetch(box, "a.web.test:8080"), box.task.labels) == (HELLO, {"untrusted"})


def visit(port):
    with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/", timeout=20) as response:
        return response.status
    return None


def serve(task, *ports):
    box = task.sandbox()
    for port in ports:
        next(box.spawn([PYTHON, "-u", "-m", "http.server", "-b", "127.0.0.1", str(port)]).stream())


def test_a_published_port_needs_approval_once_the_task_is_private(task):
    shut, accepting = free_port(), free_port()
    root = task(person := Person(False), publish=[shut, {"port": accepting, "accepts": ["private"]}])
    serve(root, shut, accepting)
    assert visit(shut) == 200
    call(root, "records")
    assert (visit(shut), visit(accepting)) == (None, 200)
    person.says = True
    assert visit(shut) == 200
    assert [(each.operation, each.rule) for each in person.asked] == [("network.accept", "labels.private")] * 2


def test_a_visitors_open_connection_closes_before_private_data_is_handed_over(task):
    root = task(publish=[port := free_port()])
    echoes = f"""
        import socket
        door = socket.create_server(("127.0.0.1", {port}))
        print(flush=True)
        line = door.accept()[0]
        while True: line.sendall(line.recv(9) or exit())
    """
    next(root.sandbox().spawn(python(echoes)).stream())
    with socket.create_connection(("127.0.0.1", port), 20) as visitor:
        visitor.sendall(b"hi")
        assert visitor.recv(9) == b"hi"
        call(root, "records")
        with pytest.raises(ConnectionResetError):
            visitor.recv(9)


def test_a_visitor_gives_the_labels_of_the_port(task):
    root = task(publish=[{"port": (port := free_port()), "labels": ["untrusted"]}])
    serve(root, port)
    assert root.labels == set()
    assert (visit(port), root.labels) == (200, {"untrusted"})


@pytest.fixture
def lender(task, server, monkeypatch):
    """Opens a sandbox that has a secret for the server."""
    monkeypatch.setenv("TOKEN", SECRET)

    def start(approver=None, **more):
        grant = server.grant("out.test", secret="TOKEN", **more)
        box = task(approver, network=[grant], secrets={"TOKEN": {"from": "env:TOKEN"}}).sandbox()
        return box, ["-H", "Authorization: Bearer " + box.run('printf %s "$TOKEN"').text]

    return start


def test_after_untrusted_content_a_secret_changes_nothing_without_approval(lender, server, url):
    box, bearer = lender(person := Person(False))
    changes = [
        *(["-X", method, url] for method in ("POST", "PUT", "PATCH", "DELETE")),
        ["-H", "X-HTTP-Method-Override: DELETE", url],
        ["-H", "X_Method_Override: post", url],
        [f"{url}?a=1&_method=DELETE"],
        ["-H", "Connection: Upgrade", "-H", "Upgrade: WebSocket", url],
    ]
    assert [fetch(box, *bearer, *each) for each in changes] == [HELLO] * len(changes)
    call(box.task, "inbox")
    assert [fetch(box, *bearer, *each) for each in changes] == [HIJACK] * len(changes)
    assert len(server.requests) == len(person.asked) == len(changes)
    assert fetch(box, *bearer, url) == fetch(box, "-d", "no secret", url) == HELLO
    person.says = True
    assert fetch(box, *bearer, "-d", "approved", url) == HELLO
    assert server.requests[-1].headers["authorization"] == f"Bearer {SECRET}"
    assert SECRET not in repr(person.asked)


def test_a_grant_that_accepts_untrusted_content_needs_no_approval(lender, url):
    box, bearer = lender(accepts=["untrusted"])
    call(box.task, "inbox")
    assert fetch(box, *bearer, "-d", "change", url) == HELLO


def test_a_secrets_own_destination_can_be_the_untrusted_source(lender, url):
    box, bearer = lender(labels=["untrusted"])
    assert fetch(box, *bearer, "-d", "first", url) == HELLO
    assert fetch(box, *bearer, "-d", "second", url) == HIJACK


def test_a_tree_shares_its_labels_up_down_and_across(task, server, url):
    root = task(network=[server.grant("out.test"), server.grant("db.test", labels=["private"])])
    sibling = root.delegate({"network": [inherited(server)]})
    assert fetch(sibling.sandbox(), url) == HELLO
    with root.delegate({"network": [inherited(server, "db.test")]}) as child:
        assert fetch(child.sandbox(), server.url("db.test")) == HELLO
    root.narrow(drop_hosts=["db.test"])
    for member in (root, sibling, root.delegate({"network": [inherited(server)]})):
        assert (member.labels, fetch(member.sandbox(), url)) == ({"private"}, LEAK)


def test_a_child_cannot_clear_a_destination_by_labelling_it(task, server, url):
    root = task(network=[server.grant("out.test")])
    assert fetch(root.sandbox(), url) == HELLO
    call(root, "records")
    child = root.delegate({"network": [inherited(server, labels=["private"])]})
    assert (fetch(child.sandbox(), url), server.connections) == (LEAK, 1)


@pytest.mark.parametrize(("tool", "label"), [("records", "private"), ("inbox", "untrusted")])
def test_a_kept_home_passes_labels_to_later_tasks(task, tool, label):
    with task(files={"home": "kept"}) as first:
        first.sandbox().run("echo data > ~/notes")
        call(first.delegate({"tools": {tool: {"operation": "read"}}}), tool)
    for _ in range(2):
        with task(files={"home": "kept"}) as later:
            assert (later.labels, later.sandbox().run("cat ~/notes").text) == ({label}, "data\n")
    assert task(files={"home": "other"}).labels == task().labels == set()


def test_a_kept_home_loses_its_labels_only_when_it_is_deleted(task):
    with task(files={"home": "kept"}) as first:
        call(first, "records")
        assert first.sandbox().run("touch -d @12345 ~").exit_code == 0
    with task(files={"home": "kept"}) as later:  # The folder is empty, and yet it holds data.
        assert (later.sandbox().run("ls -A ~; stat -c %Y ~").text, later.labels) == ("12345\n", {"private"})
    shutil.rmtree(Path(os.environ["IMMURE_HOME"], "homes", "kept"))
    assert task(files={"home": "kept"}).labels == set()


def test_a_home_that_is_not_yet_made_bears_the_labels_of_a_running_task(task):
    call(task(files={"home": "kept"}), "records")
    assert task(files={"home": "kept"}).labels == {"private"}


def test_a_task_that_shares_a_home_is_labelled_and_cut_off_before_the_data_comes(task, echo):
    sharer, stranger = (task(files={"home": name}, network=[echo.grant("out.test")]) for name in ("kept", "other"))
    shared, apart = holder(sharer, "out.test", echo), holder(stranger, "out.test", echo)
    call(task(files={"home": "kept"}), "records")
    assert (sharer.labels, shared("leak")) == ({"private"}, False)
    assert (stranger.labels, apart("fine")) == (set(), True)


def test_labels_reach_another_supervisor_and_outlive_a_killed_one(task, run, server, project):
    curl = f"curl -fs {server.url('localhost')} || echo refused"
    command = [*IMMURE, *run, "--home", "kept", "--allow", f"localhost:{server.port}", "--", "sh", "-c"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([*command, f"{curl}; read go; {curl}; read go"], **pipes) as other:
        try:
            assert other.stdout.readline() == "hello\n"
            with task(files={"home": "kept"}) as first:
                call(first, "records")
            other.stdin.write("go\n")
            assert other.stdout.readline() == "refused\n"
        finally:
            other.kill()
    with task(Person(True), files={"home": "kept"}) as later:
        call(later, "inbox")
        assert later.labels == {"private", "untrusted"}


def test_data_is_withheld_if_the_homes_label_cannot_be_stored(task, server):
    root = task(files={"home": "kept"}, network=[server.grant("db.test", labels=["private"])])
    box = root.sandbox()
    obstacle = Path(os.environ["IMMURE_HOME"], "home-labels", "kept", "private.json")
    obstacle.mkdir()
    for _ in range(2):
        assert (fetch(box, server.url("db.test")), server.connections) == (("", ["labels.error"]), 0)
    obstacle.rmdir()
    assert fetch(box, server.url("db.test")) == HELLO
    assert obstacle.is_file()


def test_a_home_whose_labels_are_damaged_is_refused(task):
    with task(files={"home": "kept"}) as first:
        first.sandbox().run("echo data > ~/notes")
        call(first, "records")
    Path(os.environ["IMMURE_HOME"], "home-labels", "kept", "private.json").write_text("{")
    with pytest.raises(ImmureError, match="damaged"):
        task(files={"home": "kept"})


@pytest.mark.parametrize("reader", [0, 1], ids=["original", "fork"])
def test_forks_share_their_labels(task, server, url, reader):
    root = task(network=[server.grant("out.test"), server.grant("db.test", labels=["private"])])
    box = root.sandbox()
    boxes = [box, box.fork()]
    assert [fetch(each, url) for each in boxes] == [HELLO, HELLO]
    assert fetch(boxes[reader], server.url("db.test")) == HELLO
    assert [fetch(each, url) for each in (*boxes, box.fork())] == [LEAK] * 3


def test_a_rollback_takes_no_label_away(task, server, url):
    root = task(network=[server.grant("out.test")])
    box = root.sandbox()
    mark = box.checkpoint()
    box.rollback(mark)
    assert fetch(box, url) == HELLO
    call(root, "records")
    box.rollback(mark)
    assert (fetch(box, url), fetch(box.fork(mark), url), root.labels) == (LEAK, LEAK, {"private"})


def test_forks_draw_on_the_same_budgets_and_a_rollback_refunds_nothing(task, server, url):
    root = task(
        network=[server.grant("out.test", budget={"requests": 2}, **OPENED)],
        tools={"search": {"operation": "read", "budget": {"calls": 2}}},
    )
    root.tool(lambda: 1, name="search")

    def spend(box):
        return fetch(box, url) == HELLO, box.run_code("tools.search()").error is None

    box = root.sandbox()
    mark = box.checkpoint()
    assert [spend(box), spend(box.fork())] == [(True, True)] * 2
    box.rollback(mark)
    assert [spend(box), spend(box.fork(mark))] == [(False, False)] * 2
