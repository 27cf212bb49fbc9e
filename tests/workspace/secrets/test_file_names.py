import pytest

from immure.inside.files.credentials import CREDENTIAL_FILES, format_of
from immure.workspace.secrets.formats import SEARCHES


@pytest.mark.parametrize(("file_format", "patterns", "reason"), CREDENTIAL_FILES)
def test_every_pattern_gives_its_format_in_either_case(file_format, patterns, reason):
    assert file_format in SEARCHES
    for pattern in patterns.split():
        name = pattern.replace("*", "local")
        assert format_of(name) == format_of(name.upper()) == file_format


@pytest.mark.parametrize(
    ("name", "file_format"),
    [
        ("serviceAccountKey.json", "json"),
        ("app-firebase-adminsdk-ab12.json", "json"),
        (".env.json", "json"),
        ("example.com.key", "key"),
        ("example.key", "key"),
        (".env.example.com.local", "dotenv"),
        ("id_rsa", "key"),
    ],
)
def test_a_variant_of_a_name_is_recognised(name, file_format):
    assert format_of(name) == file_format


@pytest.mark.parametrize(
    "name",
    [".env.example", ".env.local.sample", ".env-template", ".env.dist", "example.env", ".env.d.ts", "id_rsa.pub"],
)
def test_templates_code_and_public_keys_are_not_credential_files(name):
    assert format_of(name) is None


@pytest.mark.parametrize("name", ["", "env", ".venv", ".environment", "package.json", "monkey", "credentials.py"])
def test_an_ordinary_name_has_no_format(name):
    assert format_of(name) is None
