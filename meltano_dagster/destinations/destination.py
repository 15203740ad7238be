"""A loader's destination, and the table in which it stores each stream."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from meltano_dagster.project.plugin import Plugin
from meltano_dagster.settings.resolver import ResolvedPlugin

_ENGINES = re.compile(
    "postgres|redshift|snowflake|bigquery|duckdb|mssql|sqlserver|sqlite|mysql|clickhouse"
    "|athena|oracle|databricks"
)
_SAME_ENGINE = {"redshift": "postgres", "sqlserver": "mssql"}
FILE_FORMATS = ("parquet", "csv", "json")
NAMES_A_FORMAT = re.compile("|".join(FILE_FORMATS))

# Destinations for which Dagster has an icon.
_KINDS = re.compile(
    "athena|bigquery|clickhouse|csv|databricks|duckdb|iceberg|json|motherduck|mysql|oracle"
    "|parquet|postgres|redshift|s3|snowflake|sqlite"
)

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

    @classmethod
    def of(cls, loader: ResolvedPlugin) -> Destination:
        plugin = loader.plugin
        return cls(
            loader=f"{plugin.definition.name} {plugin.executable.rpartition('/')[2]}",
            variant=plugin.definition.variant,
            pip_url=plugin.pip_url or "",
            config=loader.config(),
            target_schema=loader.settings.get("_target_schema"),
        )

    @property
    def configured_schema(self) -> str | None:
        """The schema that its settings name for every stream, which dbt is told after `elt`."""
        return _setting(self.config, "schema", "default_target_schema")


def storage_kinds(loader: Plugin) -> list[str]:
    return _KINDS.findall(loader.definition.name)[:1]


@dataclass(frozen=True)
class Table:
    """Where rows lie, with None for what is not known.

    For files, `engine` is their format and `schema` is the name of their folder.
    """

    schema: str | None
    name: str
    database: str | None = None
    engine: str | None = None


def tables_for(stream: str, destination: Destination) -> tuple[Table, ...]:
    """Return where a loader may store a stream, likeliest first: nowhere, if it is an API's."""
    config = destination.config
    package = f"{destination.loader} {destination.pip_url}".lower()
    # What is named first counts, since pip_url may go on to pin other packages.
    file_format = NAMES_A_FORMAT.search(package)
    if file_format and not engine_in(package[: file_format.start()]):
        folder = PurePosixPath(_setting(config, *_FOLDER) or "").name
        return (Table(folder, stream, engine=file_format[0]),) if folder else ()

    engine = engine_in(package)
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


def engine_in(name: str) -> str | None:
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
