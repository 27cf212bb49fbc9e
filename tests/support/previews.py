"""Visit a sandbox's port through the server."""

from pathlib import Path

APP = Path(__file__).with_name("previewed.py").read_bytes()


class Preview:
    """Starts `previewed.py` in a sandbox."""

    def __init__(self, box, port=3000, address="127.0.0.1"):
        self.box, self.server, self.token = box, box.server, box.described["trafficAccessToken"]
        self.host = host_of(box, port)
        assert box.ask("POST", "/files?path=previewed.py", APP).status == 200
        assert box.run(f"python3 -S previewed.py {address} {port} >/dev/null 2>&1 </dev/null").exit_code == 0

    def get(self, path="/", **headers):
        return self.server.ask("GET", path, host=self.host, **headers)

    def open(self, path):
        """Return a response whose body is still to be read."""
        connection = self.server.connect()
        connection.request("GET", path, headers={"Host": self.host, "Connection": "close"})
        return connection.getresponse()


def host_of(box, port):
    return f"{port}-{box.id}.{box.described['domain']}"
