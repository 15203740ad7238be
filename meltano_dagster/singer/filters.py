"""Filters that take something out of a block of Singer messages, and leave all else as it was."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache
from io import BytesIO
from typing import Any

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.singer.catalog import properties_of
from meltano_dagster.singer.exact_json import dump_json, parse_json
from meltano_dagster.singer.messages import RECORD_PREFIX, parse_message


def without_activations(block: bytes) -> bytes:
    """Whole lines, less each ACTIVATE_VERSION, on which a loader deletes its other rows."""
    return b"".join(
        line
        for line in BytesIO(block)
        if RECORD_PREFIX.match(line) or parse_message(line)[0] != "ACTIVATE_VERSION"
    )


def without_columns(
    block: bytes, withheld: Mapping[str, frozenset[str]], *, keeps_schema: bool = False
) -> bytes:
    """Whole lines, less some columns of each stream.

    With `keeps_schema`, the schema still lists them, though no longer as required.
    """
    signs = _signs(set().union(*withheld.values()))
    if not any(sign in block for sign in signs):
        return block
    lines, remove = block.split(b"\n"), _quick_remover()
    for number, line in enumerate(lines):
        if record := RECORD_PREFIX.match(line):
            columns = withheld.get(record[1].decode(errors="replace"))
            if shorter := remove(line, columns) if columns else line:
                lines[number] = shorter
                continue
        if any(sign in line for sign in signs):
            lines[number] = _without(line, withheld, keeps_schema)
    return b"\n".join(lines)


@cache
def _quick_remover() -> Callable[[bytes, frozenset[str]], bytes | None]:
    """What takes columns out of a RECORD without decoding its values, or gives None if it can't."""
    import msgspec  # Slow to import.

    decode = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
    are_nested = cache(lambda columns: any("." in column for column in columns))

    def remove(line: bytes, columns: frozenset[str]) -> bytes | None:
        if are_nested(columns):
            return None
        try:
            message = decode(line)
            record = decode(message["record"])
        except (ValueError, KeyError, RecursionError):
            return None
        for column in columns:
            record.pop(column, None)
        return msgspec.json.encode({**message, "record": record})

    return remove


def _without(line: bytes, withheld: Mapping[str, frozenset[str]], keeps_schema: bool) -> bytes:
    message = _parsed(line)
    if not (columns := withheld.get(str(message.get("stream")))):
        return line
    _remove_values(message.get("record"), columns)
    _remove_properties(message.get("schema"), columns, keeps_schema)
    try:
        return dump_json(message).encode()
    except ValueError as error:
        raise ConfigurationError(
            f"The extractor sent a message out of which no column can be left: {error}."
        ) from None


def messages_naming(block: bytes, columns: set[str]) -> Iterator[dict[str, Any]]:
    """The messages that may name one of these columns."""
    signs = _signs(columns)
    for line in BytesIO(block) if any(sign in block for sign in signs) else ():
        if any(sign in line for sign in signs):
            yield _parsed(line)


def _signs(columns: set[str]) -> set[bytes]:
    """The bytes of which a line that names one of these columns has some."""
    names = {c.split(".", n)[-1] for c in columns for n in range(c.count(".") + 1)}
    signs = {f'"{name}"'.encode(errors="replace") for name in names}
    # JSON has several spellings of any other name, and all of them have a backslash.
    if not all(re.fullmatch(r"[\w.]+", name, re.ASCII) for name in names):
        signs.add(b"\\")
    return signs


def _parsed(line: bytes) -> dict[str, Any]:
    try:
        message = parse_json(line)
    except ValueError:
        raise ConfigurationError(
            "The extractor sent a line that is not JSON, and may hold a column that must be left "
            "out."
        ) from None
    return message if isinstance(message, dict) else {}


def _remove_values(value: Any, columns: Collection[str], path: str = "") -> None:
    """Remove columns, which may be properties such as `profile.phone`, in a list too."""
    for item in value if isinstance(value, list) else ():
        _remove_values(item, columns, path)
    for name in list(value) if isinstance(value, dict) else ():
        if path + name in columns:
            del value[name]
        elif isinstance(value[name], dict | list):
            _remove_values(value[name], columns, f"{path}{name}.")


def _remove_properties(schema: Any, columns: Collection[str], keeps: bool, path: str = "") -> None:
    for name, child in list(properties_of(schema)):
        if path + name in columns:
            if not keeps:
                del schema["properties"][name]
            if isinstance(required := schema.get("required"), list):
                schema["required"] = [each for each in required if each != name]
        else:
            _remove_properties(child.get("items", child), columns, keeps, f"{path}{name}.")
