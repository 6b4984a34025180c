"""Encode users' text and images for terminals, CSV files, file names and reports."""

import hashlib
import io
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ensemble.errors import escape_control_characters

if TYPE_CHECKING:
    from PIL.Image import Image

_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def escape_line(text: str) -> str:
    """Escape control characters, including newlines. For example, a tab becomes \\t."""
    return escape_control_characters(text).replace("\n", "\\n")


def escape_csv_formula(value: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `value` as a formula. Numbers such as -1 are unchanged."""
    has_formula_prefix = value.startswith(("\t", "\r", "\n")) or value.lstrip().startswith(_FORMULA_STARTS)
    is_literal = value in ("+", "-") or _NUMBER.fullmatch(value)
    return f"'{value}" if has_formula_prefix and not is_literal else value


def encode_image(image: "Image", image_format: str = "png", **options: int) -> bytes:
    image.save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def build_file_stem(components: Sequence[object], identity: Sequence[object] = ()) -> str:
    """Join `components` into a readable file stem. A digest of `identity` is appended to prevent collisions."""
    parts = [re.sub(r"\W+", "_", str(component))[-40:].strip("_") for component in components if component]
    if identity:
        chunks = (value.tobytes() if hasattr(value, "tobytes") else ascii(value).encode() for value in identity)
        parts.append(hashlib.sha256(b"\0".join(chunks)).hexdigest()[:8])
    return "-".join(filter(None, parts))
