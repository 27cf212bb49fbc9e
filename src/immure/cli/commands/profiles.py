"""`immure profiles`: list the profiles, or print one."""

import argparse
import sys

from immure.cli.messages import print_json, print_table, report_errors
from immure.errors import ImmureError, PolicyError
from immure.policy import document, profiles
from immure.policy.profiles import Profile
from immure.text import escape_controls


def main(options: argparse.Namespace) -> int:
    if options.name is None:
        return _list(options.json)
    profile = profiles.find(options.name)
    text = document.read_text(profile.path, "profile")
    if options.json:
        print_json({**_described(profile, text), "toml": text})
    else:
        print("\n".join(map(escape_controls, text.expandtabs().split("\n"))) if sys.stdout.isatty() else text, end="")
    return 0


def _list(as_json: bool) -> int:
    found = []
    damaged: list[ImmureError] = []
    for _, profile in sorted(profiles.available().items()):
        try:
            text = document.read_text(profile.path, "profile")
            document.parse(text, profile.path)
            found.append(_described(profile, text))
        except PolicyError as error:
            damaged.append(error)
    if as_json:
        print_json(*found)
    else:
        print_table(("NAME", "FROM", "SUMMARY"), [(each["name"], each["origin"], each["summary"]) for each in found])
    return report_errors(damaged)


def _described(profile: Profile, text: str) -> dict[str, str]:
    """Describe a profile. Its summary is the comment on its first line."""
    first = text.lstrip().partition("\n")[0]
    origin = "built in" if profile.is_built_in else "yours"
    if not profile.is_built_in and profile.name in profiles.in_folder(profiles.BUILT_IN):
        origin = "yours, over the built-in"
    summary = first.lstrip("#").strip() if first.startswith("#") else ""
    return {"name": profile.name, "summary": summary, "origin": origin, "path": profile.path}
