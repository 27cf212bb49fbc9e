import json
import re
import tomllib

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from immure.workspace.secrets.formats import MAX_WORDS, SEARCHES
from immure.workspace.secrets.stand_ins import mask, restore

TOKEN = "dummy0A1b2C3d4E5f6G7h8I9j"
LENT = {"LENT": "immure_Placeholder0123456789"}
CERTIFICATE = "-----BEGIN CERTIFICATE-----\nTUlJQjAxMjM0NTY3ODlhYmNkZWY=\n-----END CERTIFICATE-----\n"

#: Each sample has a format and a content, in which «these marks» surround exactly what must be hidden.
SAMPLES = [
    ("dotenv", "PORT=3000\nNODE_ENV=development\nAWS_REGION=us-east-1\nAPI_KEY=«dummy»\nMAX_TOKENS=4096\n"),
    ("dotenv", "\ufeffexport DB_PASS = '«dummy one»' # Rotate it.\r\nPIN=«1234»\r\n#SECRET=«dummy#two»\r\n"),
    ("dotenv", "TOKEN=\nAUTH=true\nKEY=${OTHER}\nSSL_KEY=./tls/a.key\nAUTH_URL=https://example.com/a\nJWT_TTL=7d\n"),
    ("dotenv", 'SECRET="«dummy\nB=dummy \\" more»"\nAFTER=1\nPASSWORD=«"dummy"tail»\n«dummy stray line»\n'),
    ("dotenv", "DATABASE_URL=postgres://app:«dummy/p@ss#»@localhost:5432/db?sslmode=require&password=«dummy»&a=b\n"),
    ("dotenv", f"HOOK=https://example.com/services/T01/«{TOKEN}»\nSENTRY_DSN=https://«{TOKEN}»@example.com/1\n"),
    ("dotenv", f"OTHER=«{TOKEN}»\n# It was «{TOKEN}» before.\nDB=Server=db.test;Password=«dummy»;Pooling=true\n"),
    ("dotenv", 'CONFIG={"user": "app", "password": "«dummy»"}\nMYSQL=app:«dummy»@tcp(db.test)/app\n'),
    ("dotenv", "BUCKET=my-app-uploads-2024-production\nDB_HOST=ep-cool-123456.us-east-2.example.com\n"),
    ("dotenv", "A=1\n«-----BEGIN PRIVATE KEY-----»\n«dummy=»\n«-----END PRIVATE KEY-----»\n"),
    ("shell", "use flake\nPATH_add bin\nexport TOKEN=«dummy»\nexport KEY=$(pass show a)\nlogin --password «dummy»\n"),
    ("ini", "registry=https://example.com/\n//example.com/:_authToken=«dummy»\n; _password=«dummy»\n"),
    ("ini", "[default]\nregion = us-east-1\naws_secret_access_key = «dummy #1»\n[b]\npassword: «dummy»\n«dummy»\n"),
    ("ini", 'registry "https://example.com"\n"//example.com/:_authToken" "«dummy»"\n'),
    (
        "config",
        'port = 1\ntokens = ["«dummy»", "«dummy»"]\nkey = """\n«dummy\nb = c»\n"""\n[passwords]\nann = "«dummy»"\n',
    ),
    (
        "config",
        "users:\n- name: ann\n  user:\n    token: «dummy»\n    key: |\n      «dummy\n      a: b»\nkind: Config\n",
    ),
    ("config", "data:\n  a: «dummy»\nkeys:\n- «dummy»\nzones:\n  - west\n"),
    ("config", 'secret = <<EOT\n«dummy»\nEOT\napi_keys = {\n  one = "«dummy»"\n}\nregion = "west"\n'),
    ("netrc", "machine a.test login ann password «dummy»\n# password «dummy»\ndefault\n password\n  «dummy» «dummy»\n"),
    ("pgpass", "# Local.\nlocalhost:5432:*:app:«dummy:a»\n«dummy»\n"),
    ("urls", "https://ann:«dummy%40»@example.com\nhttps://«dummy»@a.test\n«dummy»\n"),
    ("json", '{"type": "a", "private_key": "«dummy\\n\\"»", "token_uri": "https://example.com/token", "n": 1}'),
    ("json", '{"github-oauth": {"example.com": "«dummy»"}, "auths": {"a": {"username": "ann", "auth": "«dummy»"}}}'),
    (
        "tfstate",
        '{"lineage": "01234567-89ab-cdef-0123-456789abcdef", "outputs": {"a": {"value": ["«dummy»"], "sensitive": true}'
        '}, "instances": [{"attributes": {"id": "i-0123456789abcdef0", "kms_key_id": "k", "b": "«dummy»", "c": "d",'
        ' "password": "«dummy»"}, "sensitive_attributes": [[{"type": "get_attr", "value": "b"}]]}]}',
    ),
    ("key", f'# Label: "A Root"\n# SHA1 Fingerprint: 0a:1b\n{CERTIFICATE}«# Password: dummy»\n'),
    ("key", f"{CERTIFICATE}-----BEGIN EC PRIVATE KEY-----\n«dummy\ndummy»\n-----END EC PRIVATE KEY-----\n"),
    ("key", "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5 ann@example.com\n"),
    ("key", "«TOKEN=DUMMY-SECRET»\n"),
    ("tfstate", "«TOKEN=DUMMY-SECRET\n»"),
]
DOTENV = f"PORT=1\nTOKEN=dummy-a\nSECRET='dummy #b'\nURL=db://app:dummy-c@db.test/a\nOTHER={TOKEN}\n".encode()


def unmarked(sample):
    return re.sub("[«»]", "", sample).encode()


@pytest.mark.parametrize(("file_format", "sample"), SAMPLES)
def test_secrets_are_replaced_and_the_rest_stays(file_format, sample):
    masked = mask(unmarked(sample), file_format).decode()
    assert re.sub(r"immure_stand_in_\w+", "«»", masked) == re.sub("«[^»]*»", "«»", sample)


@pytest.mark.parametrize(("file_format", "sample"), SAMPLES[:-1])
def test_an_edited_file_gets_its_secrets_back(file_format, sample):
    real = unmarked(sample)
    assert restore(mask(real, file_format) + b"\n", real, file_format) == real + b"\n"


@pytest.mark.parametrize("file_format", SEARCHES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be"])
def test_no_format_shows_a_secret_that_it_does_not_expect(file_format, encoding):
    masked = mask("TOKEN=DUMMY-SECRET\n".encode(encoding), file_format)
    assert b"DUMMY" not in masked.replace(b"\0", b"")


def test_a_stand_in_tells_only_the_length_of_a_long_value():
    assert mask(b"KEY=a\nKEY=bc", "dotenv") == b"KEY=immure_stand_in_KEY\nKEY=immure_stand_in_KEY__2"
    assert mask(b"KEY=" + b"a" * 64, "dotenv") == b"KEY=" + b"immure_stand_in_KEY".ljust(64, b"_")


def test_a_lent_variable_gets_its_placeholder_whatever_it_looks_like():
    real = b"LENT=1\nLENT='db://app:dummy@db.test'\n"
    masked = mask(real, "dotenv", LENT)
    assert masked == f"LENT=immure_stand_in_LENT\nLENT='{LENT['LENT']}'\n".encode()
    assert restore(b"A=1\n" + masked, real, "dotenv", LENT) == b"A=1\n" + real
    assert restore(masked.replace(b"789", b""), real, "dotenv", LENT) is None


def test_copies_of_a_placeholder_cannot_multiply_a_long_value():
    real = b"LENT=" + b"a" * 10_000 + b"\n"
    assert restore(mask(real, "dotenv", LENT) * 100, real, "dotenv", LENT) is None


def test_masked_files_still_parse_and_may_be_reformatted():
    data = {"pin": 1234, "note": f"a\n{TOKEN}\n", "key": 'dummy"'}
    real = json.dumps(data).encode()
    draft = json.dumps(json.loads(mask(real, "json")), indent=2, sort_keys=True).encode()
    assert b"1234" not in draft
    assert json.loads(restore(draft, real, "json")) == data
    assert tomllib.loads(mask(b'keys = {a = "dummy"}', "config").decode()) == {"keys": {"a": "immure_stand_in_keys"}}


@pytest.mark.parametrize(
    ("old", "new", "real_old", "real_new"),
    [
        (b"TOKEN=immure_stand_in_TOKEN", b"TOKEN=typed", b"TOKEN=dummy-a", b"TOKEN=typed"),
        (b"TOKEN=immure_stand_in_TOKEN\n", b"", b"TOKEN=dummy-a\n", b""),
        (b"=immure_stand_in_TOKEN", b' = "immure_stand_in_TOKEN"', b"=dummy-a", b' = "dummy-a"'),
        (b"TOKEN=", b"# TOKEN=", b"TOKEN=", b"# TOKEN="),
        (b"db.test/a", b"db.test/b", b"db.test/a", b"db.test/b"),
    ],
)
def test_an_edit_is_kept(old, new, real_old, real_new):
    draft = mask(DOTENV, "dotenv").replace(old, new)
    assert restore(draft, DOTENV, "dotenv") == DOTENV.replace(real_old, real_new)


@pytest.mark.parametrize("before", [b"COPY=", b"# ", b"# TOKEN=", b"COPY_KEY=Bearer "])
def test_a_copy_of_a_stand_in_stays_literal_however_often_it_is_saved(before):
    copy = before + b"immure_stand_in_TOKEN\n"
    draft = copy + mask(DOTENV, "dotenv")
    assert restore(draft, DOTENV, "dotenv") == copy + DOTENV
    assert restore(draft, copy + DOTENV, "dotenv") == copy + DOTENV


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"in_TOKEN", b"in_TOK"),
        (b"in_TOKEN", b"in_TOKEN-more"),
        (b"immure_stand_in_TOKEN", b"IMMURE_STAND_IN_TOKEN"),
        (b"in_TOKEN", b"in_SECRET"),
        (b"TOKEN=", b"RENAMED="),
        (b"\nOTHER", b"\nTOKEN=immure_stand_in_SECRET\nOTHER"),
        (b"'", b""),
        (b"app:immure", b"immure"),
        (b"@db.test", b".db.test"),
        (b"app:immure_stand_in_URL@db.test/a", b"db.test/immure_stand_in_URL"),
        (b"PORT=1", b"PORT=\0"),
    ],
)
def test_a_write_that_would_lose_or_reveal_a_secret_is_refused(old, new):
    assert restore(mask(DOTENV, "dotenv").replace(old, new), DOTENV, "dotenv") is None


def test_a_private_key_cannot_be_relabelled_as_a_certificate():
    real = b"-----BEGIN PRIVATE KEY-----\nZHVtbXk=\n-----END PRIVATE KEY-----\n"
    assert restore(mask(real, "key").replace(b"PRIVATE KEY", b"CERTIFICATE"), real, "key") is None


def test_an_output_cannot_be_made_insensitive():
    real = b'{"outputs": {"a": {"value": "dummy", "sensitive": true}}}'
    assert restore(mask(real, "tfstate").replace(b"true", b"false"), real, "tfstate") is None


def test_a_password_cannot_be_moved_to_another_machine():
    real = b"machine a.test password dummy\n"
    assert restore(mask(real, "netrc").replace(b"a.test", b"b.test"), real, "netrc") is None


@pytest.mark.parametrize("content", [b"[" * 5000 + b"]" * 5000, b"[" + b"1," * MAX_WORDS + b"1]"], ids=["deep", "long"])
def test_an_outlandish_file_is_hidden_whole(content):
    assert re.fullmatch(rb"immure_stand_in_\w+", mask(content, "json"))


FRAGMENTS = st.sampled_from(
    [*"\n\r\"'`\\#=:@/?&;,[]{}|- \0", "://", "A=", "TOKEN=", "LENT=", "export ", '"""', "<<E\n", "password ", "x", "${"]
)


@seed(1)
@settings(max_examples=300, deadline=None)
@given(st.sampled_from(sorted(SEARCHES)), st.binary() | st.lists(FRAGMENTS).map("".join).map(str.encode))
def test_any_content_survives_a_round_trip(file_format, content):
    assert restore(mask(content, file_format, LENT), content, file_format, LENT) == content


@seed(1)
@settings(max_examples=600, deadline=None)
@given(st.sampled_from(SAMPLES), st.sampled_from([{}, LENT, {"TOKEN": LENT["LENT"]}]), st.data())
def test_no_edit_brings_a_secret_into_view(sample, placeholders, data):
    file_format, real = sample[0], unmarked(sample[1])
    for _ in range(data.draw(st.integers(1, 3))):
        draft = mask(real, file_format, placeholders)
        start = data.draw(st.integers(0, len(draft)))
        end = start + data.draw(st.integers(0, 8))
        inserted = "".join(data.draw(st.lists(FRAGMENTS, max_size=3))).encode()
        real = restore(draft[:start] + inserted + draft[end:], real, file_format, placeholders) or real
        assert b"dummy" not in mask(real, file_format, placeholders) + mask(real, file_format)
