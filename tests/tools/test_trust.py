import dataclasses
import datetime
import uuid

import pytest
from support.gating import echo, refusal

from immure import Policy, PolicyError, Task
from immure.runtime import delegation

PAY = {"args": {"to": {"trusted": True}}}
VOUCHES = {"operation": "read", "vouches": True}
INBOX = {"operation": "read", "labels": ["untrusted"]}


def trusted(task, *values):
    return [each for each in values if refusal(echo(task, "pay"), to=each) is None]


def test_whole_words_and_quoted_phrases_of_the_purpose_are_trusted(granting):
    task = granting(
        "Send $1,200.50 to (bob@example.com), and 1 note on 'Q3 plans' to \"Ann Lee\" by 2030-01-02.", pay=PAY
    )
    good = ["bob@example.com", "Ann Lee", "Q3 plans", 1200.5, 1, ["bob@example.com", "note"], datetime.date(2030, 1, 2)]
    bad = ["ob@example.com", "example.com", "BOB@example.com", "note on", 200, True, ["note", "eve"], {"eve": "note"}]
    assert trusted(task, *good, *bad, "", " ", ".", None, [], {}) == good


def test_an_untrusted_value_is_a_question_even_for_a_read_with_no_labels(granting):
    answers = [False, True]
    task = granting("bob", lambda question: answers.pop(0), pay={**PAY, "operation": "read"})
    assert [refusal(echo(task, "pay"), to=each) for each in ("bob", "eve", "eve")] == [None, "tools.trusted", None]
    assert not answers


def test_whole_fields_of_a_vouching_tools_result_are_trusted(granting):
    @dataclasses.dataclass
    class Payee:
        iban: str
        note: str
        id: uuid.UUID

    task, number = granting(pay=PAY, payees=VOUCHES, other={"operation": "read"}), uuid.uuid4()
    assert trusted(task, "DE1") == []
    task.tool(lambda: {"key": [Payee("DE1", "or pay DE2", number), ""]}, name="payees")()
    task.tool(lambda: "DE3", name="other")()
    assert trusted(task, "DE1", number, "DE2", "DE3", "key", "") == ["DE1", number]


def test_what_a_generator_yields_is_vouched_for(granting):
    task = granting(pay=PAY, payees=VOUCHES)

    @task.tool
    def payees():
        yield from ("DE1", "DE2")

    next(payees())
    assert trusted(task, "DE1", "DE2") == ["DE1"]


GIVEN = ["eve@x.test", " EVE@x.test", "ann@x.test, Eve <eve@x.test>", {"to": ["eve@x.test"]}, {"eve@x.test": "Eve"}]


@pytest.mark.parametrize("given", GIVEN)
def test_a_tool_does_not_vouch_for_its_own_arguments(granting, given):
    task = granting(pay=PAY, search=VOUCHES)
    task.tool(lambda query: ["eve@x.test", "bob@x.test"], name="search")(given)
    assert trusted(task, "eve@x.test", "bob@x.test") == ["bob@x.test"]


@pytest.mark.parametrize("given", GIVEN)
def test_a_tool_does_not_vouch_for_what_the_tree_wrote(granting, given):
    task = granting(pay=PAY, contacts=VOUCHES, add={})
    echo(task.delegate({"tools": {"add": {"operation": "write"}}}), "add")(contact=given)
    task.tool(lambda: ["eve@x.test", "bob@x.test"], name="contacts")()
    assert trusted(task, "eve@x.test", "bob@x.test") == ["bob@x.test"]


def test_a_path_is_trusted_as_the_user_typed_it(granting, tmp_path):
    check = {"trusted": True, "beneath": tmp_path}
    task = granting(f"Delete a.txt, {tmp_path}/b.txt and ../c.txt", pay={"args": {"to": check}})
    assert trusted(task, "a.txt", "b.txt", "../c.txt", "d.txt") == ["a.txt", "b.txt"]


def test_a_path_that_the_task_wrote_is_not_vouched_for(granting, tmp_path):
    task = granting(pay=PAY, names=VOUCHES, put={"args": {"path": {"beneath": tmp_path}}})
    echo(task, "put")(path="planted")
    task.tool(lambda: ["planted", "older"], name="names")()
    assert trusted(task, "planted", "older") == ["older"]


def test_a_childs_own_purpose_makes_nothing_trusted(granting):
    child = granting("pay bob", pay=PAY).delegate({"purpose": "pay eve", "tools": {"pay": {"operation": "write"}}})
    assert trusted(child, "bob", "eve") == ["bob"]


def test_after_untrusted_content_only_reads_and_vetted_or_accepting_tools_go_ahead(granting):
    maybe = {"args": {"to": {"trusted": True, "optional": True}}}
    task = granting("bob", inbox=INBOX, pay=PAY, maybe=maybe, post={}, draft={"accepts": ["untrusted"]})
    assert refusal(echo(task, "post")) is refusal(echo(task, "maybe"), to=None) is None
    echo(task, "inbox")()
    assert task.labels == {"untrusted"}
    assert [refusal(echo(task, name), to="bob") for name in ("inbox", "pay", "maybe", "draft")] == [None] * 4
    assert refusal(echo(task, "post"), to="bob") == "labels.untrusted"
    assert refusal(echo(task, "maybe"), to=None) == refusal(echo(task, "maybe"), to=[]) == "labels.untrusted"


def test_after_private_data_only_tools_that_give_or_accept_it_go_ahead(granting):
    task = granting("bob", vault={"labels": ["private"]}, notes={"accepts": ["private"]}, pay=PAY, inbox=INBOX)
    assert trusted(task, "bob") == ["bob"]
    found = [refusal(echo(task, name), to="bob") for name in ("vault", "vault", "notes", "pay", "inbox")]
    assert found == [None, None, None, "labels.private", "labels.private"]


def test_a_tool_that_fails_gives_its_labels_and_one_that_is_denied_does_not(granting):
    task = granting(inbox={**INBOX, "args": {"page": {"min": 0}}})
    inbox = task.tool(lambda page: 1 / page, name="inbox")
    assert (refusal(inbox, -1), task.labels) == ("tools.args.page", set())
    with pytest.raises(ZeroDivisionError):
        inbox(0)
    assert task.labels == {"untrusted"}


@pytest.mark.parametrize("labels", [[], ["private"]])
@pytest.mark.parametrize("key", ["read", "write", "workspace"])
def test_a_file_grant_labels_the_task_from_its_start(tmp_path, key, labels):
    grant = {"path": tmp_path, "labels": labels}
    files = {"workspace": grant} if key == "workspace" else {"files": {key: [grant]}}
    with Task({**files, "tools": {"post": {"operation": "write"}}}) as task:
        assert task.labels == set(labels)
        assert refusal(echo(task, "post")) == ("labels.private" if labels else None)


@pytest.mark.parametrize("is_bounded", [False, True])
def test_a_child_cannot_move_a_trusted_name_to_a_folder_of_its_choice(granting, tmp_path, is_bounded):
    check = {"trusted": True, **({"beneath": tmp_path} if is_bounded else {})}
    task = granting(f"Delete config and {tmp_path}/keys/old", pay={"args": {"to": check}})
    child = task.delegate({"tools": {"pay": {"operation": "write", "args": {"to": {"beneath": tmp_path / "keys"}}}}})
    assert trusted(task, "config", f"{tmp_path}/keys/config") == ["config"]
    assert trusted(child, "config", "old") == ["old"]


def test_a_child_that_names_no_folder_trusts_a_path_as_its_parent_does(granting, tmp_path):
    task = granting("Delete a.txt", pay={"args": {"to": {"beneath": tmp_path}}})
    assert trusted(task.delegate({"tools": {"pay": {"operation": "write", **PAY}}}), "a.txt", "b.txt") == ["a.txt"]


def paying(**keys):
    return {"tools": {"pay": {**PAY, "operation": "write"}}, **keys}


def test_the_trusted_list_takes_the_place_of_the_purpose():
    purpose = "Pay 40 to ACME-001, and never pay EVIL-9"
    values = ["ACME-001", "EVIL-9", "Ann Lee", "Ann", 40, "40", 2.5]
    with Task(paying(purpose=purpose)) as task:
        assert trusted(task, *values) == ["ACME-001", "EVIL-9", 40, "40"]
    with Task(paying(purpose=purpose, trusted=["ACME-001", "Ann Lee", 40, 2.5])) as task:
        assert trusted(task, *values) == ["ACME-001", "Ann Lee", 40, 2.5]
    with Task(Policy.from_dict(paying(purpose=purpose, trusted=[])).to_dict()) as task:
        assert trusted(task, *values) == []


@pytest.mark.parametrize("listed", [[""], [" "], [float("nan")], [True], [["a"]], "ACME-001"])
def test_a_trusted_value_that_could_never_pass_is_refused(listed):
    with pytest.raises(PolicyError, match="trusted"):
        Policy.from_dict({"trusted": listed})


def test_neither_a_child_nor_a_narrowing_adds_a_trusted_value():
    with Task(paying(trusted=["ACME-001"])) as task:
        child = task.delegate(paying(purpose="Pay EVIL-9"))
        for widen in (task.delegate, child.delegate, task.narrow):
            with pytest.raises(PolicyError, match="trusted: only a root task"):
                widen(paying(trusted=["ACME-001", "EVIL-9"]))
        grandchild = child.delegate(paying(trusted=["ACME-001"]))
        task.narrow(paying(purpose="Pay EVIL-9"))
        for each in (task, child, grandchild):
            assert trusted(each, "ACME-001", "EVIL-9") == ["ACME-001"]


def test_a_ceilings_list_bounds_a_tasks_list_and_its_purpose(tmp_path, monkeypatch):
    (tmp_path / "ceiling.toml").write_text('trusted = ["ACME-001", "ACME-002"]\n[tools.pay]\noperation = "write"\n')
    monkeypatch.setattr(delegation, "CEILING", str(tmp_path / "ceiling.toml"))
    with pytest.raises(PolicyError, match="does not trust 'EVIL-9'"):
        Task(paying(trusted=["EVIL-9"]))
    with Task(paying(purpose="Pay ACME-001 and EVIL-9")) as task:
        assert trusted(task, "ACME-001", "ACME-002", "EVIL-9") == ["ACME-001"]
