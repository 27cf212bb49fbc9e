"""The certificate authorities that this host trusts, whichever Python runs immure.

A Python from uv or conda brings its own OpenSSL, which looks for them in a place that the host may not have.
"""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import ssl

#: Where systems keep all their authorities in one file. The first that exists is the host's.
BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",  # Debian, Ubuntu, Arch and NixOS.
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",  # RHEL and Fedora, which from 44 has no other.
    "/etc/pki/tls/certs/ca-bundle.crt",  # The older path on RHEL and Fedora.
    "/etc/ssl/ca-bundle.pem",  # openSUSE.
    "/etc/ssl/cert.pem",  # Alpine.
    "/nix/var/nix/profiles/default/etc/ssl/certs/ca-bundle.crt",  # Nix, on a host with no bundle of its own.
)
#: The variables with which a caller names a file of more authorities to trust.
CALLER_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "NIX_SSL_CERT_FILE")


def named_by_caller() -> list[str]:
    """List the files and folders of authorities that this process's variables name."""
    files = [os.environ.get(name, "") for name in CALLER_VARIABLES]
    folders = os.environ.get("SSL_CERT_DIR", "").split(":")
    return [os.path.abspath(path) for path in (*files, *folders) if path]


def bundle() -> str | None:
    """Return the real path of the host's bundle."""
    return next((os.path.realpath(path) for path in BUNDLES if os.path.isfile(path)), None)


def load(context: "ssl.SSLContext") -> None:
    """Make a client context trust the host's bundle, as well as OpenSSL's default file and folder.

    If both defaults are overridden, with SSL_CERT_FILE and SSL_CERT_DIR, the host's bundle is not added.
    """
    context.load_default_certs()
    _add_bundle(context)


def client_context(only: str | None = None) -> "ssl.SSLContext":
    """Return a client's context that trusts what `load` does, or `only` the authorities in one file."""
    import ssl

    context = ssl.create_default_context(cafile=only)
    if not only:
        _add_bundle(context)
    return context


def _add_bundle(context: "ssl.SSLContext") -> None:
    import ssl

    if os.environ.get("SSL_CERT_FILE") and os.environ.get("SSL_CERT_DIR"):
        return
    path = bundle()
    loaded = ssl.get_default_verify_paths().cafile
    # Parsing a bundle takes tens of milliseconds, so the one that OpenSSL has read is not read again.
    if path and path != os.path.realpath(loaded or "/") and os.path.getsize(path):
        context.load_verify_locations(path)
