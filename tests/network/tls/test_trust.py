"""The files through which programs inside trust certificate authorities."""

import pytest

from immure import system_trust
from immure.network.tls import trust
from immure.network.tls.authority import Authority


def test_the_bundle_follows_the_systems_as_that_changes(tmp_path, monkeypatch):
    own, system = Authority("own").pem, tmp_path / "system.pem"
    monkeypatch.setattr(system_trust, "BUNDLES", (str(system),))
    for pem in (Authority("first").pem, Authority("later").pem):
        system.write_text(f"# A comment\n{pem}{own}")
        files, _ = trust.files_and_variables(trust.certificates(own))
        assert files[trust.BUNDLE] == own + pem


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "der"])
def test_a_grants_authority_is_read_as_people_save_it(tmp_path, encoding):
    pem = Authority("company").pem
    (der,) = trust.certificates(pem)
    (tmp_path / "ca").write_bytes(der if encoding == "der" else pem.replace("\n", "\r\n").encode(encoding))
    assert trust.read_authority(str(tmp_path / "ca")) == [der]
