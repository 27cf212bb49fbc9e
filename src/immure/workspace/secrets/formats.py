"""Choose how to search a credential file for secrets, by the format that its name implies."""

import codecs
import itertools
import re
from collections.abc import Callable, Container, Iterator

from immure.workspace.secrets import json_files, key_files, logins, settings, values, variables
from immure.workspace.secrets.spans import Span, merged

#: Each search takes the content, and the names whose values are secret whatever they look like.
SEARCHES: dict[str, Callable[[bytes, Container[str]], Iterator[Span]]] = {
    "dotenv": variables.in_dotenv,
    "shell": variables.in_shell,
    "ini": settings.in_ini,
    "config": settings.in_config,
    "json": json_files.in_json,
    "tfstate": json_files.in_state,
    "netrc": lambda content, _: logins.in_netrc(content),
    "pgpass": lambda content, _: logins.in_pgpass(content),
    "urls": lambda content, _: logins.in_urls(content),
    "key": lambda content, _: key_files.in_key_file(content),
}

#: A file with more words than this is hidden whole, so that a hostile one cannot take minutes to search.
MAX_WORDS = 500_000

_WORD = re.compile(rb"""\w++|[^\w\s][":,]{0,3}""")
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0e-\x1a]")
_JSON_OBJECT = re.compile(rb'\s*+\{\s*+"')


def find_secrets(content: bytes, file_format: str, lent: Container[str] = ()) -> list[Span]:
    """Return the secrets of a file, sorted and without overlaps. A file that cannot be searched is one whole secret.

    `lent` names the secrets that the policy lends to the task. Their values are secret whatever they look like.
    """
    search = SEARCHES[file_format]
    if not _is_searchable(content):
        return [Span(0, len(content))]
    if file_format in ("ini", "config") and _JSON_OBJECT.match(content):
        search = json_files.in_json  # Some tools write JSON to `credentials` or `kubeconfig`.
    private_keys = (Span(start, end) for start, end in values.private_keys(content))
    return merged(itertools.chain(search(content, lent), private_keys))


def _is_searchable(content: bytes) -> bool:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or _CONTROL_CHARACTER.search(content):
        return False
    return not any(itertools.islice(_WORD.finditer(content), MAX_WORDS, None))
