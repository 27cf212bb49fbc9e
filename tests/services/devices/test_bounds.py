"""The site's bounds, on a real broker."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from services.devices.rooms import crash, edit, questions, said, site_record, task_in
from support import eventually, record

from immure import Denied, Policy, PolicyError, Task
from immure.http_client import Rejected, Service
from immure.services.devices.site import Hours
from immure.tools import device_protocol

DOSE = {"medicine": "paracetamol", "tablets": 2}


def test_only_a_well_formed_value_within_range_and_step_reaches_the_device(room):
    room.start_gateway()
    with task_in(room) as task:
        thermostat, bed = task.devices["thermostat"], task.devices["bed"]
        for value in (
            math.nan,
            math.inf,
            -math.inf,
            "22",
            True,
            None,
            [22],
            [],
            {"value": 22},
            10**400,
            26.01,
            object(),
        ):
            assert said(thermostat.set_target, value).startswith(("site.", "tools.arguments")), value
        assert {said(thermostat.set_target, **each) for each in ({"value": 22, "force": True}, {})} <= {
            "site.arguments",
            "site.tools.args.value",
        }
        assert [said(bed.tilt, 1.5), said(bed.calibrate), said(thermostat.set_target, 23.1)] == [
            "site.arguments",
            "tools.unlisted",
            "site.step",
        ]
        assert [each.deeds for each in room.devices.values()] == [[]] * 4
        assert [said(thermostat.set_target, each) for each in (23, 25, 26.5, 26)] == [
            *["confirmed"] * 2,
            "site.tools.args.value",
            "confirmed",
        ]
        assert (bed.tilt(15).id, bed.read("angle").value) == (room.devices["bed"].deeds[0].id, 15)


def test_a_step_and_a_rate_are_exact_across_tasks_and_a_crash(room):
    edit(room, 'rate = "6/1m"', 'rate = "3/1h"')
    room.start_gateway()
    with task_in(room) as first, task_in(room) as second, ThreadPoolExecutor(8) as pool:
        outcomes = list(
            pool.map(lambda each: said(each[0].devices["thermostat"].set_target, each[1]), [(first, 19), (second, 23)])
        )
        assert sorted(outcomes) == ["confirmed", "site.step"]
        outcomes = list(pool.map(lambda task: said(task.devices["bed"].tilt, 5), [first, second] * 4))
        assert sorted(outcomes) == ["confirmed"] * 3 + ["site.tools.budget.rate"] * 5
        crash(room.gateway)
        assert said(first.devices["bed"].massage, False) == "failed"
        room.start_gateway()
        eventually(lambda: said(first.devices["bed"].massage, False) == "confirmed")
        eventually(lambda: said(first.devices["bed"].tilt, 5) == "site.tools.budget.rate")
    assert [each.action for each in room.devices["bed"].deeds].count("tilt") == 3


def test_a_window_opens_again(room):
    edit(room, "irreversible = true\n", "")
    edit(room, 'per = "6h"', 'per = "3s"')
    room.start_gateway()
    with task_in(room) as task:
        eventually(lambda: said(task.devices["dispenser"].dispense, **DOSE) == "confirmed")
        eventually(lambda: said(task.devices["dispenser"].dispense, **DOSE) == "confirmed")
    allowed = [each for each in site_record(room) if each["operation"] == "actuate" and each["decision"] == "allow"]
    first, second = (datetime.fromisoformat(each["time"]) for each in allowed)
    assert (second - first > timedelta(seconds=2), "tools.budget.sum.tablets" in str(site_record(room))) == (True, True)


def test_an_interlock_refuses_on_a_wrong_stale_missing_or_retained_reading(room):
    edit(room, 'fresh = "2s"', 'fresh = "0.5s"')
    room.start_gateway()
    door = room.devices["door"]
    with task_in(room) as task:

        def after(value):
            door.state["carer_present"] = value
            time.sleep(0.6)
            return said(task.devices["door"].unlock)

        assert [after(each) for each in (False, "true", True)] == ["site.interlock", "site.stale", "confirmed"]
        door.reports = False
        assert after(True) == "site.stale"
        crash(room.gateway)
        room.start_gateway()
        assert (said(task.devices["door"].unlock), len(door.deeds)) == ("site.stale", 1)


def test_hours_are_the_sites(room):
    now = datetime.now(ZoneInfo("Europe/Oslo"))
    ahead, behind = (f"{now + timedelta(minutes=each):%H:%M}" for each in (20, -20))
    edit(room, "actions.massage]", f'actions.massage]\nhours = "{behind}-{ahead}"')
    edit(room, "actions.tilt]", f'actions.tilt]\nhours = "{ahead}-{behind}"')
    room.start_gateway()
    with task_in(room) as task:
        assert said(task.devices["bed"].tilt, 5) == "site.hours"
        assert eventually(lambda: said(task.devices["bed"].massage, True) == "confirmed")
    assert [Hours.read("22:00 - 6:30").has(each) for each in ("21:59", "22:00", "00:00", "06:30")] == [
        False,
        True,
        True,
        False,
    ]


def test_an_irreversible_action_always_asks_at_the_site_and_is_checked_again(room):
    room.start_gateway()
    with task_in(room, approver=lambda _: True) as task, ThreadPoolExecutor(3) as pool:
        dispense = task.devices["dispenser"].dispense
        both = [pool.submit(said, dispense, **DOSE) for _ in range(2)]
        eventually(lambda: len(questions(room)) == 2)
        assert (room.devices["dispenser"].deeds, questions(room)[0]["arguments"]["arguments"]) == ([], DOSE)
        for question in questions(room):
            room.ask("approve", question["id"], "--for-task")
        assert sorted(each.result() for each in both) == ["confirmed", "site.tools.budget.sum.tablets"]
        third = pool.submit(said, dispense, medicine="paracetamol", tablets=1)
        room.ask("deny", eventually(lambda: questions(room))[0]["id"])
        assert third.result() == "site.irreversible"
        last = pool.submit(said, dispense, medicine="paracetamol", tablets=1)
        eventually(lambda: questions(room))
        task.close()
        assert (last.result(), questions(room)) == ("site.irreversible", [])
    assert room.devices["dispenser"].state["left"] == 98


def test_a_yes_for_the_task_does_not_cover_a_second_irreversible_command(room):
    room.start_gateway()
    with task_in(room) as task, ThreadPoolExecutor(1) as pool:
        for _ in range(2):
            asked = pool.submit(said, task.devices["dispenser"].dispense, medicine="paracetamol", tablets=1)
            room.ask("approve", eventually(lambda: questions(room))[0]["id"], "--for-task")
            assert asked.result() == "confirmed"


def test_an_unanswered_command_is_unknown_and_none_is_kept_for_later(room):
    edit(room, "actions.massage]", 'actions.massage]\nexpires = "1s"')
    edit(room, 'safe = [{ action = "massage", args.value = false }]', "")
    room.start_gateway()
    bed = room.devices["bed"]
    with task_in(room) as task:
        eventually(lambda: said(task.devices["bed"].massage, False) == "confirmed")
        bed.answers, massage = False, task.devices["bed"].massage
        assert (said(massage, True), bed.state["massage"]) == ("unknown", True)
        bed.answers = True
        bed.client.unsubscribe("room/bed/do/+")
        eventually(lambda: said(massage, False) == "unknown")
        count = len(bed.deeds)
        bed.client.subscribe("room/bed/do/+")
        crash(room.broker)
        eventually(lambda: said(massage, False) == "failed")
        room.start_broker()
        eventually(lambda: said(massage, True) == "confirmed")
        assert [each.value for each in bed.deeds[count:]] == [True]
        ours = [(each["command"], each["outcome"]) for each in record(task.id) if each["operation"] == "device.end"]
    theirs = [(each["command"], each["outcome"]) for each in site_record(room) if each["operation"] == "device.end"]
    assert (ours, {outcome for _, outcome in ours}) == (theirs, {"confirmed", "unknown", "failed"})


def test_a_token_is_no_wider_than_the_policy_or_the_site_and_runs_out(room):
    edit(room, 'name = "care-room"', 'name = "care-room"\ntoken_ttl = "2s"')
    edit(room, 'key = "file:assistant.key"', 'key = "file:assistant.key"\nthings = ["bed"]')
    room.start_gateway()
    site, key = (
        Service(f"http://127.0.0.1:{room.gateway_port}", None, "it"),
        (room.folder / "assistant.key").read_text(),
    )

    def token(tools, key=key, task="a"):
        return site.call(
            device_protocol.TOKEN,
            device_protocol.TokenRequest(task, "agent", "", tools),
            device_protocol.Token,
            bearer=key,
        ).token

    def order(bearer, tool="bed__tilt", value=5):
        try:
            return site.call(
                device_protocol.CALL,
                device_protocol.CallRequest(tool, {"value": value}),
                device_protocol.Outcome,
                bearer=bearer,
            ).status
        except Rejected as error:
            return error.said.rule or error.status

    wanted = {"bed__tilt": {"operation": "actuate", "args": {"value": {"max": 10}}}}
    for tools, bearer in (
        (wanted, key[::-1]),
        *(({name: {"operation": "actuate"}}, key) for name in ("bed__calibrate", "door__unlock")),
    ):
        with pytest.raises(Rejected):
            token(tools, bearer)
    narrow = token(wanted)
    assert [order(narrow, value=11), order(narrow, "bed__massage", True), order(key)] == [
        "tools.args.value",
        "tools.unlisted",
        401,
    ]
    assert order(token({"bed__tilt": {"operation": "actuate"}}), value=11) == "tools.args.value"
    assert (
        order(token({"bed__tilt": {"operation": "actuate", "args": {"value": {"max": 80}}}}, task="b"), value=46)
        == "tools.args.value"
    )
    fresh = token(wanted)
    assert order(fresh) == "confirmed"
    eventually(lambda: order(fresh, value=11) == 401)


def test_a_task_does_not_start_without_all_its_devices(room):
    with pytest.raises(PolicyError, match="could not reach"):
        task_in(room)
    room.start_gateway()
    task_in(room).close()
    edit(room, '"massage"]', '"calibrate"]', "policy.toml")
    with pytest.raises(PolicyError, match="does not expose bed__calibrate"):
        task_in(room)


def test_the_tasks_own_gate_comes_first(room):
    room.start_gateway()
    data = Policy.load(room.folder / "policy.toml").to_dict()
    data["devices"][0] |= {"labels": ["untrusted"], "actions": {"tilt": {"args": {"value": {"max": 10}}}}}
    with Task(data) as task:
        assert said(task.devices["bed"].tilt, 11) == "tools.args.value"
        with task.delegate({"devices": [{"thing": "thermostat", "actions": ["set_target"]}]}) as child:
            eventually(lambda: said(child.devices["thermostat"].set_target, 22) == "confirmed")
            assert said(child.devices["bed"].tilt, 5) == "tools.unlisted"
            assert task.devices["bed"].read("angle").value == 0
            with pytest.raises(Denied, match="untrusted content"):
                child.devices["thermostat"].set_target(21)
        for wrong in (
            {"actions": ["massage"]},
            {"read": ["angle"], "gateway": "https://other.test", "key": "env:HOME"},
        ):
            with pytest.raises(PolicyError):
                task.delegate({"devices": [{"thing": "bed", **wrong}]})


def test_a_damaged_ledger_or_a_second_gateway_stops_the_start(room):
    room.start_gateway()
    second = room.command("devices", "serve", "site.toml", "--port", "0", stderr=-1)
    assert "running already" in second.communicate()[1]
    crash(room.gateway)
    (room.folder / "site-state/devices/care-room/ledger.json").write_text("{")
    with pytest.raises(SystemExit, match="damaged"):
        room.start_gateway()
