"""Cedar rules: what is refused at load, and what the rest decide."""

import calendar
import hashlib
import math
import types

import pytest
from support import need
from support.gating import echo, entries, refusal
from support.servers import Authority, Http

from immure import Denied, Policy, PolicyError, Task
from immure.gate import rules

TOOLS = {
    "pay": {"operation": "write", "args": {"amount": {"type": "number", "optional": True}}},
    "mail": {"operation": "export", "args": {"to": {"type": "string"}}},
    "inbox": {"operation": "read", "labels": ["untrusted"]},
}
ANY = "forbid(principal, action, resource)"
OVER_50 = f"{ANY} when {{ context has args.amount && context.args.amount > 50 }};"


@pytest.fixture
def ruled(tmp_path):
    def policy(text, **more):
        (tmp_path / "rules.cedar").write_bytes(text if isinstance(text, bytes) else text.encode())
        return Policy.from_dict({"rules": ["rules.cedar"], "tools": TOOLS, **more}, base=tmp_path)

    return policy


def paying(task, *amounts):
    return [refusal(echo(task, "pay"), amount=each) for each in amounts]


FAULTS = {
    "rules only take away": "permit(principal, action, resource);",
    "does not end with `;`": ANY,
    "not valid Cedar": "forbid(principal);",
    "curly quotes": "forbid(principal, action, resource == Tool::\u201cpay\u201d);",
    "colour codes": f"\x1b[32m{ANY}\x1b[0m;",
    "never linked": "forbid(principal == ?principal, action, resource);",
    "did you mean `@ask`": f"@Ask {ANY};",
    "is a tool, not an action": 'forbid(principal, action == Action::"pay", resource);',
    "did you mean `command.start`": 'forbid(principal, action == Action::"command.strat", resource);',
    "did you mean `inbox`": 'forbid(principal, action, resource == Tool::"inboxx");',
    "Toool": 'forbid(principal, action, resource == Toool::"pay");',
    "would never apply": 'forbid(principal, action == Action::"read", resource == Tool::"pay");',
    "applicable action": 'forbid(principal, action == Action::"command.start", resource == Host::"a.test");',
    "write `a.test`": 'forbid(principal, action, resource == Host::"A.test");',
    "not one host": 'forbid(principal, action, resource == Host::"*.test");',
    "did you mean `amount`": OVER_50.replace("amount", "amuont"),
    "did you mean `hour`": f"{ANY} when {{ context.time.huor > 17 }};",
    "did you mean `command`": f"{ANY} when {{ context has comand }};",
    "did you mean `private`": f'{ANY} when {{ context.labels.contains("privat") }};',
    "test for it first": 'forbid(principal, action, resource == Tool::"pay") when { context.args.amount > 1 };',
    "name the actions that have it": f'{ANY} when {{ context.command == "ls" }};',
    "Long": f"{ANY} when {{ context has args.to && context.args.to > 1 }};",
    "nested too deeply": f"{ANY} when {{ {'(' * 500}true{')' * 500} }};",
    "too long": f"{ANY} when {{ {'true && ' * 1000}true }};",
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_rule_that_would_not_protect_is_refused_with_its_place(ruled, message):
    with pytest.raises(PolicyError, match=r"rules\.cedar: line 3: ") as raised:
        ruled(f"// A comment; with a semicolon.\n{OVER_50}\n{FAULTS[message]}")
    assert message in str(raised.value)


@pytest.mark.parametrize(
    "condition",
    [
        "unless { HAS }",
        "when { !HAS }",
        "when { HAS == false }",
        "when { if HAS then false else true }",
        "when { context.labels.isEmpty() }",
        'when { ["private"].containsAll(context.labels) }',
    ],
)
def test_a_rule_that_a_label_could_switch_off_is_refused(ruled, condition):
    has = 'context.labels.contains("private")'
    assert ruled(f"{ANY} when {{ {has} }} unless {{ context.labels.isEmpty() || !{has} }};").rules
    with pytest.raises(PolicyError, match="label"):
        ruled(f"{ANY} {condition.replace('HAS', has)};")


def test_a_missing_or_empty_file_is_refused(ruled):
    with Task(ruled("// None yet.")) as task:
        assert paying(task, 51) == [None]
    with pytest.raises(PolicyError, match="is empty"):
        ruled("\n")
    with pytest.raises(PolicyError, match=r"did you mean .*rules\.cedar"):
        ruled(OVER_50, rules=["rule.cedar"])


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_a_file_is_read_as_editors_save_it(ruled, encoding, newline):
    with Task(ruled(f"// Caf\u00e9{newline}{OVER_50}".encode(encoding))) as task:
        assert paying(task, 50, 51) == [None, "rules.rules.cedar:2"]


def test_a_denial_names_the_rule_and_gives_its_reason(ruled):
    others = "".join(f"{ANY} when {{ context.time.year == {year} }};" for year in range(1990, 2001))
    with Task(ruled(f'{others}\n@id("cap") @reason("too much; // really") {OVER_50}')) as task:
        assert paying(task, 50) == [None]
        with pytest.raises(Denied) as raised:
            echo(task, "pay")(amount=51)
    assert (raised.value.rule, raised.value.reason) == ("rules.cap", "too much; // really")


def test_an_id_cannot_make_a_denial_pass_for_another_rule(ruled):
    text = f'@id("policy1") {OVER_50} @id("policy0") @ask {OVER_50.replace("50", "5")} @id("policy0") @ask {ANY};'
    with Task(ruled(text), approver=lambda question: True) as task:
        assert paying(task, 6, 51) == [None, "rules.policy1"]


def test_fractions_and_lists_are_judged_in_every_reading(ruled):
    with Task(ruled(f'@id("cap") {OVER_50}')) as task:
        assert paying(task, 49.5, 50.0, [1, 50], None) == [None] * 4
        assert paying(task, 50.001, [1, 51], [[51]]) == ["rules.cap"] * 3


def test_what_cannot_be_evaluated_is_denied_even_by_a_rule_that_asks(ruled):
    text = "@ask " + OVER_50.replace("amount > 50", "amount * 4611686018427387904 < 0")
    with Task(ruled(text), approver=lambda question: True) as task:
        assert paying(task, 1) == [None]
        assert paying(task, 2, 1e300, list(range(-2000, 0))) == ["rules.error"] * 3


def test_an_argument_of_another_kind_does_not_slip_past_a_rule(ruled):
    with Task(ruled(OVER_50)) as task:
        found = [refusal(echo(task, "inbox"), amount=each) for each in (1, "51", True, math.nan, {"a": 51})]
    assert found == [None] + ["rules.error"] * 4


def test_a_rule_marked_ask_asks_and_a_plain_one_still_wins(ruled):
    asked = []

    def approver(question):
        asked.append((question.arguments["amount"], question.reason))
        return question.arguments["amount"] != 7

    text = f'@id("check") @ask("it is large") {OVER_50.replace("50", "5")} @id("cap") {OVER_50}'
    with Task(ruled(text), approver=approver) as task:
        assert paying(task, 5, 6, 7, 51) == [None, None, "rules.check", "rules.cap"]
    assert asked == [(6, "it is large"), (7, "it is large")]


@pytest.mark.parametrize(("agent", "after"), [("intern", "rules.r"), ("boss", None)])
def test_rules_see_the_agent_the_operation_and_the_labels(ruled, agent, after):
    scope = 'principal == Agent::"intern", action == Action::"read", resource'
    text = f'@id("r") forbid({scope}) when {{ context.labels.contains("untrusted") }};'
    with Task(ruled(text, agent=agent)) as task:
        child = task.delegate({"tools": {"inbox": {"operation": "read"}}})
        assert [refusal(echo(child, "inbox")) for _ in range(2)] == [None, after]


def test_rules_see_the_time_in_utc(ruled, monkeypatch):
    found, text = [], f'@id("r") {ANY} when {{ context.time.weekday == 7 && context.time.hour >= 18 }};'
    with Task(ruled(text)) as task:
        for day, hour in ((6, 17), (6, 18), (7, 18)):  # The 6th is a Sunday.
            now = calendar.timegm((2030, 1, day, hour, 0, 0))
            clock = types.SimpleNamespace(time=lambda now=now: now, gmtime=rules.time.gmtime)
            monkeypatch.setattr(rules, "time", clock)
            found += paying(task, 1)
    assert found == [None, "rules.r", None]


def test_the_rules_are_those_that_were_loaded_and_the_record_has_their_digest(ruled):
    policy = ruled(text := f'@id("cap") {OVER_50}')
    with Task(ruled("// Gone.")) as later, Task(policy) as task:
        assert paying(later, 51) + paying(task, 51) == [None, "rules.cap"]
    assert list(entries(task, "task.start")[0]["rules"].values()) == [hashlib.sha256(text.encode()).hexdigest()]


def test_rules_cover_commands_and_files_and_stay_read_only(ruled, tmp_path):
    text = f"""
        @id("command") {ANY} when {{ context has command && context.command like "*touch no*" }};
        @id("file") forbid(principal, action == Action::"files.write", resource) when {{ context.path like "*/b" }};
    """
    with Task(ruled(text, workspace={"path": "."})) as task, task.sandbox() as box:
        commands = ("touch yes", "touch no", ["touch", "no"], "touch no\udcff")
        assert [refusal(box.run, each) for each in commands] == [None] + ["rules.command"] * 3
        assert refusal(box.spawn, "touch no") == "rules.command"
        assert [refusal(box.files.write, each, b"") for each in ("a", "b", "./b/.")] == [None] + ["rules.file"] * 2
        assert box.run("echo > rules.cedar").exit_code
    assert {each.name for each in tmp_path.iterdir()} == {"a", "yes", "rules.cedar"}


def test_rules_cover_connections_and_open_tls_to_see_requests(ruled, tmp_path):
    text = """
        @id("host") forbid(principal, action == Action::"network.connect", resource == Host::"b.test");
        @id("path") forbid(principal, action == Action::"network.request", resource)
        when { context.request.path like "/admin*" || context.request.query like "*all=1*" };
    """
    authority = Authority(tmp_path)
    with Http(tls=authority.context("a.test", "b.test")) as server:
        grants = [server.grant(host, ca=authority.path) for host in ("a.test", "b.test")]
        with Task(ruled(text, network=grants)) as task, task.sandbox() as box:

            def denials(host, path):
                result = box.run([need("curl"), "-s", "--path-as-is", server.url(host, path)])
                return [each.rule for each in result.denials]

            assert (denials("a.test", "/ok"), denials("b.test", "/ok")) == ([], ["rules.host"])
            for path in ("/admin", "/%61dmin", "/ok/../admin", "/ok?%61ll=1"):
                assert denials("a.test", path) == ["rules.path"]
    assert [each.target for each in server.requests] == ["/ok"]


REQUEST = 'forbid(principal, action == Action::"network.request", resource)'
FILE = 'forbid(principal, action == Action::"files.read", resource)'
#: A rule that could never apply, a part of the error, and the rule as it was meant.
NEVER = [
    (REQUEST, 'context.request.method == "delete"', 'write "DELETE"', 'context.request.method == "DELETE"'),
    (REQUEST, '"DELET" == context.request.method', 'write "DELETE"', '"MKCALENDAR" == context.request.method'),
    (REQUEST, 'context.request.method != "get"', 'write "GET"', 'context.request.method != "GET"'),
    (REQUEST, 'context.request.method like "p*"', 'write "P*"', 'context.request.method like "P*"'),
    (REQUEST, 'context.request.method == "PUT|POST"', "name one method", 'context.request.method == "PUT"'),
    (REQUEST, '["PUT", "post"].contains(context.request.method)', '"POST"', '["PUT"].contains(context.request.method)'),
    (REQUEST, 'context.host == "API.test"', 'write "api.test"', 'context.host == "api.test"'),
    (REQUEST, 'context.host like "*.Example.com."', 'write "*.example.com"', 'context.host like "*.example.com"'),
    (REQUEST, 'context.host == "*.example.com"', "only after `like`", 'context.host like "fd00:*"'),
    (REQUEST, 'context.host == "https://api.test"', "the host alone", 'context.host == "::1"'),
    (REQUEST, 'context.host like "*.test:443"', "the host alone", "context.port == 443"),
    (REQUEST, "context.port > 65535", "from 1 to 65535", "context.port >= 65535"),
    (REQUEST, 'context.request.path like "admin/*"', "starts with `/`", 'context.request.path like "*/admin/*"'),
    (REQUEST, 'context.request.path == "/admin/*"', "only after `like`", 'context.request.path like "/admin/*"'),
    (REQUEST, 'context.request.path == "/a?b=1"', "request.query", 'context.request.query == "b=1"'),
    (REQUEST, 'context.request.path == "/a%20b"', 'write "/a b"', 'context.request.path == "/a b"'),
    (REQUEST, 'context.request.query like "?b=*"', 'write "b=*"', 'context.request.query like "b=*"'),
    (
        REQUEST,
        'context.host == "a.test" && context.host == "b.test"',
        "`||`",
        'context.host != "a" && context.host != "b"',
    ),
    (FILE, 'context.path == ".env"', "absolute path", 'context.path like "*/.env"'),
    (FILE, 'context.path == "/srv/keys/"', '`like "/srv/keys/*"`', 'context.path like "/srv/keys/*"'),
    (FILE, 'context has host && context.host == "a.test"', "nothing that this rule covers", "context has path"),
    (ANY, "context.time.weekday == 0", "Sunday is 7", "context.time.weekday == 7"),
    (ANY, "context.time.hour > 21 && context.time.hour < 6", "`||`", "context.time.hour > 21 || context.time.hour < 6"),
    (ANY, "context.time.hour > 21 } when { 6 > context.time.hour", "`||`", "true } when { 6 > context.time.hour"),
    (ANY, 'principal == Agent::"Agent"', "write `agent`", 'principal == Agent::"another"'),
    (ANY, 'resource == Wall::"Process"', "did you mean `process`", 'resource == Wall::"process"'),
    (ANY, 'resource == Tool::"delete_*"', "no wildcard", "resource is Tool"),
]


@pytest.mark.parametrize(("scope", "wrong", "said", "right"), NEVER, ids=[row[1] for row in NEVER])
def test_a_condition_that_can_never_match_is_refused_with_its_fix(ruled, scope, wrong, said, right):
    with pytest.raises(PolicyError) as refused:
        ruled(f"{scope} when {{ {wrong} }};")
    assert said in str(refused.value)
    assert "rules.cedar" in str(refused.value)
    assert ruled(f"{scope} when {{ {right} }};").rules


def test_a_choice_in_another_case_is_refused(ruled):
    tools = {"pay": {"operation": "write", "args": {"currency": {"choices": ["USD", "EUR"]}}}}
    rule = ANY + ' when { context has args.currency && context.args.currency == "%s" };'
    with pytest.raises(PolicyError, match='write "USD"'):
        ruled(rule % "usd", tools=tools)
    with Task(ruled(rule % "USD", tools=tools)) as task:
        assert [bool(refusal(echo(task, "pay"), currency=each)) for each in ("USD", "EUR")] == [True, False]
