"""What init gives the workload in place of mounts and a network: /tmp, /proc, terminals, `::1` and datagrams."""

import os
import select
import socket
import subprocess
import textwrap
from pathlib import Path

import pytest
from support import PYTHON, folder_in, need, record
from support.processes import inside, python, unconfined
from support.servers import Http

from immure import Sandbox
from immure.inside.process import datagrams, terminals
from immure.walls import landlock, process_view

pytestmark = pytest.mark.suite("system")
TEMPORARY = ["/tmp", "/var/tmp", "/dev/shm"]


@pytest.fixture(autouse=True)
def _here(no_user_namespaces, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def sandbox():
    boxes = []
    yield lambda **sections: boxes.append(Sandbox({"isolation": "process", **sections})) or boxes[-1]
    for box in boxes:
        box.close()


@pytest.fixture(
    params=[
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("no grant", "a project")),
        "a project with secrets",
    ]
)
def box(request, sandbox):
    """init answers a call in a different way for each of these."""
    if request.param == "no grant":
        return sandbox()
    project = request.getfixturevalue("project")
    if "secrets" in request.param:
        (project / ".env").write_text("TOKEN=dummy-secret\n")
    return sandbox(workspace={"path": project})


def output(box, command, **options):
    result = box.run(["sh", "-ec", command] if isinstance(command, str) else command, timeout=120, **options)
    assert result.exit_code == 0, result.stderr.decode()
    return result.text


@pytest.mark.parametrize("top", TEMPORARY)
def test_the_hosts_temporary_files_can_be_neither_seen_nor_changed(sandbox, top):
    with folder_in(top) as folder:
        (file := Path(folder, "file")).write_text("host")
        box, before = sandbox(), file.stat().st_ctime_ns
        looks = f"open('{file}')", f"os.stat('{file}')", f"os.chdir('{folder}')", f"os.open('{file}', os.O_PATH)"
        assert {(unconfined(each), inside(box, each)) for each in looks} == {("ok", "ENOENT")}
        assert output(box, f"ls -A {top}; mkdir {folder}; echo own > {file}; chmod 0 {file}; ls {folder}") == "file\n"
        assert output(box, f"rm -rf {folder}; ls -A {top}") == ""
        assert (file.read_text(), file.stat().st_ctime_ns) == ("host", before)


def test_temporary_files_are_one_sandboxs_own_and_end_with_it(sandbox, tmp_path):
    first, second = sandbox(), sandbox()
    private = Path(output(first, f"for top in {' '.join(TEMPORARY)}; do echo mine > $top/own; done; pwd")).parent
    assert {inside(first, f"open('{top}/own')") for top in TEMPORARY} == {"ok"}
    assert {inside(second, f"open('{top}/own')") for top in TEMPORARY} == {"ENOENT"}
    assert unconfined(f"open('{private}/tmp/own')") == "ok" != inside(second, f"open('{private}/tmp/own')")
    first.close()
    assert not private.exists()


@pytest.mark.parametrize("sections", [{}, {"files": {"home": "kept"}}], ids=["private", "kept"])
def test_home_has_its_own_path_and_only_the_grants_of_the_hosts(sandbox, home, sections):
    (project := home / "code/app").mkdir(parents=True)
    for name in ("secret", "code/other", "code/app/file"):
        (home / name).write_text("host\n")
    box = sandbox(workspace={"path": project}, **sections)
    for path in (f"{home}/secret", f"{project}/../other", f"/proc/self/root{home}/secret"):
        assert (unconfined(f"open('{path}')"), inside(box, f"open('{path}')")) == ("ok", "ENOENT")
    script = """
        realpath .; echo own > ../other; cd; pwd -P; echo own > secret; cat secret code/other code/app/file
        echo new > code/app/new; cp /bin/true program; ~/program; git config --global core.pager cat
    """
    assert output(box, script).split() == [str(project), str(home), "own", "own", "host"]
    assert [(home / name).read_text() for name in ("secret", "code/other")] == ["host\n"] * 2
    assert (project / "new").read_text() == "new\n" and "pager" not in (home / ".gitconfig").read_text()


def test_where_yama_hides_paths_from_init_the_variables_name_the_private_folders(sandbox, tmp_path, monkeypatch):
    monkeypatch.setattr(process_view, "_YAMA", str(setting := tmp_path / "ptrace_scope"))
    for scope, are_replaced in (("1\n", True), ("2\n", False)):
        setting.write_text(scope)
        found = output(sandbox(), "touch $TMPDIR/file ~/file; echo $TMPDIR ~").split()
        assert (found == ["/tmp", os.environ["HOME"]]) == are_replaced


def test_a_granted_temporary_folder_is_the_hosts(sandbox):
    with folder_in("/dev/shm") as folder:
        for granted in (folder, "/dev/shm"):
            output(sandbox(files={"write": [granted]}), f"echo shared >> {folder}/file")
        assert Path(folder, "file").read_text() == "shared\n" * 2


def test_a_path_that_changes_while_init_reads_it_reaches_nothing_else(sandbox, project):
    """One thread swaps a link and a path in memory between a private file and those that only init or the host has."""
    (project / ".env").write_text("TOKEN=dummy-secret\n")
    with folder_in("/tmp") as folder:
        Path(folder, ".env").write_text("dummy-secret")
        program = f"""
            import contextlib, ctypes, os, threading
            os.mkdir('/tmp/own'); open('/tmp/own/.env', 'w').write('own')
            libc, path, seen = ctypes.CDLL(None), ctypes.create_string_buffer(4096), set()
            def swap():
                while True:
                    for target in ('/tmp/own', '{project}', '/proc/self/root{folder}', '/tmp/own'):
                        os.symlink(target, '/tmp/next'); os.rename('/tmp/next', '/tmp/link')
                        path.value = b'{folder}/.env' if 'proc' in target else b'/tmp/link/.env'
            threading.Thread(target=swap, daemon=True).start()
            for attempt in range(100_000):
                if (file := libc.open(path, os.O_RDONLY)) >= 0:
                    seen.add(os.read(file, 99)); os.close(file)
                if attempt > 1500 and b'own' in seen:
                    break
            print(seen)
        """
        seen = output(sandbox(workspace={"path": project}), python(program))
    assert "b'own'" in seen and "dummy-secret" not in seen


#: Each call that takes a path, on names that are absolute, relative, linked and wrong. It prints what it finds.
PATH_CALLS = """
    import ctypes, errno, os, socket, stat, sys
    top, libc = sys.argv[1], ctypes.CDLL(None)
    os.umask(0o027); os.chdir(top)
    def show(value):
        if isinstance(value, os.stat_result):
            return stat.filemode(value.st_mode), value.st_nlink if stat.S_ISREG(value.st_mode) else 0
        return value.replace(top, 'TOP') if isinstance(value, str) else value
    def opened(path, flags):
        return os.fstat(os.open(path, flags))
    def entered(path):
        os.chdir(path); found = os.getcwd(), os.readlink('/proc/self/cwd'); os.chdir(top)
        return ' '.join(found)
    os.makedirs(f'{top}/a/b'); open(f'{top}/a/file', 'w').write('text')
    links = {'absolute': f'{top}/a/b', 'relative': 'a/file', 'dangling': f'{top}/none', 'loop': f'{top}/loop'}
    for name, target in links.items():
        os.symlink(target, f'{top}/{name}')
    names = 'a a/ a/file a/file/ a/file/.. none/.. absolute absolute/ absolute/../file relative dangling loop a/b/.'
    calls = [
        os.stat, os.lstat, os.readlink, os.path.realpath, entered, lambda path: sorted(os.listdir(path)),
        lambda path: os.access(path, os.W_OK), lambda path: os.statvfs(path).f_namemax, os.utime,
        lambda path: opened(path, os.O_RDONLY), lambda path: opened(path, os.O_PATH | os.O_NOFOLLOW),
        lambda path: opened(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL), lambda path: os.truncate(path, 1),
        lambda path: libc.inotify_add_watch(watcher, path.encode(), 2) > 0, os.mkdir, os.mkfifo,
        lambda path: (os.link(path, f'{top}/new'), os.unlink(f'{top}/new')),
        lambda path: (os.rename(path, f'{top}/new'), os.rename(f'{top}/new', path)),
    ]
    watcher = libc.inotify_init()
    for prefix in (f'{top}/', '', f'../{os.path.basename(top)}/', f'/proc/self/root{top}/'):
        for name in names.split():
            for number, call in enumerate(calls):
                try:
                    print(name, number, show(call(prefix + name)))
                except OSError as error:
                    print(name, number, errno.errorcode[error.errno])
    print(show(os.stat(f'{top[1:]}/a/file', dir_fd=os.open('/', os.O_PATH))))
    for address in (f'{top}/socket', f'{top}/'.ljust(107, 'x')):
        server, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
        server.bind(address); server.listen(); client.connect(address)
        print(server.getsockname() == client.getpeername() == address, show(os.stat(address)))
"""


def test_every_call_in_tmp_does_what_it_does_unconfined(box):
    with folder_in("/tmp") as folder:
        expected = subprocess.check_output([*python(PATH_CALLS), folder], text=True)
        output(box, f"mkdir {folder}")
        assert output(box, [*python(PATH_CALLS), folder]).splitlines() == expected.splitlines()


def test_programs_scripts_links_and_pipes_work_in_tmp(box):
    script = f"""
        cp /bin/readlink /tmp/program; /tmp/program /proc/self/exe
        mkdir /tmp/bin; ln -s /bin/sh /tmp/bin/shell
        printf '#!/tmp/bin/shell -e\\necho $0 $* $-' | tee /tmp/bin/script > script; chmod +x /tmp/bin/script script
        /tmp/bin/script one two; ./script three; PATH=/tmp/bin script four
        ln -s /tmp/target link; echo linked > link; cat /tmp/target
        mkfifo /tmp/pipe; echo piped > /tmp/pipe & cat /tmp/pipe
        {PYTHON} -c "from threading import *; import os; Timer(0, os.execl, ('/tmp/bin/script', '-', 'five')).start()"
    """
    assert output(box, script).splitlines() == [
        *("/tmp/program", "/tmp/bin/script one two e", "./script three e", "/tmp/bin/script four e"),
        *("linked", "piped", "/tmp/bin/script five e"),
    ]


def test_files_at_fixed_paths_are_those_that_a_container_has(sandbox, tmp_path, monkeypatch):
    prefix = tmp_path / "node"
    for name, text in {
        "bin/node": "",
        "lib/node_modules/tool": "",
        "etc/npmrc": "fund=false\n_auth=dummy-secret\n",
    }.items():
        (prefix / name).parent.mkdir(parents=True, exist_ok=True)
        (prefix / name).write_text(text)
    (prefix / "bin/node").chmod(0o755)
    monkeypatch.setenv("PATH", f"{prefix}/bin:{os.environ['PATH']}")
    text = output(sandbox(), f"cat /etc/gitconfig /etc/hosts /etc/resolv.conf {prefix}/etc/npmrc")
    assert "Test User" in text and "127.0.1.1 immure" in text and "dummy-secret" not in text


def test_the_api_sees_the_same_tmp(box):
    box.files.write("/tmp/folder/script", b"#!/bin/sh\necho $0 $PWD", mode=0o755)
    assert output(box, ["/tmp/folder/script"], cwd="/tmp/folder") == "/tmp/folder/script /tmp/folder\n"
    output(box, "echo made > /var/tmp/file")
    assert box.files.read("/var/tmp/file") == b"made\n"


def test_threads_that_enter_tmp_at_once_under_signals_keep_their_state(sandbox):
    program = """
        import os, signal, threading
        signal.signal(signal.SIGALRM, lambda *_: None); signal.siginterrupt(signal.SIGALRM, False)
        signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
        def work():
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
            for _ in range(25):
                os.chdir('/tmp')
            masks.append(signal.pthread_sigmask(signal.SIG_BLOCK, ()))
        masks, threads = [], [threading.Thread(target=work) for _ in range(8)]
        [each.start() for each in threads], [each.join() for each in threads]
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(os.getcwd(), masks == [{signal.SIGUSR1}] * 8)
    """
    assert output(sandbox(), python(program)) == "/tmp True\n"


def test_a_thread_can_execute_a_program_while_many_others_enter_tmp(sandbox):
    program = """
        import os, threading
        def enter():
            for _ in range(10_000):
                os.chdir('/tmp')
        ends = set()
        for _ in range(40):
            if (child := os.fork()) == 0:
                for _ in range(6):
                    threading.Thread(target=enter).start()
                os.chdir('/tmp')
                threading.Thread(target=os.execl, args=('/bin/false', '-')).start()
                enter()
                os._exit(3)
            ends.add(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        print(ends)
    """
    assert output(sandbox(), python(program)) == "{1}\n"


@pytest.mark.parametrize("rounds", [15, pytest.param(1000, marks=pytest.mark.slow)])
def test_a_process_can_be_stopped_killed_or_replaced_while_it_enters_tmp(sandbox, rounds):
    program = f"""
        import os, shutil, signal, threading
        shutil.copy('/bin/false', '/tmp/false')
        def enter():
            for _ in range(10_000):
                os.chdir('/tmp')
            os._exit(3)
        ends = set()
        for number in range({rounds}):
            reader, writer = os.pipe()
            if (child := os.fork()) == 0:
                os.chdir('/tmp')
                for _ in range(2):
                    threading.Thread(target=enter).start()
                os.write(writer, b'x')
                if number % 3 == 0:
                    threading.Thread(target=os.execl, args=('/tmp/false' if number % 2 else '/bin/false', '-')).start()
                enter()
            os.read(reader, 1); os.close(reader); os.close(writer)
            if number % 3 == 1:
                os.kill(child, signal.SIGSTOP)
                assert os.WIFSTOPPED(os.waitpid(child, os.WUNTRACED)[1])
                os.kill(child, signal.SIGCONT)
            if number % 3:
                os.kill(child, signal.SIGKILL)
            ends.add((number % 3, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))
        print(sorted(ends))
    """
    assert output(sandbox(), python(program)) == "[(0, 1), (1, -9), (2, -9)]\n"


def test_a_profilers_signal_fails_no_call(sandbox):
    action = """
        import signal
        signal.signal(signal.SIGPROF, lambda *_: None)
        if (child := os.fork()) == 0:
            for _ in range(500):
                os.kill(os.getppid(), signal.SIGPROF)
            os._exit(0)
        while not os.waitpid(child, os.WNOHANG)[0]:
            os.stat('/usr')
    """
    assert inside(sandbox(), action) == "ok"


def test_a_login_shell_starts_without_a_complaint(sandbox):
    assert output(sandbox(), "bash -lc 'echo started' 2>&1") == "started\n"
    assert output(sandbox(files={"read": ["/etc/profile"]}), "cat /etc/profile") == Path("/etc/profile").read_text()


def test_a_signal_ends_the_wait_for_a_pipe_in_tmp(sandbox):
    action = """
        import signal
        def give_up(*_):
            raise OSError(errno.ETIME, '')
        os.mkfifo('/tmp/pipe'); signal.signal(signal.SIGALRM, give_up); signal.setitimer(signal.ITIMER_REAL, 0.05)
        open('/tmp/pipe')
    """
    assert inside(sandbox(), action) == "ETIME"


def test_a_traced_process_uses_tmp_but_cannot_enter_it(sandbox):
    box, traced = sandbox(), "if os.fork():\n    os.wait(); os._exit(0)\nlibc('ptrace', 0, 0, 0, 0)\n"
    assert inside(box, traced + "open('/tmp/file', 'w'); os.stat('/tmp/file')") == "ok"
    assert inside(box, traced + "os.chdir('/tmp')") == "EPERM"


def test_a_program_in_tmp_is_recorded_once(sandbox, project):
    with sandbox(workspace={"path": project}) as box:
        output(box, "cp /bin/true /tmp/program; /tmp/program word; exit")
        output(box, ["/tmp/program"])
    programs = [entry["resource"] for entry in record() if entry["operation"] == "process.exec"]
    assert [os.path.basename(each) for each in programs] == ["sh", "cp", "program", "program"]


def test_shared_memory_and_semaphores_are_found_by_name(box):
    program = """
        import multiprocessing, multiprocessing.shared_memory as shared, os
        memory, queue = shared.SharedMemory(create=True, size=1), multiprocessing.Queue()
        def child():
            same = shared.SharedMemory(memory.name); same.buf[0] = 7; queue.put('done')
        multiprocessing.Process(target=child).start()
        print(queue.get(timeout=60), memory.buf[0], os.listdir('/dev/shm') == [memory.name]); memory.unlink()
    """
    assert output(box, python(program)) == "done 7 True\n"


@pytest.mark.slow
def test_java_finds_its_own_processes_through_tmp(sandbox):
    assert "Jps" in output(sandbox(), need("jps"))


def test_script_tmux_and_pythons_pty_get_terminals(box):
    need("tmux")
    script = f"""
        script -qec 'test -t 0 && echo script > /dev/stderr && echo again > /dev/tty' /dev/null
        tmux new -d 'tty > /tmp/name; tmux wait -S done'\\; wait done; cut -c -9 /tmp/name
        {PYTHON} -c 'import pty; pty.spawn(["sh", "-c", "test -t 1 && echo python"])'
    """
    assert output(box, script).split() == ["script", "again", "/dev/pts/", "python"]


def test_opening_a_terminal_makes_it_a_new_sessions_own(sandbox):
    action = """
        name = os.ttyname(os.openpty()[1])
        if os.fork():
            os.wait(); os._exit(0)
        os.setsid(); os.open(name, os.O_RDWR | {}); open('/dev/tty')
    """
    for flags, result in (("0", "ok"), ("os.O_NOCTTY", "ENXIO")):
        assert inside(sandbox(), action.format(flags)) == unconfined(action.format(flags)) == result


@pytest.mark.parametrize("abi", [2, 99])
def test_no_other_terminal_can_be_opened_even_with_the_number_of_one_that_was_the_workloads(sandbox, monkeypatch, abi):
    abi = min(landlock.abi(), abi)
    monkeypatch.setattr(landlock, "abi", lambda: abi)
    box, other = sandbox(), sandbox()
    making = "import os; print(*(os.ttyname(os.openpty()[1]) for _ in range(8)))"
    once_its_own = output(box, python(making)).split()
    hosts = [os.openpty() for _ in once_its_own]
    job = other.spawn(python("import os; open('/tmp/n', 'w').write(os.ttyname(os.openpty()[1])); input()"))
    try:
        names = [os.ttyname(slave) for _, slave in hosts]
        others = output(other, "until test -s /tmp/n; do sleep 0.02; done; cat /tmp/n")
        opening = "os.open('{}', os.O_RDWR | os.O_NOCTTY)".format
        for name in (min(names, key=lambda name: name not in once_its_own), others):
            assert (unconfined(opening(name)), inside(box, opening(name))) == ("ok", "EACCES")
        assert inside(other, opening(others)) == "ok"
    finally:
        job.kill()
        for each in hosts:
            os.close(each[0]), os.close(each[1])


@pytest.mark.parametrize(
    ("make", "most", "error"),
    [
        ("os.open('/dev/ptmx', os.O_RDWR)", terminals.MAX_TERMINALS, "ENOSPC"),
        ("socket.socket(type=socket.SOCK_DGRAM)", datagrams.MAX_SOCKETS, "ENOBUFS"),
    ],
)
def test_only_so_many_can_be_open_at_once(sandbox, make, most, error):
    box = sandbox()
    assert [inside(box, f"[{make} for _ in range({count})]") for count in (most, most + 1)] == ["ok", error]


def test_ps_shows_the_workload_and_nothing_else(box):
    need("ps")
    job = box.spawn("exec sleep 77")
    with subprocess.Popen(["sleep", "77"]) as bystander:
        try:
            script = "until pgrep -x sleep > /dev/null; do :; done; ps -eo comm=; head -1 /proc/self/status; exit"
            assert sorted(output(box, script).split()) == ["Name:", "head", "ps", "sh", "sleep"]
            assert inside(box, f"open('/proc/{bystander.pid}/cmdline')") == "EACCES"
        finally:
            bystander.kill()
            job.kill()


def test_a_process_reads_only_its_own_memory_and_variables(box):
    assert inside(box, "proc = os.open('/proc', os.O_RDONLY); os.stat('self/task/', dir_fd=proc)") == "ok"
    for name in ("mem", "environ", "task/{pid}/mem"):
        assert inside(box, f"pid = os.getpid(); open(f'/proc/{{pid}}/{name}')") == "ok"
        assert inside(box, f"pid = os.getppid(); open(f'/proc/{{pid}}/{name}')") == "EACCES"
    box.spawn("exec sleep 77")
    pid = output(box, "until pgrep -x sleep; do :; done").strip()
    assert [inside(box, f"open('/proc/{pid}/{name}')") for name in ("cmdline", "environ")] == ["ok", "EACCES"]


def test_ipv6_loopback_is_the_sandboxs_own(sandbox):
    try:
        host = socket.create_server(("::1", 0), family=socket.AF_INET6)
    except OSError:
        pytest.skip("needs IPv6 on loopback")
    with host:
        box, port = sandbox(), host.getsockname()[1]
        connect = f"socket.create_connection(('::1', {port}))"
        assert (inside(box, connect), unconfined(connect)) == ("ECONNREFUSED", "ok")
    both = f"""
        servers = socket.create_server(('::1', {port}), family=socket.AF_INET6), socket.create_server(('', {port}))
        for address, server in zip(('::1', '127.0.0.1'), servers):
            client = socket.create_connection((address, {port})); server.accept()
    """
    assert inside(box, both) == "ok"


def test_a_datagram_pair_keeps_messages_apart_and_reaches_no_name(sandbox, tmp_path):
    pair = "one, other = socket.socketpair(type=socket.SOCK_DGRAM)\n"
    box = sandbox(files={"write": [tmp_path]})
    assert inside(box, pair + "one.send(b'a'); one.send(b'b'); assert other.recv(9) == b'a'") == "ok"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as host:
        host.bind(path := f"{tmp_path}/host")
        sends = f"one.sendto(b'x', '{path}')", f"one.sendmsg([b'x'], [], 0, '{path}')", f"one.connect('{path}')"
        assert [inside(box, pair + each) for each in sends] == ["EISCONN", "ok", "EISCONN"]
        assert select.select([host], [], [], 0)[0] == []
        assert (unconfined(pair + sends[1]), host.recv(9)) == ("ok", b"x")


def test_a_udp_socket_reaches_no_host_socket(sandbox):
    with socket.socket(type=socket.SOCK_DGRAM) as host:
        host.bind(("127.0.0.1", 0))
        box, to, udp = sandbox(), host.getsockname(), "socket.socket(type=socket.SOCK_DGRAM)."
        sends = f"sendto(b'x', {to})", f"sendmsg([b'x'], [], 0, {to})", f"connect({to})", f"bind({to})"
        assert [inside(box, udp + each) for each in sends] == ["ENETUNREACH", "ok", "ENETUNREACH", "EADDRNOTAVAIL"]
        assert select.select([host], [], [], 0)[0] == []
        assert (unconfined(udp + sends[1]), host.recv(9)) == ("ok", b"x")


RESOLVERS = {
    "c-ares": ["node", "-e", "dns.resolve4(process.argv[1], (error, found) => console.log(found?.[0] ?? 'none'))"],
    "musl": ["./look-up"],
}
_LOOK_UP = """
    #include <arpa/inet.h>
    #include <netdb.h>
    #include <stdio.h>
    int main(int count, char **words) {
        struct hostent *found = gethostbyname(words[1]);
        return puts(found ? inet_ntoa(*(struct in_addr *)found->h_addr) : "none") < 0;
    }
"""


@pytest.mark.parametrize("resolver", RESOLVERS)
def test_a_resolver_that_uses_udp_finds_only_granted_names(sandbox, tmp_path, resolver):
    if resolver == "musl":
        Path("look-up.c").write_text(textwrap.dedent(_LOOK_UP))
        subprocess.run([need("musl-gcc"), "-static", "-o", "look-up", "look-up.c"], check=True)
    else:
        need("node")
    with Http() as server:
        box = sandbox(workspace={"path": tmp_path}, network=[server.grant("a.test")])
        by_glibc = output(box, "getent ahostsv4 a.test").split()[0]
        assert [output(box, [*RESOLVERS[resolver], name]).strip() for name in ("a.test", "b.test")] == [
            by_glibc,
            "none",
        ]
