import copy
import json
import pickle

import pytest

from immure import Policy, PolicyError

EVERYTHING = r"""
rules = ["rules.cedar"]

[workspace]
labels = ["private"]

[files]
read = ["plain", { path = "patients", labels = ["private"] }]

[[network]]
host = "api.example.com"
ask = ["POST /pulls"]
labels = ["untrusted"]
accepts = ["private"]

[tools."bank.payees"]
operation = "read"
labels = ["untrusted"]
vouches = true

[tools.pay]
operation = "write"
accepts = ["private"]
ask = true
args.amount = { type = "integer", min = 0, max = 100.5 }
args.to = { trusted = true, pattern = '[A-Z]{2}\d+', max_length = 34, max_items = 0, optional = true }
args.kind = { choices = ["rent", 0, false] }
args.receipt = { beneath = "receipts" }
args.anything = {}
budget = { calls = 0, rate = "10 per minute", sum.amount = 200 }

[approvals]
wait = "1m"
unlisted_hosts = "ask"
notify = ["notify-send"]
"""


def with_tool(**table):
    return Policy.from_dict({"tools": {"pay": {"operation": "write", **table}}})


@pytest.fixture
def policy(tmp_path):
    (tmp_path / "rules.cedar").write_text('forbid(principal, action == Action::"admin", resource);')
    (tmp_path / "policy.toml").write_text(EVERYTHING)
    return Policy.load(tmp_path / "policy.toml")


def test_every_key_is_read_and_paths_are_relative_to_the_file(policy, tmp_path):
    pay = policy.tools["pay"]
    assert (pay.operation, pay.ask, pay.accepts, pay.vouches) == ("write", True, ("private",), False)
    assert (pay.args["amount"].min, pay.args["amount"].max, pay.args["to"].trusted) == (0, 100.5, True)
    assert (pay.budget.calls, pay.budget.sum) == (0, {"amount": 200})
    assert [grant.labels for grant in policy.files.read] == [(), ("private",)]
    assert (policy.approvals.wait, policy.asks_about_hosts, policy.approvals.folder) == (60, True, str(tmp_path))
    assert (pay.args["receipt"].beneath, *policy.rules) == (f"{tmp_path}/receipts", f"{tmp_path}/rules.cedar")


def test_a_policy_comes_back_the_same_through_json(policy):
    again = Policy.from_dict(json.loads(json.dumps(policy.to_dict())), base="/")
    assert again.to_dict() == policy.to_dict()
    for name in ("tools", "rules", "approvals", "files", "workspace", "network"):
        assert getattr(again, name) == getattr(policy, name)
    assert repr(again.tools["pay"].args["kind"].choices) == "('rent', 0, False)"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda policy: pickle.loads(pickle.dumps(policy))])
def test_a_copy_keeps_the_text_of_its_rules(policy, duplicate):
    again = duplicate(policy)
    assert (again, hash(again), again.rules[0].text) == (policy, hash(policy), policy.rules[0].text)


def test_an_empty_approvals_section_is_kept():
    assert Policy.from_dict({"approvals": {}}).to_dict() == {"version": 1, "approvals": {}}


def test_tools_cannot_be_changed(policy):
    for table in (policy.tools, policy.tools["pay"].args, policy.tools["pay"].budget.sum):
        with pytest.raises(TypeError, match="cannot be changed"):
            table.clear()


@pytest.mark.parametrize(
    ("text", "calls", "seconds"),
    [("10/1m", 10, 60), ("100/hour", 100, 3600), ("5 per 30 s", 5, 30), ("2 / Day", 2, 86400), ("1/1h30m", 1, 5400)],
)
def test_rates_are_read_as_people_type_them(text, calls, seconds):
    rate = with_tool(budget={"rate": text}).tools["pay"].budget.rate
    assert (rate.calls, rate.seconds) == (calls, seconds)


@pytest.mark.parametrize(
    ("table", "place", "problem"),
    [
        ({"operation": "wirte"}, ".operation", "did you mean `write`"),
        ({"operation": "READ"}, ".operation", "did you mean `read`"),
        ({"vouch": True}, ".vouch", "did you mean `vouches`"),
        ({"calls": 3}, ".calls", "under [budget]"),
        ({"ask": "yes"}, ".ask", "true or false"),
        ({"labels": ["secret"]}, ".labels[0]", "private or untrusted"),
        ({"accepts": "private"}, ".accepts", "a list"),
        ({"args": ["a"]}, ".args", "tables"),
        ({"args": {"a": 5}}, ".args.a", "a table"),
        ({"args": {"a": {"maximum": 1}}}, ".args.a.maximum", "unknown key"),
        ({"args": {"a": {"min": 2, "max": 1}}}, ".args.a", "greater than"),
        ({"args": {"a": {"max": float("nan")}}}, ".args.a", "finite"),
        ({"args": {"a": {"max": "100"}}}, ".args.a.max", "expected a number, got a string"),
        ({"args": {"a": {"max": 1, "pattern": "a"}}}, ".args.a", "no value could pass"),
        ({"args": {"a": {"pattern": "("}}}, ".args.a.pattern", "regular expression"),
        ({"args": {"a": {"choices": "abc"}}}, ".args.a.choices", "a list"),
        ({"budget": {"calls": -1}}, ".budget.calls", ">= 0"),
        ({"budget": {"rate": 10}}, ".budget.rate", "not a rate"),
        ({"budget": {"rate": "0/1m"}}, ".budget.rate", "not a rate"),
        ({"budget": {"rate": "1/moon"}}, ".budget.rate", "'1/moon' is not a rate"),
        ({"budget": {"sum": 200}}, ".budget.sum", "sum.amount = 200"),
        ({"budget": {"sum": {"a": -1}}}, ".budget.sum", "not negative"),
        ({"budget": {"sum": {"a": float("inf")}}}, ".budget.sum", "must be a number"),
    ],
)
def test_a_mistake_is_named_with_its_place(table, place, problem):
    with pytest.raises(PolicyError) as raised:
        with_tool(**table)
    assert str(raised.value).startswith(f"policy: tools.pay{place}: ")
    assert problem in str(raised.value)


def test_a_tool_needs_an_operation_and_a_plain_name():
    with pytest.raises(PolicyError, match=r"tools\.pay: needs the key `operation`"):
        Policy.from_dict({"tools": {"pay": {}}})
    with pytest.raises(PolicyError, match="is not a name"):
        Policy.from_dict({"tools": {"*": {"operation": "read"}}})
