"""What a client that follows a command is told, and the variables that the command gets."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support.processes import Sleeper


def test_a_kill_breaks_off_a_commands_stream_and_the_health_check_says_why(server):
    box, sleeper = server.create(), Sleeper()
    with ThreadPoolExecutor() as pool:
        following = pool.submit(box.run, sleeper.command)
        sleeper.started()
        assert box.ask("GET", "/health").status == 204
        server.api("DELETE", f"/sandboxes/{box.id}")
        with pytest.raises(ConnectionResetError):
            following.result()
    assert box.ask("GET", "/health").status == 502


def test_pip_may_install_beside_the_hosts_python_unless_the_client_says_otherwise(server):
    boxes = server.create(), server.create(envVars={"PIP_BREAK_SYSTEM_PACKAGES": "0"})
    assert [box.run("echo $PIP_BREAK_SYSTEM_PACKAGES").output for box in boxes] == ["1\n", "0\n"]
