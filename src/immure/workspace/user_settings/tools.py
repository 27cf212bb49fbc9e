"""Where each tool keeps its settings, and which of them are copied into a sandbox.

Any of these files can hold a secret under any name, so only the listed keys are copied. Left out on purpose are logins,
proxies and certificates, which the gate handles, and the locations of caches, since a sandbox has its own.
"""

from typing import NamedTuple


class Tool(NamedTuple):
    """One tool's settings. The fields that list files, variables or keys separate them with spaces."""

    name: str
    #: A name from `formats.FORMATS`.
    format: str = ""
    #: The tool's settings files. Those under `~/.config` and `~/.cache` follow the XDG variables.
    files: str = ""
    #: Environment variables that relocate the first of `files`, as `VARIABLE` or `VARIABLE/rest/of/path`.
    moved_by: str = ""
    #: Environment variables that name an extra settings file, which has the same path in the sandbox.
    named_by: str = ""
    #: The names of the files that it also reads in the folders above a project, and in an installation.
    above: str = ""
    installed: str = ""
    #: The keys to copy, in lower case and with `-` for `_`. A `/` leads into a table, and `*` stands for any text.
    keys: str = ""
    #: For a format of plain lines, in place of `keys`: the regular expression that a whole line must match.
    lines: str = ""
    variables: str = ""
    #: Files that show that a project uses the tool. Only then are omissions reported. If empty, they always are.
    used_by: str = ""
    #: Whether the settings mean the same for an image's own copy of the tool.
    suits_images: bool = True


def _within(tables: str, keys: str) -> str:
    return " ".join(f"{table}/{key}" for table in tables.split() for key in keys.split())


def _variables(prefix: str, keys: str) -> str:
    return " ".join(prefix + key.upper().replace("-", "_") for key in keys.split() if "/" not in key)


_PYTHON = "pyproject.toml requirements.txt setup.py"
_PIP = (
    "index-url extra-index-url index no-index find-links trusted-host timeout default-timeout retries pre "
    "prefer-binary only-binary no-binary require-hashes require-virtualenv disable-pip-version-check no-cache-dir "
    "break-system-packages no-input progress-bar root-user-action upgrade-strategy uploaded-prior-to"
)
_UV = (
    "index-url extra-index-url no-index find-links index-strategy allow-insecure-host native-tls system-certs offline "
    "exclude-newer resolution prerelease link-mode compile-bytecode no-build no-binary no-cache require-hashes "
    "python-preference python-downloads python-install-mirror pypy-install-mirror concurrent-* required-version"
)
_NPM = (
    "registry @*:registry replace-registry-host disturl *-mirror ignore-scripts before min*-release-age* audit "
    "audit-level fund update-notifier offline prefer-offline prefer-online fetch-* maxsockets strict-ssl save-exact "
    "save-prefix package-lock lockfile-version omit-lockfile-registry-resolved legacy-peer-deps strict-peer-dep* "
    "engine-strict install-strategy install-links loglevel progress color node-linker shamefully-hoist "
    "auto-install-peers package-import-method resolution-mode network-concurrency init-author-* init-license"
)
_PNPM = (
    "registry registries/* ignorescripts minimumreleaseage* offline preferoffline fetch* strictssl saveexact "
    "saveprefix strictpeerdependencies enginestrict nodelinker shamefullyhoist autoinstallpeers packageimportmethod "
    "resolutionmode networkconcurrency updatenotifier"
)
_YARN = (
    "registry @*:registry ignore-scripts ignore-engines --install.ignore-* --install.frozen-lockfile network-timeout "
    "save-prefix save-exact strict-ssl disable-self-update-check"
)
_BERRY = (
    "npmregistryserver npmscopes/*/npmregistryserver unsafehttpwhitelist npmminimalagegate enablescripts "
    "enabletelemetry enableglobalcache enableimmutableinstalls enablestrictssl nodelinker httptimeout httpretry "
    "defaultsemverrangeprefix"
)
_CONDA = (
    "channels default-channels channel-alias channel-priority custom-channels/* custom-multichannels/* "
    "mirrored-channels/* allowlist-channels denylist-channels solver offline always-yes show-channel-urls "
    "auto-update-conda auto-activate* changeps1 pinned-packages create-default-packages remote-* pip-interop-enabled"
)
_CARGO = (
    "source/*/registry source/*/replace-with source/*/directory source/*/local-registry source/*/git source/*/branch "
    "source/*/tag source/*/rev registries/*/index registries/*/protocol registry/default net/offline net/retry "
    "net/git-fetch-with-cli http/timeout http/multiplexing build/jobs build/target build/incremental build/rustflags "
    "build/rustdocflags build/rustc-wrapper target/*/linker target/*/rustflags profile/*/* alias/* term/* resolver/*"
)
_GO = (
    "GOPROXY GONOPROXY GOPRIVATE GONOSUMDB GONOSUMCHECK GOSUMDB GOINSECURE GOVCS GOFLAGS GOTOOLCHAIN GO111MODULE "
    "GOOS GOARCH GOAMD64 GOARM GOEXPERIMENT CGO_ENABLED"
)
_REPOSITORIES = "profiles/profile/repositories/repository profiles/profile/pluginrepositories/pluginrepository"
_MAVEN = (
    "offline interactivemode plugingroups/plugingroup activeprofiles/activeprofile profiles/profile/id "
    "profiles/profile/activation/activebydefault profiles/profile/activation/jdk profiles/profile/activation/os/* "
    "profiles/profile/activation/property/name profiles/profile/activation/property/value "
    f"profiles/profile/properties/maven.compiler.* {_within('mirrors/mirror', 'id url mirrorof layout blocked')} "
    f"{_within(_REPOSITORIES, 'id url layout releases/* snapshots/*')}"
)
_GRADLE_PROJECT = "build.gradle build.gradle.kts settings.gradle settings.gradle.kts"
_MISE = (
    "tools/* tools/*/version alias/*/versions/* tool-alias/*/versions/* settings/experimental settings/offline "
    "settings/idiomatic-version-file* settings/legacy-version-file* settings/disable-tools settings/enable-tools "
    "settings/*auto-install settings/lockfile settings/python/uv-venv-auto"
)

#: These editors ask the desktop for a window, which a sandbox cannot. Without them, a tool opens one in the terminal.
_DESKTOP_EDITORS = "code code-insiders codium cursor windsurf zed subl atom gedit kate gvim idea pycharm"


def is_desktop_editor(command: str) -> bool:
    return any(word.strip("\"'").rpartition("/")[2] in _DESKTOP_EDITORS.split() for word in command.split())


TOOLS = (
    Tool(
        "pip",
        "ini",
        "~/.config/pip/pip.conf ~/.pip/pip.conf /etc/pip.conf /etc/xdg/pip/pip.conf",
        moved_by="PIP_CONFIG_FILE",
        installed="pip.conf",
        keys=_within("*", _PIP),
        variables=_variables("PIP_", _PIP),
        used_by=_PYTHON,
    ),
    Tool(
        "uv",
        "toml",
        "~/.config/uv/uv.toml /etc/uv/uv.toml /etc/xdg/uv/uv.toml",
        moved_by="UV_CONFIG_FILE",
        above="uv.toml",
        keys=f"{_UV} {_within('pip', _UV)} {_within('index', 'name url default explicit format')}",
        variables=f"{_variables('UV_', _UV)} UV_INDEX UV_DEFAULT_INDEX UV_INSECURE_HOST UV_PYTHON UV_HTTP_TIMEOUT "
        "UV_NO_CONFIG UV_FROZEN UV_LOCKED UV_MANAGED_PYTHON UV_NO_MANAGED_PYTHON",
        used_by=_PYTHON,
    ),
    Tool(
        "Poetry",
        "toml",
        "~/.config/pypoetry/config.toml",
        moved_by="POETRY_CONFIG_DIR/config.toml",
        keys="repositories/*/url virtualenvs/create virtualenvs/in-project virtualenvs/options/* keyring/enabled "
        "virtualenvs/use-poetry-python installer/* solver/* requests/max-retries",
        variables="POETRY_REPOSITORIES_*_URL POETRY_VIRTUALENVS_CREATE POETRY_VIRTUALENVS_IN_PROJECT "
        "POETRY_INSTALLER_MAX_WORKERS POETRY_INSTALLER_PARALLEL POETRY_KEYRING_ENABLED POETRY_PYPI_MIRROR_URL",
        used_by="poetry.lock",
    ),
    Tool(
        "conda",
        "yaml",
        "~/.condarc ~/.conda/.condarc ~/.conda/condarc ~/.config/conda/.condarc ~/.config/conda/condarc ~/.mambarc "
        "/etc/conda/.condarc /etc/conda/condarc",
        named_by="CONDARC MAMBARC",
        installed=".condarc condarc .mambarc",
        keys=_CONDA,
        variables=f"{_variables('CONDA_', _CONDA)} {_variables('MAMBA_', _CONDA)}",
        used_by="environment.yml environment.yaml",
    ),
    Tool(
        "npm",
        "assignments",
        "~/.npmrc ~/.config/pnpm/rc ~/.config/pnpm/auth.ini /etc/npmrc",
        moved_by="NPM_CONFIG_USERCONFIG npm_config_userconfig",
        named_by="NPM_CONFIG_GLOBALCONFIG npm_config_globalconfig",
        above=".npmrc",
        installed="npmrc .npmrc",
        keys=_NPM,
        variables=f"{_variables('NPM_CONFIG_', _NPM)} {_variables('PNPM_CONFIG_', _NPM)} NODEJS_ORG_MIRROR",
        used_by="package.json",
    ),
    Tool("pnpm", "yaml", "~/.config/pnpm/config.yaml", keys=_PNPM, used_by="pnpm-lock.yaml"),
    Tool(
        "Yarn",
        "words",
        "~/.yarnrc /usr/local/share/.yarnrc",
        above=".yarnrc",
        keys=_YARN,
        variables=_variables("YARN_", _YARN),
        used_by="yarn.lock",
    ),
    Tool(
        "Yarn 2",
        "yaml",
        "~/.yarnrc.yml",
        above=".yarnrc.yml",
        keys=_BERRY,
        variables="YARN_NPM_REGISTRY_SERVER YARN_UNSAFE_HTTP_WHITELIST YARN_ENABLE_* YARN_NODE_LINKER",
        used_by="yarn.lock",
    ),
    Tool(
        "Bun",
        "toml",
        "~/.bunfig.toml",
        moved_by="XDG_CONFIG_HOME/.bunfig.toml",
        keys="telemetry "
        + _within("install", "registry registry/url scopes/* scopes/*/url exact linker frozenlockfile ignorescripts")
        + " install/minimumreleaseage*",
        variables="BUN_CONFIG_REGISTRY",
        used_by="bun.lock bun.lockb",
    ),
    Tool(
        "cargo",
        "toml",
        "~/.cargo/config.toml ~/.cargo/config",
        moved_by="CARGO_HOME/config.toml",
        above=".cargo/config.toml .cargo/config",
        keys=_CARGO,
        variables="CARGO_REGISTRIES_*_INDEX CARGO_REGISTRIES_*_PROTOCOL CARGO_REGISTRY_DEFAULT CARGO_NET_* "
        "CARGO_BUILD_JOBS CARGO_BUILD_TARGET CARGO_INCREMENTAL CARGO_TERM_* RUSTFLAGS RUSTC_WRAPPER RUST_BACKTRACE "
        "RUSTUP_DIST_SERVER",
        used_by="Cargo.toml",
    ),
    Tool("Go", "assignments", "~/.config/go/env", moved_by="GOENV", keys=_GO.lower(), variables=_GO, used_by="go.mod"),
    Tool(
        "Maven",
        "maven",
        "~/.m2/settings.xml /etc/maven/settings.xml",
        installed="settings.xml",
        keys=_MAVEN,
        variables="MAVEN_OPTS MVNW_REPOURL",
        used_by="pom.xml",
    ),
    Tool(
        "Gradle",
        "assignments",
        "~/.gradle/gradle.properties",
        moved_by="GRADLE_USER_HOME/gradle.properties",
        keys="org.gradle.caching org.gradle.configur* org.gradle.console org.gradle.daemon* org.gradle.jvmargs "
        "org.gradle.parallel org.gradle.workers.max org.gradle.warning.mode org.gradle.java.installations.auto-*",
        variables="GRADLE_OPTS",
        used_by=_GRADLE_PROJECT,
    ),
    Tool(
        "Gradle",
        "gradle",
        "~/.gradle/init.gradle ~/.gradle/init.gradle.kts ~/.gradle/init.d/*",
        moved_by="GRADLE_USER_HOME/",
        used_by=_GRADLE_PROJECT,
    ),
    Tool(
        "ccache",
        "assignments",
        "~/.config/ccache/ccache.conf ~/.ccache/ccache.conf /etc/ccache.conf",
        moved_by="CCACHE_CONFIGPATH CCACHE_DIR/ccache.conf",
        keys="max-size max-files compression* sloppiness base-dir hash-dir compiler-check *-mode disable",
        variables="CCACHE_MAXSIZE CCACHE_COMPRESS* CCACHE_SLOPPINESS CCACHE_BASEDIR CCACHE_NOHASHDIR CCACHE_DISABLE",
        used_by="CMakeLists.txt",
    ),
    Tool(
        "C",
        variables="CC CXX CFLAGS CXXFLAGS CPPFLAGS LDFLAGS CMAKE_GENERATOR CMAKE_BUILD_TYPE CMAKE_BUILD_PARALLEL_LEVEL "
        "CMAKE_*_COMPILER_LAUNCHER CMAKE_EXPORT_COMPILE_COMMANDS",
        suits_images=False,
    ),
    Tool(
        "mise",
        "toml",
        "~/.config/mise/config.toml ~/.config/mise/conf.d/* ~/.config/mise.toml /etc/mise/config.toml",
        moved_by="MISE_GLOBAL_CONFIG_FILE MISE_CONFIG_DIR/config.toml",
        above="mise.toml .mise.toml mise.local.toml .mise.local.toml",
        keys=_MISE,
        variables="MISE_*_VERSION MISE_ENV MISE_OFFLINE",
        suits_images=False,
    ),
    Tool(
        "version files",
        "lines",
        "~/.tool-versions ~/.config/uv/.python-version",
        above=".tool-versions .nvmrc .node-version .python-version .ruby-version .java-version rust-toolchain",
        lines=r"[\w@*:/.+-]+([ \t]+[\w@*:/.+-]+)*",
        variables="ASDF_*_VERSION NODENV_VERSION",
        suits_images=False,
    ),
    Tool("rustup", "toml", above="rust-toolchain.toml", keys="toolchain/*", used_by="Cargo.toml", suits_images=False),
    Tool("asdf", "assignments", "~/.asdfrc", keys="legacy-version-file", suits_images=False),
    Tool(
        "Corepack",
        "json",
        "~/.cache/node/corepack/lastKnownGood.json",
        moved_by="COREPACK_HOME/lastKnownGood.json",
        keys="npm pnpm yarn",
        variables="COREPACK_NPM_REGISTRY COREPACK_ENABLE_* COREPACK_DEFAULT_TO_LATEST",
        used_by="package.json",
        suits_images=False,
    ),
    Tool(
        "editors and pagers",
        variables="EDITOR VISUAL PAGER MANPAGER GIT_EDITOR GIT_SEQUENCE_EDITOR GIT_PAGER LESS LESSCHARSET",
        suits_images=False,
    ),
    # A key that is bound to quoted text, and not to a function, may type a password.
    Tool(
        "Readline",
        "lines",
        "~/.inputrc",
        moved_by="INPUTRC",
        lines=r'set [\w-]+ [\w-]+|("[^"]+"|[\w-]+): *[a-z-]+|\$(if [\w=<>. -]+|else|endif|include /etc/inputrc)',
    ),
    # An editor's start-up file is a program, so only plain options are copied. Backups would land in the project.
    Tool(
        "Vim",
        "lines",
        "~/.vimrc ~/.vim/vimrc",
        lines=r"set( (?!key=|undofile|backup\b)[a-z]+([+-]?=[\w,-]+)?)+"
        r"|syntax (on|off|enable)|filetype( plugin| indent)* (on|off)",
        suits_images=False,
    ),
    Tool("nano", "lines", "~/.nanorc ~/.config/nano/nanorc", lines=r"(un)?set [a-z]+( [\w,-]+)?", suits_images=False),
)
