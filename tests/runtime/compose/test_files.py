"""How compose files are read. Nothing here starts a sandbox."""

import math
import textwrap
from pathlib import Path

import pytest

from immure import Policy, PolicyError
from immure.images.formats import Healthcheck, Settings
from immure.runtime.compose.loading import load
from immure.runtime.compose.model import HealthCheck, Service
from immure.runtime.compose.service import command_of, health_check_of
from immure.runtime.compose.variables import interpolate

SECRET = "sk-dummy-0123456789abcdefghijklmnop"


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    (tmp_path / "app").mkdir()
    monkeypatch.chdir(tmp_path / "app")


def write(text, name="compose.yaml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(textwrap.dedent(text).lstrip("\n"))
    return name


def read(text, env=None, **policy):
    return load(write(text), Policy.from_dict(policy), env)


def service(keys, env=None, **policy):
    text = "services:\n  web:\n    image: app\n" + textwrap.indent(textwrap.dedent(keys).strip("\n"), "    ")
    return read(text, env, **policy).services["web"]


def test_scalars_mean_what_they_do_to_compose():
    web = service("""
        environment: {A: yes, B: 22:22, C: 0755, D: True, E: "", F: 1e3}
        ports: [22:22, "127.0.0.1:80:8000-8001/tcp", {target: 53}]
        restart: no
        read_only: yes
        user: 1000
    """)
    assert web.environment == {"A": "yes", "B": "22:22", "C": "0755", "D": "true", "E": "", "F": "1e3"}
    assert (web.member.ports, web.restarts, web.is_read_only, web.user) == ({22, 53, 8000, 8001}, 0, True, "1000")


def test_anchors_merges_and_extensions():
    project = read("""
        x-first: &first {image: one, user: a}
        x-second: &second {image: two, user: b, cpus: 0.5}
        services:
          other: *second
          web: {user: own, <<: [*first, *second], x-default: true}
    """)
    web = project.services["web"]
    assert (web.image, web.user, web.limits.cpus) == ("docker.io/library/one:latest", "own", 0.5)
    assert list(project.services) == ["web", "other"]


def test_limits_mounts_and_commands():
    web = service("""
        command: sh -c 'echo "a b"'
        mem_limit: 1g
        deploy: {resources: {limits: {memory: 0.5gb, cpus: '2', pids: 50}, reservations: {memory: 1m}}}
        restart: on-failure
        tmpfs: /run:size=1m,mode=755
        volumes: [/cache, ./a:/a, {type: bind, source: b, target: /a/, read_only: true}]
    """)
    assert (web.command, web.restarts) == (("sh", "-c", 'echo "a b"'), math.inf)
    assert (web.limits.memory, web.limits.cpus, web.limits.processes) == (512 << 20, 2, 50)
    cache, bind, run = web.mounts
    assert (cache.kind, run.size, run.mode) == ("volume", 1 << 20, 0o755)
    assert (bind.source, bind.target, bind.is_read_only) == (str(Path("b").resolve()), "/a", True)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("privileged: true", "line 4: privileged: this is refused"),
        ("cap_add: [SYS_ADMIN]", "line 4: cap_add: this is refused"),
        ("security_opt: [no-new-privileges, seccomp=unconfined]", "security_opt: this is refused"),
        ("cap_drop: [NET_RAW, CHOWN]", "cap_drop: this is refused"),
        ("command: echo\u00a0a", "non-breaking"),
        ("pid: host", "pid: this is refused"),
        ("network_mode: host", "network_mode: `host` is refused"),
        ("deploy: {resources: {reservations: {devices: [{driver: nvidia}]}}}", "devices: this is refused"),
        ("platform: windows/amd64", "platform: this is refused"),
        ("enviroment: {}", "did you mean `environment`"),
        ("image: twice", "line 4: `image` is already set on line 3"),
        ("depends_on: [wbe]", "no service `wbe`; did you mean `web`"),
        ("depends_on: [web]", "in a circle"),
        ("extends: web", "in a circle"),
        ("volumes: [data:/data]", "`data` is not declared"),
        ("volumes: ['${LOGS}:/logs']", "give a value to LOGS"),
        ("networks: [back]", "`back` is not declared"),
        ("mem_limit: lots", "line 4: mem_limit: 'lots' is not a size"),
        ("command: echo 'a", "No closing quotation"),
        ("command: [echo, {a: b}]", "expected one value"),
        ("command: !!python/object/apply:os.getpid []", "the tag"),
        ("command: &a [*a]", "no anchor `a`"),
        ("command: " + "[" * 99 + "]" * 99, "nested more than"),
        ('command: "a\\0"', "NUL"),
        ("healthcheck: {test: [curl, x]}", "CMD or CMD-SHELL"),
        ("build: https://example.com/app.git", "must be a folder"),
        ("command: ${A:?say which}", "line 4: the variable A needs a value: say which"),
        ("command: [", "not valid YAML"),
    ],
    ids=lambda text: text[:25],
)
def test_what_cannot_be_done_is_refused_by_name_and_line(keys, message):
    with pytest.raises(PolicyError) as refusal:
        service(keys)
    assert str(refusal.value).startswith("compose.yaml: line ")
    assert message in str(refusal.value)


def test_a_refused_key_that_asks_for_nothing_is_accepted():
    assert service("privileged: false\ncap_add: []\nruntime: runc\ncap_drop: [NET_RAW, MKNOD]").image


@pytest.mark.parametrize("ipam", ["{driver: x}", "{config: [{ip_range: x}]}", "{config: [{}, {}]}", "{options: {}}"])
def test_what_a_network_cannot_have_is_refused(ipam):
    with pytest.raises(PolicyError, match=r"line 2: (driver|ip_range|config|options): "):
        read(f"services: {{web: {{image: app}}}}\nnetworks: {{default: {{ipam: {ipam}}}}}")


def test_networks_separate_services_as_under_docker():
    topology = read("""
        services:
          web: {image: a, networks: [default, back], links: ["db:store"]}
          db: {image: a, networks: {back: {aliases: [sql], ipv4_address: 172.28.0.9}}}
          other: {image: a}
          bridged: {image: a, network_mode: bridge}
          apart: {image: a, network_mode: none}
        networks:
          back: {internal: true, ipam: {config: [{subnet: 172.28.0.0/24}]}}
    """).topology()
    places = {name: topology.place(name) for name in topology.members}
    assert [name for name, place in places.items() if place.has_way_out] == ["web", "other", "bridged"]
    assert [name for name, place in places.items() if "sql" in place.addresses] == ["web", "db"]
    assert places["web"].addresses["store"] == ["172.28.0.9"]


def test_an_image_cannot_be_a_path_on_the_host():
    with pytest.raises(PolicyError, match="line 1: image"):
        read("services: {web: {image: 'oci:/srv/layout'}}")


def test_an_alias_bomb_is_refused():
    levels = [f"x-{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 7)]
    with pytest.raises(PolicyError, match="with each alias written out"):
        read("\n".join(["x-0: &a0 [a]", *levels]))


def test_files_that_include_each_other_are_refused():
    with pytest.raises(PolicyError, match="in a circle"):
        read("include: [compose.yaml]")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("$A-${A}$$A $ 5$", "a-a$A $ 5$"),
        ("${EMPTY:-x}|${EMPTY-x}|${NONE-x}", "x||x"),
        ("${A:+x}|${EMPTY:+x}|${EMPTY+x}|${NONE+x}", "x||x|"),
        ("${NONE:-${NONE:-$A}}!${A:-${NONE:?}}", "a!a"),
        ("$DOLLAR", "$A"),
    ],
)
def test_interpolation(text, expected):
    assert interpolate(text, {"A": "a", "EMPTY": "", "DOLLAR": "$A"}.get, lambda _: None) == expected


def test_the_callers_variables_come_in_only_if_the_policy_passes_them(monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)
    text = "services: {web: {image: app, environment: [TOKEN, 'COPY=${TOKEN}']}}"
    project = read(text)
    assert project.services["web"].environment == {"COPY": ""}
    assert "nothing sets TOKEN" in str(project.notices[0])
    assert read(text, env={"TOKEN": "given"}).services["web"].environment == {"TOKEN": "given", "COPY": "given"}
    passing = Policy.from_dict({"env": {"pass": ["TOKEN"]}})
    assert load("compose.yaml", passing).services["web"].environment == {"TOKEN": SECRET, "COPY": SECRET}


@pytest.mark.parametrize("keys", ["image: 'example.com/a:$TOKEN'", "build: {args: [TAG=$TOKEN]}", "build: $TOKEN"])
def test_a_passed_variable_cannot_reach_a_registry(monkeypatch, keys):
    monkeypatch.setenv("TOKEN", SECRET)
    name = write(f"services: {{web: {{{keys}}}}}")
    with pytest.raises(PolicyError, match="TOKEN is passed in"):
        load(name, Policy.from_dict({"env": {"pass": ["TOKEN"]}}))
    assert load(name, Policy.from_dict({"env": {"set": {"TOKEN": "1"}}}))


def test_files_of_variables_are_read_only_with_a_grant():
    write(f"API_KEY={SECRET}\n", ".env")
    write("# a comment\nA=${API_KEY}\nB='$A'\nexport C=1 # one\nD=2\nUNSET\n", "web.env")
    assert service("command: [$API_KEY]").command == ("",)
    for policy in ({}, {"workspace": {"path": ".", "mode": "readonly"}}):
        with pytest.raises(PolicyError, match=r"line 4: env_file: .* is not granted, or has secrets"):
            service("env_file: .env", **policy)
    keys = "env_file: [web.env, {path: absent.env, required: false}]\nenvironment: [D=3]"
    assert service(keys, files={"read": [".env", "web.env"]}).environment == {
        "A": SECRET,
        "B": "$A",
        "C": "1",
        "D": "3",
    }


@pytest.mark.parametrize("keys", ["user: ${WHO:-app}", "environment: [WHO]", "build: {args: [WHO]}", "user: $WHO"])
def test_a_dotenv_that_would_have_counted_is_not_passed_over_in_silence(keys):
    write("WHO=me\n", ".env")
    text = f"services:\n  web:\n    image: app\n    {keys}"
    (notice,) = read(text).notices
    assert "does not set WHO; to use it, add `--read " in str(notice)
    assert not read(text, files={"read": [".env"]}).notices
    assert not read(text, env={"WHO": "me"}).notices


@pytest.mark.parametrize(
    "text",
    [
        "services: {web: {build: ../other}}",
        "services: {web: {build: link}}",
        "services: {web: {build: {dockerfile: ../other/Dockerfile}}}",
        "services: {web: {extends: {file: link/compose.yaml, service: web}}}",
        "include: [../other/compose.yaml]",
    ],
)
def test_what_lies_outside_the_folder_needs_a_grant(text):
    write("services: {web: {build: .}}", "../other/compose.yaml")
    Path("link").symlink_to("../other")
    with pytest.raises(PolicyError, match="outside the compose file's folder"):
        read(text)
    assert "/other/" in read(text, files={"read": ["../other"]}).services["web"].build.file
    assert load("compose.yaml", Policy(), folder="..")


def test_later_documents_merge_into_earlier_ones():
    base = {"services": {"main": {"image": "app", "command": ["a"], "environment": ["A=1", "B=1"], "ports": [1]}}}
    base["services"]["main"] |= {"user": "app", "tmpfs": "/a", "build": "."}
    later = write("""
        services:
          db: {image: db}
          debug: {image: db, profiles: [debug]}
          main: {command: [b], environment: {B: 2}, ports: [2], user: !reset, tmpfs: !override [/b], build: {target: t}}
    """)
    project = load([base, later], Policy())
    main = project.services["main"]
    assert (main.command, main.environment, main.member.ports) == (("b",), {"A": "1", "B": "2"}, {1, 2})
    assert (main.user, [each.target for each in main.mounts], main.build.target) == (None, ["/b"], "t")
    assert list(project.services) == ["main", "db"]
    assert "debug" in load([base, later], Policy(), {"COMPOSE_PROFILES": "debug"}).services


@pytest.mark.parametrize("extends", ["", "extends: db,"])
def test_what_is_reset_is_gone(extends):
    web = {"image": "app", "networks": ["default", "back"], "depends_on": ["db"], "environment": {"A": "1"}}
    base = {"services": {"web": web, "old": {"image": "app"}}, "networks": {"back": {"internal": True}}}
    later = write(f"""
        services:
          old: !reset
          db: {{image: db}}
          web: {{{extends} networks: {{default: !reset }}, depends_on: {{db: !reset }}, environment: {{A: !reset }}}}
    """)
    services = load([base, later], Policy(), {"A": "2"}).services
    web = services["web"]
    assert (list(services), list(web.member.networks)) == (["web", "db"], ["back"])
    assert web.depends_on == web.environment == {}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_the_same(encoding):
    text = "services:\n  web:\n    image: app\n    command:\n      - |\n        é\n        b\n"
    Path("compose.yaml").write_text(text, encoding=encoding, newline="\r\n")
    assert load("compose.yaml", Policy()).services["web"].command == ("é\nb\n",)


@pytest.mark.parametrize(
    ("entrypoint", "command", "expected"),
    [(None, None, "E C"), (None, ("c",), "E c"), (("e",), None, "e"), (("e",), ("c",), "e c"), (("",), ("c",), "c")],
)
def test_entry_point_and_command_combine_as_under_docker(entrypoint, command, expected):
    own = Service(name="web", entrypoint=entrypoint, command=command)
    assert command_of(own, Settings(entrypoint=["E"], cmd=["C"])) == expected.split()


def test_a_health_check_takes_what_it_lacks_from_the_image():
    image = Settings(healthcheck=Healthcheck(test=["CMD-SHELL", "check"], interval=2 * 10**9, retries=9))
    expected = HealthCheck(("/bin/sh", "-c", "check"), interval=2, timeout=30, start_interval=5, retries=4)
    assert health_check_of(service("healthcheck: {retries: 4}"), image) == expected
    assert health_check_of(service("healthcheck: {disable: true}"), image) is None
