import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.invariants import check_rule

from immure.network.http.targets import normalise
from immure.policy.requests import RequestRule


def allows(rule, request):
    method, target = request.split()
    return all(RequestRule.read(rule).matches(method, reading) for reading in normalise(target.encode())[1])


def paths(*segments):
    return st.lists(st.sampled_from(segments), min_size=1, max_size=4).map(lambda chosen: "/" + "/".join(chosen))


@pytest.mark.parametrize(
    ("rule", "allowed", "denied"),
    [
        ("get /a", "GET /a?b=c", "HEAD /a"),
        ("GET /a", "GET /%61", "GET /A"),
        ("GET /a", "GET /b/../a", "GET /a/"),
        ("GET /a", "GET /a", "get /a"),
        ("* /a", "DELETE /a", "DELETE /ab"),
        ("GET /a/*", "GET /a/b", "GET /a/"),
        ("GET /a/*", "GET /a/b", "GET /a/b%2fc"),
        ("GET /a/**", "GET /a", "GET /ab"),
        ("GET /a/**", "GET /a/b%2fc", "GET /a/%2e%2e/b"),
        ("GET /**/z", "GET /a/b/z", "GET /a/z/b"),
        ("GET /*.whl", "GET /a.whl", "GET /secret;.whl"),
        ("GET /a*a", "GET /aa", "GET /a"),
        ("GET /??/*", "GET /ab/c", "GET /abc/c"),
        ("GET /%2A", "GET /*", "GET /a"),
        ("GET /caf\u00e9", "GET /caf%C3%A9", "GET /cafe"),
    ],
)
def test_a_rule_allows_what_it_says_and_not_its_neighbour(rule, allowed, denied):
    assert allows(rule, allowed)
    assert not allows(rule, denied)


@pytest.mark.parametrize(
    "text", ["", "GET", "/a", "GET a", "GET /a b", "CONNECT /", "GET /a?b", "GET /a**", "GET /a/../b", "GET //a", 1]
)
def test_a_malformed_rule_is_refused(text):
    with pytest.raises(ValueError):
        RequestRule.read(text)


@pytest.mark.parametrize(("wider", "narrower"), [("/*", "/??"), ("/**", "/??"), ("/??", "/ab")])
def test_a_length_is_compared_with_other_patterns(wider, narrower):
    wider, narrower, apart = (RequestRule.read(f"GET {path}") for path in (wider, narrower, "/???"))
    assert wider.covers(narrower) and narrower.covers(narrower) and wider.may_overlap(narrower)
    assert not narrower.covers(wider) and not apart.covers(narrower) and not narrower.covers(apart)


def test_a_misspelt_method_gets_a_suggestion():
    with pytest.raises(ValueError, match="POST"):
        RequestRule.read("PSOT /a")


@settings(max_examples=500)
@given(paths("a", "*", "**", "**", "a*", "*b", "a*a", "*a*b*", "%61"), paths("a", "a", "b", "ab", "aa", "bab", ""))
def test_matching_agrees_with_a_regular_expression(pattern, path):
    check_rule(pattern, path.encode())


def test_many_stars_do_not_backtrack():
    assert not allows("GET " + "/**/a" * 100 + "/b", "GET " + "/a" * 250)
    assert not allows("GET /" + "*a" * 200 + "*b*", "GET /" + "a" * 5000)
