"""The seccomp profile for Docker, loaded around immure. `make test-apparmor` runs both profiles under Docker itself."""

import errno
import json
import sys

import pytest
from support import IMMURE, immure
from support.docker_seccomp import under
from support.processes import attempt, finish
from support.this_host import need_no_filter

from immure.walls import syscalls

NAMESPACE_FLAGS = 0x7E020000
EACH_KIND_OF_START = """
import immure
bind = "import socket; socket.socket(socket.AF_UNIX).bind('socket'); open('made', 'w')"
for mode, python in (("review", {"preload": ["decimal"]}), ("live", {})):
    with immure.Sandbox({"workspace": {"mode": mode}, "python": python, "network": [{"host": "example.com"}]}) as box:
        print(box.run(["python3", "-c", bind]).exit_code)
"""


@pytest.fixture
def shipped(tmp_path):
    (path := tmp_path / "shipped.json").write_text(immure("doctor", "--print", "seccomp").stdout)
    return path


@pytest.fixture
def like_dockers_default(shipped, tmp_path):
    """The same without what it adds to Docker's default, which allows `clone` only with no namespace."""
    rules = [rule for rule in json.loads(shipped.read_text())["syscalls"] if not rule["comment"].startswith("Beyond")]
    no_namespace = {"index": 0, "op": "SCMP_CMP_MASKED_EQ", "value": NAMESPACE_FLAGS}
    rules.append({"action": "SCMP_ACT_ALLOW", "names": ["clone"], "args": [no_namespace]})
    rules.append({"action": "SCMP_ACT_ERRNO", "names": ["clone3"], "errnoRet": errno.ENOSYS})
    profile = {"defaultAction": "SCMP_ACT_ERRNO", "defaultErrnoRet": errno.EPERM, "syscalls": rules}
    (path := tmp_path / "default.json").write_text(json.dumps(profile))
    return path


def test_the_container_wall_works_under_the_profile_and_not_under_the_default(project, shipped, like_dockers_default):
    done = finish(*under(shipped), sys.executable, "-c", EACH_KIND_OF_START)
    assert done.stdout.split() == ["0", "0"], done.stderr
    assert (project / "socket").is_socket() and (project / "made").exists()
    refused = finish(*under(like_dockers_default), *IMMURE, "run", "--", "true")
    assert refused.returncode == 125 and "--security-opt seccomp=" in refused.stderr


def test_the_profile_has_each_call_that_immure_or_a_workload_may_make_and_few_more(shipped):
    allowed = {name for rule in json.loads(shipped.read_text())["syscalls"] for name in rule["names"]}
    needed = set(" ".join([*syscalls.ALLOWED.values(), syscalls.BUILDING, syscalls.FOR_THE_BROKER]).split())
    assert needed - allowed == {"get_mempolicy", "set_mempolicy", "mbind"}  # Docker's default refuses these too.
    assert allowed - needed == {"chroot", "setns"}


def test_the_profile_refuses_what_it_does_not_list(shipped):
    need_no_filter()
    action = attempt("libc('personality', 8)")
    assert finish(*action).stdout == "ok\n"
    assert finish(*under(shipped), *action).stdout == "ENOSYS\n"
