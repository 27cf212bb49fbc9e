"""The options of the commands that run, inspect and steer tasks."""

import argparse
from typing import Any, NoReturn

from immure.cli.speech import say


class Parser(argparse.ArgumentParser):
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


def actions_of(verb: Parser, *, required: bool = True) -> Any:
    return verb.add_subparsers(dest="action", metavar="ACTION", required=required, prog=verb.prog)


def add_action(actions: Any, name: str, handler: str, summary: str, example: str = "") -> Parser:
    """`example` is what follows its name."""
    added: Parser = actions.add_parser(name, help=summary, description=summary)
    added.epilog = f"example:\n  {added.prog} {example}".rstrip()
    added.set_defaults(handler=handler)
    return added


def policy_options(verb: Parser) -> None:
    def many(group: Any, flag: str, metavar: str, text: str) -> None:
        group.add_argument(flag, metavar=metavar, action="append", default=[], help=text)

    verb.add_argument("-p", "--policy", metavar="FILE", help="a policy file; none is loaded unless it is named here")
    verb.add_argument(
        "--isolation", metavar="WALL", help="container (the default), the stronger microvm or the weaker process"
    )
    verb.add_argument("--image", metavar="REF", help="use this image's programs, and by default an empty workspace")
    confidential_option(verb)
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


def run_options(verb: Parser) -> None:
    verb.usage = "immure run [options] -- COMMAND..."
    policy_options(verb)
    verb.add_argument("--report", metavar="FILE", help="write the result as JSON, without the output")
    verb.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def json_option(verb: Parser) -> None:
    verb.add_argument("--json", action="store_true", help="print one JSON object on each line")


def task_argument(verb: Parser) -> None:
    verb.add_argument("task", metavar="TASK", help="an id, a unique prefix of one, or `last`")


def task_options(verb: Parser) -> None:
    task_argument(verb)
    json_option(verb)


def log_options(verb: Parser) -> None:
    task_options(verb)
    verb.add_argument("-f", "--follow", action="store_true", help="go on until the task ends")
    only = verb.add_argument_group("filters")
    only.add_argument("--denied", action="store_true", help="the same as `--decision deny`")
    only.add_argument("--decision", choices=("allow", "deny", "ask"), action="append", default=[])
    only.add_argument("--operation", metavar="NAME", action="append", default=[], help="such as `network` or `write`")
    only.add_argument("--grep", metavar="TEXT", help="entries that have this text, in any case")


def verify_options(verb: Parser) -> None:
    verb.add_argument("task", metavar="TASK_OR_FOLDER", help="a task, a copy of its folder, or the proof of one entry")
    verb.add_argument(
        "--key", metavar="FILE", action="append", default=[], help="public keys to trust; by default this machine's"
    )
    verb.add_argument("--checkpoint", metavar="FILE", help="a checkpoint, or a forwarded copy, that was kept elsewhere")
    verb.add_argument("--proof", metavar="SEQ", type=int, help="print the proof of that entry")
    evidence_options(verb)
    json_option(verb)


def keys_options(verb: Parser) -> None:
    verb.add_argument("--rotate", action="store_true", help="sign with a new key from now on")
    verb.add_argument("--hash", metavar="TEXT", help="print how the record shows a `hashed` argument with this value")
    json_option(verb)


def held_options(verb: Parser) -> None:
    task_argument(verb)
    verb.add_argument("--sandbox", metavar="N", type=int, help="which one, where the task had several with changes")


def diff_options(verb: Parser) -> None:
    held_options(verb)
    verb.add_argument("paths", metavar="PATH", nargs="*", help="only these files and folders")
    verb.add_argument("--stat", action="store_true", help="only the names")
    verb.add_argument("--all", action="store_true", help="git's own data too")
    verb.add_argument("--raw", action="store_true", help="into a pipe or a file, write an exact patch for `git apply`")
    json_option(verb)


def undo_options(verb: Parser) -> None:
    held_options(verb)
    verb.add_argument("--overwrite", action="store_true", help="even where a file has also changed outside")


def apply_options(verb: Parser) -> None:
    undo_options(verb)
    verb.add_argument("paths", metavar="PATH", nargs="*", help="only these files and folders")
    verb.add_argument("--guarded", action="store_true", help="say yes to paths that this machine runs or trusts")


def stop_options(verb: Parser) -> None:
    task_argument(verb)
    verb.add_argument("--quarantine", action="store_true", help="freeze it first, and keep its private files")


def prune_options(verb: Parser) -> None:
    verb.add_argument("--older-than", metavar="DURATION", default="30d", help="by default 30d; 0 for every ended task")
    verb.add_argument("--evidence", action="store_true", help="remove quarantined tasks too")
    verb.add_argument("--dry-run", action="store_true", help="list them, and remove nothing")
    json_option(verb)


def image_options(verb: Parser) -> None:
    actions = actions_of(verb)

    def action(name: str, handler: str, summary: str, example: str = "") -> Parser:
        json_option(added := add_action(actions, name, handler, summary, example))
        return added

    summary = "Fetch an image, or the present one of its tag, and print its digest."
    pull = action("pull", "image:pull", summary, "registry.example.com/python:3.12")
    pull.add_argument("name", metavar="REF", help="REGISTRY/NAME[:TAG][@DIGEST], oci:FOLDER or docker-archive:FILE")
    action("list", "image:show", "List the images in the cache, the longest unused first.")
    prune = action("prune", "image:prune", "Remove images that are not in use, the longest unused first.", "--size 5G")
    prune.add_argument("--size", metavar="SIZE", default="0", help="stop once the rest fit in this; by default 0")
    guest = action("guest", "image:guest", "Prepare the micro-VM's kernel from the distribution's packages.")
    guest.add_argument("--from", dest="source", metavar="PATH", help="take it from this .deb or root folder instead")


def radius_options(verb: Parser) -> None:
    verb.add_argument("file", metavar="POLICY", nargs="?", help="a policy file; the same as -p")
    verb.add_argument("--against", metavar="OLD", help="exit with 1 if the policy is in any way wider than this one")
    verb.add_argument("--html", metavar="FILE", help="write one self-contained page, with a diagram")
    json_option(verb)
    policy_options(verb)


def memory_options(verb: Parser) -> None:
    actions = actions_of(verb)
    listing = add_action(actions, "list", "memory:show", "List every entry, with its writer and its labels.")
    listing.add_argument("--task", metavar="TASK", help="only what this task and its children wrote")
    withdraw = add_action(
        actions, "withdraw", "memory:withdraw", "Remove all that a task and its children wrote.", "last"
    )
    task_argument(withdraw)
    repair = add_action(actions, "repair", "memory:repair", "Remove the entries that have been tampered with.")
    for each in (listing, withdraw, repair):
        json_option(each)


def confidential_option(verb: Parser) -> None:
    text = "require an SEV-SNP or TDX guest, keep keys in its memory, and take secrets only from a broker"
    verb.add_argument("--confidential", action="store_true", help=text)


def with_option(verb: Any, text: str) -> None:
    verb.add_argument("--with", dest="given", metavar="FILE", nargs="+", action="extend", default=[], help=text)


def evidence_options(verb: Parser) -> None:
    group = verb.add_argument_group("evidence from hardware")
    with_option(group, "certificates, revocation lists, collateral, or a TPM's enrolled key")
    group.add_argument("--at", metavar="TIME", help="judge dates as of this moment, in UTC; by default now")
    group.add_argument("--nonce", metavar="HEX", help="the one that you chose")
    for name in ("measurement", "runtime", "policy", "image"):
        text = f"an accepted {name if name == 'measurement' else f'digest of the {name}'}"
        group.add_argument(f"--{name}", metavar="HEX", action="append", default=[], help=text)
    group.add_argument("--pcrs", metavar="N,...", help="those that a TPM's measurement is of")
    group.add_argument("--min-tcb", metavar="PART=N,...", action="append", default=[], help="such as snp=8")


def selftest_options(verb: Parser) -> None:
    verb.add_argument("--runner", metavar="'COMMAND {}'", help="score another sandbox; {} stands for each probe")
    json_option(verb)


def secrets_options(verb: Parser) -> None:
    verb.add_argument("--cbom", action="store_true", help="print a CycloneDX cryptographic bill of materials")
    json_option(verb)


def revoke_options(verb: Parser) -> None:
    verb.add_argument("lease", metavar="LEASE", help="an id, a unique prefix of one, or the name of one live secret")


def deny_options(verb: Parser) -> None:
    verb.add_argument("id", metavar="ID", help="the question's id, from `immure approvals`")


def approve_options(verb: Parser) -> None:
    deny_options(verb)
    verb.add_argument("--for-task", action="store_true", help="also approve identical requests until the task ends")
