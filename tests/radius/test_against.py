import copy
import itertools
import json
import random

import pytest
from support.gating import echo, refusal

from immure import Policy, Task
from immure.gate import Ask, Denial, Scope
from immure.network import terms
from immure.network.exchange import Head
from immure.network.http import matching
from immure.policy.requests import RequestRule
from immure.radius.widening import widenings

PRIVATE = {"files": {"read": [{"path": "data", "labels": ["private"]}]}}
UNTRUSTED = {"files": {"read": [{"path": "data", "labels": ["untrusted"]}]}}
ASKING = {"approvals": {"unlisted_hosts": "ask"}}


def host(**more):
    return {"network": [{"host": "a.test", **more}]}


def hosts(*grants):
    return {"network": [{"host": name, **more} for name, more in grants]}


def pay(**more):
    return {"tools": {"pay": {"operation": "write", **more}}}


def arg(**checks):
    return pay(args={"x": checks})


def files(**lists):
    return {"files": lists}


def secret(grant=None, **more):
    return host(secret="T", **grant or {}) | {"secrets": {"T": {"from": "env:T", **more}}}


def wider(new, old):
    return widenings(Policy.from_dict(new), Policy.from_dict(old))


#: The narrow policy, the wide one, and what is message of the step.
STEPS = [
    ({}, files(read=["data"]), "/data is now readable"),
    (files(read=["data"]), files(write=["data"]), "/data is now writable"),
    (files(read=["data/inner"]), files(read=["data"]), "/data is now readable"),
    (files(write=["work"], read=["work/sub"]), files(write=["work"]), "/work/sub is now writable"),
    (files(read=["work"], hide=["work/keys"]), files(read=["work"]), "/work/keys is now readable"),
    (files(hide=["/usr/share"]), {}, "/usr/share is now readable"),
    (files(hide=["/opt/absent"]), {}, "/opt/absent is no longer hidden"),
    (arg(beneath="work") | files(hide=["work/keys"]), arg(beneath="work"), "/work/keys is no longer hidden"),
    (files(write=["work"]), files(write=["work", "work/.envrc"]), "/work/.envrc is now writable"),
    (files(write=["work", "work/sub"]), files(write=["work"]), "/work/sub/.envrc is now writable"),
    ({"workspace": {"path": "work", "mode": "readonly"}}, {"workspace": {"path": "work"}}, "/work is now writable"),
    ({}, files(home="coding"), "the kept home `coding`"),
    (PRIVATE, files(read=["data"]), "/data is no longer labelled private"),
    ({"workspace": {"mode": "empty", "labels": ["private"]}} | host(), host(), "no longer starts labelled private"),
    ({}, {"env": {"pass": ["EDITOR"]}}, "EDITOR is now passed in"),
    ({"env": {"pass": ["A"], "set": {"A": "1"}}}, {"env": {"pass": ["A"]}}, "A is now passed in"),
    ({"limits": {"time": "1m"}}, {}, "time limit is higher"),
    ({}, {"limits": {"processes": 5000}}, "processes limit is higher"),
    ({}, host(), "a.test:443 can now be reached"),
    (host(ports=[443]), host(), "a.test:80 can now be reached"),
    (host(host="x.a.test"), host(host="*.a.test"), "*.a.test:80 can now be reached"),
    (host(host="*"), hosts(("*", {}), ("10.0.0.1", {})), None),
    (hosts(("*.a.test", {}), ("x.a.test", {"allow": []})), host(host="*.a.test"), "x.a.test: every request is now"),
    (host(allow=["GET /a/*"]), host(allow=["GET /a/**"]), '"GET /a/**" is now allowed'),
    (host(allow=["GET /a"]), host(allow=["* /a"]), '"* /a" is now allowed'),
    (host(allow=[]), host(ask=["PUT /a"]), '"PUT /a" can now be approved'),
    (host(allow=["* /**"], ask=["PUT /a"]), host(allow=["* /**"]), '"PUT /a" no longer asks'),
    (host(allow=["GET /%41"], ask=["GET /a"]), host(allow=["GET /%41"]), None),
    (host(budget={"requests": 1}), host(budget={"requests": 2}), "requests budget is larger"),
    (host(budget={"upload": "1M"}), host(), "upload budget is larger, or gone"),
    (
        host(budget={"requests": 5}),
        hosts(*(("a.test", {"ports": [port], "budget": {"requests": 5}}) for port in (80, 443))),
        "requests budget is larger",
    ),
    (host(), host(private_addresses=True), "`private_addresses` is now set"),
    (host(), host(ca="ca.pem"), "ca.pem is now trusted"),
    (host(labels=["untrusted"]), host(), "a.test is no longer labelled untrusted"),
    (host() | PRIVATE, host(accepts=["private"]) | PRIVATE, "a.test now accepts private"),
    (host() | PRIVATE, host(labels=["private"]) | PRIVATE, None),
    ({}, ASKING, "a person can now approve any other"),
    (host(allow=["GET /a"]) | ASKING, ASKING, None),
    ({}, {"publish": [3000]}, "port 3000 is now published"),
    ({"publish": [3000]}, {"publish": [{"port": 3000, "accepts": ["private"]}]}, "port 3000 now accepts private"),
    ({}, secret(), "it has the secret T"),
    (secret(ttl="1m"), secret(), "T lasts longer"),
    (secret(), secret({"allow_foreign_credentials": True}), "`allow_foreign_credentials` is now set"),
    (secret(), host(), None),
    ({}, pay(), "it has the tool pay (write)"),
    (pay(ask=True), pay(), "it no longer asks"),
    (pay(), pay(vouches=True), "it now vouches"),
    (pay(), pay(accepts=["untrusted"]), "pay now accepts untrusted"),
    (pay(labels=["untrusted"]), pay(), "pay is no longer labelled untrusted"),
    (pay(budget={"calls": 1}), pay(budget={"calls": 2}), "budget of calls is larger"),
    (pay(budget={"rate": "1/1m"}), pay(budget={"rate": "60/1h"}), "its rate is higher"),
    (pay(budget={"sum": {"x": 1}}), pay(), "budget for `x` is larger, or gone"),
    (arg(min=1), arg(min=0), "looser `min`"),
    (arg(max=1), pay(), "looser `max`"),
    (arg(type="integer"), arg(type="number"), "looser `type`"),
    (arg(choices=["a"]), arg(choices=["a", "b"]), "looser `choices`"),
    (arg(pattern="a"), arg(), "looser `pattern`"),
    (arg(pattern="a*"), arg(pattern="a*", max_length=20000), "looser `max_length`"),
    (arg(max_items=1), arg(max_items=2), "looser `max_items`"),
    (arg(beneath="work/sub"), arg(beneath="work"), "looser `beneath`"),
    (arg(beneath="work"), arg(beneath="work/link"), None),
    (arg(max=1), arg(max=1, optional=True), "looser `optional`"),
    (arg(trusted=True), pay(), "looser `trusted`"),
    (arg(hashed=True), pay(), "looser `hashed`"),
    (arg(trusted=True), arg(trusted=True) | {"purpose": "Pay Bob"}, "the purpose has changed"),
    ({"rules": ["rules.cedar"]}, {}, "is changed or gone"),
    ({"rules": ["rules.cedar"]}, {"rules": ["asking.cedar"]}, None),
    ({}, {"approvals": {"notify": ["ring"]}}, "`approvals.notify` runs a new command"),
    ({"record": {"forward": ["cat"]}}, {}, None),
    ({"quarantine": {"denials": 3}}, {"quarantine": {"denials": 4}}, "more denials"),
    (host(), host(address="127.0.0.1"), None),
    (secret(), secret(**{"from": "env:OTHER"}), None),
    (pay(), pay(operation="read"), None),
    (host() | PRIVATE, host(), None),
    (pay() | UNTRUSTED, arg(trusted=True) | UNTRUSTED, None),
    (
        arg(trusted=True, optional=True) | UNTRUSTED,
        pay(args={"x": {"trusted": True, "optional": True}, "y": {"trusted": True}}) | UNTRUSTED,
        None,
    ),
    ({"rules": ["rules.cedar"]}, {"rules": ["rules.cedar"], "agent": "another"}, None),
]


@pytest.fixture
def fixtures(here):
    rule = 'forbid (principal == Agent::"agent", action == Action::"write", resource);'
    (here / "rules.cedar").write_text(rule)
    (here / "asking.cedar").write_text(f"@ask {rule}")
    (here / "work/link").symlink_to(here / "other")
    for name in ("ca.pem", "work/.envrc", "work/sub/.envrc"):
        (here / name).touch()


@pytest.mark.parametrize(("narrow", "wide", "message"), [step for step in STEPS if step[2]])
def test_a_step_is_wider_one_way_and_not_the_other(fixtures, narrow, wide, message):
    assert message in "\n".join(wider(wide, narrow))
    assert wider(narrow, wide) == wider(wide, wide) == []


@pytest.mark.parametrize(("old", "new"), [step[:2] for step in STEPS if not step[2]])
def test_a_change_that_trades_one_thing_for_another_is_wider(fixtures, old, new):
    assert wider(new, old)
    assert wider(new, new) == wider(old, old) == []


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (PRIVATE, {}),
        (files(read=["work"], hide=["work/keys"]), {}),
        (host(allow=["GET /a/b"], ask=["GET /a"]), host(allow=["GET /a/b"])),
        (host(allow=["GET /**"]), host(ask=["GET /a"])),
        (host(), host(labels=["private"])),
        (host() | ASKING, ASKING),
    ],
)
def test_these_only_take_away(here, old, new):
    assert wider(new, old) == []


def test_the_status_says_whether_it_is_wider_and_flags_count(radius, filed):
    old = filed(host(), "old.toml")
    assert radius(host(), "--against", old)[:2] == (0, f"No wider than {old}.\n")
    done = radius(host(), "--against", old, "--allow", "b.test:22")
    assert done[:2] == (1, f"Wider than {old}:\n  b.test:22 can now be reached\n")
    done = radius(pay(), "--against", old, "--json")
    assert (done.status, json.loads(done.out)["wider"]) == (1, ["it has the tool pay (write)"])


def test_an_old_policy_that_cannot_be_read_is_not_a_pass(radius, filed):
    for old in ("absent.toml", filed({"netwrok": []}, "old.toml")):
        done = radius({}, "--against", old)
        assert (done.status, done.out, old in done.err) == (1, "", True)


def test_a_copy_elsewhere_has_the_new_policys_paths_and_its_own_rules(fixtures, radius, filed, here):
    policy = files(write=["."]) | {"rules": ["rules.cedar"]}
    old = filed(policy, "other/old.toml")
    assert "so a change to it cannot show" in radius(policy, "--against", old).err
    (here / "other/rules.cedar").write_text(f"// A remark.\n{(here / 'rules.cedar').read_text()}")
    assert radius(policy, "--against", old)[::2] == (0, "")
    (here / "rules.cedar").write_text((here / "asking.cedar").read_text())
    assert radius(policy, "--against", old).status == 1


RULES = ["GET /**", "* /a/**", "GET /a/*", "PUT /a", "PUT /a/b", "* /a*", "GET /*/b", "PUT /**/b", "GET /A", "GET /a/"]
PATHS = ["/", "/a", "/A", "/a/", "/ab", "/b", "/a/b", "/a/c", "/c/b", "/a/b/b"]
REQUESTS = [(method, tuple(path.encode().split(b"/")[1:])) for method in ("GET", "PUT") for path in PATHS]
LABELS = [[], [], ["private"], ["untrusted"]]
CHOICES = {
    "grant": {
        "ports": [[80], [443], [80, 443]],
        "allow": [None, None, *([rule] for rule in RULES), *map(list, itertools.pairwise(RULES))],
        "ask": [*[None] * 10, *([rule] for rule in RULES)],
        "labels": LABELS,
        "accepts": LABELS,
    },
    "tool": {
        "operation": ["write", "write", "read"],
        "ask": [False, False, True],
        "labels": LABELS,
        "accepts": LABELS,
        "budget": [None, {"calls": 1}, {"sum": {"x": 5}}],
        "args": [None, {"x": {"max": 3}}, {"x": {"min": 2, "max": 9}}, {"to": {"trusted": True}}],
    },
    "top": {"labels": LABELS, "asks": [False, False, True]},
}
PARTS = {"top": "top", "t": "tool", "u": "tool", **dict.fromkeys(["*", "*.a.test", "x.a.test", "b.test"], "grant")}


def drawn(chance, part):
    if part != "top" and chance.random() < 0.3:
        return None
    return {key: chance.choice(values) for key, values in CHOICES[PARTS[part]].items()}


def mutated(chance, parts):
    parts, part = copy.deepcopy(parts), chance.choice(list(parts))
    if parts[part] and chance.random() < 0.7:
        key = chance.choice(list(parts[part]))
        parts[part][key] = chance.choice(CHOICES[PARTS[part]][key])
    else:
        parts[part] = drawn(chance, part)
    return parts


def assembled(parts):
    kept = {name: {key: each for key, each in part.items() if each is not None} for name, part in parts.items() if part}
    return Policy.from_dict(
        {
            "purpose": "Pay Bob",
            "workspace": {"mode": "empty", "labels": kept["top"]["labels"]},
            "approvals": {"unlisted_hosts": "ask" if kept["top"]["asks"] else "deny"},
            "network": [{"host": name, **part} for name, part in kept.items() if PARTS[name] == "grant"],
            "tools": {name: part for name, part in kept.items() if PARTS[name] == "tool"},
        }
    )


DENIED, ASKED, ALLOWED = range(3)


def request_verdicts(policy):
    """By the gate's own functions, for a first request."""
    scope = Scope(policy)
    for name, port in itertools.product(["a.test", "x.a.test", "y.a.test", "b.test"], [80, 443]):
        found = terms.for_destination(scope, name, port)
        for method, segments in REQUESTS:
            if isinstance(found, Denial):
                yield DENIED
                continue
            head = Head(method.encode(), name.encode(), b"/" + b"/".join(segments), [])
            verdict = matching.verdict_for(found.each[0], head, set(), {segments}, name)
            asks = isinstance(verdict, Ask) or not found.each[0].is_listed or any(found.leaks(policy.workspace.labels))
            yield DENIED if isinstance(verdict, Denial) else ASKED if asks else ALLOWED


def tool_verdicts(policy, name, arguments):
    """Of the same call twice, in a real task in which a person approves everything."""
    asked = []
    with Task(policy, approver=lambda question: asked.append(question) or True) as task:
        for _ in range(2):
            asked.clear()
            yield DENIED if refusal(echo(task, name), **arguments) else ASKED if asked else ALLOWED


def test_no_wider_means_that_the_gate_allows_nothing_more(here):
    chance, passed, caught = random.Random(6), 0, 0
    for _ in range(400):
        before = {part: drawn(chance, part) for part in PARTS}
        after = mutated(chance, before)
        old, new = assembled(before), assembled(after)
        pairs = list(zip(request_verdicts(new), request_verdicts(old), strict=True))
        is_wider = bool(widenings(new, old))
        for name in (name for name in "tu" if not is_wider and before[name] != after[name] and after[name]):
            for arguments in ({"x": 1, "to": "Bob"}, {"x": 3, "to": "Eve"}, {"x": 8, "to": "Bob"}):
                pairs += zip(tool_verdicts(new, name, arguments), tool_verdicts(old, name, arguments), strict=True)
        allows_more = any(now > earlier for now, earlier in pairs)
        assert is_wider or not allows_more, (before, after)
        passed, caught = passed + (not is_wider and old != new), caught + allows_more
    assert min(passed, caught) > 40


def test_covering_and_overlapping_agree_with_matching():
    rules = [RequestRule.read(rule) for rule in (*RULES, "GET /", "GET /*", "* /**/*b", "GET /a/**/b")]
    matched = {rule: {each for each in REQUESTS if rule.matches(*each)} for rule in rules}
    for one, other in itertools.product(rules, rules):
        assert not one.covers(other) or matched[other] <= matched[one], (one, other)
        assert one.may_overlap(other) or not matched[other] & matched[one], (one, other)
    assert all(rule.covers(rule) for rule in rules)
