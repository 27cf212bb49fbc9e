"""Check that a Ray head requires its authentication token, by calling it without one rather than trusting a setting."""

import os
import ssl

import h2.exceptions
import httpx

from immure import system_trust
from immure.errors import HostUnsupported

FIX = "start every node, and this program, with RAY_AUTH_MODE=token and the same token"

# The one method that needs no cluster id. Ray gives the same status for a missing id as for a missing token.
_METHOD = "/ray.rpc.NodeInfoGcsService/GetClusterId"
_EMPTY_MESSAGE = bytes(5)
_UNAUTHENTICATED = "16"
_GRPC_HEADERS = {"content-type": "application/grpc", "te": "trailers"}
_TIMEOUT = 20.0


def require_token(address: str) -> None:
    """Refuse a head that answers a gRPC call with no token. If the head requires the token, so do its nodes."""
    try:
        tls = _rays_tls()
        url = f"{'https' if tls else 'http'}://{address}{_METHOD}"
        with httpx.Client(http1=False, http2=True, verify=tls or True, trust_env=False, timeout=_TIMEOUT) as client:
            # gRPC puts the status of a refusal in the headers, and that of a success in the trailers.
            status = client.post(url, content=_EMPTY_MESSAGE, headers=_GRPC_HEADERS).headers.get("grpc-status")
    except (OSError, ValueError, OverflowError, httpx.HTTPError, httpx.InvalidURL, h2.exceptions.H2Error) as error:
        raise HostUnsupported(
            f"cannot reach a Ray head at {address}: {error}", fix="give the HOST:PORT that `ray start --head` printed"
        ) from None
    if status != _UNAUTHENTICATED:
        raise HostUnsupported(
            f"the Ray head at {address} does not demand a token, so whoever can reach it can run code on every node",
            fix=FIX,
        )


def _rays_tls() -> ssl.SSLContext | None:
    if os.environ.get("RAY_USE_TLS", "").lower() not in ("1", "true"):
        return None
    context = system_trust.client_context(os.environ.get("RAY_TLS_CA_CERT"))
    # gRPC is not strict either, and certificates made as Ray's docs describe would fail the strict checks.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.load_cert_chain(os.environ.get("RAY_TLS_SERVER_CERT", ""), os.environ.get("RAY_TLS_SERVER_KEY"))
    return context
