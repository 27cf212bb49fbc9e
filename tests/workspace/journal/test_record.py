"""The record names each program and each changed file."""

import hashlib
import json
import os
from pathlib import Path

from support import immure, record
from support.reviewing import outside


def digest(text):
    return f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"


def lines(prefix):
    return [each for each in record() if each["operation"].startswith(prefix)]


def test_each_program_is_recorded_with_its_arguments_and_no_miss_on_path(project):
    immure("run", "--", "sh", "-c", "env cat README > /dev/null; cd .git; ls 'two words'")
    started = [(os.path.basename(each["resource"]), each["arguments"][1:]) for each in lines("process.exec")][1:]
    assert started == [("env", ["cat", "README"]), ("cat", ["README"]), ("ls", ["two words"])]
    assert lines("process.exec")[-1]["cwd"] == str(project / ".git")
    shown = immure("log", "last", "--programs").stdout.splitlines()
    assert len(shown) == 4 and shown[-1].endswith("[ls 'two words']")


def test_credentials_that_a_shell_expands_into_arguments_are_hashed(project, monkeypatch):
    monkeypatch.setenv("GIVEN", "dummy-given-value")
    (project / "script").write_text(
        "/bin/true $GIVEN https://me:dummy-one@a.test/path?x=dummy-two -H 'Authorization: Bearer dummy-three' "
        "--password dummy-four --api-key=dummy-five ghp_dummy0123456789abcdef --author=Someone"
    )
    immure("run", "--env", "GIVEN", "--", "sh", "script")
    text = json.dumps(lines("process.exec"))
    assert "dummy" not in text and "a.test/path" in text and "--author=Someone" in text
    assert immure("keys", "--hash", "dummy-four").stdout.strip() in text


def test_each_changed_file_is_recorded_with_its_digests(project):
    outside("echo old > gone; echo moved > here; echo same > same")
    script = "echo more >> README; rm gone; mv here there; echo new > new; touch temporary; rm temporary; : >> same"
    immure("run", "--", "sh", "-c", script)
    found = {
        os.path.basename(each["resource"]): (
            each["operation"],
            *((each.get(side) or {}).get("digest") for side in ("before", "after")),
        )
        for each in lines("file.")
    }
    assert found == {
        "README": ("file.write", digest("hello\n"), digest("hello\nmore\n")),
        "gone": ("file.delete", digest("old\n"), None),
        "there": ("file.rename", None, digest("moved\n")),
        "new": ("file.write", None, digest("new\n")),
    }
    assert len(immure("log", "last", "--files").stdout.splitlines()) == 4
    assert immure("verify", "last").returncode == 0


def test_bulk_in_a_folder_that_was_ignored_before_the_run_is_one_line_with_a_listing(project):
    (project / ".gitignore").write_text("/out/\n")
    fill = (
        "for each in out/deep hidden; do mkdir -p $each; (cd $each; touch $(seq 150)); done; echo hidden >> .gitignore"
    )
    immure("run", "--", "sh", "-c", fill)
    (summary,) = [each for each in lines("file.") if "count" in each]
    assert (summary["resource"], summary["count"], len(lines("file."))) == (str(project / "out"), 152, 152)
    listing = Path(os.environ["IMMURE_HOME"], "tasks", summary["task"], summary["listing"]).read_text()
    assert digest(listing) == summary["digest"] and '["deep/150",null,[' in listing
