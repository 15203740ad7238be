"""Meltano's system database, on SQLite or PostgreSQL."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from meltano_dagster.errors import ConfigurationError
from meltano_dagster.storage import schema
from meltano_dagster.storage.connection import Connection, Row
from meltano_dagster.storage.sqlite import SqliteConnection, sqlite_path


class SystemDatabase:
    """Opens a connection for each use, so that any thread may use it at any time."""

    def __init__(self, uri: str, lock_directory: Path, pauses: Sequence[float] = ()) -> None:
        self._uri = uri.strip()
        self._pauses = pauses
        self._lock_directory = lock_directory
        match = re.match(r"(\w+)(\+\w+)?://", self._uri)
        self._dialect = match[1] if match else None

    @property
    def is_postgres(self) -> bool:
        return self._dialect in ("postgresql", "postgres")

    @contextmanager
    def connect(self) -> Iterator[Connection]:
        """Connect, and create the tables if the database is new."""
        with closing(self._open()) as connection:
            if not schema.has_tables(connection):
                schema.create_tables(connection)
            yield connection

    def query(self, statement: str, *parameters: object) -> list[Row]:
        """Run a statement without creating anything: a database not yet made has no rows."""
        if self._dialect == "sqlite" and _is_absent(sqlite_path(self._uri)):
            return []
        with closing(self._open()) as connection:
            if not schema.has_tables(connection):
                return []
            return connection.execute(statement, *parameters)

    def _open(self) -> Connection:
        if self._dialect == "sqlite":
            return SqliteConnection(sqlite_path(self._uri), self._lock_directory)
        if self.is_postgres:
            from meltano_dagster.storage.postgres import PostgresConnection

            return PostgresConnection(self._uri, self._pauses)
        found = f"names a {self._dialect} database" if self._dialect else "is not a URI"
        raise ConfigurationError(
            f"`database_uri` {found}.", "Use a sqlite:/// or a postgresql:// URI."
        )


def _is_absent(path: Path) -> bool:
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError)  # Opening it will explain any other fault.
    return False
