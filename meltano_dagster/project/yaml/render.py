"""New values as YAML text that versions 1.1 and 1.2 read alike."""

from __future__ import annotations

import math
import re
from typing import Any

from msgspec import Struct
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.resolver import VersionedResolver

_RESOLVERS = (VersionedResolver(version=(1, 1)), VersionedResolver(version=(1, 2)))
_NOT_PLAIN = re.compile(r"""^$|^[-?:,\[\]{}#&*!|>'"%@` ]|^\.\.\.|: | #|[: ]$""")
_NOT_PLAIN_IN_FLOW = re.compile(r"[,\[\]{}?:]")
_ESCAPES = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"}


class Verbatim(Struct, frozen=True):
    """A scalar or an alias to be written as it is. `in_flow` is its spelling inside brackets."""

    text: str
    in_flow: str | None = None


class Indentation(Struct, frozen=True):
    """A file's indents: from a key to its keys, from a key to its dashes, and from dash to item."""

    mapping: int = 2
    sequence: int = 0
    item: int = 2


def is_filled_collection(value: Any) -> bool:
    return isinstance(value, (dict, list)) and bool(value)


def inline(value: Any, *, in_flow: bool = False, quote: str | None = None) -> str:
    """The value on one line. `quote` is the mark that a string should preferably have."""
    if isinstance(value, Verbatim):
        return value.in_flow if in_flow and value.in_flow else value.text
    if isinstance(value, dict):
        pairs = (f"{inline(k, in_flow=True)}: {inline(v, in_flow=True)}" for k, v in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(inline(item, in_flow=True) for item in value) + "]"
    if isinstance(value, str):
        return _string(value, in_flow, quote)
    if isinstance(value, float):
        return _float(value)
    return "null" if value is None else str(value).lower()


def block(collection: Any, column: int, indentation: Indentation) -> list[str]:
    """The lines of a filled collection whose keys or dashes stand in `column`."""
    is_sequence = isinstance(collection, list)
    entries = enumerate(collection) if is_sequence else collection.items()
    lines = []
    for key, value in entries:
        lead = "-" if is_sequence else f"{inline(key)}:"
        first, *rest = after_lead(value, column, indentation, is_item=is_sequence)
        lines += [" " * column + lead + first, *rest]
    return lines


def after_lead(
    value: Any, column: int, indentation: Indentation, *, is_item: bool, anchor: str | None = None
) -> list[str]:
    """What follows the dash or colon of an entry in `column`: the rest of its line, then more."""
    space = " " * (indentation.item - 1 if is_item else 1)
    if not is_filled_collection(value):
        return [space + with_anchor(anchor, inline(value))]
    below_key = indentation.sequence if isinstance(value, list) else indentation.mapping
    lines = block(value, column + (indentation.item if is_item else below_key), indentation)
    if anchor:
        return [f"{space}&{anchor}", *lines]
    return [lines[0][column + 1 :], *lines[1:]] if is_item else ["", *lines]


def with_anchor(anchor: str | None, text: str) -> str:
    return f"&{anchor} {text}" if anchor else text


def _string(text: str, in_flow: bool, quote: str | None) -> str:
    if quote == '"' or not text.isprintable():
        return '"' + "".join(map(_escaped, text)) + '"'
    if quote == "'" or not _can_be_plain(text, in_flow):
        return "'" + text.replace("'", "''") + "'"
    return text


def _can_be_plain(text: str, in_flow: bool) -> bool:
    if _NOT_PLAIN.search(text) or (in_flow and _NOT_PLAIN_IN_FLOW.search(text)):
        return False
    tags = {str(resolver.resolve(ScalarNode, text, (True, False))) for resolver in _RESOLVERS}
    # The resolver misses some spellings of a number that YAML 1.2 allows, such as .5e3.
    is_number = re.fullmatch(r"[-+]?(\.\d+|\d+\.?\d*)([eE][-+]?\d+)?", text)
    return tags == {"tag:yaml.org,2002:str"} and not is_number


def _escaped(character: str) -> str:
    if character in _ESCAPES or character.isprintable():
        return _ESCAPES.get(character, character)
    code = ord(character)
    return f"\\u{code:04X}" if code <= 0xFFFF else f"\\U{code:08X}"


def _float(number: float) -> str:
    if not math.isfinite(number):
        return repr(number).replace("inf", ".inf").replace("nan", ".nan")
    text = repr(number)
    return text if "." in text else text.replace("e", ".0e")  # YAML 1.1 needs the point.
