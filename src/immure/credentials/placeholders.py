"""Make the dummy values that a sandbox gets in place of secrets.

They are random for each task, unless it has a kept home. Clients store them there, so they are then derived from a key
in the state folder, the home's name and the secret's. Nothing of the secret's value but its length counts.
"""

import base64
import hashlib
import os
import string
from collections.abc import Mapping

from immure.policy.sections.placeholder import Placeholder
from immure.record import keys

_MARK, _SHORTEST = "immure_", 24
_JWT_HEADER = '{"alg":"HS256","typ":"JWT"}'


class Placeholders:
    """The maker of one secret's placeholders."""

    def __init__(self, name: str, kept_home: str | None) -> None:
        self._seed = keys.derived(f"placeholder\0{kept_home}\0{name}") if kept_home else os.urandom(32)

    def token(self, shape: Placeholder, value_length: int, facts: Mapping[str, str]) -> str:
        """Return the placeholder for a value. `facts` fill in the claims, if its shape has any."""
        # It is as long as the value, since some clients check that, and replacing an echo then changes no length.
        usual = _SHORTEST if shape.claims else max(value_length - len(shape.prefix), _SHORTEST)
        text = self._text(_MARK, shape.length or usual, string.ascii_letters + string.digits)
        if shape.claims:
            parts = (_JWT_HEADER, shape.claims.filled(facts))
            text = ".".join([*(base64.urlsafe_b64encode(part.encode()).decode().rstrip("=") for part in parts), text])
        return shape.prefix + text

    def aws_key_id(self, value_length: int) -> str:
        return self._text("IMMU", max(value_length, 20), string.ascii_uppercase + "234567")

    def _text(self, mark: str, length: int, alphabet: str) -> str:
        stream = hashlib.shake_256(self._seed + mark.encode()).digest(length - len(mark))
        return mark + "".join(alphabet[byte % len(alphabet)] for byte in stream)
