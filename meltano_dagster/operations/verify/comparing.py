"""Comparing the streams in a spool with their tables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from meltano_dagster.databases.inspector import CannotLookError, Inspector, StreamFile
from meltano_dagster.load.plan.applied_maps import volatile_columns
from meltano_dagster.load.plan.routes import StreamRoute
from meltano_dagster.operations.verify.comparison import Comparison
from meltano_dagster.operations.verify.reading import Reading
from meltano_dagster.runtime.context import RunContext
from meltano_dagster.singer.state import State, bookmark_of, replication_value


class FilledTable(Struct, frozen=True):
    """A table, with the streams that would go into it."""

    name: str
    streams: Sequence[StreamFile]
    routes: Sequence[StreamRoute]
    """Those that end in it. A map may give several of them one name."""
    folder: Path
    """Where the inspector keeps what it finds, until that is mended."""

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(route.id for route in self.routes)


def filled_tables(context: RunContext, inspector: Inspector, reading: Reading) -> list[FilledTable]:
    streams: dict[str, dict[str, StreamFile]] = defaultdict(dict)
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
    files = [_as_loaded(stream, table.routes, state) for stream in table.streams]
    try:
        found = inspector.compare_table(table.name, files, table.folder, repairs=repairs)
    except CannotLookError as error:
        return Comparison(table.ids, table.name, reason=str(error))
    return Comparison(table.ids, table.name, **found)


def _as_loaded(stream: StreamFile, routes: Sequence[StreamRoute], state: State) -> StreamFile:
    """The stream with its volatile columns, and how far the last load came in it."""
    own = [route for route in routes if stream.name in route.loaded_as]
    volatile = [n for each in own for n in volatile_columns(each.pipeline.all_maps, each.sent_as)]
    route, *others = own
    key = route.stream.replication_key
    mark = None if others else bookmark_of(state, route.id, route.stream.name, route.sent_as)
    if isinstance(mark, dict):
        key = key or mark.get("replication_key")
    value = replication_value(mark, key)
    bookmark = None if value is None else str(value)
    return replace(stream, volatile=volatile, replication_key=key, bookmark=bookmark)
