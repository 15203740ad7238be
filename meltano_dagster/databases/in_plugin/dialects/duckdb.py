"""DuckDB."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

from ..database import (
    Columns,
    DbApi,
    Keys,
    Rows,
    TableName,
    as_texts,
    quoted,
)
from ..keys import Column

_QUICK_TO_SCAN_ROWS = 5_000_000


class DuckDb(DbApi):
    """DuckDB, which ignores the case of names."""

    def __init__(self, connection: Any) -> None:
        super().__init__(connection, "duckdb")

    def tables(self) -> list[TableName]:
        sql = "SELECT database_name, schema_name, table_name FROM duckdb_tables()"
        return [TableName(*row) for row in self._run(sql).fetchall()]

    def columns(self, table: TableName) -> list[Column]:
        import duckdb

        try:
            rows = self._run(f"DESCRIBE {self._table(table)}").fetchall()
        except duckdb.CatalogException:
            return []
        return [Column.of(*row[:2]) for row in rows]

    def find(self, table: TableName, columns: Columns, more: Columns, keys: Keys) -> Rows:
        """Find the rows by a join. The keys go as JSON, since DuckDB is slow to bind values."""
        import duckdb

        if self.count(table) > _QUICK_TO_SCAN_ROWS:
            # By default it uses an index for 50 keys at most. Before 1.2 there is no such setting.
            with suppress(duckdb.CatalogException):
                self._run(f"SET dynamic_or_filter_threshold = {len(keys):d}")
        given = ", ".join(
            f"TRY_CAST(unnest(from_json(?, '[\"VARCHAR\"]')) AS {column.type}) AS k{number}"
            for number, column in enumerate(columns)
        )
        same = " AND ".join(f"t.{quoted(c.name)} = given.k{n}" for n, c in enumerate(columns))
        names = [f"t.{quoted(column.name)}" for column in columns]
        # It needs pytz to return a time with a zone as anything but text.
        names += [f"t.{quoted(column.name)}::VARCHAR" for column in more]
        sql = (
            f"SELECT DISTINCT {', '.join(names)} "
            f"FROM {self._table(table)} AS t JOIN (SELECT {given}) AS given ON {same}"
        )
        return self._run(sql, *map(json.dumps, as_texts(keys))).fetchall()

    def _run(self, sql: str, *values: Any) -> Any:
        return self._connection.execute(sql, values)

    def _quoted(self, name: str) -> str:
        return quoted(name)

    def _table(self, table: TableName) -> str:
        return ".".join(quoted(part) for part in table if part)
