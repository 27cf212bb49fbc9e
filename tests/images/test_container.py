"""An image behaves like a container: low ports, its own /tmp, set-user-id programs and `chroot`."""

import os
import stat
from pathlib import Path

import pytest
from support import eventually, need, record
from support.images import file, folder, symlink
from support.servers import Http

from immure import Denied, Sandbox, Task
from immure.runtime import delegation
from immure.walls.rootfs import ids, system
from immure.walls.rootfs.image_view import ImageView

HAS_RANGE = ids.find() is not None and (os.geteuid() == 0 or os.path.exists("/usr/bin/newuidmap"))
needs_many_ids = pytest.mark.skipif(not HAS_RANGE, reason="needs subordinate ids")
#: Root's password is `pw`.
ACCOUNTS = "root:$1$salt$IXp9zPHZ94CMcVBXaZFPN/:0:0::/root:/bin/sh\napp:x:1000:1001::/home/app:/bin/sh\n"


@pytest.fixture(params=["container", pytest.param("microvm", marks=pytest.mark.slow)])
def wall(request):
    return request.param


@pytest.fixture
def walled(sandbox, wall):
    return lambda image, **sections: sandbox(image, isolation=wall, vm={"emulate": True}, **sections)


@pytest.fixture
def with_su(named):
    program = Path(need("busybox")).read_bytes()
    return lambda **settings: named(file("opt/su", program, mode=0o4755), file("etc/passwd", ACCOUNTS), **settings)


def said(box, script, **options):
    result = box.run(script, timeout=120, **options)
    assert result.exit_code == 0, result
    return result.text.split()


def as_root(command, su="/opt/su"):
    return f"echo pw | {su} -c '{command} > /tmp/said' > /dev/null && cat /tmp/said"


@pytest.mark.parametrize("user", ["root", "app"])
def test_any_user_listens_on_low_ports_beside_granted_hosts(named, sandbox, user):
    with Http(lambda request: b"outside") as server:
        grant = {"host": "site.test", "ports": [53, 80, 443, server.port], "address": "127.0.0.1"}
        box = sandbox(named(file("www/index.html", "inside")), user=user, network=[grant])
        for port in (53, 80, 443):
            assert said(box, f"httpd -h /www -p 0.0.0.0:{port} && wget -qO- 127.0.0.1:{port}") == ["inside"]
        assert said(box, f"wget -qO- site.test:{server.port}") == ["outside"]
    assert box.run("httpd -h /www -p 127.0.0.1:2").exit_code


def test_the_images_temporary_folders_are_seen_and_are_in_the_layer(named, walled):
    places = ("tmp", "var/tmp", "run")
    box = walled(named(*(each for name in places for each in (folder(name, mode=0o1777), file(f"{name}/a", "1 ")))))
    assert said(box, "cat /tmp/a /var/tmp/a /run/a; echo 2 > /tmp/b") == ["1", "1", "1"]
    (written,) = Path(os.environ["IMMURE_HOME"]).glob("layers/*/layer/tmp/b")
    assert written.read_text() == "2\n"


@pytest.mark.parametrize("user", ["root", "app"])
def test_temporary_folders_are_made_if_the_image_lacks_them(named, sandbox, user):
    box = sandbox(named(), user=user)
    assert said(box, "touch /tmp/a /var/tmp/a; stat -c %a /tmp /var/tmp") == ["1777", "1777"]


def test_a_state_that_was_saved_with_a_private_tmp_resumes_with_it(named, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(ImageView, "_temporary_folders", lambda *_: system.TEMPORARY_FOLDERS)
        with Sandbox({"image": named(folder("tmp", mode=0o1777))}) as box:
            said(box, "echo kept > /tmp/a")
            box.save("old")
    with Sandbox.resume("old") as box:
        assert said(box, "cat /tmp/a") == ["kept"]


@needs_many_ids
def test_a_set_user_id_program_gives_the_images_root_and_no_more(with_su, walled):
    box = walled(with_su(User="app"))
    status = 'grep -E "^(Cap(Eff|Bnd)|Seccomp):" /proc/self/status'
    assert said(box, f"id -u; {as_root('id -u')}") == ["1000", "0"]
    assert said(box, as_root(status)) == said(box, status, user="root")
    assert said(box, "grep CapEff /proc/1/status")[1] == f"{int(said(box, status, user='root')[1], 16) | 1 << 24:016x}"


@needs_many_ids
def test_a_set_user_id_program_in_a_grant_gives_nothing(with_su, walled, tmp_path):
    (tmp_path / "shown").mkdir()
    (program := tmp_path / "shown/su").write_bytes(Path(need("busybox")).read_bytes())
    program.chmod(0o4755)
    box = walled(with_su(User="app"), files={"read": [str(program.parent)]})
    assert said(box, as_root("id -u")) == ["0"]
    assert b"suid" in box.run(as_root("id -u", su=program)).stderr


@needs_many_ids
def test_a_policy_that_names_a_user_holds_against_set_user_id_programs(with_su, sandbox):
    image = with_su()
    assert said(sandbox(image), as_root("id -u"), user="app") == ["0"]
    assert b"suid" in sandbox(image, user="app").run(as_root("id -u")).stderr
    with Task({"image": image, "user": "app"}) as parent, parent.delegate({}) as child:
        assert b"suid" in child.sandbox().run(as_root("id -u")).stderr


@needs_many_ids
def test_a_ceiling_that_names_a_user_holds_against_set_user_id_programs(with_su, sandbox, tmp_path, monkeypatch):
    image, ceiling = with_su(User="app"), tmp_path / "ceiling.toml"
    monkeypatch.setattr(delegation, "CEILING", str(ceiling))
    ceiling.write_text(f'image = "{image}"')
    assert said(sandbox(image), as_root("id -u")) == ["0"]
    ceiling.write_text(f'image = "{image}"\nuser = "app"')
    box = sandbox(image)
    assert b"suid" in box.run(as_root("id -u")).stderr
    with pytest.raises(Denied, match="only the user app"):
        box.run("true", user="root")


def test_the_set_user_id_bit_can_be_set_in_the_layer_beside_a_writable_grant(named, sandbox, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    box = sandbox(named(), files={"write": [str(shared)]})
    assert said(box, "touch /a; chmod 4755 /a; stat -c %a /a") == ["4755"]
    box.run(
        f"exec 3> {shared}/b; chmod 4755 {shared}/b; chmod 4755 /proc/self/fd/3; ln -s {shared}/b /c; chmod 4755 /c"
    )
    assert bool((shared / "b").stat().st_mode & stat.S_ISUID) == (os.geteuid() != 0)
    assert all(each.stat().st_mode & 0o077 == 0 for each in Path(os.environ["IMMURE_HOME"]).glob("layers/*"))


@needs_many_ids
def test_the_broker_follows_a_chroot(named, sandbox):
    program = Path(need("busybox")).read_bytes()
    tools = [file(f"jail/bin/{name}", program, mode=0o755) for name in ("sh", "mv")]
    box = sandbox(named(*tools, file("jail/old/a", "jail"), file("old/a", "top"), symlink("jail/link", "/")))
    said(box, "chroot /jail sh -c '/bin/mv /../old /new && /bin/mv /link/new /newer; true'")
    assert said(box, "cat /old/a; echo; cat /jail/newer/a; ls -d /ne* || true") == ["top", "jail"]
    eventually(lambda: any(each["resource"] == "/jail/bin/mv" for each in record() if "resource" in each))
    assert box.run("chroot /jail sh -c true", user="app").exit_code
