"""Meltano's system database and its tables, on SQLite or PostgreSQL."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from meltano_dagster.errors import ConfigurationError, StorageError
from meltano_dagster.storage.connection import Connection, Query, Row
from meltano_dagster.storage.sqlite import SqliteConnection, sqlite_path

# Meltano 3.9 and 4 both accept this revision. Without a stamp they would build the tables anew.
REVISION = "6828cc5b1a4f"

_OLDER_REVISIONS = {
    *("b4c05e463b53", "6ef30ab7b8e5", "53e97221d99f", "a3e2b0a4937d", "990c0665f3ce"),
    *("ceb00d7ff3bd", "23ea52e6d784", "87d9638f6ac6", "367228df6a43", "e4fbabc3fed6"),
    *("d135f52a6f49", "13e8639c6d2b", "5b43800443d1", "f4c225a9492f"),
}

_TABLES = {
    "alembic_version": """
        version_num VARCHAR(32) NOT NULL,
        CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)""",
    "runs": """
        id {serial} NOT NULL PRIMARY KEY, job_name VARCHAR, state VARCHAR,
        started_at {time}, ended_at {time}, payload VARCHAR, payload_flags INTEGER,
        run_id {uuid}, "trigger" VARCHAR, last_heartbeat_at {time}""",
    "state": """
        state_id VARCHAR(900) NOT NULL PRIMARY KEY,
        partial_state VARCHAR, completed_state VARCHAR, updated_at {time}""",
    "plugin_settings": """
        label VARCHAR(255), description TEXT, name VARCHAR(255) NOT NULL, namespace VARCHAR(255),
        value {bytes}, enabled BOOLEAN, PRIMARY KEY (name, namespace)""",
}

# Meltano makes none, and passes over ours. Without them each query reads the whole history.
_INDEXES = {
    "meltano_dagster_runs_by_job": "job_name, id, run_id",
    "meltano_dagster_runs_by_state": "state, job_name",
    "meltano_dagster_runs_by_run": "run_id",
}


def has_tables(connection: Connection) -> bool:
    """Whether Meltano's tables are there. Refuses a database that we would have to migrate."""
    present = {name for (name,) in connection.execute(connection.LIST_TABLES)} & _TABLES.keys()
    if not present:
        return False
    revisions = set()
    if "alembic_version" in present:
        revisions = {row[0] for row in connection.execute("SELECT * FROM alembic_version")}
    if older := revisions & _OLDER_REVISIONS:
        raise StorageError(
            f"{connection.label} was made by an older Meltano (revision {older.pop()}).",
            "It is unchanged. Run `meltano upgrade database` with Meltano 3 or later.",
            code="database-too-old",
        )
    if not revisions or present != _TABLES.keys():
        raise StorageError(
            f"{connection.label} has tables that are not Meltano's, or only some of them "
            f"({', '.join(sorted(present))}).",
            "It is unchanged. Point `database_uri` at Meltano's database or at an empty one.",
            code="not-meltanos-database",
        )
    return True


def create_tables(connection: Connection) -> None:
    with connection.mutex("schema"):
        if has_tables(connection):  # Another process came first.
            return
        connection.prepare_new_database()
        with connection.transaction():
            for name, columns in _TABLES.items():
                definition = columns.format_map(connection.COLUMN_TYPES)
                connection.execute(f"CREATE TABLE {name} ({definition})")
            connection.execute("INSERT INTO alembic_version VALUES (?)", REVISION)


def create_indexes(connection: Connection) -> None:
    """Add our indexes if this user may. Pipelines run without them too."""
    missing = _INDEXES.keys() - {name for (name,) in connection.execute(connection.LIST_INDEXES)}
    if missing and connection.execute(connection.MAY_INDEX):
        with suppress(StorageError), connection.mutex("schema"):
            for name in sorted(missing):
                connection.execute(f"CREATE INDEX IF NOT EXISTS {name} ON runs ({_INDEXES[name]})")


class SystemDatabase:
    """The system database. Each use opens a connection, so any thread may use it at any time."""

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
            if not has_tables(connection):
                create_tables(connection)
            create_indexes(connection)
            yield connection

    @contextmanager
    def session(self) -> Iterator[Query]:
        """Run statements without creating anything: a database not yet made has no rows."""
        if self._dialect == "sqlite" and _is_absent(sqlite_path(self._uri)):
            yield _no_rows
            return
        with closing(self._open()) as connection:
            yield connection.execute if has_tables(connection) else _no_rows

    def query(self, statement: str, *parameters: object) -> list[Row]:
        """A session of one statement."""
        with self.session() as query:
            return query(statement, *parameters)

    @contextmanager
    def holding(self, names: Collection[str], wait: Callable[[], None]) -> Iterator[None]:
        """Keep out all who ask for one of `names`, for however long. Each retry calls `wait`."""
        with closing(self._open()) as connection:
            for name in sorted(names):  # The same order everywhere, so that none can deadlock.
                while not connection.try_to_hold(name):
                    wait()
            yield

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


def _no_rows(*_: object) -> list[Row]:
    return []


def _is_absent(path: Path) -> bool:
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError)  # Opening it will explain any other fault.
    return False
