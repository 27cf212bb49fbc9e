"""Passed TLS, the terminal and trusted values: in flags, in a radius, against an old policy, and under another."""

import pytest

from immure import Policy, PolicyError, Task
from immure.cli import flags, parser
from immure.runtime import delegation

PLAIN = {"network": [{"host": "api.test"}]}
PASSED = {"network": [{"host": "api.test", "tls": "pass"}]}
PAY = {"tools": {"pay": {"operation": "write", "args": {"to": {"trusted": True}}}}}


def allowing(*actions):
    return {"terminal": {"allow": list(actions)}}


def flagged(*arguments):
    return flags.policy_from(parser.parse(["run", *arguments, "--", "true"]))


def kinds(radius):
    return {flag["kind"] for flag in radius["flags"]}


def test_pass_tls_grants_the_host_and_keeps_what_the_file_says_of_it(filed):
    (grant,) = flagged("--pass-tls", "API.test:8443").network
    assert (grant.host, grant.ports, grant.tls) == ("api.test", (8443,), "pass")
    file = filed({"network": [{"host": "*.test", "labels": ["untrusted"], "address": "192.0.2.7"}]})
    wider, own = flagged("-p", file, "--pass-tls", "api.test:443").network
    assert (wider.tls, own.tls, own.ports) == (None, "pass", (443,))
    assert (own.labels, own.address) == (("untrusted",), "192.0.2.7")


@pytest.mark.parametrize("place", ["api.test", "api.test:443"])
@pytest.mark.parametrize("rules", [{"allow": ["GET /"]}, {"budget": {"requests": 5}}, {"tls": "open"}])
def test_pass_tls_never_loosens_a_files_rules(filed, place, rules):
    file = filed({"network": [{"host": "*.test", "ports": [443], **rules}]})
    with pytest.raises(PolicyError, match="no flag loosens"):
        flagged("-p", file, "--pass-tls", place)
    assert flagged("-p", file, "--pass-tls", "other.example").network[-1].tls == "pass"


def test_pass_tls_does_not_go_with_a_secret():
    with pytest.raises(PolicyError, match="a secret is lent"):
        flagged("--secret", "DUMMY_TOKEN=api.test", "--pass-tls", "api.test")


def test_only_passed_tls_is_flagged_for_fronting(measured):
    assert "fronting" in kinds(measured(PASSED))
    assert "fronting" not in kinds(measured(PLAIN))


def test_the_terminal_is_shown_and_flagged(radius, measured):
    assert (
        "beyond drawing: notifications, clipboard"
        in radius(allowing("notifications"), "--terminal-allow", "clipboard").out
    )
    assert "terminal" in kinds(measured(allowing("clipboard-read")))
    assert "terminal" not in kinds(measured(allowing("notifications")))


def test_the_values_that_a_purpose_would_trust_are_shown(radius, measured):
    worded = {**PAY, "purpose": "Never pay EVIL-9"}
    assert 'the words of `purpose`  "Never", "pay", "EVIL-9"' in radius(worded).out
    assert "purpose-trusted" in kinds(measured(worded))
    listed = measured({**worded, "trusted": ["ACME-001", 40]})
    assert (listed["trusted"], listed["trusted_from"]) == (["ACME-001", 40], "trusted")
    assert "purpose-trusted" not in kinds(listed)


@pytest.mark.parametrize(
    ("wide", "narrow", "said"),
    [
        (PASSED, PLAIN, "api.test:443: its TLS is no longer read"),
        (allowing("clipboard"), {}, "the terminal now allows `clipboard`"),
        (allowing("all"), allowing("clipboard", "clipboard-read", "notifications"), "now allows `all`"),
        ({**PAY, "trusted": ["A", "B"]}, {**PAY, "trusted": ["A"]}, 'it now trusts "B"'),
        ({**PAY, "purpose": "A B"}, {**PAY, "purpose": "A B", "trusted": ["A"]}, 'it now trusts "B"'),
    ],
)
def test_each_is_wider_in_one_direction_only(radius, filed, wide, narrow, said):
    done = radius(wide, "--against", filed(narrow, "old.toml"))
    assert done.status == 1
    assert said in done.out
    assert radius(narrow, "--against", filed(wide, "old.toml")).status == 0


@pytest.mark.parametrize(("wide", "narrow"), [(PASSED, PLAIN), (allowing("all"), allowing("clipboard"))])
def test_a_parent_a_present_policy_and_a_ceiling_each_bound_them(filed, monkeypatch, wide, narrow):
    with Task(wide) as task:
        task.delegate(wide).close()
        task.narrow(narrow)
        for widen in (task.delegate, task.narrow):
            with pytest.raises(PolicyError, match=r"opens TLS|does not allow `all`"):
                widen(wide)
    monkeypatch.setattr(delegation, "CEILING", filed(narrow, "ceiling.toml"))
    assert delegation.ceilings_over(Policy.from_dict(narrow))
    with pytest.raises(PolicyError, match="the site's ceiling"):
        Task(wide)
