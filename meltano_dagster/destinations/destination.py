"""A loader's destination: where it writes, how it loads, and the table of each stream."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from meltano_dagster.confidential import Confidential
from meltano_dagster.destinations import folders, pipelinewise, sdk, whole_names
from meltano_dagster.destinations.family import Family
from meltano_dagster.destinations.names import FILE_FORMATS, NAMES_A_FORMAT, Table, Url, engine_in
from meltano_dagster.project.plugin import Plugin
from meltano_dagster.settings.resolver import ResolvedPlugin

__all__ = [
    "FILE_FORMATS",
    "NAMES_A_FORMAT",
    "Destination",
    "Table",
    "engine_in",
    "storage_kinds",
    "tables_for",
]

# An engine, what the loader's variant or package says, and its family. The first match counts.
_FAMILIES: tuple[tuple[str | None, str, type[Family]], ...] = (
    ("duckdb", "target.duckdb", pipelinewise.DuckDb),
    (None, "pipelinewise|transferwise|jmriego", pipelinewise.Pipelinewise),
    (None, "datamill|singer-target-postgres", whole_names.Datamill),
    ("bigquery", "", whole_names.BigQuery),
    ("sqlite", "^meltano(labs)? |meltano(labs)?[/-]target-sqlite", whole_names.Sqlite),
    ("postgres", "ticketswap", sdk.Sdk),
    ("postgres", "meltanolabs", sdk.Postgres),
    ("snowflake", "meltanolabs", sdk.Snowflake),
    ("mssql", "storebrand|meltanolabs", sdk.SqlServer),
    ("mysql", "thkwag|thk-target", sdk.MySql),
    ("clickhouse", "shaped", sdk.ClickHouse),
)

# The settings, beside the address, that some loader makes the names of its tables from.
_NAMING = (
    *("default_target_schema", "schema", "postgres_schema", "snowflake_schema", "schema_mapping"),
    *("dataset", "dataset_id", "table_prefix", "table_suffix", "table_name"),
    *("use_raw_stream_names", "custom_name", "file_naming_scheme", "naming_convention"),
    *("do_timestamp_file", "streams_in_separate_folder", "stream_maps"),
)

# Settings that change how fast or as whom a known loader works, and never which rows go where.
_STAYS_PUT = re.compile(
    r"batch_size(_rows)?|batch_wait_limit_seconds|max_batch_(age|rows|size)|max_buffer_size"
    r"|(max_)?parallelism(_max)?|flush_all_streams|use_copy|validate_records|temp_dir|timeout"
    r"|logging_level|query_tag|warehouse|role|disable_table_cache|no_compression"
    r"|clean_up_batch_files|remove_s3_files|options\.\w+|ssl\w*|private_key\w*"
    r"|(postgres_|snowflake_)?(user|username|password)"
)

# Destinations for which Dagster has an icon.
_KINDS = re.compile(
    "athena|bigquery|clickhouse|csv|databricks|duckdb|iceberg|json|motherduck|mysql|oracle"
    "|parquet|postgres|redshift|s3|snowflake|sqlite"
)


class Destination(Confidential, frozen=True, dict=True):
    """A loader as it is set up in one pipeline, and all that follows from its settings."""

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

    @cached_property
    def family(self) -> Family:
        package = f"{self.loader} {self.pip_url}".lower()
        origin = f"{self.variant} {package}".lower()
        # Only the first package counts, since pip_url may go on to pin others.
        first = next((word for word in self.pip_url.split() if not word.startswith("-")), "")
        names = f"{self.loader} {first.rstrip('/').rpartition('/')[2]}".lower()
        file_format = NAMES_A_FORMAT.search(names)
        if file_format and not engine_in(names[: file_format.start()]):
            is_sdk_csv = file_format[0] == "csv" and "meltanolabs" in origin
            return (folders.SdkCsv if is_sdk_csv else folders.Folder)(file_format[0], self.config)
        url = Url.parse(str(self.config.get("sqlalchemy_url")))
        engine = engine_in(package) or (engine_in(url.scheme) if url else None)
        if engine == "bigquery" and "project" in self.config:  # The others have `project_id`.
            return whole_names.Z3z1ma(engine, self.config)
        for its_engine, maker, family in _FAMILIES if engine else ():
            if its_engine in (None, engine) and re.search(maker, origin):
                return family(engine, self.config)
        return Family(engine, self.config)

    @property
    def writes_files(self) -> bool:
        return isinstance(self.family, folders.Folder)

    @property
    def address(self) -> str | None:
        """Its server and database, file or folder, free of secrets. None for an unknown loader."""
        return self.family.address if self.family.engine else None

    @property
    def location(self) -> tuple[str, ...] | None:
        """A value that is equal for two configs which load the same tables. None if unknown."""
        if not (self.address and (self.family.is_known or self.writes_files)):
            return None
        naming = {name: self.config[name] for name in _NAMING if self.config.get(name)}
        if isinstance(maps := naming.pop("stream_maps", None), Mapping):
            naming |= {f"stream_maps.{key}": new for key, m in maps.items() if (new := _renames(m))}
        return (str(self.family.engine), self.address, json.dumps(naming, sort_keys=True))

    def stays_put(self, changed_settings: Iterable[str]) -> bool:
        """Whether the same rows are known to reach the same tables after these have changed."""
        is_known = self.family.is_known or self.writes_files
        return all(is_known and _STAYS_PUT.fullmatch(name) for name in changed_settings)

    @property
    def overwrites(self) -> bool:
        """Whether its settings have it replace any table, so that half a load would lose rows."""
        return self.family.overwrites(None)

    @property
    def appends(self) -> bool:
        """Whether rows that are read again are known to become duplicates, keys or not."""
        return self.family.appends

    @property
    def has_one_table(self) -> bool:
        """Whether its settings put every stream into the same table."""
        return bool(self.config.get("table_name"))

    @property
    def configured_schema(self) -> str | None:
        """The schema that its settings name for every stream, which dbt is told after `elt`."""
        return self.family.setting("schema", "default_target_schema")


def tables_for(stream: str, destination: Destination) -> tuple[Table, ...]:
    """Return where a loader may store a stream, likeliest first: nowhere, if it is an API's."""
    family = destination.family
    folder = family.folder if isinstance(family, folders.Folder) else None
    schema = family.schema(stream)
    if destination.writes_files and not folder:
        return ()
    if not (schema or folder or family.engine == "sqlite"):
        schema = destination.target_schema or None
    if family.engine is None and schema is None:
        return ()
    names = filter(None, dict.fromkeys(family.names(stream)))
    return tuple(Table(schema, name, family.database, family.engine, folder) for name in names)


def storage_kinds(loader: Plugin) -> list[str]:
    return _KINDS.findall(loader.definition.name)[:1]


def _renames(stream_map: Any) -> list[str]:
    """The part of a stream's map that decides which table it goes to."""
    if not isinstance(stream_map, Mapping):
        return [str(stream_map)]
    return [f"{key} {stream_map[key]}" for key in ("__alias__", "__source__") if key in stream_map]
