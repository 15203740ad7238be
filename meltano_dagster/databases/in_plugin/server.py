"""The requests that the inspector, in a loader's environment, answers."""

from __future__ import annotations

import gc
import json
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from .bulk.writers import Writer, writer_for
from .database import Columns, Database, TableName, Wanted
from .dialects.duckdb import DuckDb
from .keys import UTC, CannotLookError, Column, Key, Lookup, Speller, is_older
from .loaders import Json, Loader, Output, find_loader
from .requests import UnreachableError, reason_of, serve
from .rows import RowComparison, Table, keys_of
from .values import parse_json

# Rows that are quick to count, and to read through where the key has no index.
_FEW_ROWS = 500_000
_SCANNED_ROWS = 1_000_000
# Rows that are worth counting twice, for a stream with no key.
_COUNTED_ROWS = 20_000_000


class Server:
    """The answers to requests, each of which names a public method.

    A `stream` is a name under which the loader gets records.
    """

    def __init__(self, loader: Loader, seconds: int) -> None:
        self._loader = loader
        self._seconds = seconds
        self._connected: Database | None = None
        self._writer: Writer | None = None

    def greeting(self) -> Json:
        traits = ("is_exclusive", "follows_maps", "deletes_old_versions", "has_dear_statements")
        return {name: getattr(self._loader, name) for name in traits}

    def answer(self, request: str, arguments: Sequence[Any]) -> Any:
        value = getattr(self, request)(*arguments)
        if self._connected and not self._writer:
            self._connected.rest()
        return value

    def connect(self) -> str:
        return self._database.dialect

    def release(self) -> None:
        """Let go of the destination. The next request connects again."""
        database, self._connected, self._writer = self._connected, None, None
        if database:
            database.close()

    def bulk(self, step: str, *arguments: Any) -> Any:
        """A step of a direct copy, by the name of a `Writer`'s method. `release` undoes them."""
        if self._writer is None:
            self.release()
            is_reading = step == "begin_sifting"
            self._connected = (
                self._loader.connect(0) if is_reading else self._loader.connect_to_write()
            )
            self._writer = writer_for(self._loader, self._connected)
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
            for output in self._outputs(sent, list(map(parse_json, sent["records"]))):
                table = Table(self._loader, self._database, output.name)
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
        records = list(map(parse_json, sent["records"]))
        return [self._check(output, sent) for output in self._outputs(sent, records)]

    def count_beyond(self, stream: str, name: str, values: list[str]) -> int:
        """How many of some replication values, as JSON, are newer than all of a table's rows."""
        database, counts = self._database, [0]
        for output in self._loader.outputs(stream):
            table = Table(self._loader, database, output)
            columns = [
                each for each in self._replication_column(table, name) if each.kind != "text"
            ]
            is_small = (database.estimate(table.name) or 0) <= _FEW_ROWS
            if not (columns and (is_small or database.is_indexed(table.name, columns))):
                continue
            newest = database.greatest(table.name, columns[0])
            if newest is not None:
                zones = database.zones()
                counts.append(sum(is_older(newest, parse_json(each), zones) for each in values))
        return max(counts)

    def compare_sample(self, sample: Json) -> list[Json]:
        """The whole records of a `Sample` against their rows in each of the stream's tables."""
        records = list(map(parse_json, sample["records"]))
        return [self._compare_sample(output, sample) for output in self._outputs(sample, records)]

    def emptied_columns(self, stream: str, set_aside: list[str]) -> list[str]:
        """The columns that took the place of these, and lack some value that the old one has."""
        emptied = []
        for output in self._loader.outputs(stream):
            table = Table(self._loader, self._database, output)
            for old, new in table.replaced_columns():
                rows = self._database.rows(table.name, [], [old], new)
                if old.name in set_aside and any(value is not None for (value,) in rows):
                    emptied.append(new.name)
                self._database.rest()
        return emptied

    def leftovers(self, output: str, dropped: list[str], kept: list[str]) -> list[str]:
        from .leftovers import removing_statements

        return removing_statements(Table(self._loader, self._database, output), dropped, kept)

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
        database, found = self._database, Table(self._loader, self._database, output)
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
        if (database.estimate(table) or 0) < _COUNTED_ROWS and (
            rows := database.count(table, _COUNTED_ROWS)
        ) < _COUNTED_ROWS:
            return rows
        raise CannotLookError(f"it has no key, and {table} is too large to count")

    def _outputs(self, sent: Json, records: list[Json]) -> list[Output]:
        stream, key_properties = sent["stream"], sent["key_properties"]
        if sent["schema"] is not None:
            return self._loader.mapped(stream, parse_json(sent["schema"]), key_properties, records)
        return [Output(name, key_properties, records) for name in self._loader.outputs(stream)]

    def _table(self, output: Output) -> Table:
        table = Table(self._loader, self._database, output.name)
        if not (table.columns or self._database.is_tested):
            raise CannotLookError(f"the table {table.name} was not found under that name")
        return table

    def _check(self, output: Output, sent: Json) -> Json:
        table = self._table(output)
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
        keys = keys_of(output)
        if not (table.columns and keys):
            return {"checked": len(keys), "missing": len(keys)}
        columns, name = table.key(output.key_properties), sent["replication_key"]
        more = self._replication_column(table, name)
        lookup = self._lookup(table, columns, more, sent["rows"])
        zones = self._database.zones() if more else []

        def is_outdated(place: int, rows: Sequence[Key]) -> bool:
            # A loader that appends has a row for each version, and one of them must be new.
            value = output.records[place].get(name)
            return all(is_older(row[-1], value, zones) for row in rows)

        def attempt(speller: Speller) -> Json:
            found = speller.find(keys, lookup)
            checked = len(keys) - speller.unreadable
            return {
                "checked": checked,
                "missing": checked - len(found),
                "merged": speller.merged,
                "outdated": sum(map(is_outdated, found, found.values())) if more else 0,
            }

        best = table.in_the_best_zone(columns, attempt)
        if best["checked"] < len(keys) and not (best["missing"] or best["outdated"]):
            raise CannotLookError("it has records whose key is null, or of another type")
        return best

    def _replication_column(self, table: Table, name: str | None) -> list[Column]:
        """The replication key's column, if it is known to keep a number or a time in order."""
        column = table.column(name) if name and self._database.is_tested else None
        if column is None or column.kind in ("other", "boolean", "uuid", "time"):
            return []
        return [column] if column.kind != "float" or "double" in column.type.lower() else []

    def _compare_sample(self, output: Output, sample: Json) -> Json:
        table, keys = self._table(output), keys_of(output)
        if not output.key_properties:
            raise CannotLookError("it has no key")
        result = {"table": str(table.name), "compared": 0, "missing": len(keys)}
        if not table.columns:
            return result
        columns = table.key(output.key_properties)
        comparison = RowComparison(table, output, sample["volatile"])
        lookup = self._lookup(table, columns, comparison.columns, sample["rows"])

        def attempt(speller: Speller) -> Json:
            found = speller.find(keys, lookup)
            return {"found": found, "missing": len(keys) - speller.unreadable - len(found)}

        best = table.in_the_best_zone(columns, attempt)
        differences = comparison.differences(output.records, best["found"])
        if differences and (doubt := self._database.doubt(table.name)):
            raise CannotLookError(f"some rows in {table.name} seem to differ, but {doubt}")
        return result | {
            "compared": len(best["found"]),
            "missing": best["missing"],
            "different_rows": len(differences),
            "different": Counter(name for names in differences.values() for name in names),
            "altered": {name: sorted(kinds) for name, kinds in comparison.altered.items()},
            "left_out": comparison.left_out,
        }

    def _lookup(self, table: Table, key: Columns, more: Columns, rows_sent: int) -> Lookup:
        """The way to find rows by their keys, unless that would read through a large table."""
        database, name = self._database, table.name
        if database.is_indexed(name, key):
            return partial(database.find, name, key, more)
        most = max(_SCANNED_ROWS, 10 * rows_sent)
        if (database.estimate(name) or database.count(name, most + 1)) > most:
            raise CannotLookError(f"{name} is large, and has no index on its key")
        return partial(database.scan_for, name, key, more)


def main() -> None:
    """Usage: SCRIPT CONFIG SECONDS BYTES."""
    script, config_file, seconds, most_bytes = sys.argv[1:]
    config = json.loads(Path(config_file).read_bytes())
    serve(lambda: Server(find_loader(Path(script), config, int(most_bytes)), int(seconds)))
