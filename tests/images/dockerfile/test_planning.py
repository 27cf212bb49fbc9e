"""From a Dockerfile's text to its plan."""

import os

import pytest

from immure.images.dockerfile.plan import DockerfileError, InlineFile, MakeFolder
from immure.images.dockerfile.planning import plan_file, plan_text
from immure.images.dockerfile.stage import DEFAULT_PATH
from immure.images.formats import Healthcheck, Settings, this_platform

BASE = Settings(env=["PATH=/base/bin", "HOME=/root"], cmd=["bash"], working_dir="/srv", labels={"kept": "yes"})


def plan(text, **options):
    return plan_text(text, "Dockerfile", lambda name: BASE, **options)


def last(body, **options):
    return plan(f"FROM base\n{body}", **options).stages[-1]


def test_instructions_that_change_no_file_become_the_configuration():
    stage = last(
        r"""
        MAINTAINER someone
        ENV PATH="/app/bin:$PATH" A=1 B=$A
        ENV OLD style of $A
        LABEL "a b"='$A' c=$A
        EXPOSE 80 53/UDP 9000-9001 8080:8${A}
        VOLUME ["/data", "/$A"]
        STOPSIGNAL SIGINT
        USER app:$A
        SHELL ["bash", "-ec"]
        CMD echo $A
        ENTRYPOINT ["tini", "--"]
        HEALTHCHECK --interval=1m30s --start-period=.5s --retries=2 CMD test -e $A
        """
    )
    assert stage.steps == ()
    assert stage.settings == Settings(
        env=["PATH=/app/bin:/base/bin", "HOME=/root", "A=1", "B=", "OLD=style of 1"],
        working_dir="/srv",
        labels={"kept": "yes", "a b": "$A", "c": "1"},
        exposed_ports={port: {} for port in ("80/tcp", "53/udp", "9000/tcp", "9001/tcp", "81/tcp")},
        volumes={"/data": {}, "/1": {}},
        stop_signal="SIGINT",
        user="app:1",
        shell=["bash", "-ec"],
        cmd=["bash", "-ec", "echo $A"],
        entrypoint=["tini", "--"],
        healthcheck=Healthcheck(["CMD-SHELL", "test -e $A"], interval=90 * 10**9, start_period=5 * 10**8, retries=2),
    )


def test_an_entry_point_drops_only_an_inherited_command():
    assert last("ENV A=1").settings.cmd == ["bash"]
    assert last('ENTRYPOINT ["x"]').settings.cmd is None


def test_scratch_has_only_a_path():
    (stage,) = plan("FROM scratch").stages
    assert (stage.base, stage.settings) == (None, Settings(env=[f"PATH={DEFAULT_PATH}"]))


def test_a_run_has_the_user_folder_and_variables_of_its_moment():
    before, folder, after = last(
        'RUN a \\\n # note\n  b\nUSER app\nWORKDIR x/../y\nENV A=1\nRUN --network=none --mount=type=cache,dst=c$A ["c"]'
    ).steps
    assert (before.argv, before.user, before.workdir, before.has_network) == (
        ("/bin/sh", "-c", "a   b"),
        "",
        "/srv",
        True,
    )
    assert "A" not in before.env and after.env["A"] == "1"
    assert folder == MakeFolder(origin=folder.origin, path="/srv/y", user="app")
    assert (after.argv, after.user, after.scratch_folders, after.has_network) == (("c",), "app", ("/srv/y/c1",), False)
    assert [step.origin.line for step in (before, folder, after)] == [2, 6, 8]


def test_an_argument_reaches_only_what_follows_its_declaration():
    text = """
        ARG OUTER=o TAG=1
        ARG IMAGE=base:$TAG
        FROM $IMAGE AS first
        RUN before
        ARG OUTER GIVEN=default INNER=$OUTER-i UNSET TARGETARCH
        RUN after
        FROM first AS child
        RUN inherited
        FROM base
        COPY --from=child /a /a
        RUN unrelated
    """
    planned = plan(text, arguments={"GIVEN": "$mine", "TAG": "2", "http_proxy": "p", "TYPO": "x"})
    first, child, other = planned.stages
    plain = {"PATH": "/base/bin", "HOME": "/root", "http_proxy": "p"}
    declared = {"OUTER": "o", "GIVEN": "$mine", "INNER": "o-i", "TARGETARCH": this_platform().architecture}
    assert first.base == "docker.io/library/base:2"
    assert first.steps[0].env == other.steps[1].env == plain
    assert first.steps[1].env == child.steps[0].env == plain | declared
    assert child.settings.env == BASE.env
    assert planned.unused_arguments == ("TYPO",)


def test_env_overrides_an_earlier_argument():
    stage = last("ARG A\nENV A=env-$A\nRUN x", arguments={"A": "given"})
    assert stage.steps[0].env["A"] == "env-given" and "A=env-given" in stage.settings.env


def test_only_the_stages_that_the_target_needs_are_planned():
    text = "FROM a AS One\nFROM $NONE AS two\nFROM c AS three\nCOPY --from=0 x x\nFROM three\nCOPY --from=tool:1 x x"
    asked = []
    stages = plan_text(text, "Dockerfile", lambda name: asked.append(name.familiar) or BASE).stages
    assert [stage.index for stage in stages] == [0, 2, 3] and asked == ["a:latest", "c:latest"]
    assert [stage.steps[0].source for stage in stages[1:]] == [0, "docker.io/library/tool:1"]
    assert stages[0].base.place.is_untrusted and stages[2].steps[0].source.place.is_untrusted
    assert [stage.name for stage in plan(text, target="ONE").stages] == ["one"]
    with pytest.raises(DockerfileError, match="did you mean `three`"):
        plan(text, target="thre")


@pytest.mark.parametrize(
    ("written", "destination"),
    [(".", "/srv/"), ("a", "/srv/a"), ("a/", "/srv/a/"), ("/", "/"), ("//a/.", "/a/"), ("../../../a", "/a")],
)
def test_a_destination_is_absolute_and_says_whether_it_is_a_folder(written, destination):
    assert last(f"COPY x {written}").steps[0].destination == destination


def test_copy_and_add():
    digest = f"sha256:{'0' * 64}"
    copy, add, download = last(
        'ARG U=app M=0755\nCOPY --link --chown=$U:0 --chmod=$M ["a b", "$U*", "/d/"]\nADD a.tar /\n'
        f"ADD --checksum={digest} https://example.com/$U /f"
    ).steps
    assert (copy.paths, copy.owner, copy.mode, copy.unpacks) == (("a b", "app*"), "app:0", 0o755, False)
    assert (add.paths, add.owner, add.mode, add.unpacks) == (("a.tar",), None, None, True)
    assert (download.paths, download.urls, download.checksum) == ((), ("https://example.com/app",), digest)


def test_here_documents():
    alone, script, within, copy = last(
        "ENV A=1\n"
        "RUN <<EOF\necho $A\n# kept\nEOF\n"
        "RUN <<-'EOF'\n#!/bin/awk -f\n\tBEGIN {}\n\tEOF\n"
        "RUN cat <<A >a && cat <<-B >b\none\nA\n\ttwo\nB\n"
        'COPY <<one x <<"two" /d/\n"$A" \\$A\none\n$A\ntwo\n'
    ).steps
    assert alone.argv == ("/bin/sh", "-c", "echo $A\n# kept\n")
    assert (script.argv, script.script) == ((), "#!/bin/awk -f\nBEGIN {}\n")
    assert within.argv[2] == "cat <<A >a && cat <<-B >b\none\nA\n\ttwo\nB"
    assert (copy.paths, copy.inline_files) == (("x",), (InlineFile("one", '"1" $A\n'), InlineFile("two", "$A\n")))


def test_directives():
    text = "# syntax=docker/dockerfile:1.7\n# escape=`\nFROM --platform=$BUILDPLATFORM base\nENV A=c:\\x `\n B=`$A"
    assert plan(text).stages[0].settings.env[2:] == ["A=c:\\x", "B=$A"]
    with pytest.raises(DockerfileError, match=r"line 1: `# syntax=example\.com/other` is not supported"):
        plan("# syntax=example.com/other\nFROM base")


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("ONBUILD RUN x", "ONBUILD is not supported"),
        ("RUNN x", "unknown instruction: RUNN; did you mean `RUN`"),
        ("RUN --security=insecure x", "RUN --security is not supported"),
        ("RUN --network=host x", "RUN --network=host is not supported"),
        ("RUN --mount=type=secret,id=a x", "RUN --mount=type=secret is not supported"),
        ("RUN --mount=target=/a x", "RUN --mount=type=bind is not supported"),
        ("RUN --mount=type=cache,target=/a,from=b x", "`from` in RUN --mount is not supported"),
        ("RUN <<EOF", "unterminated heredoc"),
        ("RUN", "RUN needs an argument"),
        ('RUN ["\\u0000"]', "it has a NUL"),
        ("COPY --parents a b", "COPY --parents is not supported"),
        ("COPY --chown a b", "COPY --chown needs a value"),
        ("COPY a", "COPY needs a source and a destination"),
        ("COPY --from=0 a b", "--from=0 is not an earlier stage"),
        ("COPY --from=$A a b", "--from cannot have a variable"),
        ("COPY --from=/etc a b", "'/etc' is a path on the host"),
        ("FROM oci:/var/lib/images", ".* is a path on the host"),
        ("FROM $NONE", r"`\$NONE` expands to ``"),
        ("FROM --platform=linux/s390x base", "FROM --platform=linux/s390x is not supported"),
        ("FROM a b", "write FROM IMAGE"),
        ("SHELL bash", "SHELL needs a list"),
        ("HEALTHCHECK --interval=5 CMD x", "`5` is not a duration"),
    ],
)
def test_what_is_not_supported_is_refused_by_name_and_line_before_any_image_is_pulled(line, problem):
    with pytest.raises(DockerfileError, match=f"^Dockerfile: line 3: {problem}"):
        plan_text(f"FROM base\nRUN first\n{line}\n", "Dockerfile", lambda name: pytest.fail(name))


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("COPY --chmod=u+x a b", "--chmod=u\\+x is not supported"),
        ("COPY https://example.com/a b", "COPY cannot download"),
        ("ADD https://example.com/a.git#main b", "ADD of a git repository"),
        ("COPY <<../a /b/\n../a", "the here-document"),
        ("EXPOSE http", "`http` is not a port"),
        ("STOPSIGNAL \x1b[2J", r"`\\x1b\[2J` is not a signal"),
        ('ENV A="${B:?say which}"', "B: say which"),
        ('ENV A="open', 'a closing " is missing'),
    ],
)
def test_a_bad_value_is_refused_by_its_line(line, problem):
    with pytest.raises(DockerfileError, match=f"^Dockerfile: line 2: {problem}"):
        last(line)


def test_a_base_with_triggers_is_refused():
    with pytest.raises(DockerfileError, match=r"line 1: .* has ONBUILD"):
        plan_text("FROM base", "Dockerfile", lambda name: Settings(on_build=["RUN x"]))


HOSTILE = {
    "doubling": ("ENV A=x\n" + "ENV A=$A$A\n" * 24, "a value is longer"),
    "repeating": (f"ENV A={'x' * 9000}\nUSER {'$A' * 9000}", "expands to more"),
    "replacing": (f"ENV A={'x' * 9000}\nUSER ${{A//?/$A}}", "expands to more"),
    "nested variables": (f"USER {'${A:-' * 2000}{'}' * 2000}", "nested more than"),
    "nested before a here-document": (f"RUN <<A {'${A:-' * 200}{'x' * 9000}{'}' * 200}\nA", "too long"),
    "nested lists": (f"CMD {'[' * 20_000}", "nested too deeply"),
    "ports": ("EXPOSE 1-65535\n" + "EXPOSE 1\n" * 40, "expands to more"),
    "stages": (f"FROM base AS s\nENV A={'x' * 60_000}\n" + "FROM s AS s\n" * 50, "expands to more"),
    "instructions": ("RUN x\n" * 2001, "at most 2000 instructions"),
    "size": ("#" * 600_000, "at most 512 KiB"),
}


@pytest.mark.parametrize("kind", HOSTILE)
def test_a_hostile_file_meets_a_limit(kind):
    with pytest.raises(DockerfileError, match=HOSTILE[kind][1]):
        last(HOSTILE[kind][0])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_as_a_clean_one(tmp_path, encoding):
    text = "FROM base\nRUN a \\\n b\nCOPY <<EOF /é\none\nEOF\n"
    (tmp_path / "Dockerfile").write_text(text, encoding=encoding, newline="\r\n")
    assert plan_file(f"{tmp_path}/Dockerfile", lambda name: BASE) == plan_text(
        text, f"{tmp_path}/Dockerfile", lambda name: BASE
    )


def test_a_dockerfile_is_a_regular_file_that_does_not_lead_out_of_its_context(tmp_path):
    context = tmp_path / "context"
    (context / "sub").mkdir(parents=True)
    for folder in (tmp_path, context):
        (folder / "real").write_text("FROM scratch")
    (context / "sub/in").symlink_to("../real")
    (context / "out").symlink_to("../real")
    (context / "up").symlink_to("..")
    os.mkfifo(context / "fifo")
    for path in (context / "sub/in", tmp_path / "real"):
        assert plan_file(str(path), None, context=str(context)).stages
    for name, problem in {"out": "leads out", "up/real": "leads out", "fifo": "regular", "no": "no such"}.items():
        with pytest.raises(DockerfileError, match=problem):
            plan_file(str(context / name), None, context=str(context))
