"""A Dockerfile gets no more than an agent does, and nothing of the caller's ends up in its image."""

import os
from pathlib import Path

import pytest
from support import images, immure, record
from support.registry import Registry
from support.servers import Http

from immure import BuildFailed, Denied, ImmureError, Sandbox, build_image


@pytest.fixture
def server():
    with Http() as running:
        yield running


def test_the_network_is_only_what_is_granted_whatever_is_cached(build, server):
    text, policy = f"RUN wget -qO /got {server.url('files.test')}", {"network": [server.grant("files.test")]}
    assert build.files(build(text, policy=policy))["/got"][3] == b"hello\n"
    with pytest.raises(BuildFailed, match=r"--allow files\.test"):
        build(text)
    with pytest.raises(BuildFailed):
        build(text.replace("RUN", "RUN --network=none"), policy=policy)
    assert len(server.requests) == 1


def test_add_fetches_through_the_gate_and_checks_the_digest(build, server):
    url, policy = server.url("files.test", "/a%20b"), {"network": [server.grant("files.test")]}
    with pytest.raises(BuildFailed, match=r"--allow files\.test"):
        build(f"ADD {url} /")
    assert server.requests == []
    checked = f"ADD --checksum={images.digest(b'one')} {url} /"
    for content in (b"one", b"two"):
        server.answer = lambda _, content=content: content
        assert build.files(build(f"ADD {url} /in/", policy=policy))["/in/a b"] == (0, 0, 0o600, content)
    with pytest.raises(BuildFailed, match="--checksum says"):
        build(checked, policy=policy)
    server.answer = lambda request: b"one" if request.target == "/moved" else (302, {"Location": "/moved"}, b"")
    assert build.files(build(checked, policy=policy))["/a b"][3] == b"one"
    server.answer = lambda _: (302, {"Location": server.url("other.test")}, b"")
    with pytest.raises(BuildFailed, match=r"denied other\.test"):
        build(f"ADD {url} /", policy=policy)


def test_a_cached_step_gives_the_labels_that_it_took(build, server):
    policy = {"network": [server.grant("files.test", labels=["private"])]}
    for cached in ([False], [True]):
        made = build(f"RUN wget -qO /got {server.url('files.test')}", policy=policy)
        assert build.cached == cached
        assert [each["resource"] for each in record(made.task) if each["operation"] == "label.add"] == ["private"]


@pytest.mark.slow
def test_a_step_that_was_allowed_more_meanwhile_is_not_kept(build, server):
    def allow(line):
        if line == "  | ready":
            assert immure("allow", "last", f"127.0.0.1:{server.port}").returncode == 0

    build.write(f"RUN echo ready; until wget -qO /got {server.url('127.0.0.1')}; do sleep 0.05; done")
    build_image(build.folder, log=allow)
    with pytest.raises(BuildFailed, match="time"):
        build_image(build.folder, policy={"limits": {"time": "1s"}})


def test_a_granted_file_is_neither_stale_nor_given_to_another_policy(build, tmp_path):
    (shown := tmp_path / "shown").mkdir()
    text, policy = f"RUN cat {shown}/a > /a", {"files": {"read": [str(shown)]}}
    for content, cached in (("1", False), ("1", True), ("22", False)):
        if not cached:
            (shown / "a").write_text(content)
        files = build.files(build(text, policy=policy))
        assert (files["/a"][3], build.cached) == (content.encode(), [cached])
    assert str(shown.parent) not in files
    with pytest.raises(BuildFailed, match="No such file"):
        build(text)


def test_nothing_of_the_callers_or_the_tasks_is_in_the_image(build, server, monkeypatch):
    for name in ("TOKEN", "TZ", "https_proxy"):
        monkeypatch.setenv(name, "http://127.0.0.1:1/dummy-value-of-the-callers")
    policy = {"secrets": {"TOKEN": {"from": "env:TOKEN"}}, "network": [server.grant("files.test", secret="TOKEN")]}
    text = 'RUN test -n "$TOKEN" && echo $TZ $https_proxy $(cat /etc/gitconfig ~/.gitconfig) > /seen'
    made = build(text, policy=policy)
    assert build.files(made) == build.files(build("")) | {"/seen": (0, 0, 0o644, b"\n")}
    with Sandbox({"image": made.name}) as box:
        assert box.run("echo $TOKEN $SSL_CERT_FILE").text == "\n"
    with pytest.raises(ImmureError, match="TOKEN"):
        build("ARG A\nFROM base\nARG A\nENV A=$A", policy=policy, args={"A": os.environ["TOKEN"]})
    for command, problem in (
        ("echo $TOKEN > /kept", "placeholder of TOKEN in /kept"),
        ("cp $SSL_CERT_FILE /kept", "certificate authority in /kept"),
        ("echo more >> /etc/ssl/certs/ca-certificates.crt", "wrote to the bundle"),
    ):
        with pytest.raises(BuildFailed, match=problem):
            build(f"RUN {command}", policy=policy)


def test_a_step_gets_only_the_settings_that_name_a_granted_host_and_the_image_gets_none(build, server, monkeypatch):
    (settings := Path.home() / ".config/pip/pip.conf").parent.mkdir(parents=True, exist_ok=True)
    monkeypatch.setenv("NPM_CONFIG_REGISTRY", "https://other.test/")
    text = "RUN echo $NPM_CONFIG_REGISTRY $(cat ~/.config/pip/pip.conf) > /seen"
    policy = {"network": [server.grant("files.test")]}
    for path in ("one", "two"):
        settings.write_text(f"[global]\nindex-url = https://me:dummy-password@files.test/{path}\n")
        files = build.files(build(text, policy=policy))
        assert files.pop("/seen")[3] == f"[global] index-url = https://files.test/{path}\n".encode()
        assert files == build.files(build(""))
    assert build.files(build(text, policy=policy | {"files": {"settings": False}}))["/seen"][3] == b"\n"


def test_credential_files_and_hidden_paths_stay_out(build):
    context = {".env": "API_KEY=dummy-0123456789abcdef\n", "notes/a": "", "b": "", "immure.toml": "not a policy"}
    policy = {"files": {"hide": [str(build.folder / "notes")]}}

    def copied(**options):
        files = build.files(build("COPY . /app", context, policy=policy, **options))
        return {path for path in ("/app/.env", "/app/notes/a", "/app/b") if path in files}

    assert copied() == {"/app/b"}
    assert any(each["operation"] == "notice.withheld" and ".env" in each["message"] for each in record())
    assert copied(secrets=True) == {"/app/b", "/app/.env"}
    with pytest.raises(BuildFailed, match="--copy-secrets"):
        build("COPY .env /")


def test_no_link_or_archive_leads_to_the_host(build, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "secret").write_text("dummy")
    archive = images.layer(images.symlink("up", outside), images.file("up/from-archive", "x"))
    text = f"RUN ln -s {outside} /planted && mkdir -p {outside}\nCOPY a /planted/\nADD archive /"
    files = build.files(build(text, {"a": "", "archive": archive}))
    assert {f"{outside}/a", f"{outside}/from-archive"} <= files.keys()
    for text, content in (
        (f"FROM base AS a\nRUN ln -s {outside} /planted\nFROM base\nCOPY --from=a /planted/secret /", b""),
        ("COPY ../outside/secret /", b""),
        ("ADD archive /", images.layer(images.file("../../escaped"))),
        ("ADD archive /", images.layer(images.hard_link("taken", outside / "secret"))),
    ):
        with pytest.raises(BuildFailed):
            build(text, {"archive": content})
    assert [path.name for path in outside.iterdir()] == ["secret"]


def test_an_image_comes_from_no_host_path(build, base_layout):
    with pytest.raises(ImmureError, match="path on the host"):
        build(f"FROM {base_layout}")


def test_a_registry_on_loopback_needs_no_grant_and_is_asked_only_once_the_gate_allows(build, tmp_path):
    (rules := tmp_path / "rules.cedar").write_text('forbid(principal, action == Action::"image.load", resource);')
    answers = {"/v2/": (200, {"Docker-Distribution-API-Version": "registry/2.0"}, b"{}")}
    with Registry(images.Image(images.layer(images.file("note", "pulled"))), lambda path, _: answers.get(path)) as near:
        with pytest.raises(Denied):
            build(f"FROM {near.name}", policy={"rules": [str(rules)]})
        assert near.seen == []
        assert build.files(build(f"FROM {near.name}"))["/note"][3] == b"pulled"


def test_limits_bound_commands_and_copies(build):
    build("COPY big /", {"big": bytes(2 << 20), "part": bytes(600 << 10)})
    for text in ("COPY big /other", "RUN truncate -s 64M /sparse", "COPY part /a\nCOPY part /b"):
        with pytest.raises(BuildFailed, match="disk limit"):
            build(text, policy={"limits": {"disk": "1M"}})
