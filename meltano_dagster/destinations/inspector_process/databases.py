"""The few questions that we put to a database, in each dialect. All of them only read."""

from __future__ import annotations

import datetime as dt
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from .keys import UTC, Column, Key, canonical

_FETCHED_ROWS = 10_000
_QUICK_TO_SCAN_ROWS = 5_000_000
# The other engines keep columns, and skip the blocks that cannot hold a key without any index.
_ROW_STORES = ("postgresql", "sqlite", "mysql", "mariadb", "mssql", "oracle")

Columns = Sequence[Column]
Keys = Sequence[Key]
Rows = Any
"""Whatever the driver iterates over."""


class TableName(NamedTuple):
    database: str | None
    schema: str | None
    name: str

    def __str__(self) -> str:
        return ".".join(filter(None, self))


class Database(ABC):
    """An open connection to a destination."""

    dialect: str

    @property
    def is_row_store(self) -> bool:
        return self.dialect in _ROW_STORES

    @property
    def is_tested(self) -> bool:
        """Whether our tests show how it spells names and times, so that a miss proves a loss."""
        return self.dialect in ("postgresql", "duckdb", "sqlite")

    def zones(self) -> list[dt.tzinfo | None]:
        """The zones to which a loader may move a time as it drops the offset."""
        return [UTC, None]

    def rest(self) -> None:
        """End any transaction, and so give up its locks on the tables that were read."""
        return

    def estimate(self, table: TableName) -> int | None:
        """About how many rows it has, where that takes no reading."""
        return None

    def indexes(self, table: TableName) -> Iterable[tuple[Sequence[str], bool]]:
        """The columns of each index, and whether it is unique."""
        return ()

    def is_indexed(self, table: TableName, columns: Columns) -> bool:
        key = {column.name for column in columns}
        return not self.is_row_store or any(
            set(names[: len(key)]) == key or (is_unique and names and key.issuperset(names))
            for names, is_unique in self.indexes(table)
        )

    def scan_for(self, table: TableName, columns: Columns, more: Columns, keys: Keys) -> Rows:
        """As `find`, for a table with no index on the key: it is read only once."""
        if len(keys) <= 100:
            return self.find(table, columns, more, keys)
        wanted = {canonical(columns, key).casefold() for key in keys}
        rows = self.keys(table, [*columns, *more], None)
        return (row for row in rows if canonical(columns, row).casefold() in wanted)

    @abstractmethod
    def columns(self, table: TableName) -> list[Column]:
        """A table's columns, or none at all if there is no such table."""

    @abstractmethod
    def count(self, table: TableName, most: int | None = None) -> int: ...

    @abstractmethod
    def find(self, table: TableName, columns: Columns, more: Columns, keys: Keys) -> Rows:
        """The rows that have these keys, each as its key and then its values in `more`."""

    @abstractmethod
    def keys(self, table: TableName, columns: Columns, unless: Column | None) -> Iterator[Key]:
        """The key of each row that has no value in `unless`, a few at a time."""

    @abstractmethod
    def close(self) -> None: ...


class DbApi(Database):
    """A driver's own connection, to a database with `information_schema`."""

    def __init__(self, connection: Any, dialect: str) -> None:
        self.dialect = dialect
        self._connection = connection

    def columns(self, table: TableName) -> list[Column]:
        rows = self._run(
            "SELECT column_name, data_type FROM information_schema.columns "
            "WHERE table_schema = %s AND table_name = %s",
            *(table.schema, table.name),
        )
        return [Column.of(*row) for row in rows.fetchall()]

    def count(self, table: TableName, most: int | None = None) -> int:
        rows = self._table(table)
        if most is not None:
            rows = f"(SELECT 1 AS one FROM {rows} LIMIT {most:d}) AS head"
        return int(self._run(f"SELECT count(*) FROM {rows}").fetchall()[0][0])

    def find(self, table: TableName, columns: Columns, more: Columns, keys: Keys) -> Rows:
        names, marks = self._names(columns), f"({', '.join(['%s'] * len(columns))})"
        selected = self._names([*columns, *more])
        for some in _batches(keys, 5000):
            wanted = f"({names}) IN ({', '.join([marks] * len(some))})"
            sql = f"SELECT DISTINCT {selected} FROM {self._table(table)} WHERE {wanted}"
            yield from self._run(sql, *(value for key in some for value in key)).fetchall()

    def keys(self, table: TableName, columns: Columns, unless: Column | None) -> Iterator[Key]:
        cursor = self._run(self._select_keys(table, columns, unless))
        while rows := cursor.fetchmany(_FETCHED_ROWS):
            yield from rows

    def close(self) -> None:
        self._connection.close()

    def _run(self, sql: str, *values: Any) -> Any:
        cursor = self._connection.cursor()
        cursor.execute(sql, values)
        return cursor

    def _select_keys(self, table: TableName, columns: Columns, unless: Column | None) -> str:
        where = f" WHERE {self._names([unless])} IS NULL" if unless else ""
        return f"SELECT {self._names(columns) or 1} FROM {self._table(table)}{where}"

    def _quoted(self, name: str) -> str:
        return _quoted(name).replace("%", "%%")

    def _names(self, columns: Columns) -> str:
        return ", ".join(self._quoted(column.name) for column in columns)

    def _table(self, table: TableName) -> str:
        return ".".join(self._quoted(part) for part in (table.schema, table.name) if part)


class Postgres(DbApi):
    """PostgreSQL, by `pg_catalog`: `information_schema` hides a table that we may not read."""

    def __init__(self, connection: Any, seconds: int) -> None:
        super().__init__(connection, "postgresql")
        self._seconds = seconds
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
        rows = self._run(
            "SELECT attname, format_type(atttypid, atttypmod) FROM pg_catalog.pg_attribute "
            "WHERE attrelid = to_regclass(%s) AND attnum > 0 AND NOT attisdropped",
            self._literal(table),
        )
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
        names, given = self._names([*columns, *more]), self._given(columns)
        rows = "OFFSET 0" if more else "LIMIT 1"  # Either keeps it from being planned as a join.
        row = ", ".join(f"given.k{number}" for number in range(len(columns)))
        stored = ", ".join(f"t.{self._quoted(column.name)}" for column in columns)
        sql = (
            f"SELECT found.* FROM ({given}) AS given, LATERAL (SELECT {names} "
            f"FROM {self._table(table)} AS t WHERE ({stored}) = ({row}) {rows}) AS found"
        )
        return self._run(sql, *_as_texts(keys)).fetchall()

    def scan_for(self, table: TableName, columns: Columns, more: Columns, keys: Keys) -> Rows:
        wanted = f"({self._names(columns)}) IN ({self._given(columns)})"
        names = self._names([*columns, *more])
        sql = f"SELECT DISTINCT {names} FROM {self._table(table)} WHERE {wanted}"
        return self._run(sql, *_as_texts(keys)).fetchall()

    def keys(self, table: TableName, columns: Columns, unless: Column | None) -> Iterator[Key]:
        self._run(f"DECLARE keys NO SCROLL CURSOR FOR {self._select_keys(table, columns, unless)}")
        while rows := self._run(f"FETCH {_FETCHED_ROWS} FROM keys").fetchall():
            yield from rows
        self._run("CLOSE keys")

    def _run(self, sql: str, *values: Any) -> Any:
        if not self._is_in_transaction:
            self._is_in_transaction = True
            # For this transaction only, as a pooler may pass the session on. Without row security,
            # a policy that would hide rows raises an error.
            super()._run(
                "SELECT set_config('transaction_read_only', 'on', true), "
                "set_config('row_security', 'off', true), "
                "set_config('statement_timeout', %s, true)",
                f"{self._seconds}s",
            )
        return super()._run(sql, *values)

    def _given(self, columns: Columns) -> str:
        types = (column.type.replace("%", "%%") for column in columns)
        return "SELECT " + ", ".join(
            f"unnest(%s::text[])::{name} AS k{number}" for number, name in enumerate(types)
        )

    def _literal(self, table: TableName) -> str:
        return self._table(table).replace("%%", "%")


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
        same = " AND ".join(f"t.{_quoted(c.name)} = given.k{n}" for n, c in enumerate(columns))
        names = [f"t.{_quoted(column.name)}" for column in columns]
        # It needs pytz to return a time with a zone as anything but text.
        names += [f"t.{_quoted(column.name)}::VARCHAR" for column in more]
        sql = (
            f"SELECT DISTINCT {', '.join(names)} "
            f"FROM {self._table(table)} AS t JOIN (SELECT {given}) AS given ON {same}"
        )
        return self._run(sql, *map(json.dumps, _as_texts(keys))).fetchall()

    def _run(self, sql: str, *values: Any) -> Any:
        return self._connection.execute(sql, values)

    def _quoted(self, name: str) -> str:
        return _quoted(name)

    def _table(self, table: TableName) -> str:
        return ".".join(_quoted(part) for part in table if part)


class Alchemy(Database):
    """Any database that SQLAlchemy has a dialect for. `engine` is the loader's own."""

    def __init__(self, engine: Any) -> None:
        import sqlalchemy

        self.dialect = engine.dialect.name
        self._sa: Any = sqlalchemy
        self._engine = engine
        self._connection = engine.connect()
        self._inspector = sqlalchemy.inspect(self._connection)

    def columns(self, table: TableName) -> list[Column]:
        name, schema = self._reflected(table)
        if not self._inspector.has_table(name, schema):
            return []
        columns = self._inspector.get_columns(name, schema)
        return [Column.of(column["name"], self._type_name(column["type"])) for column in columns]

    def count(self, table: TableName, most: int | None = None) -> int:
        sa = self._sa
        rows = self._table(table)
        if most is not None:
            one = sa.literal_column("1").label("one")
            rows = sa.select(one).select_from(rows).limit(most).subquery()
        return int(self._connection.execute(sa.select(sa.func.count()).select_from(rows)).scalar())

    def indexes(self, table: TableName) -> Iterable[tuple[Sequence[str], bool]]:
        name = self._reflected(table)
        yield self._inspector.get_pk_constraint(*name)["constrained_columns"], True
        for index in self._inspector.get_indexes(*name):
            yield index["column_names"], bool(index["unique"])
        with suppress(NotImplementedError):
            for constraint in self._inspector.get_unique_constraints(*name):
                yield constraint["column_names"], True

    def find(self, table: TableName, columns: Columns, more: Columns, keys: Keys) -> Rows:
        sa = self._sa
        selected = list(self._table(table, [*columns, *more]).c)
        fields = selected[: len(columns)]
        # Row stores take few values in one statement, and a warehouse is slow to start each.
        size = (500 if self.is_row_store else 10_000) // len(fields)
        for some in _batches(keys, size):
            if len(fields) == 1:
                wanted = fields[0].in_([sa.literal(key[0]) for key in some])
            else:  # Not every database has an IN for rows, or uses an index for it.
                each = (map(lambda field, v: field == sa.literal(v), fields, key) for key in some)
                wanted = sa.or_(*(sa.and_(*parts) for parts in each))
            yield from self._connection.execute(sa.select(*selected).where(wanted).distinct())

    def keys(self, table: TableName, columns: Columns, unless: Column | None) -> Iterator[Key]:
        sa = self._sa
        rows = self._table(table, [*columns, *filter(None, [unless])])
        fields = [rows.c[column.name] for column in columns] or [sa.literal_column("1")]
        query = sa.select(*fields).select_from(rows).execution_options(stream_results=True)
        yield from self._connection.execute(
            query.where(rows.c[unless.name].is_(None)) if unless else query
        )

    def rest(self) -> None:
        if transaction := self._connection.get_transaction():
            transaction.rollback()

    def close(self) -> None:
        self._connection.close()
        self._engine.dispose()

    def _reflected(self, table: TableName) -> tuple[str, str | None]:
        """A table's name and schema for SQLAlchemy, which has Snowflake's upper case in lower."""
        dialect = self._engine.dialect
        if not dialect.requires_name_normalize:
            return table.name, table.schema
        return dialect.normalize_name(table.name), dialect.normalize_name(table.schema)

    def _table(self, table: TableName, columns: Columns = ()) -> Any:
        name, schema = self._reflected(table)
        return self._sa.table(name, *(self._sa.column(c.name) for c in columns), schema=schema)

    def _type_name(self, column_type: Any) -> str:
        try:
            return str(column_type.compile(self._engine.dialect))
        except self._sa.exc.CompileError:  # SQLite lets a column have no type.
            return ""


class Absent(Database):
    """A DuckDB or SQLite file that does not exist, and that connecting to would create."""

    def __init__(self, dialect: str) -> None:
        self.dialect = dialect

    def columns(self, table: TableName) -> list[Column]:
        return []

    def count(self, table: TableName, most: int | None = None) -> int:
        return 0

    def find(self, table: TableName, columns: Columns, more: Columns, keys: Keys) -> Rows:
        return ()

    def keys(self, table: TableName, columns: Columns, unless: Column | None) -> Iterator[Key]:
        return iter(())

    def close(self) -> None:
        return


def _quoted(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))


def _batches(keys: Keys, size: int) -> Iterator[Keys]:
    return (keys[start : start + size] for start in range(0, len(keys), size))


def _as_texts(keys: Keys) -> list[list[str]]:
    """A list for each column, which the database casts to that column's type."""
    return [[str(key[number]) for key in keys] for number in range(len(keys[0]))]
