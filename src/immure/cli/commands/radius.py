"""`immure radius`: print the worst that a policy allows, or how it is wider than another."""

import argparse
import os

import msgspec

from immure.cli.flags import policy_from
from immure.cli.messages import print_json, say, styled
from immure.errors import ImmureError, PolicyError
from immure.policy import Policy, discovery, document
from immure.policy.schema import to_plain
from immure.radius import hazards, model, report
from immure.radius.widening import widenings
from immure.runtime.delegation import with_default_wall
from immure.text import escape_controls

_WIDEST_NAME = 44


@discovery.preview()
def main(options: argparse.Namespace) -> int:
    if options.file and options.policy:
        raise PolicyError("give the policy once: as POLICY or with -p")
    options.policy = options.file or options.policy
    policy = policy_from(options, has_workspace=not options.policy)
    radius = model.measure(policy)
    radius.flags, radius.approvals = hazards.flags(radius), hazards.approvals(radius)
    wider = widenings(policy, _load_old(options.against, policy)) if options.against else None
    if options.html:
        _write_page(options.html, radius, wider)
    if options.json:
        data = msgspec.to_builtins(radius, enc_hook=to_plain)
        print_json(data if wider is None else {**data, "wider": wider})
    elif wider is not None:
        print(escape_controls(f"{'Wider' if wider else 'No wider'} than {options.against}{':' if wider else '.'}"))
        print("".join(f"  {escape_controls(line)}\n" for line in wider), end="")
    else:
        _print(radius)
    if policy.workspace is None and not policy.image and wider is None:
        say("there is no [workspace]; `immure run` would add the current project, as `--workspace live` shows")
    return int(bool(wider))


def _load_old(path: str, new: Policy) -> Policy:
    """Load the `--against` policy, with its relative paths resolved from the new policy's folder.

    The old policy is often a copy from version control, saved somewhere else.
    """
    data = dict(document.read(path))
    beside = os.path.dirname(os.path.abspath(path))
    if isinstance(names := data.get("rules"), list) and all(isinstance(name, str) for name in names):
        data["rules"] = [own if os.path.isfile(own := os.path.join(beside, name)) else name for name in names]
    try:
        old = Policy.from_dict(data, base=os.path.dirname(new.sources[0]) if new.sources else beside)
    except PolicyError as error:
        raise PolicyError(f"{path}: {error.message.removeprefix('policy: ')}", fix=error.fix) from None
    for shared in sorted(set(old.rules) & set(new.rules)):
        say(f"both policies read {shared}, so a change to it cannot show; put its old version beside {path}")
    return with_default_wall(old)


def _write_page(path: str, radius: model.Radius, wider: list[str] | None) -> None:
    from immure.radius.page import page

    try:
        with open(path, "w", encoding="utf-8") as file:
            file.write(page(radius, wider))
    except OSError as error:
        raise ImmureError(f"--html: cannot write {path}: {error.strerror}") from None


def _print(radius: model.Radius) -> None:
    for section in report.sections(radius):
        print(styled(section.title, "1") + ("" if section.rows else f": {section.otherwise}"))
        rows = [(escape_controls(name), escape_controls(detail)) for name, detail in section.rows]
        width = max((len(name) for name, detail in rows if detail and len(name) <= _WIDEST_NAME), default=0)
        print("".join(f"  {name:<{width}}  {detail}".rstrip() + "\n" for name, detail in rows))
    print(styled("Flags", "1") + ("" if radius.flags else ": none"))
    for flag in radius.flags:
        print(f"  {styled('warning', '1;31') if flag.is_severe else 'note   '}  {escape_controls(flag.message)}")
