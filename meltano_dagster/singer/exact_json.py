"""JSON that gives every number back as it was written, since a rounded bookmark skips rows."""

from __future__ import annotations

import json
from decimal import Decimal
from json.encoder import encode_basestring_ascii
from typing import Any

MAX_DEPTH = 100


class _ExactFloat(float):
    """A float that remembers the digits that it was read from."""

    text: str


def _read_float(text: str) -> float:
    number = float(text)
    if repr(number) == text:
        return number
    exact = _ExactFloat(number)
    exact.text = text
    return exact


_DECODER = json.JSONDecoder(parse_float=_read_float)


def parse_json(text: str | bytes) -> Any:
    """Parse JSON so that `dump_json` gives every number back as written. Raises ValueError."""
    try:
        return _DECODER.decode(text if isinstance(text, str) else text.decode("utf-8-sig"))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def dump_json(value: Any, *, indent: int | None = None) -> str:
    """Return JSON text that keeps every digit. Raises ValueError past `MAX_DEPTH` levels."""
    return _dump(value, indent, 0)


def _dump(value: Any, indent: int | None, depth: int) -> str:
    if isinstance(value, _ExactFloat):
        return value.text
    if isinstance(value, Decimal) or type(value) is int:
        return str(value)
    if not isinstance(value, dict | list | tuple) or not value:
        return json.dumps(value)
    if depth >= MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    if isinstance(value, dict):
        opening, closing = "{}"
        items = [
            f"{encode_basestring_ascii(str(k))}: {_dump(v, indent, depth + 1)}"
            for k, v in value.items()
        ]
    else:
        opening, closing = "[]"
        items = [_dump(item, indent, depth + 1) for item in value]
    if indent is None:
        return opening + ", ".join(items) + closing
    outer = "\n" + " " * indent * depth
    inner = outer + " " * indent
    return opening + inner + f",{inner}".join(items) + outer + closing
