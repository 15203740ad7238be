"""Snowflake, where a login takes seconds and each statement a good part of one."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from ..database import Columns, DbApi, Keys, Rows, TableName, Wanted
from ..keys import Column, canonical

# A session that is idle for four hours expires.
_IDLE_SECONDS = 3 * 3600
_TABLES_AT_ONCE = 200


class Snowflake(DbApi):
    """One session for all the looks of a run."""

    keeps_session = True

    def __init__(self, log_in: Callable[[], Any]) -> None:
        super().__init__(log_in(), "snowflake")
        self._log_in = log_in
        self._used_at = time.time()
        self._schemas: dict[str | None, dict[str, list[Column]]] = {}
        self._counts: dict[TableName, int] = {}
        self._found: dict[TableName, set[str]] = {}

    def doubt(self, table: TableName) -> str | None:
        return None

    def columns(self, table: TableName) -> list[Column]:
        if table.schema not in self._schemas:
            rows = self._run(
                "SELECT table_name, column_name, data_type, numeric_scale "
                "FROM information_schema.columns WHERE table_schema = %s ORDER BY ordinal_position",
                table.schema,
            )
            tables = defaultdict(list)
            for table_name, name, type_name, scale in rows.fetchall():
                exact = {"NUMBER": f"NUMBER(38,{scale})", "FLOAT": "DOUBLE"}
                tables[table_name].append(Column.of(name, exact.get(type_name, type_name)))
            self._schemas[table.schema] = tables
        return self._schemas[table.schema][table.name]

    def prepare_for(self, wanted: Sequence[Wanted]) -> None:
        """Count the rows of many tables, and of some keys in each, in one statement."""
        for start in range(0, len(wanted), _TABLES_AT_ONCE):
            some = wanted[start : start + _TABLES_AT_ONCE]
            sql = " UNION ALL ".join(map(self._counting, range(len(some)), some))
            values = [value for each in some for key in each.keys for value in key]
            for number, rows, found in self._run(sql, *values).fetchall():
                table, columns, keys = some[number]
                texts = {canonical(columns, key) for key in keys}
                self._counts[table] = rows
                if found == len(texts):
                    self._found.setdefault(table, set()).update(texts)

    def count(self, table: TableName, most: int | None = None) -> int:
        if table not in self._counts:  # Snowflake knows this without reading the table.
            self._counts[table] = super().count(table)
        return self._counts[table]

    def find(self, table: TableName, columns: Columns, more: Columns, keys: Keys) -> Rows:
        found = self._found.get(table, set())
        if not more and all(canonical(columns, key) in found for key in keys):
            return keys
        return super().find(table, columns, more, keys)

    def close(self) -> None:
        for seen in (self._schemas, self._counts, self._found):
            seen.clear()
        if self._is_writing:
            self._is_writing = False
            self._connection.rollback()

    def _selected(self, columns: Columns, more: Columns) -> str:
        return ", ".join(map(self._value, [*columns, *more]))

    def _value(self, column: Column) -> str:
        name = self._quoted(column.name)
        return f"{name}::VARCHAR" if column.kind == "uuid" else name  # A type newer than drivers.

    def _counting(self, number: int, wanted: Wanted) -> str:
        table, columns, keys = wanted
        name, found = self._table(table), "0"
        if keys:
            rows = f"SELECT DISTINCT {self._names(columns)} FROM {name}"
            found = f"(SELECT count(*) FROM ({rows} WHERE {self._among(columns, keys)}))"
        return f"SELECT {number}, (SELECT count(*) FROM {name}), {found}"

    def _run(self, sql: str, *values: Any) -> Any:
        if time.time() - self._used_at > _IDLE_SECONDS:
            self._connection = self._log_in()
        self._used_at = time.time()
        # With no values, the connector would leave each `%%` as it is.
        return self._connection.cursor().execute(
            sql if values else sql % (), values, timeout=self.seconds or None
        )
