"""A TPM emulator, a stand-in for a confidential guest's kernel interface, and a real broker."""

import datetime
import json
import os
import struct
import subprocess
import tempfile
import threading
import uuid
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils

from support import IMMURE, eventually, need

DER, PEM = serialization.Encoding.DER, serialization.Encoding.PEM


class Swtpm:
    """With `is_endorsed`, it has a certificate from the maker whose files are in `roots`."""

    def __init__(self, *, is_endorsed=False):
        self._folder = tempfile.TemporaryDirectory(prefix="tpm-")  # A socket's path must be short.
        folder = Path(self._folder.name)
        self.address, self.roots = f"swtpm:path={folder}/line", []
        need("tpm2_quote")
        if is_endorsed:
            self._endorse(folder)
        self._process = subprocess.Popen(
            [
                *(
                    need("swtpm"),
                    "socket",
                    "--tpm2",
                    "--tpmstate",
                    f"dir={folder}",
                    "--flags",
                    "not-need-init,startup-clear",
                ),
                *("--server", f"type=unixio,path={folder}/line", "--ctrl", f"type=unixio,path={folder}/line.ctrl"),
            ],
            stderr=subprocess.DEVNULL,
        )
        eventually(lambda: self.tool("getrandom", "1", check=False).returncode == 0)

    def _endorse(self, folder):
        names = {"signingkey": "signkey.pem", "issuercert": "issuercert.pem", "certserial": "serial", "statedir": ""}
        (folder / "maker").write_text("".join(f"{key} = {folder}/{name}\n" for key, name in names.items()))
        (folder / "options").write_text("")
        tool = f"create_certs_tool = {need('swtpm_localca')}\ncreate_certs_tool_config = {folder}/maker\n"
        (folder / "setup").write_text(f"{tool}create_certs_tool_options = {folder}/options\n")
        options = "--tpm2", "--tpmstate", folder, "--create-ek-cert", "--config", folder / "setup"
        subprocess.run([need("swtpm_setup"), *options], check=True, capture_output=True)
        self.roots = [str(folder / name) for name in ("issuercert.pem", "swtpm-localca-rootca-cert.pem")]

    def tool(self, name, *arguments, check=True, cwd=None):
        command = [need(f"tpm2_{name}"), "-T", self.address, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, check=check, cwd=cwd)
        subprocess.run([need("tpm2_flushcontext"), "-T", self.address, "-t"], capture_output=True, check=False)
        return done

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        self._folder.cleanup()


def _issued(name, key, issuer, issuer_key, *extensions, serial=None):
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    subject, issuer = (x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, each)]) for each in (name, issuer))
    builder = x509.CertificateBuilder(issuer, subject, key.public_key(), serial or 1, now - day, now + day)
    for each in extensions:
        builder = builder.add_extension(each, critical=False)
    return builder.sign(issuer_key, hashes.SHA384())


class MadeUpChip:
    """It signs as an SEV-SNP chip does, under a root that is not AMD's."""

    MEASUREMENT = bytes(range(48))

    def __init__(self):
        self._root_key, middle, self._key = (ec.generate_private_key(ec.SECP384R1()) for _ in range(3))
        values = {"3.1": b"\2\1\1", "3.2": b"\2\1\0", "3.3": b"\2\1\x09", "3.8": b"\2\1\x10", "4": b"c" * 64}
        own = [
            x509.UnrecognizedExtension(x509.ObjectIdentifier(f"1.3.6.1.4.1.3704.1.{k}"), v) for k, v in values.items()
        ]
        is_authority = x509.BasicConstraints(True, None)
        self.root = _issued("Test ARK", self._root_key, "Test ARK", self._root_key, is_authority)
        self.middle = _issued("Test ASK", middle, "Test ARK", self._root_key, is_authority, serial=2)
        self.own = _issued("Test VCEK", self._key, "Test ASK", middle, *own)

    def report(self, data, policy=0x30000, vmpl=0, snp=9):
        body = bytearray(0x2A0)
        struct.pack_into("<IIQ32xII", body, 0, 2, 0, policy, vmpl, 1)
        body[0x50:0xC0], body[0x1A0:0x1E0] = data + self.MEASUREMENT, b"c" * 64
        body[0x180:0x188] = bytes([1, 0, 0, 0, 0, 0, snp, 0x10])
        numbers = utils.decode_dss_signature(self._key.sign(bytes(body), ec.ECDSA(hashes.SHA384())))
        return (bytes(body) + b"".join(each.to_bytes(72, "little") for each in numbers)).ljust(0x4A0, b"\0")

    def table(self):
        own = self.own.public_bytes(DER)
        return uuid.UUID("63da758d-e664-4564-adc5-f4b93be8accd").bytes + struct.pack("<II24x", 48, len(own)) + own

    def revoking(self, *serials, days=1, key=None):
        now = datetime.datetime.now(datetime.UTC)
        builder = x509.CertificateRevocationListBuilder(
            self.root.subject, now - datetime.timedelta(9), now + datetime.timedelta(days)
        )
        for serial in serials:
            builder = builder.add_revoked_certificate(x509.RevokedCertificateBuilder(serial, now).build())
        return builder.sign(key or self._root_key, hashes.SHA384()).public_bytes(DER)

    def chain(self, folder):
        (path := Path(folder, "chain.pem")).write_bytes(self.middle.public_bytes(PEM) + self.root.public_bytes(PEM))
        return str(path)


class Tsm:
    """A report's folder. Its blobs are pipes, so that the answer depends on what was written."""

    def __init__(self, folder, provider, answer, table=b"", step=1):
        self.folder, self._answer, self._step = Path(folder), answer, step
        self.folder.mkdir(exist_ok=True)
        for name, data in {"provider": f"{provider}\n".encode(), "generation": b"0\n", "auxblob": table}.items():
            (self.folder / name).write_bytes(data)
        for name in ("inblob", "outblob"):
            os.mkfifo(self.folder / name)
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def _serve(self):
        while data := (self.folder / "inblob").read_bytes():
            (counter := self.folder / "generation").write_text(f"{int(counter.read_text()) + self._step}\n")
            (self.folder / "outblob").write_bytes(self._answer(data))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        (self.folder / "inblob").write_bytes(b"")
        self._thread.join()


def rules_file(folder, *rules):
    def spelt(value):
        return (
            f"{{ {', '.join(f'{k} = {spelt(v)}' for k, v in value.items())} }}"
            if isinstance(value, dict)
            else json.dumps(value)
        )

    tables = ["[[release]]\n" + "".join(f"{key} = {spelt(value)}\n" for key, value in rule.items()) for rule in rules]
    (path := Path(folder, "broker.toml")).write_text("\n".join(tables))
    return path


class Broker:
    """`immure broker`, with a state folder of its own and no TPM."""

    def __init__(self, folder, port, *rules, options=()):
        self.env = {**os.environ, "IMMURE_HOME": f"{folder}/broker-state", "TPM2TOOLS_TCTI": ""}
        command = [*IMMURE, "broker", rules_file(folder, *rules), "--port", str(port), *options]
        self._process = subprocess.Popen(
            command, env=self.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )
        self.url = self._process.stdout.readline().strip()
        assert self.url, self._process.communicate()[1]

    def decisions(self):
        [log] = Path(self.env["IMMURE_HOME"], "tasks").glob("*/log.jsonl")
        return [each for each in map(json.loads, log.read_text().splitlines()) if each["operation"] == "secret.release"]

    def stop(self):
        if self._process.returncode is None:
            self._process.terminate()
            said = self._process.communicate()[1]
            assert (self._process.returncode, "Traceback" in said) == (0, False), said

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
