"""Comparing the streams in a spool with their tables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from meltano_dagster.databases.inspector import CannotLookError, Inspector, StreamFile
from meltano_dagster.load.plan.applied_maps import volatile_columns
from meltano_dagster.load.plan.routes import StreamRoute
from meltano_dagster.load.transfer.spool import SpooledStream
from meltano_dagster.operations.verify.comparison import Comparison
from meltano_dagster.operations.verify.reading import Reading
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.singer.state import State, bookmark_of


class FilledTable(Struct, frozen=True):
    """A table, with the streams that would go into it."""

    name: str
    streams: Sequence[SpooledStream]
    routes: Sequence[StreamRoute]
    """Those that end in it. A map may give several of them one name."""
    folder: Path
    """Where the inspector keeps what it finds, until that is mended."""

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(route.id for route in self.routes)


def filled_tables(context: RunContext, inspector: Inspector, reading: Reading) -> list[FilledTable]:
    streams: dict[str, dict[str, SpooledStream]] = defaultdict(dict)
    routes: dict[str, dict[str, StreamRoute]] = defaultdict(dict)
    for route in reading.routes:
        for name in filter(reading.spool.streams.__contains__, route.loaded_as):
            for table in inspector.tables(name).values():
                streams[table][name] = reading.spool.streams[name]
                routes[table][route.id] = route
    folder = context.guard.private_directory
    return [
        FilledTable(t, list(streams[t].values()), list(routes[t].values()), folder())
        for t in streams
    ]


def silent_streams(reading: Reading) -> list[Comparison]:
    heard = reading.spool.streams.keys()
    silent = (route for route in reading.routes if heard.isdisjoint(route.loaded_as))
    reason = "the extractor sent nothing of it, not even a schema"
    return [Comparison((route.id,), reason=reason) for route in silent]


def compare(
    inspector: Inspector, table: FilledTable, state: State, *, repairs: bool = False
) -> Comparison:
    for stream in table.streams:
        if stream.flaw:
            return Comparison(table.ids, table.name, reason=stream.flaw)
    files = [_file(stream, table.routes, state) for stream in table.streams]
    try:
        found = inspector.compare_table(table.name, files, table.folder, repairs=repairs)
    except CannotLookError as error:
        return Comparison(table.ids, table.name, reason=str(error))
    return Comparison(table.ids, table.name, **found)


def _file(stream: SpooledStream, routes: Sequence[StreamRoute], state: State) -> StreamFile:
    own = [route for route in routes if stream.name in route.loaded_as]
    key, value = _bookmark(own[0], state) if len(own) == 1 else (None, None)
    return StreamFile(
        stream.name,
        stream.key_properties,
        stream.schema.decode(errors="replace"),
        str(stream.file),
        stream.rows,
        [name for each in own for name in volatile_columns(each.pipeline.all_maps, each.sent_as)],
        key,
        None if value is None else str(value),
        stream.suspects,
    )


def _bookmark(route: StreamRoute, state: State) -> tuple[str | None, Any]:
    """The column that a stream resumes by, and how far the last load came in it."""
    key = route.stream.replication_key
    bookmark = bookmark_of(state, route.id, route.stream.name, route.sent_as)
    if not isinstance(bookmark, dict):
        return key, bookmark
    key = key or bookmark.get("replication_key")
    return key, bookmark.get("replication_key_value", bookmark.get(key))
