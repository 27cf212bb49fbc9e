import asyncio
import gc

import pytest
from support import PYTHON, eventually, git, need, record
from support.gating import echo, entries, refusal
from support.servers import Http

from immure import AsyncTask, Policy, PolicyError, SandboxGone, Task
from immure.runtime import delegation

READ, WRITE = {"operation": "read"}, {"operation": "write"}
PARENT = {
    "agent": "lead",
    "tools": {"inbox": {**READ, "labels": ["untrusted"]}, "pay": {**WRITE, "args": {"amount": {"max": 10}}}},
    "network": [{"host": "*.a.test", "allow": ["GET /docs/**", "PUT /notes/*", "PUT /pairs/*/*"]}, {"host": "b.test"}],
    "env": {"pass": ["FLAVOUR"]},
    "limits": {"memory": "256M", "time": "1h"},
}


@pytest.fixture
def task():
    with Task(PARENT) as task:
        yield task


def host(name, **more):
    return {"network": [{"host": name, **more}]}


@pytest.mark.parametrize(
    ("policy", "key"),
    [
        ({"tools": {"other": READ}}, "tools.other"),
        ({"tools": {"pay": READ}}, "tools.pay.operation"),
        ({"tools": {"inbox": {**READ, "vouches": True}}}, "tools.inbox.vouches"),
        ({"tools": {"pay": {**WRITE, "accepts": ["untrusted"]}}}, "tools.pay.accepts"),
        (host("a.test"), "network[0]"),
        (host("*"), "network[0]"),
        (host("b.test", ports=[22]), "network[0]"),
        (host("b.test", address="127.0.0.1"), "network[0].address"),
        (host("b.test", ca="ca.pem"), "network[0].ca"),
        (host("b.test", private_addresses=True), "network[0].private_addresses"),
        (host("b.test", accepts=["private"]), "network[0].accepts"),
        (host("x.a.test", allow=["* /docs/a"]), "network[0].allow"),
        (host("x.a.test", allow=["PUT /notes/**"]), "network[0].allow"),
        (host("x.a.test", ask=["PUT /pairs/**"]), "network[0].ask"),
        ({"publish": [8000]}, "publish[0]"),
        ({"env": {"pass": ["VARIETY"]}}, "env.pass"),
        ({"limits": {"memory": "1G"}}, "limits.memory"),
        ({"limits": {"time": "2h"}}, "limits.time"),
        ({"files": {"home": "other"}}, "files.home"),
        ({"agent": "boss"}, "agent"),
        ({"approvals": {"unlisted_hosts": "ask"}}, "approvals.unlisted_hosts"),
        ({"approvals": {"notify": ["true"]}}, "approvals.notify"),
        ({**host("b.test", secret="KEY"), "secrets": {"KEY": {"from": "env:HOME"}}}, "secrets"),
    ],
)
@pytest.mark.parametrize("form", [dict, Policy.from_dict])
def test_listing_what_the_parent_lacks_is_an_error(task, policy, key, form):
    with pytest.raises(PolicyError) as raised:
        task.delegate(form(policy))
    assert str(raised.value).startswith(f"policy: {key}")


def test_a_child_may_list_all_or_part_of_what_its_parent_has(task, tmp_path):
    (tmp_path / "child.toml").write_text('[tools.inbox]\noperation = "read"\n')
    narrower = host("*.x.a.test", ports=[443], allow=["GET /docs/a/**", "PUT /notes/*.md"])
    for policy in (None, PARENT, task.policy, narrower, tmp_path / "child.toml"):
        assert task.delegate(policy).policy.agent == "lead"


def test_a_child_has_only_what_it_lists_under_its_ancestors_checks(task):
    child = task.delegate({"tools": {"pay": {**WRITE, "args": {"amount": {"min": 5, "max": 99}}}}})
    pay = echo(child.delegate({"tools": {"pay": WRITE}}), "pay")
    assert [refusal(pay, amount=each) for each in (5, 4, 11)] == [None, "tools.args.amount", "tools.args.amount"]
    assert [refusal(echo(each, "inbox")) for each in (child, task)] == ["tools.unlisted", None]
    with pytest.raises(PolicyError, match="does not grant this tool"):
        child.delegate({"tools": {"inbox": READ}})


def test_labels_reach_the_whole_tree_even_if_the_child_leaves_them_out(task):
    payer = task.delegate({"tools": {"pay": WRITE}})
    assert refusal(echo(payer, "pay"), amount=1) is None
    with task.delegate({"tools": {"inbox": READ}}) as reader:
        echo(reader, "inbox")()
    assert task.labels == payer.labels == task.delegate().labels == {"untrusted"}
    assert refusal(echo(payer, "pay"), amount=1) == "labels.untrusted"


def test_the_record_has_the_chain(task):
    with task.delegate() as child, child.delegate() as grandchild:
        start = record(grandchild.id)[0]
    assert (start["agent"], start["parent"], start["chain"]) == ("lead", child.id, [task.id, child.id])
    assert [(each["resource"], each["decision"]) for each in entries(task, "task.delegate")] == [(child.id, "allow")]


def test_a_chain_has_an_end(task):
    for _ in range(delegation.DEEPEST - 1):
        task = task.delegate()
    with pytest.raises(PolicyError, match="at most"):
        task.delegate()


def test_a_child_ends_with_its_parent_and_not_the_reverse(task):
    task.delegate().close()
    child = task.delegate(PARENT).delegate(PARENT)
    inbox, sleeper = echo(child, "inbox"), child.sandbox().spawn("sleep 100")
    gc.collect()
    assert (refusal(inbox), sleeper.poll()) == (None, None)
    task.close()
    assert (refusal(inbox), sleeper.wait(20).ended) == ("task.ended", "stopped")
    assert record(child.id)[-1]["operation"] == "task.end"
    for start in (child.sandbox, child.delegate, task.delegate):
        with pytest.raises(SandboxGone):
            start()


def test_an_async_child_is_async_and_ends_with_its_parent():
    async def main():
        async with AsyncTask() as task:
            child = task.delegate()
            async with child.sandbox() as box:
                assert (await box.run("echo hi")).text == "hi\n"
        return child

    assert record(asyncio.run(main()).id)[-1]["operation"] == "task.end"


def test_a_childs_time_limit_binds_its_descendants_and_spares_its_parent(task):
    tools = {"tools": {"inbox": READ}}
    grandchild = task.delegate({**tools, "limits": {"time": "1.5s"}}).delegate(tools)
    assert grandchild.sandbox().run("sleep 100").ended == "time"
    eventually(lambda: refusal(echo(grandchild, "inbox")) == "limits.time")
    assert refusal(echo(task, "inbox")) is None


def test_a_child_that_names_no_limit_has_its_parents():
    hog = [PYTHON, "-c", "print('x' * 5000)"]
    with Task({"limits": {"output": 1000}}) as task, Task() as free:
        sizes = [len(each.delegate().sandbox().run(hog).stdout) for each in (task, free)]
        lower = task.delegate({"limits": {"output": 100}}).sandbox().run(hog)
    assert len(lower.stdout) < sizes[0] < sizes[1] == 5001


def test_a_child_gets_only_the_variables_that_it_lists(task, monkeypatch):
    monkeypatch.setenv("FLAVOUR", "ed")
    policies = ({}, {"env": {"pass": ["FLAVOUR"]}})
    assert [task.delegate(each).sandbox().run("echo $FLAVOUR").text for each in policies] == ["\n", "ed\n"]


def test_a_child_uses_a_secret_only_if_it_names_it_and_only_within_the_parents_rules(monkeypatch):
    monkeypatch.setenv("KEY", secret := "dummy-secret-0123456789")
    with Http() as server:
        grants = [server.grant("a.test", secret="KEY", allow=["GET /ok"]), server.grant("b.test")]
        with Task({"network": grants, "secrets": {"KEY": {"from": "env:KEY"}}}) as task:
            placeholder = task.sandbox().run('printf %s "$KEY"').text

            def fetch(path, key, **more):
                with task.delegate(host("a.test", ports=[server.port], **more)) as child:
                    line = f'{need("curl")} -s -H "Authorization: Bearer {key}" {server.url("a.test", path)}'
                    return [each.rule for each in child.sandbox().run(line).denials]

            assert fetch("/ok", "$KEY", secret="KEY") == []
            assert fetch("/other", "$KEY", secret="KEY") == ["network.allow"]
            assert fetch("/ok", placeholder)
            with pytest.raises(PolicyError, match="cannot use KEY here"):
                task.delegate(host("b.test", ports=[server.port], secret="KEY"))
    assert [each.headers["authorization"] for each in server.requests] == [f"Bearer {secret}"]


@pytest.fixture
def with_files(project, tmp_path):
    (project / "sub/fixed").mkdir(parents=True)
    (project / "sub/.env").write_text("dummy-secret")
    (project / "sub/note").write_text("note")
    (tmp_path / "outside").mkdir()
    with Task({"workspace": {}, "files": {"hide": ["sub/.env"], "read": ["sub/fixed"]}}) as task:
        yield task


def test_what_the_parent_hides_or_keeps_read_only_stays_so(with_files, project):
    box = with_files.delegate({"workspace": {"path": "sub"}}).sandbox()
    assert box.run(f"cat note .env {project}/README; touch made fixed/made; mv fixed moved").stdout == b"note"
    assert {each.name for each in (project / "sub").iterdir()} == {"fixed", ".env", "note", "made"}
    assert not (project / "sub/fixed/made").exists()


def test_a_child_that_lists_no_files_sees_none(with_files, project):
    look = ["cat", project / "README"]
    assert [each.sandbox().run(look).stdout for each in (with_files, with_files.delegate())] == [b"hello\n", b""]


def test_a_child_cannot_name_its_way_past_its_parents_files(with_files, project):
    (project / "link").symlink_to("../outside")
    assert with_files.delegate({"files": {"write": ["sub"], "read": [".git/hooks"]}})
    for files in (
        *({"read": [each]} for each in ("../outside", "..", "link", "sub/.env")),
        *({"write": [each]} for each in ("sub/fixed", ".git/hooks", ".git/config")),
    ):
        with pytest.raises(PolicyError, match=r"does not grant|read-only"):
            with_files.delegate({"files": files})


def test_a_child_cannot_read_the_credentials_that_its_parents_git_config_leaves_out(with_files, project):
    git(project, "remote", "add", "origin", "https://user:dummy-secret@a.test/repo")
    with pytest.raises(PolicyError, match="only stand-ins"):
        with_files.delegate({"files": {"read": [".git/config"]}})
    for paths in ([".git"], [".git", ".git/config"]):
        text = with_files.delegate({"files": {"read": paths}}).sandbox().run(["cat", project / ".git/config"]).text
        assert "a.test/repo" in text
        assert "dummy-secret" not in text


def test_a_link_that_is_planted_after_delegating_leads_nowhere(with_files, project):
    (project / "later").mkdir()
    child = with_files.delegate({"files": {"read": ["later"]}})
    child.sandbox().close()
    assert with_files.sandbox().run("rmdir later && ln -s ../outside later").exit_code == 0
    with pytest.raises(PolicyError, match="does not grant"):
        child.sandbox()


def test_a_child_cannot_keep_an_argument_out_of_the_record(task):
    hashing = {"tools": {"pay": {**WRITE, "args": {"amount": {"hashed": True}}}}}
    for change in (task.delegate, task.narrow):
        with pytest.raises(PolicyError, match=r"tools\.pay\.args\.amount\.hashed"):
            change(hashing)
    with Task(hashing) as root:
        root.delegate(hashing)


@pytest.mark.parametrize("name", ["diary", "link.cedar", "diaryy", "folder.cedar"])
@pytest.mark.parametrize("is_filed", [False, True])
def test_a_childs_rules_cannot_make_an_error_quote_another_file(task, tmp_path, name, is_filed):
    (tmp_path / "diary").write_text("confidential;")
    (tmp_path / "link.cedar").symlink_to("diary")
    (tmp_path / "folder.cedar").mkdir()
    (tmp_path / "own.cedar").write_text('forbid(principal, action == Action::"write", resource);')

    def naming(file):
        (tmp_path / "child.toml").write_text(f'rules = ["{file}"]')
        return tmp_path / "child.toml" if is_filed else {"rules": [tmp_path / file]}

    assert task.delegate(naming("own.cedar")).policy.rules
    with pytest.raises(PolicyError, match=r"rules\[0\]: .* is not a `.cedar` file") as raised:
        task.delegate(naming(name))
    assert "confidential" not in str(raised.value)
    assert "did you mean" not in str(raised.value)
