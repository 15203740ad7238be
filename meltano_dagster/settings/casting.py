"""Casting: from text to the type that a setting's kind asks for, and back."""

from __future__ import annotations

import ast
import datetime as dt
import json
import math
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from meltano_dagster.project.keys import is_too_deep, nest
from meltano_dagster.project.setting import Kind, Setting
from meltano_dagster.project.yaml.read import MAX_DEPTH

_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0", ""), False),
}


def cast(setting: Setting, value: Any) -> Any:
    """Cast text by the setting's kind; a value that has a type keeps it, as in Meltano.

    The message of the ValueError completes "It must be ...", and never quotes the value.
    """
    if value is None:
        return None
    if isinstance(value, str) and setting.kind in _PARSERS:
        parse, expected = _PARSERS[setting.kind]
        try:
            value = parse(value.strip())
        except (ValueError, KeyError, TypeError, SyntaxError, RecursionError, MemoryError):
            raise ValueError(expected) from None
        if is_too_deep(setting.name, value):
            raise ValueError(f"nested no deeper than the limit of {MAX_DEPTH}")
    if setting.kind is Kind.OPTIONS and setting.options and value not in setting.options:
        by_text = {str(option): option for option in setting.options}
        if str(value) not in by_text:
            raise ValueError(f"one of {', '.join(by_text)}")
        value = by_text[str(value)]
    return _process(setting.processor, value)


def post_process(setting: Setting, value: Any) -> Any:
    """The last step, which only the config that a plugin reads goes through."""
    default = "parse_date" if setting.kind is Kind.DATE else None
    return _process(setting.post_processor or default, value)


def as_text(setting: Setting, value: Any) -> str:
    """The value as a variable holds it."""
    if isinstance(value, str) or setting.kind in (None, Kind.STRING, Kind.DECIMAL):
        return str(value)
    return json.dumps(value)


def _process(processor: str | None, value: Any) -> Any:
    if processor == "nest_object" and isinstance(value, Mapping):
        return nest(value)
    if not isinstance(value, str):
        return json.dumps(value) if processor == "stringify" and value is not None else value
    if processor == "upcase_string":
        return value.upper()
    return parse_date(value) if processor == "parse_date" else value


def _decimal(text: str) -> int | float:
    if text.lstrip("+-").isdigit():
        return int(text)
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(text)
    return number


def _structure(expected: type) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            value = json.loads(text)
        except json.JSONDecodeError:
            with warnings.catch_warnings():  # A warning about an escape would quote the text.
                warnings.simplefilter("ignore")
                value = json.loads(json.dumps(ast.literal_eval(text)))
        if not isinstance(value, expected):
            raise TypeError(expected)
        return value

    return parse


_PARSERS: Mapping[Kind | None, tuple[Callable[[str], Any], str]] = {
    Kind.BOOLEAN: (lambda text: _BOOLEANS[text.lower()], "true or false"),
    Kind.INTEGER: (int, "a whole number"),
    Kind.DECIMAL: (_decimal, "a number, such as 1.5"),
    Kind.ARRAY: (_structure(list), 'a JSON array, such as ["a", "b"]'),
    Kind.OBJECT: (_structure(dict), 'a JSON object, such as {"key": "value"}'),
}


_ISO_8601 = re.compile(
    r"\d{4}-\d\d-\d\d(?:[ T]\d\d:\d\d:\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d:\d\d)?|\d{8}T[\d.Z+-]+"
)
_DAY_AND_MONTH = re.compile(r"(\d\d?)[/.-](\d\d?)[/.-](\d{4}|\d\d)\b")
_LONGEST_DATE = 100


def parse_date(text: str) -> str:
    """Return ISO 8601. What already is, and what is no date at all, comes back as it was."""
    date = text.strip()
    if _ISO_8601.fullmatch(date):
        return date
    if not date or len(date) > _LONGEST_DATE:
        return text
    if match := _DAY_AND_MONTH.match(date):
        first, second = int(match[1]), int(match[2])
        if len(match[3]) == 2 or (first != second and max(first, second) <= 12):
            raise ValueError("written YYYY-MM-DD, since its parts could be in another order")

    import dateparser  # Slower to import than a whole run takes.

    # By default it takes a missing day or month from today, so `2024-01` would move each day.
    missing: Any = "first" if re.search(r"\d{4}", date) else "current"
    now = dt.datetime.now(dt.timezone.utc)
    parsed = dateparser.parse(
        date,
        settings={
            "RELATIVE_BASE": now,
            "PREFER_DAY_OF_MONTH": missing,
            "PREFER_MONTH_OF_YEAR": missing,
        },
    )
    return parsed.isoformat() if parsed else text
