"""The destination's end of a direct copy, which adds the bulk to a table that the loader made.

All of a stream's bulk goes in one transaction. Its only staging table is a temporary one.
For `verify`, a writer gathers all of a stream there, and sifts out the rows that are not the same.
"""

from __future__ import annotations

import csv
import datetime as dt
import io
import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from ..database import quoted
from ..dialects.postgres import COLUMN_TYPES
from ..keys import UTC, CannotLookError
from ..loaders import Json, Loader
from ..rows import DELETED_AT

_STAGE = "meltano_dagster_stage"
_BINARY_HEADER = b"PGCOPY\n\xff\r\n" + bytes(9)

Metadata = Sequence[Sequence[Any]]
"""The columns that are not the source's: each one's name, type, and the text that all rows get."""


class Writer(ABC):
    """One stream's transaction, on a connection whose end undoes whatever was not committed.

    Each file that it is given is removed once it has been read.
    """

    def __init__(self, loader: Loader, connection: Any, stream: str, layout: Json) -> None:
        self._config, self._connection = loader.config, connection
        self._name = loader.table(stream)
        self._columns = {self._stored_name(name): kind for name, kind in layout["columns"].items()}
        self._key = [self._stored_name(name) for name in layout["key"]]
        self._null_columns = layout["null_columns"]
        self._table, self._types = self._open_table()
        for name, kind in self._columns.items():
            if self._types.get(name) != kind:
                raise CannotLookError(f"the column '{name}' of {self._name} is not of type {kind}")
        self._same_key = " AND ".join(f"s.{name} = t.{name}" for name in map(quoted, self._key))
        self._joined = f"{_STAGE} AS s JOIN {self._table} AS t ON {self._same_key}"

    def style(self) -> Json:
        """How the reader is to write the rows that are only compared."""
        return {"zones": self._zones(), "metadata": []}

    def compare(self, path: str, rows: int, sent_keys: int) -> Json:
        """Raise unless the loader stored the sample just as a copy would. Give the bulk's style."""
        self.gather(path)
        equal = (f"count(*) FILTER (WHERE {self._same(quoted(name))})" for name in self._columns)
        [(found, *counts)] = self._run(
            f"SELECT count(*), {', '.join(equal)} FROM {self._joined}"
        ).fetchall()
        if rows == 0:
            raise CannotLookError("all the rows of its sample changed during the load")
        if found != rows:
            raise CannotLookError(f"{self._name} does not have each row of the sample once")
        for name, count in zip(self._columns, counts):  # noqa: B905
            if count != rows:
                raise CannotLookError(
                    f"the loader stored other values in '{name}' than a copy would"
                )
        metadata = dict.fromkeys(self._null_columns) | self._metadata()
        head = f"SELECT 1 FROM {self._table} LIMIT {sent_keys + 1:d}"
        return {
            "zones": self._zones(),
            "metadata": [(name, self._types[name], value) for name, value in metadata.items()],
            "has_only_the_sample": self._value(f"SELECT count(*) FROM ({head}) AS t") <= sent_keys,
        }

    def write(self, path: str, style: Json) -> int:
        """Merge a batch by key, and count the rows that the table took."""
        metadata = style["metadata"]
        names = [*self._columns, *(name for name, _, _ in metadata)]
        on_conflict = "" if style["has_only_the_sample"] else self._on_conflict(names)
        rows = self._insert(Path(path), self._table, _listed(names), metadata, on_conflict)
        Path(path).unlink()
        return rows

    def gather(self, path: str) -> None:
        """Add a batch to the staging table."""
        self._insert(Path(path), _STAGE, _listed(self._columns), (), "")
        Path(path).unlink()

    def sift(self, most: int) -> list[Any]:
        """Some keys whose rows are not the same in the table as in what was gathered.

        Each comes as whether it was gathered, and then as its texts.
        """
        key, names = list(map(quoted, self._key)), list(map(quoted, self._columns))
        live = f" WHERE {DELETED_AT} IS NULL" if DELETED_AT in self._types else ""
        texts = (f"coalesce(s.{name}, t.{name})::text" for name in key)
        other = (f"s.{name} IS DISTINCT FROM t.{name}" for name in names)
        self._run(f"ANALYZE {_STAGE} ({', '.join(key)})")
        rows = self._run(
            f"SELECT s.{key[0]} IS NOT NULL, {', '.join(texts)} FROM {_STAGE} AS s "
            f"FULL JOIN (SELECT {', '.join(names)} FROM {self._table}{live}) AS t "
            f"ON {self._same_key} WHERE {' OR '.join(other)} LIMIT {most:d}"
        )
        return list(rows.fetchall())

    def commit(self) -> None:
        self._connection.commit()

    def _on_conflict(self, names: Sequence[str]) -> str:
        others = [quoted(name) for name in names if name not in self._key]
        changes = ", ".join(f"{name} = excluded.{name}" for name in others)
        if not changes:
            raise CannotLookError("its table has only a key, and has rows already")
        return f"ON CONFLICT ({_listed(self._key)}) DO UPDATE SET {changes}"

    def _value(self, sql: str) -> Any:
        return self._run(sql).fetchall()[0][0]

    def _stored_name(self, name: str) -> str:
        return name

    @abstractmethod
    def _open_table(self) -> tuple[str, dict[str, str]]:
        """Begin, and make the staging table. Give the table's name in SQL, and its types."""

    @abstractmethod
    def _run(self, sql: str) -> Any: ...

    @abstractmethod
    def _same(self, column: str) -> str:
        """The condition that a column of the table is just as it is in the staging table."""

    @abstractmethod
    def _zones(self) -> Json:
        """Where the loader moves a time with no zone, and one that has. None is the source's."""

    @abstractmethod
    def _metadata(self) -> Json:
        """The text or the null that the loader would put into each of its own columns."""

    @abstractmethod
    def _insert(
        self, file: Path, table: str, names: str, metadata: Metadata, on_conflict: str
    ) -> int: ...


class PostgresWriter(Writer):
    """For MeltanoLabs' target-postgres. Files are in `COPY`'s binary format, metadata and all."""

    def _open_table(self) -> tuple[str, dict[str, str]]:
        table = _listed([self._name.schema or "public", self._name.name], ".")
        sql = (
            "SELECT relkind <> 'r' OR relhastriggers OR relhasrules OR relrowsecurity "
            "FROM pg_catalog.pg_class WHERE oid = to_regclass(%s)"
        )
        if self._run(sql, table).fetchall() != [(False,)]:
            raise CannotLookError(f"{self._name} has triggers, rules, policies or partitions")
        if self._value("SHOW client_encoding").upper() != "UTF8":
            raise CannotLookError("the loader's connection is not in UTF-8")
        if self._config.get("use_copy") and not _rounds_decimals():
            raise CannotLookError("the loader's SQLAlchemy treats decimals in an untested way")
        self._run(f"CREATE TEMPORARY TABLE {_STAGE} ON COMMIT DROP AS TABLE {table} LIMIT 0")
        return table, dict(self._run(COLUMN_TYPES, table).fetchall())

    def _run(self, sql: str, *values: Any) -> Any:
        cursor = self._connection.cursor()
        cursor.execute(sql, values or None)
        return cursor

    def _same(self, column: str) -> str:
        # As text, since a reader can tell 1 from 1.0.
        return f"t.{column}::text IS NOT DISTINCT FROM s.{column}::text"

    def _zones(self) -> Json:
        # `COPY` drops a time's offset, where `INSERT` moves it to the session's zone.
        if self._config.get("use_copy"):
            return {"zone": "UTC", "instant_zone": None}
        zone = self._value("SHOW TimeZone")
        return {"zone": zone, "instant_zone": zone}

    def _metadata(self) -> Json:
        if not self._config.get("add_record_metadata", True):
            return {}
        now = dt.datetime.now(UTC)
        [(in_zone,)] = self._run("SELECT %s AT TIME ZONE %s", now, self._zones()["zone"]).fetchall()
        times = ("_sdc_extracted_at", "_sdc_received_at", "_sdc_batched_at")
        started = self._value(f"SELECT max(t._sdc_sync_started_at)::text FROM {self._joined}")
        return {
            **dict.fromkeys(times, in_zone.isoformat()),  # The source may have another DateStyle.
            "_sdc_deleted_at": None,
            "_sdc_sequence": str(round(now.timestamp() * 1000)),
            "_sdc_table_version": None,
            "_sdc_sync_started_at": started,
        }

    def _insert(
        self, file: Path, table: str, names: str, metadata: Metadata, on_conflict: str
    ) -> int:
        if not on_conflict:
            return self._copy(f"{table} ({names})", file)
        self._run(f"TRUNCATE {_STAGE}")
        self._copy(f"{_STAGE} ({names})", file)
        insert = f"INSERT INTO {table} ({names}) SELECT {names} FROM {_STAGE}"
        return int(self._run(f"{insert} {on_conflict}").rowcount)

    def _copy(self, into: str, file: Path) -> int:
        sql, cursor = f"COPY {into} FROM STDIN (FORMAT binary)", self._connection.cursor()
        rows = file.read_bytes()
        if not rows.startswith(_BINARY_HEADER):  # Only the first batch has one.
            rows = _BINARY_HEADER + rows
        if hasattr(cursor, "copy_expert"):  # psycopg2
            cursor.copy_expert(sql, io.BytesIO(rows), size=2**17)
        else:
            with cursor.copy(sql) as copy:
                copy.write(rows)
        return int(cursor.rowcount)


class DuckDbWriter(Writer):
    """For target-duckdb. Files are CSV, in which it too takes an empty text for null."""

    def compare(self, path: str, rows: int, sent_keys: int) -> Json:
        self._run("SET threads = 1")  # A batch is too small to share, and more would only spin.
        return super().compare(path, rows, sent_keys)

    def _stored_name(self, name: str) -> str:
        return name.lower()

    def _open_table(self) -> tuple[str, dict[str, str]]:
        table = _listed(filter(None, self._name), ".")
        self._connection.begin()
        like = f"SELECT {_listed(self._columns)} FROM {table} LIMIT 0"
        self._run(f"CREATE TEMPORARY TABLE {_STAGE} AS {like}")
        return table, {row[0]: row[1] for row in self._run(f"DESCRIBE {table}").fetchall()}

    def _run(self, sql: str) -> Any:
        return self._connection.execute(sql)

    def _same(self, column: str) -> str:
        # By value, since DuckDB may give a zero the sign of its neighbour when it compresses them.
        return f"t.{column} IS NOT DISTINCT FROM s.{column}"

    def _zones(self) -> Json:
        return {"zone": "UTC", "instant_zone": "UTC"}

    def _metadata(self) -> Json:
        config, now = self._config, dt.datetime.now(UTC)
        if not (config.get("add_metadata_columns") or config.get("hard_delete")):
            return {}
        return {
            "_sdc_extracted_at": now.replace(tzinfo=None).isoformat(),
            "_sdc_batched_at": now.astimezone().replace(tzinfo=None).isoformat(),
            "_sdc_deleted_at": None,
        }

    def _insert(
        self, file: Path, table: str, names: str, metadata: Metadata, on_conflict: str
    ) -> int:
        values = ", ".join(["*", *(_literal(value) for _, _, value in metadata)])
        rows = f"SELECT {values} FROM {self._read(file)}"
        return int(self._value(f"INSERT INTO {table} ({names}) {rows} {on_conflict}"))

    def _read(self, file: Path) -> str:
        kinds = list(self._columns.values())
        if "JSON" in kinds:
            _rewrite_json(file, [number for number, kind in enumerate(kinds) if kind == "JSON"])
        columns = ", ".join(f"'c{number}': '{kind}'" for number, kind in enumerate(kinds))
        return (
            f"read_csv({_literal(str(file))}, columns = {{{columns}}}, auto_detect = false, "
            "header = false, delim = ',', quote = '\"', escape = '\"', new_line = '\\n', "
            f"parallel = false, max_line_size = {max(file.stat().st_size + 1, 2**21)})"
        )


def writer_for(loader: Loader, database: Any, stream: str, layout: Json) -> Writer:
    kind = {"postgresql": PostgresWriter, "duckdb": DuckDbWriter}[database.dialect]
    return kind(loader, database._connection, stream, layout)


def _rounds_decimals() -> bool:
    """Whether target-postgres would make a float of a decimal that it sends by `COPY`."""
    sqlalchemy = sys.modules["sqlalchemy"]
    dialect = sqlalchemy.create_engine("postgresql+psycopg://").dialect
    return sqlalchemy.DECIMAL().bind_processor(dialect) is not None


def _rewrite_json(file: Path, columns: Sequence[int]) -> None:
    """DuckDB keeps JSON as text, so it must be spaced, escaped and rounded as Python does it."""
    decode = json.JSONDecoder(parse_float=lambda text: json.loads(str(Decimal(text)))).decode
    csv.field_size_limit(sys.maxsize)
    with file.open(encoding="utf-8", newline="") as text:
        rows = list(csv.reader(text))
    for row in rows:
        for number in columns:
            value = decode(row[number]) if row[number] else None
            row[number] = "" if value is None else json.dumps(value)
    with file.open("w", encoding="utf-8", newline="") as text:
        csv.writer(text, quoting=csv.QUOTE_ALL, lineterminator="\n").writerows(rows)


def _listed(names: Iterable[str], separator: str = ", ") -> str:
    return separator.join(map(quoted, names))


def _literal(text: str | None) -> str:
    return "NULL" if text is None else "'{}'".format(text.replace("'", "''"))
