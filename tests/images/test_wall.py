"""A sandbox whose root is an image keeps every promise."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest
from support import IMMURE, eventually, immure, need, record
from support.images import Image, file, folder, layer, symlink
from support.processes import finish
from support.servers import Http

from immure import Denied, ImmureError, PolicyError, Sandbox, Task


def layers():
    return list(Path(os.environ["IMMURE_HOME"]).glob("layers/*"))


def works(box, script):
    return box.run(script, timeout=60).exit_code == 0


@pytest.fixture
def shared(tmp_path):
    place = tmp_path / "shared"
    place.mkdir()
    (place / "file").write_text("host")
    return place


def test_its_programs_see_the_limits_also_after_a_rollback(tmp_path, shell, sandbox):
    box = sandbox(Image(shell).write(tmp_path / "layout"), limits={"memory": "128M", "cpus": 1})
    box.rollback(box.checkpoint())
    said = box.run("cat /sys/fs/cgroup/memory.max /sys/devices/system/cpu/online; grep MemTotal /proc/meminfo")
    assert said.text.split() == [str(128 << 20), "0", "MemTotal:", str(128 << 10), "kB"]


def test_the_images_settings_are_honoured_and_recorded(tmp_path, shell, sandbox, monkeypatch):
    monkeypatch.setenv("UNGRANTED", "1")
    image = Image(shell, Env=["PATH=/opt:/bin", "A=image", "B=image"], WorkingDir="/srv/app", User="app")
    box = sandbox(image.write(tmp_path / "layout"), env={"set": {"B": "policy"}})
    said = box.run("echo $PATH $A $B $HOME $PWD $(id -u):$(id -g) $UNGRANTED; touch here ~/there")
    assert (said.text, said.exit_code) == ("/opt:/bin image policy /home/app /srv/app 1000:1001\n", 0)
    entries = {each["operation"]: each for each in record()}
    assert entries["sandbox.start"]["image"]["digest"] == image.digest
    assert entries["image.load"]["decision"] == "allow"


@pytest.mark.parametrize(("user", "ids"), [("root", "0:0"), ("app:staff", "1000:50"), ("4321:7", "4321:7")])
def test_the_policy_chooses_the_user_and_the_folder(named, sandbox, user, ids):
    box = sandbox(named(User="app", WorkingDir="/srv"), user=user, workdir="/made/here")
    assert box.run("echo $(id -u):$(id -g) $PWD").text == f"{ids} /made/here\n"


def test_an_unknown_user_runs_nothing(named, sandbox):
    with pytest.raises(PolicyError, match="no user `nobody`"):
        sandbox(named(), user="nobody")
    assert not layers()


def test_the_command_line_has_no_workspace_unless_asked(named, project):
    run, script = ["run", "--image", named()], ["--", "sh", "-c", f"pwd; cat {project}/README"]
    assert immure(*run, *script).stdout == "/workspace\n"
    assert immure(*run, "--workspace", "live", *script).stdout == f"{project}\nhello\n"


def test_the_layer_is_private_and_ends_with_its_sandbox(named, sandbox):
    name = named()
    with Sandbox({"image": name}) as box:
        assert works(box, "echo changed > /etc/motd && rm /bin/vi && mkdir /new && chmod 0 /new")
        assert box.files.read("/etc/motd") == b"changed\n"
        assert len(layers()) == 1
    assert not layers()
    assert works(sandbox(name), "grep image /etc/motd && test -e /bin/vi && ! test -e /new")


def test_a_crashs_processes_die_and_its_layer_goes_at_the_next_start(named):
    script = "setsid sleep 100 & echo started; sleep 100"
    command = [*IMMURE, "run", "--image", named(), "--", "sh", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as supervisor:
        supervisor.stdout.readline()
        inits = descendants(supervisor.pid)
        supervisor.kill()
    assert len(inits) >= 4 and len(layers()) == 1
    eventually(lambda: not any(map(is_alive, inits)))
    assert immure("run", "--workspace", "empty", "--", "true").returncode == 0
    assert not layers()


def descendants(pid):
    children = [each for path in Path(f"/proc/{pid}/task").glob("*/children") for each in path.read_text().split()]
    return [*children, *(each for child in children for each in descendants(child))]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("first", ["true", "rm /large"], ids=["named", "open and deleted"])
def test_the_disk_limit_counts_the_layer(named, sandbox, first):
    box = sandbox(named(), limits={"disk": "8M"})
    assert works(box, "dd if=/dev/zero of=/small bs=1M count=2")
    assert "disk" in box.run(f"exec 3>/large; {first}; dd if=/dev/zero bs=1M count=32 >&3; sleep 20").limits_hit


def test_only_grants_of_the_host_are_seen_and_only_writable_ones_change(named, sandbox, shared, tmp_path):
    (shared / "hidden").write_text("x")
    name, change = named(), f"chmod u+w {shared}/file; echo inside > {shared}/file"
    assert not works(sandbox(name), f"cat {shared}/file || ls /usr/bin/env || ls {os.environ['IMMURE_HOME']}")
    reader = sandbox(name, files={"read": [str(shared)], "hide": [str(shared / "hidden")]})
    assert works(reader, f"cat {shared}/file")
    for script in (change, f"cat {shared}/hidden", f"mount -o remount,rw {shared}", f"umount {shared}/hidden"):
        assert not works(reader, script)
    assert works(sandbox(name, files={"write": [str(shared)]}), f"cat {shared}/hidden && {change}")
    assert (shared / "file").read_text() == "inside\n"


def test_a_file_in_a_host_grant_stays_the_callers(named, sandbox, shared):
    box = sandbox(named(), files={"write": [str(shared)]})
    assert works(box, f"cd {shared} && touch new && chown 1000:50 new file && su app -c 'touch {shared}/other'")
    assert {(each.stat().st_uid, each.stat().st_gid) for each in shared.iterdir()} == {(os.geteuid(), os.getegid())}
    assert works(box, f"chmod 4755 {shared}/new") == (os.geteuid() != 0)
    assert works(sandbox(named()), "touch /new && chmod 4755 /new")


def test_root_has_no_capability_and_every_layer(named, sandbox, shared):
    box = sandbox(named(), files={"write": [str(shared)]})
    status = dict(line.split(":\t", 1) for line in box.run("cat /proc/self/status").text.splitlines())
    assert {int(status[name], 16) for name in ("CapPrm", "CapEff", "CapBnd", "CapAmb")} == {0}
    assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2")
    assert works(box, "mkfifo /fifo && cat /proc/self/environ && echo x > /dev/null")
    for script in ("mknod /null c 1 3", "unshare -U true", "chroot / true", "hostname x", "cat /proc/1/environ"):
        assert not works(box, script), script


@pytest.mark.parametrize("planted", ["tmp", "proc", "dev", "etc", "run", "var", "sys", "etc/resolv.conf", "dev/null"])
def test_a_link_in_the_image_leads_no_mount_elsewhere(named, sandbox, shared, planted):
    box = sandbox(named(symlink(planted, shared)), files={"write": [str(shared)]})
    assert works(box, f"test -e /proc/1 -a -c /dev/null -a -f /etc/resolv.conf -a ! -L /{planted} && cat {shared}/file")
    assert os.listdir(shared) == ["file"]


@pytest.mark.parametrize("path", ["{}/new", "/link/new", "/../../..{}/new", "/tmp", "/proc"])
def test_the_images_home_and_folder_make_nothing_on_the_host(named, sandbox, shared, path):
    path = path.format(shared)
    box = sandbox(named(symlink("link", shared), WorkingDir=path, Env=[f"HOME={path}"]))
    assert works(box, "test -e /proc/1 && touch /tmp/file && cd")
    assert os.listdir(shared) == ["file"]


def test_the_images_accounts_are_not_read_from_the_host(named, sandbox, shared):
    (shared / "passwd").write_text("host:x:7:7::/:/bin/sh\n")
    link = symlink("etc/passwd", shared / "passwd")
    with pytest.raises(PolicyError, match="no user"):
        sandbox(named(link), user="host")
    assert (
        sandbox(named(link, file(f"{shared}/passwd", "host:x:8:8::/:/bin/sh\n")), user="host").run("id -u").text
        == "8\n"
    )


def test_a_local_image_is_read_only_within_a_writable_grant(named, sandbox, tmp_path):
    box = sandbox(named(), files={"write": [str(tmp_path)]})
    assert works(box, f"touch {tmp_path}/new") and not works(box, f"touch {tmp_path}/layout-0/new")


def test_a_kept_home_is_at_the_images_home(named, sandbox):
    name = named(User="app", WorkingDir="/home/app")
    assert works(sandbox(name, files={"home": "kept"}), "echo 1 > ~/note")
    assert sandbox(name, files={"home": "kept"}).run("cat /home/app/note").text == "1\n"


def test_checkpoints_and_forks_include_the_layer(named, sandbox):
    box = sandbox(named(file("opt/old"), folder("srv")))
    assert works(box, "echo 1 > /new && rm /etc/motd && rm -r /opt && mkdir /opt && echo 1 > /tmp/new")
    mark, as_marked = box.checkpoint(), "grep 1 /new && grep 1 /tmp/new && test ! -e /etc/motd -a ! -e /opt/old"
    with box.fork() as twin:
        assert works(twin, as_marked) and works(twin, "echo 2 > /new")
        assert works(box, as_marked)
    assert works(box, "echo 3 > /new; rmdir /srv") and not works(box, as_marked)
    box.rollback(mark)
    assert works(box, f"{as_marked} && test -d /srv")
    assert len(layers()) == 1


def test_a_link_in_a_checkpoint_leads_no_mount_elsewhere(named, sandbox, shared):
    box = sandbox(named())
    assert works(box, f"mv /dev /moved && ln -s {shared} /dev && ln -sf {shared}/file /etc/hosts")
    box.rollback(box.checkpoint())
    assert works(box, "test -c /dev/null && grep localhost /etc/hosts")
    assert [each.read_text() for each in shared.iterdir()] == ["host"]


def test_a_review_workspace_holds_changes(named, sandbox, project):
    box = sandbox(named(), workspace={"path": str(project), "mode": "review"})
    assert works(box, "echo new > README && echo 1 > /new")
    box.rollback(box.checkpoint())
    assert box.run("cat README /new").text == "new\n1\n"
    assert (project / "README").read_text() == "hello\n"


def test_a_task_tree_keeps_one_digest(tmp_path, shell):
    def tagged(text):
        return Image(shell, layer(file("note", text)), compress=bytes).write(tmp_path / "layout")

    with Task({"image": tagged("first")}) as task:
        task.sandbox().close()
        name = tagged("second")
        assert task.delegate({}).sandbox().run("cat /note").text == "first"
    with Sandbox({"image": name}) as box:
        assert box.run("cat /note").text == "second"


def test_a_rule_can_forbid_an_image(named, sandbox, tmp_path):
    allowed, forbidden = named(), named()
    rule = f'forbid (principal, action == Action::"image.load", resource == Image::"{forbidden}");'
    (tmp_path / "rules.cedar").write_text(rule)
    with pytest.raises(Denied):
        sandbox(forbidden, rules=["rules.cedar"])
    assert not Path(os.environ["IMMURE_HOME"], "images").exists()
    assert works(sandbox(allowed, rules=["rules.cedar"]), "true")


def test_only_granted_hosts_are_reached_and_a_secret_stays_outside(named, sandbox, monkeypatch):
    monkeypatch.setenv("TOKEN", "dummy-image-5f1c9b3a7d2e8046")
    with Http() as server:
        grant = server.grant("api.test", secret="TOKEN")
        box = sandbox(named(), network=[grant], secrets={"TOKEN": {"from": "env:TOKEN"}})
        fetch = 'wget -qO- --header "Authorization: Bearer $TOKEN" '
        assert not works(box, fetch + server.url("other.test"))
        assert works(box, fetch + server.url("api.test"))
        assert [each.headers["authorization"] for each in server.requests] == [f"Bearer {os.environ['TOKEN']}"]
        assert "dummy-image" not in box.run("env").text


def test_a_time_out_ends_a_command_and_its_strays(named, sandbox):
    box = sandbox(named())
    assert box.run("su app -c 'setsid sleep 99 & sleep 99'", timeout=0.5).ended == "time"
    assert "sleep 99" not in box.run(["ps"]).text


def test_a_quarantine_keeps_the_layer(named):
    with Task({"image": named()}) as task:
        assert works(task.sandbox(), "echo planted > /etc/planted")
        assert immure("stop", task.id, "--quarantine").returncode == 0
    kept = Path(os.environ["IMMURE_HOME"], "tasks", task.id, "evidence/sandbox-1/layer/etc/planted")
    assert kept.read_text() == "planted\n"


def test_a_command_gets_a_terminal(named):
    line = shlex.join([*IMMURE, "run", "--image", named(), "--", "sh", "-c", "tty; exit 3"])
    done = finish(need("script"), "-qec", line, "/dev/null")
    assert done.returncode == 3 and "/dev/pts/0" in done.stdout


def test_code_runs_where_there_is_a_python(named, sandbox):
    links = [symlink(name, f"usr/{name}") for name in ("lib", "lib64")]
    assert sandbox(named(*links), files={"read": ["/usr"]}).run_code("6 * 7").value == "42"


def test_code_needs_a_python_in_the_image(named, sandbox):
    with pytest.raises(ImmureError, match="python3"):
        sandbox(named()).run_code("1")


def test_an_image_cannot_put_immures_own_files_in_a_kept_home(named, sandbox):
    with pytest.raises(PolicyError, match="kept home cannot be"):
        sandbox(named(Env=["HOME=/run"]), files={"home": "kept"})
