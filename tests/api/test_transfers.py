"""`files.upload` and `files.download`, with real sandboxes. `runtime/test_download_target.py` has forged streams."""

import asyncio
import contextlib
import errno
import os
import random
import stat
from pathlib import Path

import pytest
from support import git, record
from support.machines import behind

from immure import AsyncSandbox, Copied, Denied, Sandbox, Task, state

BIG = random.Random(5).randbytes(700_000)
SECRET = "API_KEY=dummy-0123456789abcdef\n"
HOOK = "#!/bin/sh\necho planted\n"


@pytest.fixture
def sandbox(wall):
    with contextlib.ExitStack() as stack:
        yield lambda **sections: stack.enter_context(Sandbox({**behind(wall), **sections}))


@pytest.fixture
def tree(tmp_path):
    top = tmp_path / "tree"
    for folder in ("empty", "closed", "sub/deeper"):
        (top / folder).mkdir(parents=True)
    files = {"big": BIG, "nothing": b"", "closed/kept": b"kept", "sub/run": b"exit 0", "odd \n\udcff: name": b"odd"}
    for name, content in files.items():
        (top / name).write_bytes(content)
    for name, target in {"to-big": "big", "to-sub": "sub", "dangling": "no/such/file"}.items():
        (top / name).symlink_to(target)
    for name, mode in {"sub/run": 0o751, "nothing": 0o400, "closed": 0o700, "empty": 0o770}.items():
        (top / name).chmod(mode)
    for number, path in enumerate((top, *top.rglob("*"))):
        os.utime(path, ns=(0, 1_500_000_000_123_456_789 + number), follow_symlinks=False)
    return top


def described(top):
    def content(path):
        return os.readlink(path) if path.is_symlink() else path.read_bytes() if path.is_file() else None

    found = (top, *top.rglob("*"))
    return {
        str(each.relative_to(top)): (each.lstat().st_mode, each.lstat().st_mtime_ns, content(each)) for each in found
    }


def names(top):
    return sorted(str(each.relative_to(top)) for each in top.rglob("*"))


def ruled(tmp_path, action, pattern):
    rule = f'forbid(principal, action == Action::"{action}", resource) when {{ context.path like "{pattern}" }};'
    (tmp_path / "rules.cedar").write_text(rule)
    return {"rules": [str(tmp_path / "rules.cedar")]}


@pytest.mark.parametrize("mode", [None, "live", "review"])
def test_a_folder_goes_in_and_comes_out_the_same(sandbox, wall, tree, tmp_path, mode):
    (tmp_path / "workspace").mkdir()
    is_possible = mode != "review" or wall != "process"
    box = sandbox(workspace={"path": str(tmp_path / "workspace"), "mode": mode}) if mode and is_possible else sandbox()
    there = "new/copy" if is_possible else "/tmp/copy"
    whole = Copied(entries=13, size=len(BIG) + 13)
    assert box.files.upload(tree, there) == whole
    box.run(f"cd {there} && ./to-sub/run && test -L dangling -a -d empty", check=True)
    assert box.files.download(there, tmp_path / "new/back") == whole
    assert described(tmp_path / "new/back") == described(tree)
    assert os.listdir(tmp_path / "new") == ["back"]


def test_folders_merge_files_are_replaced_and_no_link_is_written_through(sandbox, tmp_path):
    box = sandbox()
    (source := tmp_path / "source").mkdir(mode=0o777)
    for name in ("file", "link"):
        (source / name).write_text("new")
    box.run("mkdir -m 700 to; echo old > to/file; echo other > to/other; echo safe > far; ln -s ../far to/link")
    box.files.upload(source, "to")
    assert box.run("cat to/file to/link to/other far; ls -A to").text == "newnewother\nsafe\nfile\nlink\nother\n"
    assert box.files.stat("to").mode == 0o700

    (target := tmp_path / "target").mkdir(mode=0o750)
    (far := tmp_path / "far").write_text("safe")
    (target / "link").symlink_to(far)
    os.link(far, target / "file")
    (target / "mine").write_text("mine")
    box.files.download("to", target)
    assert [each.read_text() for each in (target / "file", target / "link", far)] == ["new", "new", "safe"]
    assert (names(target), stat.S_IMODE(target.stat().st_mode)) == (["file", "link", "mine", "other"], 0o750)


def test_single_files_and_links_and_the_workspace_itself(box, tree, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    box.files.upload("tree/big", "data/renamed")
    box.files.upload("tree/to-sub", "link")
    box.files.upload("tree/to-sub/", ".")
    assert box.files.stat("link").kind == "link"
    box.files.download("data/renamed", "renamed")
    assert Path("renamed").read_bytes() == BIG
    box.files.download(".", "all/")
    assert names(Path("all")) == ["data", "data/renamed", "deeper", "link", "run"]


def test_errors_name_the_path_and_change_nothing(box, tree, tmp_path):
    box.run("mkdir -p folder/sub; echo mine > file; mkfifo fifo; touch folder/a folder/sub/run; mkdir folder/to-sub")
    before = described(tree)
    cases = [
        (lambda: box.files.upload(tmp_path / "missing", "x"), errno.ENOENT, str(tmp_path / "missing")),
        (lambda: box.files.upload(tree, "file"), errno.ENOTDIR, "file"),
        (lambda: box.files.upload(tree / "big", "folder"), errno.EISDIR, "folder"),
        (lambda: box.files.upload(tree / "big", "new/"), errno.EISDIR, "new"),
        (lambda: box.files.upload(tree, "/usr/copy"), errno.EROFS, "/usr/copy"),
        (lambda: box.files.download("missing", tmp_path / "x/y"), errno.ENOENT, "missing"),
        (lambda: box.files.download("fifo", tmp_path / "x"), errno.EINVAL, "fifo"),
        (lambda: box.files.download("file", tree), errno.EISDIR, str(tree)),
        (lambda: box.files.download("file", f"{tmp_path}/x/"), errno.EISDIR, str(tmp_path / "x")),
        (lambda: box.files.download("folder", tree / "big"), errno.ENOTDIR, str(tree / "big")),
        (lambda: box.files.download("folder", tree), errno.ENOTDIR, str(tree / "to-sub")),
        (lambda: box.files.download("folder", tree / "to-sub"), errno.ENOTDIR, str(tree / "to-sub")),
        (lambda: box.files.download("file", tree / "to-sub/x"), errno.ELOOP, str(tree / "to-sub")),
    ]
    for action, number, path in cases:
        with pytest.raises(OSError) as caught:
            action()
        assert (caught.value.errno, caught.value.filename) == (number, path)
    assert described(tree) | {".": None} == before | {".": None}
    assert (os.listdir(tmp_path), box.files.read("file")) == (["tree"], b"mine\n")
    with pytest.raises(ValueError, match="`host_path` is empty"):
        box.files.download("file", "")
    with pytest.raises(ValueError, match="`limit`"):
        box.files.download("file", tmp_path / "x", limit=-1)


def test_special_files_are_left_out_and_reported_and_no_copy_is_set_id(box, tmp_path, caplog):
    box.run("mkdir out; mkfifo out/fifo; touch out/file; chmod 6755 out/file; chmod 3755 out")
    copied = box.files.download("out", out := tmp_path / "out")
    assert (copied.skipped, names(out)) == ((f"{out}/fifo",), ["file"])
    assert [stat.S_IMODE(each.stat().st_mode) & 0o7000 for each in (out, out / "file")] == [0, 0]
    assert f"left out {out}/fifo" in caplog.text
    os.mkfifo(out / "fifo")
    assert box.files.upload(out, "again") == Copied(2, 0, (f"{out}/fifo",))


def test_a_download_stops_at_its_limits_and_keeps_the_originals(box, tmp_path):
    box.run("mkdir out; echo 1234 > out/a; echo 1234 > out/b; truncate -s 1T sparse", check=True)
    (out := tmp_path / "out").mkdir()
    (out / "a").write_text("original")
    # The size of a file in /proc is given as zero.
    for path, limits in (
        ("out", {"limit": 9}),
        ("out", {"max_entries": 2}),
        ("sparse", {}),
        ("/proc/stat", {"limit": 9}),
    ):
        with pytest.raises(OSError, match=r"`limit`|`max_entries`") as caught:
            box.files.download(path, out if path == "out" else out / "a", **limits)
        assert (caught.value.errno, names(out), (out / "a").read_text()) == (errno.EFBIG, ["a"], "original")
    assert box.files.download("out", out, limit=10, max_entries=3) == Copied(3, 10)


def test_an_upload_that_fills_the_disk_keeps_the_original(tmp_path):
    (tmp_path / "big").write_bytes(bytes(8 << 20))
    with Sandbox({"limits": {"disk": "4M"}}) as box:
        box.files.write("file", "original")
        for path in ("file", "new"):
            with pytest.raises(OSError, match="No space left"):
                box.files.upload(tmp_path / "big", path)
        assert box.run("ls -A; cat file").text == "file\noriginal"


def test_rules_hold_for_each_entry_and_each_is_recorded(tree, tmp_path):
    with Sandbox(ruled(tmp_path, "files.write", "*/no/closed/kept")) as box:
        box.files.upload(tree, "yes")
        with pytest.raises(Denied, match="no/closed/kept"):
            box.files.upload(tree, "no")
        assert box.files.exists("yes/closed/kept") and not box.files.exists("no/closed/kept")
    written = [each["resource"] for each in record(box.task.id) if each.get("operation") == "files.write"]
    assert sorted(each for each in written if each.startswith("yes/")) == [f"yes/{each}" for each in names(tree)]
    for action, path in (("files.read", "sub/run"), ("files.read", "to-big"), ("files.list", "sub")):
        with Sandbox(ruled(tmp_path, action, f"*/no/{path}")) as box:
            box.files.upload(tree, "no")
            with pytest.raises(Denied, match=f"no/{path}"):
                box.files.download("no", tmp_path / "out")
            assert not (tmp_path / "out").exists()
            box.run("mv no yes")
            assert box.files.download("yes", tmp_path / path.replace("/", "-")).entries == 13


def test_a_download_into_a_project_leaves_out_what_the_host_runs_or_trusts(box, project, home):
    git(project, "config", "core.hooksPath", "tools/hooks")
    (project / ".git/hooks/pre-push").symlink_to("../../scripts/check")
    (project / ".env").write_text(SECRET)
    guarded = [".env", ".envrc", ".git/config", ".git/hooks/pre-commit", ".vscode/tasks.json", "bare/config"]
    guarded += ["scripts/check", "sub/.ENVRC", "tools/hooks/pre-commit"]
    ordinary = ["README", "bare/HEAD", "bare/objects/x", "bare/refs/x", "config", "scripts/other"]
    for name in (*guarded, *ordinary):
        box.files.write(name, HOOK)

    def planted():
        return [
            name for name in (*guarded, *ordinary) if (project / name).exists() and HOOK in (project / name).read_text()
        ]

    skipped = box.files.download(".", project).skipped
    assert planted() == ordinary
    assert all(any(f"{project}/{name}/".startswith(f"{each}/") for each in skipped) for name in guarded)
    for source, target in (
        ("README", project / ".envrc"),
        (".git/hooks", project / ".git/hooks"),
        ("README", home / ".bashrc"),
        ("README", home / ".ssh/sub/x"),
    ):
        with pytest.raises(Denied, match="guarded=True"):
            box.files.download(source, target)
    assert box.files.download(".", project, guarded=True).skipped == ()
    assert planted() == [*guarded, *ordinary]


def test_a_download_replaces_neither_the_policy_nor_what_a_guarded_link_leads_to(project):
    (project / ".vscode").mkdir()
    (project / ".vscode/tasks.json").symlink_to("../settings/tasks.json")
    (project / "settings").mkdir()
    (policy := project / "settings/policy.toml").write_text('agent = "mine"')
    with Sandbox(policy) as box:
        box.run("mkdir /tmp/out; cd /tmp/out; touch policy.toml tasks.json other.toml", check=True)
        skipped = box.files.download("/tmp/out", "settings").skipped
    assert skipped == (str(policy), f"{project}/settings/tasks.json")
    assert (names(policy.parent), policy.read_text()) == (["other.toml", "policy.toml"], 'agent = "mine"')


@pytest.fixture
def secrets(project):
    """Puts `SECRET` in the project under each kind of name that is withheld. Gives those, and the policy."""
    hidden = ["private/notes", "sub/data.db", "token"]
    named = [".env", "sub/.env.local", "settings/linked", *hidden]
    for name in named:
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text(SECRET)
    (project / ".env.production").symlink_to("settings/linked")
    for number, name in enumerate((".env", "sub/data.db")):
        os.link(project / name, project / f"twin{number}")
    git(project, "config", "include.path", "../included")
    for config in (".git/config", "included"):
        git(project, "config", "--file", config, "github.token", SECRET.strip())
    policy = {
        "files": {"hide": [str(project / "private"), "*.db"]},
        "secrets": {"TOKEN": {"from": "file:token"}},
        "network": [{"host": "api.test", "secret": "TOKEN"}],
    }
    return sorted([*named, "twin0", "twin1", ".git/config", "included"]), policy


def test_an_upload_leaves_out_secrets_and_hidden_files(handle, project, secrets):
    withheld, policy = secrets
    (project / ".env.test").write_text("PORT=3000\n")
    with Sandbox(policy) as own, handle(own) as box:

        def leaked(folder):
            return sorted(box.run("grep -rl dummy-0123", cwd=folder).text.split())

        for number, source in enumerate((".", f"{project}//", "sub/..")):
            assert len(box.files.upload(source, str(number)).skipped) == len(withheld)
            assert not leaked(str(number))
        box.run("cd 0; git log && cat README .env.test", check=True)
        assert box.files.upload("settings", "part").skipped == ("settings/linked",)
        for name in withheld:
            with pytest.raises(Denied, match="secrets=True"):
                box.files.upload(name, "single")
        assert box.files.upload(".", "all", secrets=True).skipped == ()
        assert leaked("all") == withheld


def test_an_upload_keeps_to_what_a_parent_hides_and_takes_none_of_immures_state(project):
    (project / "answers").write_text("42")
    with Task({"files": {"hide": ["answers*"]}}) as task:
        box = task.delegate({}).sandbox()
        assert box.files.upload(".", "copy").skipped == ("./answers",)
        with pytest.raises(Denied):
            box.files.upload(state.folder(), "state")


def test_an_upload_follows_no_link_that_leads_out_of_a_project(box, project, tree):
    (project / "data").symlink_to(tree)
    for source in ("data/", "data/big"):
        with pytest.raises(OSError, match="leads out"):
            box.files.upload(source, "copy")
    assert box.files.upload("data", "link") == Copied(1, 0)
    assert box.files.upload(tree / "big", "copy").size == len(BIG)


def test_a_download_replaces_no_secret_or_hidden_file(handle, project, secrets):
    withheld, policy = secrets

    def lost():
        return [name for name in withheld if SECRET not in (project / name).read_text()]

    with Task(policy) as task, handle(task.sandbox()) as box:
        for name in withheld:
            box.files.write(name, "stand-in")
        box.files.download(".", project)
        assert box.files.download("settings", "settings").skipped == (f"{project}/settings/linked",)
        assert box.files.download("settings", "private/results").entries == 2
        assert not lost()
        box.files.download(".", project, guarded=True)
        assert lost() == withheld


def test_a_download_leaves_out_links_that_lead_out_of_it(box, tmp_path):
    (tmp_path / "mine").write_text("mine")
    inward = {"sub/up": "..", "sub/side": "../file", "here": "./sub/side"}
    outward = {"absolute": f"{tmp_path}/mine", "chained": "sub/up/../mine", "sub/far": "../../mine", "up": "../mine"}
    box.files.write("out/file", "theirs")
    box.run("mkdir sub;" + ";".join(f"ln -s {to} {name}" for name, to in (inward | outward).items()), cwd="out")
    out = tmp_path / "out"
    assert box.files.download("out", out).skipped == tuple(f"{out}/{name}" for name in outward)
    assert (out / "here").read_text() == "theirs" and not any(os.path.lexists(out / name) for name in outward)
    with pytest.raises(Denied, match="guarded=True"):
        box.files.download("out/absolute", tmp_path / "report")
    box.files.download("out", out, guarded=True)
    assert {(out / name).read_text() for name in outward} == {"mine"}


def test_a_read_only_folder_can_be_copied_twice(box, tree, tmp_path):
    (tree / "closed").chmod(0o555)
    box.run("mkdir -p cache/module; touch cache/module/file; chmod -R a-w cache", check=True)
    for _ in range(2):
        box.files.upload(tree, "copy")
        box.files.download("cache", tmp_path / "cache")
    assert box.files.stat("copy/closed").mode == stat.S_IMODE((tmp_path / "cache").stat().st_mode) == 0o755


def test_two_downloads_cannot_assemble_a_git_folder(box, tmp_path):
    box.run("mkdir -p one two/objects two/refs; echo hostile > one/config; touch two/HEAD")
    assert not box.files.download("one", out := tmp_path / "out").skipped
    assert len(box.files.download("two", out).skipped) == 3
    assert names(out) == ["config"]


def test_the_broker_guards_an_upload_and_a_download_gets_stand_ins(sandbox, project, tmp_path):
    (project / ".env").write_text(SECRET)
    (source := tmp_path / "source").mkdir()
    for name in (".envrc", "README"):
        (source / name).write_text(HOOK)
    box = sandbox(workspace={"path": str(project)})
    box.files.upload(source, ".")
    box.files.download(".", tmp_path / "out")
    assert (tmp_path / "out/.env").read_bytes() == box.files.read(".env") != (project / ".env").read_bytes()
    box.close()
    assert (project / "README").read_text() == HOOK and not (project / ".envrc").exists()
    assert sorted(each.path for each in box.changes()) == [".envrc", "README"]


def test_awaited_transfers_work_and_a_cancelled_one_leaves_nothing(tree, tmp_path):
    (tmp_path / "rules.cedar").write_text(
        '@ask forbid(principal, action, resource) when { context has path && context.path like "*/slow/sub" };'
    )

    async def main():
        asked = asyncio.Event()

        async def never(_):
            asked.set()
            await asyncio.Event().wait()

        async def cancel(transfer):
            asked.clear()
            task = asyncio.create_task(transfer)
            await asked.wait()
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task

        async with AsyncSandbox({"rules": [str(tmp_path / "rules.cedar")]}, approver=never) as box:
            await box.files.upload(tree, "copy")
            await box.files.download("copy", tmp_path / "back")
            await cancel(box.files.upload(tree, "slow"))
            assert (await box.run("test ! -e slow/big || cmp slow/big copy/big")).exit_code == 0
            await box.run("mv slow unfinished; mv copy slow", check=True)
            await cancel(box.files.download("slow", tmp_path / "cancelled"))

    asyncio.run(main())
    assert described(tmp_path / "back") == described(tree)
    assert sorted(os.listdir(tmp_path)) == ["back", "rules.cedar", "tree"]


@pytest.mark.slow
def test_a_large_file_takes_no_memory(caller, tmp_path):
    source = f"""
        import os, pathlib, re, immure
        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) >> 10
        os.chdir({str(tmp_path)!r})
        open("big", "wb").close()
        os.truncate("big", 300 << 20)
        with immure.Sandbox() as box:
            before = peak()
            box.files.upload("big", "big")
            print(box.files.download("big", "back").size >> 20, peak() - before)
        os.remove("back")
    """
    size, growth = map(int, caller(source).split())
    assert size == 300 and growth < 30
