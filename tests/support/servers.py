"""A certificate authority, and small loopback servers that record what reaches them.

Each server listens from the moment that it is made, and stops when its `with` block ends:

    with Http(tls=authority.context("api.test")) as server:
        Sandbox({"network": [server.grant("api.test", ca=authority.path)]})
"""

import contextlib
import datetime
import http.server
import ipaddress
import socket
import ssl
import threading
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

_PEM = serialization.Encoding.PEM


class Authority:
    """Its certificate is the file at `path`."""

    def __init__(self, folder, name="Test authority"):
        self._folder, self._name = Path(folder), name
        self._key = ec.generate_private_key(ec.SECP256R1())
        signs_certificates = x509.KeyUsage(*[False] * 5, True, True, False, False)
        self.path = str(self._folder / f"{name}.pem".replace(" ", "-"))
        Path(self.path).write_bytes(self._sign(name, self._key, x509.BasicConstraints(True, None), signs_certificates))

    def issue(self, *hosts):
        """The path of a file with a certificate for these names or addresses, and its key."""
        key = ec.generate_private_key(ec.SECP256R1())
        certificate = self._sign("Test server", key, x509.SubjectAlternativeName(list(map(_alternative, hosts))))
        path = self._folder / f"server-{x509.random_serial_number():x}.pem"
        path.write_bytes(
            certificate + key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        )
        return str(path)

    def context(self, *hosts, alpn=()):
        """For a server that answers as these hosts."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.issue(*hosts))
        context.set_alpn_protocols(alpn)
        return context

    def _sign(self, subject, key, *extensions):
        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
        issuer, subject = (x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, each)]) for each in (self._name, subject))
        builder = (
            x509.CertificateBuilder(
                issuer, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
            )
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), False)
        )
        for extension in extensions:
            builder = builder.add_extension(extension, not isinstance(extension, x509.SubjectAlternativeName))
        return builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM)


def _alternative(host):
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Tcp:
    """Calls `serve(socket)` in a thread for each connection. By default it echoes, and keeps it all in `received`."""

    def __init__(self, serve=None, *, tls=None, address="127.0.0.1", port=0):
        self._serve, self._tls = serve or self._echo, tls
        self._listener = socket.create_server(
            (address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET, backlog=512
        )
        self._open = set()
        self.address, self.port = self._listener.getsockname()[:2]
        #: How many were accepted, whether or not they said anything.
        self.connections = 0
        self.received = bytearray()
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def grant(self, host, **more):
        """A `[[network]]` entry under which `host` leads here."""
        return {"host": host, "ports": [self.port], "address": self.address, **more}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for each in (self._listener, *self._open.copy()):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(each, socket.SHUT_RDWR)
        self._acceptor.join()
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                line = self._listener.accept()[0]
                self.connections += 1
                threading.Thread(target=self._converse, args=[line], daemon=True).start()

    def _converse(self, line):
        with contextlib.suppress(OSError):
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._tls.wrap_socket(line, server_side=True) if self._tls else line as line:
                self._open.add(line)
                self._serve(line)
        self._open.discard(line)

    def _echo(self, line):
        while data := line.recv(65536):
            self.received += data
            line.sendall(data)


class Request(NamedTuple):
    method: str
    target: str
    #: Names are in lower case.
    headers: dict[str, str]
    body: bytes


class Http(Tcp):
    """HTTP/1.1, or HTTPS with `tls`. It keeps each request in `requests`.

    `answer` is the body of every response, or a function from a `Request` to a body or to (status, headers, body).
    """

    def __init__(self, answer=b"hello\n", **options):
        self.answer = answer if callable(answer) else lambda _: answer
        self.requests = []
        super().__init__(lambda line: _Handler(line, ("", 0), self), **options)

    def url(self, host, path="/"):
        return f"{'https' if self._tls else 'http'}://{host}:{self.port}{path}"


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def _respond(self):
        request = Request(self.command, self.path, {k.lower(): v for k, v in self.headers.items()}, self._body())
        self.server.requests.append(request)
        answer = self.server.answer(request)
        status, headers, body = answer if isinstance(answer, tuple) else (200, {}, answer)
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = _respond

    def _body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while line := self.rfile.readline():
            size = int(line.partition(b";")[0], 16)
            body += self.rfile.read(size + 2)[:size]
            if not size:
                return body
        raise ConnectionAbortedError("the body was cut short")

    def log_message(self, *_):
        pass
