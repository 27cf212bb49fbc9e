"""The options of the commands that serve, and of attestation."""

from immure.cli.options import (
    Parser,
    actions_of,
    add_action,
    confidential_option,
    evidence_options,
    json_option,
    policy_files_option,
    policy_options,
    repeatable,
    switch,
    task_argument,
    with_option,
)


def mcp_options(parser: Parser) -> None:
    policy_files_option(parser, "what the client may do, and the servers to front")
    instead = parser.add_mutually_exclusive_group()
    switch(instead, "--pin", "accept the servers' present tools, and show what changed")
    switch(instead, "--check", "only show what changed; exit with 1 if anything did")
    instead.add_argument("--draft", metavar="JSON", help="print a policy for the `mcpServers` in a client's settings")


def listening_options(parser: Parser, port: int) -> None:
    parser.add_argument("--host", metavar="ADDRESS", default="127.0.0.1", help="by default 127.0.0.1")
    parser.add_argument("--port", metavar="N", type=int, default=port, help=f"by default {port}; 0 for any free one")
    parser.add_argument("--tls-cert", metavar="FILE", help="serve TLS with this chain, in PEM")
    parser.add_argument("--tls-key", metavar="FILE", help="its key, if that is in another file")
    switch(parser, "--insecure-http", "serve without TLS beyond loopback")


def attest_options(parser: Parser) -> None:
    actions = actions_of(parser)
    example = "report.bin --kind snp --with vcek.der chain.pem"
    verify = add_action(actions, "verify", "attest:verify", "Check evidence, offline.", example)
    verify.add_argument("evidence", metavar="EVIDENCE", help="immure's, or a bare report in binary or hex")
    verify.add_argument("--kind", choices=("tpm", "snp", "tdx"), help="a bare report needs it")
    evidence_options(verify)
    json_option(verify)
    show = add_action(actions, "evidence", "attest:show_evidence", "Print a task's evidence.", "last --nonce 9f3a")
    task_argument(show)
    show.add_argument("--nonce", metavar="HEX", help="have the running task make fresh evidence for this")
    show.add_argument("--challenge", metavar="HEX", help="and open this, from `attest challenge`")
    digests = add_action(
        actions, "digests", "attest:digests", "Print what a task's evidence would say.", "-p policy.toml"
    )
    digests.add_argument("--ceiling", metavar="FILE", help="that of the server's key")
    json_option(digests)
    policy_options(digests)
    enrol = add_action(
        actions, "enrol", "attest:enrol", "Print the attestation key of this machine's TPM.", "> tpm.pem"
    )
    switch(enrol, "--identity", "with its maker's certificate, for `attest challenge`")
    example = "identity.json --with maker.pem --keep kept.json"
    challenge = add_action(
        actions, "challenge", "attest:challenge", "Challenge a TPM that its maker endorses.", example
    )
    challenge.add_argument("identity", metavar="IDENTITY", help="from `attest enrol --identity`")
    with_option(challenge, "the maker's certificates and revocation lists")
    challenge.add_argument("--keep", metavar="FILE", required=True, help="a new file, to give to `attest verify`")


def devices_options(parser: Parser) -> None:
    actions = actions_of(parser)
    summary = "Print a description's surface; exit with 1 if any input is unbounded."
    check = add_action(actions, "check", "devices:check", summary, "bed.json")
    check.add_argument("file", metavar="THING.json", help="a Thing Description, or a site's file")
    json_option(check)
    serve = add_action(actions, "serve", "devices:serve", "Run a site's gateway.", "site.toml")
    serve.add_argument("file", metavar="SITE.toml")
    listening_options(serve, 8742)
    stop = add_action(actions, "stop", "devices:stop", "Latch the emergency stop.", "site.toml --reason 'a fall'")
    stop.add_argument("--reason", metavar="TEXT", default="")
    for each in (stop, add_action(actions, "clear", "devices:clear", "Clear the emergency stop.", "site.toml")):
        each.add_argument("site", metavar="SITE", help="its file, or its name")


def broker_options(parser: Parser) -> None:
    parser.add_argument("file", metavar="FILE", help="its release rules")
    listening_options(parser, 8741)


def serve_options(parser: Parser) -> None:
    policy_files_option(parser, "the ceiling and usual template of a key that has none")
    parser.add_argument("--templates", metavar="FOLDER", help="each NAME.toml in it is the template NAME")
    listening_options(parser, 8740)
    repeatable(parser, "--name", "HOST", "a name that the console answers to")
    parser.add_argument("--domain", metavar="DOMAIN", help="previews are at PORT-SANDBOX.DOMAIN; by default localhost")
    confidential_option(parser)
    parser.add_argument(
        "--largest-file", metavar="SIZE", default="256M", help="of an upload or download; by default 256M"
    )
    parser.add_argument(
        "--keep-processes", metavar="DURATION", default="5m", help="of a paused sandbox, in memory; by default 5m"
    )
    keys = add_action(
        actions_of(parser, required=False), "keys", "serve:list_keys", "Manage the server's keys.", "list"
    )
    actions = actions_of(keys)
    json_option(add_action(actions, "list", "serve:list_keys", "List the stored keys.", "--json"))
    revoke = add_action(actions, "revoke", "serve:revoke_key", "End a key and its sandboxes now.", "ci")
    revoke.add_argument("key", metavar="NAME")
    add = add_action(actions, "add", "serve:add_key", "Make a key, and print it once.", "ci --ceiling ci.toml")
    add.add_argument("key", metavar="NAME", help="its identity, in the record of each of its tasks")
    add.add_argument("--role", choices=("tenant", "operator", "viewer"), default="tenant", help="by default tenant")
    add.add_argument("--ceiling", metavar="FILE", help="a policy that bounds its sandboxes, and is its usual template")
    add.add_argument("--sandboxes", metavar="N", type=int, help="at once; by default 256")
    add.add_argument("--memory", metavar="SIZE", help="the sum of their memory limits; by default no limit")
    add.add_argument("--disk", metavar="SIZE", help="for all that it has saved; by default 64G")
    add.add_argument("--timeout", metavar="DURATION", help="the longest time-out of one; by default 24h")
    add.add_argument("--rate", metavar="N", type=float, help="requests a second; by default 1000")
