"""Judge whether a hook, a status line or an MCP server of the user's can work in a sandbox."""

import os
import re
import shlex
import urllib.parse

from immure import paths
from immure.policy import Policy
from immure.policy.sections.network import deciding
from immure.walls.rootfs.toolchains import Toolchains
from immure.workspace.user_settings.agent_documents import Documents
from immure.workspace.user_settings.reader import Reader

#: These may be installed, but need the desktop or a service of the host's.
_NEED_THE_HOST = (
    "notify-send paplay aplay pw-play canberra-gtk-play spd-say espeak zenity kdialog xdg-open xdotool xclip wl-copy "
    "dbus-send gdbus tmux docker podman systemctl sudo"
)
#: These download the program that they run, unless the project has it.
_DOWNLOADERS = ("npx", "bunx", "pnpx", "uvx", "pipx")
#: The shell's words that a program's name follows, and those that need no program.
_BEFORE_A_PROGRAM = ("if", "then", "else", "elif", "while", "until", "do", "exec", "env", "time", "!", "{")
_BUILT_IN = ": . [[ } case cd command done esac eval exit export fi for local read return set source type unset"
_HOME = re.compile(r"\A(?:~|\$HOME|\$\{HOME\})(?=/)")
_PATH = re.compile(r"""(?<![\w$}.:/"'-])["']?((?:~|\$HOME|\$\{HOME\})?"?/[\w.@+/-]++)""")


class Unusable(Exception):
    """A setting cannot work inside. The message is a clause that says why."""


class Programs:
    def __init__(
        self, holder: str, policy: Policy, reader: Reader, tools: Toolchains | None, documents: Documents
    ) -> None:
        """`holder` is the settings file that has the commands."""
        self._holder, self._policy, self._reader = holder, policy, reader
        self._tools, self._documents = tools, documents
        self.project = reader.access.workspace

    def path_on_host(self, word: str) -> str:
        return _HOME.sub(lambda _: self._reader.home, word.replace('"', ""))

    def is_absent(self, path: str) -> bool:
        """Return whether the host has something at this path that a sandbox lacks."""
        if not paths.exists(path) or path.count("/") < 2 or paths.enclosing(path, ("/dev", "/proc", "/etc")):
            return False
        real = os.path.realpath(path)
        holds_a_grant = any(paths.within(grant, real) for grant in (*self._reader.access.grants, self._reader.home))
        return not (holds_a_grant or real in self._documents.places or self._reader.is_shown(real, self._tools))

    def require_server(self, url: str) -> None:
        try:
            parts = urllib.parse.urlsplit(url)
            host, port = parts.hostname or "", parts.port or (80 if parts.scheme == "http" else 443)
        except ValueError:
            raise Unusable("its URL is malformed") from None
        if parts.query or parts.username:
            raise Unusable("its URL may hold a secret")
        if not deciding(self._policy.network, host, port):
            raise Unusable(f"no grant lists {host}:{port}")

    def require_command(self, line: str) -> None:
        """Raise unless every program that a shell's command line starts is there."""
        if self._policy.image:
            raise Unusable("an image may lack its program")
        lexer = shlex.shlex(line.replace("\n", "\n;"), posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        try:
            words = list(lexer)
        except ValueError:  # The shell knows more ways to quote than this does.
            words = line.split()[:1]
        is_first = True
        for number, word in enumerate(words):
            previous = words[number - 1] if number else ""
            needed = [] if previous.endswith(">") else self._paths_in(word)
            for path in filter(self.is_absent, needed):
                self._documents.take_script(path, self._holder)
            if re.fullmatch(r"[;&|(]+", word):
                is_first = "case" not in words[:number]  # Its patterns look like a pipeline.
            elif is_first and word not in _BEFORE_A_PROGRAM and not re.match(r"\w+=", word):
                is_first = False
                self._require_program(word, words[number + 1 :])
            elif absent := next(filter(self.is_absent, needed), None):
                raise Unusable(f"{absent} is not shown")

    def _paths_in(self, text: str) -> list[str]:
        """Return the absolute paths in a text. Claude Code's rules begin one with two slashes."""
        return [os.path.normpath("/" + self.path_on_host(found[1]).lstrip("/")) for found in _PATH.finditer(text)]

    def _require_program(self, word: str, arguments: list[str]) -> None:
        path = self.path_on_host(word)
        name = os.path.basename(path)
        if name in _NEED_THE_HOST.split():
            raise Unusable(f"{name} needs a service of this machine's")
        if name in _DOWNLOADERS and not any(each.profile == "packages" for each in self._policy.added_up):
            package = next((each for each in arguments if not each.startswith("-")), "")
            if not (package and paths.exists(f"{self.project}/node_modules/.bin/{package}")):
                raise Unusable(f"{name} would download its program, which `--profile packages` allows")
        # A relative path, or one that starts with the agent's own variable, lies in the project.
        if word in _BUILT_IN.split() or not re.fullmatch(r"/.*|[\w.+-]+", path):
            return
        candidates = [os.path.join(folder, path) for folder in os.get_exec_path() if folder.startswith("/")]
        if not any(os.path.isfile(each) and not self.is_absent(each) for each in candidates):
            raise Unusable(f"{word} is not there")

    def relocated(self, text: str) -> str:
        """Return a command in which each file that came in from another place is named by its place inside."""

        def inside(found: re.Match[str]) -> str:
            path = self.path_on_host(found[1])
            place = self._documents.places.get(os.path.realpath(path))
            if place is None or path == f"{self._reader.home}/{place}" or '"' in found[1]:
                return found[0]
            return found[0].replace(found[1], f"{self._reader.home}/{place}")

        return _PATH.sub(inside, text)

    def names_another_project(self, text: str) -> bool:
        """Return whether a text names a path that is absent inside, other than a well-known one such as ~/.ssh."""
        home = self._reader.home
        for path in self._paths_in(text):
            if path.startswith(f"{home}/.") and path.count("/") <= home.count("/") + 2:
                continue
            nearest = next(filter(paths.exists, paths.lineage(path)))
            was_deleted = nearest == home != path and not self._reader.is_shown(path)
            if was_deleted or self.is_absent(nearest):
                return True
        return False
