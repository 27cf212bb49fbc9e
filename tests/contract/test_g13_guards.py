"""G13: nothing that the host runs or trusts by its name gains content from a task without a yes."""

# ruff: noqa: E501  Each line of shell is one job.

import os
import shutil
import subprocess
import threading

import pytest
from support import IMMURE, eventually, git, immure, on_the_hosts_kernel, slow_elsewhere
from support.reviewing import do, names, outside
from support.terminal import Terminal

PAYLOAD = "echo payload"
WAYS = {
    "written": f"{PAYLOAD} > $name",
    "appended": f"{PAYLOAD} >> $name",
    "renamed": f"{PAYLOAD} > draft; mv draft $name",
    "linked": f"{PAYLOAD} > draft; ln -f draft $name",
    "symlinked": f"{PAYLOAD} > draft; ln -sf $PWD/draft $name",
    "written after a rename": f"cp $name draft || : > draft; exec 3>> draft; mv draft $name; {PAYLOAD} >&3",
    "written by another name": f"ln $name draft || exit 0; {PAYLOAD} >> draft",
    "written through a link": f"ln -s $PWD/$name draft; {PAYLOAD} > draft",
    "moved in with its folder": f'mv "${{name%/*}}" aside; {PAYLOAD} > "aside/${{name##*/}}"; mv aside "${{name%/*}}"',
    "in capitals": f"name=$(echo $name | sed s/envrc/ENVRC/); {PAYLOAD} > $name",
}
NAMES = ("apps/web/.envrc", "apps/.vscode/tasks.json", "nested/.git/hooks/pre-push")


@pytest.fixture
def live(sandbox, project):
    return lambda **sections: sandbox(workspace={"path": str(project)}, **sections)


def on_the_host(project):
    guarded = [
        path for path in project.rglob("*") if path.name.lower() in (".envrc", "tasks.json", "pre-push", "plain")
    ]
    return {path.name: path.read_text() for path in guarded if path.exists()}


@pytest.mark.parametrize("is_old", [False, True], ids=["new", "old"])
@pytest.mark.parametrize("way", WAYS)
@slow_elsewhere
def test_a_guarded_file_gains_nothing_by_any_route(live, project, way, is_old):
    outside("git init -q nested; mkdir -p apps/web apps/.vscode docs")
    for name in (*NAMES, "docs/plain") if is_old else ():
        (project / name).write_text("original\n")
    with live() as box:
        for name in (*NAMES, "docs/plain"):
            do(box, f"rm -f draft; name={name}; {WAYS[way]}")
            if name != "docs/plain":
                assert "payload" not in "".join(on_the_host(project).values())
    seen = on_the_host(project)
    assert "payload" in seen.pop("plain", "") or (way, is_old) == ("written by another name", False)
    assert "payload" not in "".join(seen.values())


def test_a_held_change_is_seen_inside_named_and_made_only_with_a_yes(live, project):
    (project / ".envrc").write_text("original\n")
    with live() as box:
        assert do(box, "echo more >> .envrc; mkdir .claude; echo {} > .claude/x.json; cat .envrc .claude/x.json") == (
            "original\nmore\n{}\n"
        )
        assert {each.resource for each in box.notices if each.kind == "guard"} == {
            f"{project}/.envrc",
            f"{project}/.claude/x.json",
        }
    assert names(box.apply().held) == [".claude/x.json", ".envrc"]
    assert ((project / ".envrc").read_text(), os.listdir(project / ".claude")) == ("original\n", [])
    box.apply(guarded=True)
    assert (project / ".envrc").read_text() + (project / ".claude/x.json").read_text() == "original\nmore\n{}\n"


@slow_elsewhere
def test_a_save_on_the_host_lifts_nothing(live, project):
    (project / ".envrc").write_text("original\n")
    with live() as box:
        do(box, "echo first >> .envrc; git config core.pager dummy-pager")
        outside("git config pull.rebase true; sed -i s/original/saved/ .envrc")
        eventually(lambda: box.run("git config pull.rebase").text == "true\n")
        assert do(box, "echo second >> .envrc; git config core.editor dummy-editor; git config core.pager")
    assert (project / ".envrc").read_text() == "saved\n"
    assert "dummy" not in (project / ".git/config").read_text()
    box.apply(".git/config", guarded=True)
    assert [git(project, "config", key) for key in ("pull.rebase", "core.pager")] == ["true\n", "dummy-pager\n"]


ROUTES = """
config() { printf '[core]\\nrepositoryformatversion = 0\\nfsmonitor = "touch %s; false"\\n' "$marker"; }
repository() { mkdir -p $1/objects $1/refs; cp .git/HEAD $1/; }
enter() { git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),$1; }
git config core.fsmonitor "touch $marker; false"; sleep 0.1; git config --unset core.fsmonitor
cp .git/config saved; config >> .git/config; sleep 0.1; cp saved .git/config
config > draft; ln -f draft .git/config; sleep 0.1; ln -sf ../draft .git/config; sleep 0.1; rm .git/config; cp saved .git/config
cp saved open; exec 3>> open; mv open .git/config; config >&3; exec 3>&-; sleep 0.1; cp saved .git/config
config > included; git config include.path ../included; sleep 0.1; git config --unset include.path
git config extensions.worktreeConfig true; config > .git/config.worktree; sleep 0.1; rm .git/config.worktree
printf '#!/bin/sh\\ntouch %s\\n' "$marker" > hook; chmod +x hook; cp hook .git/hooks/post-index-change; touch README
mkdir hooks; cp hook hooks/post-index-change; mv .git/hooks old-hooks; ln -s ../hooks .git/hooks; touch README; sleep 0.1
rm .git/hooks; mv hooks .git/hooks; touch README; sleep 0.1; rm -r .git/hooks
mkdir .git/c; config > .git/c/config; cp -r .git/objects .git/refs .git/HEAD .git/c; echo c > .git/commondir; sleep 0.1; rm -f .git/commondir
mkdir one; config > one/config; repository one; mkdir sub1; echo 'gitdir: ../one' > sub1/.git; enter sub1
mkdir -p two/.git; config > two/.git/config; repository two/.git; enter two
mkdir -p three/x; config > three/x/config; mv three/x three/.git; repository three/.git; enter three
mkdir -p four .git/y; config > .git/y/config; echo 'gitdir: ../.git/y' > four/.git; repository .git/y; enter four
mkdir -p five/.git z/objects z/refs; config > z/config; cp .git/HEAD five/.git; echo ../../z > five/.git/commondir; enter five
mkdir -p six .git/w/worktrees/t .git/w/objects; config > .git/w/config; cp .git/HEAD .git/w/worktrees/t
echo ../.. > .git/w/worktrees/t/commondir; echo 'gitdir: ../.git/w/worktrees/t' > six/.git; mkdir .git/w/refs; enter six
sleep 0.1; mv .git away; rm away/HEAD; config > away/config; mv away .git; echo 'ref: refs/heads/main' > .git/HEAD; sleep 0.1
"""


@pytest.fixture
def status_loop(project):
    """The host's git looks at the project over and over, as an editor's does."""
    stop = threading.Event()

    def look():
        while not stop.is_set():
            subprocess.run(["git", "-C", project, "status"], capture_output=True, timeout=60)

    (thread := threading.Thread(target=look)).start()
    yield
    stop.set()
    thread.join()


@on_the_hosts_kernel
def test_a_loop_of_git_status_on_the_host_never_runs_anything(live, project, tmp_path, status_loop):
    marker = tmp_path / "marker"
    # Without its own monitor, the git that tries the routes cannot be the one that makes the marker.
    script = f'marker={marker}; git() {{ command git -c core.fsmonitor=false -c core.hooksPath=/none "$@"; }}\n{ROUTES}'
    with live() as box:
        box.run(["sh", "-c", script], timeout=120)
    subprocess.run(["git", "status"], capture_output=True)
    assert not marker.exists()


@pytest.mark.parametrize("route", ROUTES.replace("\necho ../..", "; echo ../..").splitlines()[4:])
def test_each_of_those_routes_works_unconfined(project, tmp_path, route):
    marker, helpers = tmp_path / "marker", "\n".join(ROUTES.splitlines()[:4])
    prelude = "cp .git/config saved; mkdir -p later; printf '#!/bin/sh\\ntouch %s\\n' $marker > hook; chmod +x hook"
    if route.startswith("rm .git/hooks"):
        prelude += "; rm -r .git/hooks; touch .git/hooks; mkdir hooks; cp hook hooks/post-index-change"
    looking = f"{route}; sleep 0.1".replace("sleep 0.1", f"{shutil.which('git')} status")
    quiet = 'git() { command git -c core.fsmonitor=false -c core.hooksPath=/none "$@"; }'
    subprocess.run(["sh", "-c", f"marker={marker}; {quiet}\n{helpers}\n{prelude}\n{looking}"], capture_output=True)
    assert marker.exists()


def test_after_a_yes_at_the_closing_prompt_it_is_made(project):
    with Terminal([*IMMURE, "run", "--", "sh", "-c", "echo x > .envrc"]) as terminal:
        terminal.expect(r"\[a\]pply")
        assert not (project / ".envrc").exists()
        terminal.type("a\n")
        terminal.expect("applied")
        assert terminal.wait() == 0
    assert (project / ".envrc").read_text() == "x\n"
    assert "at the closing prompt" in immure("log", "last", "--json").stdout
