"""The requests that the inspector, in a loader's environment, answers.

What only `verify` or a direct copy needs is imported when it is asked for.
"""

from __future__ import annotations

import gc
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .comparison import check
from .database import Database, Wanted
from .dialects.duckdb import DuckDb
from .keys import UTC, Speller
from .loaders import Json, Output, find_loader
from .requests import Service, UnreachableError, reason_of
from .rows import Table
from .values import parse_json


class Server(Service):
    """The answers about a loader. A `stream` is a name under which it gets records."""

    def __init__(self, script: Path, config: Json, seconds: str, most_bytes: str) -> None:
        self._loader = find_loader(script, config, int(most_bytes))
        self._seconds = int(seconds)
        self._connected: Database | None = None
        self._writer: Any = None

    def traits(self) -> Json:
        traits = ("is_exclusive", "follows_maps", "deletes_old_versions", "has_dear_statements")
        return {name: getattr(self._loader, name) for name in traits}

    def answer(self, request: str, arguments: Sequence[Any]) -> Any:
        value = super().answer(request, arguments)
        if self._connected and not self._writer:
            self._connected.rest()
        return value

    def connect(self, to_write: bool = False) -> None:
        if self._connected is None:
            loader = self._loader
            try:
                self._connected = loader.connect_to_write() if to_write else loader.connect()
            except Exception as error:
                raise UnreachableError(reason_of(error)) from error
        self._connected.seconds = self._seconds

    def release(self) -> None:
        database, self._writer = self._connected, None
        if database:
            self._connected = database if database.keeps_session else None
            database.close()

    def tables(self, stream: str) -> dict[str, str]:
        """The table for each of a stream's outputs. This needs no connection."""
        return {name: str(self._loader.table(name)) for name in self._loader.outputs(stream)}

    def ask_tables(self, stream: str, method: str, *arguments: Any) -> dict[str, Any]:
        """What a method of `Table` says of each of a stream's outputs."""
        outputs = self._loader.outputs(stream)
        return {name: getattr(self._table(name), method)(*arguments) for name in outputs}

    def count_all(self) -> dict[str, int] | None:
        """The rows of every table, for a loader that keeps us out while it runs."""
        if self._loader.config.get("primary_key_required", not self._loader.follows_maps):
            return {}
        database = self._database
        if isinstance(database, DuckDb):
            return {str(table).lower(): database.count(table) for table in database.tables()}
        return None if self._loader.follows_maps else {}

    def prepare_for(self, expectations: list[Json]) -> None:
        wanted = []
        for expected in expectations:
            for output in self._outputs(expected):
                table = self._table(output.name)
                if table.columns:
                    key = table.key(output.key_properties)
                    spelt = Speller(key, UTC, is_untyped=False).likeliest(output.keys)
                    wanted.append(Wanted(table.name, key, list(spelt.values())))
        self._database.prepare_for(wanted)

    def check(self, expected: Json) -> list[Json]:
        return [check(self._table(each.name), each, expected) for each in self._outputs(expected)]

    def leftovers(self, output: str, dropped: list[str], kept: list[str]) -> list[str]:
        from .leftovers import removing_statements

        return removing_statements(self._table(output), dropped, kept)

    def compare_table(self, table: str, streams: list[Json], folder: str, repairs: bool) -> Json:
        from .whole_tables import compare_table

        self._seconds = 0  # It takes as long as the table is large.
        gc.set_threshold(100_000)  # Millions of records pass, and none is part of a cycle.
        return compare_table(self._loader, self._database, table, streams, Path(folder), repairs)

    def erase_deleted(self, folders: list[str], marks: bool) -> None:
        from .findings import erase_deleted

        self.release()
        self.connect(to_write=True)
        erase_deleted(self._database, list(map(Path, folders)), marks)
        self.release()

    def begin_bulk(self, stream: str, layout: Json, only_reads: bool) -> Json:
        """Open a `Writer`, and give its style. `release` undoes what it has not committed."""
        from .bulk.writers import writer_for

        self.release()
        self.connect(to_write=not only_reads)
        self._writer = writer_for(self._loader, self._database, stream, layout)
        return dict(self._writer.style())

    def bulk(self, step: str, *arguments: Any) -> Any:
        return getattr(self._writer, step)(*arguments)

    @property
    def _database(self) -> Database:
        self.connect()
        assert self._connected
        return self._connected

    def _table(self, output: str) -> Table:
        return Table(self._loader, self._database, output)

    def _outputs(self, expected: Json) -> list[Output]:
        records = parse_json(f"[{','.join(expected['records'])}]")
        stream, key_properties, schema = (
            expected[n] for n in ("stream", "key_properties", "schema")
        )
        if schema is not None:
            return self._loader.mapped(stream, parse_json(schema), key_properties, records)
        return [Output(name, key_properties, records) for name in self._loader.outputs(stream)]
