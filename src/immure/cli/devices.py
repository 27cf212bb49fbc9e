"""`immure devices`."""

import argparse
import contextlib
import re

from immure.api.control import user_name
from immure.cli.speech import print_json, print_table, say
from immure.devices import description, ledger, plan
from immure.errors import PolicyError
from immure.policy import Policy, document
from immure.policy.devices import Name
from immure.text import harmless


def check(options: argparse.Namespace) -> int:
    if options.file.lower().endswith(".toml"):
        return _check_site(plan.load(options.file), options)
    surface = description.load(options.file)
    parts = [("read", *each) for each in surface.readings.items()] + [
        ("action", *each) for each in surface.actions.items()
    ]
    if options.json:
        for kind, name, part in parts:
            print_json({"kind": kind, "name": name, "data": part.shape and str(part.shape), "unbounded": part.gaps})
    else:
        print(harmless(surface.title))
        rows = [(kind, name, _verdict(kind, part), str(part.shape or "no input")) for kind, name, part in parts]
        print_table(
            ("KIND", "NAME", "STATE", "DATA"),
            rows + [("event", name, "unused", "") for name in surface.events],
            {"UNBOUNDED": "red"},
        )
    for _, name, part in parts:
        for gap in part.gaps:
            say(f"{name} is unbounded: {gap}")
    return int(any(part.gaps for _, _, part in parts))


def _verdict(kind: str, part: description.Part) -> str:
    return "UNBOUNDED" if part.gaps else "no usable form" if not part.place else "bounded" if kind == "action" else ""


def _check_site(loaded: plan.Plan, options: argparse.Namespace) -> int:
    offers = {name: loaded.offer(name) for name in (*loaded.exposed, *loaded.actions)}
    for name, offer in offers.items() if options.json else ():
        print_json({"name": name, "description": offer.description, "schema": offer.schema})
    if not options.json:
        print_table(("EXPOSED", "WHAT"), [(name, offer.description) for name, offer in offers.items()])
    return 0


def serve(options: argparse.Namespace) -> int:
    from immure.cli.listening import listening
    from immure.devices import gateway
    from immure.web import small

    loaded = plan.load(options.file)
    with (
        listening(options) as (listener, tls, url),
        gateway.running(loaded) as made,
        small.serving(listener, tls, made.routes),
    ):

        def ready() -> None:
            print(url, flush=True)
            say(f"serving the site {loaded.site.name}; its record is that of task {made.task}")
            if why := ledger.Latch(loaded.site.name).why():
                say(f"the emergency stop is latched, {why}", fix=f"`immure devices clear {options.file}`")

        small.until_asked_to_end(ready, made.is_running)
    return 0


def _site_named(text: str) -> str:
    """By its file or by its name. A mistake elsewhere in the file must not stand in the way of a stop."""
    try:
        if "." not in text and "/" not in text:
            return Name.read(text)
        named = re.search(r"""^\s*name\s*=\s*["']([^"'\n]*)["']""", document.read_text(text, "site"), re.MULTILINE)
        return Name.read(named[1] if named else document.read(text).get("name"))
    except ValueError as error:
        raise PolicyError(f"{text}: name: {error}") from None


def _record(operation: str, site: str, reason: str) -> None:
    from immure.api.lifetime import Lifetime

    with contextlib.closing(Lifetime(Policy(agent="devices", purpose=f"the emergency stop of {site}"))) as task:
        task.record.append(operation, site, by=user_name(), reason=reason)


def stop(options: argparse.Namespace) -> int:
    ledger.Latch(site := _site_named(options.site)).set(user_name(), options.reason)
    say(f"the emergency stop of {site} is latched")
    _record("device.stop", site, options.reason)
    return 0


def clear(options: argparse.Namespace) -> int:
    latch = ledger.Latch(site := _site_named(options.site))
    if why := latch.why():
        _record("device.clear", site, why)
        latch.clear()
    say(f"cleared the emergency stop of {site}, {why}" if why else f"the emergency stop of {site} is not latched")
    return 0
