import socket

from support.processes import inside

from immure import Sandbox


def test_a_connection_to_a_granted_host_leaves_its_port_free_for_a_server_inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        with Sandbox({"network": [{"host": "api.test", "ports": [port], "address": "127.0.0.1"}]}) as box:
            listen = f"socket.create_server(('', {port}))"
            before = inside(box, listen)  # Without nf_tables the port is taken from the start.
            assert inside(box, f"line = socket.create_connection(('api.test', {port})); {listen}") == before
