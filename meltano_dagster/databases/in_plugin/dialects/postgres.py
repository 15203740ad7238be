"""PostgreSQL."""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from ..database import Columns, DbApi, Keys, Rows, Scan, TableName, as_texts
from ..keys import UTC, Column, Key

COLUMN_TYPES = (
    "SELECT attname::text, format_type(atttypid, atttypmod) FROM pg_catalog.pg_attribute "
    "WHERE attrelid = to_regclass(%s) AND attnum > 0 AND NOT attisdropped"
)


class Postgres(DbApi):
    """PostgreSQL, by `pg_catalog`: `information_schema` hides a table that we may not read."""

    def __init__(self, connection: Any) -> None:
        super().__init__(connection, "postgresql")
        self._is_in_transaction = False

    def rest(self) -> None:
        self._connection.rollback()
        self._is_in_transaction = False

    def zones(self) -> list[dt.tzinfo | None]:
        sql = "SELECT current_setting('TimeZone'), extract(timezone FROM now())::int"
        [(name, seconds)] = self._run(sql).fetchall()
        zone: dt.tzinfo = dt.timezone(dt.timedelta(seconds=seconds))  # For one such as `UTC+3`.
        with suppress(ImportError, LookupError, ValueError):
            from zoneinfo import ZoneInfo

            zone = UTC if name.endswith("UTC") else ZoneInfo(name)
        return list(dict.fromkeys([zone, *super().zones()]))

    def columns(self, table: TableName) -> list[Column]:
        rows = self._run(COLUMN_TYPES, self._literal(table))
        return [Column.of(*row) for row in rows.fetchall()]

    def estimate(self, table: TableName) -> int:
        [(plan,)] = self._run(f"EXPLAIN (FORMAT JSON) SELECT FROM {self._table(table)}").fetchall()
        return int(plan[0]["Plan"]["Plan Rows"])

    def indexes(self, table: TableName) -> Iterable[tuple[Sequence[str], bool]]:
        rows = self._run(
            "SELECT array(SELECT attname::text FROM unnest(indkey) WITH ORDINALITY AS k (n, place) "
            "LEFT JOIN pg_catalog.pg_attribute ON attrelid = indrelid AND attnum = n "
            "ORDER BY place), indisunique FROM pg_catalog.pg_index "
            "JOIN pg_catalog.pg_class AS c ON c.oid = indexrelid "
            "JOIN pg_catalog.pg_am AS a ON a.oid = relam AND amname IN ('btree', 'hash') "
            "WHERE indrelid = to_regclass(%s) AND indisvalid AND indpred IS NULL",
            self._literal(table),
        )
        return list(rows.fetchall())

    def find(self, table: TableName, columns: Columns, more: Columns, keys: Keys) -> Rows:
        """Find the rows by one probe of the index for each key, whatever the statistics say."""
        # Under a LIMIT, the planner would bet on meeting a key early if the index is not unique.
        self._run("SET LOCAL enable_seqscan = off")
        names, given = self._selected(columns, more), self._given(columns)
        rows = "OFFSET 0" if more else "LIMIT 1"  # Either keeps it from being planned as a join.
        row = ", ".join(f"given.k{number}" for number in range(len(columns)))
        stored = ", ".join(f"t.{self._quoted(column.name)}" for column in columns)
        sql = (
            f"SELECT found.* FROM ({given}) AS given, LATERAL (SELECT {names} "
            f"FROM {self._table(table)} AS t WHERE ({stored}) = ({row}) {rows}) AS found"
        )
        return self._run(sql, *as_texts(keys)).fetchall()

    def scan_for(self, table: TableName, columns: Columns, more: Columns, keys: Keys) -> Rows:
        return self._for_keys(self._select_distinct(table, columns, more), columns, keys).fetchall()

    def rows(self, scan: Scan) -> Iterator[Key]:
        self._run(f"DECLARE whole NO SCROLL CURSOR FOR {self._select_rows(scan)}")
        while rows := self._run(f"FETCH {scan.rows_at_once} FROM whole").fetchall():
            yield from rows
        self._run("CLOSE whole")

    def commit(self) -> None:
        self._connection.commit()
        self._is_in_transaction = self._is_writing = False

    def _begin(self) -> None:
        self.rest()  # A transaction that has read cannot be made one that writes.
        self._is_writing = True

    def _for_keys(self, sql: str, columns: Columns, keys: Keys) -> Any:
        wanted = f"({self._names(columns)}) IN ({self._given(columns)})"
        return self._run(f"{sql} WHERE {wanted}", *as_texts(keys))

    def _value(self, column: Column) -> str:
        """As text where the driver would read JSON's numbers as floats, or fail on a far date."""
        name = self._quoted(column.name)
        if column.type.endswith("[]"):
            return f"to_json({name})::text"
        return name if column.is_plain else f"{name}::text"

    def _run(self, sql: str, *values: Any) -> Any:
        if not self._is_in_transaction:
            self._is_in_transaction = True
            # For this transaction only, as a pooler may pass the session on. Without row security,
            # a policy that would hide rows raises an error.
            super()._run(
                "SELECT set_config('transaction_read_only', %s, true), "
                "set_config('extra_float_digits', '3', true), "
                "set_config('datestyle', 'ISO', true), "
                "set_config('row_security', 'off', true), "
                "set_config('statement_timeout', %s, true)",
                "off" if self._is_writing else "on",
                f"{self.seconds}s",
            )
        return super()._run(sql, *values)

    def _given(self, columns: Columns) -> str:
        types = (column.type.replace("%", "%%") for column in columns)
        return "SELECT " + ", ".join(
            f"unnest(%s::text[])::{name} AS k{number}" for number, name in enumerate(types)
        )

    def _literal(self, table: TableName) -> str:
        return self._table(table).replace("%%", "%")
