"""Two writers create the same file in a live workspace at the same moment."""

from concurrent.futures import ThreadPoolExecutor

from immure import Sandbox

COUNT = 150
#: Each waits for the other before every file, so that both try to create it at once.
APPEND = """for i in $(seq {count}); do
    : > ready.{me}.$i; until [ -e ready.{other}.$i ]; do :; done
    echo {me} >> file.$i
done"""


def test_both_appends_to_a_new_file_succeed(tmp_path):
    (shared := tmp_path / "shared").mkdir()
    policy = {"workspace": {"path": str(shared)}}
    with Sandbox(policy) as first, Sandbox(policy) as second, ThreadPoolExecutor() as pool:
        runs = [
            pool.submit(box.run, APPEND.format(count=COUNT, me=me, other=other), timeout=120)
            for box, me, other in ((first, "a", "b"), (second, "b", "a"))
        ]
    assert [run.result().stderr for run in runs] == [b"", b""]
    assert [sorted(path.read_text().split()) for path in shared.glob("file.*")] == [["a", "b"]] * COUNT


def test_an_append_succeeds_while_the_host_keeps_removing_the_file(tmp_path):
    (shared := tmp_path / "shared").mkdir()
    with Sandbox({"workspace": {"path": str(shared)}}) as box:
        appending = box.spawn("for i in $(seq 1000); do echo $i >> log; done", timeout=120)
        while appending.poll() is None:
            (shared / "log").unlink(missing_ok=True)
        assert appending.wait().stderr == b""
