"""Whom programs inside trust, and whom the supervisor trusts upstream."""

import base64
import binascii
import hashlib
import os
import re
import struct
from collections.abc import Iterable, Mapping

from immure.errors import PolicyError
from immure.policy.document import similar_path
from immure.walls import paths
from immure.walls.view import OWN_FOLDER

BUNDLE, JAVA_STORE = f"{OWN_FOLDER}/ca-bundle.pem", f"{OWN_FOLDER}/ca-bundle.jks"

SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
#: Where the caller's own extra authorities, such as a company's, are named.
CALLER_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")
#: Set inside, for programs that bring their own list of authorities.
VARIABLES = (
    *CALLER_VARIABLES,
    *("GIT_SSL_CAINFO", "PIP_CERT", "AWS_CA_BUNDLE", "CARGO_HTTP_CAINFO", "DENO_CERT", "HTTPLIB2_CA_CERTS"),
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
)

_LARGEST = 4 << 20
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----([\w+/=\s]+)-----END CERTIFICATE-----")


def certificates(text: str | None) -> list[bytes]:
    """The certificates in PEM text, as DER. A key in the same file is left behind."""
    try:
        return [base64.b64decode(body) for body in _CERTIFICATE.findall(text or "")]
    except (binascii.Error, ValueError):
        return []


def read_authority(path: str) -> list[bytes]:
    """A grant's `ca`: PEM or DER."""
    text = paths.read_small(path, _LARGEST)
    if text is None:
        raise PolicyError(f"network.ca: {path} is not a readable file of at most 4 MiB{similar_path(path)}")
    # Without the NULs and the mark, UTF-16 reads as ASCII.
    found = certificates(text.replace("\0", "")) or [os.fsencode(text)] * text.startswith("0")
    import ssl

    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=b"".join(found))
    except (ssl.SSLError, ValueError):
        raise PolicyError(f"network.ca: {path} holds no valid certificate, in PEM or DER") from None
    return found


def system_bundle() -> str | None:
    return next((os.path.realpath(path) for path in SYSTEM_BUNDLES if os.path.isfile(path)), None)


def callers_files(environment: Mapping[str, str]) -> list[str]:
    named = (os.path.realpath(environment[name]) for name in CALLER_VARIABLES if environment.get(name))
    return [path for path in dict.fromkeys(named) if path != system_bundle()]


def read_all(files: Iterable[str | None]) -> list[bytes]:
    return [each for path in files if path for each in certificates(paths.read_small(path, _LARGEST))]


def furnishings(extra: list[bytes]) -> tuple[dict[str, str], dict[str, str]]:
    """The files and the variables that make programs inside trust `extra` as well as the system's authorities."""
    everything = list(dict.fromkeys([*extra, *read_all([system_bundle()])]))
    files = {BUNDLE: "".join(map(_as_pem, everything)), JAVA_STORE: os.fsdecode(_as_java_store(everything))}
    java = f"-Djavax.net.ssl.trustStore={JAVA_STORE} -Djavax.net.ssl.trustStoreType=JKS"
    return files, {**dict.fromkeys(VARIABLES, BUNDLE), "JAVA_TOOL_OPTIONS": java}


def _as_pem(der: bytes) -> str:
    text = base64.b64encode(der).decode()
    body = "".join(f"{text[start : start + 64]}\n" for start in range(0, len(text), 64))
    return f"-----BEGIN CERTIFICATE-----\n{body}-----END CERTIFICATE-----\n"


def _as_java_store(everything: list[bytes]) -> bytes:
    """Java reads no PEM. Every version of it reads JKS, whose checksum takes the customary password."""

    def text(word: str) -> bytes:
        return struct.pack("!H", len(word)) + word.encode()

    entries = [
        struct.pack("!I", 2) + text(f"ca-{number}") + bytes(8) + text("X.509") + struct.pack("!I", len(der)) + der
        for number, der in enumerate(everything)
    ]
    store = struct.pack("!III", 0xFEEDFEED, 2, len(entries)) + b"".join(entries)
    return (
        store
        + hashlib.sha1("changeit".encode("utf-16-be") + b"Mighty Aphrodite" + store, usedforsecurity=False).digest()
    )
