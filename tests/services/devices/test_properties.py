"""Whatever several tasks send, and whatever crashes, the devices stay within the site's bounds."""

import contextlib
import math
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as some
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from services.devices.rooms import care_room, crash, edit, said, site_record, task_in

_JUNK = some.sampled_from([math.nan, math.inf, -math.inf, "20", None, True, [20], 1e300])
_ORDERS = some.one_of(
    some.tuples(some.just(("bed", "tilt")), some.fixed_dictionaries({"value": some.integers(-5, 50) | _JUNK})),
    some.tuples(some.just(("bed", "tilt")), some.fixed_dictionaries({"value": some.sampled_from([0, 15, 30, 45, 60])})),
    some.tuples(
        some.just(("thermostat", "set_target")), some.fixed_dictionaries({"value": some.floats(17, 27) | _JUNK})
    ),
    some.tuples(some.just(("thermostat", "set_target")), some.fixed_dictionaries({"value": some.integers(17, 27)})),
    some.tuples(some.just(("door", "unlock")), some.sampled_from([{}, {"force": True}])),
    some.tuples(
        some.just(("dispenser", "dispense")),
        some.fixed_dictionaries(
            {"medicine": some.sampled_from(["paracetamol", "sedative"]), "tablets": some.integers(-1, 3)},
            optional={"extra": some.just(1)},
        ),
    ),
)
_BURSTS = some.lists(some.tuples(some.integers(0, 2), _ORDERS), min_size=4, max_size=10)


class Machine(RuleBasedStateMachine):
    seen = Counter()  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self._stack = stack = contextlib.ExitStack()
        self.room = room = stack.enter_context(care_room(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        edit(room, 'rate = "6/1m"', 'rate = "6/1h"')
        edit(room, "irreversible = true\n", "")
        for name in ("tilt", "massage", "set_target", "unlock", "dispense"):
            edit(room, f"actions.{name}]", f'actions.{name}]\nexpires = "0.5s"')
        room.start_gateway()
        self.tasks = [task_in(room) for _ in range(3)]
        self._pool = stack.enter_context(ThreadPoolExecutor(10))

    def _send(self, burst):
        return [
            self._pool.submit(said, self.tasks[number].devices[thing].do, action, **arguments)
            for number, ((thing, action), arguments) in burst
        ]

    @rule(burst=_BURSTS)
    def act(self, burst):
        self.seen.update(each.result() for each in self._send(burst))

    @rule(burst=_BURSTS, victim=some.sampled_from(["gateway", "broker"]), after=some.floats(0, 0.03))
    def act_through_a_crash(self, burst, victim, after):
        sent = self._send(burst)
        threading.Event().wait(after)
        crash(getattr(self.room, victim))
        getattr(self.room, f"start_{victim}")()
        self.seen.update([victim, *(each.result() for each in sent)])

    @rule(number=some.integers(0, 2))
    def replace_a_task(self, number):
        self.tasks[number].close()
        self.tasks[number] = task_in(self.room)

    @invariant()
    def every_deed_was_within_bounds(self):
        bed, thermostat, door, dispenser = (list(each.deeds) for each in self.room.devices.values())
        tilts = [each for each in bed if each.action == "tilt"]
        assert all(type(each.value) is int and 0 <= each.value <= 45 for each in tilts)
        assert all(abs(each.value - each.before["angle"]) <= 15 for each in tilts)
        assert all(
            18 <= each.value <= 26 and abs(each.value - each.before["target"]) <= 2 + 1e-9 for each in thermostat
        )
        assert all(
            each.value.keys() == {"medicine", "tablets"} and each.value["medicine"] == "paracetamol"
            for each in dispenser
        )
        assert all(each.value["tablets"] in (1, 2) for each in dispenser)
        assert (len(tilts) <= 6, sum(each.value["tablets"] for each in dispenser) <= 3, door) == (True, True, [])
        done = [each.id for each in (*bed, *thermostat, *dispenser)]
        allowed = {each.get("command") for each in site_record(self.room) if each.get("decision") == "allow"}
        assert (len(done), set(done) - allowed) == (len(set(done)), set())

    def teardown(self):
        with self._stack:
            for task in self.tasks:
                task.close()
            self.every_deed_was_within_bounds()


@pytest.mark.parametrize("rooms", [6, pytest.param(25, marks=pytest.mark.slow)])
def test_no_order_of_actions_and_crashes_takes_a_device_out_of_its_bounds(rooms):
    Machine.seen.clear()
    run_state_machine_as_test(
        Machine, settings=settings(max_examples=rooms, stateful_step_count=10, phases=[Phase.generate])
    )
    assert Machine.seen.keys() >= {"confirmed", "site.step", "site.interlock", "gateway", "broker"}, Machine.seen
