"""Layouts, archives and registries, and the digests that hold each together."""

import base64
import gzip
import json
import os
import subprocess

import pytest
from support import need
from support.images import Image, digest, file, layer, symlink
from support.registry import Registry
from support.servers import Authority

from immure import ImmureError
from immure.images import registry
from immure.images.formats import BadImage

ELSEWHERE = {"os": "linux", "architecture": "s390x"}
BASIC = f"Basic {base64.b64encode(b'me:dummy-password').decode()}"


def saying(text, **options):
    return Image(layer(file("note", text)), **options)


def note(root):
    return (root / "note").read_text()


def test_a_layout_gives_the_image_with_the_tag_or_the_digest(tmp_path, pull):
    first = saying("one")
    assert note(pull(first.write(tmp_path, "a").removesuffix(":a"))) == "one"
    assert note(pull(saying("two").write(tmp_path, "b"))) == "two"
    assert note(pull(f"oci:{tmp_path}@{first.digest}")) == "one"
    for name, problem in ((tmp_path, "several images"), (f"{tmp_path}:c", "no such image")):
        with pytest.raises(ImmureError, match=f"{problem}.*tags are a, b"):
            pull(str(name))


def test_an_index_gives_this_machines_platform(tmp_path, pull):
    assert note(pull(saying("ours").beside(saying("theirs", platform=ELSEWHERE)).write(tmp_path))) == "ours"
    for image in (saying("x", platform=ELSEWHERE), saying("x", platform=ELSEWHERE).beside()):
        with pytest.raises(ImmureError, match="for linux/s390x"):
            pull(image.write(tmp_path))


@pytest.mark.parametrize("part", range(4), ids=["configuration", "layer", "manifest", "index"])
def test_a_changed_part_is_refused(tmp_path, pull, part):
    image = saying("true", compress=bytes).beside()
    name = list(image.blobs)[part]
    true = image.blobs[name]
    image.blobs[name] = true.replace(b"true", b"evil") if part == 1 else true + b" "
    with pytest.raises(ImmureError, match=f"should have the digest {name}"):
        pull(image.write(tmp_path))
    image.blobs[name] = true
    assert note(pull(image.write(tmp_path))) == "true"


def test_other_layers_cannot_take_an_images_place_in_the_cache(tmp_path, pull):
    true = layer(file("note", "true"))
    forged = saying("evil", diff_ids=[digest(true)])
    assert forged.config == Image(true).config
    with pytest.raises(ImmureError, match="should have the digest"):
        pull(forged.write(tmp_path))
    assert note(pull(Image(true).write(tmp_path))) == "true"


@pytest.mark.parametrize("index", ["", "[]", '{"manifests": [{"digest": "sha256:../../x", "size": 1}]}', "{}"])
def test_a_malformed_index_is_an_error(tmp_path, pull, index):
    (tmp_path / "index.json").write_text(index)
    with pytest.raises(ImmureError, match=r"malformed|no such image"):
        pull(str(tmp_path))


def test_a_layout_is_read_only_from_its_own_plain_files(tmp_path, pull):
    image = saying("x")
    name, blob = image.write(tmp_path / "layout"), tmp_path / "layout/blobs" / image.digest.replace(":", "/")
    blob.symlink_to(blob.rename(tmp_path / "moved"))
    with pytest.raises(ImmureError, match="leads out"):
        pull(name)
    blob.unlink()
    os.mkfifo(blob)
    with pytest.raises(ImmureError, match="not a plain file"):
        pull(name)


@pytest.mark.parametrize("compress", [bytes, gzip.compress], ids=["plain", "gzip"])
def test_the_older_docker_save_is_read_and_checked(tmp_path, pull, compress):
    content = layer(file("note", "saved"))
    image = Image(content, content)
    listed = [{"Config": "c.json", "RepoTags": ["example.com/app:1"], "Layers": ["a/layer.tar", "b/layer.tar"]}]
    rest = [file("c.json", image.blobs[image.config["digest"]]), file("manifest.json", json.dumps(listed))]
    rest.append(symlink("b/layer.tar", "../a/layer.tar"))
    saved = tmp_path / "saved.tar"
    saved.write_bytes(compress(layer(file("a/layer.tar", content.replace(b"saved", b"wrong")), *rest)))
    with pytest.raises(ImmureError, match="should have the digest"):
        pull(f"docker-archive:{saved}")
    saved.write_bytes(compress(layer(file("a/layer.tar", content), *rest)))
    assert note(pull(f"docker-archive:{saved}:example.com/app:1")) == "saved"


@pytest.mark.parametrize("kind", ["docker-archive", "oci-archive"])
def test_what_umoci_and_skopeo_write_is_read(tmp_path, pull, kind):
    (tmp_path / "note").write_text("real")
    umoci = need("umoci")
    for command in (
        [umoci, "init", "--layout", "layout"],
        [umoci, "new", "--image", "layout:1"],
        [umoci, "insert", "--rootless", "--image", "layout:1", "note", "/note"],
        [need("skopeo"), "--insecure-policy", "copy", "oci:layout:1", f"{kind}:saved.tar"],
    ):
        subprocess.run(command, check=True, capture_output=True)
    assert note(pull(f"{kind}:{tmp_path}/saved.tar")) == "real"


def test_a_tag_is_asked_for_once_until_it_is_refreshed(pull):
    with Registry(saying("old").beside(saying("x", platform=ELSEWHERE))) as server:
        assert note(pull(server.name)) == "old"
        server.image, server.seen = saying("new"), []
        assert note(pull(server.name)) == "old" and not server.seen
        assert note(pull(server.name, refresh=True)) == note(pull(server.name)) == "new"


def test_a_registry_cannot_swap_what_a_digest_names(pull):
    true, evil = saying("true"), saying("evil")
    evil.blobs[true.digest] = evil.blobs[evil.digest]
    with Registry(evil) as server:
        with pytest.raises(ImmureError, match="should have the digest"):
            pull(f"{server.name}@{true.digest}")
        server.image = true
        assert note(pull(f"{server.name}@{true.digest}")) == "true"


@pytest.mark.parametrize("change", [lambda data: data[:-1], lambda data: data + bytes(1 << 20)], ids=["short", "long"])
def test_a_layer_has_the_size_that_its_manifest_says(pull, change):
    image = saying("x")
    image.blobs[image.layers[0]["digest"]] = change(image.blobs[image.layers[0]["digest"]])
    with Registry(image) as server, pytest.raises(ImmureError, match="bytes that its manifest says"):
        pull(server.name)


@pytest.mark.parametrize("login", [None, BASIC], ids=["anonymous", "with a password"])
def test_a_token_is_fetched_and_does_not_follow_a_redirect(pull, monkeypatch, login):
    def guard(path, authorization):
        if path.startswith("/token?service=test&scope=repository%3Ateam%2Fapp%3Apull"):
            return (200, {}, b'{"token": "dummy-token"}') if authorization == login else (401, {}, b"")
        if authorization != "Bearer dummy-token":
            return 401, {"WWW-Authenticate": f'Bearer realm="{server.url}/token",service="test"'}, b""
        return (307, {"Location": storage.url + path}, b"") if "/blobs/" in path else None

    image = saying("guarded")
    with Registry(image) as storage, Registry(image, guard) as server:
        owner = server.host if login else "other.test"
        monkeypatch.setenv(registry.CREDENTIALS, f"{owner}=me:dummy-password")
        assert note(pull(server.name)) == "guarded"
    assert [authorization for _, authorization in storage.seen] == [None, None]


def test_only_the_registry_itself_can_ask_for_the_password(pull, monkeypatch):
    def demand(_, authorization):
        return None if authorization == BASIC else (401, {"WWW-Authenticate": 'Basic realm="x"'}, b"")

    def lure(*_):
        return 401, {"WWW-Authenticate": f'Bearer realm="{other.url}/token"'}, b""

    with Registry(saying("x"), lure) as other, Registry(saying("x")) as server:
        monkeypatch.setenv(registry.CREDENTIALS, f"{server.host}=me:dummy-password")
        server.before = lambda path, _: (302, {"Location": other.url + path}, b"")
        with pytest.raises(ImmureError, match="wants credentials"):
            pull(server.name)
        assert [authorization for _, authorization in other.seen] == [None]
        server.before = demand
        assert note(pull(server.name)) == "x"


def test_endless_redirects_end(pull):
    with Registry(saying("x"), lambda path, _: (302, {"Location": path}, b"")) as server:  # noqa: SIM117
        with pytest.raises(ImmureError, match="redirects too often"):
            pull(server.name)


def test_a_certificate_is_checked_even_on_loopback(tmp_path, pull, monkeypatch):
    authority = Authority(tmp_path)
    with Registry(saying("secure"), tls=authority.context("127.0.0.1")) as server:
        with pytest.raises(ImmureError, match="CERTIFICATE_VERIFY_FAILED"):
            pull(server.name)
        monkeypatch.setenv("SSL_CERT_FILE", authority.path)
        assert note(pull(server.name)) == "secure"


@pytest.mark.parametrize(
    ("url", "origin", "is_permitted"),
    [
        ("https://cdn.example.com/x", "https://registry.test", True),
        ("http://localhost:1/x", "http://127.0.0.1:2", True),
        ("http://[::1]:1/x", "http://127.0.0.1:2", True),
        ("http://cdn.example.com/x", "https://registry.test", False),
        ("http://cdn.example.com/x", "http://127.0.0.1:2", False),
        ("http://localhost.example.com/x", "http://127.0.0.1:2", False),
        ("http://127.0.0.1/x", "https://registry.test", False),
        ("https://localhost/x", "https://registry.test", False),
        ("http://example.com@127.0.0.1/x", "http://127.0.0.1:2", False),
        ("file://localhost/x", "http://127.0.0.1:2", False),
        ("", "https://registry.test", False),
    ],
)
def test_where_a_registry_may_lead(url, origin, is_permitted):
    if is_permitted:
        registry.require_permitted(url, origin)
    else:
        with pytest.raises(BadImage):
            registry.require_permitted(url, origin)
