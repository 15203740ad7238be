"""The loaders that we can look into, each found by importing it, and asked by its own code."""

from __future__ import annotations

import importlib.util
import inspect
import logging
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from .database import Absent, Database, DbApi, TableName
from .dialects.alchemy import Alchemy
from .dialects.bigquery import IN_DATA, BigQuery
from .dialects.duckdb import DuckDb
from .dialects.postgres import Postgres
from .dialects.snowflake import Snowflake
from .keys import UTC, CannotLookError, Column, Key
from .values import Habits

Json = dict[str, Any]

_UNKNOWN = "the loader is not one that can be looked into"
_PACKAGES = "target_(bigquery|duckdb|postgres|redshift|snowflake|sqlite)"


class Output(NamedTuple):
    """What a loader makes of a stream. With its own `stream_maps`, that may be several or none."""

    name: str
    key_properties: Sequence[str]
    records: list[Json]
    properties: Sequence[str] = ()
    """Those that its schema lists."""
    places: Sequence[int] = ()
    """For each record, the place of the one that it was made from."""

    @property
    def keys(self) -> list[Key]:
        each = ([record.get(name) for record in self.records] for name in self.key_properties)
        return list(zip(*each))  # noqa: B905


class Loader(ABC):
    """A loader with its config."""

    is_exclusive = False
    """Whether it keeps everyone else out of the destination while it runs."""
    follows_maps = False
    deletes_old_versions = False
    has_dear_statements = False
    """Whether it is worth telling its database what to `prepare_for`."""
    writes_csv = False
    """Whether it reads fractions as floats, and hands the database its rows as text."""

    def __init__(self, config: Json) -> None:
        self.config = config

    @abstractmethod
    def connect(self) -> Database: ...

    def connect_to_write(self) -> Database:
        return self.connect()

    def habits(self, database: Database) -> Habits:
        """What it may do to a value. In an untested database, that is all that any does."""
        zone = database.zones()[0]
        is_moved = zone is not UTC and not (self.writes_csv and database.is_tested)
        return Habits(
            zone if is_moved else None,
            is_lossy=self.writes_csv or not database.is_tested,
            is_untyped=database.dialect == "sqlite",
            is_tested=database.is_tested,
            has_floats=bool(self.config.get("use_copy")),  # MeltanoLabs' target-postgres.
        )

    @abstractmethod
    def table(self, output: str) -> TableName: ...

    def outputs(self, stream: str) -> list[str]:
        return [stream]

    def mapped(
        self, stream: str, schema: Json, key_properties: Sequence[str], records: list[Json]
    ) -> list[Output]:
        """Put whole records through the loader's own maps."""
        properties = list(schema.get("properties") or ())
        return [Output(stream, key_properties, records, properties, range(len(records)))]

    def column(self, output: str, name: str) -> str:
        return name

    def inner_column(self, name: str) -> Column | None:
        """Where a property is, if the loader keeps each whole record in one column."""
        return None


class SdkLoader(Loader):
    """A target on the Singer SDK, which applies `stream_maps` of its own."""

    follows_maps = True

    def __init__(self, config: Json, target_class: Any) -> None:
        super().__init__(config)
        self._target = target_class(config=config)

    def outputs(self, stream: str) -> list[str]:
        self._names.register_raw_stream_schema(stream, {"properties": {}}, [])
        return [each.stream_alias for each in _kept(self._names.stream_maps[stream])]

    def mapped(
        self, stream: str, schema: Json, key_properties: Sequence[str], records: list[Json]
    ) -> list[Output]:
        if not (self.config.get("stream_maps") or self.config.get("flattening_enabled")):
            return super().mapped(stream, schema, key_properties, records)
        mapper = self._target.mapper
        mapper.register_raw_stream_schema(stream, schema, list(key_properties))
        outputs = []
        for each in _kept(mapper.stream_maps[stream]):
            properties = list(each.transformed_schema.get("properties") or ())
            output = Output(
                each.stream_alias, each.transformed_key_properties or [], [], properties
            )
            first, second = (_transformed(each, output, records) for _ in range(2))
            if first.keys != second.keys or first.places != second.places:
                raise CannotLookError("the loader's `stream_maps` gives other keys each time")
            outputs.append(first)
        return outputs

    @cached_property
    def _names(self) -> Any:
        """A mapper with only what names the streams, since the rest would need their schemas."""
        maps = {
            key: {k: each[k] for k in ("__alias__", "__source__") if k in each}
            if isinstance(each, dict)
            else each
            for key, each in (self.config.get("stream_maps") or {}).items()
        }
        config = {**self.config, "stream_maps": maps}
        return sys.modules["singer_sdk.mapper"].PluginMapper(config, logging.getLogger())


class SqlLoader(SdkLoader):
    """A SQL target on the Singer SDK. Its sinks name the tables, and are never set up."""

    def __init__(self, config: Json, target_class: Any) -> None:
        if config.get("use_browser_authentication"):
            raise CannotLookError("the loader signs in through a browser")
        super().__init__(config, target_class)
        # Where it is not set, older releases of the SDK delete.
        self.deletes_old_versions = self._target.config.get("hard_delete") is not False
        self._sinks: dict[str, Any] = {}
        self._connector = None
        self._connector = self._sink("any").connector
        self._url = sys.modules["sqlalchemy"].engine.make_url(self._connector.sqlalchemy_url)
        self.is_exclusive = self._url.get_backend_name() == "duckdb"
        self.has_dear_statements = self._url.get_backend_name() == "snowflake"

    def connect(self) -> Database:
        dialect = self._url.get_backend_name()
        if dialect in ("sqlite", "duckdb") and _is_absent(self._url.database):
            return Absent(dialect)
        if dialect == "postgresql":
            return Postgres(self._open_connection())
        if dialect == "snowflake":
            return Snowflake(self._open_connection)
        return Alchemy(self._engine)

    def table(self, output: str) -> TableName:
        sink = self._sink(output)
        database, schema, name = sink.connector.parse_full_table_name(sink.full_table_name)
        if self._url.get_backend_name() in ("postgresql", "snowflake", "mssql"):
            database = database or self._url.database
        if name != sink.table_name and name.strip('"`[]') == sink.table_name:  # It was quoted.
            name = sink.table_name
        if schema and schema.strip('"`[]') == sink.schema_name:
            schema = sink.schema_name
        return TableName(database, schema, name)

    def column(self, output: str, name: str) -> str:
        return str(self._sink(output).conform_name(name, "column"))

    @property
    def _engine(self) -> Any:
        connector: Any = self._connector
        # Early releases of the SDK have only the second.
        return getattr(connector, "_engine", None) or connector.create_sqlalchemy_engine()

    def _open_connection(self) -> Any:
        connection = self._engine.raw_connection()
        connection.detach()  # So that closing it ends it.
        return connection

    def _sink(self, output: str) -> Any:
        if output not in self._sinks:
            sink_class = self._target.default_sink_class
            options: Json = {"schema": {"type": "object", "properties": {}}, "key_properties": []}
            taken = inspect.signature(sink_class).parameters
            if self._connector and ("connector" in taken or "kwargs" in taken):
                options["connector"] = self._connector
            self._sinks[output] = sink_class(target=self._target, stream_name=output, **options)
        return self._sinks[output]


class BigQueryLoader(SdkLoader):
    """z3z1ma's target-bigquery. Making one of its sinks would create a table, so none is made."""

    def __init__(self, config: Json, target_class: Any, most_bytes: int) -> None:
        super().__init__(config, target_class)
        self._core = sys.modules["target_bigquery.core"]
        self._most_bytes = most_bytes

    def connect(self) -> Database:
        client = self._core.bigquery_client_factory(self._target._credentials)
        return BigQuery(client, self._most_bytes)

    def table(self, output: str) -> TableName:
        sink = object.__new__(self._target.get_sink_class())
        sink.stream_name, sink._config = output, self._target.config
        return TableName(self.config["project"], self.config["dataset"], sink.table_name)

    def column(self, output: str, name: str) -> str:
        transforms = {**(self.config.get("column_name_transforms") or {}), "quote": False}
        return str(self._core.transform_column_name(name, **transforms))

    def inner_column(self, name: str) -> Column | None:
        has_own_column = any(name == each.name != "data" for each in self._core.DEFAULT_SCHEMA)
        if self.config.get("denormalized") or has_own_column:
            return None
        return Column.of(name, IN_DATA)


class PipelinewiseLoader(Loader):
    """A PipelineWise target, whose `DbSync` connects and names the tables."""

    writes_csv = True

    def __init__(self, config: Json, module: Any, dialect: str) -> None:
        super().__init__(config)
        self._module = module
        self._dialect = dialect
        self.has_dear_statements = dialect == "snowflake"
        # Its constructor wants a stream, and that of some targets runs queries.
        self._sync = object.__new__(module.DbSync)
        self._sync.connection_config = config
        self._sync.stream_schema_message = self._sync.schema_name = None

    def connect(self) -> Database:
        if self._dialect == "snowflake":
            return Snowflake(self._sync.open_connection)
        connection = self._sync.open_connection()
        if self._dialect == "postgres":
            return Postgres(connection)
        return DbApi(connection, self._dialect)

    def table(self, output: str) -> TableName:
        source = re.fullmatch(r"(?:[^-]*-(?=.*-))?([^-]*)-.*", output)
        mapping = (self.config.get("schema_mapping") or {}).get(source[1]) if source else None
        schema = (mapping or {}).get("target_schema") or self.config["default_target_schema"]
        name = self._sync.table_name(output, False, True)[1:-1]
        if self._dialect == "redshift":  # It folds even a name that is quoted.
            name = name.lower()
        return TableName(self._database, self._stored(schema.strip()), name)

    @property
    def _database(self) -> str | None:
        return self.config.get("dbname")

    def _stored(self, schema: str) -> str:
        """A schema's name as the database has it: folded, unless the user has quoted it."""
        if schema.startswith('"'):
            return schema.strip('"')
        return schema.upper() if self._dialect == "snowflake" else schema.lower()


class DuckDbLoader(PipelinewiseLoader):
    """target-duckdb."""

    is_exclusive = True

    def connect(self) -> Database:
        import duckdb

        if self._is_remote:
            return self.connect_to_write()
        if _is_absent(self._path):
            return Absent("duckdb")
        # Its memory is a cache of what it has read, and would grow to the size of the key.
        options: Json = {"threads": 2, "memory_limit": "256MB"}
        return DuckDb(duckdb.connect(self._path, read_only=True, config=options))

    def connect_to_write(self) -> Database:
        connection = sys.modules["target_duckdb"].duckdb_connect(self.config)
        return DuckDb(connection, is_remote=self._is_remote)

    @property
    def _is_remote(self) -> bool:
        return self._path.startswith(("md:", "motherduck:"))

    @property
    def _path(self) -> str:
        return str(self.config.get("path", self.config.get("filepath")))

    @property
    def _database(self) -> str | None:
        named = self.config.get("database") or self.config.get("dbname")
        return str(named or Path(re.sub(r"^(md|motherduck):|\?.*", "", self._path)).stem) or None


class SqliteLoader(Loader):
    """MeltanoLabs' target-sqlite, which is older than the SDK."""

    def __init__(self, config: Json, module: Any) -> None:
        super().__init__(config)
        self._module = module

    def connect(self) -> Database:
        import sqlalchemy

        path = Path(self.config["database"]).with_suffix(".db")
        if _is_absent(str(path)):
            return Absent("sqlite")
        return Alchemy(sqlalchemy.create_engine(f"sqlite:///{path}"))

    def table(self, output: str) -> TableName:
        table = self._module.generate_sqlalchemy_table(output, [], {}, None)
        return TableName(None, None, str(table.name))


def find_loader(script: Path, config: Json, most_bytes: int) -> Loader:
    """Import a loader's script, if it may be of a kind that we know, and see what that brings."""
    text = script.read_text(encoding="utf-8")
    packages = re.findall(r"^\s*(?:from|import) +(\w+)", text, re.MULTILINE)
    known = [name for name in packages if re.fullmatch(_PACKAGES, name)]
    has_sdk = all(map(importlib.util.find_spec, ["singer_sdk", "sqlalchemy"]))
    # A script of any other kind, with no guard around its work, would start to do it.
    is_safe = "singer_sdk" in packages or "__main__" in text or ".cli(" in text
    if not (is_safe and (known or has_sdk)):
        raise CannotLookError(_UNKNOWN)

    sys.path.insert(0, str(script.resolve().parent))
    sys.argv = [str(script), "--version"]  # For an SDK target that starts as it is imported.
    namespace: Json = {"__name__": "loader", "__file__": str(script)}
    with suppress(SystemExit):
        exec(compile(text, script, "exec"), namespace)

    if target_class := _sql_target(namespace):
        return SqlLoader(config, target_class)
    if "target_bigquery.core" in sys.modules:
        target_class = sys.modules["target_bigquery.target"].TargetBigQuery
        return BigQueryLoader(config, target_class, most_bytes)
    if module := sys.modules.get("target_duckdb.db_sync"):
        return DuckDbLoader(config, module, "duckdb")
    for dialect in ("postgres", "redshift", "snowflake"):
        module = sys.modules.get(f"target_{dialect}.db_sync")
        if hasattr(module, "stream_name_to_dict") or hasattr(module, "stream_utils"):
            return PipelinewiseLoader(config, module, dialect)
    if module := sys.modules.get("target_sqlite.utils.singer_target_utils"):
        return SqliteLoader(config, module)
    raise CannotLookError(_UNKNOWN)


def _sql_target(namespace: Json) -> Any:
    """The class that the script names, or else the one that no other target is derived from."""
    if "singer_sdk" not in sys.modules:
        return None
    targets = [sys.modules["singer_sdk"].Target]
    for each in targets:  # The list grows as it is walked.
        targets += each.__subclasses__()
    sinks = {each: getattr(each, "default_sink_class", None) for each in targets}
    sql = [each for each, sink in sinks.items() if hasattr(sink, "connector_class")]
    named = [each for each in sql if any(each is value for value in namespace.values())]
    last = [each for each in named or sql if not set(each.__subclasses__()) & set(named or sql)]
    return last[0] if len(last) == 1 else None


def _kept(stream_maps: Sequence[Any]) -> list[Any]:
    return [each for each in stream_maps if type(each).__name__ != "RemoveRecordTransform"]


def _transformed(stream_map: Any, output: Output, records: list[Json]) -> Output:
    """The output with the records that a map keeps, as it leaves them."""
    results = enumerate(stream_map.transform(dict(record)) for record in records)
    try:
        kept = {place: record for place, record in results if record is not None}
    except Exception as error:  # noqa: BLE001  (Its text may quote a value that it was to mask.)
        reason = f"the loader's `stream_maps` fails on a record, with {type(error).__name__}"
        raise CannotLookError(reason) from None
    return output._replace(records=list(kept.values()), places=list(kept))


def _is_absent(path: str | None) -> bool:
    if not path or path.startswith(":memory:"):
        raise CannotLookError("the database is only in the loader's memory")
    return not path.startswith(("file:", "md:")) and not Path(path).expanduser().exists()
