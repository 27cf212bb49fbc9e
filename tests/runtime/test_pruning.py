"""Pruning without being asked. Most tests make real tasks under a clock of their own, and do the rounds in process."""

import functools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import eventually, immure, record
from support.images import Image, file, layer

from immure import Sandbox, Task, cli
from immure.credentials.revocations import PendingRevocation
from immure.images import built, cache, pull
from immure.images.formats import Settings
from immure.policy.sections.image import ImageName
from immure.record import reader
from immure.record.tasks import find_task, task_ids
from immure.record.writer import Record
from immure.runtime import housekeeping
from immure.runtime.pruning import automatic, removal, rule, trigger
from immure.runtime.pruning.rule import DAY
from immure.state import locks, saved, store


class World:
    """A state folder with its own clock, which starts 14 days ago."""

    def __init__(self, monkeypatch):
        self.folder = Path(os.environ["IMMURE_HOME"])
        self.rounds_started = []
        self._offset, self._monkeypatch = -14 * DAY, monkeypatch
        real = time.time_ns
        monkeypatch.setattr(time, "time_ns", lambda: real() + int(self._offset * 1e9))
        monkeypatch.setattr(time, "time", lambda: time.time_ns() / 1e9)
        monkeypatch.setattr(trigger, "_start_round", lambda: self.rounds_started.append(time.time()))
        self.set_rule('older_than = "3d"\nkeep = 1')

    def set_rule(self, text):
        (self.folder / "prune.toml").write_text(text)

    def dated(self, *tasks):
        """Give tasks' files the time of this clock."""
        for task in tasks:
            for path in (self.folder / "tasks" / task / "log.jsonl", *self.folder.glob(f"held/{task}/*")):
                os.utime(path, (time.time(), time.time()))
        return tasks[0]

    def task(self, *entries):
        made = Record("agent")
        made.begin("policy", policy={})
        for operation, details in entries:
            made.append(operation, "thing", **details)
        made.seal(ended="closed")
        return self.dated(made.task)

    def wait(self, days):
        self._offset += days * DAY

    def use(self, days):
        """Let days pass, with a task at least every week."""
        for passed in range(0, days, 7):
            self.wait(min(days - passed, 7))
            self.task()

    def round(self):
        """Do a round, and return what it had to say."""
        before = set(task_ids())
        (news := Path(housekeeping.pruning_news())).parent.mkdir(exist_ok=True)
        news.write_text("")
        automatic.main()
        for made in set(task_ids()) - before:
            self.dated(made)
        return news.read_text()

    def day(self):
        self.use(1)
        return self.round()

    def without_notice(self):
        self._monkeypatch.setattr(automatic, "NOTICE_DAYS", 0)
        progress = {"latest": time.time(), "notices": 0}
        store.save(str(self.folder / "pruning/progress.json"), progress, durable=False)

    def reach_the_present(self):
        self.use(round(-self._offset / DAY))
        self._monkeypatch.setattr(trigger, "_start_round", START_ROUND)


START_ROUND = trigger._start_round


@pytest.fixture(autouse=True)
def site_file(tmp_path, monkeypatch):
    monkeypatch.setattr(rule, "SITE_FILE", str(path := tmp_path / "site.toml"))
    return path


@pytest.fixture
def world(monkeypatch):
    return World(monkeypatch)


@pytest.fixture
def command(capsys):
    return lambda *words: (cli.main(list(words)), *capsys.readouterr())


def reasons(command):
    lines = command("prune", "--auto", "--dry-run", "--json")[1].splitlines()
    return {each["task"]: each["kept_for"] for each in map(json.loads, lines)}


def test_nothing_goes_before_seven_days_of_notice_and_then_it_is_said_and_signed(world, command):
    old = world.task()
    root = json.loads(command("verify", old, "--json")[1])["root"]
    world.use(5)
    for day in range(7):
        assert f"put `automatic = false` in {world.folder}/prune.toml" in world.day()
        if day == 0:  # A second round on one day does not count.
            assert world.round() == ""
        assert old in task_ids()
    said = world.day()
    pruning = task_ids()[-1]
    assert said == f"removed 7 tasks; `immure log {pruning}` lists what went\n"
    assert (old in task_ids(), command("verify", pruning)[0]) == (False, 0)
    assert (record(pruning)[1]["resource"], record(pruning)[1]["root"]) == (old, root)
    assert find_task("last") == task_ids()[-2]
    assert sorted(os.listdir(world.folder / "pruning")) == ["news-1", "progress.json"]


def test_a_rule_that_takes_more_is_announced_anew(world):
    world.task()
    assert "removed" in [world.day() for _ in range(12)][-1]
    world.set_rule('older_than = "1d"\nkeep = 1')
    before = task_ids()
    assert "will begin" in world.day()
    assert task_ids()[:-1] == before


def test_by_default_it_takes_90_days_and_spares_the_newest_thousand(world, command):
    (world.folder / "prune.toml").unlink()
    old = world.task()
    world.use(2)
    young = task_ids()[-1]
    world.use(89)
    assert (rule.load().keep, reasons(command)) == (1000, {})
    world.set_rule(f"keep = {len(task_ids())}")
    assert reasons(command) == {}
    world.set_rule("keep = 0")
    assert (reasons(command), young in task_ids()) == ({old: None}, True)


def test_a_clock_that_jumps_ahead_removes_nothing(world):
    world.set_rule('older_than = "20d"\nkeep = 0')
    world.without_notice()
    task = world.task()
    world.wait(365)
    assert (world.day(), task in task_ids()) == ("", True)
    world.use(14)
    assert "removed 1 task;" in world.round()


def test_what_ran_while_the_clock_was_behind_gets_its_whole_time(world):
    world.set_rule('older_than = "5d"\nkeep = 0')
    world.without_notice()
    world.wait(-1000)
    task = world.task()
    assert "the clock was set back" in world.round()
    world.wait(1000)
    assert [world.day() for _ in range(4)] == [""] * 4
    assert (task in task_ids(), "removed" in world.day(), task in task_ids()) == (True, True, False)


def test_what_is_evidence_or_is_still_needed_stays(world, command):
    with Task() as quarantined:
        quarantined.stop(quarantine=True)
    with Task() as parent, parent.delegate({}) as child, parent.delegate({}) as sibling:
        child.stop(quarantine=True)
    world.dated(quarantined.id, parent.id, child.id, sibling.id)
    attested, released = world.task(("attestation", {})), world.task(("secret.release", {"evidence": {}}))
    plain, tampered, owing, resumable, annotated = (world.task() for _ in range(5))
    log = world.folder / "tasks" / tampered / "log.jsonl"
    log.write_bytes(log.read_bytes().replace(b'"closed"', b'"opened"'))
    world.dated(tampered)
    (world.folder / "tasks" / annotated / "evidence").mkdir()
    owed = PendingRevocation(id="lease.1", task=owing, source={}, expires=None)
    store.save(store.path_of("owed", owed.id), owed, durable=False)
    facts = {"created": "", "size": 0, "labels": [], "workspace": None, "image": None}
    state = saved.SavedState(id="a", name="dev", task=resumable, **facts)
    store.save(saved.path_of("dev", saved.MANIFEST), state, durable=False)
    world.use(5)
    assert reasons(command) == {
        **dict.fromkeys((quarantined.id, attested, released, annotated), "it holds evidence"),
        parent.id: f"its descendant {child.id} stays: it holds evidence",
        tampered: "its record is tampered",
        owing: "it owes a revocation",
        resumable: "a saved state comes from it",
        plain: None,
    }
    before = set(task_ids())
    world.without_notice()
    Path(saved.path_of("dev", saved.MANIFEST)).write_text('{"format": 2}')
    assert "has stopped" in world.round()
    store.save(saved.path_of("dev", saved.MANIFEST), state, durable=False)
    world.round()
    assert before - set(task_ids()) == {plain}


def test_a_family_goes_only_once_its_root_is_old(world):
    world.without_notice()
    with Task() as parent:
        (child := parent.delegate({})).close()
        world.dated(parent.id, child.id)
        world.use(5)
        assert world.round() == ""
    world.dated(parent.id)
    assert world.day() == ""
    world.use(3)
    world.round()
    assert not {parent.id, child.id} & set(task_ids())


def test_a_record_goes_only_if_it_was_forwarded_whole(world, command):
    tasks = []
    for status in (0, 3):
        with Task({"record": {"forward": ["sh", "-c", f"cat; exit {status}"]}}) as task:
            pass
        tasks.append(world.dated(task.id))
    world.use(5)
    assert reasons(command) == {tasks[0]: None, tasks[1]: "its record may not have been forwarded whole"}


def test_held_work_and_undo_data_stay(world, command, project):
    tasks = []
    for mode in ("review", "review", "live"):
        with Sandbox({"workspace": {"path": project, "mode": mode}}) as box:
            assert box.run(f"touch made-{len(tasks)}").exit_code == 0
        tasks.append(world.dated(box.task.id))
    held, applied, live = tasks
    world.use(5)
    assert command("apply", applied)[0] == 0
    world.dated(task_ids()[-1])
    for folder in world.folder.glob(f"held/{applied}/*"):
        assert folder.stat().st_mtime > time.time()  # The apply has written there, by the real clock.
        os.utime(folder, (time.time(), time.time()))
    assert reasons(command) == {held: removal.HOLDS_CHANGES, live: "its changes can still be undone"}
    world.use(5)
    assert command("prune", "--auto")[0] == 0
    assert [task in task_ids() for task in tasks] == [True, False, True]
    assert sorted(os.listdir(world.folder / "held")) == [held, live]


def test_only_an_unused_image_that_can_be_pulled_again_goes(world, tmp_path, command):
    ids = {}
    for tag in ("pulled", "imported", "both", "saved", "running", "recent"):
        with pull.use(ImageName.read(Image(layer(file(tag))).write(tmp_path, tag), "/")) as image:
            ids[tag] = image.id
        if tag not in ("imported", "both"):
            cache.remove_name(cache.load_name(image.name))
        if tag != "imported":
            cache.save_name(cache.Name(f"registry.test/app:{tag}", image.digest, image.id))
        used = time.time() + (4 * DAY if tag == "recent" else 0)
        os.utime(cache.folder_of(image.id), (used, used))
    store.write(saved.path_of("dev", "a", ids["saved"].replace("sha256:", saved.IMAGE_MARK)), b"", durable=False)
    world.use(5)
    world.without_notice()
    with cache.in_use(ids["running"], lambda: None):
        assert world.round().startswith("removed the image registry.test/app:pulled (")
    assert {each.id for each in cache.entries()} == set(ids.values()) - {ids["pulled"]}
    assert [each["resource"] for each in record() if each["operation"] == "image.prune"] == [ids["pulled"]]
    assert "the saved state `dev` needs it" in command("image", "prune")[2]
    assert [each.id for each in cache.entries()] == [ids["saved"]]


def test_old_steps_of_builds_go_and_a_built_image_with_a_name_stays(world):
    ids = {}
    for key in ("old", "recent", "named"):
        make = functools.partial(built.with_entries, None, Settings(), [(file(key)[0], None)])
        with built.step(key, make) as image:
            ids[key] = image.id
            if key == "named":
                built.tag(image, ImageName("registry.test/app:1"))
        used = time.time() + (4 * DAY if key == "recent" else 0)
        os.utime(cache.folder_of(image.id), (used, used))
    world.use(5)
    world.without_notice()
    world.round()
    assert {each.id for each in cache.entries()} == {ids["recent"], ids["named"]}
    assert [len(os.listdir(world.folder / "images/v2" / kind)) for kind in ("layers", "steps")] == [2, 2]


def test_a_round_is_bounded_and_the_next_goes_on_past_what_stays(world, monkeypatch):
    monkeypatch.setattr(automatic, "TASKS_AT_ONCE", 3)
    world.without_notice()
    kept = [world.task(("attestation", {})) for _ in range(4)]
    with Task() as parent:
        family = [parent.id, *(parent.delegate({}).id for _ in range(4))]
    world.dated(*family)
    world.use(5)
    said = []
    while len(said) < 6:
        said.append(world.round().partition(";")[0])
        if os.path.getmtime(housekeeping.pruning_news()) > time.time():  # It was not set back, to be due soon.
            break
    assert said == ["", "removed 3 tasks", "removed 2 tasks"]
    assert [task for task in task_ids() if task in kept + family] == kept


def test_its_own_records_do_not_pile_up_and_those_of_the_command_stay(world):
    world.without_notice()
    by_hand = world.dated(removal.prune([world.task()]).record)
    counts = [len(task_ids()) for _ in range(12) if world.day() is not None]
    assert max(counts[8:]) <= max(counts[:8]) <= 9
    assert by_hand in task_ids()


def test_a_kill_during_a_removal_leaves_whole_records(world):
    world.without_notice()
    old = [world.task() for _ in range(3)]
    world.reach_the_present()
    source = """if True:
        import os
        from immure.runtime.pruning import automatic
        rename = os.rename
        os.rename = lambda *paths: (rename(*paths), os.kill(os.getpid(), 9))
        automatic.main()
    """
    assert subprocess.run([sys.executable, "-c", source]).returncode == -9
    assert [reader.summarise(task).state for task in old if task in task_ids()] == ["ended", "ended"]
    assert old[0] in [each["resource"] for each in record()]
    assert "removed" in world.round()
    assert not set(old) & set(task_ids()) and not (world.folder / "pruning/trash").exists()


def test_a_task_starts_the_round_and_a_later_one_says_what_went(world, tmp_path, monkeypatch):
    world.without_notice()
    old = world.task()
    world.reach_the_present()
    (tmp_path / "msgspec.py").write_text(f"open({str(planted := tmp_path / 'planted')!r}, 'w')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    (news := Path(housekeeping.pruning_news())).touch()
    os.utime(news, (0, 0))
    with removal.alone(), Task() as first:  # The round cannot go on until this task has ended.
        assert (first.notices, old in task_ids()) == ((), True)
    eventually(lambda: news.stat().st_size, patience=120)
    with locks.holding(str(news)):
        assert (old in task_ids(), planted.exists()) == (False, False)
    with Task() as second, Task() as third:
        assert str(second.notices[0]).startswith("automatic pruning removed ")
        assert not third.notices
    assert record(second.id)[1]["operation"] == "notice.pruning"


def test_one_round_is_started_each_day_and_none_while_another_runs(world):
    Task().close()
    os.utime(housekeeping.pruning_news(), (time.time(), time.time()))
    Task().close()
    world.wait(1)
    with locks.holding(housekeeping.pruning_news()):
        Task().close()
    assert not world.rounds_started
    for _ in range(2):
        Task().close()
    assert len(world.rounds_started) == 1


def test_a_task_goes_on_if_no_round_can_start(world, monkeypatch):
    Task().close()
    monkeypatch.setattr(trigger, "_start_round", START_ROUND)
    monkeypatch.setattr(sys, "executable", "/missing")
    with Task() as task:
        assert os.path.getmtime(housekeeping.pruning_news()) <= time.time()
    assert reader.summarise(task.id).state == "ended"


@pytest.mark.suite("system")
def test_a_run_loads_no_code_for_pruning(monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    imported = immure("run", "--workspace", "empty", "--", "true").stderr
    assert ("immure.runtime.housekeeping" in imported, "immure.runtime.pruning" in imported) == (True, False)


@pytest.mark.parametrize("whose", ["user", "site"])
def test_either_file_turns_it_off(world, site_file, command, whose):
    world.without_notice()
    old = world.task()
    world.use(5)
    (path := site_file if whose == "site" else world.folder / "prune.toml").write_text("automatic = false\nkeep = 0")
    assert (world.round(), old in task_ids()) == ("", True)
    assert f"turned off in {path}" in command("prune", "--auto")[2]


def test_a_user_can_keep_more_than_the_site_and_not_less(world, site_file):
    site_file.write_text('older_than = "30d"\nkeep = 5')
    world.set_rule('older_than = "2d"\nkeep = 50')
    assert rule.load() == (30 * DAY, 50, None)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("automatic = no", "not valid TOML"),
        ("automatc = false", "automatic"),
        ("older_than = 90", "less than a day"),
        ('older_than = "6m"', "less than a day"),
        ("keep = -1", "keep"),
        ("version = 2", "reads version 1"),
    ],
)
def test_a_damaged_rule_removes_nothing_and_is_named(world, command, text, said):
    world.without_notice()
    old = world.task()
    world.use(5)
    world.set_rule(text)
    news = world.round()
    assert (news.count("\n"), said in news, "prune.toml" in news, old in task_ids()) == (1, True, True, True)
    assert command("prune", "--auto")[0] == 1
