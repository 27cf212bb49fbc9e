"""Serve git's calls for a signature: check the text, ask the gate, and sign outside the wall."""

import hashlib

import msgspec

from immure.gate import Allow, Denial, Verdict
from immure.guest import git_client
from immure.network.decisions import NetworkGate
from immure.network.git import objects
from immure.network.git.client import Client, SignCall
from immure.network.git.signing_key import SigningKey

_UNLOCK = {
    "ssh": "load the key with `ssh-add` outside the sandbox, and touch it if it blinks",
    "openpgp": "unlock the key outside the sandbox, as with `echo | gpg --clearsign`, and touch it if it blinks",
}


def serve(gate: NetworkGate, key: SigningKey | None, client: Client, call: SignCall) -> None:
    """Send the client a signature. Raises `Denied`, which has been recorded. `key` is None without `sign`."""
    if (denial := _withheld(gate, "a signature")) or key is None:
        denial = denial or Denial("a signature", "sign.unlisted", "this sandbox was not lent your key")
        raise gate.refusal("git.sign", denial.resource, denial.rule, denial.reason, denial.fix)
    try:
        if call.format != key.format:
            raise ValueError(f"git asked for another kind of signature than your key's, which is {key.format}")
        if not 0 <= call.length <= objects.MAX_LENGTH:
            raise ValueError(f"a commit or a tag to sign has at most {objects.MAX_LENGTH >> 20} MiB")
        payload = client.read(call.length)
        found = objects.read(payload, key.format)
    except ValueError as error:
        raise gate.refusal("git.sign", "a signature", "sign.malformed", str(error)) from None
    resource = f'the {found.kind} "{found.summary["subject"]}"'

    def verdict() -> Verdict:
        if not key.is_owner(found.name, found.email):
            reason = f"it is in the name of {found.name[:100]} <{found.email[:100]}>, and your key signs only in yours"
            fix = (
                "if that is you, say so outside the repository: in ~/.gitconfig, or with GIT_COMMITTER_EMAIL and _NAME"
            )
            return Denial(resource, "sign.identity", reason, fix)
        return _withheld(gate, resource) or Allow("sign", "the policy signs git's commits and tags")

    details = {"key": key.label, **found.summary, "sha256": hashlib.sha256(payload).hexdigest()}
    request = gate.request(
        "git.sign", resource, f"a {found.kind}", lambda: [{"key": key.label, "kind": found.kind}], **details
    )
    gate.require(msgspec.structs.replace(request, arguments=details), verdict, gone=client.is_gone)
    try:
        signature = key.sign(payload, client.is_gone)
    except ChildProcessError as error:
        if client.is_gone():
            return
        raise gate.refusal("git.sign", resource, "sign.failed", str(error), _UNLOCK[key.format]) from None
    client.send(git_client.OUTPUT, signature)
    client.finish(0)


def _withheld(gate: NetworkGate, resource: str) -> Denial | None:
    """Return the denial if any policy over the task lacks `sign`."""
    for layer in reversed(gate.scope.layers):
        if layer.policy.sign:
            continue
        if layer.is_ceiling:
            return Denial(resource, "sign.unlisted", f"git is set to sign, which {layer.policy.source} does not allow")
        return Denial(resource, "sign.unlisted", "git is set to sign, and your key stays outside the sandbox", "--sign")
    return None
