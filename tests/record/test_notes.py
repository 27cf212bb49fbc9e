"""The rules of C2SP's signed notes, and the keys behind them."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import eventually, record

from immure import ImmureError, Task
from immure.record import keys, reader, verify
from immure.record.checkpoints import Checkpoint, Forged, Note
from immure.record.signing import PublicKey, SoftwareSigner, encode
from immure.record.tasks import log_path
from immure.record.writer import Record

CHECKPOINT = Checkpoint("0123456789abcdef", 5, bytes(range(32)))
SIGNERS = [SoftwareSigner("example.com/log", algorithm, bytes(32)) for algorithm in ("Ed25519", "ML-DSA-44")]
KEYS = [PublicKey.of(each) for each in SIGNERS]


def signer_of(text):
    return Note.read(text.encode()).signer(KEYS)


def test_unknown_signatures_are_ignored_even_with_a_known_name_or_id():
    others = [f"\u2014 witness{number} {encode(bytes(5000))}\n" for number in range(12)]
    others += [f"\u2014 {KEYS[0].name} {encode(bytes(68))}\n", f"\u2014 caf\u00e9 {encode(KEYS[0].id + bytes(64))}\n"]
    assert signer_of(CHECKPOINT.signed(SIGNERS) + "".join(others)) == "example.com/log"


def test_one_false_signature_of_a_known_key_rejects_the_note():
    with pytest.raises(Forged, match="false Ed25519"):
        signer_of(f"{CHECKPOINT.signed(SIGNERS)}\u2014 {KEYS[0].name} {encode(KEYS[0].id + bytes(64))}\n")


@pytest.mark.parametrize(
    ("old", "new"),
    [("\n5\n", "\n05\n"), ("\n", "\r\n"), ("\n\n", "\nextension\n\n"), ("\u2014", "-"), ("Hh8=", "Hh9=")]
    + [("\n\n", f"\n\n\u2014 a{odd}b AAAAAAAA\n") for odd in "\x01+\u00a0"],
)
def test_a_note_in_another_form_is_refused(old, new):
    text = CHECKPOINT.signed(SIGNERS)
    assert signer_of(text) == "example.com/log"
    with pytest.raises(Forged, match="not a signed note"):
        signer_of(text.replace(old, new))


@pytest.mark.parametrize("key", KEYS, ids=lambda key: key.algorithm)
def test_a_key_is_read_as_it_is_written_and_its_id_is_checked(key):
    assert PublicKey.read(str(key)) == key
    with pytest.raises(ValueError, match="damaged"):
        PublicKey.read(f"other.{key}")


@pytest.mark.parametrize("name", ["", "two words", "a+b", "caf\u00e9", "x" * 256])
def test_a_signer_whose_name_would_spoil_a_note_is_refused(name):
    with pytest.raises(ValueError, match="name"):
        Task(signers=[SoftwareSigner(name, "Ed25519", bytes(32))])


def test_an_empty_list_of_signers_is_refused():
    with pytest.raises(ValueError, match="at least one"):
        Task(signers=[])


def test_first_tasks_that_race_make_one_key_for_their_owner_alone():
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: keys.signers()[0].name, range(8)))) == 1
    [path] = Path(os.environ["IMMURE_HOME"], "keys").iterdir()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_damaged_key_is_reported_and_not_replaced():
    keys.signers()
    (path := Path(os.environ["IMMURE_HOME"], "keys", "signing.json")).write_text("{")
    with pytest.raises(ImmureError, match="damaged"):
        Task()
    assert path.read_text() == "{"


def test_a_line_longer_than_one_read_is_covered_to_its_end():
    log = Record("agent", signers=SIGNERS)
    log.append("long", "x" * (3 << 20) + "end")
    log.seal()
    assert verify.verify(log.folder, KEYS).state == "sealed"
    (path := Path(log_path(log.task))).write_bytes(path.read_bytes().replace(b"xend", b"xEnd"))
    assert verify.verify(log.folder, KEYS).state == "tampered"


def test_a_later_format_gets_no_verdict():
    log = Record("agent", signers=SIGNERS)
    log.append("task.start", "policy", format=3)
    log.seal()
    with pytest.raises(ImmureError, match="unknown record format 3"):
        verify.verify(log.folder, KEYS)


def test_following_forgets_half_a_line_that_was_taken_back(monkeypatch):
    waits, is_running = [], reader.is_running
    monkeypatch.setattr(reader, "is_running", lambda task: waits.append(task) or is_running(task))
    with ThreadPoolExecutor(1) as pool, Task() as task:
        whole = os.path.getsize(path := log_path(task.id))
        with open(path, "ab") as file:
            file.write(b'{"seq":1,"half')
        followed = pool.submit(list, reader.entries(task.id, follows=True))
        eventually(lambda: waits)
        os.truncate(path, whole)
    assert followed.result() == record()
