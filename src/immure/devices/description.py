"""Read a W3C Thing Description 1.1: what a device offers, and how each part is reached."""

import re
from typing import Annotated, Any, NamedTuple
from urllib.parse import SplitResult, urljoin, urlsplit

import msgspec

from immure.devices import shapes
from immure.devices.shapes import Shape
from immure.errors import PolicyError
from immure.policy import document
from immure.policy.devices import SETTING
from immure.text import clipped

CONTEXT = "https://www.w3.org/2022/wot/td/v1.1"

_OPERATIONS = {
    "properties": {"readproperty", "writeproperty", "observeproperty", "unobserveproperty"},
    "actions": {"invokeaction", "queryaction", "cancelaction"},
    "events": {"subscribeevent", "unsubscribeevent"},
}
_SCHEMES = {"nosec", "auto", "combo", "basic", "digest", "apikey", "bearer", "psk", "oauth2"}


class Form(msgspec.Struct, rename="camel"):
    href: str
    op: str | list[str] = []
    content_type: str = "application/json"
    method: str | None = msgspec.field(default=None, name="htv:methodName")
    topic: str | None = msgspec.field(default=None, name="mqv:topic")
    filter: str | None = msgspec.field(default=None, name="mqv:filter")

    @property
    def operations(self) -> list[str]:
        return [self.op] if isinstance(self.op, str) else self.op


_Forms = Annotated[list[Form], msgspec.Meta(min_length=1)]


class Property(Shape, rename="camel", kw_only=True):
    forms: _Forms
    description: str = ""
    read_only: bool = False
    write_only: bool = False
    uri_variables: dict[str, Shape] = msgspec.field(default_factory=dict)


class Action(msgspec.Struct, rename="camel"):
    forms: _Forms
    description: str = ""
    input: Shape | None = None
    uri_variables: dict[str, Shape] = {}


class Event(msgspec.Struct):
    forms: _Forms


class Security(msgspec.Struct):
    scheme: str


class Description(msgspec.Struct, rename="camel", kw_only=True):
    context: str | list[str | dict[str, Any]] = msgspec.field(name="@context")
    title: str
    security: str | Annotated[list[str], msgspec.Meta(min_length=1)]
    security_definitions: Annotated[dict[str, Security], msgspec.Meta(min_length=1)]
    base: str = ""
    properties: dict[str, Property] = {}
    actions: dict[str, Action] = {}
    events: dict[str, Event] = {}
    uri_variables: dict[str, Shape] = {}

    def __post_init__(self) -> None:
        if CONTEXT not in ([self.context] if isinstance(self.context, str) else self.context[:2]):
            raise ValueError(f"its `@context` does not begin with {CONTEXT}")
        for name in [self.security] if isinstance(self.security, str) else self.security:
            if name not in self.security_definitions:
                raise ValueError(f"`security` names `{name}`, which `securityDefinitions` lacks")
        for name, each in self.security_definitions.items():
            if each.scheme not in _SCHEMES and ":" not in each.scheme:
                raise ValueError(f"the security definition `{name}` has an unknown `scheme`")
        for kind, known in _OPERATIONS.items():
            for name, part in getattr(self, kind).items():
                if strays := {each for form in part.forms for each in form.operations} - known:
                    raise ValueError(f"a form of `{name}` has the `op` {min(strays)}, which is not one for {kind}")


class Place(NamedTuple):
    """Where a form leads."""

    url: SplitResult
    #: For HTTP.
    method: str
    #: For MQTT.
    topic: str

    @property
    def is_mqtt(self) -> bool:
        return self.url.scheme.startswith("mqtt")


class Part(NamedTuple):
    """A reading, an action, or the writing of a property."""

    about: str
    shape: Shape | None
    #: The first form that the gateway can use.
    place: Place | None
    gaps: list[str]

    def fields(self) -> dict[str, Shape]:
        """Its arguments. An input that is not an object is the one argument `value`."""
        if self.shape is None or self.shape.type == "null":
            return {}
        return self.shape.properties if self.shape.type == "object" else {"value": self.shape}

    def required(self) -> list[str]:
        return self.shape.required if self.shape and self.shape.type == "object" else list(self.fields())


class Surface(NamedTuple):
    title: str
    readings: dict[str, Part]
    #: A property that can be written is the action `set_NAME`.
    actions: dict[str, Part]
    events: list[str]


def load(path: str) -> Surface:
    text = document.read_text(path, "description")
    try:
        return _surface(msgspec.json.decode(text, type=Description))
    except (ValueError, RecursionError, re.error) as error:
        is_json = isinstance(error, msgspec.ValidationError) or not isinstance(error, msgspec.DecodeError)
        problem = f"{path}: not {'a Thing Description 1.1' if is_json else 'valid JSON'}: {clipped(str(error), 300)}"
        raise PolicyError(problem, fix=None if is_json else document.stray_in(text)) from None


def _surface(thing: Description) -> Surface:
    def part(of: Property | Action, shape: Shape | None, forms: list[Form], method: str) -> Part:
        places = (place for form in forms if (place := _place(thing.base, form, method)))
        used = {
            name
            for form in forms
            for group in re.findall(r"\{(.*?)\}", form.href)
            for name in re.findall(r"\w+", group)
        }
        variables = dict.fromkeys(used, Shape()) | {n: each for n, each in thing.uri_variables.items() if n in used}
        inputs = {f"`{name}`": each for name, each in (variables | of.uri_variables).items()}
        inputs |= {"its input": shape} if shape else {}
        for each in filter(None, (shape, *(shape.properties.values() if shape else ()))):
            re.compile(each.pattern or "")
        gaps = [gap for name, each in inputs.items() for gap in shapes.gaps(each, name)]
        return Part(of.description, shape, next(places, None), gaps)

    found = Surface(thing.title, {}, {}, list(thing.events))
    for name, action in thing.actions.items():
        found.actions[name] = part(action, action.input, _forms_for(action.forms, {"invokeaction"}), "POST")
    for name, each in thing.properties.items():
        if not each.write_only and (forms := _forms_for(each.forms, {"readproperty", "observeproperty"})):
            found.readings[name] = part(each, each, forms, "GET")._replace(gaps=[])
        is_named = any("writeproperty" in form.operations for form in each.forms)
        if (is_named or not each.read_only) and (forms := _forms_for(each.forms, {"writeproperty"})):
            if SETTING + name in found.actions:
                raise ValueError(f"it has both the action `{SETTING}{name}` and a writable property `{name}`")
            found.actions[SETTING + name] = part(each, each, forms, "PUT")
    return found


def _forms_for(forms: list[Form], operations: set[str]) -> list[Form]:
    return [form for form in forms if not form.operations or operations.intersection(form.operations)]


def _place(base: str, form: Form, method: str) -> Place | None:
    # `urljoin` knows no MQTT.
    scheme, joint, rest = base.partition("://")
    href = form.href if "://" in form.href or not joint else scheme + urljoin(f"http://{rest}", form.href)[4:]
    url, is_json = urlsplit(href), form.content_type.partition(";")[0].strip() == "application/json"
    if not (is_json and url.hostname) or "{" in href or "@" in url.netloc or url.port == 0:
        return None
    if url.scheme in ("http", "https"):
        is_waiting = method == "GET" and form.operations and "readproperty" not in form.operations
        return None if is_waiting else Place(url, form.method or method, "")
    topic = (form.filter if method == "GET" else None) or form.topic or url.path.removeprefix("/")
    return Place(url, "", topic) if url.scheme in ("mqtt", "mqtts") and re.fullmatch(r"[^+#\0]+", topic) else None
