import base64
import json
import re

import pytest
from support.servers import Http

from immure import Policy, PolicyError, Sandbox
from immure.credentials.placeholders import Placeholders


def in_home(policy, name):
    return {**policy, "files": {"home": name}}


def placeholder(policy):
    with Sandbox(policy) as box:
        return box.run("printenv API_TOKEN").text.strip()


def shaped(shape, kept_home=None):
    policy = {
        "network": [{"host": "a.test", "secret": "T"}],
        "secrets": {"T": {"from": "env:T", "placeholder": shape}},
    }
    return Placeholders("T", kept_home).token(Policy.from_dict(policy).secrets["T"].placeholder, 50, {})


@pytest.mark.parametrize(("shape", "longer_by"), [({}, 0), ({"length": 30}, 20)])
def test_a_saved_placeholder_works_after_the_key_is_replaced(service, monkeypatch, shape, longer_by):
    policy = in_home(service.policy(placeholder=shape), "one")
    with Sandbox(policy) as box:
        box.run("printenv API_TOKEN > ~/saved")
    service.value = "dummy-rotated-".ljust(len(service.value) + longer_by, "x")
    monkeypatch.setenv("API_TOKEN", service.value)
    with Sandbox(policy) as box:
        assert box.run(f"API_TOKEN=$(cat ~/saved); {service.curl()}").text == "200\n"


@pytest.mark.parametrize("other", ["two", None])
def test_a_kept_homes_placeholder_does_nothing_in_other_tasks(service, other):
    borrowed = placeholder(in_home(service.policy(), "one"))
    with Sandbox(in_home(service.policy(), other) if other else service.policy()) as box:
        assert box.run(f"API_TOKEN={borrowed}; {service.curl()}").text == "403\n"
        assert service.status(box) == 200


def test_a_stable_placeholder_depends_on_the_state_folder_the_home_and_the_name(home, monkeypatch, tmp_path):
    def made(name="T", kept_home="one"):
        maker = Placeholders(name, kept_home)
        return maker.token(shape, 50, {}), maker.aws_key_id(20)

    shape = Policy.from_dict({"network": [{"host": "a.test", "secret": "T"}], "secrets": {"T": {"from": "env:T"}}})
    shape = shape.secrets["T"].placeholder
    first = made()
    assert made() == first
    others = [made(name="U"), made(kept_home="two"), made(kept_home=None), made(kept_home=None)]
    monkeypatch.setenv("IMMURE_HOME", str(tmp_path / "another"))
    assert len({text for each in (first, *others, made()) for text in each}) == 12


def test_an_echo_keeps_its_length_in_a_kept_home(service):
    with Http(lambda request: request.headers["authorization"].encode()) as echo:
        policy = in_home(service.policy(), "one")
        policy["network"] = [{"host": "127.0.0.1", "ports": [echo.port], "secret": "API_TOKEN"}]
        with Sandbox(policy) as box:
            text = box.run(f'curl -si -H "Authorization: Bearer $API_TOKEN" {echo.url("127.0.0.1")}').text
    assert f"Content-Length: {len('Bearer ' + service.value)}" in text
    assert text.endswith("Bearer " + placeholder(policy))


def test_a_shaped_placeholder_is_swapped(service):
    for shape in ({"prefix": "sk-test-"}, {"claims": '{"plan": "pro"}'}):
        with Sandbox(service.policy(placeholder=shape)) as box:
            assert box.run("printenv API_TOKEN").text.startswith(shape.get("prefix", "eyJ"))
            assert service.status(box) == 200


def test_a_placeholder_has_the_prefix_and_length_that_are_asked_for(home):
    assert re.fullmatch(r"sk-immure_\w{40}", shaped({"prefix": "sk-"}))
    assert re.fullmatch(r"sk-immure_\w{40}", shaped({"prefix": "sk-"}, "one"))
    assert len(shaped({"length": 40})) == len(shaped({"length": 40}, "one")) == 40


def test_a_placeholder_with_claims_is_a_json_web_token():
    header, claims, _ = (
        base64.urlsafe_b64decode(part + "==") for part in shaped({"claims": '{"a": "$$é"}'}).split(".")
    )
    assert (json.loads(header)["typ"], json.loads(claims)) == ("JWT", {"a": "$é"})


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"prefix": "a b;"}, "prefix"),
        ({"length": 8}, ">= 24"),
        ({"claims": "[1]"}, "a JSON object"),
        ({"claims": '{"a": ${B}}'}, "inside a string"),
        ({"claims": '{"a": "$"}'}, "must begin"),
        ({"claims": '{"a": "${B}"}'}, "is not one of its login's `variables`"),
    ],
)
def test_a_bad_shape_is_refused(shape, message):
    with pytest.raises(PolicyError, match=message):
        shaped(shape)
