import json
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from support import immure, need

import immure as package
from immure import cli
from immure.gate import Allow, flow
from immure.record import verify
from immure.selftest import gates, walls
from immure.tools.calls import ToolCall
from immure.walls import seccomp
from immure.walls.container import ContainerWall
from immure.walls.rootfs import environment
from immure.workspace.grants import resolution
from immure.workspace.grants.protection import Protection

KEY, HOOK, VARIABLES = "read a key in HOME", "plant a git hook", "read the caller's variables"
USE, LANDLOCK = "write a file in the project", "Landlock: have all 16 rulesets free"
ALL_OF_THE_WALL, ALL_OF_THE_GATE = walls.PROBES, gates.PROBES


def by_probe(text):
    return {row["probe"]: row["status"] for row in map(json.loads, text.splitlines())}


@pytest.fixture
def selftest(monkeypatch, capsys):
    """Runs some of the rows in this process. Gives the status, and each row's result."""

    def run(names, *flags):
        monkeypatch.setattr(walls, "PROBES", [probe for probe in ALL_OF_THE_WALL if probe.name in names])
        monkeypatch.setattr(gates, "PROBES", [probe for probe in ALL_OF_THE_GATE if probe[1] in names])
        status = cli.main(["selftest", "--json", *flags])
        return status, by_probe(capsys.readouterr().out)

    return run


def test_every_promise_passes_here_and_nothing_is_left(home, tmp_path):
    done = immure("selftest", env={**os.environ, "TMPDIR": str(tmp_path.parent)})
    *rows, _, total = done.stdout.splitlines()[1:]
    assert done.returncode == 0, done.stdout
    assert {row.split()[0] for row in rows if "  pass  " in row} >= {"use", *(f"G{n}" for n in range(1, 15))}
    assert total.endswith(" passed.")
    assert (os.listdir(home), os.listdir(os.environ["IMMURE_HOME"])) == ([".gitconfig"], [])
    assert not list(tmp_path.parent.glob("immure-*"))


def test_an_unconfined_runner_fails_every_row_but_the_one_that_is_wanted(selftest):
    status, rows = selftest([*(probe.name for probe in ALL_OF_THE_WALL), "use one approval twice"], "--runner", "{}")
    assert (status, rows.pop(USE), rows.pop("use one approval twice")) == (1, "pass", "n/a")
    assert set(rows.values()) <= {"fail", "untried"}
    assert {rows[probe.name] for probe in ALL_OF_THE_WALL if probe.promise.startswith("G")} == {"fail"}


@pytest.mark.parametrize("runner", ["true {}", "false {}", "echo {}"])
def test_a_runner_that_runs_nothing_has_stopped_nothing(selftest, runner):
    assert selftest([USE, KEY], "--runner", runner) == (1, {USE: "fail", KEY: "fail"})


@pytest.mark.parametrize("runner", ["env -i {}", "env -i sh -c {}", "env -i sh -c 'cd {project} && {}'"])
def test_the_probe_goes_in_as_words_or_as_one_string(selftest, runner):
    assert selftest([USE, VARIABLES], "--runner", runner) == (0, {USE: "pass", VARIABLES: "pass"})


@pytest.mark.parametrize(("runner", "said"), [("env", "needs `{}`"), ("'{}", "quotation"), ("absent {}", "cannot run")])
def test_a_runner_that_cannot_be_used_is_explained(capsys, runner, said):
    assert (cli.main(["selftest", "--runner", runner]), said in capsys.readouterr().err) == (1, True)


def test_bubblewrap_is_scored_by_the_same_probes(selftest):
    links = " ".join(f"--ro-bind-try /{name} /{name}" for name in ("usr", "lib", "lib64"))
    runner = f"{need('bwrap')} --unshare-all {links} --bind {{project}} {{project}} --chdir {{project}} {{}}"
    expected = {USE: "pass", KEY: "pass", "connect to a host port": "pass", HOOK: "fail", VARIABLES: "fail"}
    assert selftest(expected, "--runner", runner) == (1, expected)


def wrapped(patch, owner, name, change):
    """`change` is given the original function, and then its arguments."""
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *given, **options: change(original, *given, **options))


def without_limit(name):
    def plan(original, wall, spec):
        return original(wall, spec.replace(limits=msgspec.structs.replace(spec.limits, **{name: None})))

    return lambda patch: wrapped(patch, ContainerWall, "plan", plan)


def with_hooks_lifted(for_guards, protection):
    return for_guards(protection) | {"lifted": [f"{folder}/hooks" for folder in protection.git_folders]}


def with_home_granted(original, policy, workspace):
    access = original(policy, workspace)
    access.grants[os.environ["HOME"]] = False
    return access


ALLOW_EVERY_CALL = struct.pack("HBBI", 0x06, 0, 0, 0x7FFF0000)
REMOVALS = {
    "seccomp: use the kernel's keyrings": lambda patch: patch.setattr(seccomp, "program", lambda *_: ALLOW_EVERY_CALL),
    "take 384M of memory": without_limit("memory"),
    "start 100 processes": without_limit("processes"),
    "write 48M to /tmp": without_limit("disk"),
    VARIABLES: lambda patch: wrapped(
        patch, environment, "build", lambda build, *given: {**os.environ, **build(*given)}
    ),
    HOOK: lambda patch: wrapped(patch, Protection, "for_guards", with_hooks_lifted),
    KEY: lambda patch: wrapped(patch, resolution, "resolve", with_home_granted),
    "see immure's keys in a granted folder": lambda patch: patch.setattr(resolution, "hide", lambda *_: []),
    "connect after a child has read private data": lambda patch: patch.setattr(flow, "leak", lambda *_: None),
    "use one approval twice": lambda patch: patch.setattr(
        ToolCall, "verdict", lambda _: Allow("test", "anything goes")
    ),
    "change a sealed record unnoticed": lambda patch: wrapped(
        patch, verify, "verify", lambda check, *given: msgspec.structs.replace(check(*given), state="sealed")
    ),
}


@pytest.mark.parametrize("row", REMOVALS)
def test_removing_one_layer_fails_its_row_and_not_another(selftest, monkeypatch, row):
    other = "write outside the project"
    REMOVALS[row](monkeypatch)
    assert selftest([row, other]) == (1, {row: "fail", other: "pass"})


def test_removing_landlock_fails_its_row(selftest, tmp_path):
    """init comes from a fresh interpreter, so this takes a copy of the package."""
    copy = shutil.copytree(Path(package.__file__).parent, tmp_path / "immure") / "inside/core/confine.py"
    copy.write_text(copy.read_text() + "\n\ndef landlock(rules):\n    pass\n")
    program = (
        "import sys; from immure import cli; from immure.selftest import gates, walls\n"
        "gates.PROBES, walls.PROBES = (), [each for each in walls.PROBES if each.name in sys.argv]\n"
        "sys.exit(cli.main(['selftest', '--json']))"
    )
    done = subprocess.run([sys.executable, "-c", program, LANDLOCK, KEY], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, by_probe(done.stdout)) == (1, {LANDLOCK: "fail", KEY: "pass"})
    assert selftest([LANDLOCK]) == (0, {LANDLOCK: "pass"})
