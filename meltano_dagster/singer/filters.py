"""Filters that take something out of a block of Singer messages, and leave all else as it was."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from typing import Any

import msgspec

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.singer.block import Block
from meltano_dagster.singer.catalog import properties_of
from meltano_dagster.singer.exact_json import dump_json, parse_json
from meltano_dagster.singer.messages import RECORD_PREFIX, parse_message

# Searching a block for more names than this costs more than decoding its records.
_MOST_SIGNS = 32
_MOST_KEYS = 2**14
# It leaves an object's values as bytes.
_SHALLOW = msgspec.json.Decoder(dict[str, msgspec.Raw])


class Columns:
    """Some columns of one stream.

    `names` may be properties, such as `profile.phone`. `globs` match a record's own keys, but
    none of those in `kept`.
    """

    def __init__(
        self, names: Iterable[str], globs: Iterable[str] = (), kept: Collection[str] = ()
    ) -> None:
        self.names, globs = frozenset(names), tuple(globs)
        self.signs = _signs(self.names) | set(map(_sign_of_glob, globs))
        self._are_nested = any("." in name for name in self.names)

        @lru_cache(_MOST_KEYS)
        def has_key(key: str) -> bool:
            is_matched = key not in kept and any(fnmatchcase(key, glob) for glob in globs)
            return is_matched or key in self.names

        self._has_key = has_key

    def out_of_record(self, line: bytes) -> bytes | None:
        """A RECORD less these, without its values decoded, or None if that cannot be done."""
        if self._are_nested:
            return None
        try:
            message = _SHALLOW.decode(line)
            record = _SHALLOW.decode(message["record"])
        except (ValueError, KeyError, RecursionError):
            return None
        if not (found := list(filter(self._has_key, record))):
            return line
        for key in found:
            del record[key]
        return msgspec.json.encode({**message, "record": record})

    def out_of_message(self, line: bytes, *, keeps_schema: bool) -> bytes:
        message = _parsed(line)
        record = message.get("record")
        names = self.names.union(filter(self._has_key, record if isinstance(record, dict) else ()))
        _remove_properties(message.get("schema"), names, keeps_schema)
        if not (_remove_values(record, names) or "schema" in message):
            return line
        try:
            return dump_json(message).encode()
        except ValueError as error:
            raise ConfigurationError(
                f"The extractor sent a message out of which no column can be left: {error}."
            ) from None


class ColumnFilter:
    """The filter that takes some columns out of each stream's messages.

    With `keeps_schema`, a schema still lists them, though no longer as required.
    """

    def __init__(self, *, keeps_schema: bool = False) -> None:
        self.withheld: dict[str, Columns] = {}
        self._keeps_schema = keeps_schema
        self._signs: set[bytes] = set()

    def withhold(self, stream: str, columns: Columns) -> None:
        self.withheld[stream] = columns
        self._signs |= columns.signs

    def passed(self, block: Block) -> Block:
        data = block.data
        if not _may_have_any(self._signs, data):
            return block
        is_suspect = cache(lambda columns: _may_have_any(columns.signs, data))
        lines = data.split(b"\n")
        for number, line in enumerate(lines):
            # This is quicker than `block.messages`, which would be of no use once a line changes.
            record = RECORD_PREFIX.match(line)
            stream = record[1].decode(errors="replace") if record else self._stream_of(line)
            columns = self.withheld.get(stream)
            if not (columns and is_suspect(columns)):
                continue
            shorter = columns.out_of_record(line) if record else None
            if shorter:
                lines[number] = shorter
            elif _may_have_any(columns.signs, line):
                lines[number] = columns.out_of_message(line, keeps_schema=self._keeps_schema)
        return Block(b"\n".join(lines))

    def _stream_of(self, line: bytes) -> str:
        kind, message = parse_message(line)
        if not kind and line.strip() and any(sign in line for sign in self._signs):
            message = _parsed(line)
        return str(message.get("stream"))


def _signs(columns: Collection[str]) -> set[bytes]:
    """The bytes of which a line that names one of these columns has some."""
    names = {c.split(".", n)[-1] for c in columns for n in range(c.count(".") + 1)}
    signs = {f'"{name}"'.encode(errors="replace") for name in names}
    # JSON has several spellings of any other name, and all of them have a backslash.
    if not all(re.fullmatch(r"[\w.]+", name, re.ASCII) for name in names):
        signs.add(b"\\")
    return signs


def _sign_of_glob(glob: str) -> bytes:
    words: list[str] = re.findall(r"\w+", glob.partition("[")[0], re.ASCII)
    return max(words, key=len, default="").encode()


def _may_have_any(signs: Collection[bytes], data: bytes) -> bool:
    return len(signs) > _MOST_SIGNS or any(sign in data for sign in signs)


def _parsed(line: bytes) -> dict[str, Any]:
    try:
        message = parse_json(line)
    except ValueError:
        raise ConfigurationError(
            "The extractor sent a line that is not JSON, and may hold a column that must be left "
            "out."
        ) from None
    return message if isinstance(message, dict) else {}


def _remove_values(value: Any, columns: Collection[str], path: str = "") -> int:
    """Remove columns, which may be properties such as `profile.phone`, and say how many."""
    if isinstance(value, list):
        return sum(_remove_values(item, columns, path) for item in value)
    removed = 0
    for name in list(value) if isinstance(value, dict) else ():
        if path + name in columns:
            del value[name]
            removed += 1
        elif isinstance(value[name], dict | list):
            removed += _remove_values(value[name], columns, f"{path}{name}.")
    return removed


def _remove_properties(schema: Any, columns: Collection[str], keeps: bool, path: str = "") -> None:
    for name, child in list(properties_of(schema)):
        if path + name in columns:
            if not keeps:
                del schema["properties"][name]
            if isinstance(required := schema.get("required"), list):
                schema["required"] = [each for each in required if each != name]
        else:
            _remove_properties(child.get("items", child), columns, keeps, f"{path}{name}.")
