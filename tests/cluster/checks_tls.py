"""Run by test_on_ray.py, in namespaces with only loopback."""

from support import need
from support.clusters import HEAD, Ray
from support.processes import finish

from immure import Sandbox


def test_the_token_is_checked_over_tls_and_the_key_is_hidden(tmp_path, monkeypatch):
    key, certificate = str(tmp_path / "key"), str(tmp_path / "certificate")
    made = finish(
        *(need("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=ray.test"),
        *("-addext", f"subjectAltName=IP:{HEAD},IP:127.0.0.1,DNS:localhost", "-keyout", key, "-out", certificate),
    )
    assert made.returncode == 0, made.stderr
    rays = Ray(RAY_USE_TLS="1", RAY_TLS_SERVER_KEY=key, RAY_TLS_SERVER_CERT=certificate, RAY_TLS_CA_CERT=certificate)
    for name, value in rays.environment("driver").items():
        monkeypatch.setenv(name, value)
    from immure.cluster import Cluster  # Only now: Ray reads RAY_USE_TLS as it is imported.

    policy = {"files": {"read": [tmp_path]}}
    with Cluster(rays.address, node_paths=[tmp_path]) as cluster, cluster.sandbox(policy) as box:
        assert [box.run(["grep", "BEGIN", file]).exit_code == 0 for file in (certificate, key)] == [True, False]
    with Sandbox(policy) as local:
        assert local.run(["grep", "BEGIN", key]).exit_code == 0
