"""Reduce the user's git configuration to the settings that may come into a sandbox."""

import fnmatch
import re
import shlex
from collections.abc import Iterator

from immure.workspace.git import config as gitconfig
from immure.workspace.git.config import Setting
from immure.workspace.user_settings.cache import Filtered
from immure.workspace.user_settings.scrubbing import Scrubber, has_secret

#: The settings that are copied in, as `section.key`. Left out on purpose: `credential`, `http`, signing, and mail.
CARRIED = {
    "who commits": "user.name user.email user.useconfigonly author.name author.email committer.name committer.email",
    "what git does to files": (
        "core.autocrlf core.eol core.safecrlf core.whitespace core.precomposeunicode apply.* "
        "filter.clean filter.smudge filter.process filter.required lfs.fetchinclude lfs.fetchexclude"
    ),
    "what it checks": "core.hookspath init.templatedir hook.command hook.event hook.enabled *.fsckobjects",
    "how it compares and merges": "diff.* difftool.* merge.* mergetool.* rerere.* rebase.*",
    "how it fetches and pushes": (
        "init.defaultbranch pull.* fetch.prune* push.default push.autosetupremote push.followtags checkout.* "
        "branch.sort branch.autosetup* submodule.recurse url.insteadof url.pushinsteadof protocol.allow"
    ),
    "how it shows things": (
        "color.* column.* advice.* status.* log.* blame.date blame.coloring grep.* pretty.* format.pretty tag.sort "
        "help.autocorrect i18n.* core.quotepath core.abbrev core.pager pager.* interactive.* delta.*"
    ),
    "how messages are written": "core.editor sequence.editor core.commentchar commit.verbose commit.cleanup",
    "aliases": "alias.*",
}
#: Never copied: `log.showsignature` needs keys that stay outside, and `diff.orderfile`'s file gets another path inside.
_NEVER = ("log.showsignature", "diff.orderfile")
#: A shell alias is copied only if it runs nothing but these. Any other program may take a password as an argument.
_ALIAS_COMMANDS = (
    "git gitk f awk cat cd column cut date do done echo elif else exit false fi for fzf grep head if less ls printf "
    "pwd read return rm sed shift sort tail test then tr true uniq wc while xargs [ ]"
)
#: How a command is given a secret that need not look like one.
_SECRET_ARGUMENTS = {
    "curl's login": r"(?:-u|--user)[ =]?\S+:",
    "OpenSSL's key": r"-[kK] [^\d\s]|-K |pass:",
    "an archive's or a database's password": r"(?:un)?zip .*-P|(?:7z\w?|unrar|mysql\w*|sshpass) (?:.* )?-p",
    "a password that is piped in": r"(?:echo|printf) [^$|;&]*\|(?!\|)",
    "a variable for a pipeline": r"(?:-o ?|--push-option[ =])\S+=\S+=",
}
_SECRET_ARGUMENT = re.compile(rf"(?<![\w-])(?:{'|'.join(_SECRET_ARGUMENTS.values())})")
#: A filter that replaces text is the usual way to keep a password out of commits, and then it holds that password.
_REPLACES_TEXT = re.compile(r"(?<![\w.-])(?:g?sed|[gm]?awk|perl|sd|replace)(?![\w.-])(?! (?:-f )?[~/]\S+$)")
_ABOUT_A_LOGIN = re.compile(r"(?i)token|secret|passw|credential|header|authoriz|bearer|://[^/\s]*@")


def of_configuration(text: str) -> Filtered:
    """Filter a configuration whose includes have been read into it."""
    patterns = " ".join(CARRIED.values()).split()
    kept: list[Setting] = []
    for setting in gitconfig.parse(text):
        name = f"{setting.section}.{setting.key}"
        if name not in _NEVER and any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns):
            kept += _without_secrets(setting)
    return Filtered(gitconfig.render(kept))


def refusal(what: str) -> str:
    """Return a shell command that fails with an explanation, to replace a command that may hold a secret."""
    message = f"immure: {what} may hold a secret, so it did not come in; if it has none, make it a script on PATH"
    return f"echo {shlex.quote(message)} >&2; exit 1; :"


def _without_secrets(setting: Setting) -> Iterator[Setting]:
    section, name, key, value, _ = setting
    if section == "url":
        yield from _rewrite(setting)
    elif section in ("user", "author", "committer") or key in ("hookspath", "templatedir"):
        yield setting
    elif section == "alias":
        is_safe = not _may_hold_a_secret(value) and not _ABOUT_A_LOGIN.search(value) and _is_plain_alias(value)
        yield setting if is_safe else setting._replace(value=f"!{refusal(f'the git alias `{key}`')}")
    elif section == "filter" and _REPLACES_TEXT.search(value):
        yield setting._replace(value=refusal(f"your git filter `{name}`"))
    elif not _may_hold_a_secret(value) and not has_secret(f"{name} {key}={value[:14]}"):
        yield setting
    elif section in ("filter", "hook") or key == "driver":
        yield setting._replace(value=refusal(f"your git {section} `{name}`"))


def _may_hold_a_secret(command: str) -> bool:
    has_login = any(Scrubber().value(url) != url for url in re.findall(r"\w+://[^\s\"']+", command))
    return has_login or has_secret(command) or _SECRET_ARGUMENT.search(command) is not None


def _is_plain_alias(value: str) -> bool:
    if not value.startswith("!"):
        return True
    code = re.sub(r"'[^']*'|\$\{[^}]*\}|@\{[^}]*\}|\d?>&\d", "", value[1:])
    # Within double quotes, only a substitution runs anything.
    code = re.sub(r'"[^"]*"', lambda quoted: quoted[0][1:-1] if "$(" in quoted[0] or "`" in quoted[0] else "", code)
    commands = (command.split() for command in re.split(r"[;|&(){}`\n]|\b(?:if|then|else|do|while|xargs)\b", code))
    return all(words[0] in _ALIAS_COMMANDS.split() or _is_argument(words[0]) for words in commands if words)


def _is_argument(word: str) -> bool:
    """Return whether a word is not a program: it is an argument after a `$(...)`, or the `NAME=` before one."""
    return word.startswith(("-", "$", "..")) or word.endswith("=")


def _rewrite(setting: Setting) -> Iterator[Setting]:
    """Yield an `insteadOf` rule without logins, unless it only added one, or maps HTTP to SSH, which needs a key."""
    base, prefix = Scrubber().value(setting.name or ""), Scrubber().value(setting.value)
    if base and prefix and base != prefix:
        is_to_ssh = base.startswith(("ssh://", "git+ssh://")) or ("://" not in base and ":" in base)
        if not (is_to_ssh and prefix.startswith("http")):
            yield setting._replace(name=base, value=prefix)
