"""The system database on PostgreSQL, with advisory locks that die with their connection."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, ClassVar

from sqlalchemy.engine import make_url
from sqlalchemy.exc import ArgumentError

from meltano_dagster.errors import ConfigurationError, StorageError
from meltano_dagster.storage.connection import BUSY_SECONDS, Connection, Row
from meltano_dagster.storage.extras import import_extra

# With these, each end notices within about a minute that the other's host has vanished.
_CLIENT_DEFAULTS = {
    "connect_timeout": 20,
    "keepalives_idle": 30,
    "keepalives_interval": 10,
    "keepalives_count": 3,
    "tcp_user_timeout": 60_000,
    "fallback_application_name": "meltano-dagster",
}
_SERVER_SETTINGS = (
    "SET tcp_keepalives_idle = 30; SET tcp_keepalives_interval = 10; "
    f"SET tcp_keepalives_count = 3; SET lock_timeout = '{BUSY_SECONDS}s'"
)


class PostgresConnection(Connection):
    BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"
    LIST_TABLES = (
        "SELECT relname FROM pg_class WHERE relkind IN ('r', 'p') AND pg_table_is_visible(oid)"
    )
    COLUMN_TYPES: ClassVar[Mapping[str, str]] = {
        "serial": "SERIAL",
        "time": "TIMESTAMP",
        "uuid": "UUID",
        "bytes": "BYTEA",
    }

    label = "The PostgreSQL system database"

    def __init__(self, uri: str) -> None:
        self._driver = import_extra("psycopg2", package="psycopg2-binary", purpose=self.label)
        self._arguments = {**_CLIENT_DEFAULTS, **_connection_arguments(uri)}
        self._connect()

    def _connect(self) -> None:
        with self._explaining():
            self._postgres = self._driver.connect(**self._arguments)
            self._postgres.autocommit = True
        self.execute(_SERVER_SETTINGS)

    def execute(self, statement: str, *parameters: object) -> list[Row]:
        with self._explaining(), self._postgres.cursor() as cursor:
            cursor.execute(statement.replace("?", "%s"), parameters)
            return list(cursor) if cursor.description else []

    def close(self) -> None:
        self._postgres.close()

    def prepare_new_database(self) -> None:
        """The server's own settings serve."""

    def reconnect_if_broken(self) -> None:
        try:
            self.execute("SELECT 1")
        except StorageError:
            self.close()
            self._connect()

    @contextmanager
    def mutex(self, name: str) -> Iterator[None]:
        try:
            self.execute("SELECT pg_advisory_lock(?)", _key(name))
            yield
        finally:
            with suppress(StorageError):  # A broken connection holds no lock.
                self.execute("SELECT pg_advisory_unlock(?)", _key(name))

    def show_alive(self, token: str) -> None:
        self.execute("SELECT pg_advisory_lock(?)", _key(token))

    def is_alive(self, token: str) -> bool:
        return not self.execute("SELECT pg_try_advisory_xact_lock_shared(?)", _key(token))[0][0]

    def forget(self, token: str) -> None:
        """An advisory lock leaves nothing behind."""

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except self._driver.Error as error:
            # The first line names the server and the cause; later ones may quote stored values.
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            raise StorageError(f"{self.label} cannot be used: {reason}.") from None


def _connection_arguments(uri: str) -> Mapping[str, Any]:
    """Read the URI as Meltano does, whichever driver it names."""
    # After a bare "@" in a password, the rest would be taken for the host and quoted in errors.
    if not re.match(r"[^:]+://[^:/]*:[^@]*@(?:[^?]*|[^=]*)@", uri):
        with suppress(ArgumentError, ValueError):
            url = make_url(uri).set(drivername="postgresql+psycopg2")
            return url.get_dialect()().create_connect_args(url)[1]
    raise ConfigurationError(
        "`database_uri` is not a valid PostgreSQL URI.",
        "Write it as postgresql://user:password@host:port/database, "
        "with %40 for each @ in the password.",
    )


def _key(name: str) -> int:
    digest = hashlib.sha256(f"meltano-dagster {name}".encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 1
