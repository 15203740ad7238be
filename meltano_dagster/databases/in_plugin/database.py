"""The few questions that we put to a database, whatever its dialect. Only `erase` writes."""

from __future__ import annotations

import datetime as dt
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from .keys import UTC, CannotLookError, Column, Key, canonical

_FETCHED_ROWS = 10_000
_FETCHED_BYTES = 1_000_000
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


class Wanted(NamedTuple):
    """A table that will be asked about, and any keys that will be looked for in it."""

    table: TableName
    columns: Columns
    keys: Keys


class Scan(NamedTuple):
    """A reading of a whole table. Each row comes as its `key`, and then its values in `more`."""

    table: TableName
    key: Columns
    more: Columns
    unless: Column | None = None
    """Rows that have a value here are left out."""
    row_bytes: int = 0

    @property
    def rows_at_once(self) -> int:
        return max(min(_FETCHED_BYTES // max(self.row_bytes, 1), _FETCHED_ROWS), 1)


class Mark(NamedTuple):
    """The time at which a row was found to be deleted, and the column that takes it."""

    column: Column
    moment: str


class Database(ABC):
    """An open connection to a destination."""

    dialect: str
    seconds = 0
    """The time limit of a statement, or 0."""
    keeps_session = False
    """Whether `close` only forgets what was seen, so that it can be asked again."""

    @property
    def is_row_store(self) -> bool:
        return self.dialect in _ROW_STORES

    @property
    def is_tested(self) -> bool:
        """Whether our tests show how it spells names and times, so that a miss proves a loss."""
        return self.dialect in ("postgresql", "duckdb", "sqlite")

    def doubt(self, table: TableName) -> str | None:
        """Why rows that are not found in a table need not be lost."""
        return None if self.is_tested else f"no test of ours has run against {self.dialect}"

    def prepare_for(self, wanted: Sequence[Wanted]) -> None:
        """Hear what is about to be asked, so as to find all of it out at once."""
        return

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
        rows = self.rows(Scan(table, columns, more))
        return (row for row in rows if canonical(columns, row).casefold() in wanted)

    def greatest(self, table: TableName, column: Column, likely: str) -> Any:
        """The greatest value in a column, as `find` would give it. None if that is not known.

        It is `likely` to be no less than a value that is given as text.
        """
        return None

    def erase(self, table: TableName, columns: Columns, keys: Keys, mark: Mark | None) -> None:
        """Delete the rows that have these keys, or mark them. Nothing lasts before `commit`."""
        raise CannotLookError(f"rows cannot be changed in {self.dialect}")

    def commit(self) -> None:
        return

    @abstractmethod
    def columns(self, table: TableName) -> list[Column]:
        """A table's columns, or none at all if there is no such table."""

    @abstractmethod
    def count(self, table: TableName, most: int | None = None) -> int: ...

    @abstractmethod
    def find(self, table: TableName, columns: Columns, more: Columns, keys: Keys) -> Rows:
        """The rows that have these keys, each as its key and then its values in `more`.

        Those may come as text, and JSON and arrays must come as JSON text or as its values.
        """

    @abstractmethod
    def rows(self, scan: Scan) -> Iterator[Key]:
        """Each row, as `find` would give it."""

    @abstractmethod
    def close(self) -> None: ...


class DbApi(Database):
    """A driver's own connection, to a database with `information_schema`."""

    def __init__(self, connection: Any, dialect: str) -> None:
        self.dialect = dialect
        self._connection = connection
        self._is_writing = False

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
        sql = self._select_distinct(table, columns, more)
        for some in batches(keys, 5000):
            yield from self._for_keys(sql, columns, some).fetchall()

    def rows(self, scan: Scan) -> Iterator[Key]:
        cursor = self._run(self._select_rows(scan))
        while rows := cursor.fetchmany(scan.rows_at_once):
            yield from rows

    def greatest(self, table: TableName, column: Column, likely: str) -> Any:
        return self._greatest(self._table(table), column)

    def erase(self, table: TableName, columns: Columns, keys: Keys, mark: Mark | None) -> None:
        if not self._is_writing:
            self._begin()
        self._for_keys(self._erasing(table, mark), columns, keys)

    def commit(self) -> None:
        if self._is_writing:
            self._run("COMMIT")
            self._is_writing = False

    def close(self) -> None:
        self._connection.close()

    def _begin(self) -> None:
        """Open the transaction of `erase`, which some drivers would not do by themselves."""
        self._is_writing = True
        self._run("BEGIN")

    def _run(self, sql: str, *values: Any) -> Any:
        cursor = self._connection.cursor()
        cursor.execute(sql, values)
        return cursor

    def _for_keys(self, sql: str, columns: Columns, keys: Keys) -> Any:
        """Run a statement, which is given up to its WHERE, for the rows that have these keys."""
        values = (value for key in keys for value in key)
        return self._run(f"{sql} WHERE {self._among(columns, keys)}", *values)

    def _greatest(self, rows: str, column: Column, *values: Any) -> Any:
        name = self._quoted(column.name)
        sql = f"SELECT {self._value(column)} FROM (SELECT max({name}) AS {name} FROM {rows}) AS t"
        return self._run(sql, *values).fetchall()[0][0]

    def _select_distinct(self, table: TableName, columns: Columns, more: Columns) -> str:
        return f"SELECT DISTINCT {self._selected(columns, more)} FROM {self._table(table)}"

    def _select_rows(self, scan: Scan) -> str:
        selected = self._selected(scan.key, scan.more) or "1"
        where = f" WHERE {self._quoted(scan.unless.name)} IS NULL" if scan.unless else ""
        return f"SELECT {selected} FROM {self._table(scan.table)}{where}"

    def _selected(self, columns: Columns, more: Columns) -> str:
        return ", ".join([*(self._quoted(each.name) for each in columns), *map(self._value, more)])

    def _value(self, column: Column) -> str:
        """A column, in the form that its driver returns with nothing lost."""
        return self._quoted(column.name)

    def _among(self, columns: Columns, keys: Keys) -> str:
        marks = f"({', '.join(['%s'] * len(columns))})"
        return f"({self._names(columns)}) IN ({', '.join([marks] * len(keys))})"

    def _erasing(self, table: TableName, mark: Mark | None) -> str:
        if mark is None:
            return f"DELETE FROM {self._table(table)}"
        return f"UPDATE {self._table(table)} SET {self._names([mark.column])} = '{mark.moment}'"

    def _quoted(self, name: str) -> str:
        return quoted(name).replace("%", "%%")

    def _names(self, columns: Columns) -> str:
        return ", ".join(self._quoted(column.name) for column in columns)

    def _table(self, table: TableName) -> str:
        return ".".join(self._quoted(part) for part in (table.schema, table.name) if part)


class Absent(DbApi):
    """A DuckDB or SQLite file that does not exist, and that connecting to would create."""

    def __init__(self, dialect: str) -> None:
        super().__init__(None, dialect)

    def columns(self, table: TableName) -> list[Column]:
        """With none, nothing more is asked of a table."""
        return []

    def close(self) -> None:
        return


def quoted(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))


def batches(keys: Keys, size: int) -> Iterator[Keys]:
    return (keys[start : start + size] for start in range(0, len(keys), size))


def as_texts(keys: Keys) -> list[list[str]]:
    """A list for each column, which the database casts to that column's type."""
    return [[str(key[number]) for key in keys] for number in range(len(keys[0]))]
