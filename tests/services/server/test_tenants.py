"""What a tenant gets, and what is kept from it."""

import pytest
from support import images, immure, need
from support.processes import Sleeper
from support.profiles import write_profile
from support.servers import Http
from support.serving import KEY, fetching, new_key, toml


def test_another_tenants_sandbox_cannot_be_told_from_none(serve):
    server, other, sleeper = serve(), new_key("other"), Sleeper()
    mine, theirs = server.create(), server.create(other)
    mine.run(f"echo mine > note; {sleeper.daemon}")
    routes = [("GET", ""), ("POST", "/connect"), ("POST", "/pause"), ("POST", "/timeout"), ("PUT", "/network")]
    for method, path in [*routes, ("DELETE", "")]:
        asked = [server.api(method, f"/sandboxes/{name}{path}", {"timeout": 1}, other) for name in (mine.id, "0" * 16)]
        assert {(each.status, each.body) for each in asked} == {(404, asked[1].body)}
    assert [each["sandboxID"] for each in server.api("GET", "/v2/sandboxes", key=other).json] == [theirs.id]
    asked = [theirs.ask("GET", "/files?path=note", e2b_sandbox_id=name) for name in (mine.id, "0" * 16)]
    assert {(each.status, each.body) for each in asked} == {(502, asked[1].body)}
    assert server.ask("GET", "/files?path=note", e2b_sandbox_id=mine.id, x_api_key=KEY).status == 401
    looking = "cat note; cat /proc/*/cmdline"
    assert [("mine" in seen, "sleep" in seen) for seen in (mine.run(looking).output, theirs.run(looking).output)] == [
        (True, True),
        (False, False),
    ]


def test_a_tenant_is_user_in_its_home_and_not_the_operator(serve):
    need("git")
    ran = serve().create().run("whoami; echo $HOME $PWD; git config user.email; env | grep -c _KEY")
    assert ran.output.split() == ["user", "/home/user", "/home/user", "0"]


def test_a_kept_home_is_each_keys_own(serve, tmp_path):
    server, other = serve("-p", toml(tmp_path, "policy", more="[files]\nhome = 'work'")), new_key("other")
    server.create().run("echo kept > note")
    assert [server.create(key).run("cat note").exit_code for key in (KEY, other)] == [0, 1]
    server.create(other).run("echo kept > note")
    immure("serve", "keys", "revoke", "other")
    assert server.create(new_key("other")).run("cat note").exit_code == 1


def test_a_template_must_lie_within_the_keys_ceiling(serve, tmp_path):
    need("curl")
    (templates := tmp_path / "templates").mkdir()
    (tmp_path / "token").write_text("dummy-secret-value")
    with Http() as site:
        grant, secret = site.grant("api.test"), f"[secrets.TOKEN]\nfrom = 'file:{tmp_path}/token'"
        toml(templates, "web", grant)
        toml(templates, "reads", more=f"[files]\nread = ['{tmp_path}']")
        toml(templates, "lent", grant | {"secret": "TOKEN"}, more=secret)
        ceiling = toml(tmp_path, "ceiling", grant | {"allow": ["GET /open"]}, more="[limits]\nmemory = '128M'")
        server, bounded = serve("--templates", templates), new_key("bounded", "--ceiling", ceiling)
        closed = new_key("closed", "--ceiling", toml(tmp_path, "closed"))

        def status(key, **fields):
            return server.api("POST", "/sandboxes", fields, key).status

        assert [status(key, templateID="web") for key in (KEY, bounded, closed)] == [201, 201, 403]
        assert [status(key, templateID=name) for key in (KEY, bounded) for name in ("reads", "lent")] == [
            201,
            201,
            403,
            403,
        ]
        assert [status(bounded, memoryMB=size) for size in (128, 129)] == [201, 403]
        assert [status(KEY, templateID=name) for name in ("../ceiling", "none")] == [404, 404]
        boxes = [server.create(key, templateID="web") for key in (KEY, bounded)]
        got = [box.run(fetching(site.url("api.test", path))).exit_code for box in boxes for path in ("/open", "/shut")]
        assert got == [0, 0, 0, 22]
        assert (boxes[1].described["memoryMB"], "key_ceiling" in server.record(boxes[1].id)[0]) == (128, True)


def test_a_request_can_narrow_the_network_and_never_widen_it(serve, tmp_path):
    need("curl")
    with Http() as site:
        server = serve("-p", toml(tmp_path, "policy", site.grant("*.site.test")))

        def reached(box):
            return [name for name in "ab" if box.run(fetching(site.url(f"{name}.site.test"))).exit_code == 0]

        def only(*hosts):
            return {"allowOut": hosts, "denyOut": ["0.0.0.0/0"]}

        whole, part = server.create(allow_internet_access=True), server.create(network=only("a.site.test"))
        assert [reached(box) for box in (whole, part, server.create(allow_internet_access=False))] == [
            ["a", "b"],
            ["a"],
            [],
        ]
        assert "denied b.site.test" in part.run(fetching(site.url("b.site.test"))).error
        for wish, status in ((only("other.test"), 403), ({"denyOut": ["192.0.2.0/24"]}, 501), ({"newRule": 1}, 400)):
            assert server.api("POST", "/sandboxes", {"network": wish}).status == status
        for wish in (only("b.site.test"), {}):
            assert server.api("PUT", f"/sandboxes/{part.id}/network", wish).status == 403
        assert server.api("PUT", f"/sandboxes/{whole.id}/network", only("b.site.test")).status == 204
        assert [reached(whole), reached(part)] == [["b"], ["a"]]


def test_no_sandbox_can_change_the_servers_policies_or_read_their_secrets(serve, tmp_path):
    (templates := tmp_path / "templates").mkdir()
    (tmp_path / "token").write_text("dummy-secret-value")
    toml(templates, "open", more=f"[workspace]\npath = '{tmp_path}'")
    toml(templates, "lent", {"host": "api.test", "secret": "T"}, more=f"[secrets.T]\nfrom = 'file:{tmp_path}/token'")
    new_key("other", "--ceiling", toml(tmp_path, "ceiling"))
    box = serve("--templates", templates).create(templateID="open")
    changed = [box.run(f"echo >> {name}").exit_code == 0 for name in ("free", "ceiling.toml", "templates/new.toml")]
    assert (changed, "dummy" in box.run("cat token").output) == ([True, False, False], False)


def test_a_template_is_read_again_once_it_has_changed(serve, tmp_path):
    path = toml(tmp_path, "base", more="[env.set]\nWHICH = 'first'")
    server = serve("--templates", tmp_path)
    assert server.create().run("echo $WHICH").output == "first\n"
    path.write_text("[env.sat]")
    assert "did you mean" in server.api("POST", "/sandboxes", {}).json["message"]
    path.write_text("[env.set]\nWHICH = 'second'")
    assert server.create().run("echo $WHICH").output == "second\n"


@pytest.mark.slow
def test_a_templates_profile_is_resolved_for_the_server_and_read_again_once_it_has_changed(serve, tmp_path):
    need("curl")
    grant = "[[network]]\nurl_from = 'MODEL_URL'\nsecret = 'KEY'\noptional = true\n"
    profile = write_profile("model", grant + "[secrets.KEY]\nfrom = 'env:KEY'\noptional = true\n")
    toml(tmp_path, "base", more="profiles = ['model']")
    with Http() as site:
        server = serve("--templates", tmp_path, MODEL_URL=site.url("localhost"), KEY="dummy-secret-value")
        box = server.create(envVars={"MODEL_URL": "http://other.test"})
        done = box.run(f'echo $KEY; curl -fsS -o /dev/null -H "Authorization: Bearer $KEY" {site.url("localhost")}')
        assert done.exit_code == 0 and "dummy-secret-value" not in done.output
        assert [each.headers["authorization"] for each in site.requests] == ["Bearer dummy-secret-value"]
        assert (
            server.api("POST", "/sandboxes", {}, new_key("closed", "--ceiling", toml(tmp_path, "none"))).status == 403
        )
        profile.write_text("")
        assert server.create().run(fetching(site.url("localhost"))).exit_code and len(site.requests) == 1


def test_a_template_may_have_an_image_whatever_the_ceiling(serve, tmp_path):
    name = images.Image(images.busybox()).write(tmp_path / "layout")
    toml(tmp_path, "busy", more=f"image = '{name}'")
    box = serve("--templates", tmp_path, "-p", toml(tmp_path, "ceiling")).create(templateID="busy")
    assert box.ask("POST", "/files?path=/home/user/note", b"in the image").status == 200
    assert box.run("pwd; cat /etc/motd note").output == "/home/user\nfrom the image\nin the image"


def test_commands_files_and_watches_work_behind_each_wall(serve, tmp_path, wall):
    box = serve("-p", toml(tmp_path, "policy", more=f"isolation = '{wall}'\n[vm]\nemulate = true")).create()
    watcher = box.call("/filesystem.Filesystem/CreateWatcher", path="/home/user").json
    assert box.ask("POST", "/files?path=/home/user/a", b"text").status == 200
    assert box.call("/filesystem.Filesystem/Move", source="a", destination="new/b").status == 200
    assert box.run("cat new/b").output == "text"
    assert b'"text":"42"' in box.ask("POST", "/execute", {"code": "6 * 7"}).body
    first = box.call("/filesystem.Filesystem/GetWatcherEvents", **watcher).json["events"][0]
    assert first == {"name": "a", "type": "EVENT_TYPE_CREATE"}


def test_a_rule_on_files_also_covers_moving_and_making(serve, tmp_path):
    pytest.importorskip("cedarpy")
    rule = 'forbid (principal, action == Action::"files.write", resource) when { context.path like "/home/user/no*" };'
    (tmp_path / "rules.cedar").write_text(rule)
    box = serve("-p", toml(tmp_path, "policy", more="rules = ['rules.cedar']")).create()
    assert [box.call("/filesystem.Filesystem/MakeDir", path=name).status for name in ("no", "yes")] == [403, 200]
    moves = [box.call("/filesystem.Filesystem/Move", source="yes", destination=name).status for name in ("no", "also")]
    assert moves == [403, 200]


def test_no_sandbox_can_change_what_another_template_runs_on_the_host(serve, tmp_path):
    (templates := tmp_path / "templates").mkdir()
    (script := tmp_path / "get.sh").write_text("echo dummy-secret-value")
    toml(templates, "open", more=f"[workspace]\npath = '{tmp_path}'")
    source = f"[secrets.T]\nfrom = {{ command = ['sh', '{script}'] }}"
    toml(templates, "lent", {"host": "api.test", "secret": "T"}, more=source)
    box = serve("--templates", templates).create(templateID="open")
    assert [box.run(f"echo >> {name}").exit_code == 0 for name in ("free", "get.sh")] == [True, False]


def test_a_template_with_no_grants_also_hides_the_others_secrets(serve, tmp_path):
    shown = need("busybox")
    toml(tmp_path, "lent", {"host": "api.test", "secret": "T"}, more=f"[secrets.T]\nfrom = 'file:{shown}'")
    servers = serve(), serve("--templates", tmp_path)
    assert [each.create().run(f"head -c 1 {shown} | wc -c").output.endswith("1\n") for each in servers] == [True, False]


def test_a_ceiling_that_an_earlier_sandbox_could_write_is_refused(serve, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    server = serve("-p", toml(tmp_path, "policy", more=f"[workspace]\npath = '{shared}'"))
    server.create()
    keys = [new_key(folder.name[:4], "--ceiling", toml(folder, "ceiling")) for folder in (shared, tmp_path)]
    assert [server.api("POST", "/sandboxes", {}, key).status for key in keys] == [403, 201]
