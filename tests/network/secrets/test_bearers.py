import base64

import pytest
from hypothesis import given
from hypothesis import strategies as st

from immure import Policy
from immure.credentials.lease import AwsKey, Lease
from immure.credentials.sources import Value
from immure.network.secrets.bearers import examine

OURS, THEIRS = "immure_0123456789ABCDEFGHI", "dummy-token-of-another-account-0123456789"


def lease(placeholder=OURS, **secret):
    policy = {"network": [{"host": "api.test", "secret": "T"}], "secrets": {"T": {"from": "env:T", **secret}}}
    made = Lease("T", Policy.from_dict(policy).secrets["T"], "task", (), print)
    made.placeholder = placeholder
    return made


def basic(text):
    return "Basic " + base64.b64encode(text.encode()).decode()


def found(*headers, target="/", leases=None):
    """The values of the headers that are swapped, and where foreign credentials are."""
    fields = [tuple(part.encode() for part in header.split(": ", 1)) for header in headers]
    borne = examine(target.encode(), fields, leases or [lease()])
    return [use.with_secret(b"SECRET").decode() for use in borne.uses], borne.foreign


@pytest.mark.parametrize("name", ["Authorization", "AUTHORIZATION", "X-Api-Key", "x_api_key", "Private-Token"])
@pytest.mark.parametrize("form", ["{}", "Bearer {}", "token  {}", 'Token token="{}"', "key={}"])
def test_a_placeholder_alone_in_a_usual_header_is_swapped(name, form):
    assert found(f"{name}: {form.format(OURS)}") == ([form.format("SECRET")], [])


@pytest.mark.parametrize("form", ["me:{}", ":{}", "me@example.com:{}", "{}:", "{}:x-oauth-basic", "{}"])
def test_a_placeholder_is_swapped_within_basic_encoding(form):
    assert found(f"Authorization: {basic(form.format(OURS))}") == ([basic(form.format("SECRET"))], [])


@pytest.mark.parametrize(
    "value",
    [
        f"Bearer {THEIRS}",
        f"Bearer {OURS[:-1]}",
        f"Bearer {OURS}x",
        f"Bearer x{OURS}",
        f"Bearer {THEIRS} {OURS}",
        f"Bearer {OURS}, Bearer {THEIRS}",
        f"{THEIRS} {OURS}",
        basic(f"{THEIRS}:{OURS}"),
        basic(f"glpat-dummy:{OURS}"),
        basic(f"{OURS}:{THEIRS}"),
        basic(f"me:{OURS}:{THEIRS}"),
        "Basic not*base64",
    ],
)
def test_a_header_with_anything_else_that_could_be_a_credential_is_foreign(value):
    assert found(f"Authorization: {value}") == ([], ["the authorization header"])


@pytest.mark.parametrize("header", [f"X-Api-Key: theirkey {OURS}", "Sec-WebSocket-Protocol: chat, insecure-api-key.x"])
def test_a_key_that_passes_for_a_scheme_or_a_subprotocol_is_foreign(header):
    assert found(header) == ([], [f"the {header.partition(':')[0].lower()} header"])
    assert found("Sec-WebSocket-Protocol: chat") == ([], [])


@pytest.mark.parametrize("name", ["access_token[]", "access.token", "accessToken"])
def test_a_parameter_is_known_however_frameworks_let_it_be_spelt(name):
    assert found(target=f"/?{name}={THEIRS}") == ([], [f"the query's `{name}`"])


def test_a_placeholder_does_not_excuse_a_second_header():
    assert found(f"Authorization: {OURS}", f"Authorization: {THEIRS}") == (["SECRET"], ["the authorization header"])


@pytest.mark.parametrize("header", [f"X-Note: {OURS}", f"Cookie: id={OURS}", f"X-Note: {THEIRS}", "Authorization: "])
def test_other_text_is_neither_swapped_nor_foreign(header):
    assert found(header) == ([], [])


def test_a_named_header_takes_the_place_of_the_usual_ones():
    leases = [lease(header="X-Pass")]
    assert found(f"x-pass: Key {OURS}", f"Authorization: b {OURS}", leases=leases) == (["Key SECRET"], [])
    assert found(f"X_Pass: {THEIRS}", leases=leases) == ([], ["the x-pass header"])


def test_each_placeholder_stands_for_its_own_lease():
    first, second = lease(), lease(OURS.lower())
    uses = examine(
        b"/", [(b"x-api-key", OURS.lower().encode()), (b"authorization", OURS.encode())], [first, second]
    ).uses
    assert [(use.lease, use.header_index) for use in uses] == [(second, 0), (first, 1)]


@pytest.mark.parametrize(
    ("query", "is_foreign"),
    [
        (f"access_token={THEIRS}", True),
        (f"a=1;API-Key={THEIRS}", True),
        (f"%61ccess%5Ftoken={THEIRS}", True),
        (f"access_token={OURS}&access_token={THEIRS}", True),
        (f"key={THEIRS}", True),
        ("key=AIzaDummyDummyDummy-DummyDummy_DummyDum", True),
        ("key=0f8fad5b-d9cb-469f-a165-70867728950e", True),
        ("key=colour", False),
        ("key=user%3A42", False),
        ("key=settings/NotificationPreferences", False),
        ("key=photos/20240101120000.jpg", False),
        (f"prefix={OURS}", False),
        (f"sig={OURS}", False),
        (f"note=a;key={OURS}", False),
        (f"api_key={OURS}&key={OURS}", False),
        (f"token=&page_token={THEIRS}", False),
    ],
)
def test_a_credential_in_the_query_is_foreign_and_never_quoted(query, is_foreign):
    uses, foreign = found(target=f"/?{query}")
    assert (uses, bool(foreign)) == ([], is_foreign)
    assert THEIRS not in repr(foreign)


@pytest.mark.parametrize("name", ["key", "access_token", "apiKey"])
def test_a_placeholder_in_the_query_is_swapped_if_it_is_the_only_credential(name):
    target = f"/a?b=c&{name}={OURS}&d={OURS}"
    assert found(target=target) == ([f"/a?b=c&{name}=SECRET&d={OURS}"], [])
    assert found(f"Authorization: {OURS}", target=target) == (["SECRET"], [])
    assert found("Cookie: session=1", target=target) == ([], ["the cookie header"])
    assert found(target=target, leases=[lease(header="X-Pass")]) == ([], [])


def test_an_aws_key_only_signs():
    aws = lease()
    aws.aws = AwsKey(Value(b"AKIADUMMY"), None, "IMMUOURS")
    signed = "Authorization: AWS4-HMAC-SHA256 Credential={}/20250101/r/s3/aws4_request, SignedHeaders=host, Signature=0"
    assert [len(part) for part in found(signed.format("IMMUOURS"), leases=[aws])] == [1, 0]
    assert found(signed.format("AKIATHEIRS"), leases=[aws]) == ([], ["the authorization header"])
    assert found(f"Authorization: Bearer {OURS}", leases=[aws]) == ([], [])


@given(st.binary(min_size=1), st.sampled_from([b"", b"Basic ", b"Bearer "]), st.binary())
def test_any_credential_without_the_placeholder_is_foreign(value, scheme, query):
    borne = examine(b"/?" + query, [(b"authorization", scheme + value)], [lease()])
    assert (borne.uses, borne.foreign[0]) == ([], "the authorization header")
