"""Opening the system database, and the settings in it."""

import pickle
import sys
import traceback
from decimal import Decimal
from pathlib import Path

import pytest

from meltano_dagster.errors import ConfigurationError, MeltanoDagsterError, StorageError
from meltano_dagster.storage.storage import Storage
from tests.storage.places import ID, marks
from tests.support.environment import free_port


def at(uri, tmp_path):
    return Storage(uri, state_backend={}, lock_directory=tmp_path / "locks")


def test_reading_creates_nothing(sqlite):
    with sqlite.storage as storage:
        assert storage.plugin_settings.read("tap-a") == {}
        assert storage.states.get(ID) == {}
        assert storage.runs.latest() == []
        storage.plugin_settings.remove("tap-a")
    assert list(sqlite.root.iterdir()) == []


def test_a_run_on_sqlite_imports_no_heavy_library(sqlite):
    script = """
with session() as run:
    run.commit()
print(sorted({"sqlalchemy", "botocore", "cryptography", "asyncio"} & sys.modules.keys()))
"""
    with sqlite.process(script) as process:
        assert process.stdout.read() == "[]\n"


def test_a_load_imports_the_direct_copy_only_if_it_may_use_it(sqlite):
    script = """
import meltano_dagster.cli.run
print("meltano_dagster.load.direct.direct_copy" in sys.modules)
"""
    with sqlite.process(script) as process:
        assert process.stdout.read() == "False\n"


def test_settings_are_written_replaced_and_removed(database):
    settings = database.storage.plugin_settings
    values = {"port": 5432, "rate": Decimal("0.10"), "tables": [{"a": None}], "name": "é"}
    settings.write("tap-a", "port", 1)
    settings.write("tap-b", "port", 2)
    for name, value in values.items():
        settings.write("tap-a", name, value)
    assert settings.read("tap-a") == values

    settings.remove("tap-a", "port")
    database.sql("UPDATE plugin_settings SET enabled = false WHERE name = 'rate'")
    assert settings.read("tap-a").keys() == {"tables", "name"}
    settings.remove("tap-a")
    assert (settings.read("tap-a"), settings.read("tap-b")) == ({}, {"port": 2})


@pytest.mark.parametrize("value", [pickle.dumps(Path("a")), b"nonsense"])
def test_a_setting_that_is_not_plain_data_is_not_loaded(sqlite, value):
    sqlite.storage.plugin_settings.write("tap-a", "token", "")
    sqlite.sql(f"UPDATE plugin_settings SET value = x'{value.hex()}'")
    with pytest.raises(StorageError, match=r"'token' of 'tap-a' .* not plain data"):
        sqlite.storage.plugin_settings.read("tap-a")


def test_an_older_database_is_left_alone(database):
    database.seed(users=1)
    database.sql("UPDATE alembic_version SET version_num = '5b43800443d1'")
    with pytest.raises(StorageError, match=r"older Meltano(.|\n)*meltano upgrade database"):
        database.run(marks(users=2))
    assert database.sql("SELECT * FROM alembic_version") == [("5b43800443d1",)]


def test_another_programs_database_is_left_alone(database):
    database.sql("CREATE TABLE runs (theirs INTEGER)")
    with pytest.raises(StorageError, match="not Meltano's"):
        database.run({})
    database.sql("CREATE TABLE state (still_free INTEGER)")


def test_a_file_that_is_no_database_is_named(sqlite):
    (sqlite.root / "meltano.db").write_text("words " * 100)
    with pytest.raises(StorageError, match=r"meltano\.db cannot be used"):
        sqlite.run({})


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["postgresql", "postgresql+psycopg", "postgresql+psycopg2"])
def test_any_postgres_driver_may_be_named(postgres, tmp_path, scheme):
    postgres.query("CREATE SCHEMA own")
    uri = f"{scheme}://{postgres.uri.partition('://')[2]}?options=-csearch_path%3Down"
    at(uri, tmp_path).states.set(ID, {"singer_state": {}})
    assert postgres.query("SELECT state_id FROM own.state") == [(ID,)]


@pytest.mark.parametrize(
    "uri",
    [
        "postgresql://me:s3cret@127.0.0.1:{port}/db",
        "postgresql://me@127.0.0.1:{port}/db?password=s3cret",
        "postgresql://me:a@s3cret@127.0.0.1:{port}/db",
        "postgresql://me:a@s3cret/b@127.0.0.1:{port}/db",
        "postgresql://me:s3cret/db",
        "mysql://me:s3cret@127.0.0.1:{port}/db",
        "me:s3cret@127.0.0.1",
    ],
)
def test_no_error_shows_the_password(tmp_path, uri):
    with pytest.raises(MeltanoDagsterError) as raised:
        at(uri.format(port=free_port()), tmp_path).states.ids()
    assert "s3cret" not in "".join(traceback.format_exception(raised.value))


def test_a_database_in_memory_is_refused(tmp_path):
    with pytest.raises(ConfigurationError, match="names no SQLite file"):
        at("sqlite:///:memory:", tmp_path).states.ids()


def test_an_sqlite_uri_filename_is_not_taken_for_a_path(tmp_path):
    with pytest.raises(ConfigurationError, match="`uri` option"):
        at(f"sqlite:///file:{tmp_path}/meltano.db?mode=rw&uri=true", tmp_path).states.ids()


def test_a_missing_driver_gives_its_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg2", None)
    with pytest.raises(ConfigurationError, match="pip install psycopg2-binary"):
        at(f"postgresql://127.0.0.1:{free_port()}/db", tmp_path).states.ids()


@pytest.mark.parametrize(
    ("uri", "backend", "shared"),
    [
        ("postgresql://", "systemdb", True),
        ("postgresql+psycopg://", "s3://bucket", True),
        ("postgresql://", "file:///state", False),
        ("sqlite:///meltano.db", "systemdb", False),
        ("sqlite:///meltano.db", "s3://bucket", False),
    ],
)
def test_hosts_must_share_both_state_and_locks(tmp_path, uri, backend, shared):
    storage = Storage(uri, state_backend={"uri": backend}, lock_directory=tmp_path)
    assert storage.is_shared is shared
