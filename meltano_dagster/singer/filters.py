"""Filters that take something out of a block of Singer messages, and leave all else as it was."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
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
    changed = {}
    for number, message in messages_naming(block, set().union(*withheld.values())):
        if not (columns := withheld.get(str(message.get("stream")))):
            continue
        _remove_values(message.get("record"), columns)
        _remove_properties(message.get("schema"), columns, keeps_schema)
        try:
            changed[number] = dump_json(message).encode()
        except ValueError as error:
            raise ConfigurationError(
                f"The extractor sent a message out of which no column can be left: {error}."
            ) from None
    if not changed:
        return block
    return b"\n".join(changed.get(n, line) for n, line in enumerate(block.split(b"\n")))


def messages_naming(block: bytes, columns: set[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """The messages that may name one of these columns, each with the number of its line."""
    # JSON has several spellings of any other name, and all of them have a backslash.
    names = {c.split(".", n)[-1] for c in columns for n in range(c.count(".") + 1)}
    signs = {f'"{name}"'.encode(errors="replace") for name in names}
    if not all(re.fullmatch(r"[\w.]+", name, re.ASCII) for name in names):
        signs.add(b"\\")
    if not any(sign in block for sign in signs):
        return
    for number, line in enumerate(block.split(b"\n")):
        if any(sign in line for sign in signs):
            try:
                message = parse_json(line)
            except ValueError:
                raise ConfigurationError(
                    "The extractor sent a line that is not JSON, and may hold a column that must "
                    "be left out."
                ) from None
            if isinstance(message, dict):
                yield number, message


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
