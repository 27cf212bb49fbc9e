"""Find the secrets in key files, where everything is secret unless it is known to be public."""

import re
from collections.abc import Iterator

from immure.policy import dotenv
from immure.workspace.secrets.spans import Span, trimmed

_PUBLIC = re.compile(
    rb"""
    # A whole PEM block of a public kind.
    -----BEGIN[ ](?P<kind>
        (?:TRUSTED[ ]|NEW[ ])?CERTIFICATE(?:[ ]REQUEST)? | (?:RSA[ ])?PUBLIC[ ]KEY | PGP[ ]PUBLIC[ ]KEY[ ]BLOCK
        | X509[ ]CRL | (?:DH|EC)[ ]PARAMETERS
    )-----[A-Za-z0-9+/=\s]*+-----END[ ](?P=kind)-----
    # The first or the last line of any other block.
    | -----(?:BEGIN|END)[ ][A-Z0-9 ]{1,40}-----
    # What certifi's list of authorities has above each certificate.
    | ^\#[ ](?:Issuer|Subject|Label|Serial|(?:MD5|SHA1|SHA256)[ ]Fingerprint):[ ].*
    # A public key for SSH.
    | ^(?:ssh-(?:rsa|dss|ed25519)|ecdsa-sha2-nistp[0-9]{3})[ ]AAAA[A-Za-z0-9+/=]++(?:[ ][\w.@-]++)?(?=\r?$)
    """,
    re.VERBOSE | re.MULTILINE,
)


def in_key_file(content: bytes) -> Iterator[Span]:
    """Yield whatever lies between certificates, public keys and the lines that delimit PEM blocks."""
    position = dotenv.start_of_text(content)
    for public in _PUBLIC.finditer(content, position):
        yield Span(*trimmed(content, position, public.start()), "key")
        position = public.end()
    yield Span(*trimmed(content, position, len(content)), "key")
