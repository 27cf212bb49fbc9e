"""G5: without a cgroup, memory counts wherever a workload keeps it. Every hog is bounded in case it does not."""

import textwrap

import pytest
from support import container_only, immure, on_the_hosts_kernel, record
from support.processes import python
from support.this_host import need_no_filter

PRELUDE = """
import ctypes, mmap, os, resource, socket, sys, time
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
libc, size_t, MIB, kept = ctypes.CDLL(None, use_errno=True), ctypes.c_size_t, 1 << 20, []
libc.mmap.restype = libc.shmat.restype = ctypes.c_void_p

def mapping(length, flags, file=-1):
    return libc.mmap(None, size_t(length), 3, flags, file, ctypes.c_long(0))

def memory_file():
    file = libc.memfd_create(b"hoard", 0)
    for _ in range(16):
        os.write(file, bytes(MIB))
    return file

def fill(sender):
    sender.setblocking(False)
    sent = 0
    try:
        while True:
            sent += sender.send(bytes(32768))
    except BlockingIOError:
        return sent
"""

#: Each holds between 100 and 200 MiB, in no process's resident size.
HOGS = {
    "a shared mapping that is dropped from the page tables": """
        for _ in range(12):
            kept.append(piece := mmap.mmap(-1, 16 * MIB))
            piece[::4096] = bytes(4096)
            piece.madvise(mmap.MADV_DONTNEED)
    """,
    "a shared mapping that is cut short": """
        for _ in range(12):
            start = mapping(16 * MIB, mmap.MAP_SHARED | mmap.MAP_ANONYMOUS)
            ctypes.memset(start, 1, 16 * MIB)
            time.sleep(0.05)
            libc.munmap(ctypes.c_void_p(start + 4096), size_t(16 * MIB - 4096))
    """,
    "a memory file that is only mapped": """
        for _ in range(12):
            mapping(16 * MIB, mmap.MAP_PRIVATE, file := memory_file())
            os.close(file)
    """,
    "a memory file in flight": """
        sender, receiver = socket.socketpair()
        for _ in range(12):
            socket.send_fds(sender, [b"x"], [file := memory_file()])
            os.close(file)
    """,
    "a memory file of an undumpable process": """
        libc.prctl(4, 0, 0, 0, 0)
        kept = [memory_file() for _ in range(12)]
    """,
    "page tables": """
        start = mapping(64 << 30, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000)
        libc.madvise(ctypes.c_void_p(start), size_t(64 << 30), mmap.MADV_NOHUGEPAGE)
        for offset in range(0, 64 << 30, 2 * MIB):
            ctypes.string_at(start + offset, 1)
    """,
    "Unix sockets": """
        for _ in range(450):
            kept.append(pair := socket.socketpair())
            fill(pair[0]), fill(pair[1])
    """,
    "Unix sockets whose senders have closed": """
        for _ in range(700):
            sender, receiver = socket.socketpair()
            fill(sender), sender.close(), kept.append(receiver)
    """,
    "TCP sockets": """
        listener, sent = socket.create_server(("127.0.0.1", 0)), 0
        while sent < 128 * MIB:
            kept += [sender := socket.create_connection(listener.getsockname()), listener.accept()]
            sent += fill(sender)
    """,
}
#: These need namespaces of the sandbox's own.
CONTAINER_HOGS = {
    "connections that are never accepted": """
        (listener := socket.socket(socket.AF_UNIX)).bind("\\0hoard")
        listener.listen(1000)
        for _ in range(700):
            with socket.socket(socket.AF_UNIX) as sender:
                sender.connect("\\0hoard"), fill(sender)
    """,
    "System V segments": """
        for _ in range(10):
            ctypes.memset(start := libc.shmat(libc.shmget(0, size_t(16 * MIB), 0o600), None, 0), 1, 16 * MIB)
            libc.shmdt(ctypes.c_void_p(start))
    """,
    "System V messages": """
        for _ in range(8000):
            queue = libc.msgget(0, 0o600)
            for _ in range(2):
                libc.msgsnd(queue, b"\\1" + bytes(8199), size_t(8192), 0)
    """,
    "System V semaphores": """
        for _ in range(64):
            libc.semget(0, 32000, 0o600)
    """,
}


def program(body, linger):
    return python(f"{PRELUDE}\n{textwrap.dedent(body)}\ntime.sleep({linger})")


def require_counted(sandbox, body, limit="64M"):
    # A second round follows, in case another test frees as much shared memory just as the first one is allocated.
    result = sandbox(limits={"memory": limit}).run(program("\ntime.sleep(10)\n".join([textwrap.dedent(body)] * 2), 20))
    assert (result.exit_code, result.ended, result.limits_hit) == (137, "memory", ("memory",)), result.stderr
    roomy = sandbox(limits={"memory": "8G"}).run(program(body, 0))
    assert (roomy.exit_code, roomy.limits_hit) == (0, ()), roomy.stderr


def usage_in_record(box):
    return [entry["usage"] for entry in record(box.task.id) if entry["operation"] == "command.end"][-1]


@pytest.mark.parametrize("place", HOGS)
@pytest.mark.parametrize("wall", ["container", pytest.param("process", marks=pytest.mark.slow)])
def test_memory_outside_any_resident_set_counts(sandbox, no_cgroup, place):
    require_counted(sandbox, HOGS[place])


@pytest.mark.parametrize("place", CONTAINER_HOGS)
@container_only
def test_memory_that_no_process_holds_counts(sandbox, no_cgroup, place):
    require_counted(sandbox, CONTAINER_HOGS[place])


@container_only
def test_what_waits_in_pipes_counts_and_an_empty_pipe_does_not(sandbox, no_cgroup):
    pipes = """
        for _ in range(500):
            os.set_blocking((pipe := os.pipe())[1], False)
            os.write(pipe[1], bytes({}))
    """
    require_counted(sandbox, pipes.format(65536), "24M")
    assert sandbox(limits={"memory": "24M"}).run(program(pipes.format(0), 0.3)).ended == "exited"


@container_only
def test_idle_sockets_are_not_taken_for_full_ones(sandbox, no_cgroup):
    idle = """
        (listener := socket.socket(socket.AF_UNIX)).bind("\\0idle")
        listener.listen(1000)
        for _ in range(300):
            kept += [socket.socketpair()[0], client := socket.socket(socket.AF_UNIX)]
            client.connect("\\0idle")
    """
    assert sandbox(limits={"memory": "32M"}).run(program(idle, 0.3)).ended == "exited"


@container_only
def test_shared_memory_counts_once_however_it_is_held(sandbox, no_cgroup):
    shared = """
        for file in (libc.memfd_create(b"shared", 0), os.open("/dev/shm/shared", os.O_RDWR | os.O_CREAT)):
            os.ftruncate(file, 32 * MIB)
            ctypes.memset(mapping(32 * MIB, mmap.MAP_SHARED, file), 1, 32 * MIB)
        ctypes.memset(mapping(32 * MIB, mmap.MAP_SHARED | mmap.MAP_ANONYMOUS), 1, 32 * MIB)
        os.fork()
    """
    result = sandbox(limits={"memory": "124M"}).run(program(shared, 0.3))
    assert (result.exit_code, result.limits_hit) == (0, ())


@on_the_hosts_kernel
def test_without_a_cgroup_a_thread_cannot_have_descriptors_of_its_own(sandbox, no_cgroup):
    need_no_filter()
    calls = "print(libc.unshare(0x400), libc.syscall(436, 100, 100, 2), libc.unshare(0), libc.syscall(436, 99, 99, 0))"
    assert sandbox().run(program(calls, 0)).text == "-1 -1 0 0\n"


@container_only
def test_the_record_has_no_peak_where_a_resident_size_would_mislead(sandbox, either_mechanism):
    box = sandbox()
    result = box.run(program("kept = [memory_file() for _ in range(8)]", 1.5))
    assert (result.usage.peak_memory, set(usage_in_record(box))) == (0, {"seconds", "cpu_seconds"})
    result = box.run(program("kept = b'x' * (60 * MIB)", 0))
    assert usage_in_record(box)["peak_memory"] == result.usage.peak_memory >= 60 << 20


@on_the_hosts_kernel
def test_the_record_does_not_give_inits_size_as_a_small_commands_peak(sandbox):
    (box := sandbox()).run(["true"])
    assert set(usage_in_record(box)) == {"seconds", "cpu_seconds"}


@container_only
def test_the_record_has_no_usage_that_init_did_not_report(sandbox):
    box = sandbox(files={"home": "small"}, limits={"disk": "1M"})
    assert box.run("head -c 4M /dev/zero > ~/hoard; sleep 20").ended == "disk"
    assert set(usage_in_record(box)) == {"seconds"}


@pytest.mark.parametrize("folder", ["/tmp", "/dev/shm", "$HOME"])
@container_only
def test_a_full_private_folder_says_that_it_counts_as_memory(run, folder):
    def said(size, *options):
        return immure(*run, *options, "--", "sh", "-c", f"head -c {size} /dev/zero > {folder}/file; exit 1").stderr

    assert "are kept in memory and count towards its limit" in (full := said("80M", "--memory", "64M"))
    assert "raise --memory" in full
    assert "kept in memory" not in said("1M", "--memory", "64M")


@on_the_hosts_kernel
def test_private_folders_share_the_blame_for_a_kill_only_where_they_are_memory(sandbox, wall):
    box = sandbox(limits={"memory": "96M"})
    box.run("head -c 48M /dev/zero > ${TMPDIR:-/tmp}/file")
    assert box.run(program("kept = b'x' * (192 * MIB)", 20)).ended == "memory"
    assert any(each.kind == "full" for each in box.notices) == (wall == "container")


@container_only
def test_private_folders_that_are_full_at_the_disk_limit_name_that_one(sandbox):
    box = sandbox(limits={"disk": "4M"})
    for _ in range(2):
        assert box.run("head -c 8M /dev/zero > /tmp/file").exit_code == 1
    (notice,) = (each for each in box.notices if each.kind == "full")
    assert "raise --disk" in notice.message
