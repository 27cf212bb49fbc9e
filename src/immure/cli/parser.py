"""The commands and their options."""

import argparse
from typing import Any, NoReturn

from immure import __version__
from immure.cli.speech import say
from immure.text import did_you_mean


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=_Help, **options)

    def error(self, message: str) -> NoReturn:
        say(message, fix=f"see `{self.prog} --help`")
        # From `run`, 2 would pass for the command's own status.
        raise SystemExit(125 if self.prog == "immure run" else 2)

    def flags(self) -> list[str]:
        return [flag for action in self._actions for flag in action.option_strings]


class _Help(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=28, width=100)  # A fixed width spares an import at every start.


def parse(arguments: list[str]) -> argparse.Namespace:
    top = _Parser(
        prog="immure",
        description="Run an AI agent's commands so that the worst they can do is small.",
        epilog="example:\n  immure run -- pytest",
    )
    top.add_argument("--version", action="version", version=f"immure {__version__}")
    verbs = top.add_subparsers(dest="verb", metavar="COMMAND", required=True)
    asked = arguments[0] if arguments else ""
    if asked and asked not in _VERBS and not asked.startswith("-"):
        top.error(f"`{asked}` is not a command{did_you_mean(asked, _VERBS)}")
    for name, (handler, summary, example, add_options) in _VERBS.items():
        if name == asked or asked not in _VERBS:
            verb = verbs.add_parser(name, help=summary, description=summary, epilog=f"example:\n  {example}")
            verb.set_defaults(handler=handler)
            add_options(verb)
    options, unknown = top.parse_known_args(arguments)
    if hasattr(options, "paths"):  # argparse takes no more of them after an option.
        options.paths = [*options.paths, *(each for each in unknown if not each.startswith("-"))]
        unknown = [each for each in unknown if each.startswith("-") and each != "--"]
    if unknown:
        flag = unknown[0].partition("=")[0]
        verb.error(f"`{flag}` is not an option{did_you_mean(flag, verb.flags())}")
    if options.verb == "run":
        options.command = options.command[options.command[:1] == ["--"] :]
        if not options.command or not options.command[0]:
            verb.error("no command was given; put it after `--`")
    return options


def _actions(verb: _Parser, *, required: bool = True) -> Any:
    return verb.add_subparsers(dest="action", metavar="ACTION", required=required, prog=verb.prog)


def _action(actions: Any, name: str, handler: str, summary: str, example: str = "") -> _Parser:
    """`example` is what follows its name."""
    added: _Parser = actions.add_parser(name, help=summary, description=summary)
    added.epilog = f"example:\n  {added.prog} {example}".rstrip()
    added.set_defaults(handler=handler)
    return added


def _policy_options(verb: _Parser) -> None:
    def many(group: Any, flag: str, metavar: str, text: str) -> None:
        group.add_argument(flag, metavar=metavar, action="append", default=[], help=text)

    verb.add_argument("-p", "--policy", metavar="FILE", help="a policy file; none is loaded unless it is named here")
    verb.add_argument(
        "--isolation", metavar="WALL", help="container (the default), the stronger microvm or the weaker process"
    )
    verb.add_argument("--image", metavar="REF", help="use this image's programs, and by default an empty workspace")
    _confidential_option(verb)
    files = verb.add_argument_group("files and variables")
    files.add_argument("--workspace", metavar="MODE", help="live (the default), review, readonly or empty")
    many(files, "--read", "PATH", "show a file or folder, read-only")
    many(files, "--write", "PATH", "show a file or folder, writable")
    many(files, "--hide", "PATH", "hide a file or folder, whatever is granted")
    files.add_argument("--home", metavar="NAME", help="a private HOME that is kept between runs")
    many(files, "--env", "NAME[=VALUE]", "pass a variable in, or set one")
    network = verb.add_argument_group("network (by default there is none)")
    many(network, "--allow", "HOST[:PORT]", "a name, *.name, * or an address; by default on ports 80 and 443")
    network.add_argument("--ask-hosts", action="store_true", help="hold a connection to any other host, and ask")
    many(network, "--secret", "NAME=HOST", "let the variable NAME be used at HOST[:PORT] alone, and never be read")
    many(network, "--publish", "PORT", "offer a port of the sandbox's on this machine's loopback; or HOST_PORT:PORT")
    limits = verb.add_argument_group("limits")
    limits.add_argument("--memory", metavar="SIZE", help="such as 2G; by default half of this machine's")
    limits.add_argument("--cpus", metavar="N", help="by default no limit")
    limits.add_argument("--processes", metavar="N", help="processes and threads; by default 4096")
    limits.add_argument("--disk", metavar="SIZE", help="HOME, /tmp and /dev/shm together; by default 16G")
    limits.add_argument("--time", metavar="DURATION", help="such as 90s or 1h30m; by default no limit")


def _run_options(verb: _Parser) -> None:
    verb.usage = "immure run [options] -- COMMAND..."
    _policy_options(verb)
    verb.add_argument("--report", metavar="FILE", help="write the result as JSON, without the output")
    verb.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _json_option(verb: _Parser) -> None:
    verb.add_argument("--json", action="store_true", help="print one JSON object on each line")


def _task_argument(verb: _Parser) -> None:
    verb.add_argument("task", metavar="TASK", help="an id, a unique prefix of one, or `last`")


def _task_options(verb: _Parser) -> None:
    _task_argument(verb)
    _json_option(verb)


def _log_options(verb: _Parser) -> None:
    _task_options(verb)
    verb.add_argument("-f", "--follow", action="store_true", help="go on until the task ends")
    only = verb.add_argument_group("filters")
    only.add_argument("--denied", action="store_true", help="the same as `--decision deny`")
    only.add_argument("--decision", choices=("allow", "deny", "ask"), action="append", default=[])
    only.add_argument("--operation", metavar="NAME", action="append", default=[], help="such as `network` or `write`")
    only.add_argument("--grep", metavar="TEXT", help="entries that have this text, in any case")


def _verify_options(verb: _Parser) -> None:
    verb.add_argument("task", metavar="TASK_OR_FOLDER", help="a task, a copy of its folder, or the proof of one entry")
    verb.add_argument(
        "--key", metavar="FILE", action="append", default=[], help="public keys to trust; by default this machine's"
    )
    verb.add_argument("--checkpoint", metavar="FILE", help="a checkpoint, or a forwarded copy, that was kept elsewhere")
    verb.add_argument("--proof", metavar="SEQ", type=int, help="print the proof of that entry")
    _evidence_options(verb)
    _json_option(verb)


def _keys_options(verb: _Parser) -> None:
    verb.add_argument("--rotate", action="store_true", help="sign with a new key from now on")
    verb.add_argument("--hash", metavar="TEXT", help="print how the record shows a `hashed` argument with this value")
    _json_option(verb)


def _held_options(verb: _Parser) -> None:
    _task_argument(verb)
    verb.add_argument("--sandbox", metavar="N", type=int, help="which one, where the task had several with changes")


def _diff_options(verb: _Parser) -> None:
    _held_options(verb)
    verb.add_argument("paths", metavar="PATH", nargs="*", help="only these files and folders")
    verb.add_argument("--stat", action="store_true", help="only the names")
    verb.add_argument("--all", action="store_true", help="git's own data too")
    verb.add_argument("--raw", action="store_true", help="into a pipe or a file, write an exact patch for `git apply`")
    _json_option(verb)


def _undo_options(verb: _Parser) -> None:
    _held_options(verb)
    verb.add_argument("--overwrite", action="store_true", help="even where a file has also changed outside")


def _apply_options(verb: _Parser) -> None:
    _undo_options(verb)
    verb.add_argument("paths", metavar="PATH", nargs="*", help="only these files and folders")
    verb.add_argument("--guarded", action="store_true", help="say yes to paths that this machine runs or trusts")


def _stop_options(verb: _Parser) -> None:
    _task_argument(verb)
    verb.add_argument("--quarantine", action="store_true", help="freeze it first, and keep its private files")


def _prune_options(verb: _Parser) -> None:
    verb.add_argument("--older-than", metavar="DURATION", default="30d", help="by default 30d; 0 for every ended task")
    verb.add_argument("--evidence", action="store_true", help="remove quarantined tasks too")
    verb.add_argument("--dry-run", action="store_true", help="list them, and remove nothing")
    _json_option(verb)


def _image_options(verb: _Parser) -> None:
    actions = _actions(verb)

    def action(name: str, handler: str, summary: str, example: str = "") -> _Parser:
        _json_option(added := _action(actions, name, handler, summary, example))
        return added

    summary = "Fetch an image, or the present one of its tag, and print its digest."
    pull = action("pull", "image:pull", summary, "registry.example.com/python:3.12")
    pull.add_argument("name", metavar="REF", help="REGISTRY/NAME[:TAG][@DIGEST], oci:FOLDER or docker-archive:FILE")
    action("list", "image:show", "List the images in the cache, the longest unused first.")
    prune = action("prune", "image:prune", "Remove images that are not in use, the longest unused first.", "--size 5G")
    prune.add_argument("--size", metavar="SIZE", default="0", help="stop once the rest fit in this; by default 0")
    guest = action("guest", "image:guest", "Prepare the micro-VM's kernel from the distribution's packages.")
    guest.add_argument("--from", dest="source", metavar="PATH", help="take it from this .deb or root folder instead")


def _radius_options(verb: _Parser) -> None:
    verb.add_argument("file", metavar="POLICY", nargs="?", help="a policy file; the same as -p")
    verb.add_argument("--against", metavar="OLD", help="exit with 1 if the policy is in any way wider than this one")
    verb.add_argument("--html", metavar="FILE", help="write one self-contained page, with a diagram")
    _json_option(verb)
    _policy_options(verb)


def _mcp_options(verb: _Parser) -> None:
    verb.add_argument("-p", "--policy", metavar="FILE", help="what the client may do, and the servers to front")
    instead = verb.add_mutually_exclusive_group()
    instead.add_argument("--pin", action="store_true", help="accept the servers' present tools, and show what changed")
    instead.add_argument("--check", action="store_true", help="only show what changed; exit with 1 if anything did")
    instead.add_argument("--draft", metavar="JSON", help="print a policy for the `mcpServers` in a client's settings")


def _memory_options(verb: _Parser) -> None:
    actions = _actions(verb)
    listing = _action(actions, "list", "memory:show", "List every entry, with its writer and its labels.")
    listing.add_argument("--task", metavar="TASK", help="only what this task and its children wrote")
    withdraw = _action(actions, "withdraw", "memory:withdraw", "Remove all that a task and its children wrote.", "last")
    _task_argument(withdraw)
    repair = _action(actions, "repair", "memory:repair", "Remove the entries that have been tampered with.")
    for each in (listing, withdraw, repair):
        _json_option(each)


def _listening_options(verb: _Parser, port: int) -> None:
    verb.add_argument("--host", metavar="ADDRESS", default="127.0.0.1", help="by default 127.0.0.1")
    verb.add_argument("--port", metavar="N", type=int, default=port, help=f"by default {port}; 0 for any free one")
    verb.add_argument("--tls-cert", metavar="FILE", help="serve TLS with this chain, in PEM")
    verb.add_argument("--tls-key", metavar="FILE", help="its key, if that is in another file")
    verb.add_argument("--insecure-http", action="store_true", help="serve without TLS beyond loopback")


def _confidential_option(verb: _Parser) -> None:
    text = "require an SEV-SNP or TDX guest, keep keys in its memory, and take secrets only from a broker"
    verb.add_argument("--confidential", action="store_true", help=text)


def _with_option(verb: Any, text: str) -> None:
    verb.add_argument("--with", dest="given", metavar="FILE", nargs="+", action="extend", default=[], help=text)


def _evidence_options(verb: _Parser) -> None:
    group = verb.add_argument_group("evidence from hardware")
    _with_option(group, "certificates, revocation lists, collateral, or a TPM's enrolled key")
    group.add_argument("--at", metavar="TIME", help="judge dates as of this moment, in UTC; by default now")
    group.add_argument("--nonce", metavar="HEX", help="the one that you chose")
    for name in ("measurement", "runtime", "policy", "image"):
        text = f"an accepted {name if name == 'measurement' else f'digest of the {name}'}"
        group.add_argument(f"--{name}", metavar="HEX", action="append", default=[], help=text)
    group.add_argument("--pcrs", metavar="N,...", help="those that a TPM's measurement is of")
    group.add_argument("--min-tcb", metavar="PART=N,...", action="append", default=[], help="such as snp=8")


def _attest_options(verb: _Parser) -> None:
    actions = _actions(verb)
    example = "report.bin --kind snp --with vcek.der chain.pem"
    verify = _action(actions, "verify", "attest:verify", "Check evidence, offline.", example)
    verify.add_argument("evidence", metavar="EVIDENCE", help="immure's, or a bare report in binary or hex")
    verify.add_argument("--kind", choices=("tpm", "snp", "tdx"), help="a bare report needs it")
    _evidence_options(verify)
    _json_option(verify)
    show = _action(actions, "evidence", "attest:show_evidence", "Print a task's evidence.", "last --nonce 9f3a")
    _task_argument(show)
    show.add_argument("--nonce", metavar="HEX", help="have the running task make fresh evidence for this")
    show.add_argument("--challenge", metavar="HEX", help="and open this, from `attest challenge`")
    digests = _action(actions, "digests", "attest:digests", "Print what a task's evidence would say.", "-p policy.toml")
    digests.add_argument("--ceiling", metavar="FILE", help="that of the server's key")
    _json_option(digests)
    _policy_options(digests)
    enrol = _action(actions, "enrol", "attest:enrol", "Print the attestation key of this machine's TPM.", "> tpm.pem")
    enrol.add_argument("--identity", action="store_true", help="with its maker's certificate, for `attest challenge`")
    example = "identity.json --with maker.pem --keep kept.json"
    challenge = _action(actions, "challenge", "attest:challenge", "Challenge a TPM that its maker endorses.", example)
    challenge.add_argument("identity", metavar="IDENTITY", help="from `attest enrol --identity`")
    _with_option(challenge, "the maker's certificates and revocation lists")
    challenge.add_argument("--keep", metavar="FILE", required=True, help="a new file, to give to `attest verify`")


def _devices_options(verb: _Parser) -> None:
    actions = _actions(verb)
    summary = "Print a description's surface; exit with 1 if any input is unbounded."
    check = _action(actions, "check", "devices:check", summary, "bed.json")
    check.add_argument("file", metavar="THING.json", help="a Thing Description, or a site's file")
    _json_option(check)
    serve = _action(actions, "serve", "devices:serve", "Run a site's gateway.", "site.toml")
    serve.add_argument("file", metavar="SITE.toml")
    _listening_options(serve, 8742)
    stop = _action(actions, "stop", "devices:stop", "Latch the emergency stop.", "site.toml --reason 'a fall'")
    stop.add_argument("--reason", metavar="TEXT", default="")
    for each in (stop, _action(actions, "clear", "devices:clear", "Clear the emergency stop.", "site.toml")):
        each.add_argument("site", metavar="SITE", help="its file, or its name")


def _broker_options(verb: _Parser) -> None:
    verb.add_argument("file", metavar="FILE", help="its release rules")
    _listening_options(verb, 8741)


def _serve_options(verb: _Parser) -> None:
    verb.add_argument("-p", "--policy", metavar="FILE", help="the ceiling and usual template of a key that has none")
    verb.add_argument("--templates", metavar="FOLDER", help="each NAME.toml in it is the template NAME")
    _listening_options(verb, 8740)
    verb.add_argument("--name", metavar="HOST", action="append", default=[], help="a name that the console answers to")
    _confidential_option(verb)
    verb.add_argument(
        "--largest-file", metavar="SIZE", default="256M", help="of an upload or download; by default 256M"
    )
    keys = _action(_actions(verb, required=False), "keys", "serve:list_keys", "Manage the server's keys.", "list")
    actions = _actions(keys)
    _json_option(_action(actions, "list", "serve:list_keys", "List the stored keys.", "--json"))
    revoke = _action(actions, "revoke", "serve:revoke_key", "End a key and its sandboxes now.", "ci")
    revoke.add_argument("key", metavar="NAME")
    add = _action(actions, "add", "serve:add_key", "Make a key, and print it once.", "ci --ceiling ci.toml")
    add.add_argument("key", metavar="NAME", help="its identity, in the record of each of its tasks")
    add.add_argument("--role", choices=("tenant", "operator", "viewer"), default="tenant", help="by default tenant")
    add.add_argument("--ceiling", metavar="FILE", help="a policy that bounds its sandboxes, and is its usual template")
    add.add_argument("--sandboxes", metavar="N", type=int, help="at once; by default 256")
    add.add_argument("--memory", metavar="SIZE", help="the sum of their memory limits; by default no limit")
    add.add_argument("--timeout", metavar="DURATION", help="the longest time-out of one; by default 24h")
    add.add_argument("--rate", metavar="N", type=float, help="requests a second; by default 1000")


def _selftest_options(verb: _Parser) -> None:
    verb.add_argument("--runner", metavar="'COMMAND {}'", help="score another sandbox; {} stands for each probe")
    _json_option(verb)


def _secrets_options(verb: _Parser) -> None:
    verb.add_argument("--cbom", action="store_true", help="print a CycloneDX cryptographic bill of materials")
    _json_option(verb)


def _revoke_options(verb: _Parser) -> None:
    verb.add_argument("lease", metavar="LEASE", help="an id, a unique prefix of one, or the name of one live secret")


def _deny_options(verb: _Parser) -> None:
    verb.add_argument("id", metavar="ID", help="the question's id, from `immure approvals`")


def _approve_options(verb: _Parser) -> None:
    _deny_options(verb)
    verb.add_argument("--for-task", action="store_true", help="also approve identical requests until the task ends")


_VERBS = {
    "run": (
        "run:main",
        "Run a command in a sandbox that holds the current project.",
        "immure run --hide .env --memory 2G --time 10m -- pytest -q",
        _run_options,
    ),
    "demo": ("demo:main", "Watch a hijacked agent fail, on harmless fixtures.", "immure demo", lambda verb: None),
    "doctor": ("doctor:main", "Try each layer on this machine, and say what to fix.", "immure doctor", _json_option),
    "selftest": ("selftest:main", "Try each promise with harmless probes.", "immure selftest", _selftest_options),
    "radius": (
        "radius:main",
        "Say the worst that a task under a policy could do.",
        "immure radius policy.toml --against old.toml",
        _radius_options,
    ),
    "tasks": ("records:tasks", "List the recorded tasks, oldest first.", "immure tasks --json", _json_option),
    "log": ("records:log", "Show a task's record.", "immure log last", _log_options),
    "diff": ("review:diff", "Show the changes that a task holds for review.", "immure diff last", _diff_options),
    "apply": (
        "review:apply",
        "Make a task's held changes in the real folder.",
        "immure apply last src",
        _apply_options,
    ),
    "undo": ("review:undo", "Take back the latest apply of a task.", "immure undo last", _undo_options),
    "discard": ("review:discard", "Drop a task's held changes.", "immure discard last", _held_options),
    "verify": ("verify:main", "Check a record's signatures, offline.", "immure verify last", _verify_options),
    "keys": ("verify:show_keys", "Print the public keys that verify records.", "immure keys > site.pub", _keys_options),
    "suggest": ("suggest:main", "Print what would allow a task's denials.", "immure suggest last", _task_options),
    "stop": ("stop:main", "End a task and its children now.", "immure stop last --quarantine", _stop_options),
    "prune": ("prune:main", "Remove old tasks, and record that.", "immure prune --older-than 90d", _prune_options),
    "image": (
        "image:show",
        "Pull, list and prune images, and prepare the micro-VM's guest.",
        "immure image pull registry.example.com/python:3.12",
        _image_options,
    ),
    "mcp": (
        "mcp:main",
        "Serve sandboxed tools and fronted servers over MCP.",
        "immure mcp -p policy.toml",
        _mcp_options,
    ),
    "serve": (
        "serve:main",
        "Serve sandboxes to the E2B SDKs, and a console to their operator.",
        "immure serve -p policy.toml --port 8740",
        _serve_options,
    ),
    "attest": (
        "attest:verify",
        "Make and check evidence from a TPM, SEV-SNP or TDX.",
        "immure attest verify report.bin --kind snp --with vcek.der chain.pem",
        _attest_options,
    ),
    "broker": ("broker:main", "Release secrets to attested runtimes.", "immure broker broker.toml", _broker_options),
    "devices": (
        "devices:check",
        "Put physical devices behind a site's own bounds.",
        "immure devices serve site.toml",
        _devices_options,
    ),
    "memory": ("memory:show", "List and withdraw what tasks remember.", "immure memory withdraw last", _memory_options),
    "approvals": ("approvals:show", "List the questions that are waiting.", "immure approvals", _json_option),
    "approve": ("approvals:answer", "Allow what a question asks.", "immure approve 3f9c01ab7e", _approve_options),
    "deny": ("approvals:answer", "Refuse what a question asks.", "immure deny 3f9c01ab7e", _deny_options),
    "secrets": (
        "secrets:show",
        "List every lease, and every key of immure's own.",
        "immure secrets --cbom",
        _secrets_options,
    ),
    "revoke": (
        "secrets:revoke",
        "End a lease now, on open connections too.",
        "immure revoke API_TOKEN",
        _revoke_options,
    ),
}
