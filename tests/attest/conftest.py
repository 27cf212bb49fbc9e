import pytest
from support.attesting import MadeUpChip, Swtpm

from immure.attest import chains, snp


@pytest.fixture
def tpm(home, monkeypatch):
    with Swtpm() as chip:
        monkeypatch.setenv("TPM2TOOLS_TCTI", chip.address)
        yield chip


@pytest.fixture
def chip(monkeypatch):
    """Within this process, its root passes for one of AMD's."""
    made = MadeUpChip()
    monkeypatch.setitem(snp.ROOTS, chains.fingerprint(made.root), "Milan")
    return made
