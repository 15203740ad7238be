"""Completion: making each change from PostgreSQL's log a record like that of the table's row.

The log leaves a long value out of an update that does not change it, and a loader would then store
NULL. It also has JSON, arrays and infinite times as text, which the tap passes on as strings. And
the tap reads each of its decimals as a float.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Raw, Struct, field

from meltano_dagster.databases.process import CannotLookError
from meltano_dagster.databases.slots import LoggedTable
from meltano_dagster.databases.source import SourceConnection
from meltano_dagster.errors import PluginFailedError
from meltano_dagster.load.transfer.stages import Stage
from meltano_dagster.singer.block import Block, Message, Record
from meltano_dagster.singer.catalog import properties_of
from meltano_dagster.singer.exact_json import dump_json, parse_json
from meltano_dagster.singer.messages import key_of

# Each value that is fetched may be large, so only those of so many lines are in memory at once.
_LINES_AT_ONCE = 200
_SECONDS = 600
# What the tap reads from a table for a time that Python lacks. A loader may refuse the log's.
_NEAREST_TIMES = {
    ("date-time", b'"infinity"'): '"9999-12-31T23:59:59.999999+00:00"',
    ("date-time", b'"-infinity"'): '"0001-01-01T00:00:00+00:00"',
    ("date", b'"infinity"'): '"9999-12-31"',
    ("date", b'"-infinity"'): '"0001-01-01"',
    ("time", b'"24:00:00"'): '"00:00:00"',
}
_FRACTION = re.compile(rb"-?\d+[.eE]")


def is_change(record: Record) -> bool:
    """Whether a record comes from the log, and not from the first copy of its table."""
    return _has(record, "_sdc_lsn")


class Completion(Stage, Struct):
    """A stage that completes changes from the source, by their keys."""

    source: SourceConnection
    catalog_file: str
    tables: Mapping[str, LoggedTable]
    """By each name under which a log-based stream is sent."""
    _columns: dict[str, frozenset[str]] = field(default_factory=dict)
    _formats: dict[str, dict[str, str]] = field(default_factory=dict)
    _keys: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def passed(self, block: Block) -> Iterable[Block]:
        records = [self._record_to_complete(message) for message in block.messages]
        if not any(records):
            yield block
            return
        for start in range(0, len(records), _LINES_AT_ONCE):
            lines = block.lines[start : start + _LINES_AT_ONCE]
            by_stream: dict[str, dict[int, Record]] = defaultdict(dict)
            for number, record in enumerate(records[start : start + _LINES_AT_ONCE]):
                if record:
                    by_stream[block.messages[start + number].stream][number] = record
            for stream, incomplete in by_stream.items():
                for number, values in self._values_for(stream, incomplete).items():
                    lines[number] = b"" if values is None else _with(lines[number], values)
            yield Block(b"".join(lines))

    def _record_to_complete(self, message: Message) -> Record | None:
        stream, record = message.stream, message.record
        if stream not in self.tables:
            return None
        if message.kind == "SCHEMA":
            columns = properties_of(parse_json(bytes(message.schema)))
            self._columns[stream] = frozenset(c for c, _ in columns if not c.startswith("_sdc_"))
            self._formats[stream] = {c: each["format"] for c, each in columns if "format" in each}
            self._keys[stream] = key_of(message.key_properties)
        flaws = (self._lacking, self._texts, self._rounded, self._nearest_times)
        return record if record and any(flaw(stream, record) for flaw in flaws) else None

    def _lacking(self, stream: str, record: Record) -> frozenset[str]:
        if _has(record, "_sdc_deleted_at"):
            return frozenset()
        return self._columns[stream].difference(record)

    def _texts(self, stream: str, record: Record) -> list[str]:
        columns = self.tables[stream].logged_as_text if is_change(record) else ()
        return [name for name in columns if bytes(record.get(name, b"")).startswith(b'"')]

    def _rounded(self, stream: str, record: Record) -> list[str]:
        columns = self.tables[stream].long_decimals if is_change(record) else ()
        return [name for name in columns if _FRACTION.match(bytes(record.get(name, b"")))]

    def _is_damaged(self, stream: str, record: Record) -> bool:
        """Whether it lacks a value, or has a decimal that fills all the digits of a float."""
        floats = (float(bytes(record[name])) for name in self._rounded(stream, record))
        return bool(self._lacking(stream, record)) or any(float(f"{x:.15g}") != x for x in floats)

    def _nearest_times(self, stream: str, record: Record) -> dict[str, str]:
        logged = {c: (kind, bytes(record.get(c, b""))) for c, kind in self._formats[stream].items()}
        return {c: _NEAREST_TIMES[time] for c, time in logged.items() if time in _NEAREST_TIMES}

    def _values_for(
        self, stream: str, records: Mapping[int, Record]
    ) -> Mapping[int, dict[str, str] | None]:
        """The JSON to put into each record, by column.

        None for a change whose row is gone: the log has its delete, and until then the table keeps
        the row as it was.
        """
        values: dict[int, dict[str, str] | None] = {}
        typed, rows = self._typed(stream, records), self._rows(stream, records)
        for number, record in records.items():
            lacking, row = self._lacking(stream, record), rows.get(number)
            if row is None:
                values[number] = None if lacking else typed[number]
                continue
            # A number that has changed again since then comes with a later change.
            exact = [n for n in self._rounded(stream, record) if _is_alike(row.get(n), record[n])]
            values[number] = typed[number] | {n: row[n] for n in (*lacking, *exact) if n in row}
        return values

    def _typed(self, stream: str, records: Mapping[int, Record]) -> dict[int, dict[str, str]]:
        """For each record, the JSON of the values that the log has only as text."""
        values = {number: self._nearest_times(stream, each) for number, each in records.items()}
        texts: dict[str, dict[int, str]] = defaultdict(dict)
        for number, record in records.items():
            for column in self._texts(stream, record):
                texts[column][number] = parse_json(bytes(record[column]))
        for column, logged in texts.items():
            answers = self._ask("values_of_texts", stream, column, list(logged.values()))
            for number, value in zip(logged, answers, strict=True):
                values[number][column] = value
        return values

    def _rows(self, stream: str, records: Mapping[int, Record]) -> dict[int, dict[str, str] | None]:
        """What the table now has in the columns that these records lack, or have rounded."""
        key, keys, columns = self._keys[stream], {}, set[str]()
        for number, record in records.items():
            if wanted := self._lacking(stream, record).union(self._rounded(stream, record)):
                keys[number] = {c: bytes(record[c]).decode() for c in key if c in record}
                columns |= wanted
        if not keys:
            return {}
        rows = self._ask("current_values", stream, list(keys.values()), sorted(columns))
        if rows is None and any(self._is_damaged(stream, each) for each in records.values()):
            raise PluginFailedError(
                f"A change of '{stream}' lacks a long value or the last digits of a decimal, and "
                "has no key of the table by which to read that value.",
                "Give the table a primary key. If the extractor's own `stream_maps` changes it, "
                "move that rule to a mapper.",
                code="change-without-key",
            )
        return dict(zip(keys, rows or (), strict=False))

    def _ask(self, request: str, stream: str, *arguments: Any) -> Any:
        try:
            return self.source.ask(request, self.catalog_file, stream, *arguments, seconds=_SECONDS)
        except CannotLookError as error:
            raise PluginFailedError(
                f"A change of '{stream}' was not completed from the source, because {error}.",
                "If that repeats, `resync` the stream.",
                code="change-not-completed",
            ) from None


def _has(record: Record, column: str) -> bool:
    return bytes(record.get(column, b"null")) != b"null"


def _is_alike(exact: str | None, rounded: Raw) -> bool:
    """Whether a value's JSON is a number that rounds to the same float as another."""
    return bool(exact and _FRACTION.match(exact.encode()) and float(exact) == float(bytes(rounded)))


def _with(line: bytes, values: Mapping[str, str]) -> bytes:
    message = parse_json(line)
    message["record"].update({name: parse_json(value) for name, value in values.items()})
    return f"{dump_json(message)}\n".encode()
