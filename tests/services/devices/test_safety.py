"""The emergency stop, and safe states."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest
from services.devices.rooms import crash, edit, questions, said, site_record, task_in
from support import eventually, immure
from support.servers import Http

from immure import Denied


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


def test_a_safe_command_that_is_refused_does_not_hold_up_the_next(room):
    edit(room, 'safe = [{ action = "massage"', 'safe = [{ action = "tilt", args.value = 0 }, { action = "massage"')
    room.start_gateway()
    bed = room.devices["bed"]
    with task_in(room) as task:
        running(task)
        assert said(task.devices["bed"].tilt, 10) == "confirmed"
        bed.state["rails_up"] = False
        eventually(lambda: said(task.devices["bed"].tilt, 10) != "confirmed")
    eventually(lambda: not bed.state["massage"])
    assert bed.state["angle"] == 10
    bed.state["rails_up"] = True
    eventually(lambda: bed.state["angle"] == 0)


def test_what_a_task_left_running_ends_although_another_uses_the_thing(room):
    room.start_gateway()
    with task_in(room) as second:
        with task_in(room) as first:
            running(first)
            assert said(second.devices["bed"].tilt, 5) == "confirmed"
        eventually(lambda: not room.devices["bed"].state["massage"])


def test_a_safe_command_is_sent_again_once_an_unanswered_one_has_expired(room):
    edit(room, "actions.massage]", 'actions.massage]\nexpires = "1s"')
    answers = iter([(202, {}, b"")])
    with Http(lambda request: next(answers, b"0")) as device:
        edit(room, f"mqtt://127.0.0.1:{room.port}", device.url("127.0.0.1", ""), "bed.json")
        room.start_gateway()
        with task_in(room) as task:
            assert said(task.devices["bed"].massage, True) == "unknown"
        eventually(lambda: any(each["operation"] == "device.safe" for each in site_record(room)))
    unknown, safe = (next(each for each in site_record(room) if wanted in each.values()) for wanted in _MOMENTS)
    assert (datetime.fromisoformat(safe["time"]) - datetime.fromisoformat(unknown["time"])).total_seconds() > 1
    assert [each.body for each in device.requests][-1] == b"false"


_MOMENTS = ("actuate", "device.safe")


def test_stopping_the_gateways_own_task_still_makes_things_safe(room):
    room.start_gateway()
    with task_in(room) as task:
        running(task)
        room.ask("stop", site_record(room)[0]["task"])
        room.gateway.wait(30)
        assert not room.devices["bed"].state["massage"]


def test_a_childs_question_goes_with_it_and_only_a_task_with_a_grant_sets_the_stop(room):
    room.start_gateway()
    with task_in(room) as task, ThreadPoolExecutor(1) as pool:
        with pytest.raises(Denied):
            task.delegate({}).devices.emergency_stop()
        with task.delegate({"devices": [{"thing": "dispenser", "actions": ["dispense"]}]}) as child:
            waiting = pool.submit(said, child.devices["dispenser"].dispense, medicine="paracetamol", tablets=1)
            eventually(lambda: questions(room))
        assert (waiting.result(30), questions(room), room.devices["dispenser"].deeds) == ("site.irreversible", [], [])
        running(task)


def test_a_mistake_in_the_sites_file_does_not_stand_in_the_way_of_a_stop(room):
    room.start_gateway()
    edit(room, "[approvals]", "oops = \n[approvals]")
    room.ask("devices", "stop", "site.toml")
    with task_in(room) as task:
        assert said(task.devices["bed"].massage, True) == "site.emergency_stop"
