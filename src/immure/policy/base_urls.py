"""`url_from`: point a `[[network]]` entry at the URL in one of the caller's variables."""

import re

from immure.errors import PolicyError
from immure.policy import hosts
from immure.policy.joins import Data

_URL = re.compile(r"(?P<scheme>https?)://(?P<authority>[^/?#\\\s]+)(/[^?#\\\s]*)?", re.IGNORECASE)
#: No public DNS has these names, so whoever gives one means a private address.
_PRIVATE_NAME = re.compile(r"[^.]+|.*\.(internal|local|lan|home\.arpa)")


def redirected(grant: Data, variable: str, url: str) -> Data:
    """Return a grant with the host and port of `url`, which is the value of `variable`. No error quotes the value."""
    fix = f"set it like {variable}=https://api.example.com/v1, or unset it"
    if "@" in url or "?" in url:
        raise PolicyError(
            f"{variable} has a user, a password or a query, and a sandbox would be able to read that",
            fix="leave only the scheme, host, port and path in it, and lend the credential as a secret",
        )
    if not (match := _URL.fullmatch(url.strip())):
        raise PolicyError(f"{variable} is not an http or https URL", fix=fix)
    try:
        name, port = hosts.split_port(match["authority"])
        host = hosts.normalise(name)
    except ValueError as error:
        raise PolicyError(f"the host in {variable} cannot be used: {error}", fix=fix) from None
    is_plain = match["scheme"].lower() == "http"
    if is_plain and grant.get("secret") and not hosts.is_local(host):
        raise PolicyError(
            f"{variable} is plain HTTP to {host}, so {grant['secret'][0]} would cross the network unencrypted",
            fix="use https, or forward that port to this machine's loopback",
        )
    moved = {key: value for key, value in grant.items() if key != "address"}  # That was the former host's.
    if _PRIVATE_NAME.fullmatch(host) and not hosts.is_local(host) and not hosts.as_address(host):
        moved["private_addresses"] = True
    return {**moved, "host": host, "ports": [port or (80 if is_plain else 443)]}
