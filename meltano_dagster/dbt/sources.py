"""dbt's sources, and the streams and nodes that fill the table of each."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from meltano_dagster.dbt.manifest import (
    K,
    Node,
    has_asset_key,
    is_built,
    parents_of,
    reachable,
    runnable_nodes,
)
from meltano_dagster.destinations.destination import FILE_FORMATS, NAMES_A_FORMAT, Table, engine_in


class Source(Struct, frozen=True):
    """A dbt source, with the fields of the `Table` that it reads."""

    unique_id: str
    schema: str | None  # None if it reads nothing that a loader writes.
    identifier: str
    database: str | None = None
    engine: str | None = None
    has_asset_key: bool = False
    folder: str | None = None
    """The name of the folder whose every file it reads, as `out/*.parquet` does."""


def sources_of(manifest: Mapping[str, Any]) -> list[Source]:
    adapter = manifest.get("metadata", {}).get("adapter_type") or ""
    return [_source(key, node, adapter) for key, node in manifest.get("sources", {}).items()]


def _source(unique_id: str, node: Mapping[str, Any], adapter: str) -> Source:
    config = node.get("config") or {}
    source = Source(
        unique_id,
        schema=node["schema"],
        identifier=(node.get("identifier") or node["name"]).strip('"`'),
        database=node.get("database"),
        # DuckDB attaches the databases of other engines.
        engine=None if adapter == "duckdb" else engine_in(adapter),
        has_asset_key=has_asset_key(node),
    )
    options = {*config, *(node.get("meta") or ())} if adapter == "duckdb" else set()
    if "plugin" in options:
        return replace(source, schema=None)
    if "external_location" in options:
        return _reading_files(source, node.get("relation_name") or "")
    return source


def _reading_files(source: Source, relation: str) -> Source:
    """A source that reads files, as `'out/users-*.csv'` and `read_csv('out/users/*')` do."""
    quoted = re.search("""['"]([^'"]+)['"]""", relation)
    path = PurePosixPath(quoted[1] if quoted else "")
    file_format = NAMES_A_FORMAT.search(f"{''.join(path.suffixes)} {relation.partition('(')[0]}")
    file = re.sub(r"(\.(parquet|csv|jsonl?|gz))+$", "", path.name)
    parts = (part.partition("*")[0].rstrip("-_.") for part in (*path.parent.parts, file))
    names = [name for name in parts if name]
    if file_format is None or not names:
        return replace(source, schema=None)
    folder, name = [None, *names][-2], names[-1]
    whole = name.casefold() if not file.strip("*-_.") else None
    return Source(source.unique_id, folder, name, None, file_format[0], source.has_asset_key, whole)


def link_sources(
    sources: Iterable[Source], loaded: Mapping[K, Sequence[Table]]
) -> dict[str, list[K]]:
    """For each source that the user gave no asset key, the streams in `loaded` that fill it.

    `loaded` gives the tables that each stream may lie in. A stream fills one table, the likeliest
    that a source reads. A stream whose schema is unknown takes only a table that no other stream
    matches exactly, and only if just one has its name.
    """
    read = {
        source: _folded(Table(source.schema, source.identifier, source.database, source.engine))
        for source in sources
    }
    places = {table for table in read.values() if table.schema}
    filled_by: dict[Table, list[K]] = defaultdict(list)
    waiting = {key: [_folded(table) for table in tables] for key, tables in loaded.items()}
    for schema_known in (True, False):
        index = _index(places.difference(filled_by), schema_known)
        for key, tables in list(waiting.items()):
            usable = (table for table in tables if bool(table.schema) is schema_known)
            if place := _only_match(usable, index):
                filled_by[place].append(key)
                del waiting[key]

    in_folder: dict[tuple[str, str | None], list[K]] = defaultdict(list)
    for key in loaded:
        for table in map(_folded, loaded[key]):
            if table.schema and table.engine in FILE_FORMATS:
                in_folder[table.schema, table.engine].append(key)
    return {
        source.unique_id: filled_by.get(table) or in_folder[source.folder or "", source.engine]
        for source, table in read.items()
        if not source.has_asset_key
    }


def built_sources(manifests: Mapping[K, Mapping[str, Any]]) -> dict[tuple[K, str], tuple[K, str]]:
    """For each source whose table is a seed, snapshot or model of these projects, that node.

    A source is also how a model reads what the last run made of it, so no link makes a cycle.
    """
    parents: dict[tuple[K, str], list[tuple[K, str]]] = defaultdict(list)
    builders: dict[tuple[str, ...], list[tuple[K, str]]] = defaultdict(list)
    for project, manifest in manifests.items():
        for unique_id, node in runnable_nodes(manifest).items():
            parents[project, unique_id] = [(project, parent) for parent in parents_of(node)]
            if is_built(node) and node.get("alias"):
                builders[_place(manifest, node, node["alias"])].append((project, unique_id))
    links = {}
    for project, manifest in manifests.items():
        for source in sorted(sources_of(manifest), key=lambda each: each.unique_id):
            if source.has_asset_key or not source.schema or source.engine in FILE_FORMATS:
                continue
            place = _place(manifest, manifest["sources"][source.unique_id], source.identifier)
            own = project, source.unique_id
            builder = min(builders[place], key=lambda each: each[0] != project, default=None)
            if builder and own not in reachable(parents, [builder]):
                parents[own], links[own] = [builder], builder
    return links


def _place(manifest: Mapping[str, Any], node: Node, name: str) -> tuple[str, ...]:
    parts = manifest["metadata"].get("adapter_type"), node.get("database"), node["schema"], name
    return tuple((part or "").strip('"`').casefold() for part in parts)


def _folded(table: Table) -> Table:
    schema, database = ((n or "").casefold() or None for n in (table.schema, table.database))
    return Table(schema, table.name.casefold(), database, table.engine)


def _index(places: Iterable[Table], with_schema: bool) -> dict[Table, list[Table]]:
    """The tables by name, under their database ("" for none) and under None for any."""
    index: dict[Table, list[Table]] = defaultdict(list)
    for place in places:
        for database in (place.database or "", None):
            index[_key(place, place.schema if with_schema else None, database)].append(place)
    return index


def _key(table: Table, schema: str | None, database: str | None) -> Table:
    return Table(
        schema, table.name, database, table.engine if table.engine in FILE_FORMATS else None
    )


def _only_match(tables: Iterable[Table], index: Mapping[Table, list[Table]]) -> Table | None:
    for table in tables:
        databases = (table.database, "") if table.database else (None,)
        match [p for db in databases for p in index.get(_key(table, table.schema, db), [])[:2]]:
            case []:
                continue
            case [place] if None in (place.engine, table.engine) or place.engine == table.engine:
                return place
        break
    return None
