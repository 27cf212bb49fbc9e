"""Recognise a credential file by its name, and say which format it is in."""

from __future__ import annotations

#: Each row has a format, lower-case patterns and a reason. A pattern is a whole name, `prefix*` or `*suffix`.
#: A whole name decides before a suffix, and a suffix before a prefix.
CREDENTIAL_FILES = (
    ("dotenv", ".env .env.* .env-* .env_* *.env", "Applications load their keys and passwords from these."),
    ("dotenv", ".dev.vars .dev.vars.* .flaskenv .secrets", "Wrangler, Flask and act read these as they would .env."),
    ("shell", ".envrc .envrc.*", "direnv exports what these scripts set."),
    ("ini", ".npmrc .yarnrc .pypirc", "They hold tokens for package registries."),
    ("ini", "credentials .s3cfg .boto", "They hold keys for cloud accounts."),
    ("ini", ".my.cnf .pg_service.conf", "They hold database passwords."),
    ("config", ".yarnrc.yml credentials.toml auth.toml", "They hold tokens for Yarn, Cargo and Poetry."),
    ("config", "secrets.toml secrets.yml secrets.yaml .secrets.toml", "They hold an application's secrets."),
    ("config", "credentials.yml credentials.yaml", "They hold an application's logins."),
    ("config", "*.tfvars .terraformrc", "Terraform is given passwords and tokens in these."),
    ("config", "kubeconfig kubeconfig.yml kubeconfig.yaml *.kubeconfig", "They hold logins to clusters."),
    ("netrc", ".netrc _netrc", "curl, git and pip read passwords from these."),
    ("pgpass", ".pgpass pgpass.conf", "PostgreSQL's clients read passwords from these."),
    ("urls", ".git-credentials", "git stores passwords in this."),
    ("json", "credentials.json .credentials.json secrets.json auth.json", "They hold tokens for tools and APIs."),
    ("json", ".dockercfg .dockerconfigjson", "They hold logins to image registries."),
    ("json", "*.tfvars.json credentials.tfrc.json", "Terraform is given passwords and tokens in these."),
    ("json", "application_default_credentials.json", "gcloud stores a refresh token in this."),
    ("tfstate", "*.tfstate *.tfstate.backup", "Terraform's state has every password that it set."),
    ("key", "*.pem *.key *.p8 *.ppk", "They may hold a private key."),
    ("key", "*.p12 *.pfx *.jks *.keystore", "They are stores of private keys."),
    ("key", "id_rsa* id_dsa* id_ecdsa* id_ed25519*", "They are private keys for SSH."),
    ("key", ".vault-token .vault_pass .vault_pass.txt .htpasswd", "The whole content is a token or a password."),
)

#: A JSON file with one of these in its name is a key that was downloaded from Google Cloud or Firebase.
SERVICE_ACCOUNT_WORDS = ("service-account", "service_account", "serviceaccount", "firebase-adminsdk", "client_secret")

#: A name with one of these among its parts, such as `.env.example` or `sample.env`, is meant to be shared.
TEMPLATE_WORDS = frozenset(("example", "sample", "template", "tmpl", "tpl", "dist"))

#: A name that ends with one of these, such as `.env.d.ts` or `id_rsa.pub`, is code, a document or a public key.
PUBLIC_SUFFIXES = (".pub", ".ts", ".mts", ".cts", ".js", ".mjs", ".cjs", ".py", ".pyc", ".go", ".rs", ".rb", ".md")

#: Folders of downloaded or generated files. Keys in them are test data and CA bundles, not the user's secrets.
DEPENDENCY_FOLDERS = frozenset(
    (
        *("node_modules", "bower_components", ".pnpm-store", "site-packages", "dist-packages", ".venv", ".tox", ".nox"),
        *("__pycache__", ".mypy_cache", ".ruff_cache", ".cache", ".git"),
    )
)

#: Folders that hold keys, whatever their files are called.
KEY_FOLDERS = frozenset(
    (".ssh", ".gnupg", ".aws", ".azure", ".kube", ".docker", ".password-store", "gcloud", "keyrings")
)

_PATTERNS = {pattern: file_format for file_format, patterns, _ in CREDENTIAL_FILES for pattern in patterns.split()}
_NAMES = {pattern: file_format for pattern, file_format in _PATTERNS.items() if "*" not in pattern}
_PREFIXES = tuple(pattern[:-1] for pattern in _PATTERNS if pattern.endswith("*"))
_SUFFIXES = tuple(pattern[1:] for pattern in _PATTERNS if pattern.startswith("*"))

# These rule out nearly every name by its first four and last three characters. No pattern is shorter than that.
_BEGINNINGS = frozenset(prefix[:4] for prefix in _PREFIXES)
_ENDINGS = frozenset(suffix[-3:] for suffix in (*_SUFFIXES, ".json"))


def format_of(name: str) -> str | None:
    """Return the format of the credential file with this base name, or None if the name is an ordinary one."""
    name = name.lower()
    if name in _NAMES:
        return _NAMES[name]
    if name[-3:] not in _ENDINGS and name[:4] not in _BEGINNINGS:
        return None
    file_format = _format_by_pattern(name)
    if file_format is None or name.endswith(PUBLIC_SUFFIXES) or _is_template(name, file_format):
        return None
    return file_format


def is_for_keys(path: str) -> bool:
    """Return whether a path is a credential file's, or lies in a folder for keys."""
    return bool(format_of(path.rpartition("/")[2])) or not KEY_FOLDERS.isdisjoint(path.split("/"))


def _format_by_pattern(name: str) -> str | None:
    if name.endswith(_SUFFIXES):
        return next(_PATTERNS[f"*{suffix}"] for suffix in _SUFFIXES if name.endswith(suffix))
    if name.startswith(_PREFIXES):
        if name.endswith(".json"):
            return "json"
        return next(_PATTERNS[f"{prefix}*"] for prefix in _PREFIXES if name.startswith(prefix))
    if name.endswith(".json"):
        for word in SERVICE_ACCOUNT_WORDS:
            if word in name:
                return "json"
    return None


def _is_template(name: str, file_format: str) -> bool:
    """Return whether a name is a template's. Only its end counts, since `example.com.key` is named after a domain."""
    parts = name.replace("-", ".").replace("_", ".").split(".")
    if file_format == "key":
        return parts[-1] in TEMPLATE_WORDS
    return not TEMPLATE_WORDS.isdisjoint(parts[-2:])
