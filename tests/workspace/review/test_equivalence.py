"""Review and then apply gives what a live run gives, and undo gives back what was there."""

import errno
import io
import json
import os
import random
import shutil
import zipfile

import pytest
from support import PYTHON, git, need
from support.processes import finish, inside, python
from support.reviewing import REVIEW, do, held, outside, snapshot
from support.servers import Http

from immure import Sandbox

NAME = "sample-1.0-py3-none-any.whl"


def wheel():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("sample.py", "ANSWER = 42")
        archive.writestr("sample-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: sample\nVersion: 1.0\n")
        archive.writestr("sample-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("sample-1.0.dist-info/RECORD", "")
    return data.getvalue()


def test_a_coding_task_ends_as_it_does_live(project, tmp_path):
    (project / "app.py").write_text("ANSWER = 41\n")
    (project / "test_app.py").write_text(
        "import unittest, app\nclass T(unittest.TestCase):\n def test(self): self.assertEqual(app.ANSWER, 42)\n"
    )
    (project / ".gitignore").write_text(".venv\n__pycache__\n")
    outside("git add -A; git commit -qm Second")
    shutil.copytree(project, tmp_path / "copy", symlinks=True)
    pages = {"/simple/sample/": (200, {"Content-Type": "text/html"}, f'<a href="/{NAME}">{NAME}</a>'.encode())}
    pages[f"/{NAME}"] = wheel()
    date = "2020-01-01T00:00:00Z"

    def work(mode):
        variables = {"GIT_AUTHOR_DATE": date, "GIT_COMMITTER_DATE": date, "PYTHONDONTWRITEBYTECODE": "1"}
        with Sandbox(
            {"workspace": {"mode": mode}, "network": [index.grant("a.test")], "env": {"set": variables}}
        ) as box:
            do(
                box,
                f"""echo 'from sample import ANSWER' > app.py; {PYTHON} -m venv --without-pip .venv
                {PYTHON} -m pip --python .venv/bin/python install -q --no-compile --disable-pip-version-check \
                    --trusted-host a.test -i {index.url("a.test", "/simple")} sample
                .venv/bin/python -m unittest -q; git checkout -qb fix; git commit -qam Fix""",
            )
        return box

    def result():  # The index has inode numbers.
        return snapshot(project) | {".git/index": git(project, "--no-optional-locks", "ls-files", "--stage")}

    with Http(lambda request: pages[request.target]) as index:
        original = snapshot(project, exact=True)
        box = work("review")
        assert snapshot(project, exact=True) == original
        assert box.apply().held == ()
        reviewed = result()
        assert finish(".venv/bin/python", "-B", "-m", "unittest").returncode == 0
        assert git(project, "status", "--short", "--branch") == "## fix\n"
        git(project, "fsck", "--strict")
        box.undo()
        assert snapshot(project, exact=True) == original
        work("live")
    assert result() == reviewed


# It makes each operation that can be made, and says which those were. A folder is moved as `mv` would move it.
PLAYER = """
import json, os, shutil, sys
def move(old, new):
    if os.path.isdir(old) and not os.path.islink(old):
        if os.path.lexists(new) or (new + "/").startswith(old + "/") or not os.path.isdir(os.path.dirname(new) or "."):
            raise OSError
        shutil.move(old, new)
    else:
        os.rename(old, new)
def remove(path):
    shutil.rmtree(path) if os.path.isdir(path) and not os.path.islink(path) else os.unlink(path)
def write(path, mode, text):
    with open(path, mode) as file:
        file.write(text)
for kind, path, other, number in json.load(sys.stdin):
    if any(os.path.islink(above) for one in (path, other) for above in (one.split("/")[0], os.path.dirname(one))):
        continue
    try:
        if kind.startswith("new ") and os.path.lexists(path):
            remove(path)
        if os.path.islink(path) and kind not in ("remove", "move"):
            continue
        if kind.endswith("folder"): os.makedirs(path)
        elif kind.endswith("link"): os.symlink(other, path)
        elif kind == "remove": remove(path)
        elif kind == "move": move(path, other)
        elif kind == "mode": os.chmod(path, (0o700 if os.path.isdir(path) else 0o600) | number & 0o177)
        elif kind == "append": write(path, "a", str(number))
        elif kind == "resize": os.truncate(path, number * 400)
        elif kind == "twins":
            write("draft", "x", str(number)); os.link("draft", "twin")
            for old, new in (("draft", path), ("twin", other)):
                try: os.rename(old, new)
                except OSError: os.unlink(old)
        else: write(path, "w", chr(number % 3) + str(number % 7))
        print(kind, ascii(path))
    except OSError:
        pass
"""
KINDS = ["file", "file", "folder", "link", "remove", "move", "mode", "append", "resize"]
KINDS += ["new file", "new folder", "new link"]
ODD = ["with space", "-rf", "new\nline", "é\u202e", "\udcff", 'a"b\\', "x,y:z", ".wh.a", "\x1b[2J", "n" * 255]


def operations(chance, parts, kinds, count):
    def path():
        return "/".join(chance.choices(parts, k=chance.choice([1, 1, 2, 2, 3])))

    return json.dumps([(chance.choice(kinds), path(), path(), chance.randrange(512)) for _ in range(count)])


@pytest.mark.parametrize("seed", range(12))
def test_random_operations_end_as_they_do_live_and_are_undone_exactly(seed, tmp_path, state_anywhere):
    chance = random.Random(seed)
    parts = ["a", "b", *chance.sample(ODD, 2)]
    first = operations(chance, parts, ["folder", "folder", "file", "file", "file", "link", "mode"], 60)
    rounds = [operations(chance, parts, [*KINDS, *["twins"] * last], 40) for last in (False, True)]
    real, live = tmp_path / "real", tmp_path / "live"
    for top in (real, live):
        top.mkdir()
        assert finish(*python(PLAYER), input=first, stdin=None, cwd=top).returncode == 0
    states = []
    with Sandbox({"workspace": {"mode": "review", "path": str(real)}}) as box:
        for number, script in enumerate(rounds):
            states.append(snapshot(real, exact=True))
            made = finish(*python(PLAYER), input=script, stdin=None, cwd=live).stdout
            assert box.run(python(PLAYER), stdin=script).text == made != ""
            assert snapshot(real, exact=True) == states[-1]
            if number and seed % 2:
                box.close()
            assert box.apply().held == ()
            assert snapshot(real) == snapshot(live)
            assert box.changes() == []
    for state in reversed(states):
        box.undo()
        assert snapshot(real, exact=True) == state
    box.apply()
    assert snapshot(real) == snapshot(live)


def test_hard_links_are_kept_by_apply_and_by_undo(folder, state_anywhere):
    outside("ln a src/twin")
    original = snapshot(folder, exact=True)
    box = held("rm a src/twin; echo new > x; ln x docs/y")
    box.apply()
    assert os.path.samefile("x", "docs/y")
    box.undo()
    assert snapshot(folder, exact=True) == original


def test_a_read_only_folder_is_filled_and_emptied(folder):
    outside("chmod 555 docs")
    original = snapshot(folder, exact=True)
    box = held("chmod u+w docs; echo x > docs/x; rm docs/e; chmod u-w docs; mkdir new; echo y > new/y; chmod 500 new")
    box.apply()
    assert outside("stat -c %a docs new; cat docs/* new/*") == "555\n500\nx\ny\n"
    box.undo()
    assert snapshot(folder, exact=True) == original


def test_what_is_closed_to_its_owner_is_applied_and_undone(folder):
    original = snapshot(folder, exact=True)
    with Sandbox(REVIEW) as box:
        do(box, "mkdir new; echo x > new/x; chmod 0 new/x new")
        box.apply()
        assert outside("stat -c %a new new/x") == "500\n0\n"
        box.undo()
    assert snapshot(folder, exact=True) == original


def test_a_replaced_file_keeps_its_extended_attributes(folder):
    os.setxattr("a", "user.colour", b"red")
    held("echo more >> a").apply()
    assert {name: os.getxattr("a", name) for name in os.listxattr("a")} == {"user.colour": b"red"}


@pytest.mark.parametrize("mode", ["live", "review"])
def test_an_existing_folder_can_be_renamed(folder, mode):
    outside("chmod 500 src/deep")
    expected = {name.replace("src", "docs/lib"): each for name, each in snapshot(folder).items()}
    with Sandbox({"workspace": {"mode": mode}}) as box:
        assert inside(box, "os.rename('src', 'docs/lib')") == "ok"
        assert inside(box, "os.rename('docs', 'a')") == errno.errorcode[errno.ENOTDIR]
    box.apply()
    assert snapshot(folder) == expected


def test_git_moves_an_existing_folder(project):
    need("git")
    outside("mkdir src; echo x > src/x; git add -A; git commit -qm Second")
    with Sandbox(REVIEW) as box:
        do(box, "git mv src lib; git commit -qm Move")
    box.apply()
    assert outside("git status --short; git ls-files; ls") == "README\nlib/x\nREADME\nlib\n"
