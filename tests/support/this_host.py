"""What the host that runs the tests forbids, so that a test which needs it skips with the reason."""

import functools
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

_TRIAL = """
import immure
try:
    immure.Sandbox({"isolation": "container"}).close()
except immure.HostUnsupported as error:
    print(error.message, error.fix, sep="\\n")
"""
_PLAIN_TRIAL = """
import ctypes, sys
libc = ctypes.CDLL(None)
user_and_mount, private = 0x10020000, 0x44000
sys.exit(libc.unshare(user_and_mount) or libc.mount(None, b"/", None, private, None))
"""
_REFUSAL = re.compile("cannot apply the (namespaces|network|mounts) layer")
#: Taken before any test changes it.
_ENVIRONMENT = dict(os.environ)


@functools.cache
def start_error():
    """The message and the fix of the error that keeps the container wall from starting here, or None."""
    with tempfile.TemporaryDirectory() as folder:
        environment = _ENVIRONMENT | {"HOME": folder, "IMMURE_HOME": f"{folder}/state"}
        done = subprocess.run([sys.executable, "-c", _TRIAL], env=environment, cwd="/", capture_output=True, text=True)
    return tuple(done.stdout.splitlines()) or None


def forbids_namespaces():
    return start_error() is not None and "--isolation process" in start_error()[1]


SKIP_REASON = "needs user namespaces, which this host forbids (see `immure doctor`)"


@functools.cache
def _lets_any_program_have_namespaces():
    """After `immure doctor --fix` on Ubuntu, the container wall starts and yet this is false."""
    return subprocess.run([sys.executable, "-I", "-S", "-c", _PLAIN_TRIAL], capture_output=True).returncode == 0


def need_namespaces():
    """Skip a test that makes namespaces by other means than immure's launcher, if this host forbids them."""
    if not _lets_any_program_have_namespaces():
        pytest.skip(SKIP_REASON)


def need_no_filter():
    """Skip a test whose control makes a system call that a container's own seccomp filter may refuse."""
    if "Seccomp:\t2" in Path("/proc/self/status").read_text():
        pytest.skip("needs a host with no seccomp filter of its own")


def skip_if_refused_namespaces(folders=(), error=None):
    """Skip the test if this host's refusal of the container wall is in its records, or among the causes of its error.

    Records are looked for in its state folder, and beneath `folders`.
    """
    folders = filter(None, [os.environ.get("IMMURE_HOME"), *folders])
    texts = [path.read_text(errors="replace") for each in folders for path in Path(each).glob("**/tasks/*/log.jsonl")]
    while error is not None:
        texts.append(str(error))
        error = error.__context__
    if forbids_namespaces() and any(map(_REFUSAL.search, texts)):
        pytest.skip(SKIP_REASON)


def stop_waiting_if_refused():
    """Call this while waiting for a sandbox to do something, so that a test which was refused one skips at once."""
    # Only once a failure has had this host probed, so that a wait costs nothing more elsewhere.
    if start_error.cache_info().currsize and forbids_namespaces():
        skip_if_refused_namespaces()
