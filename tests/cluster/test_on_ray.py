"""The `checks_` files start Ray, so they run in namespaces of their own, each with one cluster."""

import importlib.util
import sys
import tempfile
from pathlib import Path

import pytest
from support import clusters

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs ray")


def passes(file):
    # Its path must be short, since Ray keeps sockets in it.
    with tempfile.TemporaryDirectory(prefix="r", dir="/tmp") as folder:
        options = "-q", "-p", "no:cacheprovider", "--tb=short", "--durations=8", f"--basetemp={folder}/tests"
        done = clusters.apart([sys.executable, "-m", "pytest", *options, Path(__file__).with_name(file)], folder)
    print(done.stdout, done.stderr)
    return done.returncode == 0


def test_two_nodes_serve_sandboxes_and_survive_the_loss_of_a_node_and_of_a_driver():
    assert passes("checks_two_nodes.py")


@pytest.mark.slow
def test_a_real_head_without_token_auth_is_refused():
    assert passes("checks_open_head.py")


@pytest.mark.slow
def test_a_cluster_with_tls_is_used():
    assert passes("checks_tls.py")
