"""The commands, and the reading of a command line."""

import argparse

from immure import __version__
from immure.cli import options as task
from immure.cli import service_options as service
from immure.text import did_you_mean

#: For each: its handler, its summary, an example, and what adds its options.
VERBS = {
    "run": (
        "run:main",
        "Run a command in a sandbox that holds the current project.",
        "immure run --hide .env --memory 2G --time 10m -- pytest -q",
        task.run_options,
    ),
    "demo": ("demo:main", "Watch a hijacked agent fail, on harmless fixtures.", "immure demo", lambda verb: None),
    "doctor": (
        "doctor:main",
        "Try each layer on this machine, and say what to fix.",
        "immure doctor",
        task.json_option,
    ),
    "selftest": ("selftest:main", "Try each promise with harmless probes.", "immure selftest", task.selftest_options),
    "radius": (
        "radius:main",
        "Say the worst that a task under a policy could do.",
        "immure radius policy.toml --against old.toml",
        task.radius_options,
    ),
    "tasks": ("records:tasks", "List the recorded tasks, oldest first.", "immure tasks --json", task.json_option),
    "log": ("records:log", "Show a task's record.", "immure log last", task.log_options),
    "diff": ("review:diff", "Show the changes that a task holds for review.", "immure diff last", task.diff_options),
    "apply": (
        "review:apply",
        "Make a task's held changes in the real folder.",
        "immure apply last src",
        task.apply_options,
    ),
    "undo": ("review:undo", "Take back the latest apply of a task.", "immure undo last", task.undo_options),
    "discard": ("review:discard", "Drop a task's held changes.", "immure discard last", task.held_options),
    "verify": ("verify:main", "Check a record's signatures, offline.", "immure verify last", task.verify_options),
    "keys": (
        "verify:show_keys",
        "Print the public keys that verify records.",
        "immure keys > site.pub",
        task.keys_options,
    ),
    "suggest": ("suggest:main", "Print what would allow a task's denials.", "immure suggest last", task.task_options),
    "stop": ("stop:main", "End a task and its children now.", "immure stop last --quarantine", task.stop_options),
    "prune": ("prune:main", "Remove old tasks, and record that.", "immure prune --older-than 90d", task.prune_options),
    "image": (
        "image:show",
        "Pull, list and prune images, and prepare the micro-VM's guest.",
        "immure image pull registry.example.com/python:3.12",
        task.image_options,
    ),
    "mcp": (
        "mcp:main",
        "Serve sandboxed tools and fronted servers over MCP.",
        "immure mcp -p policy.toml",
        service.mcp_options,
    ),
    "serve": (
        "serve:main",
        "Serve sandboxes to the E2B SDKs, and a console to their operator.",
        "immure serve -p policy.toml --port 8740",
        service.serve_options,
    ),
    "attest": (
        "attest:verify",
        "Make and check evidence from a TPM, SEV-SNP or TDX.",
        "immure attest verify report.bin --kind snp --with vcek.der chain.pem",
        service.attest_options,
    ),
    "broker": (
        "broker:main",
        "Release secrets to attested runtimes.",
        "immure broker broker.toml",
        service.broker_options,
    ),
    "devices": (
        "devices:check",
        "Put physical devices behind a site's own bounds.",
        "immure devices serve site.toml",
        service.devices_options,
    ),
    "memory": (
        "memory:show",
        "List and withdraw what tasks remember.",
        "immure memory withdraw last",
        task.memory_options,
    ),
    "approvals": ("approvals:show", "List the questions that are waiting.", "immure approvals", task.json_option),
    "approve": ("approvals:answer", "Allow what a question asks.", "immure approve 3f9c01ab7e", task.approve_options),
    "deny": ("approvals:answer", "Refuse what a question asks.", "immure deny 3f9c01ab7e", task.deny_options),
    "secrets": (
        "secrets:show",
        "List every lease, and every key of immure's own.",
        "immure secrets --cbom",
        task.secrets_options,
    ),
    "revoke": (
        "secrets:revoke",
        "End a lease now, on open connections too.",
        "immure revoke API_TOKEN",
        task.revoke_options,
    ),
}


def parse(arguments: list[str]) -> argparse.Namespace:
    top = task.Parser(
        prog="immure",
        description="Run an AI agent's commands so that the worst they can do is small.",
        epilog="example:\n  immure run -- pytest",
    )
    top.add_argument("--version", action="version", version=f"immure {__version__}")
    verbs = top.add_subparsers(dest="verb", metavar="COMMAND", required=True)
    asked = arguments[0] if arguments else ""
    if asked and asked not in VERBS and not asked.startswith("-"):
        top.error(f"`{asked}` is not a command{did_you_mean(asked, VERBS)}")
    for name, (handler, summary, example, add_options) in VERBS.items():
        if name == asked or asked not in VERBS:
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
