"""A registry on loopback whose answers a test can change."""

import http.server
import threading


class Registry(http.server.ThreadingHTTPServer):
    """Serves one image. `before(path, authorization)` may give a status, headers and a body instead."""

    def __init__(self, image, before=lambda *_: None, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.image, self.before, self.seen = image, before, []
        self.socket = tls.wrap_socket(self.socket, server_side=True) if tls else self.socket
        self.host = f"127.0.0.1:{self.server_port}"
        self.name, self.url = f"{self.host}/team/app:1", f"http{'s' * bool(tls)}://{self.host}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass

    def answer(self, path, authorization):
        self.seen.append((path, authorization))
        wanted = path.rpartition("/")[2]
        content = self.image.blobs.get(self.image.top["digest"] if wanted == "1" else wanted)
        return self.before(path, authorization) or ((200, {}, content) if content else (404, {}, b""))


class _Handler(http.server.BaseHTTPRequestHandler):
    timeout = 1

    def do_GET(self):
        status, headers, body = self.server.answer(self.path, self.headers["Authorization"])
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self):
        """A form is shown after the path, as if it were the query."""
        self.path += f" {self.rfile.read(int(self.headers['Content-Length'])).decode()}"
        self.do_GET()

    def log_message(self, *_):
        pass
