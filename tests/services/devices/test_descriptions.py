import json
import shutil
from pathlib import Path

import pytest
from services.devices.rooms import EXAMPLE
from support import immure

from immure import PolicyError
from immure.services.devices import description, plan

SCHEMA = Path(__file__).resolve().parents[4] / "shared/data/wot/td-1.1.schema.json"
NUMBER, FORMS = {"type": "number", "minimum": 0, "maximum": 1}, [{"href": "http://device.test/x"}]


def thing(folder, **parts):
    whole = {
        "@context": description.CONTEXT,
        "title": "T",
        "securityDefinitions": {"s": {"scheme": "nosec"}},
        "security": "s",
    }
    (path := folder / "thing.json").write_text(json.dumps({key: each for key, each in (whole | parts).items() if each}))
    return path


@pytest.mark.skipif(not SCHEMA.exists(), reason="needs ../shared/data")
def test_the_examples_pass_the_standards_schema_and_the_check():
    jsonschema, paths = pytest.importorskip("jsonschema"), sorted(EXAMPLE.glob("*.json"))
    validator = jsonschema.Draft7Validator(json.loads(SCHEMA.read_text()))
    assert [list(validator.iter_errors(json.loads(path.read_text()))) for path in paths] == [[]] * 4
    assert not validator.is_valid({"title": "T"})
    assert [immure("devices", "check", path).returncode for path in paths] == [0] * 4


def test_the_check_prints_the_surface_and_names_what_is_unbounded(tmp_path):
    actions = {"pour": {"input": {"type": "number", "minimum": 0}, "forms": FORMS}, "stop\x1b": {"forms": FORMS}}
    done = immure("devices", "check", thing(tmp_path, actions=actions))
    assert (done.returncode, done.stderr) == (1, "immure: pour is unbounded: its input has no `maximum`\n")
    assert [line.split()[1:3] for line in done.stdout.splitlines()[2:]] == [
        ["pour", "UNBOUNDED"],
        ["stop\\x1b", "bounded"],
    ]


@pytest.mark.parametrize(
    ("shape", "is_bounded"),
    [
        (NUMBER, True),
        ({"type": "integer", "exclusiveMinimum": 0, "exclusiveMaximum": 9}, True),
        ({"type": "boolean"}, True),
        ({"enum": ["a"]}, True),
        ({"type": "string", "maxLength": 9}, True),
        ({"type": "array", "items": NUMBER, "maxItems": 2}, True),
        ({"type": "object", "properties": {"a": NUMBER}}, True),
        ({"unit": "ml"}, False),
        ({"minimum": 0, "maximum": 1}, False),
        ({"type": "number", "maximum": 1}, False),
        ({"type": "string", "pattern": "^a"}, False),
        ({"type": "array", "items": NUMBER}, False),
        ({"type": "array", "maxItems": 2}, False),
        ({"type": "array", "items": [NUMBER], "maxItems": 2}, False),
        ({"type": "object"}, False),
        ({"type": "object", "properties": {"a": NUMBER, "b": {"type": "object", "properties": {"c": {}}}}}, False),
        ({"oneOf": [NUMBER, {"type": "string"}]}, False),
    ],
)
def test_an_input_is_bounded_only_if_every_part_is(tmp_path, shape, is_bounded):
    parts = {"actions": {"a": {"input": shape, "forms": FORMS}}}
    parts["properties"] = {"p": shape | {"forms": FORMS}, "sensor": shape | {"forms": FORMS, "readOnly": True}}
    surface = description.load(str(thing(tmp_path, **parts)))
    assert {name: not each.gaps for name, each in surface.actions.items()} == {"a": is_bounded, "set_p": is_bounded}


def test_a_variable_in_an_address_is_an_input(tmp_path):
    action = {"forms": [{"href": "http://device.test/{?dose}"}]}
    assert immure("devices", "check", thing(tmp_path, actions={"a": action})).returncode == 1


@pytest.mark.parametrize(
    ("parts", "said"),
    [
        ({"title": None}, "title"),
        ({"@context": "https://example.com"}, "@context"),
        ({"security": "other"}, "securityDefinitions"),
        ({"actions": {"a": {}}}, "forms"),
        ({"actions": {"a": {"forms": [{"href": "x", "op": "readproperty"}]}}}, "readproperty"),
        ({"actions": {"a": {"forms": FORMS, "input": NUMBER | {"maximum": "9"}}}}, "maximum"),
        ({"actions": {"a": {"forms": FORMS, "input": NUMBER | {"maximum": float("inf")}}}}, "not valid JSON"),
    ],
)
def test_what_is_not_a_description_is_refused_with_its_cause(tmp_path, parts, said):
    with pytest.raises(PolicyError, match=said):
        description.load(str(thing(tmp_path, **parts)))


@pytest.mark.parametrize(
    ("name", "old", "new", "said"),
    [
        ("thermostat.json", '"maximum": 35,', "", "it is unbounded"),
        ("site.toml", "actions.tilt]", "actions.tlit]", "did you mean `tilt`"),
        ("site.toml", "args.tablets", "args.tablet", "no argument `tablet`"),
        ("site.toml", "irreversible", "irreversable", "did you mean `irreversible`"),
        ("site.toml", ', per = "6h"', "", "needs its window"),
        ("site.toml", 'timezone = "Europe/Oslo"', "", "need the site's `timezone`"),
        ("site.toml", "07:00-22:00", "7-22", "not a span of the day"),
        ("site.toml", "07:00-22:00", "7:00-07:00", "not a span of the day"),
        ("dispenser.json", '"type": "object",', '"type": "object", "enum": [{"tablets": 1}],', "bound each field"),
        ("site.toml", "version = 1", 'version = "1"', "without quotes"),
        ("site.toml", '"rails_up", is = true', '"rails_up"', "needs `is`"),
        ("site.toml", '"carer_present"', '"hall.carer"', "no thing `hall`"),
        ("site.toml", "args.value = 21", "args.value = 30", "is more than 26"),
    ],
)
def test_the_gateway_does_not_start_on_a_mistake(tmp_path, name, old, new, said):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    assert "bed__calibrate" not in plan.load(str(tmp_path / "site.toml")).actions
    (tmp_path / name).write_text((tmp_path / name).read_text().replace(old, new))
    done = immure("devices", "serve", tmp_path / "site.toml", "--port", "0")
    assert (done.returncode, said in done.stderr) == (1, True), done.stderr
