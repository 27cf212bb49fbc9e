"""This machine's TPM, through tpm2-tools. Its keys come from its own seed, so nothing of them is stored."""

import contextlib
import fcntl
import functools
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from immure.attest import chains
from immure.attest.evidence import Signed
from immure.attest.structures import Public, Signature
from immure.errors import HostUnsupported
from immure.record import state
from immure.record.signing import Algorithm
from immure.text import clipped

DEVICE = "/dev/tpmrm0"
VARIABLE = "TPM2TOOLS_TCTI"

# Not the caller's PATH, on which a workload may have put a program.
_PROGRAMS = "/usr/local/bin:/usr/bin:/bin:/run/current-system/sw/bin"
_PATIENCE = 25
_INSIDE = "fixedtpm|fixedparent|sensitivedataorigin|userwithauth|noda|sign"
_ATTRIBUTES = {"attesting": f"{_INSIDE}|restricted", "signing": _INSIDE}
#: Where makers put the certificate of the RSA endorsement key.
_CERTIFICATE = "0x1c00002"


class Work:
    """A few commands in a row, with their files."""

    def __init__(self, folder: str, address: str | None) -> None:
        self.folder, self._address = Path(folder), address

    def run(self, name: str, *arguments: str, **files: bytes) -> None:
        for file, data in files.items():
            (self.folder / file).write_bytes(data)
        try:
            self._call(name, *arguments)
        finally:  # With no resource manager, what a command loads stays loaded.
            if self._address and not any(word in self._address for word in ("tpmrm", "abrmd")):
                with contextlib.suppress(HostUnsupported):
                    self._call("flushcontext", "--transient-object")

    def _call(self, name: str, *arguments: str) -> None:
        if (program := shutil.which(f"tpm2_{name}", path=_PROGRAMS)) is None:
            raise HostUnsupported(f"a TPM is used through tpm2_{name}, which is missing", fix="install tpm2-tools")
        command = [program, "--tcti", self._address or "none", *arguments]
        try:
            done = subprocess.run(
                command, cwd=self.folder, env={}, input=b"", capture_output=True, timeout=_PATIENCE, check=False
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise HostUnsupported(f"tpm2_{name} did not finish: {error}") from None
        if done.returncode:
            lines = done.stderr.decode(errors="replace").splitlines()
            said = next((line for line in lines if line.startswith("ERROR: ")), lines[-1] if lines else "")
            fix = f"check that this user can reach {self._address}, and that its endorsement hierarchy has no password"
            raise HostUnsupported(f"tpm2_{name} failed: {clipped(said, 200)}", fix=fix if self._address else None)

    def read(self, file: str) -> bytes:
        return (self.folder / file).read_bytes()


@contextlib.contextmanager
def working(address: str | None) -> Iterator[Work]:
    """In the state folder, which no sandbox sees. With no address, it is for what needs no TPM."""
    with tempfile.TemporaryDirectory(dir=(place := state.ensure("tpm"))) as folder, open(f"{place}/lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield Work(folder, address)


class Tpm:
    def __init__(self, address: str) -> None:
        self._address = address
        self._contexts: dict[str, bytes] = {}
        with working(address) as work:
            self.attestation_key, self.signing_key = (self._make(work, name) for name in _ATTRIBUTES)
            self._use(work, "certify", "-c", "signing", "-C", "attesting", "-g", "sha256", "-o", "out", "-s", "proof")
            self.certification = Signed(work.read("out"), work.read("proof"))

    def _make(self, work: Work, name: str) -> bytes:
        work.run("createprimary", "-C", "e", "-G", "ecc256:ecdsa-sha256:null", "-a", _ATTRIBUTES[name], "-c", name)
        work.run("readpublic", "-c", name, "-o", "public")
        self._contexts[name] = work.read(name)
        return work.read("public")

    def _use(self, work: Work, name: str, *arguments: str, **files: bytes) -> None:
        try:
            work.run(name, *arguments, **self._contexts, **files)
        except HostUnsupported:  # A reset of the TPM voids its contexts.
            for each in _ATTRIBUTES:
                self._make(work, each)
            work.run(name, *arguments, **self._contexts, **files)

    def quote(self, pcrs: Iterable[int], data: bytes) -> Signed:
        chosen = f"sha256:{','.join(map(str, sorted(set(pcrs))))}"
        with working(self._address) as work:
            self._use(
                work, "quote", "-c", "attesting", "-l", chosen, "-q", "data", "-m", "out", "-s", "proof", data=data
            )
            return Signed(work.read("out"), work.read("proof"))

    def sign(self, message: bytes) -> bytes:
        with working(self._address) as work:
            self._use(work, "sign", "-c", "signing", "-g", "sha256", "-o", "proof", "text", text=message)
            return Signature.read(work.read("proof")).value

    @functools.cached_property
    def endorsement_certificate(self) -> bytes | None:
        """Many TPMs have none. Some pad it."""
        with working(self._address) as work, contextlib.suppress(HostUnsupported):
            work.run("nvread", _CERTIFICATE, "-o", "out")
            data = work.read("out")
            return data[: 4 + int.from_bytes(data[2:4])]
        return None

    def activate(self, challenge: bytes) -> bytes:
        """Only a TPM that has both the endorsement key and the attestation key can open it."""
        keys = "-c", "attesting", "-C", "endorsing", "-P", "session:session"
        with working(self._address) as work:
            self._make(work, "attesting")
            work.run("createek", "-G", "rsa", "-c", "endorsing")
            work.run("startauthsession", "--policy-session", "-S", "session")
            try:
                work.run("policysecret", "-S", "session", "-c", "e")
                work.run("activatecredential", *keys, "-i", "challenge", "-o", "out", challenge=challenge)
            finally:
                with contextlib.suppress(HostUnsupported):
                    work.run("flushcontext", "session")
            return work.read("out")


class TpmSigner:
    algorithm: Algorithm = "ECDSA-P256-SHA256"

    def __init__(self, name: str, tpm: Tpm) -> None:
        self.name, self._tpm = name, tpm
        self.public_key = chains.der(Public.read(tpm.signing_key).key)

    def sign(self, message: bytes, /) -> bytes:
        return self._tpm.sign(message)


def address() -> str | None:
    return os.environ.get(VARIABLE) or (f"device:{DEVICE}" if os.path.exists(DEVICE) else None)


@functools.lru_cache(maxsize=1)
def at(place: str) -> Tpm:
    return Tpm(place)
