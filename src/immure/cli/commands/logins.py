"""`immure login` and `immure logout`."""

import argparse

from immure.cli.messages import say
from immure.credentials.logins import browser
from immure.credentials.logins.stored import StoredLogin
from immure.credentials.sources import Unavailable
from immure.errors import ImmureError, PolicyError
from immure.policy import Policy, loading, profiles, schema
from immure.policy.document import Document
from immure.policy.sections.login_values import FOLDER
from immure.policy.sections.secrets import Source
from immure.state import store
from immure.text import clipped, did_you_mean


def log_in(options: argparse.Namespace) -> None:
    name = options.name
    client = _definition(name, options.policy or [], options.profile or [])
    try:
        tokens = browser.log_in(client, say, use_browser=not options.no_browser)
        StoredLogin(name).create(client, tokens)
    except Unavailable as error:
        problem = f"the login {name} failed, and nothing has changed: {error.message}"
        raise ImmureError(problem, fix=error.fix or "try again") from None
    account = tokens.detail(client.account) if client.account else ""
    say(f"logged in to {name}{f' as {account}' if account else ''}, for every project; `immure logout {name}` ends it")


def _definition(name: str, files: list[str], named: list[str]) -> Source:
    """Return the login with this name in the given files and profiles, or else in the profile of the same name."""
    if not (files or named):
        named = [profiles.find(name).name]
    parts = loading.read_unresolved([Document.read(path) for path in files], named, Policy)
    sources = [secret["from"] for data in parts for secret in data.get("secrets", {}).values()]
    logins = {source["login"]: source for source in sources if "login" in source}
    if name not in logins:
        where = ", ".join([*(f"the profile {each}" for each in named), *files])
        fix = f"log in to {' or '.join(logins)}" if logins else "use a key, or give the file that has the login with -p"
        raise PolicyError(f"there is no login `{clipped(name, 80)}` in {where}", fix=fix)
    return schema.convert(logins[name], Source, base="/", origin=f"the login {name}")


def log_out(options: argparse.Namespace) -> None:
    name, known = options.name, store.names(FOLDER)
    if name not in known:
        problem = f"you are not logged in to `{clipped(name, 80)}`{did_you_mean(name, known)}"
        raise ImmureError(problem, fix="`immure secrets` lists your logins")
    try:
        unrevoked = StoredLogin(name).log_out()
    except Unavailable as error:
        problem = f"the login {name} is not yet revoked: {error.message}"
        raise ImmureError(problem, fix=error.fix or "no task can use it now; run this again later") from None
    if unrevoked:
        say(f"logged out of {name}, but it was not revoked: {unrevoked}", fix="end it in your account's settings")
    else:
        say(f"logged out of {name}")
