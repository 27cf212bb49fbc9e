"""A web server to run inside a sandbox: `previewed.py ADDRESS PORT`. It returns once it is listening."""

import base64
import hashlib
import json
import os
import socket
import socketserver
import sys
import threading
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote

FLOOD_BYTES = 256 << 20
released = threading.Event()
flood = {"sent": 0, "is_stalled": False}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def answer(self, body, kind="application/json"):
        self.wfile.write(f"HTTP/1.1 200 OK\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n\r\n".encode())
        self.wfile.write(body)

    def do_GET(self):
        path, _, query = self.path.partition("?")
        self.close_connection = True
        if path == "/raw":
            self.wfile.write(unquote(query).encode())
        elif path == "/page":
            self.answer(b"<title>inside</title>", "text/html")
        elif path == "/worker.js":
            self.answer(b"", "text/javascript")
        elif path == "/events":
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: first\n")
            released.wait(60)
            self.wfile.write(b"data: second\n")
        elif path == "/release":
            released.set()
            self.answer(b"{}")
        elif path == "/flood":
            self.send_flood()
        elif path == "/socket":
            self.echo_frames()
        else:
            self.answer(json.dumps({"path": self.path, "headers": dict(self.headers), "flood": flood}).encode())

    def do_POST(self):
        """Send each chunk back as soon as it has come."""
        self.close_connection = True
        if length := self.headers["content-length"]:
            self.answer(self.rfile.read(int(length)))
            return
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        while length := int(self.rfile.readline(), 16):
            self.wfile.write(self.rfile.read(length + 2)[:-2])

    def send_flood(self):
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        self.connection.settimeout(0.5)
        while flood["sent"] < FLOOD_BYTES:
            try:
                flood["sent"] += self.connection.send(bytes(1 << 16))
            except TimeoutError:
                break
        flood["is_stalled"] = True

    def echo_frames(self):
        key = self.headers["sec-websocket-key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        accept = base64.b64encode(hashlib.sha1(key.encode()).digest())
        head = b"HTTP/1.1 101 Go\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: %s\r\n\r\n"
        self.wfile.write(head % accept + b"\x81\x05hello")
        while start := self.rfile.read(2):
            short = start[1] & 127
            long = self.rfile.read({126: 2, 127: 8}.get(short, 0))
            mask, data = self.rfile.read(4), self.rfile.read(int.from_bytes(long, "big") or short)
            self.wfile.write(bytes([start[0], short]) + long + bytes(each ^ mask[n % 4] for n, each in enumerate(data)))
            if start[0] == 0x88:
                return


class Server(socketserver.ThreadingTCPServer):
    request_queue_size = 1024

    def handle_error(self, *_):
        pass


if __name__ == "__main__":
    Server.address_family = socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET
    server = Server((sys.argv[1], int(sys.argv[2])), Handler)
    if not os.fork():
        os.setsid()
        server.serve_forever()
