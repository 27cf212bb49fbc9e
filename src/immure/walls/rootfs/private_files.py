"""Separate programs and what they need from the user's private files, in a folder on PATH or in an installation."""

import fnmatch
import functools
import os
import re
from collections.abc import Callable, Iterator

from immure import paths

#: A file that marks a folder on PATH as a runtime's own, and what else that runtime needs there.
RUNTIMES = {
    "*.runtimeconfig.json": "*.dll *.deps.json *.runtimeconfig.json *.psd1 *.ps1xml runtimes ref Modules",
    "dotnet": "host shared sdk sdk-manifests packs templates metadata",
    "icudtl.dat": "icudtl.dat *.pak *snapshot*.bin *_icd.json resources locales",
}

#: What programs need beside them, in a folder on PATH.
BESIDE_PROGRAMS = {
    "compiled code": "*.so *.so.[0-9]* *.jar *.node *.wasm *.pyz *.phar",
    "libraries and their data": "lib lib32 lib64 libexec share include node_modules _internal jre runtime",
    "the packages behind pnpm's and .NET's global commands": "global .tools .store",
    "what a launcher reads to find its runtime": "m2.conf package.json *.vmoptions",
}

#: Source files. In a folder on PATH, one that is not executable is shown if a script there names it.
SOURCE = "*.sh *.bash *.zsh *.ksh *.csh *.fish *.py *.pl *.pm *.rb *.js *.mjs *.cjs *.ts *.lua *.php *.tcl *.awk *.jq"

#: Source files with these names are where people set their keys.
SETTINGS = (
    "*secret* *credential* *token* *passw* *private* key* *[-_]key* env.* *[-_]env.* config.* settings.* *.local.*"
)

#: What the top folder of an installation may have, beside programs and `BESIDE_PROGRAMS`. Anything else is private.
INSTALLED = {
    "the usual parts of a prefix": "bin sbin etc man doc docs info ssl opt src cmake x86_64-* aarch64-* *-linux-gnu*",
    "its version and its terms": "release VERSION* LICENSE* README* NOTICE* PATENTS CHANGELOG* *.md pyvenv.cfg",
    "conda": "conda-meta condabin envs pkgs shell compiler_compat python-scripts site-packages",
    "what conda's packages of Qt, CUDA, Go and fonts add": (
        "plugins qml mkspecs translations resources phrasebooks targets nvvm go fonts"
    ),
    "Java and Maven": "conf jmods legal boot",
    "what SDKMAN's other kits add": "build.txt license jars maven2 plugins",
    "Go": "pkg api misc test go.env",
    "Ruby": "gems",
    "PyPy": "lib_pypy lib-python",
    "Homebrew": "Cellar Caskroom Homebrew Library Frameworks completions manpages",
}

#: What an installation's `etc` may have. As in /etc, the rest is where people put passwords.
INSTALLED_ETC = {
    "public trust anchors": "ssl openssl* ca-certificates gnutls pkcs11",
    "fonts, images and documents": "fonts ImageMagick-* xml texmf xdg papersize",
    "shell integration": "profile.d fish bash_completion* zsh* conda",
    "what runtimes cannot start without": "php php.ini-* R mono OpenCL ld.so.conf* jupyter clang",
}

#: Hidden in every installation and folder on PATH.
CREDENTIALS = {
    "package managers' settings": (
        "pip.conf pip.ini uv.toml .pypirc .npmrc etc/npmrc lib/node_modules/npm/npmrc lib/node_modules/npm/.npmrc "
        "etc/gemrc conf/settings.xml .condarc condarc condarc.d .mambarc"
    ),
    "conda's variables, and the addresses of its channels": (
        "conda-meta/state conda-meta/history etc/conda/env_vars.d pkgs/urls pkgs/urls.txt pkgs/cache"
    ),
    "servers' passwords and keys": (
        "conf/management/jmxremote.password ssl/private etc/ssl/private etc/openssl@3/private "
        "etc/jupyter/jupyter_server_config.py etc/jupyter/jupyter_server_config.json "
        "etc/jupyter/jupyter_notebook_config.py etc/jupyter/jupyter_notebook_config.json"
    ),
    "variables and logins": "lib/R/etc/Renviron.site credentials credentials.toml .netrc .git-credentials .env .git",
}

#: The dot-names that installers make in a `node_modules`. Others are private: builds cache values from `.env` there.
IN_NODE_MODULES = ".bin .pnpm .bun .deno .store .package-lock.json .modules.yaml .yarn-integrity .yarn-state.yml"

# People append their keys to a virtual environment's activation scripts, so the sandbox has plain ones of its own.
_ACTIVATE = """\
_OLD_VIRTUAL_PATH="$PATH"
deactivate () {{ PATH="$_OLD_VIRTUAL_PATH"; unset VIRTUAL_ENV _OLD_VIRTUAL_PATH; unset -f deactivate; }}
export VIRTUAL_ENV={prefix}
export PATH="$VIRTUAL_ENV/bin:$PATH"
"""
_ACTIVATE_FISH = "set -gx VIRTUAL_ENV {prefix}\nset -gx PATH $VIRTUAL_ENV/bin $PATH\n"
_ACTIVATION = (
    "activate activate.csh activate.fish activate.nu activate.xsh activate.bat activate.ps1 Activate.ps1 "
    "preactivate postactivate predeactivate postdeactivate"
)
# Files with these names are not programs, even on a file system where every file is executable.
_DOCUMENTS = "*.txt *.md *.csv *.log *.env *.pem *.key *.json *.yaml *.yml *.toml *.ini"

_MAX_SCRIPT_LENGTH = 1 << 18
# WSL puts Windows' own folders on PATH. They are large and slow, and nothing in them runs inside.
_FOR_WINDOWS = (".dll", ".exe", ".mui", ".nls", ".bat", ".cmd")


@functools.cache
def matcher(*rows: str) -> Callable[[str], object]:
    """Return a test of whether a name matches any pattern in these rows of a table."""
    patterns = [pattern for row in rows for pattern in row.split()]
    names = frozenset(pattern for pattern in patterns if "*" not in pattern)
    endings = tuple(pattern[1:] for pattern in patterns if pattern.rfind("*") == 0)
    others = [pattern for pattern in patterns if pattern.rfind("*") > 0]
    # Compiling a pattern is slow, so each is tried only on a name that has its longest plain part.
    hints = {pattern: max(re.split(r"\*|\[.*?\]", pattern), key=len) for pattern in others}

    def matches(name: str) -> bool:
        if name in names or name.endswith(endings):
            return True
        return bool(hints) and any(hint in name and fnmatch.fnmatchcase(name, each) for each, hint in hints.items())

    return matches


def entries(folder: str, stem: str = "") -> list[os.DirEntry[str]]:
    """Return a folder's entries whose names begin with `stem`, in order. One that cannot be listed has none."""
    try:
        with os.scandir(folder) as found:
            return sorted((entry for entry in found if entry.name.startswith(stem)), key=lambda entry: entry.name)
    except OSError:
        return []


def is_program(path: str) -> bool:
    """Return whether a path is an executable file that begins as a script or a binary does."""
    return os.access(path, os.X_OK) and _start_of(path, 4).startswith((b"#!", b"\x7fELF"))


def _start_of(path: str, count: int) -> bytes:
    try:
        if not os.path.isfile(path):
            return b""
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as file:
            return file.read(count)
    except OSError:
        return b""


def _is_command(entry: os.DirEntry[str]) -> bool:
    """Return whether a file is a command. A script needs no `#!`, but on some file systems all files are executable."""
    name = entry.name
    if name.endswith(("~", ".bak", ".orig", *_FOR_WINDOWS)) or not entry.is_file(follow_symlinks=False):
        return False
    if ("." not in name or name.endswith(".sh")) and not _is_settings(name):
        return os.access(entry.path, os.X_OK)
    return is_program(entry.path)


def _is_settings(name: str) -> bool:
    return name.startswith(".") or bool(matcher(SETTINGS)(name.lower()))


def _is_source(name: str) -> bool:
    return bool(matcher(SOURCE)(name)) and not _is_settings(name)


def _is_support(name: str) -> bool:
    return bool(matcher(*BESIDE_PROGRAMS.values())(name))


def split_path_folder(folder: str) -> tuple[list[os.DirEntry[str]], list[os.DirEntry[str]]]:
    """Split a folder on PATH that is in no installation into what programs need and the rest.

    A link always counts as needed, since showing it does not show its target.
    """
    found = entries(folder)
    marked = [parts for marker, parts in RUNTIMES.items() if any(matcher(marker)(entry.name) for entry in found)]
    is_support = matcher(*BESIDE_PROGRAMS.values(), *marked)
    needed = [entry for entry in found if entry.is_symlink() or _is_command(entry) or is_support(entry.name)]
    rest = sorted(set(found).difference(needed), key=lambda entry: entry.name)
    candidates = [entry for entry in rest if _is_source(entry.name) or _is_ordinary_folder(entry)]
    unread = list(needed)
    while candidates and unread:
        text = _text_of(unread.pop())
        for entry in [each for each in candidates if _is_loaded_by(text, each)]:
            candidates.remove(entry)
            rest.remove(entry)
            needed.append(entry)
            unread.append(entry)
    return needed, rest


def _is_ordinary_folder(entry: os.DirEntry[str]) -> bool:
    return entry.is_dir(follow_symlinks=False) and not _is_settings(entry.name)


def _is_loaded_by(text: str, entry: os.DirEntry[str]) -> bool:
    """Return whether a script or a link names this source file or package, or names code within this folder."""
    is_folder = entry.is_dir(follow_symlinks=False)
    name = entry.name if is_folder else entry.name.rpartition(".")[0]
    if name not in text:
        return False
    uses = re.findall(rf"(?<![\w-]){re.escape(name)}(?![\w-])(/[\w./@+-]+)?", text)
    if not is_folder or paths.exists(f"{entry.path}/__init__.py"):
        return bool(uses)
    within = (entry.path + use for use in uses if use and ".." not in use)
    return any(map(is_code, within))


def _text_of(entry: os.DirEntry[str]) -> str:
    """Return a script's text, or where a link leads."""
    if entry.is_symlink():
        return os.path.realpath(entry.path)
    return "" if _start_of(entry.path, 4) == b"\x7fELF" else os.fsdecode(_start_of(entry.path, _MAX_SCRIPT_LENGTH))


def credentials_in(folder: str, watch: Callable[[str], None]) -> Iterator[str]:
    """Yield the credential files in a folder. `watch` is called with each folder whose listing affects the answer."""
    watch(folder)
    present = {entry.name for entry in entries(folder)}
    for name in (name for row in CREDENTIALS.values() for name in row.split() if name.partition("/")[0] in present):
        parent = os.path.dirname(path := f"{folder}/{name}")
        if paths.exists(parent):
            watch(parent)
        if paths.exists(path) and not is_program(path):
            yield path


def in_node_modules(folder: str) -> Iterator[str]:
    """Yield what a `node_modules` holds beside packages."""
    hidden = (entry for entry in entries(folder, ".") if not entry.is_symlink())
    return (entry.path for entry in hidden if not matcher(IN_NODE_MODULES)(entry.name))


def is_code(path: str) -> bool:
    """Return whether a file is a program, or source code by its name."""
    return is_program(path) or (_is_source(os.path.basename(path)) and os.path.isfile(path))


def is_runnable(path: str) -> bool:
    """Return whether a file is code that can be run.

    A shell file without `#!` is not: it is sourced for its variables.
    """
    return is_code(path) and (not path.endswith("sh") or is_program(path) or bool(script_text(path)))


def script_text(path: str) -> str:
    """Return the text of a script that begins with `#!`, or nothing for any other file."""
    return os.fsdecode(_start_of(path, _MAX_SCRIPT_LENGTH)) if _start_of(path, 2) == b"#!" else ""


def named_paths(text: str, home: str) -> list[str]:
    """Return the absolute paths that a shell's text names, also by way of `~` or `$HOME`."""
    found = re.findall(r"""(?<![\w/.}):*-])(~|\$HOME"?|\$\{HOME\}"?|)(/[^\s"'`;|&<>()$]+)|"(/[^"$\n]+)(?=")""", text)
    return list(dict.fromkeys(quoted or (home if start else "") + path for start, path, quoted in found))


def among_programs(folder: str) -> Iterator[str]:
    """Yield the private files in an installation's `bin`."""
    is_virtual = paths.exists(f"{os.path.dirname(folder)}/pyvenv.cfg")
    is_activation, is_document = matcher(_ACTIVATION), matcher(_DOCUMENTS)
    for entry in entries(folder):
        name = entry.name
        if entry.is_symlink():
            continue
        if is_activation(name):
            is_private = is_virtual
        elif name.startswith(".") or is_document(name):
            is_private = not is_program(entry.path)
        else:  # There may be thousands, so none is opened.
            is_private = not (
                os.access(entry.path, os.X_OK) or _is_source(name) or _is_support(name) or _is_inert(name)
            )
        if is_private:
            yield entry.path


def _is_inert(name: str) -> bool:
    """Return whether a name is a harmless file that installers leave among programs.

    Hiding each would slow the start.
    """
    return name.endswith((".ps1", ".debug", *_FOR_WINDOWS)) or name == "deactivate"


def in_installation(prefix: str, watch: Callable[[str], None]) -> Iterator[str]:
    """Yield the private files and folders of an installation, outside its `bin`."""
    packages = functools.cache(lambda: _conda_records(prefix))
    for entry in entries(prefix):
        name = entry.name
        is_installed = entry.is_symlink() or matcher(*INSTALLED.values())(name) or _is_support(name)
        if not (is_installed or _is_command(entry) or (entry.is_dir() and name.lower() in packages())):
            yield entry.path
    yield from in_etc(f"{prefix}/etc", watch)
    for hooks in (f"{prefix}/etc/conda/activate.d", f"{prefix}/etc/conda/deactivate.d"):
        if paths.exists(os.path.dirname(hooks)):
            watch(hooks)
        for entry in entries(hooks):
            watch(entry.path)
            if not (entry.is_symlink() or _is_from_a_package(entry, packages())):
                yield entry.path


def in_etc(folder: str, watch: Callable[[str], None]) -> Iterator[str]:
    watch(folder)
    for entry in entries(folder):
        if not (entry.is_symlink() or matcher(*INSTALLED_ETC.values())(entry.name)):
            yield entry.path


def _conda_records(prefix: str) -> dict[str, str]:
    """Return the file that lists each installed conda package's contents, by the package's name."""
    records = (entry for entry in entries(f"{prefix}/conda-meta") if entry.name.endswith(".json"))
    return {entry.name.rsplit("-", 2)[0]: entry.path for entry in records}


def _is_from_a_package(script: os.DirEntry[str], records: dict[str, str]) -> bool:
    """Return whether an activation script is exactly as a conda package installed it.

    Only the packages whose names appear in the script's name are checked.
    """
    import hashlib

    digest = hashlib.sha256(_start_of(script.path, _MAX_SCRIPT_LENGTH)).hexdigest()
    candidates = (path for name, path in records.items() if name.removeprefix("lib").split("-")[0] in script.name)
    return any(digest in (paths.read_small(path, 16 << 20) or "") for path in candidates)


def stand_in(path: str) -> str:
    """Return the text that is shown in place of a private file. Programs expect to open it, and some to parse it."""
    folder, name = os.path.split(path)
    if folder.endswith("/bin") and name in ("activate", "activate.fish"):
        import shlex

        script = _ACTIVATE if name == "activate" else _ACTIVATE_FISH
        return script.format(prefix=shlex.quote(os.path.dirname(folder)))
    if name == "settings.xml":
        return "<settings/>\n"
    return "{}\n" if name == "state" or name.endswith(".json") else ""
