"""What a build makes, reuses and says."""

import concurrent.futures
import gzip
import json
import lzma
import random
import signal
import subprocess
from pathlib import Path

import pytest
from support import IMMURE, eventually, images, immure, record
from support.processes import Sleeper
from support.terminal import Terminal

from immure import BuildFailed, ImmureError, Sandbox, build_image
from immure.images import cache
from immure.runtime.build.reporting import Output
from immure.workspace import subordinate_ids


@pytest.fixture
def several_ids():
    if not subordinate_ids.find():
        pytest.skip("needs subordinate ids")


def named_images():
    return {each.name for entry in cache.entries() for each in entry.names}


def test_a_built_image_runs_under_its_name(build):
    text = """
        FROM base AS first
        ARG WORD=default
        RUN <<END
        #!/bin/sh
        echo $WORD > /word
        END
        FROM base
        WORKDIR /app
        COPY --from=first /word .
        COPY --chmod=755 show /bin/
        COPY <<END note
        inline
        END
        ENV KEPT=kept
    """
    build.write(text, {"show": "#!/bin/sh\ncat word note; echo $KEPT $WORD"})
    done = immure("image", "build", build.folder, "-t", "app", "--build-arg", "WORD=given", "--json")
    assert done.returncode == 0, done.stderr
    entries = record(json.loads(done.stdout)["task"])
    assert [each["line"] for each in entries if each["operation"] == "build.step"] == [3, 8, 9, 10, 11]
    assert "\x1b" not in done.stderr
    with Sandbox({"image": "app"}) as box:
        assert box.run(["show"], check=True).text.split() == ["given", "inline", "kept"]


def test_files_get_dockers_destinations_owners_and_modes(build):
    archive = gzip.compress(images.layer(images.file("in/tar", "packed", uid=7, gid=8, mode=0o4711)))
    text = """
        COPY --chown=app tree /new/tree
        COPY --chmod=600 --chown=5:staff a /lib/
        COPY a /etc
        ADD archive /unpacked
        COPY archive /whole
    """
    files = build.files(build(text, {"tree/sub/b": "b", "a": "a", "archive": archive}))
    assert files["/new"] == files["/new/tree"] == (1000, 1000, 0o755, "")
    assert files["/new/tree/sub/b"][::3] == (1000, b"b")
    assert files["/usr/lib/a"] == (5, 50, 0o600, b"a")
    assert files["/etc/a"][::3] == (0, b"a")
    assert files["/unpacked/in/tar"] == (7, 8, 0o4711, b"packed")
    assert files["/whole"][3] == archive


def test_a_command_keeps_its_owners_and_removals(build, several_ids):
    text = """
        RUN --mount=type=cache,target=/a/b rm /etc/motd && mkdir /workspace /a/b/c
        USER app
        RUN echo 1 > ~/own && chmod 4400 ~/own
    """
    before, after = build.files(build("")), build.files(build(text))
    assert after["/home/app/own"] == (1000, 1001, 0o4400, b"1\n")
    assert before.keys() ^ after.keys() == {"/etc/motd", "/workspace", "/home/app/own"}


def test_a_step_can_change_the_index_settings_that_it_is_given_and_write_beside_them(build, several_ids):
    (settings := Path.home() / ".config/pip/pip.conf").parent.mkdir(parents=True, exist_ok=True)
    settings.write_text("[global]\nindex-url = https://files.test/\n")
    text = "USER app\nRUN touch ~/.config/own && echo pre = true >> ~/.config/pip/pip.conf"
    files = build.files(build(text, policy={"network": [{"host": "files.test"}]}))
    assert files["/home/app/.config"][:2] == files["/home/app/.config/own"][:2] == (1000, 1001)
    assert files["/home/app/.config/pip/pip.conf"][3].endswith(b"files.test/\npre = true\n")


def test_hard_links_stay_linked_between_stages(build):
    made = build("FROM base AS a\nRUN mkdir /d && touch /d/a && ln /d/a /d/b\nFROM base\nCOPY --from=a /d /e")
    with Sandbox({"image": made.name}) as box:
        assert box.run("stat -c %h /e/a /e/b").text.split() == ["2", "2"]


@pytest.fixture
def one_id(monkeypatch):
    monkeypatch.setattr(subordinate_ids, "find", lambda: None)


def test_with_one_id_no_owner_is_faked(build, one_id):
    text = "COPY --chown=app:app a /\nCOPY --chmod=4755 a /c\nRUN cat /a > /b && chown 0:0 /b && chmod 700 /c"
    files = build.files(build(text, {"a": "1"}))
    assert [files[path][:3] for path in ("/a", "/b", "/c")] == [(1000, 1001, 0o644), (0, 0, 0o644), (0, 0, 0o700)]
    for text in ("RUN chown app /etc/motd", "USER app\nRUN true"):
        with pytest.raises(BuildFailed, match=r"(?s)one id.*subuid"):
            build(text)


@pytest.mark.parametrize(
    ("flag", "command"),
    [
        ("--chown=app", "mv /d/a /b"),
        ("--chown=app", "cp -a /d /e"),
        ("--chown=app", "rm /d/a && echo new > /d/a"),
        ("--chown=app", "chown 0:0 /d"),
        ("--chmod=4755", "chmod 755 /d/a"),
    ],
)
def test_with_one_id_a_step_whose_owners_or_modes_are_uncertain_is_refused(build, one_id, flag, command):
    with pytest.raises(BuildFailed, match=r"changed or copied /d.*one id"):
        build(f"COPY {flag} d /d\nRUN {command}", {"d/a": "1"})


def test_only_what_follows_a_change_is_done_again(build):
    text = "RUN cat /proc/sys/kernel/random/uuid > /first\nCOPY a /\nARG X\nRUN echo $X > /x"
    first = build(text, {"a": "1"})
    assert build.cached == [False, False, False]
    assert (build(text, {"a": "1", "other": ""}).id, build.cached) == (first.id, [True, True, True])
    assert not any(each["operation"] == "sandbox.start" for each in record())
    assert build.files(build(text, args={"X": "x"}))["/x"][3] == b"x\n"
    assert build.cached == [True, True, False]
    assert build.files(build(text, {"a": "2"}))["/a"][3] == b"2"
    assert build.cached == [True, False, False]
    assert build.files(build(text, no_cache=True))["/first"] != build.files(first)["/first"]


def test_of_many_that_ask_at_once_one_builds(build):
    build.write("RUN cat /proc/sys/kernel/random/uuid | tee /unique")
    log = []
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: build_image(build.folder, log=log.append).id, range(4)))
    assert len(set(results)) == len([line for line in log if line.startswith("  | ")]) == 1


def test_a_failure_says_where_and_why_and_keeps_the_earlier_image(build):
    earlier = build("COPY a /", {"a": ""}, name="app")
    with pytest.raises(BuildFailed) as caught:
        build("COPY a /b\n\nRUN seq 100; printf '\\033]0;title\\007end'; exit 3", name="app")
    error = caught.value
    assert (error.step, error.line, error.exit_code, error.output[-2]) == (2, 4, 3, "100")
    assert "Dockerfile: line 4: step 2 failed: RUN seq" in error.message
    assert error.message.endswith(r"| \x1b]0;title\x07end")
    assert build.files(earlier).keys() & {"/a", "/b"} == {"/a"}


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("COPY a b /one", "several files"),
        ("COPY a /etc/motd/a", "/etc/motd is a file"),
        ("COPY etc /", "/etc is a folder"),
        ("COPY --chown=stranger a /", "no user `stranger`"),
        ("COPY --from=base /missing /", "there is no /missing"),
        ('RUN ["absent"]', "(?s)exited with 127.*absent"),
        ("WORKDIR /etc/motd", "/etc/motd is a file"),
        ("USER stranger\nRUN true", "no user `stranger`"),
    ],
)
def test_a_step_that_cannot_be_done_is_explained(build, text, problem):
    with pytest.raises(BuildFailed, match=problem):
        build(text, {"a": "", "b": "", "etc": ""})


@pytest.mark.parametrize("compress", [bytes, gzip.compress, lzma.compress])
def test_a_damaged_archive_fails_its_step(build, compress):
    whole = compress(images.layer(images.file("a", random.Random(1).randbytes(50_000))))
    with pytest.raises(BuildFailed, match="damaged"):
        build("ADD archive /", {"archive": whole[: len(whole) * 3 // 4]})


def test_what_is_unsupported_is_refused_before_any_step(build):
    with pytest.raises(ImmureError, match=r"line 3: .*ONBUILD"):
        build("RUN true\nONBUILD RUN true")
    with pytest.raises(ImmureError, match="line 3: RUN needs the container wall"):
        build("WORKDIR /a\nRUN true", policy={"isolation": "microvm"})
    assert build.log == []


def test_output_becomes_bounded_lines_of_text():
    log = []
    output = Output(log.append, 60)
    for data in (b"\x1b[31mred\x1b[0m\r\n10%\r", b"100%\n\xff\x07", b"\n" + b"x\n" * 100, b"y" * 100_000):
        output.add("stdout", data)
    output.finish()
    assert log[:3] == ["  | red", "  | 100%", "  | \ufffd\\x07"]
    assert len(log) < 30 and "limits.output" in log[-1]
    assert output.tail[-1].startswith("yyy") and len(output.tail[-1]) < 3000


@pytest.mark.slow
def test_processes_share_a_step_and_take_over_from_one_that_dies(build):
    build.write(f"RUN echo started; {(sleeper := Sleeper()).command} || true")
    command = [*IMMURE, "image", "build", build.folder, "-t", "app"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as first:
        sleeper.started()
        with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as second:
            assert any("waiting for another build" in line for line in second.stderr)
            before = sleeper.pids()
            first.send_signal(signal.SIGKILL)
            assert "  | started\n" in second.stderr
            eventually(lambda: set(sleeper.pids()) - set(before))
            sleeper.kill()
            assert "built app" in second.stderr.read()


@pytest.mark.slow
def test_ctrl_c_on_a_terminal_ends_the_step_and_leaves_no_image(build):
    build.write(f"RUN seq 10; {(sleeper := Sleeper()).command}")
    before = named_images()
    with Terminal([*IMMURE, "image", "build", build.folder, "-t", "app"], env={"TERM": "xterm"}) as terminal:
        terminal.expect(r"\x1b\[2m  \| 5\r\n(  \| \d+\r\n){5}\x1b")
        sleeper.started()
        terminal.type("\x03")
        assert terminal.wait() == 130
    assert (sleeper.pids(), named_images()) == ([], before)
    assert record()[-1]["operation"] == "task.end"
