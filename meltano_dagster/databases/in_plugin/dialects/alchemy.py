"""Any database that SQLAlchemy has a dialect for."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from ..database import Columns, Database, Keys, Mark, Rows, Scan, TableName, batches
from ..keys import Column, Key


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
        rows = self._table(table, [*columns, *more])
        query = self._sa.select(*(rows.c[each.name] for each in [*columns, *more])).distinct()
        for wanted in self._conditions(rows, columns, keys):
            yield from self._connection.execute(query.where(wanted))

    def rows(self, scan: Scan) -> Iterator[Key]:
        sa, columns = self._sa, [*scan.key, *scan.more]
        rows = self._table(scan.table, [*columns, scan.unless] if scan.unless else columns)
        fields = [rows.c[each.name] for each in columns] or [sa.literal_column("1")]
        query = sa.select(*fields).select_from(rows)
        query = query.execution_options(stream_results=True, max_row_buffer=scan.rows_at_once)
        if scan.unless:
            query = query.where(rows.c[scan.unless.name].is_(None))
        yield from map(tuple, self._connection.execute(query))

    def erase(self, table: TableName, columns: Columns, keys: Keys, mark: Mark | None) -> None:
        # Another may ignore case, and take a key that was only respelt for one that is gone.
        if self.dialect not in ("sqlite", "duckdb", "snowflake"):
            super().erase(table, columns, keys, mark)
        if not self._connection.in_transaction():
            self._connection.begin()  # Before 2.0, SQLAlchemy would commit each statement.
        rows = self._table(table, [*columns, mark.column] if mark else columns)
        erasing = rows.update().values({mark.column.name: mark.moment}) if mark else rows.delete()
        for wanted in self._conditions(rows, columns, keys):
            self._connection.execute(erasing.where(wanted))

    def commit(self) -> None:
        if transaction := self._connection.get_transaction():
            transaction.commit()

    def rest(self) -> None:
        if transaction := self._connection.get_transaction():
            transaction.rollback()

    def close(self) -> None:
        self._connection.close()
        self._engine.dispose()

    def _conditions(self, rows: Any, columns: Columns, keys: Keys) -> Iterator[Any]:
        """Conditions that between them pick the rows with these keys."""
        sa = self._sa
        fields = [rows.c[column.name] for column in columns]
        # Row stores take few values in one statement, and a warehouse is slow to start each.
        size = (500 if self.is_row_store else 10_000) // len(fields)
        for some in batches(keys, size):
            if len(fields) == 1:
                yield fields[0].in_([sa.literal(key[0]) for key in some])
            else:  # Not every database has an IN for rows, or uses an index for it.
                each = (map(lambda field, v: field == sa.literal(v), fields, key) for key in some)
                yield sa.or_(*(sa.and_(*parts) for parts in each))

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
