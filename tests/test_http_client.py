"""The safety properties of the client for immure's own requests."""

import contextlib
import gzip
import logging
import socket
import subprocess
import sys
import threading
import time

import pytest

from immure import http_client
from immure.http_client import Unanswered

OK = b"HTTP/1.1 200 OK\r\n"


@contextlib.contextmanager
def server(response, trickle=b""):
    """Answer one request, then send `trickle` a byte at a time. Gives the URL and a list for the request."""
    requests = []

    def respond():
        with contextlib.suppress(OSError), listener.accept()[0] as connection:
            requests.append(connection.recv(65536))
            connection.sendall(response)
            for byte in trickle:
                time.sleep(0.05)
                connection.sendall(bytes([byte]))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        thread = threading.Thread(target=respond)
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", requests
        thread.join()


def get(url, seconds=30, **headers):
    return http_client.send(url, None, headers, None, seconds)


@pytest.mark.parametrize("start", [OK + b"Slow: ", OK + b"\r\n"], ids=["head", "body"])
def test_a_server_that_trickles_meets_the_deadline(start):
    http_client.preload()
    with server(start, b"x" * 400) as (url, _), pytest.raises(Unanswered, match="TimeoutError"):
        get(url, 0.5)


def test_a_response_is_bounded_and_never_decompressed():
    with server(OK + b"\r\n" + bytes(3 << 20)) as (url, _):
        assert get(url) == (200, bytes(1 << 20))
    packed = gzip.compress(bytes(3 << 20))
    with server(OK + b"Content-Encoding: gzip\r\n\r\n" + packed) as (url, _):
        assert get(url) == (200, packed)


def test_a_redirect_is_not_followed_and_nothing_secret_is_logged(caplog):
    caplog.set_level(logging.DEBUG)
    with server(b"HTTP/1.1 307 Moved\r\nLocation: /other\r\n\r\n") as (url, requests):
        assert get(f"{url}/?key=dummy-secret", Authorization="Bearer dummy-secret") == (307, b"")
    assert requests[0].count(b"dummy-secret") == 2 and "dummy-secret" not in caplog.text


@pytest.mark.parametrize(("response", "key"), [(b"dummy-secret\r\n\r\n", "x"), (OK, "dummy-secret\nInjected: yes")])
def test_an_error_quotes_neither_side(response, key):
    with server(response) as (url, requests), pytest.raises(Unanswered) as failure:
        get(url, Authorization=key)
    assert "dummy-secret" not in str(failure.value) and b"Injected" not in requests[0]


def test_only_a_request_that_never_connected_is_known_not_to_have_arrived():
    with socket.socket() as unused, pytest.raises(Unanswered, match="Connection refused") as refused:
        unused.bind(("127.0.0.1", 0))
        get(f"http://127.0.0.1:{unused.getsockname()[1]}")
    with server(b"") as (url, _), pytest.raises(Unanswered) as dropped:
        get(url)
    assert (refused.value.may_have_arrived, dropped.value.may_have_arrived) == (False, True)


def test_the_environments_proxy_is_used_but_not_for_loopback(monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with server(b"HTTP/1.1 403 No\r\n\r\n") as (proxy, tunnels), server(OK + b"\r\ndirect") as (url, _):
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.setenv("https_proxy", proxy)
        assert get(url) == (200, b"direct")
        with pytest.raises(Unanswered, match="the proxy refused"):
            get("https://service.test/", Authorization="Bearer dummy-secret")
    assert tunnels[0].startswith(b"CONNECT service.test:443 ") and b"dummy-secret" not in tunnels[0]


def test_httpx_is_not_imported_before_a_request():
    source = "import sys, immure.images.registry; sys.exit('httpx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", source]).returncode == 0
