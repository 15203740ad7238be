"""The system database on PostgreSQL, with advisory locks that die with their connection.

A pooler may run each transaction on another server connection, which other clients use too, and
which outlives us. So settings and mutexes end with their transaction.
"""

from __future__ import annotations

import hashlib
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import repeat, takewhile
from typing import Any, ClassVar

from sqlalchemy.engine import make_url
from sqlalchemy.exc import ArgumentError

from meltano_dagster.errors import ConfigurationError, StorageError
from meltano_dagster.storage.connection import BUSY_SECONDS, Connection, Row, import_extra

# When the network fails, we give up after 15 s and the server after 60 s, so that our run has time
# to stop before its lock is free. Keepalives cover a silent socket; `tcp_user_timeout` covers one
# whose last packet is unanswered.
_CLIENT_DEFAULTS = {
    "connect_timeout": 20,
    "keepalives_idle": 5,
    "keepalives_interval": 5,
    "keepalives_count": 2,
    "tcp_user_timeout": 15_000,
    "client_encoding": "UTF8",
    "fallback_application_name": "meltano-dagster",
}
_SERVER_KEEPALIVES = (
    "SET tcp_keepalives_idle = 30; SET tcp_keepalives_interval = 10; "
    "SET tcp_keepalives_count = 3; SET tcp_user_timeout = '60s'"
)
# Whatever the server's defaults, a statement sees what the mutex's last holder wrote, and the
# mutex may be held, or waited for, while a bucket is written.
_TRANSACTION_SETTINGS = (
    f"SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '{BUSY_SECONDS}s'; "
    "SET LOCAL statement_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = 0"
)
_SINCE_17 = "; SET LOCAL transaction_timeout = 0"
# Trying the lock would not do: that succeeds on the server connection that holds it.
_FROM_LOCKS = (
    "FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 1 "
    "AND (classid::bigint << 32 | objid::bigint) = ?"
)
_RECONNECT_SECONDS = 10
# psycopg2 has no error code for a failure to connect. One that this misses only takes longer.
_LASTING_REFUSAL = re.compile("authentication failed|no password supplied|does not exist")
_OWN_SCHEMA = (
    "give it a schema of its own with CREATE SCHEMA AUTHORIZATION <user>, or name one in "
    "`database_uri` with ?options=-csearch_path%3D<schema>."
)
# By SQLSTATE: insufficient_privilege, and invalid_schema_name.
_REMEDIES = {
    "42501": "Grant the user of `database_uri` what is named. If that is a schema, as `public` is "
    f"closed since PostgreSQL 15, run GRANT CREATE ON SCHEMA public TO <user>, {_OWN_SCHEMA}",
    "3F000": f"The user of `database_uri` can see no schema. Grant it one, {_OWN_SCHEMA}",
}


class PostgresConnection(Connection):
    """A connection to a PostgreSQL server, or to a pooler in front of one."""

    BEGIN = "BEGIN"
    LIST_TABLES = (
        "SELECT relname FROM pg_class WHERE relkind IN ('r', 'p') AND pg_table_is_visible(oid)"
    )
    LIST_INDEXES = (
        "SELECT relname FROM pg_index JOIN pg_class ON oid = indexrelid "
        "WHERE indrelid = 'runs'::regclass"
    )
    MAY_INDEX = (
        "SELECT 1 FROM pg_class WHERE oid = 'runs'::regclass AND pg_has_role(relowner, 'USAGE') "
        "AND has_schema_privilege(relnamespace, 'CREATE') AND NOT pg_is_in_recovery()"
    )
    COLUMN_TYPES: ClassVar[Mapping[str, str]] = {
        "serial": "SERIAL",
        "time": "TIMESTAMP",
        "uuid": "UUID",
        "bytes": "BYTEA",
    }
    SECONDS_TO_RETURN = 3  # It notices at its next heartbeat, and reconnects.

    label = "The PostgreSQL system database"

    def __init__(self, uri: str, pauses: Iterable[float] = ()) -> None:
        self._driver = import_extra("psycopg2", package="psycopg2-binary", purpose=self.label)
        self._arguments = {**_CLIENT_DEFAULTS, **_connection_arguments(uri)}
        self._connect_patiently(pauses)

    def _connect_patiently(self, pauses: Iterable[float]) -> None:
        for pause in pauses:
            try:
                return self._connect()
            except StorageError as error:
                if _LASTING_REFUSAL.search(str(error)):
                    raise
            time.sleep(pause)
        return self._connect()

    def _connect(self) -> None:
        with self._explaining():
            self._postgres = self._driver.connect(**self._arguments)
            self._postgres.autocommit = True
        is_17 = self._postgres.info.server_version >= 170000
        self._settings = _TRANSACTION_SETTINGS + (_SINCE_17 if is_17 else "")
        # A pooler makes up the process ID that it gives to its client.
        [(process_id,)] = self.execute("SELECT pg_backend_pid()")
        self._is_pooled = process_id != self._postgres.info.backend_pid
        if not self._is_pooled:
            self.execute(_SERVER_KEEPALIVES)

    def execute(self, statement: str, *parameters: object) -> list[Row]:
        if statement == self.BEGIN:
            statement = f"{statement}; {self._settings}"
        elif not self._in_transaction:  # Statements that are sent together are one transaction.
            statement = f"{self._settings}; {statement}"
        with self._explaining(), self._postgres.cursor() as cursor:
            cursor.execute(statement.replace("?", "%s"), parameters)
            return list(cursor) if cursor.description else []

    def close(self) -> None:
        self._postgres.close()

    def prepare_new_database(self) -> None:
        """Do nothing, since the server's own settings serve."""

    def reconnect_if_broken(self) -> bool:
        with suppress(StorageError):
            self.execute("SELECT 1")
            return False
        self.close()
        deadline = time.monotonic() + _RECONNECT_SECONDS
        self._connect_patiently(takewhile(lambda _: time.monotonic() < deadline, repeat(0.25)))
        return True

    @contextmanager
    def mutex(self, name: str) -> Iterator[None]:
        with self.transaction():
            self.execute("SELECT pg_advisory_xact_lock(?)", _key(name))
            yield

    def try_to_hold(self, name: str) -> bool:
        if not self._in_transaction:  # An idle one that has written nothing holds up no vacuum.
            self._in_transaction = True
            self.execute(self.BEGIN)
        return bool(self.execute("SELECT pg_try_advisory_xact_lock(?)", _key(name))[0][0])

    def show_alive(self, token: str) -> None:
        """Take the lock. Behind a pooler it may outlive us, which its shared mode tells others."""
        key = _key(token)
        if self._is_pooled:
            statement = f"SELECT pg_advisory_lock_shared(?) WHERE NOT EXISTS (SELECT {_FROM_LOCKS})"
            self.execute(statement, key, key)
        else:  # Only a try, since a connection of ours that broke may have it for a while yet.
            self.execute("SELECT pg_try_advisory_lock(?)", key)

    def is_alive(self, token: str) -> bool | None:
        modes = self.execute(f"SELECT mode {_FROM_LOCKS}", _key(token))
        return None if ("ShareLock",) in modes else bool(modes)

    def forget(self, token: str) -> None:
        if self._is_pooled:
            statement = (
                f"SELECT pg_advisory_unlock_shared(?) {_FROM_LOCKS} AND pid = pg_backend_pid()"
            )
            with suppress(StorageError):  # At the latest, it goes with its server connection.
                self.execute(statement, _key(token), _key(token))

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except self._driver.Error as error:
            # The first line names the server and the cause; later ones may quote stored values.
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            remedy = _REMEDIES.get(error.pgcode)
            raise StorageError(f"{self.label} cannot be used: {reason}.", remedy) from None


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
