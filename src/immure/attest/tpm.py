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
from immure.attest.structures import Public, Signature, Statement
from immure.errors import HostUnsupported
from immure.record import state
from immure.record.signing import Algorithm
from immure.text import clipped

DEVICE = "/dev/tpmrm0"
VARIABLE = "TPM2TOOLS_TCTI"

# Not the caller's PATH, on which a workload may have put a program.
_PROGRAMS = "/usr/local/bin:/usr/bin:/bin:/run/current-system/sw/bin"
_PATIENCE = 25
_INSIDE = "fixedtpm|fixedparent|sensitivedataorigin|noda|sign"
_KEY = "-C", "e", "-G", "ecc256:ecdsa-sha256:null"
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


class _Key:
    """A primary key, whose context is made again if a reset of the TPM has voided it."""

    def __init__(self, work: Work, name: str, *options: str, **files: bytes) -> None:
        self.name, self._options, self._files = name, options, files
        self.make(work)
        work.run("readpublic", "-c", name, "-o", "public")
        self.public = work.read("public")

    def make(self, work: Work) -> None:
        work.run("createprimary", *_KEY, *self._options, "-c", self.name, **self._files)
        self.context = work.read(self.name)

    def use(self, work: Work, command: str, *arguments: str, **files: bytes) -> None:
        try:
            work.run(command, "-c", self.name, *arguments, **{self.name: self.context}, **files)
        except HostUnsupported:
            self.make(work)
            work.run(command, "-c", self.name, *arguments, **files)


def _selection(pcrs: Iterable[int]) -> str:
    return f"sha256:{','.join(map(str, sorted(set(pcrs))))}"


class SigningKey:
    """It signs only while the PCRs are as they were, so no other boot of the machine can sign history again."""

    def __init__(self, address: str, attesting: _Key, quote: Statement) -> None:
        self._address, self._policy = address, f"pcr:{_selection(quote.pcrs)}"
        with working(address) as work:
            attesting.make(work)
            self._key = _Key(work, "signing", "-a", _INSIDE, "-L", "policy", policy=quote.as_policy())
            self._key.use(work, "certify", "-C", attesting.name, "-g", "sha256", "-o", "out", "-s", "proof")
            self.public, self.certification = self._key.public, Signed(work.read("out"), work.read("proof"))

    def sign(self, message: bytes) -> bytes:
        with working(self._address) as work:
            self._key.use(work, "sign", "-p", self._policy, "-g", "sha256", "-o", "proof", "text", text=message)
            return Signature.read(work.read("proof")).value


class Tpm:
    def __init__(self, address: str) -> None:
        self._address = address
        self._signing: dict[bytes, SigningKey] = {}
        with working(address) as work:
            self._attesting = _Key(work, "attesting", "-a", f"{_INSIDE}|userwithauth|restricted")
        self.attestation_key = self._attesting.public

    def quote(self, pcrs: Iterable[int], data: bytes) -> Signed:
        with working(self._address) as work:
            self._attesting.use(
                work, "quote", "-l", _selection(pcrs), "-q", "data", "-m", "out", "-s", "proof", data=data
            )
            return Signed(work.read("out"), work.read("proof"))

    def signing_key(self, quote: Statement) -> SigningKey:
        """The one for the boot that the quote shows."""
        if (policy := quote.as_policy()) not in self._signing:
            self._signing[policy] = SigningKey(self._address, self._attesting, quote)
        return self._signing[policy]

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
            self._attesting.make(work)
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

    def __init__(self, name: str, key: SigningKey) -> None:
        self.name, self._key = name, key
        self.public_key = chains.der(Public.read(key.public).key)

    def sign(self, message: bytes, /) -> bytes:
        return self._key.sign(message)


def address() -> str | None:
    return os.environ.get(VARIABLE) or (f"device:{DEVICE}" if os.path.exists(DEVICE) else None)


@functools.lru_cache(maxsize=1)
def at(place: str) -> Tpm:
    return Tpm(place)
