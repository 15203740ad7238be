"""The requests for the values that a change in the log lacks, or has only as text."""

from __future__ import annotations

import importlib
import json
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from .database import quoted
from .dialects.postgres import COLUMN_TYPES
from .tap import Tap, as_json

Json = dict[str, Any]


def current_values(
    tap: Tap, catalog_file: str, sent_as: str, changes: list[Json], columns: list[str]
) -> list[dict[str, str] | None] | None:
    """For each change, these columns of the row that has its key now, or None if it is gone.

    Each value is the JSON that the tap would send, after its own `stream_maps`. A change is given
    as the JSON of its key's values. There is no answer if that is not a key of the table.
    """
    stream = _senders(tap, catalog_file)[sent_as]
    if not stream.primary_keys or _maps_its_key(stream, changes):
        return None
    found: list[dict[str, str] | None] = [None] * len(changes)
    for number, row in _rows(stream, changes):
        row.update(_sdc_deleted_at=None, _sdc_lsn=None)
        for message in stream._generate_record_messages(row):
            if message.stream == sent_as:
                record = message.record
                found[number] = {n: as_json(record[n]) for n in columns if n in record}
    return found


def values_of_texts(
    tap: Tap, catalog_file: str, sent_as: str, column: str, texts: list[str]
) -> list[str]:
    """The JSON that the tap would send of each value, had it read the table and not the log."""
    sa = importlib.import_module("sqlalchemy")
    stream = _senders(tap, catalog_file)[sent_as]
    query = sa.text(
        f"SELECT CAST(logged AS {_types(stream)[column]}) AS value "
        "FROM unnest(CAST(:texts AS text[])) WITH ORDINALITY AS given (logged, n) ORDER BY n"
    ).columns(value=_table(stream).c[column].type)
    return [as_json(value) for (value,) in _read(stream, query.bindparams(texts=texts))]


@cache
def _senders(tap: Tap, catalog_file: str) -> dict[str, Any]:
    """The selected streams, by each name under which the tap sends them."""
    streams = [each for each in tap.streams(catalog_file).values() if each.selected]
    return {each.stream_alias: stream for stream in streams for each in stream.stream_maps}


def _maps_its_key(stream: Any, changes: Sequence[Json]) -> bool:
    for name, rules in (stream.config.get("stream_maps") or {}).items():
        applies = isinstance(rules, dict) and fnmatchcase(
            stream.name, rules.get("__source__", name)
        )
        if applies and any(rules.get(key, key) != key for key in stream.primary_keys):
            return True
    return any(key not in change for change in changes for key in stream.primary_keys)


def _rows(stream: Any, changes: Sequence[Json]) -> Iterator[tuple[int, Json]]:
    """The row of each change that still has one, read as the tap reads a whole table."""
    sa = importlib.import_module("sqlalchemy")
    key, types = stream.primary_keys, _types(stream)
    keys = [
        {"n": number, **{f"k{i}": _literal(change[c], types[c]) for i, c in enumerate(key)}}
        for number, change in enumerate(changes)
    ]
    casts = ", ".join(f"CAST(k{i} AS {types[c]}) AS k{i}" for i, c in enumerate(key))
    texts = ", ".join(f"k{i} text" for i in range(len(key)))
    sql = f"SELECT n, {casts} FROM json_to_recordset(:keys) AS given (n int, {texts})"
    given = sa.text(sql).bindparams(keys=json.dumps(keys))
    given = given.columns(*map(sa.column, keys[0])).subquery()

    table = _table(stream)
    same = [table.c[column] == given.c[f"k{i}"] for i, column in enumerate(key)]
    for number, *values in _read(stream, sa.select(given.c.n, table).where(*same)):
        yield number, dict(zip(table.c.keys(), values))  # noqa: B905


def _read(stream: Any, query: Any) -> list[Any]:
    with stream.connector._connect() as connection:
        # A policy that hides a row then raises an error, and the row is not taken for deleted.
        connection.exec_driver_sql("SELECT set_config('row_security', 'off', true)").all()
        return list(connection.execute(query))


@cache
def _table(stream: Any) -> Any:
    columns = [*stream.get_selected_schema()["properties"], *stream.primary_keys]
    return stream.connector.get_table(stream.fully_qualified_name, column_names=columns)


@cache
def _types(stream: Any) -> dict[str, str]:
    """Each column's type, as it is written in a query of SQLAlchemy's, where a colon is special."""
    name = stream.fully_qualified_name
    table = f"{quoted(name.schema)}.{quoted(name.table)}"
    with stream.connector._connect() as connection:
        rows = connection.exec_driver_sql(COLUMN_TYPES, (table,))
        return {column: each.replace(":", "\\:") for column, each in rows}


def _literal(value: str, column_type: str) -> str:
    """A key's value, from its JSON, as PostgreSQL reads it. The log has bytes as bare hex."""
    text = json.loads(value) if value.startswith('"') else value
    return f"\\x{text}" if column_type == "bytea" else text
