"""Signatures are compared with those of botocore's signer."""

from urllib.parse import quote, urlencode

import pytest
from botocore.auth import S3SigV4Auth, SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from hypothesis import given
from hypothesis import strategies as st

from immure.credentials import sigv4

KEY_ID, SECRET = "AKIADUMMYDUMMYDUMMY7", "dummy/aws+secret"

words = st.text("ab-_.~ +%&=?#:;@*'é日", max_size=6)
paths = st.lists(words | st.sampled_from(["", ".", ".."]), max_size=5).map(lambda parts: quote("/" + "/".join(parts)))
queries = st.lists(st.tuples(words.filter(bool), words), max_size=4).map(
    lambda pairs: urlencode(pairs, quote_via=quote)
)
notes = st.lists(
    st.tuples(st.sampled_from(["X-Amz-Meta-A", "x-amz-meta-a-b"]), st.text("aB, \t", max_size=6)), max_size=3
)


@pytest.mark.parametrize("service", ["s3", "execute-api"])
@given(path=paths, query=queries, notes=notes, body=st.binary(max_size=20), session=st.sampled_from([None, "dummy/+"]))
def test_a_signature_is_the_one_that_botocore_makes(service, path, query, notes, body, session):
    target = f"{path}?{query}".removesuffix("?")
    request = AWSRequest("POST", f"https://api.test:8443{target}", {"User-Agent": "not signed"}, body)
    for name, value in notes:
        request.headers.add_header(name, value)
    signer = S3SigV4Auth if service == "s3" else SigV4Auth
    signer(Credentials(KEY_ID, SECRET, session), service, "eu-west-1").add_auth(request)
    theirs = request.headers["Authorization"].encode()
    headers = [
        (b"Host", b"api.test:8443"),
        *((name.encode(), value.encode()) for name, value in request.headers.items()),
    ]
    claim = sigv4.parse(theirs)
    assert sigv4.authorization(claim, SECRET.encode(), b"POST", target.encode(), headers, sigv4.digest(body)) == theirs


def test_every_spelling_of_a_query_has_one_signature():
    def signed(target):
        claim = sigv4.Claim(b"KEY", b"r", b"s3", (b"x-amz-date",))
        return sigv4.authorization(claim, b"dummy", b"GET", target, [(b"x-amz-date", b"20250101T000000Z")], b"")

    assert signed(b"/?acl&b=%7e/%c3%a9") == signed(b"/?b=~%2F%C3%A9&acl=") != signed(b"/?acl")


def test_a_plus_in_a_query_is_signed_as_a_space():
    request = AWSRequest("GET", "https://api.test/", params={"prefix": "a b+c"})
    S3SigV4Auth(Credentials(KEY_ID, SECRET), "s3", "eu-west-1").add_auth(request)
    theirs = request.headers["Authorization"].encode()
    headers = [(b"Host", b"api.test"), *((name.encode(), value.encode()) for name, value in request.headers.items())]
    claim, target = sigv4.parse(theirs), b"/?prefix=a+b%2Bc"
    assert sigv4.authorization(claim, SECRET.encode(), b"GET", target, headers, sigv4.digest(b"")) == theirs


WELL_FORMED = b"AWS4-HMAC-SHA256 Credential=KEY/20250101/eu-west-1/s3/aws4_request,SignedHeaders=Host;a,Signature=0f"


def test_a_claim_is_read_without_the_optional_spaces():
    assert sigv4.parse(WELL_FORMED) == (b"KEY", b"eu-west-1", b"s3", (b"host", b"a"))


@pytest.mark.parametrize(
    "value",
    [
        WELL_FORMED + b", Credential=OTHER",
        WELL_FORMED.replace(b"HMAC", b"ECDSA-P256"),
        WELL_FORMED.replace(b"/s3/", b"/s3/more/"),
        WELL_FORMED.replace(b"eu-west-1", b"eu\nwest"),
    ],
)
def test_anything_else_is_no_claim(value):
    assert sigv4.parse(value) is None
