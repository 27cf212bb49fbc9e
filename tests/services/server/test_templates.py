"""Templates that tenants build, from an image in a registry on loopback that stands in for Docker Hub's mirror."""

import base64
import gzip
import json
import os
import re
import shutil
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from support import IMMURE, eventually, immure, need, record
from support.images import Image, busybox, file, hard_link, layer, symlink
from support.island import on_an_island
from support.processes import finish
from support.registry import Registry
from support.servers import Http
from support.serving import KEY, Server, new_key, toml

from immure import Policy
from immure.runtime import delegation
from immure.services.hosting.start_up import StartUp

BASE, HASH = "team/app:1", "ab" * 32
HERE = Path(__file__).parent
BUILD = HERE.parents[2] / "build"


@pytest.fixture(scope="module")
def mirror():
    with Registry(Image(busybox(), Env=["FROM_IMAGE=yes", "PATH=/bin"])) as running:
        yield running


@pytest.fixture(scope="module")
def server(mirror, tmp_path_factory):
    pytest.importorskip("uvicorn")
    folder = tmp_path_factory.mktemp("templates")
    with Server("--largest-file", "1M", folder=folder, IMMURE_REGISTRY_MIRROR=mirror.host) as running:
        yield running


def step(kind, *args, **more):
    return {"type": kind, "args": args, **more}


def copy(source, destination, *more):
    return step("COPY", source, destination, *more, filesHash=HASH)


class Build:
    def __init__(self, server, name, key=KEY, **fields):
        self.server, self.key = server, key
        answer = server.api("POST", "/v3/templates", {"name": name, **fields}, key)
        assert answer.status == 202, answer.body
        self.template, self.id = answer.json["templateID"], answer.json["buildID"]
        self.path = f"/templates/{self.template}/builds/{self.id}"

    def upload_url(self):
        url = urlsplit(self.server.api("GET", f"/templates/{self.template}/files/{HASH}", key=self.key).json["url"])
        return f"{url.path}?{url.query}"

    def upload(self, *members):
        assert self.server.ask("PUT", self.upload_url(), gzip.compress(layer(*members))).status == 200
        return self

    def start(self, *steps, **fields):
        base = {} if "fromTemplate" in fields else {"fromImage": BASE}
        return self.server.api("POST", f"/v2{self.path}", {"steps": steps, **base, **fields}, self.key)

    def status(self):
        answer = self.server.api("GET", f"{self.path}/status", key=self.key)
        assert answer.status == 200, answer.body
        return answer.json

    def run(self, *steps, **fields):
        answer = self.start(*steps, **fields)
        assert answer.status == 202, answer.body
        # Asking at the usual pace would cost more than the build does.
        eventually(lambda: time.sleep(0.1) or self.status()["status"] != "building", 60)
        return self.status()

    def succeed(self, *steps, **fields):
        ended = self.run(*steps, **fields)
        assert ended["status"] == "ready", ended
        return "\n".join(ended["logs"])

    def fail(self, *steps, **fields):
        return self.run(*steps, **fields)["reason"]["message"]

    def stall(self):
        assert self.start(step("RUN", f"echo begun; sleep 60 # {self.id}", "root")).status == 202
        eventually(lambda: "  | begun" in self.status()["logs"])
        return self


def creating(server, template, key=KEY):
    return server.api("POST", "/sandboxes", {"templateID": template}, key)


@pytest.mark.slow
def test_a_sandbox_has_the_templates_files_variables_user_folder_and_size(server):
    build = Build(server, "whole", memoryMB=256).upload(
        file("src/a.txt", "one"), file("src/deep/b.txt", "two"), symlink("src/link", "a.txt")
    )
    log = build.succeed(
        step("ENV", "GREETING", "hello $FROM_IMAGE", "PATH", "/opt/bin:$PATH", "TEXT", r"\d+ C:\\x \$5"),
        step("WORKDIR", "/srv/app"),
        copy("src/**", "."),
        copy("src/a.txt", "/etc/renamed", "root", "0600"),
        step("RUN", "echo made by $(whoami) | tee /made", "root"),
    )
    assert "  | made by root" in log
    box = server.create(templateID="whole")
    ran = box.run("echo $(whoami) $HOME $PWD $GREETING $PATH; cat /made link deep/b.txt; touch deep/new ~/new")
    assert ran.output == "user /home/user /srv/app hello yes /opt/bin:/bin\nmade by root\nonetwo"
    assert box.run('printf %s "$TEXT"').output == r"\d+ C:\\x $5"
    assert box.run("cat /etc/renamed").exit_code == 1
    assert box.described["memoryMB"] == 256
    entries = server.record(log.split("(task ")[1].split(")")[0])
    assert {"template.build", "image.load", "build.step", "image.build"} <= {each["operation"] for each in entries}


@pytest.mark.slow
def test_a_failure_names_its_step_and_leaves_the_tag_where_it_was(server):
    good = Build(server, "steady")
    good.succeed()
    reason = Build(server, "steady").run(step("ENV", "A", "b"), step("RUN", "echo why; exit 7", "root"))["reason"]
    assert reason["step"] == "2" and "7" in reason["message"] and "| why" in reason["message"]
    assert [each["buildID"] for each in server.api("GET", "/templates/steady/tags").json] == [good.id]
    Build(server, "broken").fail(copy("missing", "/x"))
    assert [server.api("GET", f"/templates/aliases/{name}").status for name in ("steady", "broken")] == [200, 404]


@pytest.mark.slow
def test_steps_are_cached_until_one_is_forced(server):
    def made(**more):
        steps = step("ENV", "A", "b", **more), step("RUN", "cat /proc/sys/kernel/random/uuid > /id", "root")
        Build(server, "cached").succeed(*steps)
        return server.create(templateID="cached").run("cat /id").output

    assert made() == made() != made(force=True)


@pytest.mark.slow
def test_tags_parents_listing_and_deleting(server):
    first = Build(server, "parent:v1", tags=["stable"])
    first.succeed(step("ENV", "KEPT", "yes"), step("USER", "root"), step("WORKDIR", "/kept"))
    assert creating(server, "parent").status == 404
    assert server.api("POST", "/templates/tags", {"target": "parent:v1", "tags": ["default"]}).status == 201
    assert server.api("DELETE", "/templates/tags", {"name": "parent", "tags": ["v1"]}).status == 204
    statuses = [creating(server, f"parent{tag}").status for tag in ("", ":stable", f":{first.id}", ":v1")]
    assert statuses == [201, 201, 201, 404]
    Build(server, "child").succeed(fromTemplate="parent")
    running = server.create(templateID="parent")
    assert server.api("DELETE", f"/templates/{first.template}").status == 204
    names = {name for each in server.api("GET", "/templates").json for name in each["names"]}
    assert "child" in names and "parent" not in names
    for box in (running, server.create(templateID="child")):
        assert box.run("echo $KEPT $(whoami) $PWD").output == "yes root /kept\n"


@pytest.mark.slow
def test_the_start_command_runs_in_each_sandbox(server):
    commands = {"startCmd": "echo $$ > /tmp/draft; mv /tmp/draft /tmp/pid; sleep 600", "readyCmd": "test -f /tmp/pid"}
    Build(server, "started").succeed(**commands)
    assert server.create(templateID="started").run("kill -0 $(cat /tmp/pid) && echo alive").output == "alive\n"
    reason = Build(server, "started").run(startCmd="echo no port; exit 3", readyCmd="false")["reason"]
    assert (reason["step"], reason["message"]) == ("finalize", "the start command ended with status 3: no port")


@pytest.mark.slow
def test_the_sdks_waits_in_an_image_that_lacks_their_programs(server):
    def listens(port):
        return f'[ -n "$(ss -Htuln sport = :{port})" ]'

    ready = f"{listens(5000)} && ! {listens(500)} && ss -tuln | grep :5000"
    Build(server, "port").succeed(startCmd="sleep 1; httpd -f -p 5000 -h /etc", readyCmd=ready)
    ran = server.create(templateID="port").run("command -v ss; wget -qO- http://127.0.0.1:5000/motd")
    assert ran.output == "from the image\n"
    assert "needs `curl`" in Build(server, "port").fail(startCmd="true", readyCmd="curl -s localhost | grep -q 200")


@pytest.mark.parametrize(
    ("start", "ready", "only_waits"),
    [
        ("tail -f /dev/null", "sleep 20", True),
        ("/bin/bash", "sleep 20", True),
        ("bash serve.sh", "sleep 20", False),
        ("sleep 5; serve", "sleep 20", False),
        ("sleep infinity", "sleep 1; touch /tmp/made", False),
        (None, "sleep 20", False),
    ],
)
def test_only_a_wait_for_nothing_is_dropped(start, ready, only_waits):
    assert StartUp(start, ready).only_waits == only_waits


@pytest.mark.slow
def test_a_cmd_that_only_keeps_a_container_alive_delays_nothing(server):
    Build(server, "idle").succeed(startCmd="tail -f /dev/null", readyCmd="sleep 200")
    assert creating(server, "idle").status == 201


def test_an_upload_needs_its_signed_url_and_a_waiting_build(server):
    build, archive = Build(server, "uploaded"), layer(file("a", "text"))
    url = build.upload_url()
    for forged in (url.replace(HASH, "cd" * 32), url.replace("expires=", "expires=1"), url[:-1]):
        assert server.ask("PUT", forged, archive).status == 401
    assert server.ask("PUT", url, content_length=str(2 << 20)).status == 413
    assert server.ask("PUT", url, archive).status == 200
    build.succeed(copy("a", "/a"))
    assert server.ask("PUT", url, archive).status == 409


def test_a_hostile_archive_reaches_nothing_of_the_hosts(server, tmp_path):
    (secret := tmp_path / "secret").write_text("dummy")
    assert "`..`" in Build(server, "hostile").upload(file(f"../../../..{tmp_path}/out", "x")).fail(copy(".", "/"))
    assert Build(server, "hostile").upload(hard_link("stolen", str(secret))).fail(copy(".", "/"))
    Build(server, "hostile").upload(symlink("way", str(tmp_path)), file("way/out", "x")).run(copy(".", "/"))
    assert os.listdir(tmp_path) == ["secret"]
    Build(server, "hostile").upload(symlink("stolen", str(secret)), file("own", "x")).succeed(copy(".", "/own-files/"))
    assert server.create(templateID="hostile").run("cd /own-files; cat own stolen 2>/dev/null").output == "x"


@pytest.mark.parametrize("name", ["", "a/b", "../x", "app:", ":tag", "base"])
def test_a_bad_name_is_refused(server, name):
    assert server.api("POST", "/v3/templates", {"name": name}).status == 400


def test_tenants_share_no_name_upload_log_or_cached_step(server):
    other = immure("serve", "keys", "add", "other", env=server.env).stdout.strip()
    steps = copy("a", "/a"), step("RUN", "true", "root")
    mine = Build(server, "app").upload(file("a", "mine"))
    mine.succeed(*steps)
    for path in ("/templates/aliases/app", f"/templates/{mine.template}", f"{mine.path}/status"):
        assert [server.api("GET", path, key=key).status for key in (KEY, other)] == [200, 404]
    assert creating(server, mine.template, other).status == 404
    assert server.api("DELETE", "/templates/app", key=other).status == 404
    assert Build(server, "app", other).start(fromTemplate=mine.template).status == 404
    assert "not uploaded" in Build(server, "app", other).fail(*steps)
    assert "cached" not in Build(server, "app", other).upload(file("a", "theirs")).succeed(*steps)
    assert server.create(other, templateID="app").run("cat /a").output == "theirs"
    assert "cached" in Build(server, "app").succeed(*steps)


def test_a_tenant_has_none_of_the_operators_images_or_logins(serve, tmp_path):
    def needing_a_login(path, authorization):
        allowed = {f"Basic {base64.b64encode(each).decode()}" for each in (b"operator:dummy", b"tenant:dummy")}
        return None if authorization in allowed else (401, {"WWW-Authenticate": "Basic"}, b"")

    private = Image(busybox())
    claiming = Image(
        layer(file("other")), diff_ids=json.loads(private.blobs[private.config["digest"]])["rootfs"]["diff_ids"]
    )
    with Registry(private, needing_a_login) as registry, Registry(claiming) as own, Registry(private) as closed:
        login = {"IMMURE_REGISTRY_AUTH": f"{registry.host}=operator:dummy"}
        assert finish(*IMMURE, "image", "pull", registry.name, env=os.environ | login).returncode == 0
        (tmp_path / "Dockerfile").write_text("FROM scratch\nCOPY Dockerfile /\n")
        built = immure("image", "build", tmp_path, "-t", f"{closed.host}/built:1").stdout.strip()
        assert immure("image", "pull", closed.name).returncode == 0
        closed.seen.clear()
        server = serve(IMMURE_PRIVATE_REGISTRIES=f"{registry.host} {own.host}", **login)
        refusals = {
            registry.name: "no login for it was sent",
            own.name: "digest",
            closed.name: "is not public",
            f"{closed.host}/built:1": "is not public",
            f"immure.invalid/built@{built}": "no registry has it",
        }
        for image, reason in refusals.items():
            assert reason in Build(server, "app").fail(fromImage=image)
        assert not closed.seen
        assert Build(server, "app").start(fromImage=private.write(tmp_path / "layout")).status == 400
        tenants = {"type": "registry", "username": "tenant", "password": "dummy"}
        Build(server, "app").succeed(fromImage=registry.name, fromImageRegistry=tenants)


@pytest.mark.slow
def test_a_build_keeps_to_the_ceiling_and_the_quotas(serve, mirror, tmp_path):
    grant = {"host": "granted.test", "ports": [mirror.server_port], "address": "127.0.0.1"}
    ceiling = toml(tmp_path, "ceiling", grant, more='[limits]\nmemory = "256M"\n')
    key = new_key("small", "--ceiling", ceiling, "--sandboxes", "1", "--disk", "12M")
    server = serve(IMMURE_REGISTRY_MIRROR=mirror.host)

    def fetch(host):
        return step("RUN", f"wget -qO- http://{host}:{mirror.server_port}/1", "root")

    assert Build(server, "app", key, memoryMB=512).start().status == 403
    Build(server, "app", key).succeed(fetch("granted.test"))
    assert "other.test" in Build(server, "app", key).fail(fetch("other.test"))
    Build(server, "stalled", key).stall()
    assert (creating(server, "app", key).status, Build(server, "app", key).start().status) == (429, 429)
    assert server.api("DELETE", "/templates/stalled", key=key).status == 204
    filling = step("RUN", "head -c 6000000 /dev/urandom > /big", "root", force=True)
    Build(server, "first", key).succeed(filling)
    assert "disk" in Build(server, "second", key).fail(filling)
    for name in ("first", "second"):
        assert server.api("DELETE", f"/templates/{name}", key=key).status == 204
    Build(server, "second", key).succeed(filling)


@pytest.mark.slow
def test_a_sandbox_has_the_labels_of_what_its_build_read(serve, mirror, tmp_path):
    with Http() as private, Http() as outside:
        policy = toml(tmp_path, "policy", private.grant("private.test", labels=["private"]), outside.grant("out.test"))
        server = serve("-p", policy, IMMURE_REGISTRY_MIRROR=mirror.host)
        reading = step("RUN", f"wget -O /read {private.url('private.test')}", "root")
        Build(server, "clean").succeed()
        Build(server, "read").succeed(reading)
        assert "cached" in Build(server, "cached").succeed(reading)
        Build(server, "child").succeed(fromTemplate="read")
        for name in ("clean", "read", "cached", "child"):
            server.create(templateID=name).run(f"wget -O - {outside.url('out.test', '/' + name)}")
        assert [each.target for each in outside.requests] == ["/clean"]


@pytest.mark.slow
def test_no_built_template_gets_past_a_ceilings_user(serve, mirror, tmp_path):
    key = new_key("bound", "--ceiling", toml(tmp_path, "ceiling"))
    server = serve(IMMURE_REGISTRY_MIRROR=mirror.host)
    Build(server, "earlier", key).succeed(step("USER", "root"))
    box = server.create(key, templateID="earlier")
    assert box.run("whoami").output == "root\n"
    assert server.api("POST", f"/sandboxes/{box.id}/pause", {"memory": False}, key).status == 204
    toml(tmp_path, "ceiling", more=f'image = "{BASE}"\nuser = "app"')
    assert server.create(key).run("whoami").output == "app\n"
    assert creating(server, "earlier", key).status == 403
    assert server.api("POST", f"/sandboxes/{box.id}/connect", {}, key).status == 403
    for base in ({"fromImage": BASE}, {"fromTemplate": "base"}, {"fromTemplate": "earlier"}):
        assert Build(server, "later", key).start(**base).status == 403


def test_a_sites_ceiling_refuses_builds_by_name(tmp_path, monkeypatch):
    pytest.importorskip("starlette")
    from immure.services.hosting.template_builds import policy_for_building
    from immure.services.web import Refusal

    monkeypatch.setattr(delegation, "CEILING", str(tmp_path / "ceiling.toml"))
    assert policy_for_building(Policy(), delegation.Tenant("ci")).image
    toml(tmp_path, "ceiling")
    with pytest.raises(Refusal, match="the site's ceiling allows no image"):
        policy_for_building(Policy(), delegation.Tenant("ci"))


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_templates_outlast_the_server_and_pruning(serve, mirror, ending):
    server = serve(IMMURE_REGISTRY_MIRROR=mirror.host)
    kept = Build(server, "kept")
    log = kept.succeed(step("RUN", "echo here > /file", "root"))
    cut_short = Build(server, "kept").stall()
    getattr(server.process, ending)()
    server.process.wait(60)
    assert "a template of the server's needs it" in immure("image", "prune").stderr
    kept.server = cut_short.server = server = serve()
    assert "\n".join(kept.status()["logs"]) == log
    assert "the server" in cut_short.status()["reason"]["message"]
    box = server.create(templateID="kept")
    assert box.run("cat /file").output == "here\n"
    assert [server.api("DELETE", path).status for path in (f"/sandboxes/{box.id}", "/templates/kept")] == [204, 204]
    assert not immure("image", "list", "--json").stdout


@pytest.mark.slow
def test_a_waiting_build_can_be_deleted_and_a_revoked_keys_builds_stop(serve, mirror):
    key = new_key("busy")
    server = serve(IMMURE_REGISTRY_MIRROR=mirror.host)
    logs = [Build(server, name, key).stall().status()["logs"][0] for name in ("one", "two")]
    waiting = Build(server, "three", key)
    assert waiting.start().status == 202
    Build(server, "of-another-key").succeed()
    assert (waiting.status()["status"], waiting.status()["logs"]) == ("building", [])
    assert server.api("DELETE", "/templates/three", key=key).status == 204
    immure("serve", "keys", "revoke", "busy")
    for task in (log.split("(task ")[1].rstrip(")") for log in logs):
        eventually(lambda task=task: "task.stop" in {each["operation"] for each in record(task)})
    server.stop()
    serve()
    assert not list(Path(os.environ["IMMURE_HOME"]).glob("server-templates/busy-*/*/*"))


def with_host_programs(*names):
    """Return a layer with some of this machine's programs in /usr/bin, and the libraries that they need."""
    programs = {f"usr/bin/{name}": need(name) for name in names}
    needed = re.findall(r"(/\S+) \(0x", finish(need("ldd"), *programs.values()).stdout)
    found = programs | {path.lstrip("/"): path for path in needed}
    return layer(*(file(name, Path(path).read_bytes(), mode=0o755) for name, path in found.items()))


@pytest.fixture(scope="module")
def with_bash():
    return Image(
        busybox(), with_host_programs("bash", "setpriv", "getent"), layer(symlink("bin/bash", "/usr/bin/bash"))
    )


@pytest.mark.slow
def test_user_has_sudo_and_a_login_shell_keeps_the_path(serve, with_bash):
    profile = file("profile", "PATH=/bin\nfor each in /etc/profile.d/*.sh; do . $each; done\n")
    with Registry(with_bash) as mirror:
        server = serve(IMMURE_REGISTRY_MIRROR=mirror.host)
        steps = copy("profile", "/etc/"), step("ENV", "PATH", "/opt:/usr/bin:/bin"), step("RUN", "sudo touch /by-sudo")
        Build(server, "app").upload(profile).succeed(*steps)
    box = server.create(templateID="app")
    assert box.run("touch /by-user").exit_code == 1
    ran = box.run("stat -c %U /by-sudo; sudo -u app whoami; sudo A=b sh -c 'echo $A'; bash -l -c 'echo $PATH'")
    assert ran.output == "root\napp\nb\n/opt:/usr/bin:/bin\n"
    assert "denied" in box.run("sudo -u app sudo whoami").output


@pytest.mark.slow
@pytest.mark.parametrize("sdk", ["python-newest", "python-2.45", "python-2.31", "node-newest", "node-2.45"])
@pytest.mark.skipif(not (BUILD / "sdks").is_dir(), reason="needs `make sdks`")
@on_an_island
def test_the_sdks_build_a_template(sdk, serve, with_bash, tmp_path):
    (tmp_path / "context/notes").mkdir(parents=True)
    (tmp_path / "context/notes/a.txt").write_text("copied")
    command = sys.executable, HERE / "checks_templates.py"
    if sdk.startswith("node"):
        command = shutil.which("node", path=BUILD / "node/bin") or need("node"), HERE / "checks_templates.mjs"
    with Registry(with_bash) as mirror:
        variables = dict.fromkeys(("SDKS", "PYTHONPATH"), str(BUILD / "sdks" / sdk))
        variables |= serve(IMMURE_REGISTRY_MIRROR=mirror.host).variables
        done = finish(*command, tmp_path / "context", env=os.environ | variables)
    assert done.stdout == "the template user copied up\n", done.stderr
