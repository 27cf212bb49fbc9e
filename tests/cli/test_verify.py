import json
import os
import shutil
from pathlib import Path

import pytest
from support import record

from immure import Task, cli
from immure.record.tasks import log_path

RESAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "indented": lambda text: "".join(f"  {line} \n" for line in ["", *text.splitlines(), ""]).encode(),
    "no-last-newline": lambda text: text.rstrip().encode(),
}


@pytest.fixture
def immure(capsys, tmp_path, monkeypatch):
    """The command line, in this process: its status, output and complaints."""
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: (cli.main([*map(str, arguments)]), *capsys.readouterr())


@pytest.fixture
def folder(immure):
    """A sealed record, with what it forwarded in `stream`."""
    with Task({"agent": "\x1b[2Jbot", "record": {"forward": ["sh", "-c", "cat >> stream"]}}) as task:
        pass
    return Path(log_path(task.id)).parent


def test_a_record_is_named_by_its_task_its_folder_or_one_of_its_files(immure, folder):
    for name in ("last", folder.name[:-2], folder, f"{folder}/", folder / "log.jsonl", folder / "checkpoint"):
        status, out, _ = immure("verify", name)
        assert (status, out.split(",")[0]) == (0, f"sealed: 2 entries of task {folder.name}")


def test_a_folder_that_a_workload_called_last_does_not_stand_in_for_the_task(immure, folder):
    shutil.copytree(folder, "last")
    (folder / "checkpoint").unlink()
    assert (immure("verify", "last")[0], immure("verify", "./last")[0]) == (1, 0)


def test_only_a_sealed_record_exits_with_0(immure):
    with Task() as task:
        running = immure("verify", "last", "--json")
    status, out, _ = immure("verify", "last", "--json")
    assert (running[0], json.loads(running[1])["state"], status) == (1, "running", 0)
    assert json.loads(out).items() >= {"state": "sealed", "task": task.id, "entries": 2, "signed": 2}.items()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["nothing"], "no task matches"),
        (["./nothing"], "does not exist"),
        (["."], "has no log.jsonl"),
        (["./stream"], "neither a record's folder nor the proof"),
        (["last", "--key", "nothing"], "cannot read the key"),
        (["last", "--key", "stream"], "line 1 is not a public key"),
        (["last", "--key", os.devnull], "not a file of public keys"),
        (["last", "--checkpoint", ""], "cannot read the checkpoint"),
        (["last", "--checkpoint", os.devnull], "not a checkpoint"),
        (["last", "--proof", "2"], "entries 0 to 1"),
        (["last", "--proof", "-1"], "entries 0 to 1"),
    ],
)
def test_a_mistake_is_named_and_gives_no_verdict(immure, folder, arguments, said):
    status, out, error = immure("verify", *arguments)
    assert (status, out) == (1, "")
    assert said in error


@pytest.mark.parametrize("name", ["log.jsonl", "checkpoint"])
def test_a_pipe_in_a_records_folder_is_not_waited_for(immure, folder, name):
    (folder / name).unlink()
    os.mkfifo(folder / name)
    status, _, error = immure("verify", folder)
    assert status == 1 and "not a regular file" in error


def test_a_proof_is_checked_without_the_record_and_shown_as_text(immure, folder):
    entry, proof = record()[1], immure("verify", "last", "--proof", 1)[1]
    Path("proof").write_text(proof, encoding="utf-8")
    shutil.rmtree(folder)
    status, out, _ = immure("verify", "proof")
    assert (status, json.loads(out.splitlines()[1])) == (0, entry)
    assert "\x1b" not in out
    Path("proof").write_text(proof.replace("index 1", "index 0"), encoding="utf-8")
    status, out, _ = immure("verify", "proof", "--json")
    assert (status, json.loads(out)["state"]) == (1, "tampered")


def test_a_tampered_record_gives_no_proof(immure, folder):
    (log := folder / "log.jsonl").write_bytes(log.read_bytes().replace(b"closed", b"opened"))
    status, out, error = immure("verify", "last", "--proof", 0)
    assert (status, out) == (1, "") and "tampered" in error


@pytest.mark.parametrize("how", RESAVED)
def test_keys_checkpoints_and_proofs_survive_mail_and_editors(immure, folder, how):
    texts = {"key": immure("keys")[1], "proof": immure("verify", "last", "--proof", 0)[1]}
    texts |= {path.name: path.read_text(encoding="utf-8") for path in (folder / "checkpoint", Path("stream"))}
    for name, text in texts.items():
        Path(f"{name}.txt").write_bytes(RESAVED[how](text))
    assert immure("verify", "proof.txt", "--key", "key.txt")[0] == 0
    for kept in ("checkpoint.txt", "stream.txt"):
        status, out, _ = immure("verify", folder, "--key", "key.txt", "--checkpoint", kept)
        assert status == 0 and "agrees with the checkpoint that was kept" in out


def test_a_stream_may_hold_other_tasks_and_lines_that_a_crash_cut_short(immure, folder):
    own = Path("stream").read_text()
    Path("stream").write_text(own[:-100])
    assert "has no checkpoint of task" in immure("verify", "last", "--checkpoint", "stream")[2]
    with Task({"record": {"forward": ["sh", "-c", "cat >> stream"]}}):
        pass
    assert immure("verify", "last", "--checkpoint", "stream")[0] == 0
    Path("stream").write_text(Path("stream").read_text() + own)
    assert immure("verify", folder, "--checkpoint", "stream")[0] == 0


def test_a_kept_checkpoint_of_an_unknown_signer_is_refused(immure, folder):
    Path("kept").write_bytes((folder / "checkpoint").read_bytes().replace(b"immure/key/", b"other/key/"))
    status, out, error = immure("verify", "last", "--checkpoint", "kept")
    assert (status, out) == (1, "") and "not a key that you trust" in error


def test_keys_prints_every_public_key_and_marks_the_current_ones(immure, folder):
    before = immure("keys")[1].splitlines()
    listed = [json.loads(line) for line in immure("keys", "--rotate", "--json")[1].splitlines()]
    assert sorted((each["algorithm"], each["current"], each["key"] in before) for each in listed) == [
        (algorithm, current, not current) for algorithm in ("Ed25519", "ML-DSA-44") for current in (False, True)
    ]
    Path("new.pub").write_text("\n".join(["# Since today", *(each["key"] for each in listed if each["current"])]))
    Path("old.pub").write_text("\n".join(before))
    assert immure("verify", "last", "--key", "new.pub")[1].startswith("untrusted")
    assert immure("verify", "last", "--key", "new.pub", "--key", "old.pub")[0] == 0
