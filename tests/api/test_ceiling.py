import pytest
from support import PYTHON, need, record
from support.gating import echo, refusal
from support.servers import Http

from immure import Policy, PolicyError, Sandbox, Task
from immure.runtime import delegation

PAY = {"tools": {"pay": {"operation": "write"}}}
GRANTS_PAY = '[tools.pay]\noperation = "write"\n'


@pytest.fixture
def ceiling(tmp_path, monkeypatch):
    """Where the site's file would be. Nothing is there yet."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "site").mkdir()
    monkeypatch.setattr(delegation, "CEILING", str(path := tmp_path / "site/ceiling.toml"))
    return path


@pytest.mark.parametrize(
    "policy", [PAY, {"network": [{"host": "a.test"}]}, {"env": {"pass": ["EDITOR"]}}, {"limits": {"time": "2h"}}]
)
def test_a_policy_that_passes_the_ceiling_does_not_start(ceiling, policy):
    Task(policy).close()
    ceiling.write_text('[limits]\ntime = "1h"')
    with pytest.raises(PolicyError, match=f"the site's ceiling, {ceiling},"):
        Task(policy)


@pytest.mark.parametrize(
    "spoil", [lambda path: path.write_text("tools = "), lambda path: path.mkdir(), lambda path: path.symlink_to("no")]
)
def test_a_ceiling_that_cannot_be_read_stops_everything(ceiling, spoil):
    Task().close()
    spoil(ceiling)
    with pytest.raises(PolicyError, match=r"ceiling\.toml"):
        Task()


def test_a_ceiling_grants_nothing_and_is_in_the_record(ceiling):
    ceiling.write_text(GRANTS_PAY)
    with Task() as bare, Task(PAY) as task:
        assert [refusal(echo(each, "pay")) for each in (bare, task)] == ["tools.unlisted", None]
    assert record(task.id)[0]["ceiling"]["policy"]["tools"] == PAY["tools"]


def test_its_checks_rules_budgets_and_labels_bind_children_too(ceiling):
    rule = '@id("no7") forbid(principal, action, resource) when { context has args.n && context.args.n == 7 };'
    ceiling.with_name("site.cedar").write_text(rule)
    ceiling.write_text(
        f'rules = ["site.cedar"]\n{GRANTS_PAY}args.n = {{ max = 10 }}\nbudget.calls = 1\nlabels = ["private"]'
    )
    with Task(PAY) as task:
        pay = echo(task.delegate(PAY), "pay")
        found = [refusal(pay, n=n) for n in (11, 7, 1, 1)]
        assert (found, task.labels) == (["tools.args.n", "rules.no7", None, "tools.budget.calls"], {"private"})


def test_its_limits_hold_where_the_policy_names_none(ceiling):
    def size():
        with Sandbox() as box:
            return len(box.run([PYTHON, "-c", "print('x' * 5000)"]).stdout)

    assert size() == 5001
    ceiling.write_text("[limits]\noutput = 1000")
    assert size() < 1200


def test_files_stay_within_it(ceiling, tmp_path):
    for name in ("data/fixed", "other"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "data/key").write_text("dummy-secret")
    (tmp_path / "data/note").write_text("note")
    ceiling.write_text('[files]\nwrite = ["../data", "../absent"]\nread = ["../data/fixed"]\nhide = ["../data/key"]')
    with Sandbox({"workspace": {"path": "data"}}) as box:
        assert box.run("cat note key; touch made fixed/made").stdout == b"note"
    assert [(tmp_path / "data" / each).exists() for each in ("made", "fixed/made")] == [True, False]
    for files in ({"read": ["other"]}, {"write": ["data/fixed"]}, {"read": ["data/key"]}):
        with pytest.raises(PolicyError, match="the site's ceiling"):
            Sandbox({"files": files})


def test_it_is_read_only_even_in_a_folder_that_it_grants(ceiling):
    ceiling.write_text(text := '[files]\nwrite = ["."]')
    with Sandbox({"workspace": {"path": "site"}}) as box:
        box.run("touch made; echo > ceiling.toml; rm ceiling.toml")
    assert (ceiling.with_name("made").exists(), ceiling.read_text()) == (True, text)


@pytest.mark.parametrize(("path", "labels"), [("data", {"private"}), ("data/a/b", {"private"}), ("data/ab", set())])
def test_its_file_labels_fall_on_grants_that_overlap(ceiling, tmp_path, path, labels):
    (tmp_path / path).mkdir(parents=True)
    ceiling.write_text('[files]\nread = ["../data", { path = "../data/a", labels = ["private"] }]')
    with Task({"files": {"read": [path]}}) as task:
        assert task.labels == labels


def test_neither_a_grant_nor_an_approval_gets_a_request_past_it(ceiling):
    with Http() as server:
        entry = f'host = "a.test"\nports = [{server.port}]\naddress = "127.0.0.1"\nallow = ["GET /ok"]'
        ceiling.write_text(f"[[network]]\n{entry}")
        grant = {"host": "a.test", "ports": [server.port]}
        policy = Policy.from_dict({"network": [grant], "approvals": {"unlisted_hosts": "ask"}})
        with Sandbox(policy, approver=lambda question: True) as box:
            urls = [server.url(*each) for each in (("a.test", "/ok"), ("a.test", "/no"), ("b.test", "/ok"))]
            found = [[each.rule for each in box.run([need("curl"), "-s", url]).denials] for url in urls]
    assert found == [[], ["network.allow"], ["network.unlisted"]]
    assert [each.target for each in server.requests] == ["/ok"]


def test_a_path_that_it_wants_trusted_starts_at_the_root_tasks_folder(ceiling, tmp_path):
    ceiling.write_text(f'{GRANTS_PAY}args.path = {{ trusted = true, beneath = "{tmp_path}" }}')

    def beneath(folder):
        return {"tools": {"pay": {"operation": "write", "args": {"path": {"beneath": folder}}}}}

    with Task({"purpose": "Pay a.txt", **beneath("bills")}) as task:
        assert [refusal(echo(task, "pay"), path=each) for each in ("a.txt", "b.txt")] == [None, "tools.trusted"]
        assert refusal(echo(task.delegate(beneath("bills/old")), "pay"), path="a.txt") == "tools.trusted"
