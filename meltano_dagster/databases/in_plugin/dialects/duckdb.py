"""DuckDB."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ..database import Columns, DbApi, Keys, Rows, Scan, TableName, as_texts, batches, quoted
from ..keys import Column, Key

# It scans about so many rows in the time that it takes to look up one key.
_ROWS_SCANNED_PER_LOOKUP = 250
# For more than 2,048 rows it may scan after all.
_MOST_INDEXED_KEYS = 2000
_SCAN_MEGABYTES = 24
_MORE_MEMORY = (1, 4, 16, 64)


class DuckDb(DbApi):
    """DuckDB, which ignores the case of names."""

    def __init__(self, connection: Any, is_remote: bool = False) -> None:
        super().__init__(connection, "duckdb")
        self._is_remote = is_remote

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
        """Only `IN`, on a key of one column, uses its index.

        A join reads just the blocks whose ranges of values may hold the keys. `EXISTS` reads all.
        """
        sql, texts = self._select_distinct(table, columns, more), as_texts(keys)
        is_few = len(columns) == 1 and self.count(table) > _ROWS_SCANNED_PER_LOOKUP * len(keys)
        if not is_few or "\0" in "".join(texts[0]):  # No literal can hold a NUL.
            given, same = _given(columns)
            yield from self._run(f"{sql} JOIN {given} ON {same}", *_as_json(keys)).fetchall()
            return
        [column] = columns
        for some in batches(texts[0], _MOST_INDEXED_KEYS):
            literals = (text.replace("'", "''") for text in map(str, some))
            wanted = ", ".join(f"TRY_CAST('{each}' AS {column.type})" for each in literals)
            yield from self._run(f"{sql} WHERE {quoted(column.name)} IN ({wanted})").fetchall()

    def greatest(self, table: TableName, column: Column, likely: str) -> Any:
        """With a bound, it skips the blocks of older rows."""
        newer = f"{self._table(table)} WHERE {quoted(column.name)} >= TRY_CAST(? AS {column.type})"
        found = self._greatest(newer, column, likely)
        return super().greatest(table, column, likely) if found is None else found

    def rows(self, scan: Scan) -> Iterator[Key]:
        """It fills all the memory that it may have, so it gets more only if a scan runs out."""
        import duckdb

        if self._is_remote:
            yield from super().rows(scan)
            return
        least, done = _SCAN_MEGABYTES + len(scan.more), 0
        for factor in _MORE_MEMORY:
            # One thread reads the rows in the same order each time.
            self._run(f"SET threads = 1; SET memory_limit = '{least * factor}MB'")
            try:
                for row in islice(super().rows(scan), done, None):
                    done += 1
                    yield row
                return
            except duckdb.Error as error:
                if "Out of Memory" not in str(error) or factor == _MORE_MEMORY[-1]:
                    raise

    def _for_keys(self, sql: str, columns: Columns, keys: Keys) -> Any:
        given, same = _given(columns)
        return self._run(f"{sql} WHERE EXISTS (FROM {given} WHERE {same})", *_as_json(keys))

    def _value(self, column: Column) -> str:
        """As text where the driver would need pytz, or cut a time's digits."""
        name = quoted(column.name)
        if column.type.endswith("[]"):
            return f"to_json({name})::VARCHAR"
        return name if column.is_plain else f"{name}::VARCHAR"

    def _run(self, sql: str, *values: Any) -> Any:
        return self._connection.execute(sql, values)

    def _quoted(self, name: str) -> str:
        return quoted(name)

    def _table(self, table: TableName) -> str:
        return ".".join(quoted(part) for part in table if part)


def _given(columns: Columns) -> tuple[str, str]:
    """A subquery of the wanted keys, and the condition that a row has one of them."""
    given = ", ".join(
        f'TRY_CAST(unnest(from_json(?, \'["VARCHAR"]\')) AS {column.type}) AS "key {n}"'
        for n, column in enumerate(columns)
    )
    same = " AND ".join(f'{quoted(c.name)} = given."key {n}"' for n, c in enumerate(columns))
    return f"(SELECT {given}) AS given", same


def _as_json(keys: Keys) -> list[str]:
    """One value for each column, since DuckDB is slow to bind many."""
    return list(map(json.dumps, as_texts(keys)))
