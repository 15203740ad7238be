"""Holding a state ID when PostgreSQL is not a plain, steady server."""

import threading
import time
from contextlib import closing, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import psycopg2
import pytest

from meltano_dagster.errors import StateLockedError, StorageError
from meltano_dagster.storage import postgres as postgres_module
from meltano_dagster.storage.ledger import Topic
from meltano_dagster.storage.postgres import PostgresConnection
from meltano_dagster.storage.runs import RunState
from tests.storage.places import Place, eventually, marks, until_it_raises

pytestmark = pytest.mark.slow


@pytest.fixture
def place(postgres, tmp_path):
    return Place(tmp_path, postgres)


def administer(place, statement):
    return replace(place.postgres, name="postgres").query(statement)


def drop_connections(place):
    ours = f"FROM pg_stat_activity WHERE datname = '{place.postgres.name}'"
    ended = set(administer(place, f"SELECT pid, pg_terminate_backend(pid) {ours}"))
    eventually(lambda: ended.isdisjoint(administer(place, f"SELECT pid, true {ours}")))


def test_a_run_whose_connection_drops_keeps_its_state_id_and_goes_on(place):
    with place.session() as session:
        drop_connections(place)
        with pytest.raises(StateLockedError):
            place.run(marks(users=9))
        session.checkpoint(marks(users=1))
        drop_connections(place)
        session.commit()
    assert place.stored() == marks(users=1)
    assert [run.state for run in place.storage.runs.latest()] == [RunState.SUCCESS]


def test_a_long_outage_fails_the_run_and_its_last_state_is_still_saved(place, monkeypatch):
    monkeypatch.setattr(postgres_module, "_RECONNECT_SECONDS", 0.1)
    with place.session() as session:
        administer(place, f"ALTER DATABASE {place.postgres.name} ALLOW_CONNECTIONS false")
        drop_connections(place)
        session.checkpoint(marks(users=1))
        with pytest.raises(StorageError, match="not currently accepting"):
            until_it_raises(session)
        administer(place, f"ALTER DATABASE {place.postgres.name} ALLOW_CONNECTIONS true")
    assert place.stored() == marks(users=1)
    assert place.storage.runs.latest()[0].state is RunState.FAIL


def test_a_command_waits_for_a_server_that_is_not_ready(place, project):
    allow = f"ALTER DATABASE {place.postgres.name} ALLOW_CONNECTIONS"
    administer(place, f"{allow} false")
    project.save(database_uri=place.uri, database_max_retries=0)
    assert "not currently accepting" in project.cli("state", "list", ok=False).stderr

    project.save(database_max_retries=100, database_retry_timeout=1)
    with project.started("run", "tap-shop", "target-files") as run:
        time.sleep(2)
        administer(place, f"{allow} true")
        assert run.wait() == 0
    assert project.bookmarks() == {"users": 3, "orders": 5}

    project.save(database_uri=f"{place.uri}_misspelt", database_retry_timeout=600)
    assert "does not exist" in project.cli("state", "list", ok=False).stderr


@pytest.fixture
def pooled_sql(place, monkeypatch):
    """As behind a pooler in transaction mode: every client takes turns on one server connection."""
    server = psycopg2.connect(place.uri.replace("+psycopg2", ""))
    server.autocommit = True
    turn = threading.Condition()

    class Client:
        info = SimpleNamespace(backend_pid=0, server_version=server.info.server_version)
        in_transaction = None

        @contextmanager
        def cursor(self):
            with turn:
                turn.wait_for(lambda: Client.in_transaction in (None, self))
                try:
                    yield server.cursor()
                finally:
                    Client.in_transaction = self if server.info.transaction_status else None
                    turn.notify_all()

        def close(self):
            pass

    monkeypatch.setattr(psycopg2, "connect", lambda **_: Client())
    with closing(server):
        yield PostgresConnection(place.uri).execute


def test_behind_a_pooler_there_is_one_holder_and_nothing_is_left_behind(place, pooled_sql):
    with place.session() as session:
        with pytest.raises(StateLockedError):
            place.run(marks(users=9))
        session.checkpoint(marks(users=1))
        session.commit()
    assert place.stored() == marks(users=1)
    assert pooled_sql("SELECT * FROM pg_locks WHERE objsubid = 1 AND pid = pg_backend_pid()") == []
    assert pooled_sql("SELECT * FROM pg_settings WHERE name ~ '^tcp' AND source = 'session'") == []


def test_a_lock_that_outlives_its_run_expires_with_the_heartbeat(place, pooled_sql, monkeypatch):
    monkeypatch.setattr(PostgresConnection, "SECONDS_TO_RETURN", 0)
    with place.session() as killed:
        killed._stop_saver()
        pooled_sql("UPDATE runs SET last_heartbeat_at = last_heartbeat_at - interval '6 minutes'")
        place.run(marks(users=1))
    assert place.stored() == marks(users=1)


def test_the_servers_defaults_change_nothing(place):
    [(version,)] = administer(place, "SELECT current_setting('server_version_num')::int")
    for setting in (
        "default_transaction_isolation = serializable",
        "statement_timeout = 500",
        "idle_in_transaction_session_timeout = 500",
        "timezone = 'Pacific/Auckland'",
        "client_encoding = SQL_ASCII",
        *["transaction_timeout = 500"] * int(version >= 170000),
    ):
        administer(place, f"ALTER DATABASE {place.postgres.name} SET {setting}")
    with closing(PostgresConnection(place.uri)) as connection:
        assert connection.execute("SHOW transaction_isolation") == [("read committed",)]
        assert connection.execute("SHOW tcp_user_timeout") == [("60000",)]
        with connection.mutex("a slow write to a bucket"):
            time.sleep(0.7)
            connection.execute("SELECT pg_sleep(0.7)")
    place.run(marks(users=1), state_id="été")
    [run] = place.storage.runs.latest()
    assert run.state_id == "été"
    assert run.started_at.timestamp() == pytest.approx(time.time(), abs=600)


@pytest.fixture
def guest(place):
    """The same database, for a user who owns nothing in it."""
    name = f"guest_{place.postgres.name}"
    place.sql(f"CREATE USER {name} PASSWORD '{place.postgres.password}'")
    return replace(place, postgres=replace(place.postgres, user=name))


@pytest.mark.parametrize("right", ["CREATE", "ALL"])
def test_a_user_with_no_schema_to_write_in_is_told_how_to_get_one(place, guest, right):
    place.sql(f"REVOKE {right} ON SCHEMA public FROM PUBLIC")
    with pytest.raises(StorageError, match="CREATE SCHEMA AUTHORIZATION <user>"):
        guest.run(marks(users=1))
    place.sql(f"CREATE SCHEMA AUTHORIZATION {guest.postgres.user}")
    guest.run(marks(users=1))
    assert guest.stored() == marks(users=1)


def test_a_user_who_may_only_change_rows_runs_without_the_indexes(place, guest):
    place.seed(users=1)
    indexes = "SELECT indexname FROM pg_indexes WHERE indexname LIKE 'meltano_dagster%'"
    assert len(place.sql(indexes)) == 3
    for (name,) in place.sql(indexes):
        place.sql(f"DROP INDEX {name}")
    for objects in ("TABLES", "SEQUENCES"):
        place.sql(f"GRANT ALL ON ALL {objects} IN SCHEMA public TO {guest.postgres.user}")
    guest.run(marks(users=2))
    guest.storage.ledger.update(Topic("things", 1, dict), "a", lambda _: {})
    assert (guest.stored(), place.sql(indexes)) == (marks(users=2), [])
