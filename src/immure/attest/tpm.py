"""Use this machine's TPM through tpm2-tools. Keys are derived from the TPM's own seed, so none is stored."""

import contextlib
import functools
import os
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from immure import state, system_programs
from immure.attest import chains
from immure.attest.evidence import Signed
from immure.attest.structures import Public, Signature, Statement
from immure.caching import cached_property
from immure.errors import HostUnsupported
from immure.record.signing import Algorithm
from immure.state import locks
from immure.text import clipped

DEVICE = "/dev/tpmrm0"
VARIABLE = "TPM2TOOLS_TCTI"

_TIMEOUT = 25
_KEY_ATTRIBUTES = "fixedtpm|fixedparent|sensitivedataorigin|noda|sign"
_KEY_OPTIONS = "-C", "e", "-G", "ecc256:ecdsa-sha256:null"
#: Where makers put the certificate of the RSA endorsement key.
_CERTIFICATE_INDEX = "0x1c00002"


class ToolSession:
    """Runs tpm2-tools commands in one temporary folder."""

    def __init__(self, folder: str, address: str | None) -> None:
        self.folder = Path(folder)
        self._address = address

    def run(self, name: str, *arguments: str, **files: bytes) -> None:
        for file, data in files.items():
            (self.folder / file).write_bytes(data)
        try:
            self._call(name, *arguments)
        finally:  # Without a resource manager, objects that a command loads stay in the TPM until they are flushed.
            if self._address and not any(word in self._address for word in ("tpmrm", "abrmd")):
                with contextlib.suppress(HostUnsupported):
                    self._call("flushcontext", "--transient-object")

    def _call(self, name: str, *arguments: str) -> None:
        if (program := system_programs.find(f"tpm2_{name}")) is None:
            raise HostUnsupported(f"a TPM is used through tpm2_{name}, which is missing", fix="install tpm2-tools")
        command = [program, "--tcti", self._address or "none", *arguments]
        try:
            done = subprocess.run(
                command, cwd=self.folder, env={}, input=b"", capture_output=True, timeout=_TIMEOUT, check=False
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise HostUnsupported(f"tpm2_{name} did not finish: {error}") from None
        if done.returncode:
            lines = done.stderr.decode(errors="replace").splitlines()
            reason = next((line for line in lines if line.startswith("ERROR: ")), lines[-1] if lines else "")
            fix = f"check that this user can reach {self._address}, and that its endorsement hierarchy has no password"
            raise HostUnsupported(f"tpm2_{name} failed: {clipped(reason, 200)}", fix=fix if self._address else None)

    def read(self, file: str) -> bytes:
        return (self.folder / file).read_bytes()


@contextlib.contextmanager
def tool_session(address: str | None) -> Iterator[ToolSession]:
    """Lock the TPM and yield a session whose files are in the state folder, which no sandbox sees.

    With no `address`, the session can run only commands that need no TPM.
    """
    parent = state.ensure("tpm")
    with tempfile.TemporaryDirectory(dir=parent) as folder, locks.holding(f"{parent}/lock", create=True):
        yield ToolSession(folder, address)


class _PrimaryKey:
    """A primary key, whose context is made again if a reset of the TPM has voided it."""

    def __init__(self, tools: ToolSession, name: str, *options: str, **files: bytes) -> None:
        self.name, self._options, self._files = name, options, files
        self.make(tools)
        tools.run("readpublic", "-c", name, "-o", "public")
        self.public = tools.read("public")

    def make(self, tools: ToolSession) -> None:
        tools.run("createprimary", *_KEY_OPTIONS, *self._options, "-c", self.name, **self._files)
        self.context = tools.read(self.name)

    def use(self, tools: ToolSession, command: str, *arguments: str, **files: bytes) -> None:
        try:
            tools.run(command, "-c", self.name, *arguments, **{self.name: self.context}, **files)
        except HostUnsupported:
            self.make(tools)
            tools.run(command, "-c", self.name, *arguments, **files)


def _selection(pcrs: Iterable[int]) -> str:
    return f"sha256:{','.join(map(str, sorted(set(pcrs))))}"


class SigningKey:
    """A TPM key that signs only while the PCRs are unchanged, so a system booted differently cannot re-sign records."""

    def __init__(self, address: str, attesting: _PrimaryKey, quote: Statement) -> None:
        self._address = address
        self._policy = f"pcr:{_selection(quote.pcrs)}"
        with tool_session(address) as tools:
            attesting.make(tools)
            self._key = _PrimaryKey(tools, "signing", "-a", _KEY_ATTRIBUTES, "-L", "policy", policy=quote.as_policy())
            self._key.use(tools, "certify", "-C", attesting.name, "-g", "sha256", "-o", "out", "-s", "proof")
            self.public = self._key.public
            self.certification = Signed(tools.read("out"), tools.read("proof"))

    def sign(self, message: bytes) -> bytes:
        with tool_session(self._address) as tools:
            self._key.use(tools, "sign", "-p", self._policy, "-g", "sha256", "-o", "proof", "text", text=message)
            return Signature.read(tools.read("proof")).value


class Tpm:
    def __init__(self, address: str) -> None:
        self._address = address
        self._signing: dict[bytes, SigningKey] = {}
        with tool_session(address) as tools:
            self._attesting = _PrimaryKey(tools, "attesting", "-a", f"{_KEY_ATTRIBUTES}|userwithauth|restricted")
        self.attestation_key = self._attesting.public

    def quote(self, pcrs: Iterable[int], data: bytes) -> Signed:
        with tool_session(self._address) as tools:
            arguments = "-l", _selection(pcrs), "-q", "data", "-m", "out", "-s", "proof"
            self._attesting.use(tools, "quote", *arguments, data=data)
            return Signed(tools.read("out"), tools.read("proof"))

    def signing_key(self, quote: Statement) -> SigningKey:
        """Return the signing key for the boot that the quote shows."""
        if (policy := quote.as_policy()) not in self._signing:
            self._signing[policy] = SigningKey(self._address, self._attesting, quote)
        return self._signing[policy]

    @cached_property
    def endorsement_certificate(self) -> bytes | None:
        """The maker's certificate without its padding, or None, since many TPMs have none."""
        with tool_session(self._address) as tools, contextlib.suppress(HostUnsupported):
            tools.run("nvread", _CERTIFICATE_INDEX, "-o", "out")
            data = tools.read("out")
            return data[: 4 + int.from_bytes(data[2:4])]
        return None

    def activate(self, challenge: bytes) -> bytes:
        """Decrypt a challenge, which only a TPM with both the endorsement key and the attestation key can do."""
        keys = "-c", "attesting", "-C", "endorsing", "-P", "session:session"
        with tool_session(self._address) as tools:
            self._attesting.make(tools)
            tools.run("createek", "-G", "rsa", "-c", "endorsing")
            tools.run("startauthsession", "--policy-session", "-S", "session")
            try:
                tools.run("policysecret", "-S", "session", "-c", "e")
                tools.run("activatecredential", *keys, "-i", "challenge", "-o", "out", challenge=challenge)
            finally:
                with contextlib.suppress(HostUnsupported):
                    tools.run("flushcontext", "session")
            return tools.read("out")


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
def at(address: str) -> Tpm:
    return Tpm(address)
