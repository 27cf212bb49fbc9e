"""`immure secrets` and `immure revoke`."""

import argparse
import json

import msgspec

from immure import __version__
from immure.cli.speech import print_json, print_table, say
from immure.credentials import inventory
from immure.errors import ImmureError

_STYLES = {"active": "green", "owed": "bold red"}
_HEADINGS = ("ID", "NAME", "TASK", "STATE", "ALGORITHM", "LAST USE (UTC)", "EXPIRES (UTC)", "DESTINATIONS")


def show(options: argparse.Namespace) -> int:
    damaged: list[ImmureError] = []
    items = inventory.items(damaged)
    if options.cbom:
        from immure.credentials.cbom import bill

        print(json.dumps(bill(items, __version__), indent=None if options.json else 2))
    elif options.json:
        for item in items:
            print_json(msgspec.to_builtins(item))
    elif items:
        print_table(_HEADINGS, [_row(item) for item in items], _STYLES)
    else:
        say("no lease or key has been made yet")
    for error in damaged:
        say(error.message, fix=error.fix)
    return int(bool(damaged))


def _row(item: inventory.Item) -> tuple[str, ...]:
    last_use, expires = ((when or "").replace("T", " ").rstrip("Z") for when in (item.last_use, item.expires))
    expires = expires or ("with its task" if item.task else "never")
    destinations = " ".join(item.destinations)
    return item.id, item.name, item.task or "", item.state, item.algorithm, last_use or "never", expires, destinations


def revoke(options: argparse.Namespace) -> int:
    from immure.api import control
    from immure.credentials import debts

    lease = _find(options.lease)
    answer = control.ask(lease.task or "", {"op": "revoke", "lease": lease.id})
    owed = (
        answer["owed"] if answer else next((error.message for error in debts.settle(lease.id).values() if error), None)
    )
    if owed:
        raise ImmureError(f"{lease.id} works no more, but its revocation is still owed: {owed}", fix="try again later")
    if not answer and lease.state != "owed":
        say(f"{lease.id} was over already")
    return 0


def _find(name: str) -> inventory.Item:
    leases = [item for item in inventory.items([]) if item.kind == "lease"]
    matches = [item for item in leases if name and item.id.startswith((name, f"lease-{name}"))]
    matches = matches or [item for item in leases if item.name == name and item.state in ("active", "owed")]
    matches = matches or [item for item in leases if item.name == name][-1:]
    if len(matches) != 1:
        # An unknown word is not repeated: it may be the value, as from `immure revoke $TOKEN`.
        problem = f"`{name}` matches {len(matches)} leases" if matches else "that id or name matches no lease"
        raise ImmureError(problem, fix="`immure secrets` lists them with their ids")
    return matches[0]
