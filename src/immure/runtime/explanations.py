"""What an agent is told: that it is in a sandbox, and why something was refused.

A denial is written for the user, and may say what the host has at a path or which address a name leads to. The workload
could probe the host with that, so it gets only what follows from its own request and its policy.
"""

import os
import shlex

from immure import paths
from immure.gate import Denial
from immure.inside.files import credentials
from immure.network.terms import QUIET
from immure.policy import Policy
from immure.policy.hosts import while_running
from immure.text import clipped, escape_controls
from immure.walls.rootfs.view import Access

#: The rules, or the beginnings of their names, whose reasons and fixes say nothing of the host.
_AS_THEY_ARE = (
    *("network.allow", "network.ask", "network.budget.", "network.limit", "network.malformed", "network.name"),
    *("network.tls", "labels.private", "labels.untrusted", "secret.foreign", "secret.cleartext", "task.narrowed"),
    *("files.system", "files.pinned", "files.reserved", "files.linked", "files.too_"),
    *("secret.login", "secret.lease", "ssh.", "sign."),  # The workload's client has already been given these.
)
#: What the workload is told for other rules. For any that is in neither table, it learns only the rule's name.
_REASONS = {
    "network.private": "it leads to an address that is not public",
    "network.certificate": "the server's certificate is not trusted",
    "files.hidden": "it is hidden",
    "files.guarded": "the user's machine runs or trusts that path, so the user must change it",
}
_MAX_LISTED = 20

_NOTE = """\
# You are in an immure sandbox

The user started you in a sandbox, which you cannot change or leave. {files}
- Only granted hosts can be reached. Any other name fails to resolve, and the user's own `localhost` is out of reach.
- The user's other files are absent or read-only, and `sudo` does not work.
- Keys in variables and in files such as `.env` are stand-ins. Use them as they are: those that the user lent work.
- git has the user's SSH keys only at a host granted with `--ssh HOST`, and signs only with `--sign`.
- Changes to files that the user's machine runs or trusts, such as git's hooks, wait for the user's approval.

When something fails with a network error, HTTP 403, "Permission denied" or "Read-only file system", run
`sh "$IMMURE_WHY"`. It lists what the sandbox refused, and how the user can allow it. Only the user can lift a refusal:
until then, do not retry it or look for a way around it. Tell the user what you need and why, and go on with what you
can do without it.
"""
_ADVICE = "Do not retry these or work around them. If you need one, tell the user why, and what would allow it."
NOTHING_REFUSED = (
    "The immure sandbox has refused nothing. The user's files and local services are absent unless granted."
)


def note(policy: Policy) -> str:
    """Return the text that goes into an agent's instructions."""
    modes = {
        "live": "You can change the project, and the user can undo that.",
        "review": "Your changes to the project are held until the user applies them.",
        "readonly": "The project is read-only.",
    }
    return _NOTE.format(files=modes.get(policy.workspace.mode if policy.workspace else "", "It has no project."))


def for_workload(denial: Denial, access: Access) -> Denial:
    """Return a denial without anything that it says of the host."""
    resource, rule = denial.resource, denial.rule
    is_unlisted = rule.endswith(".unlisted") or rule == QUIET
    if is_unlisted and denial.fix is None:  # The reason names the file of a policy that no flag can loosen.
        return Denial(resource, rule, "a policy above this task does not allow it")
    if is_unlisted or rule.startswith(_AS_THEY_ARE) or (rule.startswith("rules.") and rule != "rules.error"):
        return denial
    if rule in ("files.ungranted", "files.read_only") or (
        rule == "files.hidden" and not paths.enclosing(resource, access.grants)
    ):
        return Denial(resource, "files.read_only", "it is not in a writable grant", _fix_for_write(resource, access))
    return Denial(resource, rule, _REASONS.get(rule, "the user's record says why"))


def _fix_for_write(path: str, access: Access) -> str | None:
    """Suggest a grant from the path's text alone. The user is shown a better one when the run ends."""
    folder = os.path.dirname(path)
    if access.workspace and paths.within(path, access.workspace) and not access.writes(access.workspace):
        return "--workspace live"
    is_too_much = folder.count("/") < 2 or os.path.dirname(folder) in ("/home", "/var")
    return None if is_too_much or credentials.is_for_keys(path) else f"--write {shlex.quote(folder)}"


def report(denials: list[Denial], task: str = "TASK") -> str:
    """Describe a task's latest denials. The workload chose their resources, so each is kept to one short line."""
    lines = ["The immure sandbox refused:"]
    for each in denials[-_MAX_LISTED:]:
        fix = f" The user can allow it with: {clipped(while_running(each.fix, task), 300)}" if each.fix else ""
        lines.append(escape_controls(f"- `{clipped(each.resource, 200)}` ({each.rule}): {each.reason}.{fix}"))
    if len(denials) > _MAX_LISTED:
        lines.append(f"- {len(denials) - _MAX_LISTED} more, before those.")
    return "\n".join([*lines, _ADVICE])
