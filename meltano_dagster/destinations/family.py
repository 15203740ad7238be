"""A family of loaders: those that read their settings, and name their tables, in one way."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from meltano_dagster.confidential import Confidential
from meltano_dagster.destinations.names import Url, conformed, plain, snake_case

_DEFAULT_PORTS = {"postgres": 5432, "mssql": 1433, "mysql": 3306, "clickhouse": 8123}


class Family(Confidential, frozen=True):
    """One loader's settings, as its family reads them. This base guesses, for an unknown loader."""

    engine: str | None
    config: Mapping[str, Any]

    is_known: ClassVar[bool] = False
    """Whether its names come from the loader's source, rather than from a guess."""
    confirms_too_soon: ClassVar[bool] = False
    """Whether a state that it confirms proves nothing unless it then ends well."""

    @property
    def settings_as_values(self) -> dict[str, Any]:
        """Settings that were given as text, in the form in which the loader reads them rightly."""
        return {}

    def setting(self, *names: str) -> str | None:
        """The first of these settings that holds some text."""
        values = (self.config.get(name) for name in names)
        return next((v.strip() for v in values if isinstance(v, str) and v.strip()), None)

    @property
    def url(self) -> Url | None:
        return Url.parse(self.setting("sqlalchemy_url"))

    @property
    def server(self) -> str | None:
        if self.url:
            server = self.url.server
        elif host := self.setting("host", "postgres_host", "account", "snowflake_account"):
            port = self.config.get("port") or self.config.get("postgres_port")
            server = f"{host}:{port}" if port else host
        else:
            return None
        return server.lower().removesuffix(f":{_DEFAULT_PORTS.get(self.engine or '')}") or None

    @property
    def database(self) -> str | None:
        """What dbt calls the database, where the two are sure to mean the same."""
        if self.engine == "bigquery":
            return self.setting("project", "project_id")
        return self._named_database if self.engine in ("postgres", "snowflake", "mssql") else None

    @property
    def file(self) -> str | None:
        """The DuckDB or SQLite file that it writes, if its settings name one."""
        if self.engine not in ("duckdb", "sqlite"):
            return None
        if self.url:
            return self.url.database
        return self.setting(
            "path", "filepath", "database_path", "db_path", "path_to_db", "database"
        )

    @property
    def address(self) -> str | None:
        """The server and database, or the file or folder, that its tables are in."""
        parts = [self.server, self.database or self._named_database]
        return self.file or "/".join(filter(None, parts)) or None

    def schema(self, stream: str) -> str | None:
        if self.engine in ("clickhouse", "mysql", "athena"):  # They call a schema a database.
            return self._named_database or self.setting("default_target_schema")
        if self.engine == "sqlite":
            return None
        return self.setting(
            *("default_target_schema", "schema", "postgres_schema", "snowflake_schema"),
            *("dataset", "dataset_id"),
        )

    def names(self, stream: str) -> list[str]:
        """What a stream's table may be called, likeliest first."""
        table = ((self.setting("table_prefix") or "") + stream).rpartition("-")[2]
        # It may not be built on the SDK at all, and older loaders keep the stream's whole name.
        return [conformed(table), table, snake_case(table), plain(stream)]

    def overwrites(self, stream: str | None) -> bool:
        """Whether a load replaces this stream's table or, for None, any table."""
        methods = ("load_method", "write_mode", "overwrite_behavior", "replication_method")
        chosen = ((self.setting(name) or "").lower() for name in methods)
        switches = ("overwrite", "overwrite_if_no_pk", "truncate_before_load")
        return any(m.startswith(("overwrite", "replace", "truncate")) for m in chosen) or any(
            self.config.get(name) for name in switches
        )

    @property
    def appends(self) -> bool:
        """Whether it is known to add a second row for a key that it already has."""
        return False

    @property
    def could_copy(self) -> bool:
        """Whether it has the setting `use_copy`, which loads faster, and that is off."""
        return False

    @property
    def _named_database(self) -> str | None:
        if self.url:
            return self.url.database
        return self.setting(
            "database", "dbname", "postgres_database", "snowflake_database", "athena_database"
        )
