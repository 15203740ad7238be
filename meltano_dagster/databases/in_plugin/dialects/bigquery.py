"""BigQuery, where a table's metadata is free, and a query is billed for the columns it reads."""

from __future__ import annotations

import datetime as dt
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from ..database import Columns, Database, Keys, Rows, Scan, TableName
from ..keys import CannotLookError, Column, Key

IN_DATA = "text in the column data"
"""The type of a property that has no column of its own, since the whole record is kept as JSON."""

# For each type that a table's metadata names, one that `Column` reads rightly, and the one in SQL.
_TYPES = {
    "INTEGER": ("bigint", "INT64"),
    "FLOAT": ("double", "FLOAT64"),
    "NUMERIC": ("numeric(38,9)", "NUMERIC"),
    "BOOLEAN": ("boolean", "BOOL"),
    "TIMESTAMP": ("timestamp with time zone", "TIMESTAMP"),
}
_IN_SQL = dict(_TYPES.values()) | {IN_DATA: "STRING"}
_LEAST_BILLED_BYTES = 10 * 2**20
# The loader partitions and clusters its tables by this, so their newest rows are cheap to read.
_BATCHED_AT = "_sdc_batched_at"
_RECENT = dt.timedelta(days=2)


class BigQuery(Database):
    """A client of the loader's. The queries of each table may bill `most_bytes` between them."""

    dialect = "bigquery"
    keeps_session = True

    def __init__(self, client: Any, most_bytes: int) -> None:
        self._client = client
        self._most_bytes = most_bytes
        self._billed: Counter[TableName] = Counter()
        self._tables: dict[TableName, Any] = {}

    def doubt(self, table: TableName) -> str | None:
        metadata = self._metadata(table)
        is_buffered = metadata is not None and metadata.streaming_buffer is not None
        return "they may still be in its streaming buffer" if is_buffered else None

    def columns(self, table: TableName) -> list[Column]:
        metadata = self._metadata(table)
        return (
            [Column.of(each.name, _type_of(each)) for each in metadata.schema] if metadata else []
        )

    def count(self, table: TableName, most: int | None = None) -> int:
        metadata = self._metadata(table)
        if most == 1 and (metadata.num_rows or metadata.streaming_buffer):
            return 1
        # The metadata leaves out rows that were streamed lately, and this reads no column.
        [(rows,)] = self._query(table, f"SELECT count(*) FROM {_table(table)}")
        return int(rows)

    def find(self, table: TableName, columns: Columns, more: Columns, keys: Keys) -> Rows:
        """Look among the newest rows, and among all only if some key is not there."""
        given = ", ".join(map(_given, range(len(columns)), columns))
        same = " AND ".join(f"{_value(each)} = given.k{n}" for n, each in enumerate(columns))
        sql = (
            f"SELECT DISTINCT {_selected([*columns, *more])} FROM {_table(table)} AS t "
            f"JOIN (SELECT {given} FROM UNNEST(@keys) AS wanted) AS given ON {same}"
        )
        texts = list({json.dumps(list(map(str, key))) for key in keys})
        metadata = self._metadata(table)
        if any(each.name == _BATCHED_AT for each in metadata.schema):
            recent = f"t.{_BATCHED_AT} >= TIMESTAMP '{metadata.modified - _RECENT:%Y-%m-%d}'"
            rows = list(self._query(table, f"{sql} WHERE {recent}", texts))
            if len({row[: len(columns)] for row in rows}) == len(texts):
                return rows
        return self._query(table, sql, texts)

    def rows(self, scan: Scan) -> Iterator[Key]:
        selected = _selected([*scan.key, *scan.more]) or "1"
        where = f" WHERE {_value(scan.unless)} IS NULL" if scan.unless else ""
        sql = f"SELECT {selected} FROM {_table(scan.table)} AS t{where}"
        return self._query(scan.table, sql, page_size=scan.rows_at_once)

    def close(self) -> None:
        self._tables.clear()

    def _metadata(self, table: TableName) -> Any:
        from google.api_core.exceptions import NotFound

        if table not in self._tables:
            try:
                self._tables[table] = self._client.get_table(str(table))
            except NotFound:
                self._tables[table] = None
        return self._tables[table]

    def _query(
        self, table: TableName, sql: str, keys: Sequence[str] = (), page_size: int | None = None
    ) -> Iterator[Key]:
        from google.api_core.exceptions import GoogleAPICallError
        from google.cloud.bigquery import ArrayQueryParameter, QueryJobConfig

        too_dear = CannotLookError(
            f"the look at {table} would bill over {self._most_bytes:,} bytes, "
            "the loader's `look_bytes`"
        )
        bytes_left = self._most_bytes - self._billed[table]
        if bytes_left < _LEAST_BILLED_BYTES:
            raise too_dear
        config = QueryJobConfig(maximum_bytes_billed=bytes_left)
        if keys:
            config.query_parameters = [ArrayQueryParameter("keys", "STRING", keys)]
        try:
            job = self._client.query(sql, job_config=config)
            rows = job.result(page_size=page_size, timeout=self.seconds or None)
        except GoogleAPICallError as error:
            if any(each.get("reason") == "bytesBilledLimitExceeded" for each in error.errors):
                raise too_dear from None
            raise
        self._billed[table] += job.total_bytes_billed or 0
        return (row.values() for row in rows)


def _type_of(field: Any) -> str:
    if field.mode == "REPEATED":  # It keeps no NULL, so its values are not compared.
        return f"ARRAY<{field.field_type}>"
    return str(_TYPES[field.field_type][0] if field.field_type in _TYPES else field.field_type)


def _given(number: int, column: Column) -> str:
    """One part of a wanted key, which is a JSON list of texts, in its column's type."""
    sql_type = _IN_SQL.get(column.type, column.type)
    return f"SAFE_CAST(JSON_VALUE(wanted, '$[{number}]') AS {sql_type}) AS k{number}"


def _selected(columns: Columns) -> str:
    return ", ".join(f"{_value(each)} AS c{number}" for number, each in enumerate(columns))


def _value(column: Column) -> str:
    if column.type == IN_DATA:
        inner = f"t.data[{json.dumps(column.name, ensure_ascii=False)}]"
        return f"COALESCE(JSON_VALUE({inner}), NULLIF(TO_JSON_STRING({inner}), 'null'))"
    value = f"t.{_quoted(column.name)}"
    return f"NULLIF(TO_JSON_STRING({value}), 'null')" if column.is_document else value


def _table(table: TableName) -> str:
    return _quoted(str(table))


def _quoted(name: str) -> str:
    return "`{}`".format(name.replace("\\", "\\\\").replace("`", "\\`"))
