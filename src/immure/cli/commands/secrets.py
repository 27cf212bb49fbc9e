"""`immure secrets` and `immure revoke`. A lease is one task's use of one secret."""

import argparse
import json

from immure.cli.messages import print_json, print_table, report_errors, say
from immure.credentials import inventory
from immure.credentials.logins import stored
from immure.errors import ImmureError
from immure.version import __version__

_STYLES = {"active": "green", "owed": "bold red"}
_HEADINGS = ("ID", "NAME", "TASK", "STATE", "ALGORITHM", "LAST USE (UTC)", "EXPIRES (UTC)", "DESTINATIONS")


def show(options: argparse.Namespace) -> int:
    damaged: list[ImmureError] = []
    items = [*inventory.items(damaged), *stored.listed(damaged)]
    if options.cbom:
        from immure.credentials.cbom import bill

        print(json.dumps(bill(items, __version__), indent=None if options.json else 2))
    elif options.json:
        print_json(*items)
    elif items:
        print_table(_HEADINGS, [_row(item) for item in items], _STYLES)
    else:
        say("no lease or key has been made yet")
    return report_errors(damaged)


def _row(item: inventory.InventoryItem) -> tuple[str, ...]:
    last_use, expires = ((when or "").replace("T", " ").rstrip("Z") for when in (item.last_use, item.expires))
    expires = expires or ("with its task" if item.task else "at logout" if item.kind == "login" else "never")
    last_use = last_use or ("" if item.kind == "login" else "never")  # A login's uses are those of its leases.
    destinations = item.source if item.kind == "login" else " ".join(item.destinations)
    return item.id, item.name, item.task or "", item.state, item.algorithm, last_use, expires, destinations


def revoke(options: argparse.Namespace) -> None:
    from immure.credentials import revocations
    from immure.runtime.supervisor import Supervisor

    lease = _find(options.lease)
    answer = Supervisor(lease.task or "").revoke(lease.id)
    if answer:
        owed = answer["owed"]
    else:
        owed = next((error.message for error in revocations.retry(lease.id).values() if error), None)
    if owed:
        raise ImmureError(f"{lease.id} works no more, but its revocation is still owed: {owed}", fix="try again later")
    if not answer and lease.state != "owed":
        say(f"{lease.id} was over already")


def _find(name: str) -> inventory.InventoryItem:
    leases = [item for item in inventory.items([]) if item.kind == "lease"]
    matches = [item for item in leases if name and item.id.startswith((name, f"lease-{name}"))]
    matches = matches or [item for item in leases if item.name == name and item.state in ("active", "owed")]
    matches = matches or [item for item in leases if item.name == name][-1:]
    if not matches and name.startswith("login-"):
        raise ImmureError("that is the id of a login, and not of a lease", fix="end it with `immure logout NAME`")
    if len(matches) != 1:
        # An unknown name is not echoed: it may be the secret itself, as in `immure revoke $TOKEN`.
        problem = f"`{name}` matches {len(matches)} leases" if matches else "that id or name matches no lease"
        raise ImmureError(problem, fix="`immure secrets` lists them with their ids")
    return matches[0]
