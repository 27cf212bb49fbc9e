"""Find the forms in which a value can be shown, such as HTML or PNG, and turn each into text for a reply."""

from __future__ import annotations

import binascii
import contextlib
import io
import json
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_REPR_METHODS = {
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
    "image/svg+xml": "_repr_svg_",
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
    "application/pdf": "_repr_pdf_",
    "application/javascript": "_repr_javascript_",
    "application/json": "_repr_json_",
}
_BINARY_FORMS = ("image/png", "image/jpeg", "application/pdf")
_JSON_FORMS = ("application/json", "application/x-columns+json", "application/x-chart+json", "application/x-extra+json")


def mime_bundle(value: Any, is_figure: bool) -> dict[str, Any]:
    """Return a value's representations by media type."""
    found: dict[str, Any] = {"text/plain": repr(value)}
    if is_figure:
        image = io.BytesIO()
        try:
            value.savefig(image, format="png", bbox_inches="tight")
        finally:
            if "matplotlib.pyplot" in sys.modules:
                sys.modules["matplotlib.pyplot"].close(value)
        found["image/png"] = image.getvalue()
    if hasattr(type(value), "_repr_mimebundle_"):
        with contextlib.suppress(Exception):
            bundle = value._repr_mimebundle_(include=None, exclude=None)
            found.update(bundle[0] if isinstance(bundle, tuple) else bundle)
    for kind, method in _REPR_METHODS.items():
        if kind not in found and hasattr(type(value), method):
            with contextlib.suppress(Exception):
                form = getattr(value, method)()
                found[kind] = form[0] if isinstance(form, tuple) else form
    return found


def as_texts(bundle: dict[str, Any]) -> dict[str, str]:
    """Turn each representation into text, and leave out any that is not what its media type says."""
    known = ("text/plain", *_REPR_METHODS, *_JSON_FORMS)
    extra = {kind: form for kind, form in bundle.items() if kind not in known}
    texts = {"text/plain": ""}
    for kind, form in {**bundle, "application/x-extra+json": extra or None}.items():
        if kind in known and form is not None:
            with contextlib.suppress(Exception):
                texts[kind] = _as_text(form, kind)
    return texts


def _as_text(form: Any, kind: str) -> str:
    if kind in _JSON_FORMS:
        return json.dumps(form, allow_nan=False, default=lambda array: array.tolist())
    if kind not in _BINARY_FORMS:
        return form if isinstance(form, str) else str(form, errors="replace")
    # As in IPython, an image that is given as text is in base64 already.
    return binascii.b2a_base64(binascii.a2b_base64(form) if isinstance(form, str) else form, newline=False).decode()
