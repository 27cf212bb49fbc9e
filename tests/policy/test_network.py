import pytest

from immure import Policy, PolicyError
from immure.policy.sections.network import deciding


def grants(*entries):
    return Policy.from_dict({"network": list(entries)}).network


@pytest.mark.parametrize(
    ("written", "normal"),
    [
        (" API.Example.Test. ", "api.example.test"),
        ("*.Bücher.test", "*.xn--bcher-kva.test"),
        ("straße.test", "xn--strae-oqa.test"),
        ("api\N{IDEOGRAPHIC FULL STOP}test", "api.test"),
        ("[2001:DB8:0::7]", "2001:db8::7"),
        ("::ffff:192.0.2.7", "192.0.2.7"),
    ],
)
def test_a_host_has_one_form_and_the_webs_ports(written, normal):
    (grant,) = grants({"host": written})
    assert (grant.host, grant.ports) == (normal, (80, 443))


@pytest.mark.parametrize(
    ("host", "port", "decider"),
    [
        ("api.example.test", 443, "api.example.test"),
        ("api.example.test", 80, "*.example.test"),
        ("a.b.example.test", 443, "*.b.example.test"),
        ("b.example.test", 443, "*.example.test"),
        ("example.test", 443, "*"),
        ("notexample.test", 443, "*"),
        ("api.example.test", 22, None),
        ("localhost", 80, None),
        ("127.0.0.2", 80, None),
    ],
)
def test_the_most_specific_grant_for_the_port_decides_in_any_order(host, port, decider):
    found = grants(
        {"host": "*"},
        {"host": "*.example.test"},
        {"host": "api.example.test", "ports": [443]},
        {"host": "*.b.example.test"},
    )
    for order in (found, found[::-1]):
        assert getattr(deciding(order, host, port), "host", None) == decider


@pytest.mark.parametrize(
    ("first", "second"),
    [("api.test", "API.test."), ("*.bücher.test", "*.xn--bcher-kva.test"), ("*", "*"), ("localhost", "::1")],
)
def test_a_tie_is_an_error(first, second):
    assert len(grants({"host": first, "ports": [1]}, {"host": second, "ports": [2]})) == 2
    with pytest.raises(PolicyError, match=r"network\[0\] and network\[1\] both grant .*:2"):
        grants({"host": first, "ports": [1, 2]}, {"host": second, "ports": [2]})


@pytest.mark.parametrize(
    ("more", "is_opened"),
    [
        ({}, False),
        ({"budget": {"upload": "1M"}}, False),
        ({"budget": {"requests": 0}}, True),
        ({"allow": []}, True),
    ],
)
def test_only_what_needs_the_requests_opens_a_grant_and_that_survives_a_round_trip(more, is_opened):
    policy = Policy.from_dict({"network": [{"host": "api.test", **more}]})
    assert Policy.from_dict(policy.to_dict()).network == policy.network
    assert policy.network[0].is_opened == is_opened


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ({"host": ""}, "not a host name"),
        ({"host": 7}, "host name in quotes"),
        ({"host": "a b.test"}, "not a host name"),
        ({"host": "https://api.test"}, "the host alone"),
        ({"host": "10.0.0.0/8"}, "address range"),
        ({"host": "api.test:443"}, "a port goes in `ports`"),
        ({"host": "api*.test"}, "whole first label"),
        ({"host": "*.192.0.2.7"}, "nothing beneath it"),
        ({"host": "2130706433"}, "four decimal numbers"),
        ({"host": "0x7f.1"}, "four decimal numbers"),
        ({"host": "localhost"}, "needs a port"),
        ({"ports": [0]}, "ports"),
        ({"ports": [65536]}, "ports"),
        ({"ports": [True]}, "ports"),
        ({"port": 443}, "did you mean `ports`"),
        ({"address": "db.test"}, "not an address"),
        ({"private_addresses": "no"}, "private_addresses"),
        ({"allow": ["/repos"]}, "a method and a path"),
        ({"allow": ["GTE /"]}, "did you mean `GET`"),
        ({"allow": ["GET /search?q=1"]}, "not the query"),
        ({"allow": ["GET /a**"]}, "whole segment"),
        ({"allow": ["GET /a/../b"]}, "whole segment"),
        ({"budget": {"requests": -1}}, "requests"),
    ],
    ids=str,
)
def test_a_bad_grant_is_refused_with_its_place_and_the_cause(entry, said):
    with pytest.raises(PolicyError, match=r"network\[1\]") as caught:
        grants({"host": "good.test"}, {"host": "api.test", **entry})
    assert said in str(caught.value)


@pytest.mark.parametrize(
    ("policy", "said"),
    [
        ({"publish": [0]}, "publish"),
        ({"publish": [3000, {"port": 3001, "host_port": 3000}]}, "published twice"),
        ({"publish": [3000], "network": [{"host": "localhost", "ports": [3000]}]}, "both published and granted"),
        ({"publish": list(range(3000, 3051))}, "at most 50"),
        ({"network": [{"host": "localhost", "ports": list(range(3000, 3051))}]}, "at most 50"),
    ],
)
def test_ports_that_cannot_all_be_served_are_refused(policy, said):
    with pytest.raises(PolicyError, match=said):
        Policy.from_dict(policy)
