"""The emergency stop, and safe states."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from devices.rooms import crash, edit, questions, said, site_record, task_in
from support import eventually, immure


def running(task):
    eventually(lambda: said(task.devices["bed"].massage, True) == "confirmed")


def test_the_stop_latches_over_a_restart_until_an_operator_clears_it(room):
    room.start_gateway()
    bed = room.devices["bed"]
    with task_in(room) as task, ThreadPoolExecutor(1) as pool:
        running(task)
        waiting = pool.submit(said, task.devices["dispenser"].dispense, medicine="paracetamol", tablets=1)
        eventually(lambda: questions(room))
        assert "never been served" in immure("devices", "stop", room.folder / "site.toml").stderr
        room.ask("devices", "stop", "site.toml", "--reason", "a fall")
        assert (said(task.devices["bed"].massage, True), waiting.result()) == (
            "site.emergency_stop",
            "site.irreversible",
        )
        eventually(lambda: not bed.state["massage"])
        crash(room.gateway)
        room.start_gateway()
        assert said(task.devices["bed"].massage, True) == "site.emergency_stop"
        assert eventually(lambda: task.devices["bed"].read("angle").status == "confirmed")
        room.ask("devices", "clear", "care-room")
        running(task)
        task.devices.emergency_stop("smoke")
        assert said(task.devices["bed"].tilt, 5) == "site.emergency_stop"
    told = [(each["operation"], each["reason"]) for each in site_record(room) if "by" in each]
    assert [(what, "a fall" in why) for what, why in told] == [("device.stop", True), ("device.clear", True)]


def test_a_thing_is_made_safe_step_by_step_when_its_last_task_ends(room):
    room.start_gateway()
    bed, thermostat = room.devices["bed"], room.devices["thermostat"]
    with task_in(room) as second:
        with task_in(room) as first:
            running(first)
            assert [said(first.devices["thermostat"].set_target, each) for each in (23, 25, 26)] == ["confirmed"] * 3
            running(second)
        eventually(lambda: thermostat.state["target"] == 21)
        assert ([each.value for each in thermostat.deeds[3:]], bed.state["massage"]) == ([24, 22, 21], True)
    eventually(lambda: not bed.state["massage"])
    assert room.devices["door"].deeds == []


def test_a_task_that_vanishes_is_missed_even_over_a_restart_and_a_live_one_is_not(room):
    edit(room, 'name = "care-room"', 'name = "care-room"\ntoken_ttl = "3s"')
    room.start_gateway()
    program = "import immure, sys; t = immure.Task('policy.toml'); "
    program += "print(t.devices['thermostat'].set_target(23).status); sys.stdin.read()"
    options = {"cwd": room.folder, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with task_in(room) as alive, subprocess.Popen([sys.executable, "-uc", program], **options) as doomed:
        running(alive)
        assert doomed.stdout.readline() == "confirmed\n"
        crash(room.gateway)
        doomed.kill()
        room.start_gateway()
        eventually(lambda: room.devices["thermostat"].state["target"] == 21)
        assert room.devices["bed"].state["massage"]


def test_a_safe_state_is_tried_until_it_is_confirmed(room):
    edit(room, "actions.massage]", 'actions.massage]\nexpires = "1s"')
    room.start_gateway()
    with task_in(room) as task:
        running(task)
        crash(room.broker)
    eventually(lambda: any(each.get("outcome") == "failed" for each in site_record(room)[-3:]))
    room.start_broker()
    eventually(lambda: not room.devices["bed"].state["massage"])
