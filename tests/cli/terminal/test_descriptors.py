"""Descriptors above 2: those that the caller meant to pass work, and none gives a way to the host."""

import os
import shlex
import socket
import subprocess

import pytest
from support import IMMURE, PYTHON, immure, need, record, slow_elsewhere
from support.machines import as_toml
from support.terminal import Terminal


@pytest.fixture
def shell(wall, tmp_path, monkeypatch):
    """Runs a line in bash, where `run` is `immure run` behind the wall under test."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "wall.toml").write_text(as_toml(wall))
    (tmp_path / "file").write_text("one\ntwo\n")
    command = f"{shlex.join(IMMURE)} run -p {tmp_path}/wall.toml --workspace empty"
    monkeypatch.setenv("RUN", command)

    def run(line):
        script = f'run() {{ {command} "$@"; }}; {line}'
        return subprocess.run([need("bash"), "-c", script], input="", capture_output=True, text=True, timeout=300)

    return run


@slow_elsewhere
def test_descriptors_that_the_command_line_names_work(shell):
    script = """cat "$0"; read line <&3; echo "$line" >&5; cat /dev/fd/4 > "$1"; echo last"""
    line = f"{{ run -- sh -c '{script}' <(echo piped) >(tr a-z A-Z > out) 4<<<here 5>&1; wait $!; cat out; }} 3<file"
    done = shell(line)
    assert (done.stdout, "descriptor" in done.stderr) == ("piped\none\nlast\nHERE\n", False), done.stderr
    (started,) = (each for each in record() if each["operation"] == "command.start")
    assert started["descriptors"] == [3, 4, 5, 62, 63]


@pytest.mark.parametrize("wall", ["container"])
def test_a_leaked_descriptor_stays_outside_and_is_mentioned(shell):
    reading = f"{PYTHON} -ISc 'import os; os.write(1, os.read(7, 99))'"
    leaked = shell(f"run -- sh -c 'exec 6</dev/null; cat <&6; \"$@\"' sh {reading} 6<file 7<file")
    assert (leaked.stdout, "descriptors 6, 7 were not passed" in leaked.stderr) == ("", True)
    assert shell(f"run --fd 7 -- {reading} 7<file").stdout == "one\ntwo\n"
    assert "descriptor" not in shell("run -p <(echo) --report /dev/fd/3 -- true 3>report 40<file").stderr


@slow_elsewhere
def test_a_passed_file_cannot_be_reopened_for_writing(shell, tmp_path):
    script = "sh -c 'read line <&3; echo $line; echo changed > /proc/self/fd/3; chmod 0 /proc/self/fd/3'"
    assert shell(f"run -- {script} 3<file").stdout == "one\n"
    assert (tmp_path / "file").read_text() == "one\ntwo\n"
    shell(f"{script} 3<file; chmod 600 file")
    assert (tmp_path / "file").read_text() == "changed\n"


def test_no_folder_socket_terminal_or_writable_file_is_passed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "file").write_text("original")
    master, slave = os.openpty()
    opened = {
        "a folder": os.open(tmp_path, os.O_RDONLY),
        "only a path": os.open(path, os.O_PATH),
        "a writable file": os.open(path, os.O_WRONLY | os.O_APPEND),
        "a socket": socket.socket(socket.AF_UNIX).detach(),
        "a terminal": slave,
        "a device": os.open("/dev/zero", os.O_RDONLY),
    }
    try:
        listing = ["ls", "-d", *(f"/dev/fd/{number}" for number in opened.values())]
        assert subprocess.run(listing, pass_fds=list(opened.values()), capture_output=True).returncode == 0
        done = immure("run", "--workspace", "empty", "--", *listing, pass_fds=list(opened.values()))
    finally:
        for number in (master, *opened.values()):
            os.close(number)
    assert done.stdout == ""
    for kind, number in opened.items():
        assert f"descriptor {number} was not passed, since it is {kind}; " in done.stderr


@pytest.mark.parametrize("value", ["1", "77", "three"])
def test_a_descriptor_that_is_not_open_is_refused(project, value):
    refused = immure("run", "--fd", value, "--", "true")
    assert (refused.returncode, "not an open descriptor" in refused.stderr) == (125, True)


@pytest.mark.parametrize("wall", ["container", "process"])
def test_a_command_on_a_terminal_gets_them_too(shell):
    with Terminal(
        [need("bash"), "-c", "$RUN -- sh -c 'test -t 0 && cat /dev/fd/3 \"$0\"' <(echo piped) 3<file"]
    ) as shown:
        shown.expect(r"one\r\ntwo\r\npiped")


#: Two jobs that end only if they run at once.
INNER = (
    "all: a b\na b:\n\t@touch $@.began; timeout 60 sh -c 'until test -e a.began -a -e b.began; do sleep 0.05; done'\n"
)


@slow_elsewhere
def test_a_make_inside_shares_the_slots_of_one_outside(shell, tmp_path):
    (tmp_path / "inner").write_text(INNER)
    (tmp_path / "Makefile").write_text("all:\n\t+@$(RUN) -- sh -c 'echo $$MAKEFLAGS; make -f -' < inner\n")
    done = shell(f"{need('make')} -s -j2 PASSWORD=dummy")
    assert (done.returncode, "jobserver" in done.stderr, "descriptor" in done.stderr) == (0, False, False), done.stderr
    assert (done.stdout.startswith("s -j2 --jobserver-auth="), "dummy" in done.stdout) == (True, False)


@pytest.mark.parametrize("wall", ["container"])
@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), 9)", "os.write(giving, b'x' * 1000)"])
def test_a_command_can_neither_keep_slots_nor_make_them_up(shell, tmp_path, ending):
    os.mkfifo(slots := tmp_path / "slots")
    with open(slots, "rb+", buffering=0) as pool:
        pool.write(b"+++")
        program = (
            "import os; taking, giving = map(int, os.environ['MAKEFLAGS'].rpartition('=')[2].split(','))\n"
            f"os.write(1, os.read(taking, 1) + os.read(taking, 1)); {ending}"
        )
        done = shell(f"MAKEFLAGS='-j4 --jobserver-auth=fifo:{slots}' run -- {PYTHON} -ISc {shlex.quote(program)}")
        os.set_blocking(pool.fileno(), False)
        assert (done.stdout, pool.read(2000)) == ("++", b"+++")
