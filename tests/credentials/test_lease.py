import threading

import pytest
from support import PYTHON, eventually, immure, record
from support.servers import Tcp

from immure import Sandbox, Task

#: For each line of input, one request on the same connection.
KEPT_ALIVE = """
import http.client, os, sys
line = http.client.HTTPSConnection("api.test", int(sys.argv[1]))
line.connect()
line.auto_open = False
for _ in sys.stdin:
    line.request("GET", "/", headers={"Authorization": "Bearer " + os.environ["API_TOKEN"]})
    response = line.getresponse()
    response.read()
    print(response.status, flush=True)
"""
#: Long enough to start a sandbox and make one request on a crowded machine.
SECONDS = 4


class Stream(Tcp):
    """Begins an answer, and never finishes it."""

    def __init__(self, authority):
        self.hung_up = threading.Event()
        super().__init__(self._begin, tls=authority.context("api.test"))

    def _begin(self, line):
        try:
            line.recv(65536)
            line.sendall(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n6\r\nfirst\n\r\n")
            while line.recv(65536):
                pass
        finally:
            self.hung_up.set()


def first_line(process):
    text = b""
    for chunk in process.stream():
        if (text := text + chunk).endswith(b"\n"):
            break
    return text.decode()


def endings():
    return [entry["ended"] for entry in record() if entry["operation"] == "secret.end"]


@pytest.mark.parametrize("ending", ["expired", "revoked"])
def test_the_end_of_a_lease_reaches_connections_that_are_open(service, authority, listed, ending):
    policy = service.policy(**({"ttl": SECONDS} if ending == "expired" else {}))
    with Stream(authority) as stream:
        policy["network"].append(stream.grant("api.test", ca=authority.path, secret="API_TOKEN"))
        with Sandbox(policy) as box:
            kept = box.spawn([PYTHON, "-c", KEPT_ALIVE, str(service.port)])
            flowing = box.spawn(f'curl -sN -H "Authorization: Bearer $API_TOKEN" https://api.test:{stream.port}/')
            kept.write("\n")
            assert (first_line(kept), first_line(flowing)) == ("200\n", "first\n")
            if ending == "revoked":
                assert immure("revoke", "API_TOKEN").returncode == 0
            assert flowing.wait(30).exit_code != 0
            assert stream.hung_up.wait(30)
            kept.write("\n")
            assert first_line(kept) == "403\n"
            assert [denial.rule for denial in box.run(service.curl()).denials] == ["secret.lease"]
    assert len(service.requests) == 1
    assert [lease["state"] for lease in listed()] == endings() == [ending]


def test_the_end_of_the_task_ends_a_stream_in_flight(service, authority):
    with Stream(authority) as stream:
        grant = stream.grant("api.test", ca=authority.path, secret="API_TOKEN")
        with Sandbox(service.policy() | {"network": [grant]}) as box:
            flowing = box.spawn(f'curl -sN -H "Authorization: Bearer $API_TOKEN" https://api.test:{stream.port}/')
            assert (first_line(flowing), stream.hung_up.is_set()) == ("first\n", False)
        assert stream.hung_up.wait(30)
    assert endings() == ["ended"]


def test_a_token_is_revoked_at_its_ttl_while_the_task_goes_on(issuer):
    with Sandbox(issuer.policy(ttl="200ms")) as box:
        eventually(lambda: not issuer.live())
        assert (len(issuer.tokens), box.run("echo alive").text) == (1, "alive\n")


@pytest.mark.parametrize("holder", [Sandbox, Task])
def test_a_token_is_revoked_at_the_time_limit_before_the_task_is_closed(issuer, holder):
    with holder(issuer.policy() | {"limits": {"time": SECONDS}}):
        assert len(issuer.tokens) == 1
        eventually(lambda: not issuer.live())


def test_revoke_ends_one_lease_at_its_issuer_too_and_spares_the_others(issuer, listed):
    with Sandbox(issuer.policy()) as first, Sandbox(issuer.policy()) as second:
        ambiguous = immure("revoke", "API_TOKEN")
        assert (ambiguous.returncode, "matches 2 leases" in ambiguous.stderr) == (1, True)
        (lease,) = [each["id"] for each in listed() if each["task"] == first.task.id]
        done = immure("revoke", lease.removeprefix("lease-")[:8])
        assert (done.returncode, done.stderr) == (0, "")
        assert [token.revoked for token in issuer.tokens.values()] == [True, False]
        assert [issuer.api.status(box) for box in (first, second)] == [403, 200]
    again = immure("revoke", lease)
    assert (again.returncode, "was over already" in again.stderr) == (0, True)


@pytest.mark.parametrize("name", ["", "../tasks", "OTHER"])
def test_revoke_refuses_a_name_that_is_no_lease(service, name):
    with Sandbox(service.policy()) as box:
        done = immure("revoke", name)
        assert (done.returncode, "matches no lease" in done.stderr, service.status(box)) == (1, True, 200)


def test_revoking_by_name_after_the_end_says_so_and_a_value_is_not_repeated(service):
    Task(service.policy()).close()
    late, mistaken = immure("revoke", "API_TOKEN"), immure("revoke", service.value)
    assert (late.returncode, "was over already" in late.stderr) == (0, True)
    assert (mistaken.returncode, service.value in mistaken.stderr) == (1, False)
