"""Read a W3C Thing Description 1.1: what a device offers, and how each part is reached."""

import re
from typing import Annotated, Any, NamedTuple
from urllib.parse import SplitResult, urljoin, urlsplit

import msgspec

from immure.errors import PolicyError
from immure.policy import document
from immure.policy.sections.devices import SETTING
from immure.services.devices import schemas
from immure.services.devices.schemas import DataSchema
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


class Property(DataSchema, rename="camel", kw_only=True):
    forms: _Forms
    description: str = ""
    read_only: bool = False
    write_only: bool = False
    uri_variables: dict[str, DataSchema] = msgspec.field(default_factory=dict)


class Action(msgspec.Struct, rename="camel"):
    forms: _Forms
    description: str = ""
    input: DataSchema | None = None
    uri_variables: dict[str, DataSchema] = {}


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
    uri_variables: dict[str, DataSchema] = {}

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
            for name, affordance in getattr(self, kind).items():
                if unknown := {each for form in affordance.forms for each in form.operations} - known:
                    raise ValueError(f"a form of `{name}` has the `op` {min(unknown)}, which is not one for {kind}")


class Endpoint(NamedTuple):
    """The address of a form, and how to use it."""

    url: SplitResult
    #: The HTTP method, or empty for MQTT.
    method: str
    #: The MQTT topic, or empty for HTTP.
    topic: str

    @property
    def is_mqtt(self) -> bool:
        return self.url.scheme.startswith("mqtt")


class Affordance(NamedTuple):
    """One thing that a device offers: a reading, an action, or the writing of a property."""

    about: str
    shape: DataSchema | None
    #: The endpoint of the first form (protocol binding) that the gateway can use.
    endpoint: Endpoint | None
    gaps: list[str]

    def fields(self) -> dict[str, DataSchema]:
        """Return the affordance's arguments. An input that is not an object is the one argument `value`."""
        if self.shape is None or self.shape.type == "null":
            return {}
        return self.shape.properties if self.shape.type == "object" else {"value": self.shape}

    def required(self) -> list[str]:
        return self.shape.required if self.shape and self.shape.type == "object" else list(self.fields())


class Interface(NamedTuple):
    title: str
    readings: dict[str, Affordance]
    #: A property that can be written is the action `set_NAME`.
    actions: dict[str, Affordance]
    events: list[str]


def load(path: str) -> Interface:
    text = document.read_text(path, "description")
    try:
        return _interface(msgspec.json.decode(text, type=Description))
    except (ValueError, RecursionError, re.error) as error:
        is_json = isinstance(error, msgspec.ValidationError) or not isinstance(error, msgspec.DecodeError)
        problem = f"{path}: not {'a Thing Description 1.1' if is_json else 'valid JSON'}: {clipped(str(error), 300)}"
        raise PolicyError(problem, fix=None if is_json else document.stray_in(text)) from None


def _interface(thing: Description) -> Interface:
    def affordance(source: Property | Action, shape: DataSchema | None, forms: list[Form], method: str) -> Affordance:
        endpoints = (endpoint for form in forms if (endpoint := _endpoint(thing.base, form, method)))
        used = {
            name
            for form in forms
            for group in re.findall(r"\{(.*?)\}", form.href)
            for name in re.findall(r"\w+", group)
        }
        variables = {name: thing.uri_variables.get(name, DataSchema()) for name in used}
        inputs = {f"`{name}`": each for name, each in (variables | source.uri_variables).items()}
        if shape:
            inputs["its input"] = shape
            for each in (shape, *shape.properties.values()):
                re.compile(each.pattern or "")  # A bad pattern is reported now, and not at a call.
        gaps = [gap for name, each in inputs.items() for gap in schemas.gaps(each, name)]
        return Affordance(source.description, shape, next(endpoints, None), gaps)

    found = Interface(thing.title, {}, {}, list(thing.events))
    for name, action in thing.actions.items():
        found.actions[name] = affordance(action, action.input, _forms_for(action.forms, {"invokeaction"}), "POST")
    for name, each in thing.properties.items():
        if not each.write_only and (forms := _forms_for(each.forms, {"readproperty", "observeproperty"})):
            found.readings[name] = affordance(each, each, forms, "GET")._replace(gaps=[])
        has_write_form = any("writeproperty" in form.operations for form in each.forms)
        if (has_write_form or not each.read_only) and (forms := _forms_for(each.forms, {"writeproperty"})):
            if SETTING + name in found.actions:
                raise ValueError(f"it has both the action `{SETTING}{name}` and a writable property `{name}`")
            found.actions[SETTING + name] = affordance(each, each, forms, "PUT")
    return found


def _forms_for(forms: list[Form], operations: set[str]) -> list[Form]:
    return [form for form in forms if not form.operations or operations.intersection(form.operations)]


def _endpoint(base: str, form: Form, method: str) -> Endpoint | None:
    # `urljoin` knows no MQTT.
    scheme, separator, rest = base.partition("://")
    href = form.href if "://" in form.href or not separator else scheme + urljoin(f"http://{rest}", form.href)[4:]
    url = urlsplit(href)
    is_json = form.content_type.partition(";")[0].strip() == "application/json"
    if not (is_json and url.hostname) or "{" in href or "@" in url.netloc or url.port == 0:
        return None
    if url.scheme in ("http", "https"):
        is_long_poll = method == "GET" and form.operations and "readproperty" not in form.operations
        return None if is_long_poll else Endpoint(url, form.method or method, "")
    topic = (form.filter if method == "GET" else None) or form.topic or url.path.removeprefix("/")
    return Endpoint(url, "", topic) if url.scheme in ("mqtt", "mqtts") and re.fullmatch(r"[^+#\0]+", topic) else None
