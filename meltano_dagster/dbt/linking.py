"""Which stream loads which dbt source. A wrong link is worse than none, so doubt links nothing."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any, Generic, TypeVar

from meltano_dagster.dbt.manifest import has_asset_key

K = TypeVar("K", bound=Hashable)

_ENGINES = re.compile(
    "postgres|redshift|snowflake|bigquery|duckdb|mssql|sqlserver|sqlite|mysql|clickhouse"
    "|athena|oracle|databricks"
)
_SAME_ENGINE = {"redshift": "postgres", "sqlserver": "mssql"}
_FILES = ("parquet", "csv", "json")
_FILE_FORMATS = re.compile("|".join(_FILES))

# The settings in which loaders name the place that they write to.
_SCHEMA = ("schema", "postgres_schema", "snowflake_schema", "dataset", "dataset_id")
_DATABASE = ("database", "dbname", "postgres_database", "snowflake_database")
_FOLDER = ("destination_path", "output_path", "filepath", "s3_path", "s3_key_prefix", "path")


@dataclass(frozen=True)
class Destination:
    """A loader as it is set up in one pipeline."""

    loader: str  # The Hub's name or the executable, such as "target-postgres".
    variant: str | None
    pip_url: str
    config: Mapping[str, Any]
    target_schema: str | None


@dataclass(frozen=True)
class Table:
    """Where rows lie, with None for what is not known.

    For files, `engine` is their format and `schema` is the name of their folder.
    """

    schema: str | None
    name: str
    database: str | None = None
    engine: str | None = None


@dataclass(frozen=True)
class Source:
    """A dbt source, with the fields of the `Table` that it reads."""

    unique_id: str
    schema: str | None  # None if it reads nothing that a loader writes.
    identifier: str
    database: str | None = None
    engine: str | None = None
    has_asset_key: bool = False


@dataclass(frozen=True)
class Links(Generic[K]):
    """Each source is in one of the three, unless the user gave it an asset key."""

    linked: dict[str, K]
    ambiguous: dict[str, tuple[K, ...]]
    unlinked: tuple[str, ...]


def tables_for(stream: str, destination: Destination) -> tuple[Table, ...]:
    """Return where a loader may store a stream, likeliest first: nowhere, if it is an API's."""
    config = destination.config
    package = f"{destination.loader} {destination.pip_url}".lower()
    # What is named first counts, since pip_url may go on to pin other packages.
    file_format = _FILE_FORMATS.search(package)
    if file_format and not _engine(package[: file_format.start()]):
        folder = PurePosixPath(_setting(config, *_FOLDER) or "").name
        return (Table(folder, stream, engine=file_format[0]),) if folder else ()

    engine = _engine(package)
    origin = f"{destination.variant} {package}"
    if engine == "duckdb" or re.search("pipelinewise|transferwise|jmriego", origin):
        schema, names = _as_pipelinewise(stream, config)
    elif engine in ("bigquery", "sqlite"):
        schema, names = None, _as_whole_stream(stream, engine, config)
    else:
        schema, names = _as_sdk(stream, engine, origin, config)

    schema = schema or _setting(config, *_SCHEMA) or destination.target_schema or None
    if engine in ("clickhouse", "mysql", "athena"):  # They call a schema a database.
        schema = _setting(config, "database", "athena_database") or schema
    if engine is None and schema is None:
        return ()
    database = _database(engine, config)
    return tuple(Table(schema, name, database, engine) for name in dict.fromkeys(names) if name)


def _as_pipelinewise(stream: str, config: Mapping[str, Any]) -> tuple[str | None, list[str]]:
    """A stream is `[[database-]schema-]table`, and its schema only picks a `schema_mapping`."""
    *qualifiers, table = stream.split("-", 2)
    mapping = config.get("schema_mapping")
    mapped = mapping.get(qualifiers[-1]) if qualifiers and isinstance(mapping, Mapping) else None
    if isinstance(mapped, Mapping):
        return _setting(mapped, "target_schema"), [_plain(table)]
    return _setting(config, "default_target_schema"), [_plain(table)]


def _as_whole_stream(stream: str, engine: str, config: Mapping[str, Any]) -> list[str]:
    if engine == "sqlite":
        return [_snake_case(stream)]
    prefix, suffix = (_setting(config, key) or "" for key in ("table_prefix", "table_suffix"))
    name = _plain(f"{prefix}{stream}{suffix}")
    return [name, f"{name}_view"] if config.get("generate_view") else [name]


def _as_sdk(
    stream: str, engine: str | None, origin: str, config: Mapping[str, Any]
) -> tuple[str | None, list[str]]:
    """The last part of a stream is its table, and the one before it the schema if none is set."""
    parts = ((_setting(config, "table_prefix") or "") + stream).split("-")
    table = stream if config.get("use_raw_stream_names") else parts[-1]
    schema = _setting(config, "default_target_schema")
    if not re.search("meltanolabs|ticketswap|shaped|storebrand", origin):
        # Perhaps not built on the SDK at all, and older loaders keep the stream's whole name.
        return schema, [_conformed(table), table, _snake_case(table), _plain(stream)]
    if engine == "postgres" and "redshift" not in origin:
        return schema or "melty", [table]

    spell = _snake_case if engine == "mssql" else _conformed
    if schema is None and len(parts) in (2, 3):
        schema = "dbo" if (engine, parts[-2]) == ("mssql", "public") else spell(parts[-2])
    return schema, [_setting(config, "table_name") or spell(table)]


def _plain(name: str) -> str:
    return re.sub("[.-]", "_", name.lower())


def _conformed(name: str) -> str:
    """The SDK drops other characters than these, and turns a leading 0 to 9 into a to j."""
    kept = _plain(re.sub(r"[^\w\s.-]", "", name, flags=re.ASCII).strip()).replace(" ", "_")
    return re.sub(r"^\d", lambda digit: "abcdefghij"[int(digit[0])], kept)


def _snake_case(name: str) -> str:
    between_words = r"[^\w]+|(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])"
    return re.sub(between_words, "_", name, flags=re.ASCII).lower()


def _setting(config: Mapping[str, Any], *names: str) -> str | None:
    """Return the first of these settings that holds some text."""
    values = (config.get(name) for name in names)
    return next((v.strip() for v in values if isinstance(v, str) and v.strip()), None)


def _engine(name: str) -> str | None:
    found = _ENGINES.search(name)
    return _SAME_ENGINE.get(found[0], found[0]) if found else None


def _database(engine: str | None, config: Mapping[str, Any]) -> str | None:
    """Return what dbt calls the database, where the two are sure to mean the same."""
    if engine == "bigquery":
        return _setting(config, "project", "project_id")
    if engine == "duckdb":
        path = (_setting(config, "path", "filepath") or "").partition("?")[0]
        file = re.sub("^(md|motherduck):", "", path)
        return _setting(config, *_DATABASE) or PurePosixPath(file).stem or None
    if engine in ("postgres", "snowflake", "mssql") and not config.get("sqlalchemy_url"):
        return _setting(config, *_DATABASE)
    return None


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
        engine=None if adapter == "duckdb" else _engine(adapter),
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
    file_format = _FILE_FORMATS.search(f"{''.join(path.suffixes)} {relation.partition('(')[0]}")
    file = re.sub(r"(\.(parquet|csv|jsonl?|gz))+$", "", path.name)
    parts = (part.partition("*")[0].rstrip("-_.") for part in (*path.parent.parts, file))
    names = [name for name in parts if name]
    if file_format is None or len(names) < 2:
        return replace(source, schema=None)
    folder, name = names[-2:]
    return replace(source, schema=folder, identifier=name, database=None, engine=file_format[0])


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
    return Table(schema, table.name, database, table.engine if table.engine in _FILES else None)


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
