"""`immure radius`."""

import argparse
import json
import os
import sys
from typing import Any

import msgspec

from immure.cli.flags import policy_from
from immure.cli.speech import say
from immure.errors import ImmureError, PolicyError
from immure.policy import Policy, document
from immure.radius import hazards, model, report
from immure.radius.widening import widenings
from immure.text import harmless

_WIDEST_NAME = 44


def main(options: argparse.Namespace) -> int:
    if options.file and options.policy:
        raise PolicyError("give the policy once: as POLICY or with -p")
    options.policy = options.file or options.policy
    policy = policy_from(options, has_workspace=not options.policy)
    radius = model.measure(policy)
    radius.flags, radius.approvals = hazards.flags(radius), hazards.approvals(radius)
    wider = widenings(policy, _earlier(options.against, policy)) if options.against else None
    if options.html:
        _write_page(options.html, radius, wider)
    if options.json:
        print(
            json.dumps({**msgspec.to_builtins(radius, enc_hook=_plain), **({} if wider is None else {"wider": wider})})
        )
    elif wider is not None:
        print(harmless(f"{'Wider' if wider else 'No wider'} than {options.against}{':' if wider else '.'}"))
        print("".join(f"  {harmless(line)}\n" for line in wider), end="")
    else:
        _print(radius)
    if policy.workspace is None and not policy.image and wider is None:
        say("there is no [workspace]; `immure run` would add the current project, as `--workspace live` shows")
    return int(bool(wider))


def _plain(value: Any) -> object:
    return next(kind(value) for kind in (str, int, float) if isinstance(value, kind))


def _earlier(path: str, new: Policy) -> Policy:
    """It is often a copy out of version control, so its paths are taken to start where the new policy's do."""
    data = dict(document.read(path))
    beside = os.path.dirname(os.path.abspath(path))
    if isinstance(names := data.get("rules"), list) and all(isinstance(name, str) for name in names):
        data["rules"] = [own if os.path.isfile(own := os.path.join(beside, name)) else name for name in names]
    try:
        old = Policy.from_dict(data, base=os.path.dirname(new.source) if new.source else beside)
    except PolicyError as error:
        raise PolicyError(f"{path}: {error.message.removeprefix('policy: ')}", fix=error.fix) from None
    for shared in sorted(set(old.rules) & set(new.rules)):
        say(f"both policies read {shared}, so a change to it cannot show; put its old version beside {path}")
    return old


def _write_page(path: str, radius: model.Radius, wider: list[str] | None) -> None:
    from immure.radius.page import page

    try:
        with open(path, "w", encoding="utf-8") as file:
            file.write(page(radius, wider))
    except OSError as error:
        raise ImmureError(f"--html: cannot write {path}: {error.strerror}") from None


def _print(radius: model.Radius) -> None:
    def styled(text: str, code: str) -> str:
        return f"\x1b[{code}m{text}\x1b[0m" if sys.stdout.isatty() and not os.environ.get("NO_COLOR") else text

    for section in report.sections(radius):
        print(styled(section.title, "1") + ("" if section.rows else f": {section.otherwise}"))
        rows = [(harmless(thing), harmless(detail)) for thing, detail in section.rows]
        width = max((len(thing) for thing, detail in rows if detail and len(thing) <= _WIDEST_NAME), default=0)
        print("".join(f"  {thing:<{width}}  {detail}".rstrip() + "\n" for thing, detail in rows))
    print(styled("Flags", "1") + ("" if radius.flags else ": none"))
    for flag in radius.flags:
        print(f"  {styled('warning', '1;31') if flag.is_severe else 'note   '}  {harmless(flag.message)}")
