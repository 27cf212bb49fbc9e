"""Run by test_on_ray.py, in namespaces with only loopback."""

import pytest
from support.clusters import Ray

from immure import HostUnsupported


def test_an_open_head_is_refused_even_over_a_connection_that_the_caller_made(monkeypatch):
    rays = Ray(RAY_AUTH_MODE="disabled")
    for name, value in rays.environment("driver").items():
        monkeypatch.setenv(name, value)
    import ray  # Only now: it reads RAY_AUTH_MODE as it is imported.

    from immure.cluster import Cluster

    with pytest.raises(HostUnsupported, match="does not demand a token"):
        Cluster(rays.address)
    assert not ray.is_initialized()
    ray.init(address=rays.address)  # The control: Ray itself is content.
    try:
        with pytest.raises(HostUnsupported, match="does not demand a token"):
            Cluster()
        assert ray.is_initialized() and not rays.actors()
    finally:
        ray.shutdown()
