"""dbt's sources, and the stream that loads each. In doubt, a source is linked to none."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any, Generic, TypeVar

from meltano_dagster.dbt.manifest import has_asset_key
from meltano_dagster.destinations.destination import FILE_FORMATS, NAMES_A_FORMAT, Table, engine_in


@dataclass(frozen=True)
class Source:
    """A dbt source, with the fields of the `Table` that it reads."""

    unique_id: str
    schema: str | None  # None if it reads nothing that a loader writes.
    identifier: str
    database: str | None = None
    engine: str | None = None
    has_asset_key: bool = False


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
    """Read `'out/users.csv'`, `'out/users-*.csv'` and `read_csv('out/users/*')` alike."""
    quoted = re.search("""['"]([^'"]+)['"]""", relation)
    path = PurePosixPath(quoted[1] if quoted else "")
    file_format = NAMES_A_FORMAT.search(f"{''.join(path.suffixes)} {relation.partition('(')[0]}")
    file = re.sub(r"(\.(parquet|csv|jsonl?|gz))+$", "", path.name)
    parts = (part.partition("*")[0].rstrip("-_.") for part in (*path.parent.parts, file))
    names = [name for name in parts if name]
    if file_format is None or len(names) < 2:
        return replace(source, schema=None)
    folder, name = names[-2:]
    return replace(source, schema=folder, identifier=name, database=None, engine=file_format[0])


K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True)
class Links(Generic[K]):
    """Each source is in one of the three, unless the user gave it an asset key."""

    linked: dict[str, K]
    ambiguous: dict[str, tuple[K, ...]]
    unlinked: tuple[str, ...]


def link_sources(sources: Iterable[Source], loaded: Mapping[K, Sequence[Table]]) -> Links[K]:
    """Match sources with the streams in `loaded`, given the tables that each may lie in.

    A stream fills one table, the likeliest that a source reads. A stream whose schema is unknown
    takes only a table that no other stream matches exactly, and only if just one has its name.
    """
    read = {
        source: _folded(Table(source.schema, source.identifier, source.database, source.engine))
        for source in sources
    }
    places = {table for table in read.values() if table.schema}
    claims: dict[Table, list[K]] = defaultdict(list)
    waiting = {key: [_folded(table) for table in tables] for key, tables in loaded.items()}
    for schema_known in (True, False):
        index = _index(places.difference(claims), schema_known)
        for key, tables in list(waiting.items()):
            usable = (table for table in tables if bool(table.schema) is schema_known)
            if place := _only_match(usable, index):
                claims[place].append(key)
                del waiting[key]

    rivals = {place: tuple(keys) for place, keys in claims.items()}
    found = {s.unique_id: rivals.get(t, ()) for s, t in read.items() if not s.has_asset_key}
    return Links(
        linked={unique_id: keys[0] for unique_id, keys in found.items() if len(keys) == 1},
        ambiguous={unique_id: keys for unique_id, keys in found.items() if len(keys) > 1},
        unlinked=tuple(unique_id for unique_id, keys in found.items() if not keys),
    )


def _folded(table: Table) -> Table:
    schema, database = ((n or "").casefold() or None for n in (table.schema, table.database))
    return Table(schema, table.name.casefold(), database, table.engine)


def _index(places: Iterable[Table], with_schema: bool) -> dict[Table, list[Table]]:
    """File each place under its database ("" for none), and under None for any database."""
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
