"""JSON that keeps every digit of its numbers, since a rounded bookmark skips rows.

A number is a float if a float is written back just so, and otherwise a `Decimal`. This rests on the
standard library because a state may hold NaN or half a surrogate pair, which msgspec refuses.
"""

from __future__ import annotations

import json
import os
from decimal import Decimal, InvalidOperation
from typing import Any

MAX_DEPTH = 100
_GROUPS = (dict, list, tuple)


def parse_json(text: str | bytes) -> Any:
    """Parse JSON so that numbers compare exactly and lose no digit. Raises ValueError."""
    try:
        return _DECODER.decode(text if isinstance(text, str) else text.decode("utf-8-sig"))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except InvalidOperation:
        raise ValueError("a number's exponent is too large") from None


def dump_json(value: Any, *, indent: int | None = None) -> str:
    """Return JSON text that keeps every digit. Raises ValueError past `MAX_DEPTH` levels."""
    _check_depth(value)
    # `json` can write a Decimal only as text, so a mark shows which quotes to take off.
    mark = os.urandom(16).hex()
    text = json.dumps(value, indent=indent, default=lambda d: f"{mark}{Decimal(d)}{mark}")
    return text.replace(f'"{mark}', "").replace(f'{mark}"', "")


def _read_number(text: str) -> float | Decimal:
    number = float(text)
    return number if repr(number) == text else Decimal(text)


_DECODER = json.JSONDecoder(parse_float=_read_number)


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        groups = [v for v in level if isinstance(v, _GROUPS) and v]
        if not groups:
            return
        level = [item for g in groups for item in (g.values() if isinstance(g, dict) else g)]
    raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
