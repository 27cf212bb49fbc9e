import contextlib
import resource

import pytest
from support import record

from immure import Denied, Sandbox
from immure.gate import Allow, Denial, Gate, Request
from immure.record.writer import Record

REQUEST = Request("thing.use", "thing", {"size": 3})
GRANTED = Allow("grant", "it is listed")
REFUSED = Denial("thing", "unlisted", "it is not listed", fix="list it")


@pytest.fixture
def log():
    with contextlib.closing(Record("agent")) as log:
        yield log


def decisions():
    return [(each["decision"], each["rule"]) for each in record()]


def fail(*_):
    raise KeyError("dummy-secret")


def test_an_allowed_request_is_in_the_record_when_the_answer_comes(log):
    assert Gate(log).decide(REQUEST, GRANTED) == GRANTED
    (entry,) = record()
    assert [entry[key] for key in ("operation", "resource", "decision", "rule", "reason", "size")] == [
        *("thing.use", "thing", "allow", "grant", "it is listed", 3)
    ]


def test_a_denial_is_recorded_and_raised_with_its_fix(log):
    with pytest.raises(Denied) as raised:
        Gate(log).require(REQUEST, lambda: REFUSED)
    error = raised.value
    assert (error.resource, error.rule, error.reason, error.fix) == ("thing", "unlisted", "it is not listed", "list it")
    assert decisions() == [("deny", "unlisted")]


def test_an_error_in_deciding_is_a_denial_that_does_not_quote_it(log):
    gate = Gate(log)
    gate.decide(REQUEST, fail)
    gate.is_halted = fail
    gate.decide(REQUEST, GRANTED)
    assert decisions() == [("deny", "gate.error")] * 2
    assert "dummy-secret" not in str(record())


def test_nothing_is_allowed_after_the_deadline_or_the_end(log):
    closed = Gate(log)
    closed.close()
    for gate in (Gate(log, deadline=0), closed):
        with pytest.raises(Denied):
            gate.require(REQUEST, GRANTED)
    assert decisions() == [("deny", "limits.time"), ("deny", "task.ended")]


def test_a_request_that_cannot_be_recorded_is_denied(log):
    assert Gate(log).decide(Request("thing.use", "thing", {"size": float("inf")}), GRANTED).rule == "record.unwritable"


def test_nothing_happens_in_a_sandbox_while_its_record_is_unwritable():
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    with Sandbox() as box:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1, usual[1]))
        try:
            for call in (lambda: box.run("touch a"), lambda: box.spawn("touch b"), lambda: box.files.write("c", b"")):
                with pytest.raises(Denied, match="cannot write the record"):
                    call()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        box.run("touch d")
        assert [each.name for each in box.files.list()] == ["d"]
