"""Make sure that a Ray head demands its token, by what it does and not by any setting."""

import os
import socket
import ssl

import h2.connection
import h2.events
import h2.exceptions

from immure.errors import HostUnsupported

FIX = "start every node, and this program, with RAY_AUTH_MODE=token and the same token"

# The one call that needs no cluster id, for the lack of which Ray gives the same status as for a missing token.
_METHOD = "/ray.rpc.NodeInfoGcsService/GetClusterId"
_EMPTY_MESSAGE, _UNAUTHENTICATED = bytes(5), "16"
_PATIENCE = 20.0


def require_token(address: str) -> None:
    """Nodes and drivers can join such a head only with the token, and then demand it themselves."""
    try:
        status = status_without_token(address)
    except (OSError, ValueError, OverflowError, h2.exceptions.H2Error) as error:
        raise HostUnsupported(
            f"cannot reach a Ray head at {address}: {error}", fix="give the HOST:PORT that `ray start --head` printed"
        ) from None
    if status != _UNAUTHENTICATED:
        raise HostUnsupported(
            f"the Ray head at {address} does not demand a token, so whoever can reach it can run code on every node",
            fix=FIX,
        )


def status_without_token(address: str) -> str:
    """The gRPC status of a call that changes nothing."""
    peer = h2.connection.H2Connection()
    peer.initiate_connection()
    with _dial(address) as channel:
        scheme = "https" if isinstance(channel, ssl.SSLSocket) else "http"
        request = {":method": "POST", ":scheme": scheme, ":authority": address, ":path": _METHOD}
        peer.send_headers(1, [*request.items(), ("content-type", "application/grpc"), ("te", "trailers")])
        peer.send_data(1, _EMPTY_MESSAGE, end_stream=True)
        channel.sendall(peer.data_to_send())
        while data := channel.recv(1 << 16):
            for event in peer.receive_data(data):
                is_head = isinstance(event, h2.events.ResponseReceived | h2.events.TrailersReceived)
                if is_head and (status := dict(getattr(event, "headers", ())).get(b"grpc-status")):
                    return str(status.decode())
            channel.sendall(peer.data_to_send())
    raise ConnectionError("what listens there did not answer as Ray does")


def _dial(address: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    tls = _rays_tls()
    channel = socket.create_connection((host := host.strip("[]"), int(port)), _PATIENCE)
    return tls.wrap_socket(channel, server_hostname=host) if tls else channel


def _rays_tls() -> ssl.SSLContext | None:
    if os.environ.get("RAY_USE_TLS", "").lower() not in ("1", "true"):
        return None
    context = ssl.create_default_context(cafile=os.environ.get("RAY_TLS_CA_CERT"))
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # gRPC is not strict, and Ray's own recipe would not pass.
    context.load_cert_chain(os.environ.get("RAY_TLS_SERVER_CERT", ""), os.environ.get("RAY_TLS_SERVER_KEY"))
    context.set_alpn_protocols(["h2"])
    return context
