"""The requests that the inspector, in a loader's environment, answers."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from .bulk.writers import Writer, writer_for
from .database import Database, TableName, Wanted
from .dialects.duckdb import DuckDb
from .keys import UTC, CannotLookError, Column, Speller, is_older
from .loaders import Json, Output, find_loader
from .requests import Service, UnreachableError, reason_of
from .rows import Found, RowComparison, Table, keys_of
from .values import parse_json

# Rows that are quick to count.
_FEW_ROWS = 500_000
# Rows that are worth counting twice, for a stream with no key.
_COUNTED_ROWS = 20_000_000


class Server(Service):
    """The answers about a loader. A `stream` is a name under which it gets records."""

    def __init__(self, script: Path, config: Json, seconds: str, most_bytes: str) -> None:
        self._loader = find_loader(script, config, int(most_bytes))
        self._seconds = int(seconds)
        self._connected: Database | None = None
        self._writer: Writer | None = None

    def traits(self) -> Json:
        traits = ("is_exclusive", "follows_maps", "deletes_old_versions", "has_dear_statements")
        return {name: getattr(self._loader, name) for name in traits}

    def answer(self, request: str, arguments: Sequence[Any]) -> Any:
        value = super().answer(request, arguments)
        if self._connected and not self._writer:
            self._connected.rest()
        return value

    def connect(self) -> str:
        return self._database.dialect

    def release(self) -> None:
        database, self._connected, self._writer = self._connected, None, None
        if database:
            database.close()

    def begin_bulk(self, stream: str, layout: Json, only_reads: bool) -> Json:
        """Open a `Writer`, and give its style. `release` undoes what it has not committed."""
        self.release()
        self._connected = self._loader.connect(0) if only_reads else self._loader.connect_to_write()
        self._writer = writer_for(self._loader, self._connected, stream, layout)
        return self._writer.style()

    def bulk(self, step: str, *arguments: Any) -> Any:
        return getattr(self._writer, step)(*arguments)

    def tables(self, stream: str) -> dict[str, str]:
        """The table for each of a stream's outputs. This needs no connection."""
        return {name: str(self._loader.table(name)) for name in self._loader.outputs(stream)}

    def look(self, stream: str, counts: bool) -> list[Json]:
        """Whether each table is there and has rows and, if `counts` and it is cheap, how many."""
        return [self._look(name, counts) for name in self._loader.outputs(stream)]

    def prepare_for(self, expected: list[Json]) -> None:
        """Hear of the tables that will be looked at, each with the keys of an `Expectation`."""
        wanted = []
        for sent in expected:
            for output in self._outputs(sent):
                table = self._table(output.name)
                if table.columns:
                    key = table.key(output.key_properties)
                    spelt = Speller(key, UTC, is_untyped=False).likeliest(keys_of(output))
                    wanted.append(Wanted(table.name, key, list(spelt.values())))
        self._database.prepare_for(wanted)

    def count(self, stream: str) -> dict[str, int]:
        tables = map(self._loader.table, self._loader.outputs(stream))
        return {str(table).lower(): self._count(table) for table in tables}

    def count_all(self) -> dict[str, int] | None:
        """The rows of every table, for a loader that keeps us out while it runs."""
        if self._loader.config.get("primary_key_required", not self._loader.follows_maps):
            return {}
        database = self._database
        if isinstance(database, DuckDb):
            return {str(table).lower(): database.count(table) for table in database.tables()}
        return None if self._loader.follows_maps else {}

    def check(self, sent: Json) -> list[Json]:
        """How much of an `Expectation` each of the stream's tables lacks."""
        return [self._check(output, sent) for output in self._outputs(sent)]

    def count_beyond(self, stream: str, name: str, values: list[str]) -> int:
        """How many of some replication values, as JSON, are newer than all of a table's rows."""
        database, counts = self._database, [0]
        for table in map(self._table, self._loader.outputs(stream)):
            columns = self._replication_column(table, name)
            if not columns or columns[0].kind == "text":
                continue
            is_small = (database.estimate(table.name) or 0) <= _FEW_ROWS
            if not (is_small or database.is_indexed(table.name, columns)):
                continue
            newest = database.greatest(table.name, columns[0])
            if newest is not None:
                zones = database.zones()
                counts.append(sum(is_older(newest, parse_json(each), zones) for each in values))
        return max(counts)

    def compare_sample(self, sample: Json) -> list[Json]:
        """The whole records of a `Sample` against their rows in each of the stream's tables."""
        return [self._compare_sample(output, sample) for output in self._outputs(sample)]

    def emptied_columns(self, stream: str, set_aside: list[str]) -> list[str]:
        """The columns that took the place of these, and lack some value that the old one has."""
        return [
            new.name
            for table in map(self._table, self._loader.outputs(stream))
            for old, new in table.replaced_columns()
            if old.name in set_aside and table.has_values(old, unless=new)
        ]

    def leftovers(self, output: str, dropped: list[str], kept: list[str]) -> list[str]:
        from .leftovers import removing_statements

        return removing_statements(self._table(output), dropped, kept)

    def compare_table(self, table: str, streams: list[Json], folder: str) -> Json:
        from .whole_tables import compare_table  # A load has no need of it.

        if self._seconds:
            self.release()
            self._seconds = 0  # It takes as long as the table is large.
        gc.set_threshold(100_000)  # Millions of records pass, and none is part of a cycle.
        return compare_table(self._loader, self._database, table, streams, Path(folder))

    def write_repair(self, tables: list[str], files: dict[str, str], path: str) -> int:
        from .whole_tables import write_repair

        return write_repair(tables, files, Path(path))

    def erase_deleted(self, tables: list[str], folder: str, marks: bool) -> None:
        """The one request that writes to the destination."""
        from .whole_tables import erase_deleted

        self.release()
        with closing(self._loader.connect_to_write()) as database:
            erase_deleted(database, tables, Path(folder), marks)

    @property
    def _database(self) -> Database:
        if self._connected is None:
            try:
                self._connected = self._loader.connect(self._seconds)
            except Exception as error:
                raise UnreachableError(reason_of(error)) from error
        return self._connected

    def _look(self, output: str, counts: bool) -> Json:
        database, found = self._database, self._table(output)
        table, exists = found.name, bool(found.columns)
        has_rows = exists and database.count(table, 1) > 0
        rows, is_estimate = self._size(table) if has_rows and counts else (None, False)
        return {
            "output": output,
            "table": str(table),
            "exists": exists,
            "is_certain": database.is_tested,
            "has_rows": has_rows,
            "row_count": rows if has_rows or not exists else 0,
            "is_estimate": is_estimate,
            "set_aside": [old.name for old, _ in found.replaced_columns()],
        }

    def _size(self, table: TableName) -> tuple[int | None, bool]:
        """Its rows, if that is cheap to know, and whether the number is an estimate."""
        database = self._database
        if not database.is_row_store:
            return database.count(table), False
        estimate = database.estimate(table)
        if (estimate or 0) > _FEW_ROWS // 2:
            return estimate, True
        rows = database.count(table, _FEW_ROWS)
        return (rows if rows < _FEW_ROWS else None), False

    def _count(self, table: TableName) -> int:
        database = self._database
        if not database.columns(table):
            return 0
        if not database.is_row_store:
            return database.count(table)
        if (database.estimate(table) or 0) < _COUNTED_ROWS:
            rows = database.count(table, _COUNTED_ROWS)
            if rows < _COUNTED_ROWS:
                return rows
        raise CannotLookError(f"it has no key, and {table} is too large to count")

    def _outputs(self, sent: Json) -> list[Output]:
        records = list(map(parse_json, sent["records"]))
        stream, key_properties = sent["stream"], sent["key_properties"]
        if sent["schema"] is not None:
            return self._loader.mapped(stream, parse_json(sent["schema"]), key_properties, records)
        return [Output(name, key_properties, records) for name in self._loader.outputs(stream)]

    def _table(self, output: str) -> Table:
        return Table(self._loader, self._database, output)

    def _check(self, output: Output, sent: Json) -> Json:
        table = self._table(output.name)
        table.require_to_be_known()
        if output.key_properties:
            counts = self._check_keys(table, output, sent)
        else:
            counts = self._check_growth(table.name, output, sent)
        doubt = self._database.doubt(table.name)
        if counts["missing"] and doubt:
            raise CannotLookError(f"some rows were not found in {table.name}, but {doubt}")
        return {"table": str(table.name), "by_key": bool(output.key_properties), **counts}

    def _check_growth(self, table: TableName, output: Output, sent: Json) -> Json:
        if sent["is_filtered"] and sent["is_sample"]:
            raise CannotLookError("it has no key, and the loader's `stream_maps` filters it")
        if sent["rows_before"] is None:
            raise CannotLookError("it has no key, and its table could not be counted first")
        rows = len(output.records) if sent["is_filtered"] else sent["rows"]
        grown = self._count(table) - sent["rows_before"].get(str(table).lower(), 0)
        return {"checked": rows, "missing": min(max(rows - grown, 0), rows)}

    def _check_keys(self, table: Table, output: Output, sent: Json) -> Json:
        records, name = output.records, sent["replication_key"]
        if not (table.columns and records):
            return {"checked": len(records), "missing": len(records)}
        more = self._replication_column(table, name)
        zones = self._database.zones() if more else []

        def count_outdated(found: Found) -> int:
            # A loader that appends has a row for each version, and one of them must be new.
            return sum(
                all(is_older(row[-1], records[place].get(name), zones) for row in rows)
                for place, rows in found.items()
                if more
            )

        speller, missing, _, found = table.find(output, more, sent["rows"], count_outdated)
        outdated = count_outdated(found)
        if speller.unreadable and not (missing or outdated):
            raise CannotLookError("it has records whose key is null, or of another type")
        checked, merged = len(records) - speller.unreadable, speller.merged
        return {"checked": checked, "missing": missing, "merged": merged, "outdated": outdated}

    def _replication_column(self, table: Table, name: str | None) -> list[Column]:
        """The replication key's column, if it is known to keep a number or a time in order."""
        column = table.column(name) if name and self._database.is_tested else None
        if column is None or column.kind in ("other", "boolean", "uuid", "time"):
            return []
        return [column] if column.kind != "float" or "double" in column.type.lower() else []

    def _compare_sample(self, output: Output, sample: Json) -> Json:
        table, records = self._table(output.name), output.records
        table.require_to_be_known()
        if not output.key_properties:
            raise CannotLookError("it has no key")
        if not table.columns:
            return {"table": str(table.name), "compared": 0, "missing": len(records)}
        comparison = RowComparison(table, output, sample["volatile"])

        def count_different(found: Found) -> int:
            """These may be other records' rows, so what they seem to alter is not kept."""
            return len(RowComparison(table, output, sample["volatile"]).differences(records, found))

        match = table.find(output, comparison.columns, sample["rows"], count_different)
        differences = comparison.differences(records, match.found)
        if differences and (doubt := self._database.doubt(table.name)):
            raise CannotLookError(f"some rows in {table.name} seem to differ, but {doubt}")
        return {
            "table": str(table.name),
            "compared": len(match.found),
            "missing": match.missing,
            "different_rows": len(differences),
            "different": Counter(name for names in differences.values() for name in names),
            "altered": {name: sorted(kinds) for name, kinds in comparison.altered.items()},
            "left_out": comparison.left_out,
        }
