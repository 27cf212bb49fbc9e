"""Turn what the host's package managers and their indexes say into policy data."""

import hashlib
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec

from immure import state
from immure.network.indexes import downloads, lending
from immure.network.indexes.ceiling import Ceiling
from immure.network.indexes.downloads import Server
from immure.network.indexes.index import Answer, Index
from immure.network.indexes.lending import Loan
from immure.network.indexes.programs import NoAnswer, Program, Trust
from immure.network.indexes.remembered import Remembered
from immure.policy import Policy, hosts
from immure.policy.discovery import NOTES
from immure.text import escape_controls

_PYTHON_FILES = ("pyproject.toml", "requirements.txt", "setup.py")
#: Each tool's kind of index, and the files of a project that needs such an index.
_TOOLS = {
    "pip": ("python", _PYTHON_FILES),
    "uv": ("python", _PYTHON_FILES),
    "npm": ("npm", ("package.json",)),
    "cargo": ("cargo", ("Cargo.toml",)),
}


class _Use(msgspec.Struct, frozen=True):
    """An index, with the credential that one tool sends to it."""

    index: Index
    loan: Loan | None


def discover(folder: str, sites_ceiling: Policy | None, *, is_preview: bool) -> dict[str, Any]:
    """Return the grants for reading the indexes. A preview contacts no host and stores nothing."""
    ceiling, policy, notes = Ceiling(sites_ceiling), _PolicyData(), []
    uses = _uses_in(folder, ceiling, is_preview)
    if is_preview:
        known = {use: _remembered(use, ceiling).value for use in uses}
        servers = {use: found or [downloads.own_server(use.index)] for use, found in known.items()}
        unasked = dict.fromkeys(use.index.origin.host for use, found in known.items() if not found)
        notes = [f"a run will ask {host} where its files are, which may add hosts" for host in unasked]
    else:
        surveys = {use: _start_survey(use, ceiling) for use in uses}
        servers = {use: result() for use, result in surveys.items()}
    for use, found in servers.items():
        for server in found:
            policy.add(use, server)
    for host in policy.without_credential:
        problem = f"the credential for {host} is not lent, since its index is plain HTTP; give the index an https URL"
        _warn(problem, is_repeated=is_preview)
    return {**policy.data(), NOTES: notes}


def _uses_in(folder: str, ceiling: Ceiling, is_preview: bool) -> list[_Use]:
    """Ask each tool for its indexes, and tell the user what keeps any from being granted."""
    trust = Trust(folder)
    search_path = trust.search_path()
    programs = [Program(name, trust, search_path) for name in _TOOLS]
    with ThreadPoolExecutor(len(programs), "immure-ask") as pool:
        found = pool.map(lambda program: _within(ceiling, _answer(program, trust, is_preview)), programs)
        answers = dict(zip(_TOOLS, found, strict=True))
    uses = [use for tool, answer in answers.items() for use in _uses(tool, answer, trust)]
    for tool, (kind, markers) in _TOOLS.items():
        is_served = any(use.index.kind == kind for use in uses)
        is_needed = not is_served and any(os.path.exists(f"{folder}/{name}") for name in markers)
        for problem in dict.fromkeys(answers[tool].problems):
            _warn(f"{tool} {problem}", is_repeated=is_needed or is_preview)
    return list(dict.fromkeys(uses))


def _within(ceiling: Ceiling, answer: Answer) -> Answer:
    """Leave out the indexes that the ceiling forbids, so that one tool's does not keep every task from starting."""
    forbidden = [index for index in answer.indexes if not ceiling.lists(index.origin)]
    places = (hosts.with_port(index.origin.host, index.origin.port) for index in forbidden)
    problems = [f"uses {place}, which the site's ceiling does not allow, so that is not granted" for place in places]
    return Answer(
        [index for index in answer.indexes if index not in forbidden], answer.files, answer.problems + problems
    )


def _warn(message: str, *, is_repeated: bool) -> None:
    """Say something once, or with `is_repeated` each time."""
    if is_repeated or state.first_time(f"indexes-{hashlib.sha256(ascii(message).encode()).hexdigest()[:16]}"):
        logging.getLogger("immure").warning("immure: %s", escape_controls(message))


def _answer(program: Program, trust: Trust, is_preview: bool) -> Answer:
    if program.path is None:
        where = program.first_on_path
        problem = f"is only at {where}, which a project can change, so it was not asked for its indexes"
        return Answer(problems=[f"{problem}; install it outside the project"] if where else [])
    if distrusted := _distrusted(program.files, trust):
        return distrusted
    known = Remembered(Answer, (program.path, sorted(program.variables.items()), program.files))
    answer = known.value
    if answer is None or not known.is_fresh:
        from immure.network.indexes import asking

        try:
            answer, is_failure = asking.ask(program), False
        except NoAnswer as error:
            problem = f"{error}, so its indexes are not granted; `--allow HOST` grants one"
            answer, is_failure = answer or Answer(files=program.files, problems=[problem]), True
        if not is_preview:
            known.save(answer, [program.path, *answer.files], is_failure=is_failure)
    return _distrusted([*answer.files, *(index.ca for index in answer.indexes)], trust) or answer


def _distrusted(files: list[str], trust: Trust) -> Answer | None:
    for path in (path for path in files if os.path.isfile(path) and not trust.in_settings(path)):
        problem = f"reads {path}, which a task can have written, so its indexes are not granted"
        return Answer(problems=[f"{problem}; `--allow HOST` grants one"])
    return None


def _uses(tool: str, answer: Answer, trust: Trust) -> Iterator[_Use]:
    for index in answer.indexes:
        try:
            yield _Use(index, lending.loan_for(tool, index, answer.files, trust))
        except NoAnswer as error:
            _warn(f"{tool} {error}", is_repeated=True)
            yield _Use(index, None)


def _remembered(use: _Use, ceiling: Ceiling) -> Remembered[list[Server]]:
    return Remembered(list[Server], (use.index, use.loan and use.loan.source, ceiling.key))


def _start_survey(use: _Use, ceiling: Ceiling) -> Callable[[], list[Server]]:
    """Start to ask an index, unless its answer is remembered. Returns the function that waits for its servers."""
    known = _remembered(use, ceiling)
    if known.is_fresh and (servers := known.value):
        return lambda: servers
    survey = downloads.Survey(use.index, use.loan.authorization if use.loan else "", ceiling)
    # A look-up cannot be interrupted, so the thread is left behind if it is late.
    thread = threading.Thread(target=survey.run, name="immure-call", daemon=True)
    deadline = time.monotonic() + downloads.SECONDS
    thread.start()

    def result() -> list[Server]:
        thread.join(max(deadline - time.monotonic(), 0))
        if survey.is_complete:
            return known.save(survey.servers, is_failure=False)
        found = list(survey.servers)
        return known.save(found + [each for each in known.value or () if each not in found], is_failure=True)

    return result


class _PolicyData:
    def __init__(self) -> None:
        self._grants: dict[tuple[str, int], dict[str, Any]] = {}
        #: Each secret's name, by its source.
        self._names: dict[str, str] = {}
        self._secrets: dict[str, dict[str, Any]] = {}
        self._variables: dict[str, str] = {}
        #: The hosts that have a credential which cannot be lent safely.
        self.without_credential: dict[str, None] = {}

    def add(self, use: _Use, server: Server) -> None:
        host, port = server.origin.granted_as, server.origin.port
        grant = self._grants.setdefault((host, port), {"host": host, "ports": [port], "allow": [], "secret": []})
        grant["allow"] += [rule for rule in server.rules if rule not in grant["allow"]]
        if server.is_private and not (hosts.is_local(host) or hosts.as_address(host)):
            grant["private_addresses"] = True
        if os.path.isfile(use.index.ca) and server.origin.is_tls:
            grant.setdefault("ca", use.index.ca)
        if not (use.loan and server.takes_credential):
            return
        if server.keeps_secrets:
            grant["secret"] = list(dict.fromkeys([*grant["secret"], self._secret(use.loan, host)]))
        else:
            self.without_credential[host] = None

    def _secret(self, loan: Loan, host: str) -> str:
        """Return the name of a loan's secret, after adding that if it is new."""
        if loan.source not in self._names:
            name = loan.variable or f"INDEX_{len(self._names) + 1}_{re.sub('[^A-Z0-9]', '_', host.upper())[:60]}"
            self._names[loan.source] = name
            # An optional secret gives way to one of the same name that the user defines.
            secret = self._secrets[name] = {"from": loan.source, "optional": loan.source.startswith("env:")}
            if re.fullmatch(r"[A-Za-z0-9_.@+-]{1,100}", loan.credential.user):  # Else the gate may take it for a token.
                secret["username"] = loan.credential.user
            self._variables.update(loan.variables)
        return self._names[loan.source]

    def data(self) -> dict[str, Any]:
        for grant in self._grants.values():
            if grant["secret"]:  # One index's host for downloads may be another's own, where a credential is lent.
                grant["allow"] = [rule for rule in grant["allow"] if not re.fullmatch(r"\w+ (/[^/]+)?/\*\*", rule)]
        return {"network": list(self._grants.values()), "secrets": self._secrets, "env": {"set": self._variables}}
