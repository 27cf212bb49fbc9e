"""A request passes its task's policy and every ancestor's, as they stand at that moment."""

import contextlib

import pytest
from support import eventually
from support.person import HELLO, Person, begin_fetch, decisions, fetch
from support.protocols import HOST, WAYS, Stage, request, response
from support.servers import Authority, Http

from immure import PolicyError, Task

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")

SECRET = "dummy-layers-3b9d7c1e5a2f8046"


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path)


@pytest.fixture
def server(authority):
    with Http(tls=authority.context(HOST, "other.test")) as server:
        yield server


@pytest.fixture
def url(server):
    return server.url(HOST)


@pytest.fixture
def root(server, authority, monkeypatch):
    """Starts a task that reaches the server as `HOST` under these terms, and as other.test under none."""
    monkeypatch.setenv("TOKEN", SECRET)
    with contextlib.ExitStack() as stack:

        def start(approver=None, **terms):
            grants = [server.grant(HOST, ca=authority.path, **terms), server.grant("other.test", ca=authority.path)]
            secrets = {"TOKEN": {"from": "env:TOKEN"}} if "secret" in terms else {}
            return stack.enter_context(Task({"network": grants, "secrets": secrets}, approver=approver))

        yield start


def only(server, **terms):
    return {"network": [{"host": HOST, "ports": [server.port], **terms}]}


def bearer(box):
    return "-H", "Authorization: Bearer " + box.run('printf %s "$TOKEN"').text


def test_a_child_reaches_only_the_hosts_that_it_lists(root, server, url):
    parent = root()
    box = parent.delegate(only(server)).sandbox()
    assert (fetch(box, url), fetch(box, server.url("other.test"))) == (HELLO, ("", ["network.unlisted"]))
    assert fetch(parent.sandbox(), server.url("other.test")) == HELLO


def test_a_grandchild_that_lists_no_rules_is_under_those_of_each_ancestor(root, server, url):
    parent = root(allow=["GET /a/**", "GET /b/**"])
    box = parent.delegate(only(server, allow=["GET /a/**"])).delegate(only(server)).sandbox()
    assert fetch(box, f"{url}a/1") == fetch(parent.sandbox(), f"{url}b/1") == HELLO
    assert fetch(box, f"{url}b/1") == fetch(box, f"{url}c/1") == ("", ["network.allow"])


def test_a_child_cannot_turn_its_parents_ask_into_an_allow(root, server, url):
    child = root(person := Person(False), ask=["GET /**"]).delegate(only(server, allow=["GET /**"]))
    box = child.sandbox()
    assert (fetch(box, url), server.requests) == (("", ["network.ask"]), [])
    person.says = True
    assert (fetch(box, url), person.asked[0].task) == (HELLO, child.id)
    assert decisions(child, "network.request")[-1]["approved_by"] == "the approver"


def test_a_child_may_open_what_its_parent_passes_through(root, server, url):
    box = root().delegate(only(server, allow=["GET /open"])).sandbox()
    assert (fetch(box, f"{url}open"), fetch(box, f"{url}shut")) == (HELLO, ("", ["network.allow"]))


def test_a_child_uses_its_roots_secret_only_if_it_lists_it(root, server, url):
    parent = root(secret="TOKEN")
    trusted, plain = (parent.delegate(only(server, **terms)).sandbox() for terms in ({"secret": "TOKEN"}, {}))
    assert SECRET not in trusted.run("env").text
    assert fetch(trusted, *bearer(trusted), url) == HELLO
    assert plain.run("printenv TOKEN").exit_code == 1
    assert fetch(plain, *bearer(trusted), url) == ("", ["secret.foreign"])
    assert [each.headers["authorization"] for each in server.requests] == [f"Bearer {SECRET}"]
    with pytest.raises(PolicyError, match="TOKEN"):
        plain.task.delegate(only(server, secret="TOKEN"))


def test_a_child_cannot_send_its_roots_secret_elsewhere(root, server):
    with pytest.raises(PolicyError, match="TOKEN"):
        root(secret="TOKEN").delegate(only(server, host="other.test", secret="TOKEN"))


def test_a_secret_is_not_echoed_to_a_child_that_lacks_it(root, server, url):
    parent = root(secret="TOKEN")
    server.answer = lambda _: b"last key: " + server.requests[0].headers["authorization"].encode()
    box = parent.sandbox()
    fetch(box, *bearer(box), url)
    text, _ = fetch(parent.delegate(only(server)).sandbox(), url)
    assert SECRET.encode() in server.answer(None)
    assert text.startswith("last key: Bearer ")
    assert SECRET not in text


def test_the_end_of_a_child_leaves_its_roots_secret_working(root, server, url):
    parent = root(secret="TOKEN")
    with parent.delegate(only(server, secret="TOKEN")) as child:
        box = child.sandbox()
        assert fetch(box, *bearer(box), url) == HELLO
    box = parent.sandbox()
    assert fetch(box, *bearer(box), url) == HELLO


def test_a_request_budget_is_shared_with_every_child_and_exact(root, server, url):
    parent = root(budget={"requests": 10})
    boxes = [parent.sandbox(), *(parent.delegate(only(server)).sandbox() for _ in range(2))]
    results = [each.wait() for each in [begin_fetch(box, *[url] * 8) for box in boxes]]
    assert sum(result.text.count("hello") for result in results) == len(server.requests) == 10
    late = parent.delegate(only(server, budget={"requests": 5})).sandbox()
    assert fetch(late, url) == ("", ["network.budget.requests"])


def test_what_a_childs_own_budget_denies_costs_its_parent_nothing(root, server, url):
    parent = root(budget={"requests": 3})
    assert fetch(parent.delegate(only(server, budget={"requests": 1})).sandbox(), *[url] * 5)[0] == "hello\n"
    assert fetch(parent.sandbox(), *[url] * 5)[0] == "hello\n" * 2


def test_an_upload_budget_is_shared_where_the_tls_is_not_opened(root, server, url):
    parent = root(budget={"upload": "30K"})
    first, second = (parent.delegate(only(server)).sandbox() for _ in range(2))
    assert fetch(first, "-d", "x" * 20_000, url) == HELLO
    assert fetch(second, "-d", "x" * 20_000, url) == ("", ["network.budget.upload"])


def test_narrowing_does_not_refill_a_budget(root, server, url):
    box = root(budget={"requests": 2}).sandbox()
    assert fetch(box, url) == HELLO
    box.task.narrow(only(server, budget={"requests": 2}))
    assert fetch(box, url, url) == ("hello\n", ["network.budget.requests"])


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("how", ["drop", "policy"])
def test_narrowing_cuts_a_live_connection(way, how):
    with Stage(**way) as stage:
        client, server = stage.begin(request("POST /", "Content-Length: 10", body=b"early"))
        assert server.read(5) == b"early"
        if how == "drop":
            stage.task.narrow(drop_hosts=[HOST])
        else:
            stage.task.narrow({"files": stage.task.policy.to_dict()["files"]})
        with contextlib.suppress(OSError):
            client.send(b"later")
        assert (server.remainder(), client.remainder()) == (b"", b"")
        assert decisions(stage.task, "network.connect")[-1]["rule"] == "task.narrowed"


def test_narrowing_leaves_a_connection_whose_grant_remains():
    with Stage() as stage:
        client, server = stage.begin(request())
        stage.task.narrow(stage.task.policy)
        server.send(response(b"still here"))
        assert client.response().body == b"still here"


@pytest.mark.parametrize("narrowed", ["parent", "child"])
def test_narrowing_reaches_down_and_not_up(narrowed):
    with Stage() as stage:
        child = stage.task.delegate(only(stage.server) | {"files": stage.task.policy.to_dict()["files"]})
        (above, its_server), (below, _) = stage.begin(request()), stage.begin(request(), child.sandbox())
        (stage.task if narrowed == "parent" else child).narrow(drop_hosts=[HOST])
        assert below.remainder() == b""
        with contextlib.suppress(OSError):
            its_server.send(b"!")
        its_server.close()
        assert above.remainder() == (b"" if narrowed == "parent" else b"!")


def test_narrower_rules_hold_in_a_sandbox_that_is_already_running(root, server, url):
    box = root(allow=["* /**"]).sandbox()
    assert fetch(box, "-d", "x", url) == HELLO
    box.task.narrow(only(server, allow=["GET /**"]))
    assert (fetch(box, "-d", "x", url), fetch(box, url)) == (("", ["network.allow"]), HELLO)


@pytest.mark.parametrize("narrowed", ["parent", "child"])
def test_a_dropped_secret_stops_working_in_a_running_sandbox(root, server, url, narrowed):
    parent = root(secret="TOKEN")
    box = parent.delegate(only(server, secret="TOKEN")).sandbox()
    header = bearer(box)
    assert fetch(box, *header, url) == HELLO
    (parent if narrowed == "parent" else box.task).narrow(drop_secrets=["TOKEN"])
    assert (fetch(box, *header, url)[0], len(server.requests), fetch(box, url)) == ("", 1, HELLO)
    assert fetch(parent.sandbox(), *header, url)[0] == ("" if narrowed == "parent" else "hello\n")


def test_a_yes_cannot_bring_back_a_host_that_was_dropped_during_the_wait(root, server, url):
    with Person() as person:
        box = root(person, ask=["* /**"]).sandbox()
        approved = begin_fetch(box, url)
        person.answer(person.next(), True)
        assert approved.wait().text == "hello\n"
        late, question = begin_fetch(box, url), person.next()
        box.task.narrow(drop_hosts=[HOST])
        person.answer(question, True)
        assert late.wait().text == ""
        eventually(lambda: decisions(box.task, "network.request")[-1]["decision"] == "deny")
        assert len(server.requests) == 1
